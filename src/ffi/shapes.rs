use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::operands::ports;
use super::{px_model, px_node, px_status, px_tensor};
use crate::base::{Dims, Result, ensure, error};
use crate::graph::{Batch, Graph, MAX_PORTS, NodeId};

/// Returns the dtype, rank and shape of the input at `index` for a batch of one, as a tensor without
/// a buffer. A token input is i32 and has its maximum length, which is the context length. Any other
/// variable axis has its typical size, or 1 if it has none.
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

/// Returns the dtype, rank and shape of the output at `index` for a batch of one, as a tensor
/// without a buffer. The shape is that for inputs of the sizes that px_model_input_shape reports.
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

/// Computes the dtype, rank and shape that each of `nodes` has for the given `inputs`. The `count`
/// entries of `out` receive the results, as tensors without buffers. If `nodes` is NULL, the call
/// describes the model's outputs, which tells you what to allocate for px_model_predict. The inputs
/// must have buffers, but nothing is compiled. No element is read unless a shape depends on an
/// input's values, as it may in a model from ONNX.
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
