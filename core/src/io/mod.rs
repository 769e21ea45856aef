//! File formats. Data moves in pieces, so a file is never held twice. Unless the caller asks for a
//! mapping, a file that shrinks meanwhile is an error and not a signal.

pub mod dlpack;
pub mod file;
pub mod folder;
pub mod gguf;
mod gzip;
mod idx;
mod jpeg;
pub mod json;
pub mod kinds;
mod npy;
pub mod picture;
pub mod profile;
pub mod replace;
pub mod replace_together;
pub mod safetensors;
pub mod table;
pub mod text;

use std::path::Path;

use self::file::Input;
pub use self::file::failure;
use crate::base::{Context, Result, ensure, error};
use crate::device::Device;
use crate::memory::{Tensor, View};

enum Format {
    Npy,
    Safetensors,
    Idx,
}

/// Tells the format by the content. Only safetensors has named entries.
fn open(path: &Path, name: Option<&str>) -> Result<(Input, Format)> {
    let mut input = Input::open(path)?;
    let start = input.peek()?;
    let (format, label) = if safetensors::recognizes(&start, input.len) {
        return Ok((input, Format::Safetensors));
    } else if start.starts_with(npy::MAGIC) {
        (Format::Npy, "NPY")
    } else if idx::recognizes(&start) {
        (Format::Idx, "IDX")
    } else if safetensors::recognizes(&start, u64::MAX) {
        return Err(error!(Format, "the file is truncated within its header"));
    } else {
        return Err(kinds::wrong_kind(&start, "NPY, IDX or safetensors"));
    };
    ensure!(
        name.is_none(),
        NotFound,
        "an {label} file has no names, but {:?} was asked for",
        name.unwrap_or_default()
    );
    Ok((input, format))
}

pub fn load_tensor(device: &Device, path: &Path, name: Option<&str>) -> Result<Tensor> {
    let load = || match open(path, name)? {
        (input, Format::Npy) => npy::load(device, input),
        (input, Format::Safetensors) => safetensors::Reader::new(input)?.load(device, name),
        (input, Format::Idx) => idx::load(device, input),
    };
    load().within(path.display())
}

/// The device is a CPU.
pub fn map_tensor(device: &Device, path: &Path, name: Option<&str>) -> Result<Tensor> {
    let map = || match open(path, name)? {
        (mut input, Format::Npy) => npy::locate(&mut input)?.map(&input, device),
        (input, Format::Safetensors) => safetensors::Reader::new(input)?.map(device, name),
        (_, Format::Idx) => Err(error!(
            Unsupported,
            "an IDX file cannot be memory-mapped: load it, and save it as NPY"
        )),
    };
    map().within(path.display())
}

pub fn save_tensor(device: &Device, tensor: &View, path: &Path) -> Result {
    npy::save(device, tensor, &replace::target_of(path)).within(path.display())
}
