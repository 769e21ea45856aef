//! The builders of the layers that arrange elements. Their axes count the batch as axis 0.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::layers::{add_node, node_ids, read_axes};
use super::{px_dtype, px_model, px_node, px_status};
use crate::base::{MAX_RANK, Result, ensure, error};
use crate::graph::NodeId;
use crate::graph::ops::*;
use crate::graph::stored::Size;

/// How px_model_pad fills the padding: a PX_PAD_ constant. Each constant shows the result for
/// `a b c`.
pub type px_pad_mode = u32;

/// Pads with a constant: `value a b c value`.
pub const PX_PAD_CONSTANT: px_pad_mode = 0;
/// Mirrors the input: `b a b c b`. The padding must be less than the size of the axis.
pub const PX_PAD_REFLECT: px_pad_mode = 1;
/// Repeats the edge: `a a b c c`.
pub const PX_PAD_REPLICATE: px_pad_mode = 2;
/// Wraps around: `c a b c a`.
pub const PX_PAD_CIRCULAR: px_pad_mode = 3;

/// Adds a layer that gives the elements of `input` a new `shape`, in row-major order. The shape
/// includes the batch axis. A size of 0 copies the size of the input's axis at the same position,
/// and one size may be -1, which is inferred from the others. `axis_names` is NULL or has `rank`
/// entries, each of which is NULL or the name of a variable axis of the model's inputs. The size of
/// a named axis replaces the corresponding entry of `shape`.
///
/// This layer and the others that rearrange elements accept any dtype. They make no copy if their
/// result can be expressed with strides.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_reshape(
    model: *mut px_model,
    input: px_node,
    rank: u32,
    shape: *const i64,
    axis_names: *const *const c_char,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_reshape", || {
        // SAFETY: arrays of `rank` entries, as documented.
        let shape = unsafe { read_sizes(rank, shape, axis_names, Size::Rest) }?;
        add_node(model, Reshape { x: input as NodeId, shape }, out)
    })
}

/// Adds a layer that broadcasts `input` to `shape`, by repeating axes of size 1 and adding leading
/// axes. A size of 0 or -1 keeps the input's size. `axis_names` works as in px_model_reshape, so the
/// name "batch" repeats a parameter for every sample.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_expand(
    model: *mut px_model,
    input: px_node,
    rank: u32,
    shape: *const i64,
    axis_names: *const *const c_char,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_expand", || {
        // SAFETY: arrays of `rank` entries, as documented.
        let shape = unsafe { read_sizes(rank, shape, axis_names, Size::Same) }?;
        add_node(model, Expand { x: input as NodeId, shape }, out)
    })
}

/// Adds a layer that inserts an axis of size 1 into `input`. `axis` is the new axis's position in
/// the result.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_unsqueeze(
    model: *mut px_model,
    input: px_node,
    axis: i32,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_unsqueeze", || add_node(model, Unsqueeze { x: input as NodeId, axis }, out))
}

/// Adds a layer that reorders the axes, as NumPy's `transpose` does: axis `i` of the result is axis
/// `axes[i]` of the input. `axes` lists each of the input's axes once, the batch included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_transpose(
    model: *mut px_model,
    input: px_node,
    axes: *const i32,
    axis_count: usize,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_transpose", || {
        // SAFETY: an array with its count, as documented.
        let axes = unsafe { array("axes", axes, axis_count, MAX_RANK) }?.to_vec();
        add_node(model, Transpose { x: input as NodeId, axes }, out)
    })
}

/// Adds a layer that selects the positions `start:end:step` along `axis`, as a Python slice does. A
/// negative bound counts from the end, and a bound outside the axis is clamped to it. So an `end` of
/// INT64_MAX includes the last position, and with a negative step an `end` of INT64_MIN includes the
/// first.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_slice(
    model: *mut px_model,
    input: px_node,
    axis: i32,
    start: i64,
    end: i64,
    step: i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_slice", || {
        add_node(model, Slice { x: input as NodeId, axis, start, end, step }, out)
    })
}

/// Adds a layer that selects position `index` along `axis`, and removes that axis. A negative index
/// counts from the end.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_select(
    model: *mut px_model,
    input: px_node,
    axis: i32,
    index: i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_select", || add_node(model, Select { x: input as NodeId, axis, index }, out))
}

/// Adds a layer that concatenates the 1 to 1024 nodes in `inputs` along `axis`. Their other axes
/// must have equal sizes, and their dtypes are promoted as in px_model_binary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_concat(
    model: *mut px_model,
    inputs: *const px_node,
    input_count: usize,
    axis: i32,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_concat", || {
        // SAFETY: an array with its count, as documented.
        let inputs = node_ids(unsafe { array("inputs", inputs, input_count, MAX_CONCATENATED) }?);
        add_node(model, Concat { inputs, axis }, out)
    })
}

/// Adds a layer that pads the last axes of `input`. As in PyTorch, `pads` lists the amounts before
/// and after the last axis, then those for the axis before it, and so on: left, right, top, bottom.
/// The amounts must not be negative. `value` is the fill value of PX_PAD_CONSTANT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_pad(
    model: *mut px_model,
    input: px_node,
    pads: *const i64,
    pad_count: usize,
    mode: px_pad_mode,
    value: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_pad", || {
        // SAFETY: an array with its count, as documented.
        let (pairs, rest) = unsafe { array("pads", pads, pad_count, 2 * MAX_RANK) }?.as_chunks();
        ensure!(
            rest.is_empty(),
            Argument,
            "pads has {pad_count} entries, expected two for each axis"
        );
        let pads = pairs
            .iter()
            .map(|&[before, after]| Ok([extent("a pad", before)?, extent("a pad", after)?]));
        let (pads, mode) = (pads.collect::<Result<_>>()?, decode("mode", mode)?);
        add_node(model, Pad { x: input as NodeId, pads, mode, value }, out)
    })
}

/// Adds a layer that selects positions along `axis` of `input`, as NumPy's `take` does. In the
/// result, the axes of the integer node `indices` replace that axis. A negative index counts from
/// the end. If an index is out of range, running the model fails with PX_ERROR_DATA.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_gather(
    model: *mut px_model,
    input: px_node,
    indices: px_node,
    axis: i32,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_gather", || {
        add_node(model, Gather { x: input as NodeId, indices: indices as NodeId, axis }, out)
    })
}

/// Adds a layer that casts `input` to `dtype`, by the rules of px_copy. A node that has the model's
/// dtype is computed in the model's precision. No gradient passes through a cast between floats and
/// integers.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_cast(
    model: *mut px_model,
    input: px_node,
    dtype: px_dtype,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_cast", || {
        add_node(model, Convert { x: input as NodeId, dtype: decode("dtype", dtype)? }, out)
    })
}

/// `minus_one` is what a size of -1 stands for.
unsafe fn read_sizes(
    rank: u32,
    shape: *const i64,
    names: *const *const c_char,
    minus_one: Size,
) -> Result<Vec<Size>> {
    // SAFETY: the caller passes what `read_axes` takes.
    let axes = unsafe { read_axes(rank, shape, names) }?;
    let size = |axis: (i64, Option<&str>)| match axis {
        (_, Some(name)) => Ok(Size::Named(name.to_owned())),
        (-1, None) => Ok(minus_one.clone()),
        (0, None) => Ok(Size::Same),
        (size @ 1.., None) => Ok(Size::Number(size as usize)),
        (size, None) => Err(error!(Argument, "shape has a size of {size}, expected at least -1")),
    };
    axes.into_iter().map(size).collect()
}
