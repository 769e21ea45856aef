//! Warm calls allocate nothing. The heap is counted here, and the device counts its own blocks,
//! since it maps the large ones.

#![allow(unsafe_code)]

#[path = "models/calls.rs"]
#[allow(dead_code)]
mod calls;
#[path = "models/language.rs"]
#[allow(dead_code)]
mod language;
mod support;

use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;

use calls::*;
use language::*;
use pulsatrix::*;
use support::{Layout::Packed, *};

thread_local! {
    /// For each thread, because tests run side by side.
    static HEAP_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it is the system's allocator. Growing and zeroing go through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        HEAP_ALLOCATIONS.set(HEAP_ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: alloc::Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Bench {
    device: Device,
    /// With one thread all work is on the caller's, and a pool has no bookkeeping.
    counts_heap: bool,
    model: Model,
    data: Data,
}

impl Bench {
    fn each() -> impl Iterator<Item = Self> {
        let (inputs, units, rows) = if skips_large() { (6, 4, 10) } else { (784, 128, 300) };
        [(1, F32), (1, U8), (3, F32)].into_iter().map(move |(threads, dtype)| {
            let device = Device::at(PX_SIMD_AUTO, threads);
            let model = Model::new(&device, F32, 0);
            let hidden = model.dense(c"hidden", model.input(&[inputs]), units, PX_UNARY_RELU);
            let dropped = produced(|out| px_model_dropout(model.0, hidden, 0.1, out));
            let normed = produced(|out| model.try_layer_norm(None, dropped, 1e-5, 0, out));
            model.dense(c"logits", normed, 10, PX_UNARY_IDENTITY);
            let data = Data::new(
                vec![device.uniform(dtype, &[rows, inputs], Packed, 0.0, 2.0)],
                device.uniform(I64, &[rows], Packed, 0.0, 10.0),
                PX_LOSS_CROSS_ENTROPY,
            );
            Self { device, counts_heap: threads == 1 && is_cpu(), model, data }
        })
    }

    /// With dropout, where the architecture has it.
    fn transformers() -> impl Iterator<Item = Self> {
        let precisions = [PX_PRECISION_FULL, PX_PRECISION_BF16, PX_PRECISION_F16];
        let names = ARCHITECTURES.into_iter().chain(SCANNING);
        names.flat_map(move |name| precisions.map(|precision| (name, precision))).map(
            |(name, precision)| {
                let device = Device::at(PX_SIMD_AUTO, 1);
                let model =
                    Model::pretrained(&device, &tiny(name), loading(0)).with_precision(precision);
                let data = Expected::of(name).batch(&device, 0);
                Self { device, counts_heap: is_cpu(), model, data }
            },
        )
    }

    /// Of the device and of the heap, so far.
    fn counts(&self) -> [u64; 2] {
        [
            self.device.memory_stats().allocations,
            if self.counts_heap { HEAP_ALLOCATIONS.get() } else { 0 },
        ]
    }

    #[track_caller]
    fn expect_only_the_first_allocates(&self, what: &str, call: impl Fn() -> px_status) {
        let cold = self.counts();
        ok(call());
        let warm = self.counts();
        assert!(
            warm[0] > cold[0] && (warm[1] > cold[1] || !self.counts_heap),
            "{what}: the counters are blind"
        );
        (0..3).for_each(|_| ok(call()));
        assert_eq!(self.counts(), warm, "{what}");
    }
}

#[test]
fn a_warm_training_step() {
    for bench in Bench::each() {
        for method in METHODS {
            let optimizer = Optimizer::new(&bench.device, method);
            bench.expect_only_the_first_allocates(&format!("method {method}"), || {
                bench.model.step(&optimizer, &bench.data);
                bench.model.try_step(&optimizer, &bench.data, None)
            });
        }
    }
}

