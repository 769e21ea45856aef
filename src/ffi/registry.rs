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

/// What a custom op's callback works on. The handles are lent for the call: use them with any op,
/// and free none. In a model the tensors are contiguous, and the layer's parameters follow its
/// inputs. The library may add fields at the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_op_operands {
    pub struct_size: usize,
    pub device: *mut px_device,
    pub input_count: usize,
    pub output_count: usize,
    pub inputs: *const px_tensor,
    /// The forward pass writes all of them; the others read them.
    pub outputs: *const px_tensor,
    /// NULL in the forward pass. In a relevance pass these two hold relevance.
    pub output_gradients: *const px_tensor,
    /// NULL in the forward pass. Overwrite each one whose `buffer` is not NULL.
    pub input_gradients: *const px_tensor,
}

/// Sets `rank` and `shape` of each output from those of the inputs, or refuses them. The tensors
/// have no buffers. Outputs start as copies of the first input.
pub type px_op_shape_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        inputs: *const px_tensor,
        outputs: *mut px_tensor,
    ) -> px_status,
>;

pub type px_op_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, operands: *const px_op_operands) -> px_status>;

/// The caller's op. Zero it, and set `struct_size`. Callbacks run on the thread that calls the op or
/// the model, so on several at once if several do.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_op_definition {
    pub struct_size: usize,
    /// 1 to 8, a layer's parameters included.
    pub input_count: usize,
    /// 1 to 8; a layer has one.
    pub output_count: usize,
    /// NULL if every output has the shape of the first input.
    pub shape: px_op_shape_callback,
    pub forward: px_op_callback,
    /// May be NULL if no gradient has to pass through the op.
    pub backward: px_op_callback,
    /// Shares the output's relevance among the inputs. May be NULL if none has to pass through the op.
    pub relevance: px_op_callback,
    /// May be NULL. Runs once the op is unregistered and no model has it; never if registering fails.
    pub release: px_release_callback,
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

/// How many names the registry has. It only grows, and the built-in ops come first.
#[unsafe(no_mangle)]
pub extern "C" fn px_op_count(out: Option<&mut MaybeUninit<usize>>) -> px_status {
    guard("px_op_count", || produce("out", out, || Ok(registry::count())))
}

/// An op's name, in static storage. A built-in one is its function without the prefix, and then
/// its constant if it has one: "softmax", "unary.gelu_tanh".
#[unsafe(no_mangle)]
pub extern "C" fn px_op_name(
    index: usize,
    out: Option<&mut MaybeUninit<*const c_char>>,
) -> px_status {
    guard("px_op_name", || produce("out", out, || Ok(registry::name(index)?.as_ptr())))
}

/// Gives 1 if the device runs the op on that dtype, and 0 if not. An unknown name is
/// PX_ERROR_NOT_FOUND.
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

/// Adds an op to the whole process, for one kind of device and the dtype of its first input and
/// its outputs. Register the name again for others. The definition is copied.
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

/// Undoes one px_op_register. Models that have the op keep it.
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

/// Runs a custom op's forward pass, after the checks that every op gets.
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
