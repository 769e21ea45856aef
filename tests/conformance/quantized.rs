//! Quantized matrices through their C functions. `tests/python/test_gguf.py` compares the blocks
//! themselves with those of the format's own package.

use crate::prelude::*;

/// Each with its block's length and the bits of its codes.
const FORMATS: [(px_quantization, usize, i32); 8] = [
    (PX_QUANTIZATION_Q8_0, 32, 8),
    (PX_QUANTIZATION_Q4_0, 32, 4),
    (PX_QUANTIZATION_Q4_1, 32, 4),
    (PX_QUANTIZATION_Q5_0, 32, 5),
    (PX_QUANTIZATION_Q5_1, 32, 5),
    (PX_QUANTIZATION_Q4_K, 256, 4),
    (PX_QUANTIZATION_Q5_K, 256, 5),
    (PX_QUANTIZATION_Q6_K, 256, 6),
];

struct Weight<'a> {
    device: &'a Device,
    format: px_quantization,
    shape: [usize; 2],
    blocks: Tensor,
}

impl<'a> Weight<'a> {
    fn unfilled(device: &'a Device, format: px_quantization, shape: [usize; 2]) -> Self {
        let mut bytes = std::mem::MaybeUninit::uninit();
        ok(px_quantized_bytes(format, shape[0] as i64, shape[1] as i64, Some(&mut bytes)));
        // SAFETY: the call has written it.
        let blocks = device.poisoned(U8, &[unsafe { bytes.assume_init() }], Packed);
        Self { device, format, shape, blocks }
    }

    fn of(device: &'a Device, format: px_quantization, x: &Tensor) -> Self {
        let weight = Self::unfilled(device, format, [x.shape[0], x.shape[1]]);
        ok(px_quantize(device.handle, format, x.arg(), weight.blocks.arg()));
        weight
    }

    fn values(&self, dtype: Dtype, layout: Layout) -> Tensor {
        let out = self.device.poisoned(dtype, &self.shape, layout);
        ok(px_dequantize(self.device.handle, self.format, self.blocks.arg(), out.arg()));
        out
    }

    fn times(&self, x: &Tensor, bias: Option<&Tensor>, layout: Layout) -> Tensor {
        let (handle, blocks) = (self.device.handle, self.blocks.arg());
        let out = self.device.poisoned(F32, &[x.shape[0], self.shape[0]], layout);
        ok(px_quantized_linear(
            handle,
            self.format,
            x.arg(),
            blocks,
            bias.and_then(Tensor::arg),
            out.arg(),
        ));
        out
    }
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / count).sqrt()
}

/// Uniform values on a grid with so many steps have an error of a step over the root of 12.
#[test]
fn the_error_is_that_of_rounding_to_the_formats_grid() {
    for device in devices() {
        for ((format, block, bits), layouts) in FORMATS.into_iter().zip(LAYOUTS.iter().cycle()) {
            let x = device.uniform(F32, &[19, 2 * block], layouts[0], -3.0, 3.0);
            let weight = Weight::of(&device, format, &x);
            let found = weight.values(F32, layouts[2]);
            let errors = found.reals().into_iter().zip(x.reals()).map(|(a, b)| a - b);
            let (error, step) = (root_mean_square(errors), 6.0 / 2f64.powi(bits));
            assert!(error < 1.1 * step / 12f64.sqrt(), "format {format} has the error {error}");
            for dtype in [F16, Bf16] {
                expect_close("the values", &weight.values(dtype, layouts[2]), &exacts(&found));
            }
        }
    }
}

/// The plain grid has the block's peak at its negative end. On normal values, fitting the scale to its
/// codes takes 1.4% off its error, and trying other grids too takes off 5%.
#[test]
fn the_search_for_a_scale_beats_the_plain_grid() {
    let device = Device::open();
    for (format, block, bits) in [0, 1, 3].map(|index| FORMATS[index]) {
        let normal = |_| device.random_reals(12, -0.5, 0.5).iter().sum();
        let values: Vec<f64> = (0..300 * block).map(normal).collect();
        let x = device.reals(F32, &[300, block], Packed, &values);
        let half = 2f64.powi(bits - 1);
        let on_plain_grid = values.chunks(block).flat_map(|own| {
            let step = own.iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -half;
            own.iter().map(move |value| (value / step).round().min(half - 1.0) * step)
        });
        let searched = Weight::of(&device, format, &x).values(F32, Packed).reals();
        let [found, plain] = [searched, on_plain_grid.collect()]
            .map(|own| root_mean_square(own.iter().zip(&values).map(|(a, b)| a - b)));
        assert!(found < 0.97 * plain, "format {format} has the error {found}, against {plain}");
    }
}

