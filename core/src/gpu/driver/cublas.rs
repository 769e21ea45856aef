//! Products through cuBLASLt, with an algorithm kept for each shape.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtEpilogue_t::*, cublasLtHandle_t as LtHandle,
    cublasLtMatmulDesc_t as Operation, cublasLtMatmulPreference_t as Preference,
    cublasLtMatrixLayout_t as MatrixLayout, cudaDataType,
};
use once_cell::sync::OnceCell;

use super::cuda::{open_toolkit_library, require_driver_for};
use super::loader::{fetch, status_table};
use super::{Blas, FAST_ALIGNMENT, Gelu, GemmCall, GemmShape, Handle, WORKSPACE_BYTES};
use crate::base::{Dtype, Error, ErrorKind, Result, error};

const KEPT_PLANS: usize = 4096;
const ALLOC_FAILED: u32 = 3;
/// An invalid value, another architecture, and no support: how it refuses a combination that it lacks.
const REFUSALS: [u32; 3] = [7, 8, 15];

status_table!(Table {
    cublasLtCreate(*mut LtHandle);
    cublasLtDestroy(LtHandle);
    cublasLtMatmulDescCreate(*mut Operation, sys::cublasComputeType_t, cudaDataType);
    cublasLtMatmulDescDestroy(Operation);
    cublasLtMatmulDescSetAttribute(Operation, sys::cublasLtMatmulDescAttributes_t, *const c_void, usize);
    cublasLtMatrixLayoutCreate(*mut MatrixLayout, cudaDataType, u64, u64, i64);
    cublasLtMatrixLayoutDestroy(MatrixLayout);
    cublasLtMatrixLayoutSetAttribute(MatrixLayout, sys::cublasLtMatrixLayoutAttribute_t, *const c_void, usize);
    cublasLtMatmulPreferenceCreate(*mut Preference);
    cublasLtMatmulPreferenceDestroy(Preference);
    cublasLtMatmulPreferenceSetAttribute(Preference, sys::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize);
    cublasLtMatmulAlgoGetHeuristic(LtHandle, Operation, MatrixLayout, MatrixLayout, MatrixLayout, MatrixLayout, Preference, c_int, *mut sys::cublasLtMatmulHeuristicResult_t, *mut c_int);
    cublasLtMatmul(LtHandle, Operation, *const c_void, *const c_void, MatrixLayout, *const c_void, MatrixLayout, *const c_void, *const c_void, MatrixLayout, *mut c_void, MatrixLayout, *const sys::cublasLtMatmulAlgo_t, *mut c_void, usize, sys::cudaStream_t);
} unchecked {
    cublasLtGetCudartVersion() -> usize;
});

/// `cublasLtMatmulHeuristicResult_t`, with its status as an integer.
#[repr(C)]
struct Suggestion {
    algorithm: sys::cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
    status: u32,
    rest: [u32; 5],
}

const _: () = assert!(size_of::<Suggestion>() == size_of::<sys::cublasLtMatmulHeuristicResult_t>());

static TABLE: OnceCell<Table> = OnceCell::new();

fn table() -> &'static Table {
    TABLE.get().expect("the library has been required")
}

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live places or handles of this library.
        match unsafe { (table().$function)($($argument),*) } {
            0 => Ok(()),
            ALLOC_FAILED => Err(error!(OutOfMemory, "{} is out of memory", stringify!($function))),
            code => Err(Error::new(
                if REFUSALS.contains(&code) { ErrorKind::Unsupported } else { ErrorKind::Backend },
                format_args!("{} failed with cuBLAS status {code}", stringify!($function)),
            )),
        }
    };
}

/// The library checks the value's size, so its type is part of the call.
macro_rules! set {
    ($function:ident($object:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!($function($object, $attribute, from_ref(&value).cast(), size_of_val(&value)))
    }};
}

/// Loads the library, and returns the major version of the toolkit that it is from.
pub fn require() -> Result<u32> {
    // SAFETY: it has no arguments.
    let major = |table: &Table| unsafe { (table.cublasLtGetCudartVersion)() } as u32 / 1000;
    let load = || {
        let advice = "install cuBLAS 12 or 13, from the CUDA toolkit or PyPI's nvidia-cublas, where the loader finds it";
        let table = Table::load(open_toolkit_library("cublasLt", advice)?)?;
        require_driver_for("cuBLAS", major(&table)).map(|()| table)
    };
    TABLE.get_or_try_init(load).map(major)
}

