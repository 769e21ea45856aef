//! The names of all ops: those built in, and those that the host has added.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use once_cell::sync::Lazy;

use super::{Device, DeviceKind, built_in};
use crate::base::{Dims, Dtype, ErrorKind, Global, Named, Result, ensure, error};
use crate::memory::Tensor;
use crate::ops::{Operand, bind, expect_dtype, expect_shape};

/// The most inputs, and the most outputs, of a custom op.
pub const MAX_CUSTOM_OPERANDS: usize = 8;

/// The tensors of one call of a custom op. In a relevance pass the gradients are relevance.
#[derive(Default)]
pub struct CustomOperands<'a> {
    pub inputs: &'a [Option<Tensor>],
    pub outputs: &'a [Option<Tensor>],
    pub output_gradients: &'a [Option<Tensor>],
    pub input_gradients: &'a [Option<Tensor>],
}

pub trait CustomOp: Send + Sync {
    fn input_count(&self) -> usize;
    fn output_count(&self) -> usize;
    fn has_backward(&self) -> bool;
    fn has_relevance(&self) -> bool;
    fn output_shapes(&self, inputs: &[(Dtype, Dims)]) -> Result<Vec<Dims>>;
    fn forward(&self, device: &Arc<Device>, operands: &CustomOperands) -> Result;
    fn backward(&self, device: &Arc<Device>, operands: &CustomOperands) -> Result;
    fn relevance(&self, device: &Arc<Device>, operands: &CustomOperands) -> Result;
}

struct Entry {
    /// Never freed, because the host keeps the pointer.
    name: &'static CStr,
    /// The dtypes of a built-in op; none for a custom one.
    built_in: Vec<Dtype>,
    custom: Vec<(DeviceKind, Dtype, Arc<dyn CustomOp>)>,
}

static ENTRIES: Lazy<Global<Vec<Entry>>> = Lazy::new(|| {
    let mut entries = Vec::new();
    built_in::list(&mut |name, accepts| {
        let built_in = Dtype::ALL.iter().copied().filter(|&dtype| accepts(dtype)).collect();
        entries.push(Entry { name: intern(name), built_in, custom: Vec::new() });
    });
    Global::new(entries)
});

fn intern(name: &str) -> &'static CStr {
    Box::leak(CString::new(name).unwrap_or_default().into_boxed_c_str())
}

fn position(entries: &[Entry], name: &str) -> Result<usize> {
    let found = entries.iter().position(|entry| entry.name.to_bytes() == name.as_bytes());
    found.ok_or_else(|| error!(NotFound, "no op is registered as {name:?}"))
}

pub fn lock_for_fork() -> impl std::any::Any {
    ENTRIES.write()
}

pub fn count() -> usize {
    ENTRIES.read().len()
}

pub fn name(index: usize) -> Result<&'static CStr> {
    let entries = ENTRIES.read();
    let entry = entries
        .get(index)
        .ok_or_else(|| error!(Argument, "index is {index}, but there are {} ops", entries.len()));
    Ok(entry?.name)
}

pub fn is_supported(name: &str, kind: DeviceKind, dtype: Dtype) -> Result<bool> {
    let entries = ENTRIES.read();
    let entry = &entries[position(&entries, name)?];
    let has_kernel = !kind.is_portable() || built_in::PORTABLE.contains(&name);
    Ok(has_kernel && entry.built_in.contains(&dtype) || entry.custom_position(kind, dtype).is_ok())
}

/// `make` runs only once nothing can fail, so a refused op is never released.
pub fn register(
    name: &str,
    kind: DeviceKind,
    dtype: Dtype,
    make: impl FnOnce() -> Arc<dyn CustomOp>,
) -> Result {
    ensure!(
        (1..=255).contains(&name.len()),
        Argument,
        "the name has {} bytes, expected 1 to 255",
        name.len()
    );
    let mut entries = ENTRIES.write();
    let index = position(&entries, name).unwrap_or_else(|_| {
        entries.push(Entry { name: intern(name), built_in: Vec::new(), custom: Vec::new() });
        entries.len() - 1
    });
    let entry = &mut entries[index];
    ensure!(entry.built_in.is_empty(), Argument, "{name:?} is the name of a built-in op");
    ensure!(
        entry.custom_position(kind, dtype).is_err(),
        State,
        "{name:?} is already registered for {dtype} on {kind}"
    );
    entry.custom.push((kind, dtype, make()));
    Ok(())
}

/// Returns the op, so that it is released with no lock held.
pub fn unregister(name: &str, kind: DeviceKind, dtype: Dtype) -> Result<Arc<dyn CustomOp>> {
    let mut entries = ENTRIES.write();
    let index = position(&entries, name)?;
    let variant = entries[index]
        .custom_position(kind, dtype)
        .map_err(|error| error.with_kind(ErrorKind::NotFound))?;
    Ok(entries[index].custom.remove(variant).2)
}

pub fn find(name: &str, kind: DeviceKind, dtype: Dtype) -> Result<Arc<dyn CustomOp>> {
    let entries = ENTRIES.read();
    let entry = &entries[position(&entries, name)?];
    ensure!(
        entry.built_in.is_empty(),
        Argument,
        "{name:?} is a built-in op; call its px_ function instead"
    );
    Ok(Arc::clone(&entry.custom[entry.custom_position(kind, dtype)?].2))
}

impl Entry {
    fn custom_position(&self, kind: DeviceKind, dtype: Dtype) -> Result<usize> {
        let found = self.custom.iter().position(|variant| (variant.0, variant.1) == (kind, dtype));
        found.ok_or_else(|| {
            error!(Unsupported, "{:?} is not registered for {dtype} on {kind}", self.name)
        })
    }
}

/// Checks the operands as for a built-in op, and runs a custom one. The first input picks the dtype.
pub fn call(device: &Arc<Device>, name: &str, inputs: &[Tensor], outputs: &[Tensor]) -> Result {
    let dtype = inputs
        .first()
        .ok_or_else(|| error!(Argument, "input_count is 0, expected at least 1"))?
        .dtype();
    let op = find(name, device.kind(), dtype)?;
    let (given, expected) = ((inputs.len(), outputs.len()), (op.input_count(), op.output_count()));
    ensure!(
        given == expected,
        Argument,
        "{name:?} takes (inputs, outputs) = {expected:?}, but got {given:?}"
    );

    let read = inputs.iter().map(|input| Operand::input("an input", &**input));
    let written = outputs.iter().map(|output| Operand::output("an output", &**output));
    bind(&read.chain(written).collect::<Vec<_>>(), device.id())?;
    let shapes: Vec<_> = inputs.iter().map(|input| (input.dtype(), *input.shape())).collect();
    for (index, (output, shape)) in outputs.iter().zip(op.output_shapes(&shapes)?).enumerate() {
        expect_dtype(&format!("output {index}"), &**output, dtype)?;
        expect_shape(&format!("output {index}"), &**output, &shape)?;
    }
    let [inputs, outputs] =
        [inputs, outputs].map(|tensors| tensors.iter().cloned().map(Some).collect::<Vec<_>>());
    op.forward(device, &CustomOperands { inputs: &inputs, outputs: &outputs, ..Default::default() })
}
