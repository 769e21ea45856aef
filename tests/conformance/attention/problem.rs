//! One attention problem: its operands on a device, both passes, and their judgement.

use crate::prelude::*;
use crate::reference::attention::{Attention, Forward};
use crate::reference::random::{draw, dropout_factor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Padding {
    Absent,
    /// Each item of the batch hides more of its last keys.
    Trailing,
    /// It hides the first two thirds, so whole tiles pass before a query meets its first key.
    Leading,
    Scattered,
    Total,
}

#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// Batch, queries, keys, heads, key heads and channels.
    pub sizes: [usize; 6],
    pub causal: bool,
    pub window: usize,
    pub padding: Padding,
    pub scale: f64,
    pub dropout: f64,
    /// Of `q`, the other inputs and the outputs.
    pub layouts: [Layout; 3],
    /// `q`, `k` and `v` are slices of one tensor, and their gradients of another.
    pub is_packed: bool,
}

pub fn unmasked(sizes: [usize; 6]) -> Problem {
    Problem {
        sizes,
        causal: false,
        window: 0,
        padding: Padding::Absent,
        scale: 0.0,
        dropout: 0.0,
        layouts: [Packed; 3],
        is_packed: false,
    }
}

pub fn causal(sizes: [usize; 6]) -> Problem {
    Problem { causal: true, ..unmasked(sizes) }
}

impl Problem {
    /// Of `q`, `k` and `v`.
    pub fn shapes(&self) -> [[usize; 4]; 3] {
        let [batch, queries, keys, heads, key_heads, channels] = self.sizes;
        let of_keys = [batch, keys, key_heads, channels];
        [[batch, queries, heads, channels], of_keys, of_keys]
    }

    pub fn weights_shape(&self) -> [usize; 4] {
        let [batch, queries, keys, heads, ..] = self.sizes;
        [batch, heads, queries, keys]
    }

    pub fn random_values(&self, device: &Device) -> [Vec<f64>; 3] {
        self.shapes().map(|shape| device.random_reals(shape.iter().product(), -2.0, 2.0))
    }

    /// Draws the operands, and judges both passes.
    pub fn check(&self, device: &Device, dtype: Dtype) {
        Trial::new(device, dtype, *self).check();
    }

    fn key_mask(&self, device: &Device) -> Option<Tensor> {
        let [batch, _, keys, ..] = self.sizes;
        let dtypes = [Bool, I8, U8, I32, I64, U64];
        let dtype = dtypes[device.random_word() as usize % dtypes.len()];
        let is_shown = |item: usize, key: usize| match self.padding {
            Padding::Absent => true,
            Padding::Trailing => key < keys * (batch - item) / (batch + 1),
            Padding::Leading => key >= 2 * keys / 3 + item,
            Padding::Scattered => !device.random_word().is_multiple_of(3),
            Padding::Total => false,
        };
        // Any one bit shows a key, so a kernel must read the whole element.
        let bit =
            |index| u64::from(is_shown(index / keys, index % keys)) << (index % (8 * dtype.size()));
        let bits: Vec<_> = (0..batch * keys).map(bit).collect();
        (self.padding != Padding::Absent)
            .then(|| device.bits(dtype, &[batch, keys], self.layouts[1], &bits))
    }
}

/// `q`, `k` and `v`, or their gradients: three tensors, or slices of one.
pub struct Triple {
    pub tensors: Vec<Tensor>,
    pub views: [px_tensor; 3],
    /// The elements of each at one position.
    widths: [usize; 3],
}

impl Triple {
    pub fn new(
        device: &Device,
        dtype: Dtype,
        problem: &Problem,
        layouts: [Layout; 3],
        values: &[Vec<f64>; 3],
    ) -> Self {
        let shapes = problem.shapes();
        let widths = shapes.map(|shape| shape[2] * shape[3]);
        if !problem.is_packed {
            let tensors = [0, 1, 2]
                .map(|part| device.reals(dtype, &shapes[part], layouts[part], &values[part]));
            let views = tensors.each_ref().map(|tensor| tensor.raw);
            return Self { tensors: tensors.into(), views, widths };
        }
        let [batch, length, keys, heads, key_heads, channels] = problem.sizes;
        assert_eq!(length, keys, "a packed projection has a key for each query");
        let pieces = (0..batch * length).flat_map(|position| {
            [0, 1, 2].map(|part| &values[part][position * widths[part]..][..widths[part]])
        });
        let shape = [batch, length, heads + 2 * key_heads, channels];
        let whole = device.reals(dtype, &shape, Packed, &pieces.collect::<Vec<_>>().concat());
        let pitch: usize = widths.iter().sum();
        let views = [0, 1, 2].map(|part| {
            strided(
                view(whole.raw.buffer, dtype, &shapes[part]),
                whole.raw.offset as usize + widths[..part].iter().sum::<usize>() * dtype.size(),
                &[length * pitch, pitch, channels, 1],
            )
        });
        Self { tensors: vec![whole], views, widths }
    }

