//! The handles and structs of language models.

use std::ffi::CString;

use crate::prelude::*;

fn folder() -> CString {
    c"tests/data/llama".to_owned()
}

fn load(
    device: &Device,
    options: *const px_pretrained_options,
    out: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    // SAFETY: a string, and a struct or NULL.
    unsafe { px_model_load_pretrained(device.handle, folder().as_ptr(), options, out) }
}

#[test]
fn a_tokenizer_is_a_handle_of_its_own_kind() {
    let (device, count) = (Device::open(), &mut MaybeUninit::uninit());
    // SAFETY: a string.
    let tokenizer = produced(|out| unsafe { px_tokenizer_load(folder().as_ptr(), out) });
    // SAFETY: arrays with their counts, or NULL, which is refused before it is followed.
    let mut encode = |tokenizer, text, capacity| unsafe {
        px_tokenizer_encode(tokenizer, text, 1, 0, null_mut(), capacity, Some(&mut *count))
    };
    let text = c"a".as_ptr();
    refused(px_model_free(tokenizer.cast()), PX_ERROR_HANDLE, &["a tokenizer handle"]);
    refused(px_tokenizer_free(device.handle.cast()), PX_ERROR_HANDLE, &["expected a tokenizer"]);
    refused(encode(null_mut(), text, 0), PX_ERROR_ARGUMENT, &["tokenizer is NULL"]);
    refused(encode(tokenizer, null(), 0), PX_ERROR_ARGUMENT, &["text is NULL"]);
    refused(encode(tokenizer, text, 4), PX_ERROR_ARGUMENT, &["tokens is NULL"]);
    ok(encode(tokenizer, text, 0));
    [tokenizer, null_mut()].map(|own| px_tokenizer_free(own)).into_iter().for_each(ok);
    refused(encode(tokenizer, text, 0), PX_ERROR_HANDLE, &["freed"]);
    refused(px_tokenizer_free(tokenizer), PX_ERROR_HANDLE, &["freed"]);
    // SAFETY: NULL is refused before it is followed.
    unsafe {
        refused(px_tokenizer_load(folder().as_ptr(), None), PX_ERROR_ARGUMENT, &["out is NULL"]);
        let status = px_tokenizer_load(null(), Some(&mut MaybeUninit::uninit()));
        refused(status, PX_ERROR_ARGUMENT, &["path is NULL"]);
    }
}

#[test]
fn pretrained_options() {
    let (device, plain) = (Device::open(), defaults(px_pretrained_options_init));
    let px_pretrained_options {
        struct_size,
        seed,
        dtype,
        precision,
        flags,
        classes,
        quantization,
        reserved,
    } = plain;
    assert_eq!((classes, quantization, reserved), (0, PX_QUANTIZATION_NONE, 0));
    assert_eq!((struct_size, seed, flags), (size_of_val(&plain), 0, 0));
    assert_eq!((dtype, precision), (PX_DTYPE_F32, PX_PRECISION_FULL));
    let bad = |options: px_pretrained_options, status, cause| {
        refused(load(&device, &options, Some(&mut MaybeUninit::uninit())), status, &[cause])
    };
    bad(px_pretrained_options { struct_size: 0, ..plain }, PX_ERROR_ARGUMENT, "struct_size");
    bad(px_pretrained_options { quantization: 9, ..plain }, PX_ERROR_ARGUMENT, "quantization");
    bad(px_pretrained_options { reserved: 1, ..plain }, PX_ERROR_ARGUMENT, "reserved");
    bad(px_pretrained_options { flags: 64, ..plain }, PX_ERROR_ARGUMENT, "flags");
    bad(px_pretrained_options { precision: 4, ..plain }, PX_ERROR_ARGUMENT, "precision is 4");
    bad(px_pretrained_options { dtype: PX_DTYPE_I8, ..plain }, PX_ERROR_DTYPE, "i8");
    let half = px_pretrained_options { dtype: PX_DTYPE_F16, ..plain };
    bad(px_pretrained_options { precision: PX_PRECISION_F16, ..half }, PX_ERROR_DTYPE, "precision");
    refused(load(&device, null(), None), PX_ERROR_ARGUMENT, &["out is NULL"]);
    let shorter = px_pretrained_options { struct_size: 24, flags: 16, ..plain };
    ok(px_model_free(produced(|out| load(&device, &shorter, out))));
}

/// The model outlives its device's handle here.
#[test]
fn generate_options_and_results() {
    let plain = defaults(px_generate_options_init);
    assert_eq!((plain.struct_size, plain.top_k, plain.seed), (size_of_val(&plain), 0, 0));
    assert_eq!((plain.temperature, plain.top_p, plain.end_token_count), (0.0, 1.0, 0));
    assert!(plain.end_tokens.is_null() && plain.on_token.is_none());

    let model = produced(|out| load(&Device::open(), null(), out));
    // SAFETY: one token or NULL, and structs that have at least their `struct_size`.
    let generate = |prompt, options: px_generate_options, result: &mut px_generation| unsafe {
        px_model_generate(model, prompt, 1, 1, &options, null_mut(), result)
    };
    let result = &mut px_generation {
        struct_size: 24,
        stop_reason: 7,
        reserved: 7,
        token_count: 7,
        prompt_seconds: 7.0,
        seconds: 7.0,
        log_probability: 7.0,
        reused_token_count: 7,
    };
    let prompt: *const i32 = &1;
    refused(generate(null(), plain, result), PX_ERROR_ARGUMENT, &["prompt is NULL"]);
    let unsized_options = px_generate_options { struct_size: 0, ..plain };
    refused(generate(prompt, unsized_options, result), PX_ERROR_ARGUMENT, &["struct_size"]);
    assert_eq!(result.token_count, 7);
    ok(generate(prompt, px_generate_options { struct_size: 24, top_p: -1.0, ..plain }, result));
    assert_eq!((result.token_count, result.reserved, result.prompt_seconds), (1, 0, 7.0));
    result.struct_size = 0;
    refused(generate(prompt, plain, result), PX_ERROR_ARGUMENT, &["struct_size of result"]);
    result.struct_size = 24;
    ok(px_model_free(model));
    refused(generate(prompt, plain, result), PX_ERROR_HANDLE, &["freed"]);
}
