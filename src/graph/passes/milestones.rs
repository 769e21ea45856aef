//! The points in a training pass at which its loss, and then more and more of its gradient, are
//! final. Other ranks can be sent those while the pass goes on.

use crate::graph::program::{Place, Program, slot};
use crate::graph::store::Gradient;

/// Each milestone splits the pass's graph on a GPU.
const MOST_MILESTONES: usize = 16;

#[derive(Clone, Copy)]
pub enum Milestone {
    Loss,
    /// The gradient's tensor, from that element on. The last milestone has 0.
    GradientFrom(usize),
}

/// Each with the number of instructions before it. Between two, at least `least` elements of the
/// gradient become final.
pub fn milestones(program: &Program, gradient: &Gradient, least: usize) -> Vec<(usize, Milestone)> {
    let count = gradient.tensor.count();
    let (instructions, least) = (&program.forward, least.max(count / MOST_MILESTONES));
    // After each instruction, the end of all that later ones write to the gradient.
    let (mut unfinished, mut end, mut after_loss) = (vec![0; instructions.len()], 0, 0);
    for (index, instruction) in instructions.iter().enumerate().rev() {
        unfinished[index] = end;
        for value in instruction.written().map(|id| &program[id]) {
            match value.place {
                Place::Gradient { start, .. } => {
                    let range = start..start + value.layout.shape.count();
                    end = end.max(gradient.packing.locate(range).end);
                }
                Place::Slot(slot::LOSS) => after_loss = after_loss.max(index + 1),
                _ => {}
            }
        }
    }
    let (mut found, mut previous) = (vec![(after_loss, Milestone::Loss)], count);
    for (index, &start) in unfinished.iter().enumerate().skip(after_loss) {
        if start > 0 && start + least <= previous {
            found.push((index + 1, Milestone::GradientFrom(start)));
            previous = start;
        }
    }
    found.push((instructions.len(), Milestone::GradientFrom(0)));
    found
}
