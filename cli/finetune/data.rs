//! The kinds of data that a model can be fine-tuned on.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use pulsatrix::*;

use super::Arguments;
use crate::files::extension;
use crate::inputs::{encode_texts, load_arrays};
use crate::library::{Device, Examples, Selection, Table, Tensor, defaults, is_float, load_text};
use crate::loading::Loaded;
use crate::terminal::note;
use crate::training::deal;

const MOST_CLASSES: usize = 4096;
const DEFAULT_WINDOW: usize = 256;
/// Encoding takes much more memory than the text, so a file goes in pieces.
const PIECE_BYTES: usize = 1 << 20;

pub struct Data {
    source: Source,
    /// The names of the classes, if the data has them, and the class of each row.
    pub labels: Vec<String>,
    pub classes: Vec<usize>,
}

enum Source {
    Texts(Vec<String>),
    Pictures(Vec<PathBuf>),
    Corpus(String),
    /// The inputs are read once the model is known.
    Arrays {
        targets: Tensor,
    },
}

impl Data {
    pub fn read(device: &Device, given: &Arguments) -> Result<Self> {
        let (path, encoding) = (&given.data[0], given.model.encoding.as_deref());
        let unlabelled = |source| Self { source, labels: Vec::new(), classes: Vec::new() };
        if let Some(targets) = &given.targets {
            return Ok(unlabelled(Source::Arrays { targets: device.load_tensor(targets)? }));
        }
        ensure!(
            given.data.len() == 1 && extension(path) != "npy",
            "arrays need --targets; for any other data, give --data only once"
        );
        let data = match &*extension(path) {
            _ if path.is_dir() => read_pictures(path)?,
            "csv" | "tsv" | "gz" => read_texts(device, given)?,
            "json" | "jsonl" => bail!("{} is JSON; give a .csv file or plain text", path.display()),
            _ => return Ok(unlabelled(Source::Corpus(load_text(path, encoding)?))),
        };
        let count = data.labels.len();
        ensure!(
            (2..=MOST_CLASSES).contains(&count),
            "{} has {count} classes, expected 2 to {MOST_CLASSES}",
            path.display()
        );
        Ok(data)
    }

    pub fn is_text(&self) -> bool {
        matches!(self.source, Source::Texts(_) | Source::Corpus(_))
    }

    pub fn is_corpus(&self) -> bool {
        matches!(self.source, Source::Corpus(_))
    }

    /// Numbers the classes as the model does, which has all of their labels.
    pub fn renumber(&mut self, known: Vec<String>) {
        let find = |label: &String| known.iter().position(|own| own == label).unwrap_or_default();
        let numbers: Vec<usize> = self.labels.iter().map(find).collect();
        self.classes.iter_mut().for_each(|class| *class = numbers[*class]);
        self.labels = known;
    }

    /// Gives the rows to train on, and those that are held out.
    pub fn split(
        &self,
        device: &Device,
        loaded: &Loaded,
        given: &Arguments,
    ) -> Result<[Examples; 2]> {
        let classes = || {
            let classes: Vec<i32> = self.classes.iter().map(|&class| class as i32).collect();
            device.tensor(&classes, &[classes.len()])
        };
        let all = match &self.source {
            Source::Texts(texts) => {
                let max_length = given.max_length.unwrap_or(0).into();
                let options = px_encode_options {
                    truncate: 1,
                    max_length,
                    ..defaults(px_encode_options_init)?
                };
                let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
                Examples {
                    inputs: encode_texts(device, loaded, &texts, &options)?,
                    targets: classes()?,
                }
            }
            Source::Pictures(paths) => Examples {
                inputs: vec![given.pictures.load(device, &loaded.model, paths)?],
                targets: classes()?,
            },
            Source::Corpus(text) => windows(device, loaded, text, given.max_length)?,
            Source::Arrays { targets } => {
                let dtype = if is_float(targets.dtype()) { PX_DTYPE_F32 } else { PX_DTYPE_I32 };
                Examples {
                    inputs: load_arrays(device, &loaded.model, &given.data)?,
                    targets: device.cast(targets, dtype)?,
                }
            }
        };
        let rows = all.targets.rows();
        for input in &all.inputs {
            ensure!(
                input.rows() == rows,
                "an input has {} rows, but the targets have {rows}",
                input.rows()
            );
        }
        // Every fifth row of each class is held out; of a corpus, every twentieth.
        let round = if self.is_corpus() { 20 } else { 5 };
        let dealt = deal(
            device,
            &if self.classes.is_empty() { vec![0; rows] } else { self.classes.clone() },
            given.seed,
        )?;
        let part = |is_held_out: bool| {
            let chosen = dealt.iter().filter(|(_, turn)| (turn % round == 4) == is_held_out);
            let chosen: Vec<usize> = chosen.map(|own| own.0).collect();
            ensure!(
                !chosen.is_empty(),
                "{} has {rows} examples, too few to hold out a validation set; a class needs at least 5",
                given.data[0].display()
            );
            let inputs = all
                .inputs
                .iter()
                .map(|input| device.take_rows(input, &chosen))
                .collect::<Result<_>>()?;
            Ok(Examples { inputs, targets: device.take_rows(&all.targets, &chosen)? })
        };
        Ok([part(false)?, part(true)?])
    }
}

