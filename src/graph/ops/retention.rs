//! RetNet's retention, without its projections.

use std::sync::Arc;

use super::attention::in_heads;
use super::prelude::*;
use crate::graph::stored::Recurrence;
use crate::ops::retention::{self as kernels, Decays, Retained, RetentionBackward};

/// Its result is (batch, length, heads, channels).
pub struct Retention {
    pub q: NodeId,
    pub k: NodeId,
    pub v: NodeId,
    /// One for each head.
    pub decays: Vec<f64>,
}

impl Operator for Retention {
    fn name(&self) -> &'static str {
        "retention"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["q": self.q, "k": self.k, "v": self.v]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (q, v) = (types.sequence("q", self.q)?.shape, types.of(self.v).shape);
        let heads = Decays::new(&self.decays).map(|_| self.decays.len())?;
        types.expect("k", self.k, &q)?;
        types.expect("v", self.v, q.with_last(v.width()))?;
        let channels = [q.size_of("q", 2)?, v.size_of("v", 2)?];
        ensure!(
            heads > 0 && channels.iter().all(|channels| channels.is_multiple_of(heads)),
            Shape,
            "q has shape {q} and v has shape {v}, expected the channels of each to be \
             divisible by {heads} heads"
        );
        Ok(Type::new(
            types.dtype,
            [q[0].clone(), q[1].clone(), heads.into(), (channels[1] / heads).into()],
        ))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::of_sequence(axis, true)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let inputs = [self.q, self.k, self.v].map(|node| lowering.packed_operand(node));
        let (shape, key_channels) =
            (lowering.shape, lowering.program.shape(inputs[0])[2] / self.decays.len());
        let (state, y) =
            (lowering.state([shape[0], shape[2], key_channels, shape[3]])?, lowering.result());
        Ok(lowering.record(Remembered {
            decays: Arc::new(Decays::new(&self.decays)?),
            inputs,
            state,
            y,
        }))
    }

    fn stored(&self) -> Kind {
        Kind::Recurrent(Recurrence::Retention { decays: self.decays.clone() })
    }
}

struct Remembered {
    decays: Arc<Decays>,
    /// The queries, keys and values.
    inputs: [ValueId; 3],
    state: Option<ValueId>,
    y: ValueId,
}

impl Remembered {
    fn backward(&self, dy: ValueId, gradients: [ValueId; 3]) -> Instruction {
        let (decays, inputs) = (Arc::clone(&self.decays), self.inputs);
        instruction!(reads(dy, inputs), writes(), may_write(gradients), |ops| {
            let split = |view: View| in_heads(view, dy.shape()[2]);
            let [q, k, v] = inputs.map(split);
            ops.push(RetentionBackward {
                inputs: Retained { q, k, v, decays: *decays, initial: None },
                relevance: None,
                dy,
                dlast: None,
                mode: ops.mode,
                outputs: gradients.map(|gradient| gradient.map(split)),
                dinitial: None,
            })
        })
    }
}

impl Computation for Remembered {
    fn forward(&self) -> Instruction {
        let (decays, inputs, state, y) =
            (Arc::clone(&self.decays), self.inputs, self.state, self.y);
        instruction!(reads(inputs, state), writes(y), |ops| {
            let [q, k, v] = inputs.map(|view| in_heads(view, y.shape()[2]));
            let inputs = Retained { q, k, v, decays: *decays, initial: state };
            ops.push(kernels::Retention { inputs, y, last: state })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        walk.derive(self.inputs, |gradients| self.backward(dy, gradients));
    }

    /// The rule of px_retnet_lrp, whose `R / stab(2 y)` is half of this `dy`.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let dy = explainer.gradient_with(explainer.policy.stabilizer / 2.0, flow, self.y);
        let (shares, walk) = (explainer.attention_shares(), &mut explainer.walk);
        let gradients = self.inputs.map(|input| walk.gradient_like(input));
        walk.program.push(self.backward(dy, gradients));
        for which in (0..3).filter(|&which| shares[which] > 0.0) {
            let share = walk.program.share(Share::of(gradients[which]).scaled(shares[which]));
            walk.contribute(self.inputs[which], share);
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