#[test]
fn groups_of_zeros_and_of_one_value_are_kept() {
    let device = Device::open();
    let rows = [0.0, 0.5, -0.25, 1e-30].map(|value| vec![value; 256]).concat();
    for (format, ..) in FORMATS {
        let found = Weight::of(&device, format, &device.reals(F32, &[4, 256], Packed, &rows));
        for (found, expected) in found.values(F32, Packed).reals().into_iter().zip(&rows) {
            assert!(
                (found - expected).abs() <= 1e-3 * expected.abs() + 1e-30,
                "format {format}: {found}"
            );
        }
    }
}

#[test]
fn what_a_format_cannot_hold_is_refused() {
    let device = Device::open();
    for ((format, block, _), value) in
        FORMATS.into_iter().zip([NAN, INFINITY, -1e30].into_iter().cycle())
    {
        let (mut values, weight) =
            (vec![1.0; block], Weight::unfilled(&device, format, [1, block]));
        values[block - 3] = value;
        let x = device.reals(F32, &[1, block], Packed, &values);
        let status = px_quantize(device.handle, format, x.arg(), weight.blocks.arg());
        refused(status, PX_ERROR_DATA, &["not finite, or is too large"]);
    }
}

/// Inputs that are whole numbers up to 127, in each group times its own power of two, lose nothing when
/// they are rounded to bytes. The first row's groups are all at one end, which would saturate short sums.
fn exact_inputs(device: &Device, [rows, cols]: [usize; 2]) -> Vec<f64> {
    let element = |index: usize| {
        let (group, is_peak) = (index / 32, index % 16 == index / 16 % 16 || index < cols);
        let code = if is_peak { 127.0 } else { (device.random_word() % 255) as f64 - 127.0 };
        code * [1.0, -0.25, 0.0, 0.125][group % 4] / 64.0
    };
    (0..rows * cols).map(element).collect()
}

/// `relative` bounds the error of each term.
fn expect_products(
    what: &str,
    found: &Tensor,
    [left, right]: [&[f64]; 2],
    bias: &[f64],
    relative: f64,
) {
    let (cols, depth) = (found.shape[1], right.len() / found.shape[1]);
    for (index, found) in found.reals().into_iter().enumerate() {
        let pairs =
            left[index / cols * depth..][..depth].iter().zip(&right[index % cols * depth..]);
        let terms: Vec<_> =
            pairs.map(|(a, b)| a * b).chain(bias.get(index % cols).copied()).collect();
        let (expected, size): (f64, f64) =
            (terms.iter().sum(), terms.iter().map(|term| term.abs()).sum());
        assert!(
            (found - expected).abs() <= relative * size,
            "{what}[{index}] is {found}, expected {expected}"
        );
    }
}

