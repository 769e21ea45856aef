//! PyTorch's recurrent layers, and the last step of each sequence.

use super::prelude::*;
use crate::base::Named;
use crate::graph::stored::Recurrence;
use crate::ops::elementwise::Fill;
use crate::ops::recurrent::{Cell, Flow, LastSteps, Recurrent, RecurrentBackward, Unrolled};

/// One layer in one direction.
pub struct Cells {
    /// Of (batch, states, hidden): h, and an LSTM's c. If it is given, the last states follow the
    /// result's steps in the same form.
    pub initial: Option<NodeId>,
    pub x: NodeId,
    pub weight_ih: NodeId,
    pub weight_hh: NodeId,
    pub biases: Option<[NodeId; 2]>,
    pub lengths: Option<NodeId>,
    pub cell: Cell,
    pub reverse: bool,
}

impl Cells {
    fn is_stepwise(&self) -> bool {
        !self.reverse && self.lengths.or(self.initial).is_none()
    }
}

fn check_lengths(types: &Types, lengths: Option<NodeId>, x: &Type) -> Result {
    let expect =
        |node| types.integers("lengths", node)?.shape.expect("lengths", [x.shape[0].clone()]);
    lengths.map_or(Ok(()), expect)
}

impl Operator for Cells {
    fn name(&self) -> &'static str {
        self.cell.name()
    }

    fn operands(&self) -> Vec<Operand> {
        let [bias_ih, bias_hh] = [0, 1].map(|which| self.biases.map(|both| both[which]));
        operands![
            "the initial state": self.initial,
            "the input": self.x,
            "weight_ih": self.weight_ih,
            "weight_hh": self.weight_hh,
            "bias_ih": bias_ih,
            "bias_hh": bias_hh,
            "lengths": self.lengths,
        ]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, hidden) =
            (types.sequence("the input", self.x)?, types.of(self.weight_hh).shape.width());
        check_lengths(types, self.lengths, &x)?;
        let rows = hidden.times(&self.cell.gates().into());
        types.expect("weight_hh", self.weight_hh, [rows.clone(), hidden.clone()])?;
        types.expect("weight_ih", self.weight_ih, [rows.clone(), x.shape.width()])?;
        self.biases
            .iter()
            .flatten()
            .try_for_each(|&bias| types.expect("a bias", bias, [rows.clone()]))?;
        let states = self.cell.states();
        types.expect(
            "the initial state",
            self.initial,
            x.shape.with(1, states).with_last(hidden.clone()),
        )?;
        let steps = x.shape[1].offset(self.initial.map_or(0, |_| states as i128));
        Ok(x.resized(x.shape.with(1, steps).with_last(hidden)))
    }

    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        match operand.name {
            "the input" | "lengths" => Axis::of_sequence(axis, self.is_stepwise()),
            _ => Axis::Mixed,
        }
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (cell, reverse, shape) = (self.cell, self.reverse, lowering.shape);
        let x = lowering.packed_operand(self.x);
        let weights = [self.weight_ih, self.weight_hh].map(|weight| lowering.factor(weight));
        let biases = [0, 1].map(|which| self.biases.map(|both| lowering.factor(both[which])));
        let lengths = self.lengths.map(|lengths| lowering.value(lengths));
        let state = match self.is_stepwise() {
            true => lowering.state([shape[0], cell.states(), shape[2]])?,
            false => None,
        };
        let y = lowering.result();
        let initial = self.initial.map(|initial| lowering.packed_operand(initial));
        let saved = lowering.program.shape(x).with_last(cell.saved() * shape.width());
        let saved = lowering.program.value(lowering.dtype.computed(), saved);
        Ok(lowering.record(Swept {
            cell,
            reverse,
            x,
            weights,
            biases,
            lengths,
            state,
            initial,
            y,
            saved,
        }))
    }

    fn stored(&self) -> Kind {
        let (cell, reverse, ragged) = (self.cell, self.reverse, self.lengths.is_some());
        Kind::Recurrent(match self.initial {
            Some(_) => Recurrence::Resumed { cell, reverse, ragged },
            None => Recurrence::Cells { cell, reverse, ragged },
        })
    }
}

struct Swept {
    cell: Cell,
    reverse: bool,
    x: ValueId,
    /// Of the input and of the hidden state, as are the biases.
    weights: [ValueId; 2],
    biases: [Option<ValueId>; 2],
    lengths: Option<ValueId>,
    /// Of a stream.
    state: Option<ValueId>,
    initial: Option<ValueId>,
    y: ValueId,
    saved: ValueId,
}

/// h and c, where a view of (batch, steps, hidden) has such steps from `first` on.
fn states_in(view: Option<View>, first: usize) -> [Option<View>; 2] {
    let step =
        |at: usize| view.filter(|own| at < own.shape()[1]).map(|own| own.swapped(0, 1).at(at));
    [step(first), step(first + 1)]
}

