//! From a graph to a program: lower the nodes, append the reverse walk, prune, fuse, and place the
//! values in an arena. No pass has an arm for a layer; each asks the operators or their instructions.

mod arena;
mod explain;
mod fuse;
mod halves;
mod lower;
mod milestones;
mod narrow;
mod pitch;
mod prune;
mod recompute;
mod reverse;
mod stepwise;

pub use explain::{Condition, Explainer, Focus, Layer, Method, Policy, RuleSettings, Traits};
pub use fuse::Pair;
pub use lower::{Lowering, Recorded, SteadyWeight};
pub use milestones::{Milestone, milestones};
pub use reverse::{Store, Walk};

use super::program::Program;
use super::signature::Signature;
use super::{Graph, Pass};
use crate::base::Result;
use crate::device::DeviceKind;

pub fn compile(graph: &Graph, signature: &Signature) -> Result<Program> {
    let mut program = Lowering::of_graph(graph, signature)?.finish()?;
    prune::run(&mut program);
    if graph.fuses {
        fuse::run(&mut program);
        prune::run(&mut program);
    }
    let is_on_gpu = graph.device_kind != DeviceKind::Cpu;
    if is_on_gpu {
        pitch::pad_rows(&mut program);
    }
    if matches!(signature.pass, Pass::Gradient { recomputes: true, .. }) {
        recompute::run(&mut program);
        prune::run(&mut program);
    }
    arena::place(&mut program, is_on_gpu)?;
    Ok(program)
}
