//! The input is a GGUF file, from which a tokenizer and a model are read, and then written again.
#![no_main]

use libfuzzer_sys::fuzz_target;
use pulsatrix::*;
use pulsatrix_fuzz::calls::{Owned, accepted, made, required};
use pulsatrix_fuzz::{host, model};

fuzz_target!(|data: &[u8]| host::run(|host| {
    let (path, saved) = (host.write("model.gguf", data), host.path("saved.gguf"));
    // SAFETY: strings, and options that may be NULL.
    unsafe {
        let tokenizer = made(|out| px_tokenizer_load(path.as_ptr(), out));
        let tokenizer = tokenizer.map(|own| Owned(own, px_tokenizer_free));
        let model = made(|out| {
            px_model_load_pretrained(host.device, path.as_ptr(), std::ptr::null(), out)
        })?;
        let model = Owned(model, px_model_free);
        let tokenizer = tokenizer.as_ref().map_or(std::ptr::null_mut(), |own| own.0);
        if accepted(px_model_save_gguf(model.0, tokenizer, saved.as_ptr())).is_some() {
            let mut again = std::mem::MaybeUninit::uninit();
            required(px_model_load_pretrained(
                host.device,
                saved.as_ptr(),
                std::ptr::null(),
                Some(&mut again),
            ))?;
            drop(Owned(again.assume_init(), px_model_free));
        }
        let optimizer = made(|out| px_optimizer_create(host.device, std::ptr::null(), out))?;
        let optimizer = Owned(optimizer, px_optimizer_free);
        model::exercise(host, model.0, optimizer.0)
    }
}));
