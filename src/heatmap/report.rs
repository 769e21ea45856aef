//! A report of explanations as one page. It has no script, loads nothing, and shows all text as text.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::images::Stack;
use super::page::{self, escaped};
use super::{WHITE, tint};
use crate::base::{Context, Result};
use crate::io::file::failure;
use crate::io::replace::replace;

const STYLE: &str = "body { max-width: 78em; font-size: 16px; line-height: 1.5 }
h1 { font-size: 1.5em }
h2 { font-size: 1.15em; margin: 1.5em 0 0.6em; padding-top: 1em; border-top: 1px solid #ccc }
h2, td, figcaption { overflow-wrap: anywhere }
q, td { white-space: pre-wrap }
.row { display: flex; flex-wrap: wrap; gap: 1.2em; align-items: flex-start; margin-bottom: 1em }
figure { margin: 0; width: 224px }
figure.wide { width: 100%; display: flex; flex-wrap: wrap; gap: 0.3em 1.5em; align-items: center }
figure.wide > :first-child { flex: 1 1 24em; margin: 0 }
figure.wide figcaption { width: 11em; order: -2 }
figure.wide svg { order: -1; margin: 0 }
figcaption { font-size: 0.85em }
figcaption b { display: block }
figcaption b::first-letter { text-transform: uppercase }
img { display: block; width: 224px; image-rendering: pixelated; outline: 1px solid #ddd }
svg { display: block; margin: 0.4em 0; background: #f6f6f6 }
text { font-size: 11px; fill: #555; text-anchor: end }
table { border-collapse: collapse }
td, th { padding: 0.1em 1em 0.1em 0.3em; text-align: left }
td + td, th + th { text-align: right; font-variant-numeric: tabular-nums }
.chosen { font-weight: bold }
.note { max-width: 50em; color: #444; font-size: 0.9em }
";
const NOTE: &str = "Red speaks for what is explained, and blue against it. Each plot follows the score while \
the input's parts are removed: the most relevant ones first in the solid red line, and the least relevant ones first \
in the dashed one. The gain is the area between the lines, in the units of the score. It is about 0 for a map that \
is no better than chance, and among maps of one sample a larger gain is more faithful.";
/// The most rows of a table of features.
const SHOWN_FEATURES: usize = 20;
/// Of the grey picture under a map.
const OPACITY: f64 = 0.3;

/// One sample, or one token of a reply.
pub struct Case {
    pub input: Input,
    /// The top ones, and those that are explained.
    pub classes: Vec<Class>,
    pub target: Option<usize>,
    pub contrast: Option<usize>,
    /// What follows the class in the heading, or stands there without a class.
    pub place: String,
    pub score: f64,
    pub maps: Vec<Map>,
}

pub enum Input {
    /// As (channels, height, width).
    Picture {
        shape: [usize; 3],
        values: Vec<f32>,
    },
    Tokens(Vec<String>),
    /// Either may be empty.
    Features {
        names: Vec<String>,
        values: Vec<f64>,
    },
}

pub struct Class {
    pub number: usize,
    pub name: String,
    pub score: f64,
}

pub struct Map {
    pub method: String,
    /// For each position of the input.
    pub values: Vec<f32>,
    pub gain: f64,
    /// The share that is removed, and the score if the most or the least relevant parts go first.
    pub curves: Vec<[f64; 3]>,
}

pub fn write(path: &Path, title: &[u8], cases: &[Case], is_reply: bool) -> Result {
    let write = |page: &mut dyn Write| {
        page::begin(page, title, STYLE).map_err(failure)?;
        writeln!(page, "<p class=\"note\">{NOTE}</p>").map_err(failure)?;
        for (number, case) in (1..).zip(cases) {
            let pictures = case.pictures()?;
            let kind = if is_reply { "Token" } else { "Sample" };
            case.write(page, &format_args!("{kind} {number}"), &pictures).map_err(failure)?;
        }
        page.flush().map_err(failure)
    };
    replace(path, |file| write(&mut BufWriter::new(file))).within(path.display())
}

impl Case {
    /// For a picture: its PNG and then those of its maps, in base64.
    fn pictures(&self) -> Result<Vec<String>> {
        let Input::Picture { shape: [channels, height, width], ref values } = self.input else {
            return Ok(Vec::new());
        };
        let picture = Stack { shape: [1, channels, height, width], values: values.into() };
        let mut files = vec![picture.png(None)?];
        for map in &self.maps {
            let map = Stack { shape: [1, 1, height, width], values: (&map.values).into() };
            files.push(picture.png(Some((&map, OPACITY)))?);
        }
        Ok(files.into_iter().map(base64::encode).collect())
    }

    fn write(
        &self,
        page: &mut dyn Write,
        name: &dyn Display,
        pictures: &[String],
    ) -> io::Result<()> {
        write!(page, "<section>\n<h2>{name}: why ")?;
        for (class, before) in [(self.target, ""), (self.contrast, " and not ")] {
            if let Some(class) = self.classes.iter().find(|own| Some(own.number) == class) {
                write!(page, "{before}<q>{}</q>", escaped(class.name.as_bytes()))?;
            }
        }
        writeln!(page, "{} scores {}</h2>\n<div class=\"row\">", self.place, rounded(self.score))?;
        let image = |page: &mut dyn Write, index: usize, text: &str| {
            write!(page, "<img alt=\"{text}\" src=\"data:image/png;base64,{}\">", pictures[index])
        };
        if !pictures.is_empty() {
            image(page, 0, "The input")?;
        }
        self.write_classes(page)?;
        writeln!(page, "</div>\n<div class=\"row\">")?;
        for (index, map) in self.maps.iter().enumerate() {
            write!(page, "<figure{}>", if pictures.is_empty() { " class=\"wide\"" } else { "" })?;
            match &self.input {
                Input::Picture { .. } => image(page, 1 + index, "The map")?,
                Input::Tokens(tokens) => {
                    let limit = page::limit_for(0.0, &map.values);
                    page::tokens(page, tokens.iter().map(String::as_bytes), &map.values, limit)?
                }
                Input::Features { names, values } => map.write_features(page, names, values)?,
            }
            map.write_curves(page, self.range_of_scores())?;
            write!(page, "<figcaption><b>{}</b>Gain: {}", map.method, rounded(map.gain))?;
            writeln!(page, "</figcaption></figure>")?;
        }
        writeln!(page, "</div>\n</section>")
    }

    /// The least and the largest finite score in any curve. All of a sample's plots share this scale.
    fn range_of_scores(&self) -> [f64; 2] {
        let scores = || self.maps.iter().flat_map(Map::scores).filter(|score| score.is_finite());
        [f64::min, f64::max].map(|pick| scores().reduce(pick).unwrap_or(0.0))
    }

    fn write_classes(&self, page: &mut dyn Write) -> io::Result<()> {
        if self.classes.is_empty() {
            return Ok(());
        }
        write!(page, "<table><tr><th>Class<th>Number<th>Score")?;
        for Class { number, name, score } in &self.classes {
            let mark = if Some(*number) == self.target { " class=\"chosen\"" } else { "" };
            write!(
                page,
                "<tr{mark}><td>{}<td>{number}<td>{}",
                escaped(name.as_bytes()),
                rounded(*score)
            )?;
        }
        writeln!(page, "</table>")
    }
}

impl Map {
    /// The positions whose relevance is largest in magnitude.
    fn write_features(
        &self,
        page: &mut dyn Write,
        names: &[String],
        values: &[f64],
    ) -> io::Result<()> {
        let mut order: Vec<_> = (0..self.values.len()).collect();
        order.sort_by(|&a, &b| self.values[b].abs().total_cmp(&self.values[a].abs()));
        let limit = page::limit_for(0.0, &self.values);
        write!(
            page,
            "<div><table><tr><th>Feature{}<th>Relevance",
            if values.is_empty() { "" } else { "<th>Value" }
        )?;
        for &position in order.iter().take(SHOWN_FEATURES) {
            match names.get(position) {
                Some(name) => write!(page, "<tr><td>{}", escaped(name.as_bytes())),
                None => write!(page, "<tr><td>{position}"),
            }?;
            values.get(position).map_or(Ok(()), |&value| write!(page, "<td>{}", rounded(value)))?;
            let relevance = self.values[position];
            write!(page, "<td>")?;
            page::span(page, relevance, limit, &rounded(relevance.into()))?;
        }
        writeln!(page, "</table></div>")
    }

    fn scores(&self) -> impl Iterator<Item = f64> {
        self.curves.iter().flat_map(|point| [point[1], point[2]])
    }

    fn write_curves(&self, page: &mut dyn Write, [least, most]: [f64; 2]) -> io::Result<()> {
        const WIDTH: f64 = 224.0;
        const HEIGHT: f64 = 80.0;
        const MARGIN: f64 = 5.0;
        /// Where the labels of the scores end.
        const LEFT: f64 = 36.0;
        if !self.scores().all(f64::is_finite) {
            return Ok(());
        }
        let scale = if most > least { (HEIGHT - 2.0 * MARGIN) / (most - least) } else { 0.0 };
        write!(
            page,
            "<svg width=\"{WIDTH}\" height=\"{HEIGHT}\" fill=\"none\" stroke-width=\"2\" role=\"img\">"
        )?;
        write!(page, "<title>The score while the input is removed</title>")?;
        for (score, y) in [(most, 13.0), (least, HEIGHT - MARGIN)] {
            write!(page, "<text x=\"{LEFT}\" y=\"{y}\">{}</text>", rounded(score))?;
        }
        let [red, green, blue] = tint(WHITE, 1.0);
        let solid = format!("stroke=\"rgb({red} {green} {blue})\"");
        for (curve, stroke) in [(2, "stroke=\"#555\" stroke-dasharray=\"4 3\""), (1, &solid)] {
            write!(page, "<polyline {stroke} points=\"")?;
            for point in &self.curves {
                let x = LEFT + MARGIN + point[0] * (WIDTH - LEFT - 2.0 * MARGIN);
                write!(page, "{x:.1},{:.1} ", MARGIN + (most - point[curve]) * scale)?;
            }
            write!(page, "\"/>")?;
        }
        write!(page, "</svg>")
    }
}

/// To three significant digits, or to a whole number.
fn rounded(number: f64) -> impl Display {
    let magnitude = if number.is_normal() { number.abs().log10().floor() } else { 2.0 };
    let decimals = (2.0 - magnitude).clamp(0.0, 9.0) as usize;
    std::fmt::from_fn(move |f| write!(f, "{number:.decimals$}"))
}
