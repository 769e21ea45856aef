//! The weight's gradient as a plain product: the outputs' gradients, transposed, times the patches. With
//! many channels that beats gathering, because the product then packs its left factor and writes rows.

use std::cell::Cell;

use crate::base::{Layout, Result};
use crate::cpu::block::Block;
use crate::cpu::elementwise::store_gradient;
use crate::cpu::images::Images;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::Real;
use crate::cpu::strip::Strip;
use crate::cpu::{Cpu, Split, for_rows};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::conv::ConvBackward;
use crate::ops::matmul::Gemm;

const LEAST_CHANNELS: usize = 64;
/// About so many elements of patches are laid out at once.
const PATCH_ELEMENTS: usize = 2 << 20;
const LEAST_PIXELS: usize = 1024;
/// So many zeros of the padding are written at once.
const ZEROS: usize = 128;

/// (pixels, channels), if the strides allow it.
fn rows(images: &View) -> Option<View> {
    images.swapped(1, 2).swapped(2, 3).as_rows()
}

/// Says whether the convolution is of this kind, and so has got its `dweight`.
pub fn weight_gradient<T: Real>(cpu: &mut Cpu, op: &ConvBackward, dweight: &View) -> Result<bool> {
    let (outputs, inputs) = (op.weight.shape()[0], op.weight.shape()[1]);
    let suits = op.groups == 1
        && inputs.min(outputs) >= LEAST_CHANNELS
        && dweight.is_packed()
        && op.dy.count() > 0;
    let Some(dy) = rows(&op.dy).filter(|dy| suits && dy.strides()[1] == 1) else {
        return Ok(false);
    };
    let (simd, pixels, columns) = (cpu.simd, dy.shape()[0], dweight.count() / outputs);
    let dweight = dweight.reshaped([outputs, columns].into());
    let is_pointwise =
        op.window.iter().all(|slide| (slide.kernel, slide.stride, slide.padding) == (1, 1, 0));
    if let Some(x) = rows(&op.x).filter(|_| is_pointwise) {
        return cpu.multiply(&Gemm::product(dy.transposed(), x, op.mode, dweight)).map(|()| true);
    }

    // A patch has its taps one after the other, and so have the sums, which are reordered at the end.
    let most = (PATCH_ELEMENTS / columns).max(LEAST_PIXELS);
    let together = pixels.div_ceil(pixels.div_ceil(most));
    let sums_bytes = dweight.count().saturating_mul(size_of::<T>()).next_multiple_of(64);
    let patches_bytes = (together * columns).saturating_mul(op.x.dtype().size());
    let region = cpu.outer_workspace.region(sums_bytes.saturating_add(patches_bytes))?;
    let place = |offset, dtype, rows: usize| {
        View::new(region, offset, dtype, Layout::packed([rows, columns].into()))
    };
    let (sums, patches) =
        (place(0, T::DTYPE, outputs)?, place(sums_bytes, op.x.dtype(), together)?);
    for part in steps(pixels, together) {
        let patches = patches.narrowed(0, 0..part.len());
        lay_out::<T>(cpu, op, part.start, &patches);
        let mode = if part.start == 0 { WriteMode::Overwrite } else { WriteMode::Accumulate };
        cpu.multiply(&Gemm::product(dy.narrowed(0, part).transposed(), patches, mode, sums))?;
    }
    let (sums, all) = (Matrix::of(simd, &sums), dweight.reshaped([dweight.count()].into()));
    for_rows::<T, 2>(
        &mut cpu.team,
        &mut cpu.workspace,
        (outputs, columns, 2),
        &|own, [row, spare]| {
            for output in own {
                let by_taps = Block::<T>::of(&sums.block(output..output + 1, 0..columns), &[]).span;
                let by_taps = Matrix::packed(simd, by_taps, columns / inputs, inputs);
                Matrix::packed(simd, row, inputs, columns / inputs)
                    .copy_from::<T>(&by_taps.transposed());
                let out = Strip::whole(simd, &all).slice(output * columns..(output + 1) * columns);
                store_gradient(simd, op.mode, row, &out, spare);
            }
        },
    )?;
    Ok(true)
}

/// Writes a row for each output pixel from `first` on, counted through the batch.
fn lay_out<T: Real>(cpu: &mut Cpu, op: &ConvBackward, first: usize, patches: &View) {
    let (simd, [down, across], x) = (cpu.simd, op.window, Images::new(cpu.simd, &op.x));
    let ([_, channels, height, width], dy) = (x.shape, op.dy.shape());
    let rows = Matrix::of(simd, patches);
    let split = Split::new(&cpu.team, rows.rows, rows.cols);
    cpu.team.run(split.tasks, &|task, _| {
        for row in split.range(task) {
            let (line, col) = ((first + row) / dy[3], (first + row) % dy[3]);
            let within = [down.taps_within(line % dy[2], height), across.taps_within(col, width)];
            for tap in 0..down.kernel * across.kernel {
                let taps = [tap / across.kernel, tap % across.kernel];
                let out = rows.row(row).slice(tap * channels..(tap + 1) * channels);
                if within[0].contains(&taps[0]) && within[1].contains(&taps[1]) {
                    let at = [down.position(line % dy[2], taps[0]), across.position(col, taps[1])];
                    out.copy_from(&x.pixel(line / dy[2], at));
                } else {
                    for part in steps(channels, ZEROS) {
                        out.slice(part.clone())
                            .store_from(&[const { Cell::new(T::ZERO) }; ZEROS][..part.len()]);
                    }
                }
            }
        }
    });
}
