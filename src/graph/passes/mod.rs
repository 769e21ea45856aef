//! From a graph to a program: lower the nodes, append the reverse walk, prune, fuse, and place the
//! values in an arena. No pass has an arm for a layer; each asks the operators or their instructions.

mod arena;
mod explain;
mod fuse;
mod lower;
mod milestones;
mod pitch;
mod prune;
mod recompute;
mod reverse;
mod stepwise;

pub use explain::{RuleSettings, Traits};
pub use milestones::{Milestone, milestones};

use super::program::Program;
use super::signature::Signature;
use super::{Graph, Pass};
use crate::base::Result;
use crate::device::DeviceKind;

pub fn compile(graph: &Graph, signature: &Signature) -> Result<Program> {
    let mut program = lower::run(graph, signature)?;
    prune::run(&mut program);
    if graph.fuses {
        fuse::run(&mut program);
        prune::run(&mut program);
    }
    let is_on_gpu = graph.device_kind != DeviceKind::Cpu;
    pitch::pad_rows(&mut program, is_on_gpu);
    if matches!(signature.pass, Pass::Gradient { recomputes: true, .. }) {
        recompute::run(&mut program);
        prune::run(&mut program);
    }
    arena::place(&mut program, is_on_gpu)?;
    Ok(program)
}
