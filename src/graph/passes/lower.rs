//! Lowers the nodes, and appends what each kind of pass adds: outputs, a loss, or a backward half.

use super::{explain, reverse};
use crate::base::{Dtype, Result};
use crate::graph::Graph;
use crate::graph::operator::Lowering;
use crate::graph::ops::append_losses;
use crate::graph::program::{Place, Program, ValueId, instruction};
use crate::graph::signature::{Pass, Signature};
use crate::ops::elementwise::{Binary, BinaryOp};

pub fn run(graph: &Graph, signature: &Signature) -> Result<Program> {
    let (mut lowering, is_needed) = Lowering::new(graph, signature)?;
    if signature.pass == Pass::Explain {
        lowering.open_extra_ports();
    }
    for id in (0..graph.nodes.len()).filter(|&id| is_needed[id]) {
        let value = lowering.lower(id)?;
        lowering.values[id] = Some(lowering.perturbed(id, value));
    }
    lowering.finish()
}

impl Lowering<'_> {
    fn finish(mut self) -> Result<Program> {
        let graph = self.graph;
        let outputs = |own: &Self| graph.outputs().iter().map(|&node| own.value(node)).collect();
        self.node = graph.first_output();
        match self.pass {
            Pass::Predict | Pass::Feed => {
                self.program.outputs = outputs(&self);
                // An input that is also an output is copied, since an earlier output may replace it.
                for output in self.program.outputs.clone() {
                    let base = self.program.base_of(output);
                    if let place @ Place::Port(_) = &mut self.program.values[base.0].place {
                        *place = Place::Arena(0);
                    }
                }
            }
            Pass::Decode => self.program.outputs = vec![self.position(self.value(self.node), -1)?],
            Pass::Explain => {
                let policy = self.signature.policy.as_ref().expect("an explanation has a policy");
                self.node = policy.output;
                explain::append(&mut self, policy)?;
            }
            Pass::Evaluate(loss) => drop(append_losses(&mut self, loss)?),
            Pass::Gradient { loss, .. } => {
                let seeds = append_losses(&mut self, loss)?;
                reverse::append(&mut self, &seeds, &[]);
            }
            Pass::Split(_) => {
                self.program.outputs = outputs(&self);
                self.append_backward_half();
            }
        }
        Ok(self.program)
    }

    /// The caller gives the outputs' gradients. In f16 they are scaled before they are rounded.
    fn append_backward_half(&mut self) {
        let (scales, program) = (self.graph.precision.scales_loss(), &mut self.program);
        program.is_reversing = true;
        let mut seeds = Vec::new();
        for output in program.outputs.clone() {
            let own = program[output];
            let dtype = if scales || !own.dtype.is_float() { Dtype::F32 } else { own.dtype };
            let seed = program.dense(dtype, own.layout.densified());
            program.seeds.push(seed);
            seeds.push((output, if scales { scaled(program, seed, false) } else { seed }));
        }
        let inputs: Vec<_> = self.graph.inputs.iter().map(|&node| self.value(node)).collect();
        reverse::append(self, &seeds, &inputs);
        if scales {
            let program = &mut self.program;
            for index in 0..program.input_gradients.len() {
                let wide = program.cast(program.input_gradients[index], Dtype::F32);
                program.input_gradients[index] = scaled(program, wide, true);
            }
            program.can_repeat_backward = true;
        }
    }
}

/// `x` times the loss scale, or over it.
fn scaled(program: &mut Program, x: ValueId, inverse: bool) -> ValueId {
    let out = program.like(x);
    program.push(instruction!(reads(x), writes(out), |ops| {
        let b = ops.bindings.storage.loss_factor(inverse).expect("the precision has a loss scale");
        ops.push(Binary { op: BinaryOp::Mul, a: x, b, out })
    }));
    out
}
