//! Which kernels attention takes. The conformance suite judges their results.

use crate::prelude::*;

test_on_both_vendors!(
    half_types_take_nvidias_tensor_cores,
    the_causal_mask_saves_half_the_products,
    what_is_hidden_changes_no_bit,
    a_head_gives_the_same_bits_among_many,
    a_warm_call_neither_allocates_nor_waits,
);

/// Among NVIDIA's emulated cards, the first has wgmma for the experimental kernels, and the second has only mma.
fn cards(gpu: &Vendor) -> impl Iterator<Item = Device> {
    (0..if gpu.kind == PX_DEVICE_CUDA { 2 } else { 1 }).map(|index| gpu.open(index))
}

/// One head, attending to itself.
struct Head<'a> {
    device: &'a Device,
    options: px_attention_options,
    /// q, k, v and dy.
    inputs: [Tensor; 4],
    /// y, dq, dk and dv.
    outputs: [Tensor; 4],
    lse: Tensor,
}

impl<'a> Head<'a> {
    fn new(device: &'a Device, dtype: Dtype, length: usize, channels: usize, causal: bool) -> Self {
        Self::of_samples(device, dtype, [1, length, 1, channels], causal)
    }

    fn of_samples(device: &'a Device, dtype: Dtype, shape: [usize; 4], causal: bool) -> Self {
        Self {
            device,
            options: px_attention_options {
                causal: causal.into(),
                ..defaults(px_attention_options_init)
            },
            inputs: [(); 4].map(|()| device.random(dtype, &shape, Packed)),
            outputs: [(); 4].map(|()| device.poisoned(dtype, &shape, Packed)),
            lse: device.poisoned(dtype.computed(), &[shape[0], 1, shape[1]], Packed),
        }
    }

    fn queue_both_passes(&self) {
        let (handle, options, lse) = (self.device.handle, &self.options, self.lse.arg());
        let [[q, k, v, dy], [y, dq, dk, dv]] =
            [&self.inputs, &self.outputs].map(|tensors| tensors.each_ref().map(Tensor::arg));
        // SAFETY: the options have their size set.
        unsafe {
            ok(px_attention(handle, q, k, v, None, options, y, lse, None));
            ok(px_attention_backward(
                handle,
                q,
                k,
                v,
                None,
                options,
                y,
                lse,
                dy,
                PX_OVERWRITE,
                dq,
                dk,
                dv,
            ));
        }
    }

    fn tensor_core_products(&self) -> i64 {
        counted([c"tensor_core_products"], || {
            self.queue_both_passes();
            ok(px_device_synchronize(self.device.handle));
        })[0]
    }
}

fn half_types_take_nvidias_tensor_cores(gpu: &Vendor) {
    let device = gpu.open(0);
    for (dtype, channels, fits) in
        [(F16, 64, true), (Bf16, 128, true), (Bf16, 40, true), (Bf16, 20, false), (F32, 64, false)]
    {
        let products = Head::new(&device, dtype, 16, channels, false).tensor_core_products();
        assert_eq!(products > 0, fits && gpu.kind == PX_DEVICE_CUDA, "{channels} of {dtype:?}");
    }
}

fn the_causal_mask_saves_half_the_products(gpu: &Vendor) {
    for device in cards(gpu).filter(|_| gpu.kind == PX_DEVICE_CUDA) {
        let [full, causal] = [false, true]
            .map(|causal| Head::new(&device, Bf16, 384, 64, causal).tensor_core_products());
        assert!(10 * causal < 6 * full, "{causal} of {full}");
    }
}

fn what_is_hidden_changes_no_bit(gpu: &Vendor) {
    cards(gpu).for_each(|device| expect_no_bit_from_hidden_position(&device));
}

/// The position lies within a tile, so its neighbours on both sides share products with it.
fn expect_no_bit_from_hidden_position(device: &Device) {
    const POSITION: usize = 53;
    for (dtype, channels) in [(F16, 64), (Bf16, 128), (F32, 64)] {
        let head = Head::new(device, dtype, 70, channels, true);
        let results = || {
            head.queue_both_passes();
            head.outputs.each_ref().map(Tensor::bits)
        };
        let (clean, start) = (results(), POSITION * channels);
        let (earlier, later) = (0..start, start + channels..70 * channels);
        // A key or value is hidden from y and dq before it; a query or dy from dk and dv after it.
        for (inputs, outputs, range) in [([1, 2], [0, 1], earlier), ([0, 3], [2, 3], later)] {
            let saved = inputs.map(|which| head.inputs[which].reals());
            for ((which, values), poison) in
                inputs.iter().zip(&saved).zip([f64::NAN, f64::INFINITY])
            {
                let mut spoiled = values.clone();
                spoiled[start + channels - 1] = poison;
                head.inputs[*which].set_reals(&spoiled);
            }
            let found = results();
            for which in outputs {
                assert!(found[which] != clean[which]);
                assert!(
                    found[which][range.clone()] == clean[which][range.clone()],
                    "{dtype:?}, output {which}"
                );
            }
            inputs
                .iter()
                .zip(&saved)
                .for_each(|(&which, values)| head.inputs[which].set_reals(values));
        }
    }
}

/// With more tiles than the card has room for blocks, each block on Hopper takes several.
fn a_head_gives_the_same_bits_among_many(gpu: &Vendor) {
    const SAMPLES: usize = 135;
    if gpu.kind != PX_DEVICE_CUDA {
        return;
    }
    let device = gpu.open(0);
    let [one, many] =
        [1, SAMPLES].map(|samples| Head::of_samples(&device, Bf16, [samples, 257, 1, 8], true));
    for (single, repeated) in one.inputs.iter().zip(&many.inputs) {
        repeated.set_reals(&single.reals().repeat(SAMPLES));
    }
    one.queue_both_passes();
    many.queue_both_passes();
    for (which, (single, repeated)) in one.outputs.iter().zip(&many.outputs).enumerate() {
        assert!(repeated.bits() == single.bits().repeat(SAMPLES), "output {which}");
    }
}

fn a_warm_call_neither_allocates_nor_waits(gpu: &Vendor) {
    for (index, device) in cards(gpu).enumerate() {
        let head = Head::new(&device, Bf16, 20, 64, true);
        head.queue_both_passes();
        let costs = counted([c"allocations", c"synchronizations", c"launches"], || {
            head.queue_both_passes()
        });
        // The kernels for Hopper need none for the statistics.
        let uses_wgmma = gpu.kind == PX_DEVICE_CUDA
            && index == 0
            && std::env::var("PULSATRIX_EXPERIMENTAL_KERNELS").is_ok_and(|value| value == "1");
        assert_eq!(costs, [0, 0, if uses_wgmma { 3 } else { 4 }]);
    }
}