    pub fn reals(&self) -> [Vec<f64>; 3] {
        let [whole] = &self.tensors[..] else {
            return [0, 1, 2].map(|part| self.tensors[part].reals());
        };
        let (values, widths) = (whole.reals(), self.widths);
        [0, 1, 2].map(|part| {
            let start: usize = widths[..part].iter().sum();
            let positions = values.chunks(widths.iter().sum());
            positions.flat_map(|position| &position[start..][..widths[part]]).copied().collect()
        })
    }
}

/// A problem with its inputs, and room for what the forward pass leaves to the backward one.
pub struct Trial<'a> {
    pub device: &'a Device,
    pub dtype: Dtype,
    pub problem: Problem,
    pub options: px_attention_options,
    pub qkv: Triple,
    pub key_mask: Option<Tensor>,
    pub dy: Tensor,
    pub out: Tensor,
    pub lse: Tensor,
}

impl<'a> Trial<'a> {
    pub fn new(device: &'a Device, dtype: Dtype, problem: Problem) -> Self {
        let ([first, second, written], shape) = (problem.layouts, problem.shapes()[0]);
        let options = px_attention_options {
            scale: problem.scale,
            dropout: problem.dropout,
            seed: device.random_word(),
            item: device.random_word(),
            stage: device.random_word() as u32,
            causal: problem.causal.into(),
            window: problem.window as i64,
            ..defaults(px_attention_options_init)
        };
        let values = problem.random_values(device);
        Self {
            qkv: Triple::new(device, dtype, &problem, [first, second, second], &values),
            key_mask: problem.key_mask(device),
            dy: device.random(dtype, &shape, second),
            out: device.poisoned(dtype, &shape, written),
            lse: device.poisoned(dtype.computed(), &problem.weights_shape()[..3], written),
            device,
            dtype,
            problem,
            options,
        }
    }

    pub fn edit_qkv(&mut self, edit: impl FnOnce(&mut [Vec<f64>; 3])) {
        let (mut values, [first, second, _]) = (self.qkv.reals(), self.problem.layouts);
        edit(&mut values);
        self.qkv =
            Triple::new(self.device, self.dtype, &self.problem, [first, second, second], &values);
    }

    /// Of (batch, keys).
    pub fn shown_keys(&self) -> Vec<bool> {
        let [batch, _, keys, ..] = self.problem.sizes;
        let shown = |mask: &Tensor| mask.bits().iter().map(|&bits| bits != 0).collect();
        self.key_mask.as_ref().map_or(vec![true; batch * keys], shown)
    }

    pub fn forward(&self, lse: Option<&px_tensor>, weights: Option<&px_tensor>) {
        let ([q, k, v], mask) = (self.qkv.views.each_ref().map(Some), optional(&self.key_mask));
        self.out.set_reals(&vec![NAN; self.out.count()]);
        // SAFETY: the options have their size set.
        ok(unsafe {
            px_attention(
                self.device.handle,
                q,
                k,
                v,
                mask,
                &self.options,
                self.out.arg(),
                lse,
                weights,
            )
        });
    }

