//! What the HTML pages share. None has a script or loads anything.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use super::{WHITE, tint};

const HEAD: &str = r#"<!DOCTYPE html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width">
<style>
body { margin: 2em; max-width: 50em; font: 18px/1.8 sans-serif; background: #fff; color: #000 }
h1 { font-size: 1em; white-space: pre-wrap; overflow-wrap: anywhere }
.tokens { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.8 }
span { padding: 0.15em 0 }
"#;
/// From this share of the limit on, white text reads better than black.
const DARK: f32 = 0.7;

/// Writes all up to the heading.
pub fn begin(page: &mut dyn Write, title: &[u8], style: &str) -> io::Result<()> {
    writeln!(page, "{HEAD}{style}</style>\n<title>{0}</title>\n<h1>{0}</h1>", escaped(title))
}

/// The magnitude that has the full colour: the given one, or for 0 the largest.
pub fn limit_for(given: f64, values: &[f32]) -> f32 {
    let largest = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
    [given as f32, largest].into_iter().find(|&limit| limit > 0.0).unwrap_or(1.0)
}

/// Markup on the colour of a relevance.
pub fn span(page: &mut dyn Write, value: f32, limit: f32, markup: &dyn Display) -> io::Result<()> {
    let [red, green, blue] = tint(WHITE, value / limit);
    let ink = if (value / limit).abs() < DARK { "" } else { ";color:#fff" };
    write!(
        page,
        r#"<span style="background:#{red:02x}{green:02x}{blue:02x}{ink}" title="{value}">{markup}</span>"#
    )
}

/// A paragraph in which each token has the colour of its relevance.
pub fn tokens<'a>(
    page: &mut dyn Write,
    texts: impl Iterator<Item = &'a [u8]>,
    values: &[f32],
    limit: f32,
) -> io::Result<()> {
    write!(page, "<p class=\"tokens\">")?;
    texts.zip(values).try_for_each(|(text, &value)| span(page, value, limit, &escaped(text)))?;
    writeln!(page, "</p>")
}

/// Bytes that are not UTF-8 become U+FFFD, and control characters their pictures.
pub fn escaped(text: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
        String::from_utf8_lossy(text).chars().try_for_each(|letter| match letter {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            // A line break has no width to colour.
            '\n' => f.write_str("\u{21B5}\n"),
            '\t' => f.write_char(letter),
            '\0'..' ' => f.write_char(char::from_u32(0x2400 + letter as u32).unwrap_or('?')),
            _ => f.write_char(letter),
        })
    })
}