#[test]
fn a_warm_prediction_and_a_warm_split_pass() {
    for bench in Bench::each() {
        let (model, inputs) = (&bench.model, bench.data.views());
        let outputs = model.outputs(&bench.device, bench.data.targets.count());
        let outputs = views(&outputs);
        bench.expect_only_the_first_allocates("a prediction", || {
            model.try_predict(inputs, &outputs)
        });
        bench.expect_only_the_first_allocates("a split pass", || {
            ok(model.try_forward(inputs, 0, &outputs));
            model.backward(&outputs, PX_OVERWRITE, &[])
        });
    }
}

#[test]
fn the_later_epochs_of_a_fit() {
    for bench in Bench::each() {
        for (method, shuffle) in
            [(PX_OPTIMIZER_ADAM, 1), (PX_OPTIMIZER_SGD, 0), (PX_OPTIMIZER_LBFGS, 0)]
        {
            let options = px_fit_options {
                shuffle,
                validation_inputs: bench.data.views().as_ptr(),
                validation_targets: &raw const bench.data.targets.raw,
                // The last batch is short.
                ..fit_options(7, bench.data.targets.count() as u64 * 2 / 5)
            };
            let (optimizer, mut counts) =
                (Optimizer::new(&bench.device, method), Vec::with_capacity(7));
            bench.model.watch_fit(&optimizer, &bench.data, options, &mut |_| {
                counts.push(bench.counts());
                PX_OK
            });
            assert_eq!(counts, [counts[0]; 7], "method {method}");
        }
    }
}

#[test]
fn a_warm_step_of_a_transformer() {
    for bench in Bench::transformers() {
        let optimizer = Optimizer::new(&bench.device, PX_OPTIMIZER_ADAMW);
        // A batch at another address has the ops made again.
        let other = next_tokens(&bench.device, 2, &random_ids(&bench.device, 13, 300));
        bench.expect_only_the_first_allocates("a transformer", || {
            ok(bench.model.try_step(&optimizer, &other, None));
            bench.model.try_step(&optimizer, &bench.data, None)
        });
        assert!(optimizer.progress().steps > 0);
    }
}

/// Only the device counts, since an explanation lists its rules and results on the heap.
#[test]
fn a_warm_explanation() {
    for bench in Bench::each().chain(Bench::transformers().take(1)) {
        let bench = Bench { counts_heap: false, ..bench };
        let (inputs, null) = (bench.data.views(), std::ptr::null_mut());
        let relevance = bench.device.poisoned(F32, &bench.data.inputs[0].shape, Packed);
        // SAFETY: one tensor each.
        bench.expect_only_the_first_allocates("an explanation", || unsafe {
            let defaults = std::ptr::null();
            px_model_explain(
                bench.model.0,
                inputs.as_ptr(),
                1,
                defaults,
                &relevance.raw,
                1,
                null,
                0,
            )
        });
    }
}

/// The first token comes from the prompt's plan, and the second warms that of all later ones.
#[test]
fn the_later_tokens_of_a_generation() {
    for bench in Bench::transformers() {
        let nucleus = px_generate_options { top_p: 0.9, ..sampled(0) };
        for options in [greedy(), nucleus, px_generate_options { top_k: 40, ..nucleus }] {
            let mut counts = Vec::with_capacity(20);
            let generated = bench.model.try_generate(&[1, 2, 3], 20, options, &mut |_| {
                counts.push(bench.counts());
                PX_OK
            });
            ok(generated.status);
            assert_eq!(counts[1..], [counts[1]; 19]);
        }
    }
}

