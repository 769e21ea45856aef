//! The cases of the families that work on images.

use proptest::prelude::Strategy;
use proptest::sample::select;

use crate::prelude::*;
use crate::properties::for_all;
use crate::reference::window::Window;

/// Of the images, the other inputs and the outputs.
pub const IMAGE_LAYOUTS: &[[Layout; 3]] = &[
    [Packed, Packed, Packed],
    [ChannelsLast, ChannelsLast, ChannelsLast],
    [Reversed, Padded, Strided],
    [ChannelsLast, Offset, Offset],
    [Broadcast, Strided, ChannelsLast],
    [Padded, Broadcast, ColumnMajor],
];

/// A slow device gives each dtype one of the layouts, which move on with `turn`.
pub fn for_images(turn: usize, shape: &[usize], is_small: bool, check: &dyn Fn(&Case)) {
    for device in devices() {
        for (place, &dtype) in FLOATS.iter().enumerate() {
            let layouts = IMAGE_LAYOUTS.iter().cycle().skip(turn + place);
            for &layouts in layouts.take(if is_small { 1 } else { IMAGE_LAYOUTS.len() }) {
                check(&Case { device: &device, dtype, shape, layouts });
            }
        }
    }
}

/// Expects the same bits at 1, 2 and 7 threads. Levels, dtypes and layouts move on with `turn`.
pub fn for_large_images(turn: usize, shape: &[usize], check: &dyn Fn(&Case)) {
    let simd = simd_levels()[turn % simd_levels().len()];
    for (dtype, layouts) in
        [(F32, IMAGE_LAYOUTS[(turn + 1) % 2]), (FLOATS[1 + turn % 3], IMAGE_LAYOUTS[turn % 2])]
    {
        expect_same_bits_at_any_thread_count(simd, &|device| {
            check(&Case { device, dtype, shape, layouts })
        });
    }
}

/// The same for channels-last images of bf16, which have the most paths of their own, at each level.
pub fn for_large_bf16_images(shape: &[usize], check: &dyn Fn(&Case)) {
    for &simd in simd_levels().iter() {
        expect_same_bits_at_any_thread_count(simd, &|device| {
            check(&Case { device, dtype: Bf16, shape, layouts: [ChannelsLast; 3] })
        });
    }
}

/// Runs on problems from a strategy, whose images have the shape that `shape_of` gives.
pub fn for_any_images<S: Strategy>(
    problems: S,
    shape_of: fn(&S::Value) -> [usize; 4],
    check: fn(&Case, &S::Value),
) {
    let cases = if skips_large() { 6 } else { 120 };
    for device in devices() {
        let strategy = (&problems, select(FLOATS), select(IMAGE_LAYOUTS));
        for_all(cases, strategy, |(problem, dtype, layouts)| {
            check(&Case { device: &device, dtype, shape: &shape_of(&problem), layouts }, &problem)
        });
    }
}

/// A window, and a height and width that it fits. A pooling's padding is less than its kernel.
pub fn any_window(pools: bool) -> impl Strategy<Value = (Window, [usize; 2])> {
    let pair = |least: usize, most: usize| [least..=most, least..=most];
    (pair(1, 4), pair(1, 3), pair(0, 3), pair(1, 2), pair(1, 9), 0..4u8).prop_map(
        move |(kernel, stride, padding, dilation, size, kind)| {
            let window = match (pools, kind) {
                (true, _) => {
                    let padding = [0, 1].map(|axis| padding[axis] % kernel[axis]);
                    Window { kernel, stride, padding, dilation, rounds_up: kind < 2 }
                }
                (false, 0) => Window::square(1, stride[0], 0),
                (false, _) => Window { kernel, stride, padding, dilation, rounds_up: false },
            };
            let least = |axis: usize| window.reach(axis).saturating_sub(2 * window.padding[axis]);
            (window, [0, 1].map(|axis| size[axis].max(least(axis))))
        },
    )
}

pub fn window_options(window: &Window) -> px_window_options {
    let [kernel, stride, padding, dilation] =
        [window.kernel, window.stride, window.padding, window.dilation]
            .map(|pair| pair.map(|value| value as i64));
    px_window_options { kernel, stride, padding, dilation, ..defaults(px_window_options_init) }
}

impl Case<'_> {
    /// The case's dtype or the one that it is computed in, as an operand per channel may have.
    pub fn either_dtype(&self) -> Dtype {
        if self.random_word().is_multiple_of(2) { self.dtype } else { self.dtype.computed() }
    }

    /// An optional input with a value for each channel, and the values that it stands for.
    pub fn per_channel(
        &self,
        is_present: bool,
        channels: usize,
        absent: f64,
    ) -> (Option<Tensor>, Vec<Estimate>) {
        let tensor =
            is_present.then(|| self.random(self.either_dtype(), &[channels], self.layouts[1]));
        let values = tensor.as_ref().map_or(vec![exact(absent); channels], exacts);
        (tensor, values)
    }

    /// Masks of optional operands, each with a mode: all of them, and a random subset.
    pub fn all_and_some(&self) -> [(u64, px_write_mode); 2] {
        let word = self.random_word();
        let first = (word >> 63) as usize;
        [(u64::MAX, MODES[first]), (word, MODES[1 - first])]
    }

    /// Runs a backward op on those of `dx`, `dweight` and `dbias` that the mask has, and judges them.
    pub fn check_gradients(
        &self,
        (subset, mode): (u64, px_write_mode),
        shapes: [&[usize]; 3],
        expected: &[Vec<Estimate>; 3],
        run: impl FnOnce([Option<&px_tensor>; 3]),
    ) {
        let found = [0, 1, 2].map(|which| {
            let dtype = if which == 0 { self.dtype } else { self.either_dtype() };
            (subset >> which & 1 != 0).then(|| self.gradient(mode, dtype, shapes[which]))
        });
        run(found.each_ref().map(|found| found.as_ref().and_then(Gradient::arg)));
        for ((name, found), expected) in ["dx", "dweight", "dbias"].iter().zip(&found).zip(expected)
        {
            found
                .iter()
                .for_each(|found| found.expect(&format!("{name} in mode {mode}"), expected));
        }
    }
}
