use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;

use super::operands::operand;
use super::tensor::give;
use super::{px_device, px_status, px_tensor};
use crate::io::text::{self, encoding_named};
use crate::io::{load_tensor, map_tensor, save_tensor};

/// Loads a tensor from an NPY file, an IDX file that may be gzipped, or a safetensors file. The
/// format is detected from the content. For safetensors, `name` selects the entry, and may be NULL
/// if there is only one. For the other formats, `name` must be NULL. The tensor is contiguous and
/// has the file's dtype, except that 16-bit integers become i32, and unsigned 32-bit integers become
/// i64. Free `out->buffer` with px_buffer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_load(
    device: *mut px_device,
    path: *const c_char,
    name: *const c_char,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_tensor_load", || {
        // SAFETY: a string, and a string or NULL, as documented.
        let (device, (path, name)) =
            (open_device(device)?, unsafe { (file_path(path)?, optional_text("name", name)?) });
        produce("out", out, || give(&device, &load_tensor(&device, path, name)?))
    })
}

/// Maps a tensor from a file into memory instead of reading it, so the tensor may be larger than
/// RAM. The tensor is read-only and in PX_MEMORY_HOST, and a fit accepts it on any device. `name`
/// selects a safetensors entry as in px_tensor_load. If `name` is NULL, the file may also be a
/// little-endian NPY file with one of the library's dtypes, and Fortran order gives a strided
/// tensor. Nothing may write to the file until the buffer is freed, and truncating the file
/// terminates the process. Free `out->buffer` with px_buffer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_map(
    device: *mut px_device,
    path: *const c_char,
    name: *const c_char,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_tensor_map", || {
        // SAFETY: a string, and a string or NULL, as documented.
        let (device, (path, name)) =
            (open_device(device)?, unsafe { (file_path(path)?, optional_text("name", name)?) });
        produce("out", out, || give(device.host(), &map_tensor(device.host(), path, name)?))
    })
}

/// Writes `tensor`, which may have any strides, to an NPY file. NPY does not support bf16 or f8e4m3.
/// The file is replaced atomically: whatever happens, `path` holds either its old content or all of
/// the new.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_save(
    tensor: Option<&px_tensor>,
    path: *const c_char,
) -> px_status {
    guard("px_tensor_save", || {
        let tensor = operand("tensor", tensor)?;
        // SAFETY: a string, as documented.
        save_tensor(tensor.device(), &tensor, unsafe { file_path(path) }?)
    })
}

/// Reads a text file, such as a list of labels or a corpus, and converts it to UTF-8 in which every
/// line ends with a line feed. `encoding` works as in px_table_options, and may be NULL.
///
/// `text_bytes` receives the length of the text, and `text` receives the text with a terminating 0.
/// To query only the length, pass NULL for `text` and a `capacity` of 0. Fails with PX_ERROR_BOUNDS
/// if `capacity` is too small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_text_load(
    path: *const c_char,
    encoding: *const c_char,
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_text_load", || {
        // SAFETY: a string, and a string or NULL, as documented.
        let (path, encoding) = unsafe { (file_path(path)?, optional_text("encoding", encoding)?) };
        let load = || text::load(path, encoding.map(encoding_named).transpose()?);
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(("text", text), capacity, ("text_bytes", text_bytes), load) }
    })
}
