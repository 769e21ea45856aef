//! One call of the vendor's product. The library chooses its algorithm by the operands' alignment.
//! So that bits never depend on an address, the alignment that it is told follows from the strides,
//! and an operand whose address falls short of that goes through an aligned copy.

use super::Gpu;
use super::arguments::address_of;
use super::driver::{FAST_ALIGNMENT, Gelu, GemmCall, GemmShape, Stored, WORKSPACE_BYTES};
use super::matmul::{batch_layout, last_two};
use super::queue::Command;
use crate::base::{Axes, Context, Dtype, Layout, Result};
use crate::memory::{Tensor, View};
use crate::ops::matmul::{Gemm, MathMode};

/// The vendors' kernels may lay a batch along an axis of the grid that has only 16 bits.
const VENDOR_BATCH: usize = 65535;
/// From this size in all three directions, copying an operand to mend its pitch costs less than the
/// slower kernel would.
const WORTH_A_COPY: usize = 64;

impl Gpu {
    /// Does all of `op`, with `gelu` for its epilogue; or does nothing, and says so.
    pub(super) fn call_vendor(&mut self, op: &Gemm, gelu: Gelu) -> Result<bool> {
        let (rows, cols) = last_two(op.c.shape());
        let mends_pitches =
            rows.min(cols).min(op.depth()) >= WORTH_A_COPY && op.a.dtype().size() < 8;
        let given = [Some(op.a), Some(op.b), Some(op.c), op.bias, op.scales[0], op.scales[1]];
        let layouts = given.map(|view| view.and_then(|view| layout_of_copy(&view, mends_pitches)));
        let copies = self.scratch_for_copies(&given, layouts)?;
        let copy_of = |which: usize| copies[which].as_deref().copied();
        let used = |which: usize| copy_of(which).or(given[which]);
        let [a, b, c] = [0, 1, 2].map(|which| used(which).expect("a product has its matrices"));
        let staged = Gemm { a, b, c, bias: used(3), scales: [used(4), used(5)], ..*op };
        let Some(call) = describe(&staged, gelu) else { return Ok(false) };
        if !self.prepare_product(call)? {
            return Ok(false);
        }
        for which in (0..given.len()).filter(|&which| which != 2 || op.beta != 0.0) {
            if let Some((src, dst)) = given[which].zip(copy_of(which)) {
                self.copy_elements(&src, &dst)?;
            }
        }
        parts(call).try_for_each(|part| self.submit(Command::Gemm(part)))?;
        copy_of(2).map_or(Ok(()), |c| self.copy_elements(&c, &op.c)).map(|()| true)
    }

    fn scratch_for_copies<const N: usize>(
        &mut self,
        views: &[Option<View>; N],
        layouts: [Option<Layout>; N],
    ) -> Result<[Option<Tensor>; N]> {
        let mut copies = [const { None }; N];
        if layouts.iter().all(Option::is_none) {
            return Ok(copies);
        }
        let blocks: [Tensor; N] = self.temporaries(std::array::from_fn(|which| {
            let span = layouts[which].map_or(0, |layout| layout.span().unwrap_or(usize::MAX));
            (views[which].map_or(Dtype::U8, |view| view.dtype()), [span].into())
        }))?;
        for ((copy, block), layout) in copies.iter_mut().zip(blocks).zip(layouts) {
            *copy = layout.map(|layout| block.laid_out(layout)).transpose()?;
        }
        Ok(copies)
    }

    fn prepare_product(&mut self, call: GemmCall) -> Result<bool> {
        let Some(blas) = self.queue.libraries.blas.as_mut() else { return Ok(false) };
        let mut prepare =
            || parts(call).try_fold(true, |all, part| Ok(all && blas.prepare(&part.shape)?));
        if !self.context.with(|_| self.pool.retrying_after_release(&mut prepare))? {
            return Ok(false);
        }
        if self.blas_workspace.is_none() {
            self.blas_workspace = Some(self.allocate(WORKSPACE_BYTES).within("the workspace")?);
        }
        let workspace = self.blas_workspace.as_ref().expect("it was just made").address();
        let blas = self.queue.libraries.blas.as_mut().expect("it prepared the call");
        self.context.with(|_| blas.use_workspace(workspace)).map(|()| true)
    }
}

/// The layout of an aligned copy, if the operand needs one.
fn layout_of_copy(view: &View, mends_pitch: bool) -> Option<Layout> {
    let is_address_aligned = view.address().is_multiple_of(FAST_ALIGNMENT);
    if view.rank() < 2 || view.count() == 1 || has_aligned_pitches(view) {
        return (!is_address_aligned).then_some(*view.layout());
    }
    mends_pitch.then(|| match leading_dimension(&view.transposed()) {
        Some(_) => padded_rows(view.layout(), view.dtype()),
        None => padded_rows(view.transposed().layout(), view.dtype())
            .swapped(view.rank() - 2, view.rank() - 1),
    })
}

