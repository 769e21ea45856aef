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

/// Loads an NPY file, or an IDX file that may be gzipped, with a NULL `name`; or an entry of a
/// safetensors file, whose `name` may be NULL if it is the only one. The content tells the format.
/// The tensor is contiguous, and has the file's dtype, but i32 for 16-bit integers and i64 for
/// unsigned 32-bit ones. Free `out->buffer` with px_buffer_free.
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

/// Like px_tensor_load, but maps the file instead of reading it, so it may be larger than memory. The
/// tensor is read-only, and of PX_MEMORY_HOST; a fit takes it on any device. It is an entry of
/// safetensors, or with a NULL `name` also a little-endian NPY of one of the library's dtypes,
/// strided if in Fortran order.
/// Until the buffer is freed nothing may write to the file; shortening it ends the process.
/// Free `out->buffer` with px_buffer_free.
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

/// Writes a tensor of any strides as NPY, which lacks bf16 and f8e4m3. Whatever happens, the path
/// then holds its old content or all of the new.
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

/// Reads a text file, such as a list of labels or a corpus, as UTF-8 in which every line ends with a
/// line feed. `encoding` is as in px_table_options, and may be NULL.
///
/// It sets `text_bytes` to the length of the text. With `text` NULL and `capacity` 0 that is all.
/// Otherwise it writes the text and a terminating 0, or returns PX_ERROR_BOUNDS if they do not fit.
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
        let text_bytes = required("text_bytes", text_bytes)?;
        check_buffer("text", text, capacity)?;
        let loaded = text::load(path, encoding.map(encoding_named).transpose()?)?;
        text_bytes.write(loaded.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill_text(loaded, text, capacity) }
    })
}
