//! One block of a GPT, trained and generating.

use crate::prelude::*;

test_on_both_vendors!(
    generation_gives_the_cpus_tokens,
    a_bf16_step_is_one_graph_of_vendor_products
);

const VOCABULARY: i64 = 48;
const CONTEXT: i64 = 300;
const DENSE_LAYERS: i64 = 4;

/// Four query heads share two key heads.
fn build(device: &Device, precision: px_precision) -> *mut px_model {
    let causal =
        px_attention_options { causal: 1, scale: 2.0, ..defaults(px_attention_options_init) };
    // SAFETY: the names are terminated or NULL, and the options have their size set.
    unsafe {
        let model = produced(|out| px_model_create(device.handle, null(), out));
        let dense =
            |x, units, op| produced(|out| px_model_dense(model, null(), x, units, op, 0, out));
        let norm = |x| produced(|out| px_model_layer_norm(model, null(), x, 1e-5, 0, out));
        let tokens = produced(|out| px_model_tokens(model, CONTEXT, out));
        let [words, places] = [c"words", c"places"].map(|name| name.as_ptr());
        let x =
            produced(|out| px_model_embedding(model, words, places, tokens, VOCABULARY, 32, out));
        let (qkv, none) = (dense(norm(x), 64, PX_UNARY_IDENTITY), PX_NO_NODE);
        let mixed =
            produced(|out| px_model_attention(model, qkv, none, none, none, 4, 2, &causal, out));
        let x = produced(|out| px_model_add(model, x, mixed, out));
        let x = dense(dense(norm(x), 64, PX_UNARY_GELU_TANH), 32, PX_UNARY_IDENTITY);
        dense(norm(x), VOCABULARY, PX_UNARY_IDENTITY);
        ok(px_model_set_precision(model, precision));
        model
    }
}

/// The cache grows past 256 keys, where decoding takes a second stretch.
fn generation_gives_the_cpus_tokens(gpu: &Vendor) {
    let prompt: Vec<_> = (0..250).map(|at| (split_mix(at) % VOCABULARY as u64) as i32).collect();
    let [found, expected] = [gpu.open(0), Device::cpu()].map(|device| {
        let (model, mut tokens) = (build(&device, PX_PRECISION_FULL), [-1; 12]);
        let (count, out) = (tokens.len(), tokens.as_mut_ptr());
        // SAFETY: both arrays have their counts, and the structs may be NULL.
        ok(unsafe {
            px_model_generate(model, prompt.as_ptr(), prompt.len(), count, null(), out, null_mut())
        });
        ok(px_model_free(model));
        tokens
    });
    assert!(expected.windows(2).filter(|pair| pair[0] != pair[1]).count() > 6, "{expected:?}");
    assert_eq!(found, expected);
}

fn a_bf16_step_is_one_graph_of_vendor_products(gpu: &Vendor) {
    let device = gpu.open(0);
    let model = build(&device, PX_PRECISION_BF16);
    let ids: Vec<_> = (0..40).map(|at| at * 7 % i128::from(VOCABULARY)).collect();
    let tokens = device.integers(I32, &[2, 20], Packed, &ids);
    // SAFETY: the options have their size set.
    let optimizer = unsafe {
        let mut options = std::mem::MaybeUninit::uninit();
        ok(px_optimizer_options_init(options.as_mut_ptr(), size_of_val(&options), PX_OPTIMIZER_GD));
        let options = px_optimizer_options { learning_rate: 0.05, ..options.assume_init() };
        produced(|out| px_optimizer_create(device.handle, &options, out))
    };
    let step = || {
        // SAFETY: there is one input.
        produced(|loss| unsafe {
            px_model_train_step(
                model,
                optimizer,
                PX_LOSS_CROSS_ENTROPY,
                &tokens.raw,
                1,
                &tokens.raw,
                1,
                loss,
            )
        })
    };
    let mut first_loss = 0.0;
    let [products, on_tensor_cores] =
        counted([c"vendor_products", c"tensor_core_products"], || first_loss = step());
    let is_cuda = gpu.kind == PX_DEVICE_CUDA;
    assert_eq!((products, on_tensor_cores > 0), (3 * DENSE_LAYERS, is_cuda));
    for _ in 0..2 {
        step();
    }
    let costs =
        counted([c"graph_launches", c"launches", c"allocations"], || assert!(step() < first_loss));
    assert_eq!(costs, [1, 0, 0]);
    [px_model_free(model), px_optimizer_free(optimizer)].into_iter().for_each(ok);
}
