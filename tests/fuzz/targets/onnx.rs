//! The input is an ONNX file. A model that loads is used, and written again in both formats.
#![no_main]

use std::ptr::{null, null_mut};

use libfuzzer_sys::fuzz_target;
use pulsatrix::*;
use pulsatrix_fuzz::calls::{Owned, accepted, made, required};
use pulsatrix_fuzz::{host, model};

fuzz_target!(|data: &[u8]| host::run(|host| {
    // SAFETY: an array with its count, strings, and options that may be NULL.
    unsafe {
        let bytes = data.as_ptr().cast();
        let model = made(|out| px_model_load_onnx_bytes(host.device, bytes, data.len(), out))?;
        let model = Owned(model, px_model_free);
        accepted(px_model_save_onnx(model.0, host.path("saved.onnx").as_ptr()));
        required(px_model_save(model.0, null_mut(), host.path("checkpoint").as_ptr()))?;
        model::load(host, "checkpoint", required)?;
        let optimizer = made(|out| px_optimizer_create(host.device, null(), out))?;
        model::exercise(host, model.0, Owned(optimizer, px_optimizer_free).0)
    }
}));
