//! Pads the rows of the values that a GPU's products read or write. The vendors' fastest kernels need
//! rows that start at multiples of 16 bytes, which a vocabulary of 50,257 does not give.

use super::action::Action;
use super::program::{Place, Program};

const ALIGNMENT_BYTES: usize = 16;

pub fn pad_rows(program: &mut Program) {
    let (mut is_wanted, mut is_allowed) =
        (vec![false; program.values.len()], vec![true; program.values.len()]);
    for instruction in program.forward.iter().chain(&program.backward) {
        for value in instruction.inputs.iter().copied().chain(instruction.written()) {
            is_wanted[value] |= is_product(&instruction.action);
            is_allowed[value] &= takes_any_pitch(&instruction.action);
        }
    }
    for (id, value) in program.values.iter_mut().enumerate() {
        let is_matrix = value.shape.len() >= 2 && !value.channels_last;
        if is_wanted[id] && is_allowed[id] && is_matrix && matches!(value.place, Place::Arena(_)) {
            let width = value.shape.width();
            value.padding = width.next_multiple_of(ALIGNMENT_BYTES / value.dtype.size()) - width;
        }
    }
}

fn is_product(action: &Action) -> bool {
    matches!(action, Action::Linear(_) | Action::InputGradient(_) | Action::WeightGradient)
}

fn takes_any_pitch(action: &Action) -> bool {
    match action {
        Action::Loss(loss) => loss.objective().is_none(),
        Action::BiasGradient
        | Action::Unary(_)
        | Action::UnaryBackward(_)
        | Action::Binary(_)
        | Action::Swiglu
        | Action::SwigluBackward
        | Action::Softmax
        | Action::SoftmaxBackward
        | Action::Norm { .. }
        | Action::NormBackward { .. } => true,
        _ => is_product(action),
    }
}