pub fn open() -> Result<Box<dyn Blas>> {
    require()?;
    Ok(Box::new(CublasLt {
        handle: fetch!(out => call!(cublasLtCreate(out)))?,
        plans: HashMap::new(),
        workspace: 0,
    }))
}

struct CublasLt {
    handle: LtHandle,
    plans: HashMap<GemmShape, Option<Plan>>,
    workspace: usize,
}

// SAFETY: the library's objects may be used from any thread, and these by one at a time.
unsafe impl Send for CublasLt {}

impl Drop for CublasLt {
    fn drop(&mut self) {
        let _ = call!(cublasLtDestroy(self.handle));
    }
}

struct Plan {
    operation: Operation,
    layouts: [MatrixLayout; 3],
    preference: Preference,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Drop for Plan {
    fn drop(&mut self) {
        let _ =
            (!self.operation.is_null()).then(|| call!(cublasLtMatmulDescDestroy(self.operation)));
        let _ = (!self.preference.is_null())
            .then(|| call!(cublasLtMatmulPreferenceDestroy(self.preference)));
        for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
            let _ = call!(cublasLtMatrixLayoutDestroy(layout));
        }
    }
}

fn data_type(dtype: Dtype) -> cudaDataType {
    match dtype {
        Dtype::F64 => cudaDataType::CUDA_R_64F,
        Dtype::F16 => cudaDataType::CUDA_R_16F,
        Dtype::Bf16 => cudaDataType::CUDA_R_16BF,
        Dtype::F8E4m3 => cudaDataType::CUDA_R_8F_E4M3,
        _ => cudaDataType::CUDA_R_32F,
    }
}

/// The manual's conditions. Beside an f32 result these kernels would read the bias as bf16.
fn suits_f8_kernels(shape: &GemmShape) -> bool {
    let ([m, _, k], [a, b, _]) = (shape.sizes, shape.matrices);
    a.transposed
        && !b.transposed
        && [k, m * shape.result.size()].iter().all(|bytes| bytes.is_multiple_of(FAST_ALIGNMENT))
        && shape.matrices.iter().all(|stored| stored.alignment >= FAST_ALIGNMENT)
        && !(shape.has_bias && shape.result == Dtype::F32)
}

impl Plan {
    fn new(handle: LtHandle, shape: &GemmShape) -> Result<Option<Self>> {
        if shape.factors == Dtype::F8E4m3 && !suits_f8_kernels(shape) {
            return Ok(None);
        }
        let algorithm = sys::cublasLtMatmulAlgo_t { data: [0; 8] };
        let mut plan = Self {
            operation: null_mut(),
            layouts: [null_mut(); 3],
            preference: null_mut(),
            algorithm,
        };
        plan.describe_operation(shape)?;
        plan.describe_matrices(shape)?;

        let ([a, b, c], mut count) = (plan.layouts, 0);
        let found = fetch!(out => call!(cublasLtMatmulAlgoGetHeuristic(handle, plan.operation, a, b, c, c, plan.preference, 1, <*mut Suggestion>::cast(out), &raw mut count)));
        // Any other failure may pass, and to keep it would change this shape's speed and bits for good.
        let found: Suggestion = match found {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            found => found?,
        };
        plan.algorithm = found.algorithm;
        Ok((count > 0 && found.status == 0).then_some(plan))
    }