impl Swept {
    /// With an eps, it passes on relevance. The gradients are of the input, the weights, the biases
    /// and the initial state.
    fn backward(
        &self,
        dy: ValueId,
        eps: Option<f64>,
        gradients: [Option<ValueId>; 6],
    ) -> Instruction {
        let Self { cell, reverse, x, weights: [weight_ih, weight_hh], lengths, saved, .. } = *self;
        instruction!(
            reads(dy, saved, x, weight_ih, weight_hh, lengths),
            writes(),
            may_write(gradients),
            |ops| {
                let layer =
                    Unrolled { cell, reverse, math: ops.math, x, lengths, weight_ih, weight_hh };
                let [dx, dweight_ih, dweight_hh, dbias_ih, dbias_hh, dinitial] = gradients;
                let flow = Flow {
                    layer,
                    saved,
                    dy: Some(dy.narrowed(1, 0..layer.length())),
                    dlast: states_in(Some(dy), layer.length()),
                    eps,
                    mode: ops.mode,
                    dinitial: states_in(dinitial, 0),
                };
                ops.push(RecurrentBackward { flow, dx, dweight_ih, dweight_hh, dbias_ih, dbias_hh })
            }
        )
    }
}

impl Computation for Swept {
    fn forward(&self) -> Instruction {
        let Self {
            cell,
            reverse,
            x,
            weights: [weight_ih, weight_hh],
            biases,
            lengths,
            state,
            initial,
            y,
            saved,
        } = *self;
        instruction!(
            reads(x, weight_ih, weight_hh, biases, lengths, state, initial),
            writes(y),
            may_write(saved),
            |ops| {
                let layer =
                    Unrolled { cell, reverse, math: ops.math, x, lengths, weight_ih, weight_hh };
                let [bias_ih, bias_hh] = biases;
                let (initial, last) = match initial {
                    Some(_) => (states_in(initial, 0), states_in(Some(y), layer.length())),
                    None => (states_in(state, 0), states_in(state, 0)),
                };
                ops.push(Recurrent {
                    layer,
                    bias_ih,
                    bias_hh,
                    initial,
                    y: Some(y.narrowed(1, 0..layer.length())),
                    last,
                    saved,
                })
            }
        )
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { x, weights, biases, .. } = *self;
        let all = [Some(x), Some(weights[0]), Some(weights[1]), biases[0], biases[1], self.initial];
        walk.derive(all, |gradients| self.backward(dy, None, gradients));
    }

    /// The rule of px_recurrent_lrp.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let (relevance, eps) =
            (explainer.relevance(flow, self.y), Some(explainer.policy.stabilizer));
        explainer.walk.derive([Some(self.x), self.initial], |[dx, dinitial]| {
            self.backward(relevance, eps, [dx, None, None, None, None, dinitial])
        });
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}

pub struct LastStep {
    pub x: NodeId,
    pub lengths: Option<NodeId>,
    /// The second half of the channels then comes from the first step.
    pub bidirectional: bool,
}

impl Operator for LastStep {
    fn name(&self) -> &'static str {
        "last_step"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "lengths": self.lengths]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.sequence("the input", self.x)?;
        check_lengths(types, self.lengths, &x)?;
        ensure!(
            !self.bidirectional
                || x.shape[2].fixed().is_none_or(|channels| channels.is_multiple_of(2)),
            Shape,
            "the input has shape {}, expected an even number of channels for two directions",
            x.shape
        );
        Ok(x.resized(x.shape.without(1)))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        let is_last = axis == 1 && !self.bidirectional && self.lengths.is_none();
        if is_last { Axis::Last } else { Axis::kept_if(axis == 0, axis) }
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, lengths) =
            (lowering.packed_operand(self.x), self.lengths.map(|lengths| lowering.value(lengths)));
        let y = lowering.result();
        Ok(lowering.record(Picked {
            x,
            lengths,
            bidirectional: self.bidirectional,
            inverse: false,
            y,
        }))
    }

    fn stored(&self) -> Kind {
        Kind::Recurrent(Recurrence::LastStep {
            bidirectional: self.bidirectional,
            ragged: self.lengths.is_some(),
        })
    }
}

struct Picked {
    x: ValueId,
    lengths: Option<ValueId>,
    bidirectional: bool,
    /// Whether it puts the steps back among zeros.
    inverse: bool,
    y: ValueId,
}

impl Computation for Picked {
    fn forward(&self) -> Instruction {
        let Self { x, lengths, bidirectional, inverse, y } = *self;
        instruction!(reads(x, lengths), writes(y), |ops| {
            let (steps, picked) = if inverse { (y, x) } else { (x, y) };
            ops.push(Fill::zeros(y))?;
            let forward = picked.shape()[1] / (1 + usize::from(bidirectional));
            ops.push(LastSteps { steps, lengths, forward, inverse, picked })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        walk.derive(self.x, |dx| Self { x: dy, inverse: true, y: dx, ..*self }.forward());
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        self.gradient(&mut explainer.walk, flow);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
