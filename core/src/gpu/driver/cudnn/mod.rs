//! Convolutions through the graph API of cuDNN 9, with an execution plan kept for each shape.

mod api;

use std::collections::HashMap;
use std::ffi::c_int;

use self::api::{Attribute, CudnnHandle, Descriptor, attribute, descriptor, unless_refused};
use super::loader::open;
use super::{FAST_ALIGNMENT, Handle, WHOLE_CARD, cublas};
use crate::base::log::{Level, log};
use crate::base::{Dtype, ErrorKind, Result, ensure, error};

/// The engines that are considered, of those that a heuristic gives.
const CANDIDATES: usize = 32;
/// A fixed limit, because one that followed the free memory would let bits depend on it.
const MAX_WORKSPACE_BYTES: usize = 1 << 30;

const CROSS_CORRELATION: c_int = 1;
/// Mode A, and then the list of fallbacks. Neither runs anything.
const HEURISTICS: [c_int; 2] = [3, 2];
/// Sums in a half type, FFT, no determinism, and Winograd's forms. The transforms spread a NaN
/// beyond the windows that hold it.
const UNWANTED_NUMERICS: [c_int; 7] = [2, 3, 4, 5, 6, 7, 8];
/// An engine with this note rounds f32 inputs further than to tf32.
const DOWN_CONVERTS_INPUTS: c_int = 1;
/// It would take seconds for each shape.
const COMPILES_AT_RUN_TIME: c_int = 0;
/// Of x, the weight and y.
const IDS: [i64; 3] = [1, 2, 3];

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Computes {
    Input,
    Weight,
    Output,
}