    fn describe_operation(&mut self, shape: &GemmShape) -> Result {
        let compute = match shape.factors {
            Dtype::F64 => CUBLAS_COMPUTE_64F,
            Dtype::F32 if shape.tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        let epilogue = match (shape.gelu, shape.has_bias) {
            (Gelu::None, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (Gelu::None, true) => CUBLASLT_EPILOGUE_BIAS,
            (Gelu::Forward, false) => CUBLASLT_EPILOGUE_GELU,
            (Gelu::Forward, true) => CUBLASLT_EPILOGUE_GELU_BIAS,
            (Gelu::KeepingInput, false) => CUBLASLT_EPILOGUE_GELU_AUX,
            (Gelu::KeepingInput, true) => CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
            (Gelu::Backward, _) => CUBLASLT_EPILOGUE_DGELU,
        };
        call!(cublasLtMatmulDescCreate(
            &raw mut self.operation,
            compute,
            data_type(shape.factors.computed())
        ))?;
        // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
        set!(cublasLtMatmulDescSetAttribute(
            self.operation,
            CUBLASLT_MATMUL_DESC_TRANSA,
            i32::from(shape.matrices[0].transposed)
        ))?;
        set!(cublasLtMatmulDescSetAttribute(
            self.operation,
            CUBLASLT_MATMUL_DESC_TRANSB,
            i32::from(shape.matrices[1].transposed)
        ))?;
        set!(cublasLtMatmulDescSetAttribute(
            self.operation,
            CUBLASLT_MATMUL_DESC_EPILOGUE,
            epilogue as u32
        ))?;
        if shape.gelu.has_input() {
            set!(cublasLtMatmulDescSetAttribute(
                self.operation,
                CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                shape.matrices[2].leading as i64
            ))?;
        }
        // The heuristic does not follow these pointers, but may take alignments from them.
        let present = [shape.has_bias, shape.scaled[0], shape.scaled[1], shape.gelu.has_input()];
        self.point_to(present.map(|is_present| usize::from(is_present) * FAST_ALIGNMENT))
    }

    /// See [`GemmCall::extras`].
    fn point_to(&self, addresses: [usize; 4]) -> Result {
        let attributes = [
            CUBLASLT_MATMUL_DESC_BIAS_POINTER,
            CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
            CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
        ];
        attributes.into_iter().zip(addresses).filter(|&(_, address)| address != 0).try_for_each(
            |(which, address)| set!(cublasLtMatmulDescSetAttribute(self.operation, which, address)),
        )
    }

    fn describe_matrices(&mut self, shape: &GemmShape) -> Result {
        let [m, n, k] = shape.sizes.map(|size| size as u64);
        let described = [(m, k, shape.factors), (k, n, shape.factors), (m, n, shape.result)];
        for ((layout, stored), (rows, cols, dtype)) in
            self.layouts.iter_mut().zip(shape.matrices).zip(described)
        {
            let (rows, cols) = if stored.transposed { (cols, rows) } else { (rows, cols) };
            call!(cublasLtMatrixLayoutCreate(
                layout,
                data_type(dtype),
                rows,
                cols,
                stored.leading as i64
            ))?;
            set!(cublasLtMatrixLayoutSetAttribute(
                *layout,
                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                shape.batch as i32
            ))?;
            set!(cublasLtMatrixLayoutSetAttribute(
                *layout,
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                stored.batch_stride as i64
            ))?;
        }

        call!(cublasLtMatmulPreferenceCreate(&raw mut self.preference))?;
        set!(cublasLtMatmulPreferenceSetAttribute(
            self.preference,
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            WORKSPACE_BYTES as u64
        ))?;
        // Partial sums of a split depth stay in the compute type.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        set!(cublasLtMatmulPreferenceSetAttribute(
            self.preference,
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            scheme
        ))?;
        let [a, b, c] = shape.matrices.map(|stored| stored.alignment as u32);
        let alignments = [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c),
        ];
        alignments.into_iter().try_for_each(|(which, bytes)| {
            set!(cublasLtMatmulPreferenceSetAttribute(self.preference, which, bytes))
        })
    }
}

impl CublasLt {
    fn plan(&mut self, shape: &GemmShape) -> Result<Option<&Plan>> {
        if !self.plans.contains_key(shape) {
            if self.plans.len() == KEPT_PLANS {
                self.plans.clear();
            }
            self.plans.insert(*shape, Plan::new(self.handle, shape)?);
        }
        Ok(self.plans[shape].as_ref())
    }
}

impl Blas for CublasLt {
    fn use_workspace(&mut self, address: usize) -> Result {
        self.workspace = address;
        Ok(())
    }

    fn prepare(&mut self, shape: &GemmShape) -> Result<bool> {
        self.plan(shape).map(|plan| plan.is_some())
    }

    fn multiply(&mut self, call: &GemmCall, stream: Handle) -> Result {
        let (handle, workspace) = (self.handle, self.workspace as *mut c_void);
        let plan = self.plan(&call.shape)?.ok_or_else(|| {
            error!(Backend, "cuBLASLt no longer accepts an algorithm that it offered")
        })?;
        let [a, b, c] = call.matrices.map(|address| address as *mut c_void);
        plan.point_to(call.extras)?;
        let (alpha, beta) = (call.scalar(0), call.scalar(1));
        let [a_layout, b_layout, c_layout] = plan.layouts;
        call!(cublasLtMatmul(
            handle,
            plan.operation,
            from_ref(&alpha).cast(),
            a,
            a_layout,
            b,
            b_layout,
            from_ref(&beta).cast(),
            c,
            c_layout,
            c,
            c_layout,
            &raw const plan.algorithm,
            workspace,
            WORKSPACE_BYTES,
            stream as _
        ))
    }
}