/// The same shape, packed but for rows that are padded to an aligned pitch.
pub fn padded_rows(layout: &Layout, dtype: Dtype) -> Layout {
    let pitch = layout.shape.width().next_multiple_of(FAST_ALIGNMENT / dtype.size());
    Layout { shape: layout.shape, strides: Layout::packed(layout.shape.with_last(pitch)).strides }
}

fn has_aligned_pitches(view: &View) -> bool {
    let (rank, size) = (view.rank(), view.dtype().size());
    let is_aligned = |stride: usize| (stride * size).is_multiple_of(FAST_ALIGNMENT);
    let contiguous =
        (rank - 2..rank).rev().find(|&axis| view.shape()[axis] > 1 && view.strides()[axis] == 1);
    (0..rank).all(|axis| {
        Some(axis) == contiguous || view.shape()[axis] == 1 || is_aligned(view.strides()[axis])
    })
}

/// In column-major terms, for which it may swap to `c' = b' a'`.
fn describe(op: &Gemm, gelu: Gelu) -> Option<GemmCall> {
    let batches = [&op.c, &op.a, &op.b].map(|view| batch_layout(view, &op.c));
    let [batch] = *Axes::ordered(batches.each_ref()) else { return None };
    let [step_c, step_a, step_b] = if batch.extent > 1 { batch.strides } else { [0; 3] };
    let swapped = leading_dimension(&op.c.transposed()).is_some();
    let views = match swapped {
        true => {
            [(op.b.transposed(), step_b), (op.a.transposed(), step_a), (op.c.transposed(), step_c)]
        }
        false => [(op.a, step_a), (op.b, step_b), (op.c, step_c)],
    };
    let [a, b, c] = views.map(|(view, batch_stride)| {
        let plain = leading_dimension(&view);
        let leading = plain.or_else(|| leading_dimension(&view.transposed()))?;
        let size = view.dtype().size();
        let is_fast = has_aligned_pitches(&view) && (leading * size).is_multiple_of(FAST_ALIGNMENT);
        let alignment = if is_fast { FAST_ALIGNMENT } else { size };
        Some(Stored { transposed: plain.is_none(), leading, batch_stride, alignment })
    });
    let (matrices, (m, n), k) = ([a?, b?, c?], last_two(views[2].0.shape()), op.a.shape().width());
    let fits = [m, n, k]
        .into_iter()
        .chain(matrices.map(|stored| stored.leading))
        .all(|size| i32::try_from(size).is_ok());
    // The library adds a bias along the rows of its result, which are this one's columns if swapped.
    let takes_bias =
        op.bias.is_none_or(|bias| swapped && bias.dtype() == op.c.dtype() && bias.is_packed());
    let gelu_input = op.companion().filter(|_| gelu.has_input());
    let takes_gelu = gelu_input.is_none_or(|input| {
        input.layout() == op.c.layout()
            && input.address().is_multiple_of(FAST_ALIGNMENT)
            && (matrices[2].alignment, batch.extent) == (FAST_ALIGNMENT, 1)
    });
    let scales = [swapped, !swapped].map(|which| address_of(op.scales[usize::from(which)]));
    let shape = GemmShape {
        sizes: [m, n, k],
        batch: batch.extent,
        matrices,
        factors: op.a.dtype(),
        result: op.c.dtype(),
        tf32: op.math == MathMode::Tf32,
        has_bias: op.bias.is_some(),
        gelu,
        scaled: scales.map(|address| address != 0),
    };
    let call = GemmCall {
        shape,
        alpha_beta: [op.alpha, op.beta].map(f64::to_bits),
        matrices: views.map(|(view, _)| view.address()),
        extras: [address_of(op.bias), scales[0], scales[1], address_of(gelu_input.copied())],
    };
    (fits && takes_bias && takes_gelu).then_some(call)
}

fn parts(whole: GemmCall) -> impl Iterator<Item = GemmCall> {
    let GemmShape { batch, matrices, factors, result, .. } = whole.shape;
    (0..batch).step_by(VENDOR_BATCH).map(move |first| {
        let mut part = whole;
        part.shape.batch = VENDOR_BATCH.min(batch - first);
        for (which, dtype) in [factors, factors, result].into_iter().enumerate() {
            part.matrices[which] += first * matrices[which].batch_stride * dtype.size();
        }
        part
    })
}

/// If the matrix is column-major, the distance between its columns. A single column gets an aligned one.
pub fn leading_dimension(view: &View) -> Option<usize> {
    let ((rows, cols), (row_stride, col_stride)) =
        (last_two(view.shape()), last_two(view.strides()));
    let aligned = rows.next_multiple_of(FAST_ALIGNMENT / view.dtype().size());
    let leading = if cols == 1 { aligned } else { col_stride };
    ((rows == 1 || row_stride == 1) && leading >= rows.max(1)).then_some(leading)
}
