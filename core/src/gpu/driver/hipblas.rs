//! Products through hipBLAS. Its function for mixed types changed its enums between versions, so
//! this calls the one that it wraps, in the rocBLAS that it links. Their handles are the same.

use std::ffi::{c_int, c_longlong, c_uint, c_void};

use once_cell::sync::OnceCell;

use super::loader::{fetch, function_table, open_rocm, symbol};
use super::{Blas, Gelu, GemmCall, GemmShape, Handle, WHOLE_CARD, WORKSPACE_BYTES};
use crate::base::log::{Level, log};
use crate::base::{Dtype, Result, ensure, error};

const OP_N: c_int = 111;
const OP_T: c_int = 112;
const ATOMICS_NOT_ALLOWED: c_int = 0;
const ALLOC_FAILED: c_int = 2;
const ROCBLAS_MEMORY_ERROR: c_int = 5;

function_table!(Table {
    hipblasCreate(*mut Handle) -> c_int;
    hipblasDestroy(Handle) -> c_int;
    hipblasSetStream(Handle, Handle) -> c_int;
    hipblasSetAtomicsMode(Handle, c_int) -> c_int;
    rocblas_gemm_strided_batched_ex(
        Handle, c_int, c_int, c_int, c_int, c_int, *const c_void,
        usize, c_int, c_int, c_longlong, usize, c_int, c_int, c_longlong, *const c_void,
        usize, c_int, c_int, c_longlong, usize, c_int, c_int, c_longlong,
        c_int, c_int, c_int, i32, c_uint
    ) -> c_int;
});

function_table!(LinkedRuntime {
    hipRuntimeGetVersion(*mut c_int) -> c_int;
});

macro_rules! call {
    ($table:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live places, handles of this library, and checked matrices.
        match unsafe { ($table.$function)($($argument),*) } {
            0 => Ok(()),
            ALLOC_FAILED => Err(error!(OutOfMemory, "{} is out of memory", stringify!($function))),
            code => Err(error!(Backend, "{} failed with hipBLAS status {code}", stringify!($function))),
        }
    };
}

type SetWorkspace = unsafe extern "C" fn(Handle, usize, usize) -> c_int;

/// The last is a function of the rocBLAS that hipBLAS links.
fn functions() -> Result<&'static (Table, SetWorkspace, SetWorkspace)> {
    static FUNCTIONS: OnceCell<(Table, SetWorkspace, SetWorkspace)> = OnceCell::new();
    FUNCTIONS.get_or_try_init(|| {
        let library = open_rocm("hipblas", &[3, 2, 1, 0], "install ROCm's hipblas")?;
        require_same_runtime(library)?;
        // Older versions lack their own, but link rocBLAS, and their handles are its handles.
        let of_rocblas = symbol(library, "rocblas_set_workspace")?;
        let set_workspace = symbol(library, "hipblasSetWorkspace").unwrap_or(of_rocblas);
        Ok((Table::load(library)?, set_workspace, of_rocblas))
    })
}

/// With two installations hipBLAS may link another runtime, to which this one's streams mean nothing.
fn require_same_runtime(library: &'static libloading::Library) -> Result {
    let linked = LinkedRuntime::load(library)?;
    let theirs = fetch!(out => call!(linked.hipRuntimeGetVersion(out)))? as u32;
    let [ours, theirs] =
        [super::hip::driver()?.versions()?.1, theirs].map(|version| version / 10_000_000);
    ensure!(
        ours == theirs,
        Unavailable,
        "libhipblas.so is from ROCm {theirs}, but the runtime is from ROCm {ours}: install \
         both from one version"
    );
    Ok(())
}

pub fn require() -> Result {
    functions().map(drop)
}

/// `None` if rocBLAS was not built for the current card.
pub fn open() -> Result<Option<Box<dyn Blas>>> {
    let &(ref table, set_workspace, of_rocblas) = functions()?;
    let architecture = super::hip::current_architecture()?;
    if !super::rocblas::has_kernels(of_rocblas as _, &architecture) {
        let message = "so products use the built-in kernel, which is slower";
        log(Level::Warning, format_args!("rocBLAS has no kernels for {architecture}, {message}"));
        return Ok(None);
    }
    let handle = fetch!(out => call!(table.hipblasCreate(out)))?;
    let blas = Hipblas { table, set_workspace, handle, workspace: 0 };
    call!(table.hipblasSetAtomicsMode(handle, ATOMICS_NOT_ALLOWED))?;
    Ok(Some(Box::new(blas)))
}

struct Hipblas {
    table: &'static Table,
    set_workspace: SetWorkspace,
    handle: Handle,
    workspace: usize,
}

impl Drop for Hipblas {
    fn drop(&mut self) {
        let table = self.table;
        let _ = call!(table.hipblasDestroy(self.handle));
    }
}

/// As `rocblas_datatype`.
fn data_type(dtype: Dtype) -> c_int {
    match dtype {
        Dtype::F16 => 150,
        Dtype::F64 => 152,
        Dtype::Bf16 => 168,
        _ => 151,
    }
}

impl Blas for Hipblas {
    /// Left to itself, rocBLAS replaces a workspace that graphs still use, or allocates in a capture.
    fn use_workspace(&mut self, address: usize) -> Result {
        if address != self.workspace {
            let _no_capture = WHOLE_CARD.read();
            call!(self.set_workspace(self.handle, address, WORKSPACE_BYTES))?;
            self.workspace = address;
        }
        Ok(())
    }

    fn prepare(&mut self, shape: &GemmShape) -> Result<bool> {
        Ok(shape.factors.is_float() && !shape.has_bias && shape.gelu == Gelu::None)
    }

    fn multiply(&mut self, call: &GemmCall, stream: Handle) -> Result {
        let (table, handle, shape) = (self.table, self.handle, &call.shape);
        let ([m, n, k], batch, [a, b, c]) =
            (shape.sizes.map(|size| size as c_int), shape.batch as c_int, call.matrices);
        let [op_a, op_b, _] =
            shape.matrices.map(|stored| if stored.transposed { OP_T } else { OP_N });
        let [lda, ldb, ldc] = shape.matrices.map(|stored| stored.leading as c_int);
        let [step_a, step_b, step_c] =
            shape.matrices.map(|stored| stored.batch_stride as c_longlong);
        call!(table.hipblasSetStream(handle, stream))?;
        let [factors, result, sums] =
            [shape.factors, shape.result, shape.factors.computed()].map(data_type);
        let (alpha, beta) = (call.scalar(0), call.scalar(1));
        // The standard algorithm, no chosen solution, and no flags.
        // SAFETY: the scalars are live and of the type of the sums, and the matrices are checked.
        let status = unsafe {
            (table.rocblas_gemm_strided_batched_ex)(
                handle,
                op_a,
                op_b,
                m,
                n,
                k,
                (&raw const alpha).cast(),
                a,
                factors,
                lda,
                step_a,
                b,
                factors,
                ldb,
                step_b,
                (&raw const beta).cast(),
                c,
                result,
                ldc,
                step_c,
                c,
                result,
                ldc,
                step_c,
                batch,
                sums,
                0,
                0,
                0,
            )
        };
        ensure!(status != ROCBLAS_MEMORY_ERROR, OutOfMemory, "rocBLAS is out of memory");
        ensure!(status == 0, Backend, "a matrix product failed with rocBLAS status {status}");
        Ok(())
    }
}