    /// Writes the gradients that `subset` names as a mask. Returns all three, and what they held.
    pub fn backward(&self, mode: px_write_mode, subset: usize) -> (Triple, [Vec<f64>; 3]) {
        let Self { device, dtype, ref problem, .. } = *self;
        let mut values = problem.random_values(device);
        if mode == PX_OVERWRITE {
            values.iter_mut().for_each(|values| values.fill(NAN));
        }
        let gradients = Triple::new(device, dtype, problem, [problem.layouts[2]; 3], &values);
        let old = gradients.reals();
        let ([q, k, v], mask) = (self.qkv.views.each_ref().map(Some), optional(&self.key_mask));
        let [dq, dk, dv] =
            [0, 1, 2].map(|part| (subset >> part & 1 != 0).then(|| &gradients.views[part]));
        let [y, lse, dy] = [&self.out, &self.lse, &self.dy].map(Tensor::arg);
        // SAFETY: the options have their size set.
        ok(unsafe {
            px_attention_backward(
                device.handle,
                q,
                k,
                v,
                mask,
                &self.options,
                y,
                lse,
                dy,
                mode,
                dq,
                dk,
                dv,
            )
        });
        (gradients, old)
    }

    /// Both passes, without the weights as in training, in a mode that the seed picks.
    pub fn check(&self) {
        self.check_variants(&[None], &[(MODES[self.device.random_word() as usize % 2], 7)]);
    }

    /// A forward pass for each dtype of the weights, and a backward one for each mode and subset.
    pub fn check_variants(&self, weights: &[Option<Dtype>], backward: &[(px_write_mode, usize)]) {
        let Self { device, dtype, problem, options, .. } = *self;
        let inputs = self.qkv.reals();
        // An infinite input may give NaN or not. It counts as NaN here, and what it reaches is not judged.
        let has_infinity = inputs.iter().flatten().chain(&self.dy.reals()).any(|x| x.is_infinite());
        let known = |values: &[f64]| -> Vec<_> {
            values.iter().map(|&value| exact(if value.is_finite() { value } else { NAN })).collect()
        };
        let judge = |what: &str, stored: Dtype, mut found: Vec<f64>, expected: &[Estimate]| {
            if has_infinity {
                blank_where_nan(&mut found, expected);
            }
            expect_reals_close([dtype.computed(), stored], what, &found, expected);
        };
        let count = problem.weights_shape().iter().product::<usize>() as u64;
        let factor = |index| match options.dropout {
            0.0 => exact(1.0),
            rate => dropout_factor(draw(options.seed, options.stage, options.item, index), rate),
        };
        let default_scale = 1.0 / (problem.sizes[5] as f64).sqrt();
        let reference = Attention {
            dtype,
            sizes: problem.sizes,
            qkv: &inputs.each_ref().map(|values| known(values)),
            is_shown: &self.shown_keys(),
            causal: problem.causal,
            window: problem.window,
            scale: if problem.scale == 0.0 { default_scale } else { problem.scale },
            factors: &(0..count).map(factor).collect::<Vec<_>>(),
        };

        let Forward { out, lse, weights: expected } = reference.forward();
        for &weights in weights {
            let weights = weights
                .map(|dtype| device.poisoned(dtype, &problem.weights_shape(), problem.layouts[2]));
            self.lse.set_reals(&vec![NAN; lse.len()]);
            self.forward(self.lse.arg(), optional(&weights));
            judge("out", dtype, self.out.reals(), &out);
            judge("lse", dtype.computed(), self.lse.reals(), &lse);
            weights
                .iter()
                .for_each(|found| judge("weights", found.dtype, found.reals(), &expected));
        }

        let (mut y, mut saved) = (self.out.reals(), self.lse.reals());
        blank_where_nan(&mut y, &out);
        blank_where_nan(&mut saved, &lse);
        let expected = reference.backward(&known(&y), &saved, &known(&self.dy.reals()));
        for &(mode, subset) in backward {
            let (gradients, old) = self.backward(mode, subset);
            for (part, found) in gradients.reals().into_iter().enumerate() {
                let total = |(&old, &new): (&f64, &Estimate)| match mode {
                    _ if subset >> part & 1 == 0 => exact(old),
                    PX_ACCUMULATE => exact(old) + new,
                    _ => new,
                };
                let totals: Vec<_> = old[part].iter().zip(&expected[part]).map(total).collect();
                judge(&format!("mode {mode}: {}", ["dq", "dk", "dv"][part]), dtype, found, &totals);
            }
        }
    }
}

fn blank_where_nan(values: &mut [f64], expected: &[Estimate]) {
    let pairs = values.iter_mut().zip(expected);
    pairs.filter(|(_, expected)| expected.value.is_nan()).for_each(|(value, _)| *value = NAN);
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("for {:?} and {:?}", self.dtype, self.problem);
        }
    }
}
