//! The files of a Hugging Face model folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::file::{self, Input, failure};
use super::replace::replace;
use super::replace_together::names_in;
use super::safetensors::Reader;
use super::{json, kinds, text};
use crate::base::{Context, Result, ensure, error};

pub const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The stem and the ending of each framework's weights.
const WEIGHT_NAMES: [(&str, &str); 4] = [
    ("model", ".safetensors"),
    ("pytorch_model", ".bin"),
    ("tf_model", ".h5"),
    ("flax_model", ".msgpack"),
];
const MAX_JSON_BYTES: u64 = 16 << 20;

/// The path of a folder's file. A link among its parts may not lead outside, or a folder from a
/// stranger could have any of the user's files read, and saved into a folder that is then published.
pub fn file_in(folder: &Path, name: impl AsRef<Path>) -> Result<PathBuf> {
    let (name, path) = (name.as_ref(), folder.join(&name));
    let resolve = |path: &Path| path.canonicalize().map_err(failure).within(path.display());
    let is_inside = name.components().all(|part| matches!(part, Component::Normal(_))) && {
        // With the dot, an empty path is the working directory.
        let (target, home) = (resolve(&path)?, resolve(&folder.join("."))?);
        target.starts_with(&home) || cache_blobs(&home).any(|blobs| target.starts_with(blobs))
    };
    ensure!(
        is_inside,
        Format,
        "{}: the file {name:?} is outside the folder, or behind a link that leads outside",
        folder.display()
    );
    Ok(path)
}

/// Hugging Face's cache has its folders in CACHE/models--NAME/snapshots, as links to shared files.
fn cache_blobs(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let snapshots = folder.ancestors().find(|above| above.ends_with("snapshots"));
    let is_model = |own: &&Path| {
        own.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
    };
    let model = snapshots.and_then(Path::parent).filter(is_model);
    model.into_iter().flat_map(|model| model.ancestors().take(2)).map(|above| above.join("blobs"))
}

pub fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    let path = file_in(folder, name)?;
    let parse = |bytes: Vec<u8>| json::parse("the JSON", text::decode_json(&bytes)?.as_bytes());
    file::read_all(&path, MAX_JSON_BYTES).and_then(parse).within(path.display())
}

pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result {
    let text = serde_json::to_string_pretty(value).map_err(|cause| error!(Internal, "{cause}"))?;
    replace(path, |out| writeln!(out, "{text}").map_err(failure)).within(path.display())
}

/// Refuses a file where a model's folder is expected, and says what the file is.
pub fn require_folder(path: &Path) -> Result {
    if !path.is_file() {
        return Ok(());
    }
    let start = Input::open(path).and_then(|mut input| input.peek());
    let accepted = "a folder with config.json and weights in safetensors, or a GGUF file";
    start.and_then(|start| Err(kinds::wrong_kind(&start, accepted))).within(path.display())
}

/// The files in which transformers or timm would look for the weights of the folder's model.
pub fn weight_files(folder: &Path) -> Result<Vec<OsString>> {
    let mut names = names_in(folder).map_err(failure)?;
    // A damaged index names no file, and must not keep a new model from being saved.
    let index = read_json::<Index>(folder, INDEX).map(|index| index.weight_map).unwrap_or_default();
    let shards: BTreeSet<_> = index.values().map(|shard| shard.as_os_str()).collect();
    names.retain(|name| {
        let text = name.to_string_lossy();
        let whole = text.strip_suffix(".index.json").unwrap_or(&text);
        let holds_weights = |(stem, ending): (&str, &str)| {
            let shard = whole.strip_prefix(stem).and_then(|rest| rest.strip_suffix(ending));
            shard.is_some_and(|shard| shard.is_empty() || is_shard_number(shard))
        };
        shards.contains(&**name) && text.ends_with(".safetensors")
            || WEIGHT_NAMES.into_iter().any(holds_weights)
    });
    Ok(names)
}

/// Such as "-00001-of-00003".
fn is_shard_number(text: &str) -> bool {
    let numbers = text.strip_prefix('-').and_then(|rest| rest.split_once("-of-"));
    numbers.is_some_and(|(number, count)| number.parse::<u32>().and(count.parse::<u32>()).is_ok())
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// The tensors of one file, or of the shards that an index lists.
pub struct Weights {
    files: Vec<Reader>,
    /// The file of each name.
    places: BTreeMap<String, usize>,
}

impl Weights {
    pub fn open(folder: &Path) -> Result<Self> {
        let paths = file_names(folder)?.into_iter().map(|name| file_in(folder, name));
        Self::of(paths.collect::<Result<_>>()?)
    }

    pub fn open_file_or_folder(path: &Path) -> Result<Self> {
        if path.is_dir() { Self::open(path) } else { Self::of(vec![path.to_owned()]) }
    }

    fn of(paths: Vec<PathBuf>) -> Result<Self> {
        let mut weights = Self { files: Vec::new(), places: BTreeMap::new() };
        for path in paths {
            let file = Reader::open(&path).within(path.display())?;
            for name in file.names() {
                ensure!(
                    !weights.places.contains_key(&name),
                    Format,
                    "{}: the weight {name:?} is also in another shard",
                    path.display()
                );
                weights.places.insert(name, weights.files.len());
            }
            weights.files.push(file);
        }
        Ok(weights)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    /// The file that has the name, and the name as it keeps it.
    pub fn entry(&self, name: &str) -> Option<(&Reader, &str)> {
        self.places.get_key_value(name).map(|(name, &index)| (&self.files[index], name.as_str()))
    }

    pub fn file_of(&self, name: &str) -> Option<&Reader> {
        self.places.get(name).map(|&index| &self.files[index])
    }
}

/// As in transformers, a single file goes before an index.
fn file_names(folder: &Path) -> Result<Vec<PathBuf>> {
    let exists = |name: &str| folder.join(name).symlink_metadata().is_ok();
    if exists(WEIGHTS) {
        return Ok(vec![WEIGHTS.into()]);
    }
    let has = |ending: &str| {
        let names = names_in(folder).unwrap_or_default();
        names.iter().any(|name| name.as_encoded_bytes().ends_with(ending.as_bytes()))
    };
    let advice = match () {
        () if exists(INDEX) => "",
        () if has(".bin") || has(".pth") => {
            "; PyTorch's own weights, such as pytorch_model.bin, are a pickle, which is not read: save the model as safetensors"
        }
        () if has(".onnx") || has(".gguf") => "; ONNX and GGUF files are not read",
        () => "",
    };
    ensure!(
        exists(INDEX),
        NotFound,
        "{}: there is neither {WEIGHTS} nor {INDEX}{advice}",
        folder.display()
    );
    let mut names: Vec<_> = read_json::<Index>(folder, INDEX)?.weight_map.into_values().collect();
    names.sort();
    names.dedup();
    Ok(names)
}
