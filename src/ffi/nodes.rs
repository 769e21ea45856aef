//! Finding a model's nodes, and looking at them.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::{px_model, px_node, px_status, px_tensor};
use crate::graph::NodeId;

/// Finds a node by its `name`, so that you can use it as the input of further layers or in an
/// explanation. A layer's name gives the node that was returned when the layer was added, and a
/// parameter's name gives the parameter's node. A model that was loaded from a folder also has the
/// names of its modules, such as "model.norm", "layer4" or "global_pool". Fails with
/// PX_ERROR_NOT_FOUND if no node has that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_find_node(
    model: *mut px_model,
    name: *const c_char,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_find_node", || {
        // SAFETY: a string, as documented.
        let (model, name) = (open_model(model)?, unsafe { text("name", name) }?);
        produce("out", out, || {
            model.inspect(|graph| graph.find_node(name)).map(|node| node as px_node)
        })
    })
}

/// Gives `node` a `name` of 1 to 255 bytes, which must not have been given to another node. Error
/// messages, px_model_describe and px_model_find_node then use the name, and checkpoints keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_name_node(
    model: *mut px_model,
    node: px_node,
    name: *const c_char,
) -> px_status {
    guard("px_model_name_node", || {
        // SAFETY: a string, as documented.
        open_model(model)?.name_node(node as NodeId, unsafe { text("name", name) }?)
    })
}

/// Returns the dtype, rank and shape of `node`, as a tensor without a buffer. A variable axis has
/// the size -1. px_model_infer_shapes gives the sizes for specific inputs.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_node_shape(
    model: *mut px_model,
    node: px_node,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_model_node_shape", || {
        produce("out", out, || {
            open_model(model)?.inspect(|graph| {
                let own = &graph.node(node as NodeId)?.result;
                let mut tensor = px_tensor::shaped(own.dtype, &own.shape.usual());
                for (size, dim) in tensor.shape.iter_mut().zip(own.shape.iter()) {
                    *size = dim.fixed().map_or(-1, |size| size as i64);
                }
                Ok(tensor)
            })
        })
    })
}

/// Returns a human-readable table of the model's layers. Each row has a node's number, name, kind,
/// input nodes, dtype, shape and number of weights.
///
/// `text_bytes` receives the length of the text, and `text` receives the text with a terminating 0.
/// To query only the length, pass NULL and a `capacity` of 0. Fails with PX_ERROR_BOUNDS if
/// `capacity` is too small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_describe(
    model: *mut px_model,
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_describe", || {
        let describe = || open_model(model)?.inspect(|graph| graph.describe());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(("text", text), capacity, ("text_bytes", text_bytes), describe) }
    })
}
