//! The input is a model folder's config.json.
#![no_main]

use libfuzzer_sys::{fuzz_crossover, fuzz_mutator, fuzz_target};
use pulsatrix::*;
use pulsatrix_fuzz::calls::{Owned, accepted, defaults, made, required};
use pulsatrix_fuzz::{host, json, model};

fuzz_target!(|data: &[u8]| host::run(|host| {
    host.write("config.json", data);
    let load = |name, flags, check: fn(px_status) -> Option<()>| {
        let options = px_pretrained_options { flags, ..defaults(px_pretrained_options_init) };
        let model = made(|out| {
            let path = host.path(name);
            // SAFETY: a string and a struct.
            let status =
                unsafe { px_model_load_pretrained(host.device, path.as_ptr(), &options, out) };
            check(status).map_or(status, |()| PX_OK)
        });
        model.map(|model| Owned(model, px_model_free))
    };
    let model = load(".", PX_PRETRAINED_FROM_SCRATCH, accepted)?;
    // SAFETY: a string.
    required(unsafe { px_model_save_pretrained(model.0, host.path("folder").as_ptr()) })?;
    load("folder", 0, required)?;
    // SAFETY: the options may be NULL.
    let optimizer = made(|out| unsafe { px_optimizer_create(host.device, std::ptr::null(), out) })?;
    let optimizer = Owned(optimizer, px_optimizer_free);
    model::exercise(host, model.0, optimizer.0)
}));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    json::mutate(data, size, max_size, seed)
});

fuzz_crossover!(|own: &[u8], donor: &[u8], out: &mut [u8], seed: u32| {
    json::cross(own, donor, out, seed)
});
