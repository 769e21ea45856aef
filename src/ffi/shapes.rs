use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::operands::ports;
use super::{px_model, px_node, px_status, px_tensor};
use crate::base::{Dims, Result, ensure, error};
use crate::graph::{Batch, Graph, MAX_PORTS, NodeId};

/// Sets the dtype, rank and shape that an input has for a batch of one, and no buffer. Tokens
/// are i32, and have their longest length: the context. Any other variable axis has its usual size, or 1.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_input_shape(
    model: *mut px_model,
    index: usize,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_model_input_shape", || {
        produce("out", out, || port_shape(model, "inputs", index, |graph| graph.inputs().to_vec()))
    })
}

/// The same for an output.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_output_shape(
    model: *mut px_model,
    index: usize,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_model_output_shape", || {
        produce("out", out, || port_shape(model, "outputs", index, Graph::outputs))
    })
}

/// Sets the dtype, rank and shape that nodes have for these inputs, and no buffer, in the `count`
/// entries of `out`. With `nodes` NULL they are the outputs, so this tells what to allocate for
/// px_model_predict. The inputs need their buffers, but nothing is compiled, and no element is read
/// unless the values of an input decide a shape, as they may in a model from ONNX.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_infer_shapes(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    nodes: *const px_node,
    count: usize,
    out: *mut px_tensor,
) -> px_status {
    guard("px_model_infer_shapes", || {
        let model = open_model(model)?;
        // SAFETY: arrays with their counts, as documented.
        let (inputs, nodes) = unsafe {
            let nodes = (!nodes.is_null()).then(|| array("nodes", nodes, count, MAX_PORTS));
            (ports("inputs", inputs, input_count)?, nodes.transpose()?)
        };
        ensure!(!out.is_null(), Argument, "out is NULL");
        model.inspect(|graph| {
            graph.require_input()?;
            Batch { inputs: &inputs, targets: &[] }.check(graph, model.device().id())?;
            let nodes = nodes.map_or_else(
                || graph.outputs(),
                |nodes| nodes.iter().map(|&node| node as NodeId).collect(),
            );
            let found = nodes.len();
            ensure!(
                found == count,
                Argument,
                "count is {count}, but the model has {found} outputs"
            );
            nodes.iter().try_for_each(|&node| graph.shape(node).map(drop))?;
            let shapes = graph.shapes_for(model.device(), &inputs, &nodes)?;
            for (index, node) in nodes.into_iter().enumerate() {
                // SAFETY: `out` has `count` entries.
                unsafe { out.add(index).write(shaped(graph, node, &shapes[node])) };
            }
            Ok(())
        })
    })
}

fn port_shape(
    model: *mut px_model,
    ports: &str,
    index: usize,
    list: impl FnOnce(&Graph) -> Vec<usize>,
) -> Result<px_tensor> {
    open_model(model)?.inspect(|graph| {
        let nodes = list(graph);
        let node = nodes.get(index).ok_or_else(|| {
            error!(Argument, "index is {index}, but the model has {} {ports}", nodes.len())
        })?;

        Ok(shaped(graph, *node, &graph.shape(*node)?))
    })
}

fn shaped(graph: &Graph, node: NodeId, shape: &Dims) -> px_tensor {
    px_tensor::shaped(graph.nodes()[node].result.dtype, shape)
}
