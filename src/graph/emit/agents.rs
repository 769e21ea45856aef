//! Reinforcement learning and fuzzy logic.

use super::Emitter;
use crate::base::Result;
use crate::graph::Fuzzy;
use crate::ops::logic::{Logic, PowerMean, Way};
use crate::ops::rl::{ActionLoss, Objective};

impl Emitter<'_> {
    pub(super) fn action_loss(&mut self, objective: Objective) -> Result {
        let (storage, inputs) = (self.bindings.storage, self.inputs);
        self.push(ActionLoss {
            old_log_probabilities: inputs.get(3).copied(),
            loss: self.outputs[0],
            gradient: self.outputs[1],
            gradient_scale: storage.loss_factor(false),
            ..ActionLoss::new(objective, storage.loss_settings, [inputs[0], inputs[1], inputs[2]])
        })
    }

    pub(super) fn fuzzy(&mut self, fuzzy: Fuzzy, way: Way) -> Result {
        let (inputs, flow) =
            self.inputs.split_at(self.inputs.len() - usize::from(way != Way::Forward));
        let (x, flow) = (inputs[0], flow.first().copied());
        match fuzzy {
            Fuzzy::Logic(formula) => {
                let outputs = [self.outputs[0], self.outputs.get(1).copied().flatten()];
                self.push(Logic { formula, way, a: x, b: inputs.get(1).copied(), flow, outputs })
            }
            Fuzzy::PowerMean { axis, p } => {
                let [out] = self.required_outputs();
                self.push(PowerMean { way, x, axis, p, flow, out })
            }
        }
    }
}
