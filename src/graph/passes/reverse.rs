//! The reverse walk. It writes every gradient; pruning then drops those that nobody reads, so the
//! backward pass stops where nothing that is trained lies beyond.

use crate::graph::operator::{Lowering, Walk};
use crate::graph::program::ValueId;

/// `seeds` pairs values with their gradients, and the gradients of `inputs` are wanted.
pub fn append(lowering: &mut Lowering, seeds: &[(ValueId, ValueId)], inputs: &[ValueId]) {
    let (graph, tape) = (lowering.graph, &lowering.tape);
    let mut walk = Walk::new(&mut lowering.program, graph, true);
    seeds.iter().for_each(|&(value, seed)| walk.contribute(value, seed));
    for (index, recorded) in tape.iter().enumerate().rev() {
        if let Some(dy) = walk.gradients[recorded.result.0] {
            walk.previous = index.checked_sub(1).map(|before| &tape[before]);
            recorded.computation.gradient(&mut walk, dy);
        }
    }
    walk.zero_unreached_parameters();
    for &input in inputs {
        let gradient = walk.gradients[input.0].unwrap_or_else(|| walk.zeros_for(input));
        walk.program.input_gradients.push(gradient);
    }
}
