use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::arguments::*;
use super::buffer::run_release;
use super::device::open_device;
use super::guard::{User, call_back, guard};
use super::handles::Lent;
use super::operands::operands;
use super::tensor::lend;
use super::{
    px_bool, px_device, px_device_kind, px_dtype, px_release_callback, px_status, px_tensor,
};
use crate::base::{Context, Dims, Dtype, Result, ensure};
use crate::device::Device;
use crate::device::registry::{self, CustomOp, CustomOperands, MAX_CUSTOM_OPERANDS};

/// The operands of a custom op's callback. The handles are borrowed for the duration of the
/// callback: you may use them with any op, but must not free them. In a model, the tensors are
/// contiguous, and the layer's parameters come after its inputs. Later versions may add fields at
/// the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_op_operands {
    pub struct_size: usize,
    pub device: *mut px_device,
    pub input_count: usize,
    pub output_count: usize,
    pub inputs: *const px_tensor,
    /// The op's outputs. The forward pass writes all of them, and the other passes read them.
    pub outputs: *const px_tensor,
    /// The gradients of the outputs, or their relevance in a relevance pass. NULL in the forward
    /// pass.
    pub output_gradients: *const px_tensor,
    /// The gradients of the inputs, or their relevance in a relevance pass. The callback must
    /// overwrite each one whose `buffer` is not NULL. NULL in the forward pass.
    pub input_gradients: *const px_tensor,
}

/// Sets `rank` and `shape` of each of `outputs` from those of `inputs`, or returns an error to
/// reject the inputs. The tensors have no buffers. Each output starts as a copy of the first input.
pub type px_op_shape_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        inputs: *const px_tensor,
        outputs: *mut px_tensor,
    ) -> px_status,
>;

/// Runs the forward, backward or relevance pass of a custom op.
pub type px_op_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, operands: *const px_op_operands) -> px_status>;

/// The definition of a custom op. Zero the struct and set `struct_size` before you fill it in. The
/// callbacks run on the thread that calls the op or the model, so they may run concurrently if
/// several threads do that.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_op_definition {
    pub struct_size: usize,
    /// The number of inputs, from 1 to 8, including a layer's parameters.
    pub input_count: usize,
    /// The number of outputs, from 1 to 8. An op that is used as a layer has one output.
    pub output_count: usize,
    /// Infers the shapes of the outputs. May be NULL if every output has the shape of the first
    /// input.
    pub shape: px_op_shape_callback,
    /// Computes the outputs.
    pub forward: px_op_callback,
    /// Computes the gradients of the inputs. May be NULL if no gradient has to pass through the op.
    pub backward: px_op_callback,
    /// Distributes the output's relevance among the inputs. May be NULL if no relevance has to pass
    /// through the op.
    pub relevance: px_op_callback,
    /// Runs once the op has been unregistered and no model uses it. It never runs if registration
    /// fails. May be NULL.
    pub release: px_release_callback,
    /// The `user` argument of all callbacks.
    pub user: *mut c_void,
}

growable!(px_op_definition: 72);

const EMPTY: px_op_definition = px_op_definition {
    struct_size: 0,
    input_count: 0,
    output_count: 0,
    shape: None,
    forward: None,
    backward: None,
    relevance: None,
    release: None,
    user: std::ptr::null_mut(),
};

/// Returns the number of op names in the registry. The number never decreases, and the built-in ops
/// come first.
#[unsafe(no_mangle)]
pub extern "C" fn px_op_count(out: Option<&mut MaybeUninit<usize>>) -> px_status {
    guard("px_op_count", || produce("out", out, || Ok(registry::count())))
}

/// Returns the name of the op at `index` in the registry. The string is static. A built-in op's name
/// is the name of its function without the prefix, followed by its constant if it has one, as in
/// "softmax" and "unary.gelu_tanh".
#[unsafe(no_mangle)]
pub extern "C" fn px_op_name(
    index: usize,
    out: Option<&mut MaybeUninit<*const c_char>>,
) -> px_status {
    guard("px_op_name", || produce("out", out, || Ok(registry::name(index)?.as_ptr())))
}

/// Returns whether `device` can run the op `name` on `dtype`. Fails with PX_ERROR_NOT_FOUND if no op
/// has that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_op_supported(
    device: *mut px_device,
    name: *const c_char,
    dtype: px_dtype,
    out: Option<&mut MaybeUninit<px_bool>>,
) -> px_status {
    guard("px_op_supported", || {
        // SAFETY: a string, as documented.
        let (device, name) = (open_device(device)?, unsafe { text("name", name) }?);
        produce("out", out, || {
            Ok(registry::is_supported(name, device.kind(), decode("dtype", dtype)?)?.into())
        })
    })
}