#[test]
fn products_equal_those_of_the_dequantized_weights() {
    let sizes = [[1, 3, 35], [2, 1, 16], [5, 2, 1], [17, 1, 19]];
    for device in devices() {
        let mut turns = LAYOUTS.iter().cycle().zip(NARROW_FLOATS.iter().cycle());
        for ((format, block, _), [rows, blocks, outputs]) in
            FORMATS.iter().flat_map(|&own| sizes.map(|size| (own, size)))
        {
            let ((layouts, &dtype), inputs) = (turns.next().unwrap(), blocks * block);
            let mut values = device.random_reals(outputs * inputs, -2.0, 2.0);
            values[..inputs].fill(2.0);
            let weight = Weight::of(
                &device,
                format,
                &device.reals(F32, &[outputs, inputs], Packed, &values),
            );
            let x = device.reals(
                dtype,
                &[rows, inputs],
                layouts[0],
                &exact_inputs(&device, [rows, inputs]),
            );
            let bias = (rows != 2).then(|| device.random(F32, &[outputs], layouts[1]));
            let (what, values) = (
                format!("format {format} on {rows} rows of {dtype:?}"),
                weight.values(F32, Packed),
            );
            // For many rows a GPU rounds the weights to tf32 or to the inputs' type.
            let relative =
                if is_cpu() || rows <= 16 { 1e-6 } else { dtype.roundoff().max(2f64.powi(-10)) };
            let (found, biases) =
                (weight.times(&x, bias.as_ref(), layouts[2]), bias.map(|own| own.reals()));
            expect_products(
                &what,
                &found,
                [&x.reals(), &values.reals()],
                &biases.unwrap_or_default(),
                relative,
            );

            let (dy, dx) = (
                device.random(dtype, &[rows, outputs], layouts[0]),
                device.poisoned(dtype, &[rows, inputs], layouts[2]),
            );
            ok(px_quantized_linear_backward(
                device.handle,
                format,
                weight.blocks.arg(),
                dy.arg(),
                PX_OVERWRITE,
                dx.arg(),
            ));
            let values = values.reals();
            let columns: Vec<_> =
                (0..values.len()).map(|at| values[at % outputs * inputs + at / outputs]).collect();
            expect_products(
                &what,
                &dx,
                [&dy.reals(), &columns],
                &[],
                1e-6 + 2.0 * dtype.roundoff(),
            );
        }
    }
}

#[test]
fn the_backward_pass_adds_to_a_gradient_if_asked() {
    for device in devices() {
        let format = PX_QUANTIZATION_Q8_0;
        let weight = Weight::of(&device, format, &device.random(F32, &[3, 128], Packed));
        for &dtype in NARROW_FLOATS {
            let dy = device.reals(dtype, &[1, 3], Packed, &[0.0, 1.0, 0.0]);
            let dx = device.poisoned(dtype, &[1, 128], Packed);
            let [once, twice] = [PX_OVERWRITE, PX_ACCUMULATE].map(|mode| {
                let (blocks, dy) = (weight.blocks.arg(), dy.arg());
                ok(px_quantized_linear_backward(device.handle, format, blocks, dy, mode, dx.arg()));
                dx.reals()
            });
            assert!(once.iter().any(|&value| value != 0.0));
            assert_eq!(twice, once.iter().map(|value| 2.0 * value).collect::<Vec<_>>());
        }
    }
}

#[test]
fn other_inputs_are_rounded_to_the_nearest_byte_and_nan_spreads_along_its_row_only() {
    for device in devices() {
        let identity: Vec<_> = (0..64 * 64).map(|at| f64::from(at / 64 == at % 64)).collect();
        let weight = Weight::of(
            &device,
            PX_QUANTIZATION_Q4_0,
            &device.reals(F32, &[64, 64], Packed, &identity),
        );
        let mut values = device.random_reals(3 * 64, -1.0, 1.0);
        values[70] = NAN;
        let found =
            weight.times(&device.reals(F32, &[3, 64], Packed, &values), None, Packed).reals();
        for (index, (found, expected)) in found.into_iter().zip(values).enumerate() {
            assert!(if index / 64 == 1 {
                found.is_nan()
            } else {
                (found - expected).abs() < 0.501 / 127.0
            });
        }
    }
}

#[test]
fn large_products_have_the_same_bits_at_any_thread_count_and_batch_size() {
    if skips_large() {
        return;
    }
    for (&simd, (format, ..)) in
        simd_levels().iter().cycle().zip([0, 1, 5, 7].map(|index| FORMATS[index]))
    {
        expect_same_bits_at_any_thread_count(simd, &|device| {
            let weight = Weight::of(device, format, &device.random(F32, &[530, 1280], Packed));
            let values = exact_inputs(device, [131, 1280]);
            let all = weight.times(&device.reals(F32, &[131, 1280], Packed, &values), None, Packed);
            let last = weight.times(
                &device.reals(F32, &[1, 1280], Packed, &values[130 * 1280..]),
                None,
                Packed,
            );
            let relative = if is_cpu() { 1e-6 } else { 2f64.powi(-10) };
            expect_products(
                "the product",
                &all,
                [&values, &weight.values(F32, Packed).reals()],
                &[],
                relative,
            );
            assert!(!is_cpu() || last.bits() == all.bits()[130 * 530..]);
        });
    }
}