/// Both columns are read as labels, so a cell becomes the number of its text.
fn read_texts(device: &Device, given: &Arguments) -> Result<Data> {
    let names = Selection {
        target: Some(given.label.clone()),
        columns: vec![given.text.clone()],
        class_columns: vec![given.text.clone(), given.label.clone()],
        encoding: given.model.encoding.clone(),
        ..Selection::default()
    };
    let options = px_table_options {
        similar_labels: PX_SIMILAR_KEEP,
        missing: PX_MISSING_DROP,
        ..defaults(px_table_options_init)?
    };
    let table = Table::load(device, &given.data[0], options, &names).map_err(|error| {
        let message = error.to_string().replace("a label has", "a text may have");
        anyhow!(message.replace("have the column ignored", "shorten it"))
    })?;
    if table.dropped_rows > 0 {
        note!("dropped {} rows that lack a text or a label", table.dropped_rows);
    }
    let texts = (0..table.rows)
        .map(|row| table.columns[0].labels[table.cell(row, 0) as usize].clone())
        .collect();
    let classes = table.targets.iter().map(|&class| class as usize).collect();
    Ok(Data { source: Source::Texts(texts), labels: table.target.labels, classes })
}

/// In sorted order, and without the files that systems and archivers leave in folders.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if !name.starts_with('.') && !["thumbs.db", "desktop.ini", "__macosx"].contains(&&*name) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

fn read_pictures(folder: &Path) -> Result<Data> {
    let (mut paths, mut labels, mut classes) = (Vec::new(), Vec::new(), Vec::new());
    for class in entries(folder)?.into_iter().filter(|path| path.is_dir()) {
        let pictures = entries(&class)?;
        ensure!(!pictures.is_empty(), "{} has no pictures", class.display());
        classes.resize(classes.len() + pictures.len(), labels.len());
        paths.extend(pictures);
        labels.push(class.file_name().unwrap_or_default().to_string_lossy().into_owned());
    }
    Ok(Data { source: Source::Pictures(paths), labels, classes })
}

/// Cuts a text into rows of tokens, whose targets are the next tokens. The last row is padded.
fn windows(
    device: &Device,
    loaded: &Loaded,
    mut text: &str,
    length: Option<u32>,
) -> Result<Examples> {
    ensure!(
        loaded.predicts_tokens()?,
        "only a language model learns from plain text; a classifier needs a .csv file"
    );
    let mut ids = Vec::new();
    while !text.is_empty() {
        let piece = &text[..text.floor_char_boundary(PIECE_BYTES)];
        let boundary = piece.rfind([' ', '\n']).filter(|&at| at > 0 && piece.len() < text.len());
        let (piece, rest) = text.split_at(boundary.unwrap_or(piece.len()));
        ids.extend(
            loaded
                .tokenizer()?
                .encode(piece, if ids.is_empty() { 0 } else { PX_TOKENIZER_NO_SPECIAL })?,
        );
        text = rest;
    }
    let context = loaded.model.inputs()?[0].shape[1];
    // A short text gets shorter rows, so that there are enough of them to hold one out.
    let length =
        length.map_or(DEFAULT_WINDOW.min(context).min(ids.len() / 20).max(8), |own| own as usize);
    let mut targets = ids.get(1..).unwrap_or_default().to_vec();
    let shape = [targets.len().div_ceil(length), length];
    ids.resize(shape[0] * length, 0);
    targets.resize(ids.len(), PX_IGNORE_INDEX as i32);
    Ok(Examples {
        inputs: vec![device.tensor(&ids, &shape)?],
        targets: device.tensor(&targets, &shape)?,
    })
}
