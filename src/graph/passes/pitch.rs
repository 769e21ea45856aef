//! Pads the rows of the values that a GPU's products read or write. The vendors' fastest kernels need
//! rows that start at multiples of 16 bytes, which a vocabulary of 50,257 does not give.

use crate::base::Layout;
use crate::graph::program::{Pitch, Place, Program};

const ALIGNMENT_BYTES: usize = 16;

pub fn pad_rows(program: &mut Program) {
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
            let pitch = shape.width().next_multiple_of(ALIGNMENT_BYTES / value.dtype.size());
            value.layout.strides = Layout::packed(shape.with_last(pitch)).strides;
        }
    }
}