/// Sums are in f32, and f32 tensors are multiplied as tf32.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConvShape {
    pub computes: Computes,
    pub dtype: Dtype,
    /// Of x, the weight and y, as (batch or outputs, channels, height, width). All three are packed
    /// with their channels last, and aligned. The numbers of channels give that of the groups.
    pub tensors: [[i64; 4]; 3],
    pub strides: [i64; 2],
    pub paddings: [i64; 2],
    pub dilations: [i64; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConvCall {
    pub shape: ConvShape,
    pub tensors: [usize; 3],
    pub workspace: usize,
}

struct Plan {
    execution: Descriptor,
    workspace_bytes: usize,
    /// The descriptors that it was made from, which the manual does not say that it copies.
    _sources: Vec<Descriptor>,
}

pub struct Cudnn {
    /// None is ever dropped, because a captured graph may use memory that its plan owns.
    plans: HashMap<ConvShape, Option<Plan>>,
    handle: CudnnHandle,
}

impl Cudnn {
    /// `None` if it is not installed, or cannot serve. The device's context must be current.
    pub fn open() -> Result<Option<Self>> {
        // libcudnn.so only forwards to this library, and aborts the process if it cannot load it.
        let Some(library) = open(&["libcudnn_graph.so.9".to_owned()]) else { return Ok(None) };
        let create = || {
            // It aborts too if it does not find the cuBLASLt of its own toolkit.
            let (own, wanted) = (api::load(library)?, cublas::require()?);
            ensure!(
                own == wanted,
                Unavailable,
                "cuDNN is for CUDA {own}, but cuBLAS is for CUDA {wanted}"
            );
            let _no_capture = WHOLE_CARD.read();
            CudnnHandle::new()
        };
        match create() {
            Ok(handle) => Ok(Some(Self { handle, plans: HashMap::new() })),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
            Err(error) => {
                let effect = "so convolutions use the built-in kernels, which are slower";
                log(Level::Warning, format_args!("cuDNN cannot be used, {effect}: {error}"));
                Ok(None)
            }
        }
    }

    /// Picks and keeps an engine, never by timing. Returns the bytes of its workspace, if there is one.
    pub fn prepare(&mut self, shape: &ConvShape) -> Result<Option<usize>> {
        Ok(self.plan(shape)?.map(|plan| plan.workspace_bytes))
    }

    pub fn convolve(&mut self, call: &ConvCall, stream: Handle) -> Result {
        let plan = self.plans.get(&call.shape).and_then(Option::as_ref);
        let plan = plan.ok_or_else(|| error!(Internal, "the convolution was not prepared"))?;
        let pack = Descriptor::new(descriptor::VARIANT_PACK)?
            .with(attribute::PACK_POINTERS, &call.tensors)?
            .with(attribute::PACK_IDS, &IDS)?
            .with(attribute::PACK_WORKSPACE, &[call.workspace])?
            .finalized()?;
        self.handle.execute(&plan.execution, &pack, stream)
    }

    fn plan(&mut self, shape: &ConvShape) -> Result<Option<&Plan>> {
        if !self.plans.contains_key(shape) {
            let _no_capture = WHOLE_CARD.read();
            let plan = unless_refused(self.choose(shape))?.flatten();
            if plan.is_none() {
                let [x, weight, _] = shape.tensors;
                log(
                    Level::Info,
                    format_args!("cuDNN has no engine for {x:?} and a weight of {weight:?}"),
                );
            }
            self.plans.insert(*shape, plan);
        }
        Ok(self.plans[shape].as_ref())
    }

    fn choose(&self, shape: &ConvShape) -> Result<Option<Plan>> {
        let mut sources = describe(shape)?;
        let graph = Descriptor::new(descriptor::GRAPH)?
            .with(attribute::GRAPH_OPS, &[sources[0].0])?
            .with(attribute::GRAPH_HANDLE, &[self.handle.0])?
            .finalized()?;
        for mode in HEURISTICS {
            for config in unless_refused(suggestions(&graph, mode))?.unwrap_or_default() {
                let found = unless_refused(self.try_engine(&config, shape.dtype))?.flatten();
                if let Some((execution, workspace_bytes)) = found {
                    sources.splice(0..0, [config, graph]);
                    return Ok(Some(Plan { execution, workspace_bytes, _sources: sources }));
                }
            }
        }
        Ok(None)
    }

    fn try_engine(&self, config: &Descriptor, dtype: Dtype) -> Result<Option<(Descriptor, usize)>> {
        let engine = Descriptor::new(descriptor::ENGINE)?;
        config.get(attribute::CONFIG_ENGINE, &mut [engine.0])?;
        let (mut numerics, mut behaviour) = ([0; 32], [0; 32]);
        let numerics = engine.get(attribute::NUMERICAL_NOTES, &mut numerics)?;
        if numerics.iter().any(|note| UNWANTED_NUMERICS.contains(note))
            || dtype == Dtype::F32 && numerics.contains(&DOWN_CONVERTS_INPUTS)
            || engine
                .get(attribute::BEHAVIOUR_NOTES, &mut behaviour)?
                .contains(&COMPILES_AT_RUN_TIME)
        {
            return Ok(None);
        }
        let execution = Descriptor::new(descriptor::PLAN)?
            .with(attribute::PLAN_HANDLE, &[self.handle.0])?
            .with(attribute::PLAN_CONFIG, &[config.0])?
            .finalized()?;
        let mut bytes = [0usize];
        execution.get(attribute::PLAN_WORKSPACE, &mut bytes)?;
        Ok((bytes[0] <= MAX_WORKSPACE_BYTES).then_some((execution, bytes[0])))
    }
}

/// Engine configurations, the most promising first.
fn suggestions(graph: &Descriptor, mode: c_int) -> Result<Vec<Descriptor>> {
    let heuristic = Descriptor::new(descriptor::HEURISTIC)?
        .with(attribute::HEURISTIC_GRAPH, &[graph.0])?
        .with(attribute::HEURISTIC_MODE, &[mode])?
        .finalized()?;
    let configs = (0..CANDIDATES).map(|_| Descriptor::new(descriptor::ENGINE_CONFIG));
    let mut configs = configs.collect::<Result<Vec<_>>>()?;
    let mut handles: Vec<_> = configs.iter().map(|config| config.0).collect();
    configs.truncate(heuristic.get(attribute::HEURISTIC_RESULTS, &mut handles)?.len());
    Ok(configs)
}

/// The operation, and then the descriptors that it refers to.
fn describe(shape: &ConvShape) -> Result<Vec<Descriptor>> {
    let data_type = |dtype| match dtype {
        Dtype::F16 => 2,
        Dtype::Bf16 => 9,
        _ => 0 as c_int,
    };
    let tensor = |which: usize| {
        let dimensions @ [_, channels, height, width] = shape.tensors[which];
        Descriptor::new(descriptor::TENSOR)?
            .with(attribute::TENSOR_TYPE, &[data_type(shape.dtype)])?
            .with(attribute::DIMENSIONS, &dimensions)?
            .with(attribute::STRIDES, &[height * width * channels, 1, width * channels, channels])?
            .with(attribute::UNIQUE_ID, &[IDS[which]])?
            .with(attribute::ALIGNMENT, &[FAST_ALIGNMENT as i64])?
            .finalized()
    };
    let (x, weight, y) = (tensor(0)?, tensor(1)?, tensor(2)?);
    let convolution = Descriptor::new(descriptor::CONVOLUTION)?
        .with(attribute::SUM_TYPE, &[data_type(Dtype::F32)])?
        .with(attribute::MODE, &[CROSS_CORRELATION])?
        .with(attribute::SPATIAL_DIMS, &[2i64])?
        .with(attribute::PRE_PADDINGS, &shape.paddings)?
        .with(attribute::POST_PADDINGS, &shape.paddings)?
        .with(attribute::DILATIONS, &shape.dilations)?
        .with(attribute::FILTER_STRIDES, &shape.strides)?
        .finalized()?;
    // Each operation has six attributes in a row: alpha, beta, the convolution, the weight, x and y.
    let (kind, first) = match shape.computes {
        Computes::Output => (descriptor::FORWARD, 700),
        Computes::Input => (descriptor::BACKWARD_DATA, 706),
        Computes::Weight => (descriptor::BACKWARD_FILTER, 712),
    };
    let mut operation = Descriptor::new(kind)?
        .with(Attribute(first, attribute::FLOAT), &[1f32])?
        .with(Attribute(first + 1, attribute::FLOAT), &[0f32])?;
    for (name, part) in (first + 2..).zip([&convolution, &weight, &x, &y]) {
        operation = operation.with(Attribute(name, attribute::DESCRIPTOR), &[part.0])?;
    }
    Ok(vec![operation.finalized()?, convolution, x, weight, y])
}
