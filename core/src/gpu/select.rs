use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, PACK, Shape, whole};
use super::driver::BLOCK;
use super::programs::{FLOATS, family};
use super::sort::{ENTRY_BYTES, Sorted};
use crate::base::{Dtype, Layout, Result};
use crate::ops::Checked;
use crate::ops::select::*;

family!("select", variants: FLOATS, headers: ["sort.cuh"], Arguments: top_k_of_sorted first_of_parts first_of_rows top_k_by_counting);

/// Up to here a block for each row would mostly idle.
const SHORT_ROW: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// x, the values and the indices.
    operands: [Operand; 3],
    k: usize,
    sorted: Sorted,
}

impl Kernels for Gpu {
    fn top_k(&mut self, op: Checked<TopK>) -> Result {
        let (x, k, dtype) = (&op.x, op.k, op.x.dtype());
        if op.values.or(op.indices).is_none_or(|out| out.count() == 0) {
            return Ok(());
        }
        let [values, indices] = [&op.values, &op.indices].map(|view| {
            view.as_ref().map(|view| (view, Layout { shape: *x.shape(), ..*view.layout() }))
        });
        let Frame { shape, operands } = Frame::rows(op.axis, [whole(x), values, indices]);
        if k == 1 && shape.length() > BLOCK * PACK {
            let parts = shape.length().div_ceil(BLOCK * PACK);
            let firsts = self.temporary(Dtype::U8, [shape.strips, parts, ENTRY_BYTES])?;
            let sorted = Sorted { address: firsts.address(), pitch: parts };
            let arguments = Arguments { shape, operands, k, sorted };
            self.launch(&FAMILY, "first_of_parts", dtype, shape.strips * parts, &arguments)?;
            return self.launch(&FAMILY, "first_of_rows", dtype, shape.strips, &arguments);
        }
        let lists = (shape.length() > SHORT_ROW).then(|| self.sort(dtype, shape, operands[0], k));
        let lists = lists.transpose()?;
        let (kernel, threads, sorted) = match &lists {
            None => ("top_k_by_counting", x.count(), Sorted::default()),
            Some((sorted, _)) => ("top_k_of_sorted", shape.strips * k, *sorted),
        };
        let arguments = Arguments { shape, operands, k, sorted };
        self.launch(&FAMILY, kernel, dtype, threads.div_ceil(BLOCK), &arguments)
    }
}
