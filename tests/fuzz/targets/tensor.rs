//! The input is NPY, IDX, gzipped IDX or safetensors.
#![no_main]

use std::ffi::CStr;
use std::ptr::null;

use libfuzzer_sys::fuzz_target;
use pulsatrix::*;
use pulsatrix_fuzz::calls::{Tensor, made};
use pulsatrix_fuzz::host::{self, Host};

fn check(host: &Host, path: &CStr, name: Option<&CStr>) -> Option<()> {
    let name = name.map_or(null(), CStr::as_ptr);
    let [loaded, mapped] = [px_tensor_load, px_tensor_map].map(|open| {
        // SAFETY: strings; the file stays as it is while it is mapped.
        host.as_npy(&Tensor(made(|out| unsafe { open(host.device, path.as_ptr(), name, out) })?))
    });
    let loaded = loaded?;
    assert!(mapped.is_none_or(|mapped| mapped == loaded), "a mapping has other elements");

    let path = host.write("again", &loaded);
    // SAFETY: a string.
    let again = made(|out| unsafe { px_tensor_load(host.device, path.as_ptr(), null(), out) });
    assert!(host.as_npy(&Tensor(again.expect("what was saved loads"))) == Some(loaded));
    Some(())
}

fuzz_target!(|data: &[u8]| host::run(|host| {
    let path = host.write("tensor", data);
    check(host, &path, None).or_else(|| check(host, &path, Some(c"a")))
}));
