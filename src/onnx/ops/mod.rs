//! The ops that are imported. Each file has a table of its ops, and composes them of the graph's layers.

mod attention;
mod einsum;
mod elementwise;
mod index;
mod losses;
mod norms;
pub mod quantized;
pub mod recurrent;
mod reduce;
mod resize;
mod shapes;
mod tabular;
mod windows;

use super::prelude::*;

const TABULAR_DOMAIN: &str = "ai.onnx.ml";
/// For an op that takes any number of inputs.
const MANY: usize = usize::MAX;

pub struct Op {
    pub name: &'static str,
    /// The most inputs that it takes.
    pub inputs: usize,
    /// Adds it, and returns its outputs.
    pub add: fn(&Builder, &Call) -> Result<Vec<NodeId>>,
}

/// The result of an op's function: one output, or all of them.
trait Outputs {
    fn list(self) -> Vec<NodeId>;
}

impl Outputs for NodeId {
    fn list(self) -> Vec<NodeId> {
        vec![self]
    }
}

impl Outputs for Vec<NodeId> {
    fn list(self) -> Vec<NodeId> {
        self
    }
}

/// Declares a file's table. A row has the op's name, the most inputs that it takes, and its body, in
/// which the two names stand for the builder and the call.
macro_rules! ops {
    (|$b:ident, $call:ident| $($name:literal ($inputs:expr) => $body:expr),* $(,)?) => {
        pub const OPS: &[super::Op] = &[$(super::Op {
            name: $name,
            inputs: $inputs,
            #[allow(unused_variables)]
            add: |$b, $call| {
                let added: Result<_> = $body;
                added.map(super::Outputs::list)
            },
        }),*];
    };
}
use ops;

fn tables(domain: &str) -> &'static [&'static [Op]] {
    match domain {
        "" | "ai.onnx" => &[
            attention::OPS,
            einsum::OPS,
            elementwise::OPS,
            index::OPS,
            losses::OPS,
            norms::OPS,
            quantized::OPS,
            recurrent::OPS,
            reduce::OPS,
            resize::OPS,
            shapes::OPS,
            windows::OPS,
        ],
        TABULAR_DOMAIN => &[tabular::OPS],
        _ => &[],
    }
}

pub fn find(domain: &str, name: &str) -> Option<&'static Op> {
    tables(domain).iter().copied().flatten().find(|op| op.name == name)
}

/// In alphabetical order, with their domain in front unless it is the standard one.
pub fn names() -> Vec<String> {
    let names_in = |domain: &'static str| {
        let ops = tables(domain).iter().copied().flatten();
        ops.map(move |op| format!("{domain}.{}", op.name).trim_start_matches('.').to_owned())
    };
    let mut names: Vec<_> = names_in("").chain(names_in(TABULAR_DOMAIN)).collect();
    names.sort();
    names
}
