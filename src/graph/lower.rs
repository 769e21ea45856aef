//! From nodes to the instructions of the forward pass and its loss.

use std::sync::Arc;

use super::program::{Action, Instruction, Place, Program, ValueId};
use super::signature::{Port, Signature};
use super::{Graph, Loss, NodeId, NodeKind, Pass, arena, optimize, reverse};
use crate::base::philox::stage;
use crate::base::{Context, Dims, Dtype, Result, ensure};
use crate::ops::elementwise::{BinaryOp, UnaryOp};

pub fn compile(graph: &Graph, signature: &Signature) -> Result<Program> {
    let mut program = Program::default();
    let mut values = Vec::with_capacity(graph.nodes.len());
    for id in 0..graph.nodes.len() {
        values.push(
            lower(&mut program, graph, signature, id, &values).within(format_args!("node {id}"))?,
        );
    }
    let outputs: Vec<_> = graph.outputs().iter().map(|&node| values[node]).collect();

    match signature.pass {
        Pass::Predict => {
            // An input that is also an output is copied, since an earlier output may replace it.
            for &output in &outputs {
                if let place @ Place::Port(_) = &mut program.values[output].place {
                    *place = Place::Arena(0);
                }
            }
            program.outputs = outputs;
        }
        Pass::Evaluate(loss) => drop(append_loss(&mut program, signature, loss, outputs[0])?),
        Pass::Gradient { loss, .. } => {
            let seed = append_loss(&mut program, signature, loss, outputs[0])?;
            reverse::append(&mut program, graph, &values, &[(outputs[0], seed)]);
            program.input_gradients.clear();
            program.forward.append(&mut program.backward);
        }
        Pass::Split { .. } => {
            let seeds: Vec<_> =
                outputs.iter().map(|&output| (output, program.like(output))).collect();
            reverse::append(&mut program, graph, &values, &seeds);
            program.seeds = seeds.iter().map(|&(_, seed)| seed).collect();
            program.outputs = outputs;
        }
    }
    optimize::run(&mut program);
    arena::place(&mut program)?;
    Ok(program)
}

fn lower(
    program: &mut Program,
    graph: &Graph,
    signature: &Signature,
    id: NodeId,
    values: &[ValueId],
) -> Result<ValueId> {
    let (node, dtype) = (&graph.nodes[id], graph.dtype);
    let inputs: Vec<_> = node.inputs.iter().map(|&input| values[input]).collect();
    let shapes: Vec<_> = inputs.iter().map(|&input| program.values[input].shape).collect();
    let custom = graph.custom_ops.get(&id);
    let shape = node.kind.output_shape(
        dtype,
        signature.ports[0].shape[0],
        &shapes,
        custom.map(Arc::as_ref),
    )?;
    let has_dropout = matches!(
        signature.pass,
        Pass::Gradient { dropout: true, .. } | Pass::Split { dropout: true }
    );

    let action = match &node.kind {
        NodeKind::Input { .. } => return Ok(open_port(program, signature, dtype)),
        NodeKind::Parameter { name, .. } => {
            return Ok(program.value(
                dtype,
                shape,
                Place::Parameters(graph.parameter(name)?.range.start),
            ));
        }
        NodeKind::Unary { op: UnaryOp::Identity } => return Ok(inputs[0]),
        NodeKind::Dropout { rate } if !has_dropout || *rate == 0.0 => return Ok(inputs[0]),
        NodeKind::Dropout { rate } => {
            Action::Dropout { rate: *rate, stage: stage::DROPOUT + id as u32 }
        }
        NodeKind::Linear => Action::Linear(UnaryOp::Identity),
        NodeKind::Unary { op } => Action::Unary(*op),
        NodeKind::Add => Action::Binary(BinaryOp::Add),
        NodeKind::Multiply => Action::Binary(BinaryOp::Mul),
        NodeKind::Softmax => Action::Softmax,
        NodeKind::LayerNorm { eps } => Action::LayerNorm { eps: *eps },
        NodeKind::Custom { op } => Action::Custom(Arc::clone(&graph.custom_ops[&id]), op.clone()),
    };
    let mut outputs = vec![program.value(dtype, shape, Place::Arena(0))];
    if let Action::LayerNorm { .. } = action {
        outputs.extend(
            [(); 2]
                .map(|()| program.value(dtype.computed(), shape.without_last(1), Place::Arena(0))),
        );
    }
    program.forward.push(Instruction::new(action, &inputs, &outputs));
    Ok(outputs[0])
}

/// The next port's value. The caller's memory serves as it is, unless it needs a cast or must
/// outlast the call.
fn open_port(program: &mut Program, signature: &Signature, dtype: Dtype) -> ValueId {
    let index = program.ports.len();
    let port = signature.ports[index];
    let direct =
        port.packed && port.dtype == dtype && !matches!(signature.pass, Pass::Split { .. });
    let value =
        program.value(dtype, port.shape, if direct { Place::Port(index) } else { Place::Arena(0) });
    program.ports.push(value);
    value
}

/// Returns the gradient of the prediction.
fn append_loss(
    program: &mut Program,
    signature: &Signature,
    loss: Loss,
    prediction: ValueId,
) -> Result<ValueId> {
    let (dtype, shape) = (program.values[prediction].dtype, program.values[prediction].shape);
    let Port { dtype: target_dtype, shape: target_shape, .. } =
        signature.ports[program.ports.len()];
    let classifies = loss == Loss::CrossEntropy;
    let expected = if classifies { shape.without_last(shape.len().min(1)) } else { shape };
    let one_per_row = !shape.is_empty()
        && if classifies {
            target_shape == shape.with_last(1)
        } else {
            shape.width() == 1 && target_shape == shape.without_last(1)
        };
    ensure!(
        target_shape == expected || one_per_row,
        Shape,
        "targets has shape {target_shape}, expected {expected} for {loss} on an output of shape {shape}"
    );
    ensure!(
        !classifies || target_dtype.is_integer(),
        Dtype,
        "targets has dtype {target_dtype}, expected integer classes for {loss}"
    );

    let targets = open_port(program, signature, if classifies { target_dtype } else { dtype });
    let mut outputs =
        vec![program.value(Dtype::F64, Dims::SCALAR, Place::Loss), program.like(prediction)];
    if classifies && signature.pass == Pass::Evaluate(loss) {
        outputs.push(program.value(Dtype::F64, [2].into(), Place::Tally));
    }
    program.forward.push(Instruction::new(Action::Loss(loss), &[prediction, targets], &outputs));
    Ok(outputs[1])
}
