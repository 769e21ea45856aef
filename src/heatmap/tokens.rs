//! A page of tokens, each on the colour of its relevance.

use std::io::{BufWriter, Write};
use std::path::Path;

use super::{check_limit, page, read_finite};
use crate::base::{Context, Result, ensure};
use crate::device::Device;
use crate::io::file::failure;
use crate::io::replace::replace;
use crate::memory::View;
use crate::ops::expect::expect_float;

const STYLE: &str = "#scale { font-size: 0.7em }\n#scale span { padding: 0.15em 0.8em }\n";

/// Without a limit, the largest magnitude has the full colour.
pub fn write_tokens(
    path: &Path,
    tokens: &[&[u8]],
    (device, relevance): (&Device, &View),
    (title, limit): (&[u8], f64),
) -> Result {
    check_limit(limit)?;
    expect_float("relevance", relevance)?;
    let (shape, count) = (relevance.shape(), tokens.len());
    ensure!(
        shape[..] == [count] || shape[..] == [1, count],
        Shape,
        "relevance has shape {shape}, expected [{count}], one value per token"
    );
    let values = read_finite("relevance", device, relevance)?;
    let limit = page::limit_for(limit, &values);
    let write = |page: &mut dyn Write| {
        page::begin(page, title, STYLE)?;
        page::tokens(page, tokens.iter().copied(), &values, limit)?;
        write!(page, "<p id=\"scale\">")?;
        let decimals = (2.0 - limit.log10().floor()).max(0.0) as usize;
        for value in [-1.0, -0.5, 0.0, 0.5, 1.0].map(|share| share * limit) {
            page::span(page, value, limit, &format_args!("{value:.decimals$}"))?;
        }
        writeln!(page, "</p>").and_then(|()| page.flush())
    };
    replace(path, |file| write(&mut BufWriter::new(file)).map_err(failure)).within(path.display())
}