#[test]
fn a_warm_step_of_a_convolutional_network() {
    let device = Device::at(PX_SIMD_AUTO, 1);
    let model = Model::new(&device, F32, 0);
    let window = px_window_options { kernel: [2; 2], ..defaults(px_window_options_init) };
    let x = produced(|out| px_model_images(model.0, 2, 5, 5, out));
    // SAFETY: strings and a struct.
    let x = unsafe {
        let x = produced(|out| {
            px_model_conv2d(model.0, c"conv".as_ptr(), x, 4, &window, 1, PX_UNARY_RELU, 0, out)
        });
        let x = produced(|out| px_model_batch_norm(model.0, c"norm".as_ptr(), x, 1e-5, 0.1, out));
        produced(|out| px_model_pool2d(model.0, x, PX_POOL_MAX, &window, 0, out))
    };
    model.dense(c"logits", produced(|out| px_model_flatten(model.0, x, out)), 3, PX_UNARY_IDENTITY);
    let data = Data::new(
        vec![device.random(F32, &[4, 2, 5, 5], Packed)],
        device.uniform(I64, &[4], Packed, 0.0, 3.0),
        PX_LOSS_CROSS_ENTROPY,
    );
    let bench = Bench { device, counts_heap: is_cpu(), model, data };
    let optimizer = Optimizer::new(&bench.device, PX_OPTIMIZER_ADAM);
    bench.expect_only_the_first_allocates("a CNN", || {
        bench.model.step(&optimizer, &bench.data);
        bench.model.try_step(&optimizer, &bench.data, None)
    });
}

#[test]
fn warm_recurrent_layers() {
    let device = Device::at(PX_SIMD_AUTO, 1);
    let model = Model::new(&device, F32, 0);
    let x = produced(|out| px_model_sequences(model.0, 4, out));
    let lengths = produced(|out| px_model_lengths(model.0, out));
    let options =
        px_recurrent_options { bidirectional: 1, lengths, ..defaults(px_recurrent_options_init) };
    // SAFETY: a struct; names and decays may be NULL.
    let x = unsafe {
        let x = produced(|out| {
            px_model_retnet_block(model.0, pointer(None), x, 2, std::ptr::null(), 0, out)
        });
        produced(|out| {
            px_model_recurrent(model.0, pointer(None), x, PX_CELL_LSTM, 3, &options, out)
        })
    };
    produced(|out| px_model_last_step(model.0, x, lengths, 1, out));
    let batches = [(); 2].map(|()| {
        let inputs = vec![device.random(F32, &[2, 3, 4], Packed), device.vector(I32, &[3.0, 1.0])];
        Data::new(inputs, device.random(F32, &[2, 6], Packed), PX_LOSS_MSE)
    });
    let ([data, other], optimizer) = (batches, Optimizer::new(&device, PX_OPTIMIZER_ADAM));
    let bench = Bench { device, counts_heap: is_cpu(), model, data };
    bench.expect_only_the_first_allocates("a step", || {
        bench.model.step(&optimizer, &other);
        bench.model.try_step(&optimizer, &bench.data, None)
    });
}

#[test]
fn a_warm_agent() {
    let device = Device::at(PX_SIMD_AUTO, 1);
    let model = Model::new(&device, F32, 0);
    let hidden = model.dense(c"first", model.input(&[4]), 64, PX_UNARY_TANH);
    model.dense(c"logits", model.dense(c"second", hidden, 64, PX_UNARY_TANH), 2, PX_UNARY_IDENTITY);
    let (states, actions) = (device.random(F32, &[3, 4], Packed), device.vector(I32, &[0.0; 3]));
    let data = Data::new(vec![states], actions, PX_LOSS_PPO)
        .with_targets([(); 2].map(|()| device.random(F32, &[3], Packed)));
    let (target, state) = (model.clone_to(&device), device.random(F32, &[1, 4], Packed));
    let (logits, action) = (device.random(F32, &[1, 2], Packed), device.vector(I32, &[0.0]));
    let bench = Bench { device, counts_heap: is_cpu(), model, data };
    let (on, adam) = (bench.device.handle, Optimizer::new(&bench.device, PX_OPTIMIZER_ADAM));
    bench.expect_only_the_first_allocates("acting", || {
        ok(bench.model.try_predict(&[state.raw], &[logits.raw]));
        px_sample_categorical(on, 0, 0, 0, 0, logits.arg(), action.arg(), None)
    });
    bench.expect_only_the_first_allocates("learning", || {
        ok(bench.model.try_step(&adam, &bench.data, None));
        px_model_polyak_blend(target.0, bench.model.0, 0.01)
    });
}
