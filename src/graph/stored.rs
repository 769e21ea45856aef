//! The nodes of a checkpoint. The names and fields here never change, whatever becomes of the
//! operators, and a node keeps its number. Format 1 has the kinds up to [`Kind::Custom`].

use serde::{Deserialize, Serialize};

use super::NodeId;
use crate::base::{Dims, Dtype, Result, named_enum};
use crate::ops::elementwise::{BinaryOp, CompareOp, UnaryOp};
use crate::ops::logic::Formula;
use crate::ops::pool::Pooling;
use crate::ops::recurrent::Cell;
use crate::ops::reduce::ReduceOp;
use crate::ops::rope::Rotation;
use crate::ops::window::{Slide, Window};

#[derive(Serialize, Deserialize)]
pub struct Node {
    #[serde(flatten)]
    pub kind: Kind,
    /// In the order of the operator's operands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<NodeId>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Kind {
    Input {
        shape: Dims,
    },
    Images {
        channels: usize,
        height: usize,
        width: usize,
    },
    Sequences {
        channels: usize,
    },
    Tokens {
        max_length: usize,
    },
    Lengths,
    Parameter {
        name: String,
        shape: Dims,
        mean: f64,
        deviation: f64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ramp: Option<Ramp>,
    },
    Statistic {
        name: String,
        channels: usize,
        start: f64,
    },
    Linear,
    Conv {
        window: Window,
        groups: usize,
    },
    Pool(Pooling),
    BatchNorm {
        eps: f64,
        momentum: f64,
    },
    GroupNorm {
        groups: usize,
        eps: f64,
    },
    Flatten,
    Unary {
        op: UnaryOp,
    },
    Add,
    Multiply,
    Softmax {
        #[serde(default = "last_axis")]
        axis: i32,
    },
    LayerNorm {
        eps: f64,
        #[serde(default = "last_axis")]
        axis: i32,
    },
    RmsNorm {
        eps: f64,
    },
    Dropout {
        rate: f64,
    },
    Embedding {
        padding: Option<usize>,
    },
    LogSumExp,
    Swiglu,
    Rope {
        heads: usize,
        rotation: Rotation,
    },
    Attention(Heads),
    Recurrent(Recurrence),
    Fuzzy(Fuzzy),
    Scan {
        scan: ScanKind,
    },
    Channels {
        first: usize,
        count: usize,
    },
    Custom {
        op: String,
    },

    TypedInput {
        name: Option<String>,
        dtype: Dtype,
        shape: Vec<Extent>,
        max_length: Option<usize>,
        channels_first: bool,
    },
    /// Its elements are an entry of the file.
    Constant {
        dtype: Dtype,
        shape: Dims,
    },
    Reshape {
        shape: Vec<Size>,
    },
    Expand {
        shape: Vec<Size>,
    },
    Unsqueeze {
        axis: i32,
    },
    Transpose {
        axes: Vec<i32>,
    },
    Slice {
        axis: i32,
        start: i64,
        end: i64,
        step: i64,
    },
    Select {
        axis: i32,
        index: i64,
    },
    Concat {
        axis: i32,
    },
    Pad {
        pads: Vec<[usize; 2]>,
        mode: PadMode,
        value: Real,
    },
    Gather {
        axis: i32,
    },
    Cast {
        dtype: Dtype,
    },
    Binary {
        op: BinaryOp,
    },
    Compare {
        op: CompareOp,
    },
    Where,
    Matmul,
    Reduce {
        op: ReduceOp,
        axes: Vec<i32>,
        keeps_axes: bool,
    },
    Conv1d {
        slide: Slide,
        groups: usize,
    },
    ConvTransposed {
        window: Window,
        output_padding: [usize; 2],
        groups: usize,
    },
    Resize {
        size: NewSize,
        interpolation: Interpolation,
        aligns_corners: bool,
    },
    LeakyRelu {
        slope: f64,
    },
    Elu {
        alpha: f64,
    },
    Clip {
        low: Real,
        high: Real,
    },
    Calculation {
        rule: Rule,
    },
    Crop {
        axis: i32,
    },
    Extend {
        axis: usize,
        mode: PadMode,
        value: Real,
    },
    Arange,
    Branch,
    Round {
        rounding: Rounding,
        is_straight_through: bool,
    },
    CumulativeSum {
        axis: i32,
        reverse: bool,
    },
    TopIndices {
        axis: i32,
    },
    ScatterSum,
    LogSoftmax {
        axis: i32,
    },
    Sample {
        axis: usize,
        sampling: Sampling,
    },
}