/// Registers a custom op under `name` for the whole process. The registration covers one `kind` of
/// device and one `dtype`, which is the dtype of the op's first input and of its outputs. Register
/// the same name again for other kinds and dtypes. `definition` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_op_register(
    name: *const c_char,
    kind: px_device_kind,
    dtype: px_dtype,
    definition: *const px_op_definition,
) -> px_status {
    guard("px_op_register", || {
        ensure!(!definition.is_null(), Argument, "definition is NULL");
        // SAFETY: a string and a struct, as documented.
        let (name, definition) =
            unsafe { (text("name", name)?, read_struct("definition", definition, EMPTY)?) };
        required("forward", definition.forward)?;
        for (field, count) in
            [("input_count", definition.input_count), ("output_count", definition.output_count)]
        {
            ensure!(
                (1..=MAX_CUSTOM_OPERANDS).contains(&count),
                Argument,
                "{field} is {count}, expected 1 to {MAX_CUSTOM_OPERANDS}"
            );
        }
        registry::register(name, decode("kind", kind)?, decode("dtype", dtype)?, || {
            Arc::new(CallerOp(definition))
        })
    })
}

/// Removes one registration made by px_op_register. Models that already use the op keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_op_unregister(
    name: *const c_char,
    kind: px_device_kind,
    dtype: px_dtype,
) -> px_status {
    guard("px_op_unregister", || {
        // SAFETY: a string, as documented.
        registry::unregister(
            unsafe { text("name", name) }?,
            decode("kind", kind)?,
            decode("dtype", dtype)?,
        )
        .map(drop)
    })
}

/// Runs the forward pass of the custom op `name`, after validating the operands as for any other op.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_op_call(
    device: *mut px_device,
    name: *const c_char,
    inputs: *const px_tensor,
    input_count: usize,
    outputs: *const px_tensor,
    output_count: usize,
) -> px_status {
    guard("px_op_call", || {
        // SAFETY: a string and two arrays with their counts, as documented.
        let (name, inputs, outputs) = unsafe {
            (
                text("name", name)?,
                operands("inputs", inputs, input_count, MAX_CUSTOM_OPERANDS)?,
                operands("outputs", outputs, output_count, MAX_CUSTOM_OPERANDS)?,
            )
        };
        registry::call(&open_device(device)?, name, &inputs, &outputs)
    })
}

struct CallerOp(px_op_definition);

// SAFETY: `user` is only handed back to the host, which was told that any thread may do so.
unsafe impl Send for CallerOp {}
// SAFETY: as above.
unsafe impl Sync for CallerOp {}

impl Drop for CallerOp {
    fn drop(&mut self) {
        run_release(self.0.release, User::new(self.0.user));
    }
}

impl CustomOp for CallerOp {
    fn input_count(&self) -> usize {
        self.0.input_count
    }

    fn output_count(&self) -> usize {
        self.0.output_count
    }

    fn has_backward(&self) -> bool {
        self.0.backward.is_some()
    }

    fn has_relevance(&self) -> bool {
        self.0.relevance.is_some()
    }

    fn output_shapes(&self, inputs: &[(Dtype, Dims)]) -> Result<Vec<Dims>> {
        let dtype = inputs[0].0;
        let inputs: Vec<_> =
            inputs.iter().map(|(dtype, shape)| px_tensor::shaped(*dtype, shape)).collect();
        let mut outputs = vec![inputs[0]; self.output_count()];
        if let Some(shape) = self.0.shape {
            // SAFETY: the host gave this function for arrays of these counts.
            call_back("shape", || unsafe {
                shape(self.0.user, inputs.as_ptr(), outputs.as_mut_ptr())
            })?;
        }
        let checked = |output: &px_tensor| {
            output.dims().and_then(|shape| shape.bytes(dtype.size()).map(|_| shape))
        };
        outputs.iter().map(checked).collect::<Result<_>>().within("the shape callback's output")
    }

    fn forward(&self, device: &Arc<Device>, operands: &CustomOperands) -> Result {
        self.call("forward", self.0.forward, device, operands)
    }

    fn backward(&self, device: &Arc<Device>, operands: &CustomOperands) -> Result {
        self.call("backward", self.0.backward, device, operands)
    }

    fn relevance(&self, device: &Arc<Device>, operands: &CustomOperands) -> Result {
        self.call("relevance", self.0.relevance, device, operands)
    }
}

impl CallerOp {
    fn call(
        &self,
        name: &str,
        callback: px_op_callback,
        device: &Arc<Device>,
        operands: &CustomOperands,
    ) -> Result {
        let callback = required(name, callback)?;
        let groups = [
            operands.inputs,
            operands.outputs,
            operands.output_gradients,
            operands.input_gradients,
        ];
        let (mut described, mut loans) =
            ([[px_tensor::ABSENT; MAX_CUSTOM_OPERANDS]; 4], Vec::new());
        for (slot, tensor) in
            described.iter_mut().zip(groups).flat_map(|(slots, group)| slots.iter_mut().zip(group))
        {
            if let Some(tensor) = tensor {
                let (loan, lent) = lend(device, tensor)?;
                loans.push(loan);
                *slot = lent;
            }
        }
        let [inputs, outputs, output_gradients, input_gradients] =
            [0, 1, 2, 3].map(|group: usize| {
                if groups[group].is_empty() { std::ptr::null() } else { described[group].as_ptr() }
            });
        let device = Lent::new(Arc::clone(device))?;
        let operands = px_op_operands {
            struct_size: size_of::<px_op_operands>(),
            device: device.handle(),
            input_count: self.0.input_count,
            output_count: self.0.output_count,
            inputs,
            outputs,
            output_gradients,
            input_gradients,
        };
        // SAFETY: the host gave this function for these arguments.
        call_back(name, || unsafe { callback(self.0.user, &raw const operands) })
    }
}
