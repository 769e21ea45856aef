//! The input is a PNG or a JPEG.
#![no_main]

use libfuzzer_sys::fuzz_target;
use pulsatrix::*;
use pulsatrix_fuzz::calls::{Tensor, made};
use pulsatrix_fuzz::host;

fuzz_target!(|data: &[u8]| host::run(|host| {
    let path = host.write("picture", data);
    // SAFETY: a string.
    let picture = Tensor(made(|out| unsafe { px_picture_load(host.device, path.as_ptr(), out) })?);
    assert_eq!((picture.0.dtype, picture.0.rank, picture.0.shape[2]), (PX_DTYPE_U8, 3, 3));
    Some(())
}));
