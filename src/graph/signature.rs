//! What a plan is compiled for.

use smallvec::SmallVec;

use super::Graph;
use super::losses::Loss;
use super::policy::Policy;
use crate::base::{Dims, Dtype, Result, ensure};
use crate::memory::{DeviceId, Tensor, View};
use crate::ops::{Operand, bind};

/// How the layers behave that differ between training and inference.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// Dropout is off, and batch norm uses its running statistics.
    Inference,
    /// Dropout is on, and batch norm uses the batch's statistics.
    Training,
    /// Training without dropout, for a line search, which needs the same function in every trial.
    Search,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Predict,
    /// Appends tokens to a [`super::Cache`], and gives the output for the last of them, in f32 or wider.
    Decode,
    /// The same for any sequences, with all of every output.
    Feed,
    /// The loss alone, with dropout off.
    Evaluate(Loss),
    Gradient {
        loss: Loss,
        phase: Phase,
        /// Whether the backward pass computes activations again, to save memory.
        recomputes: bool,
    },
    /// A forward half that keeps what the backward half, run later, needs.
    Split(Phase),
    /// Two halves too, under the signature's policy.
    Explain,
}

impl Pass {
    pub fn phase(self) -> Phase {
        match self {
            Self::Gradient { phase, .. } | Self::Split(phase) => phase,
            _ => Phase::Inference,
        }
    }

    pub fn is_streamed(self) -> bool {
        matches!(self, Self::Decode | Self::Feed)
    }

    pub fn has_halves(self) -> bool {
        matches!(self, Self::Split(_) | Self::Explain)
    }
}

/// Samples along the first axis of each tensor.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub inputs: &'a [Tensor],
    pub targets: &'a [Tensor],
}

impl<'a> Batch<'a> {
    /// The tensors after that many inputs are the targets.
    pub fn with_targets(tensors: &'a [Tensor], inputs: usize) -> Self {
        let (inputs, targets) = tensors.split_at(inputs);
        Self { inputs, targets }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(self.targets)
    }

    /// Returns the number of samples. The rest of the targets' shape is the loss's to check.
    pub fn check(&self, graph: &Graph, device: DeviceId) -> Result<usize> {
        let (given, expected) = (self.inputs.len(), graph.inputs().len());
        ensure!(
            given == expected,
            Argument,
            "input_count is {given}, but the model has {expected} inputs"
        );
        let mut sizes = SmallVec::new();
        for (tensor, input) in self.inputs.iter().zip(graph.input_operators()) {
            bind(&[Operand::input("an input", &**tensor)], device)?;
            input.check(tensor, &mut sizes)?;
        }
        let rows = self.inputs[0].shape().first().copied().unwrap_or(1);
        for targets in self.targets {
            bind(&[Operand::input("targets", &**targets)], device)?;
            let shape = targets.shape();
            ensure!(
                shape.first() == Some(&rows) || !graph.is_batched(),
                Shape,
                "targets has shape {shape}, expected the {rows} rows of the input"
            );
        }
        Ok(rows)
    }
}

impl Graph {
    /// Whether the first axis of all inputs has one name, so that a batch can be cut into smaller ones.
    pub fn is_batched(&self) -> bool {
        let mut names = self.input_operators().map(|input| input.shape.first()?.name.as_deref());
        names.next().flatten().is_some_and(|first| names.all(|name| name == Some(first)))
    }
}

/// How a plan meets one of the caller's tensors.
#[derive(Clone, Copy, PartialEq)]
pub struct Port {
    pub dtype: Dtype,
    pub shape: Dims,
    pub packed: bool,
}

impl Port {
    pub fn of(view: &View) -> Self {
        Self { dtype: view.dtype(), shape: *view.shape(), packed: view.is_packed() }
    }
}

/// The elements of a batch that decide shapes, as the bits of f64, in the order of their calculations.
pub type Deciding = SmallVec<[u64; 8]>;

pub struct Signature {
    pub pass: Pass,
    pub policy: Option<Policy>,
    /// The inputs, and then the targets if the pass has a loss.
    pub ports: Vec<Port>,
    pub deciding: Deciding,
}

impl Signature {
    pub fn new(pass: Pass, policy: Option<Policy>, batch: Batch, deciding: Deciding) -> Self {
        let ports = batch.tensors().map(|tensor| Port::of(tensor)).collect();
        Self { pass, policy, ports, deciding }
    }

    pub fn matches(
        &self,
        pass: Pass,
        policy: &Option<Policy>,
        batch: Batch,
        deciding: &[u64],
    ) -> bool {
        self.pass == pass
            && *self.deciding == *deciding
            && self.policy == *policy
            && self.ports.iter().copied().eq(batch.tensors().map(|tensor| Port::of(tensor)))
    }
}
