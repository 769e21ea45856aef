//! The part of cuDNN 9's graph API that convolutions use.

use std::ffi::{c_int, c_void};

use libloading::Library;
use once_cell::sync::OnceCell;

use crate::base::{Error, ErrorKind, Result};
use crate::gpu::driver::Handle;
use crate::gpu::driver::loader::{fetch, function_table};

/// Values of `cudnnBackendDescriptorType_t`.
pub mod descriptor {
    pub const CONVOLUTION: i32 = 1;
    pub const ENGINE: i32 = 2;
    pub const ENGINE_CONFIG: i32 = 3;
    pub const HEURISTIC: i32 = 4;
    pub const PLAN: i32 = 5;
    pub const FORWARD: i32 = 10;
    pub const BACKWARD_FILTER: i32 = 11;
    pub const BACKWARD_DATA: i32 = 12;
    pub const GRAPH: i32 = 15;
    pub const VARIANT_PACK: i32 = 16;
    pub const TENSOR: i32 = 17;
}

/// A value of `cudnnBackendAttributeName_t`, and the `cudnnBackendAttributeType_t` of its elements.
#[derive(Clone, Copy)]
pub struct Attribute(pub c_int, pub c_int);

pub mod attribute {
    use super::Attribute;

    const HANDLE: i32 = 0;
    const DATA_TYPE: i32 = 1;
    const INT64: i32 = 3;
    pub const FLOAT: i32 = 4;
    const POINTER: i32 = 6;
    pub const DESCRIPTOR: i32 = 15;

    pub const SUM_TYPE: Attribute = Attribute(100, DATA_TYPE);
    pub const MODE: Attribute = Attribute(101, 7);
    pub const DILATIONS: Attribute = Attribute(102, INT64);
    pub const FILTER_STRIDES: Attribute = Attribute(103, INT64);
    pub const POST_PADDINGS: Attribute = Attribute(104, INT64);
    pub const PRE_PADDINGS: Attribute = Attribute(105, INT64);
    pub const SPATIAL_DIMS: Attribute = Attribute(106, INT64);
    pub const HEURISTIC_MODE: Attribute = Attribute(200, 8);
    pub const HEURISTIC_GRAPH: Attribute = Attribute(201, DESCRIPTOR);
    pub const HEURISTIC_RESULTS: Attribute = Attribute(202, DESCRIPTOR);
    pub const CONFIG_ENGINE: Attribute = Attribute(300, DESCRIPTOR);
    pub const PLAN_HANDLE: Attribute = Attribute(400, HANDLE);
    pub const PLAN_CONFIG: Attribute = Attribute(401, DESCRIPTOR);
    pub const PLAN_WORKSPACE: Attribute = Attribute(402, INT64);
    pub const GRAPH_HANDLE: Attribute = Attribute(800, HANDLE);
    pub const GRAPH_OPS: Attribute = Attribute(801, DESCRIPTOR);
    pub const ALIGNMENT: Attribute = Attribute(900, INT64);
    pub const TENSOR_TYPE: Attribute = Attribute(901, DATA_TYPE);
    pub const DIMENSIONS: Attribute = Attribute(902, INT64);
    pub const STRIDES: Attribute = Attribute(903, INT64);
    pub const UNIQUE_ID: Attribute = Attribute(906, INT64);
    pub const PACK_IDS: Attribute = Attribute(1000, INT64);
    pub const PACK_POINTERS: Attribute = Attribute(1001, POINTER);
    pub const PACK_WORKSPACE: Attribute = Attribute(1003, POINTER);
    pub const NUMERICAL_NOTES: Attribute = Attribute(1303, 11);
    pub const BEHAVIOUR_NOTES: Attribute = Attribute(1305, 19);
}

function_table!(Table {
    cudnnGetCudartVersion() -> usize;
    cudnnCreate(*mut Handle) -> c_int;
    cudnnDestroy(Handle) -> c_int;
    cudnnSetStream(Handle, Handle) -> c_int;
    cudnnBackendCreateDescriptor(c_int, *mut Handle) -> c_int;
    cudnnBackendDestroyDescriptor(Handle) -> c_int;
    cudnnBackendSetAttribute(Handle, c_int, c_int, i64, *const c_void) -> c_int;
    cudnnBackendGetAttribute(Handle, c_int, c_int, i64, *mut i64, *mut c_void) -> c_int;
    cudnnBackendFinalize(Handle) -> c_int;
    cudnnBackendExecute(Handle, Handle, Handle) -> c_int;
});

static TABLE: OnceCell<Table> = OnceCell::new();

fn table() -> &'static Table {
    TABLE.get().expect("the library has been opened")
}

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live places of the size given, or handles of this library.
        check(stringify!($function), unsafe { (table().$function)($($argument),*) })
    };
}

fn check(call: &str, status: c_int) -> Result {
    let kind = match status {
        0 => return Ok(()),
        // A part that does not load, bad parameters, and no support.
        1000..4000 => ErrorKind::Unsupported,
        4003 | 4004 => ErrorKind::OutOfMemory,
        _ => ErrorKind::Backend,
    };
    Err(Error::new(kind, format_args!("{call} failed with cuDNN status {status}")))
}

/// `None` for a refusal. Any other failure may pass, and must not change a shape's bits for good.
pub fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub struct Descriptor(pub Handle);

impl Descriptor {
    pub fn new(kind: c_int) -> Result<Self> {
        fetch!(out => call!(cudnnBackendCreateDescriptor(kind, out))).map(Self)
    }

    /// `T` has the size of the attribute's type.
    pub fn with<T>(self, Attribute(name, kind): Attribute, values: &[T]) -> Result<Self> {
        let count = values.len() as i64;
        call!(cudnnBackendSetAttribute(self.0, name, kind, count, values.as_ptr().cast()))
            .map(|()| self)
    }

    pub fn finalized(self) -> Result<Self> {
        call!(cudnnBackendFinalize(self.0)).map(|()| self)
    }

    /// Returns the part of `values` that was filled.
    pub fn get<'a, T>(
        &self,
        Attribute(name, kind): Attribute,
        values: &'a mut [T],
    ) -> Result<&'a [T]> {
        let (room, first) = (values.len(), values.as_mut_ptr().cast());
        let count: i64 = fetch!(out => call!(cudnnBackendGetAttribute(self.0, name, kind, room as i64, out, first)))?;
        Ok(&values[..room.min(count as usize)])
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let _ = call!(cudnnBackendDestroyDescriptor(self.0));
    }
}

/// Loads the functions, and returns the major version of the toolkit that the library is for.
pub fn load(library: &'static Library) -> Result<u32> {
    let table = TABLE.get_or_try_init(|| Table::load(library))?;
    // SAFETY: it has no arguments.
    Ok(unsafe { (table.cudnnGetCudartVersion)() } as u32 / 1000)
}

/// The library's handle for the context that was current when it was made.
pub struct CudnnHandle(pub Handle);

impl CudnnHandle {
    pub fn new() -> Result<Self> {
        fetch!(out => call!(cudnnCreate(out))).map(Self)
    }

    pub fn execute(&self, plan: &Descriptor, pack: &Descriptor, stream: Handle) -> Result {
        call!(cudnnSetStream(self.0, stream))?;
        call!(cudnnBackendExecute(self.0, plan.0, pack.0))
    }
}

impl Drop for CudnnHandle {
    fn drop(&mut self) {
        let _ = call!(cudnnDestroy(self.0));
    }
}
