//! The weight's gradient as a plain product: the outputs' gradients, transposed, times the patches. With
//! many channels that beats gathering, because the product then packs its left factor and writes rows.

use std::cell::Cell;

use super::amx_patches::Patches;
use super::pointwise::{is_pointwise, rows};
use super::sweep;
use crate::base::{Dtype, Layout, Result};
use crate::cpu::block::Block;
use crate::cpu::elementwise::{combine, store_gradient};
use crate::cpu::gemm::amx::{self, Factor, Form, Side};
use crate::cpu::images::Images;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Real, Span};
use crate::cpu::strip::Strip;
use crate::cpu::team::Team;
use crate::cpu::workspace::Workspace;
use crate::cpu::{Cpu, Split, for_rows};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::conv::ConvBackward;
use crate::ops::elementwise::BinaryOp;
use crate::ops::matmul::{Gemm, MathMode};

const LEAST_CHANNELS: usize = 64;
/// About so many elements of patches are laid out at once.
const PATCH_ELEMENTS: usize = 2 << 20;
const LEAST_PIXELS: usize = 1024;
/// The least columns, outputs and pixels for which the transposed product is worth transposing its result.
const LEAST_TURNED: [usize; 3] = [80, 192, 1024];
/// So many zeros of the padding are written at once.
const ZEROS: usize = 128;

/// Says whether the convolution is of this kind, and so has got its `dweight`.
pub fn weight_gradient<T: Real>(cpu: &mut Cpu, op: &ConvBackward, dweight: &View) -> Result<bool> {
    let (outputs, inputs) = (op.weight.shape()[0], op.weight.shape()[1]);
    let (simd, (source, sweeps)) = (cpu.simd, sweep(Images::new(cpu.simd, &op.x), &op.window));
    let sizes @ [_, columns, pixels] =
        [outputs, dweight.count() / outputs, op.dy.count() / outputs];
    let form = Form::for_dtype(op.x.dtype(), op.math).filter(|form| {
        form.suits(sizes) && source.pixel_rows().has_contiguous_rows() && simd.has_amx()
    });
    let suits = op.groups == 1
        && (inputs.min(outputs) >= LEAST_CHANNELS || form.is_some())
        && dweight.is_packed()
        && op.dy.count() > 0;
    let Some(dy) = rows(&op.dy).filter(|_| suits) else {
        return Ok(false);
    };
    let dweight = dweight.reshaped([outputs, columns].into());
    let in_place = rows(&op.x).filter(|_| is_pointwise(&op.window));
    // Winograd's inner product needs a dense right factor. After ReLU, only `dy` is one.
    let is_turned = op.x.dtype() == Dtype::F32
        && op.math != MathMode::Exact
        && simd.has_wide_spare_adders()
        && [columns, outputs, pixels].iter().zip(LEAST_TURNED).all(|(&size, least)| size >= least);
    if let Some(x) = in_place.filter(|_| !is_turned) {
        let product = Gemm::product(dy.transposed(), x, op.mode, dweight);
        return cpu.multiply(&Gemm { math: op.math, ..product }).map(|()| true);
    }

    // A patch has its taps one after the other, and so have the sums, which are reordered at the end.
    let Cpu { team, workspace, shared_workspace, .. } = cpu;
    if let Some(form) = form {
        let outputs = [op.dy.shape()[2], op.dy.shape()[3]];
        let patches = Patches { form, source, sweeps, outputs, is_flipped: false };
        let left = Matrix::of(simd, &dy.transposed());
        let (partials, parts) =
            amx::sum_parts((team, workspace, shared_workspace), (simd, form), sizes, &|run| {
                let pack = |terms, pixels, strips: Span<f32>| {
                    patches.pack([pixels, terms], Side::Right, strips)
                };
                run([Factor::Plain(left), Factor::Computed(&pack)]);
            })?;
        let sums = |part| Matrix::packed(simd, partials.get(part), sizes[0], columns);
        return store::<f32>((team, workspace), op, (&sums, parts), &dweight).map(|()| true);
    }
    let most =
        if in_place.is_some() { pixels } else { (PATCH_ELEMENTS / columns).max(LEAST_PIXELS) };
    let together = pixels.div_ceil(pixels.div_ceil(most));
    let sums_bytes = dweight.count().saturating_mul(size_of::<T>()).next_multiple_of(64);
    let patches_start = sums_bytes.saturating_mul(1 + usize::from(is_turned));
    let patch_rows = if in_place.is_some() { 0 } else { together };
    let patches_bytes = (patch_rows * columns).saturating_mul(op.x.dtype().size());
    let region = cpu.outer_workspace.region(patches_start.saturating_add(patches_bytes))?;
    let place = |offset, dtype, shape: [usize; 2]| {
        View::new(region, offset, dtype, Layout::packed(shape.into()))
    };
    let sums = place(0, T::DTYPE, [outputs, columns])?;
    let turned = is_turned.then(|| place(sums_bytes, T::DTYPE, [columns, outputs])).transpose()?;
    let patches =
        in_place.map_or_else(|| place(patches_start, op.x.dtype(), [together, columns]), Ok)?;
    for part in steps(pixels, together) {
        let (patches, dy) = (patches.narrowed(0, 0..part.len()), dy.narrowed(0, part.clone()));
        if in_place.is_none() {
            lay_out::<T>(cpu, op, part.start, &patches);
        }
        let mode = if part.start == 0 { WriteMode::Overwrite } else { WriteMode::Accumulate };
        let product = match turned {
            Some(turned) => Gemm::product(patches.transposed(), dy, mode, turned),
            None => Gemm::product(dy.transposed(), patches, mode, sums),
        };
        cpu.multiply(&Gemm { math: op.math, ..product })?;
    }
    if let Some(turned) = turned {
        cpu.copy((&turned.transposed()).into(), (&sums).into());
    }
    let sums = Matrix::of(simd, &sums);
    store::<T>((&mut cpu.team, &mut cpu.workspace), op, (&|_| sums, 1), &dweight).map(|()| true)
}

/// Adds up the parts of the sums, in place, and writes them in the weight's order.
fn store<T: Real>(
    (team, workspace): (&mut Team, &mut Workspace),
    op: &ConvBackward,
    (sums, parts): (&(dyn Fn(usize) -> Matrix + Sync), usize),
    dweight: &View,
) -> Result {
    let (Matrix { simd, rows: outputs, cols: columns, .. }, inputs) =
        (sums(0), op.weight.shape()[1]);
    let all = Strip::whole(simd, &dweight.reshaped([dweight.count()].into()));
    for_rows::<T, 2>(team, workspace, (outputs, columns, 1 + parts), &|own, [row, spare]| {
        for output in own {
            let of_part =
                |part| Block::<T>::of(&sums(part).block(output..output + 1, 0..columns), &[]).span;
            let total = of_part(0);
            (1..parts).for_each(|part| combine(simd, BinaryOp::Add, total, of_part(part), total));
            let by_taps = Matrix::packed(simd, total, columns / inputs, inputs);
            Matrix::packed(simd, row, inputs, columns / inputs)
                .copy_from::<T>(&by_taps.transposed());
            store_gradient(
                simd,
                op.mode,
                row,
                &all.slice(output * columns..(output + 1) * columns),
                spare,
            );
        }
    })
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