fn last_axis() -> i32 {
    -1
}

named_enum! {
    /// What a parameter holds of a ramp's value `v`: itself, `ln v`, or what has the softplus `e^v`.
    pub enum Curve { Plain = "plain", Log = "log", Step = "step" }
}

/// Rises along the last axis, as `from + (to - from) x^power` for `x` from 0 to 1.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ramp {
    pub from: f64,
    pub to: f64,
    pub power: f64,
    pub curve: Curve,
}

/// An axis of an input. If it has a name it is variable, and its size is the usual one, or 0 for none.
#[derive(Clone, Serialize, Deserialize)]
pub struct Extent {
    pub size: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Extent {
    pub fn fixed(size: usize) -> Self {
        Self { size, name: None }
    }
}

/// An axis of a new shape.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Number(usize),
    /// That of the inputs' axes with this name.
    Named(String),
    /// That of the operand's axis at this position.
    Same,
    /// What the other axes leave of the elements.
    Rest,
    /// That of a calculation, in which -1 stands for the rest. A file has the node among the inputs.
    Calculated(#[serde(skip)] NodeId),
}

/// What a calculation computes from its operands.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Literal(Real),
    /// Of any node.
    AxisSize(usize),
    /// Of an input, in row-major order.
    InputElement(usize),
    Binary(BinaryOp),
    Compare(CompareOp),
    /// The quotient of integers, rounded toward zero.
    Quotient,
    /// The second operand if the first is not 0, and else the third.
    Choose,
    Round(Rounding),
    /// The nearest f32.
    Single,
}

named_enum! {
    pub enum Rounding { Nearest = "nearest", Down = "down", Up = "up", TowardZero = "toward_zero" }
}

/// The attributes of ONNX's Resize.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub interpolation: Interpolation,
    pub coordinates: Coordinates,
    pub nearest: NearestPixel,
    pub cubic: f64,
    pub excludes_outside: bool,
    pub antialiases: bool,
}

named_enum! {
    pub enum Coordinates {
        HalfPixel = "half_pixel",
        HalfPixelSymmetric = "half_pixel_symmetric",
        PytorchHalfPixel = "pytorch_half_pixel",
        AlignCorners = "align_corners",
        Asymmetric = "asymmetric",
        TensorFlowHalfPixel = "tf_half_pixel_for_nn",
    }
}

named_enum! {
    pub enum NearestPixel {
        RoundPreferFloor = "round_prefer_floor",
        RoundPreferCeil = "round_prefer_ceil",
        Floor = "floor",
        Ceil = "ceil",
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NewSize {
    Fixed([usize; 2]),
    Scaled(f64),
    /// That of a second operand.
    Like,
}

/// A number that may be infinite or NaN, which JSON cannot say, and so is stored as text.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Real(pub f64);

impl TryFrom<String> for Real {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<Real> for String {
    fn from(real: Real) -> Self {
        format!("{:?}", real.0)
    }
}

named_enum! {
    pub enum PadMode { Constant = "constant", Reflect = "reflect", Replicate = "replicate", Circular = "circular" }
}

named_enum! {
    pub enum Interpolation { Nearest = "nearest", Bilinear = "bilinear", Bicubic = "bicubic" }
}

named_enum! {
    pub enum ScanKind { CausalConv = "causal_conv", TokenShift = "token_shift", Mamba = "mamba", Rwkv = "rwkv" }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Heads {
    pub heads: usize,
    pub key_heads: usize,
    pub causal: bool,
    #[serde(default)]
    pub window: usize,
    /// Whether its last input is a mask.
    pub masked: bool,
    pub scale: f64,
    pub dropout: f64,
}

/// Where one is `ragged`, its last input is the lengths.
#[derive(Serialize, Deserialize)]
#[serde(tag = "layer", rename_all = "snake_case")]
pub enum Recurrence {
    Cells {
        cell: Cell,
        reverse: bool,
        ragged: bool,
    },
    /// Its first input is the initial state.
    Resumed {
        cell: Cell,
        reverse: bool,
        ragged: bool,
    },
    Join,
    LastStep {
        bidirectional: bool,
        ragged: bool,
    },
    Retention {
        decays: Vec<f64>,
    },
    MergeHeads,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fuzzy {
    Logic(Formula),
    PowerMean { axis: usize, p: f64 },
}
