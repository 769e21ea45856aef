//! Pads the rows of the values that products read or write.

use crate::base::Layout;
use crate::graph::program::{Pitch, Place, Program};

/// The fastest GPU kernels need rows that start at multiples of this, which a vocabulary of 50,257 does
/// not give.
const ALIGNMENT_BYTES: usize = 16;
/// On the CPU, rows that lie a multiple of this apart compete for the same sets of the cache.
const ALIASING_BYTES: usize = 4096;
const LINE_BYTES: usize = 64;
/// Fewer rows fit the ways of a set.
const ALIASING_ROWS: usize = 16;

pub fn pad_rows(program: &mut Program, is_on_gpu: bool) {
    let (mut is_wanted, mut is_allowed) =
        (vec![false; program.values.len()], vec![true; program.values.len()]);
    for instruction in program.instructions() {
        for value in instruction.reads.iter().copied().chain(instruction.written()) {
            is_wanted[value.0] |= instruction.pitch == Pitch::Aligned;
            is_allowed[value.0] &= instruction.pitch != Pitch::Packed;
        }
    }
    for value in &program.values {
        if let Place::View { base, .. } = value.place {
            is_allowed[base.0] = false;
        }
    }
    for (id, value) in program.values.iter_mut().enumerate() {
        let shape = value.layout.shape;
        let is_matrix = shape.len() >= 2 && value.layout == Layout::packed(shape);
        if is_wanted[id] && is_allowed[id] && is_matrix && matches!(value.place, Place::Arena(_)) {
            let (width, size) = (shape.width(), value.dtype.size());
            let aliases = width > 0
                && width.is_multiple_of(ALIASING_BYTES / size)
                && shape.count() / width >= ALIASING_ROWS;
            let pitch = match is_on_gpu {
                true => width.next_multiple_of(ALIGNMENT_BYTES / size),
                false => width + if aliases { LINE_BYTES / size } else { 0 },
            };
            value.layout.strides = Layout::packed(shape.with_last(pitch)).strides;
        }
    }
}
