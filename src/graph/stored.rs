//! The nodes of a checkpoint. The names and fields here never change, whatever becomes of the
//! operators, and a node keeps its number. Format 1 has the kinds up to [`Kind::Custom`].

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ops::*;
use super::{Graph, NodeId, Operator};
use crate::base::{Context, Dims, Dtype, Result, ensure, error, named_enum};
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
    /// In the order of [`Operator::operands`].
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
#[derive(Clone, Copy, Serialize, Deserialize)]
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

/// Reads the bytes of the constant of that node, dtype and shape.
pub type ReadConstant<'a> = &'a dyn Fn(NodeId, Dtype, Dims) -> Result<Vec<u8>>;

impl Graph {
    pub fn stored_nodes(&self) -> Vec<Node> {
        let store =
            |node: &super::Node| Node { kind: node.operator.stored(), inputs: node.inputs.clone() };
        self.nodes.iter().map(store).collect()
    }

    /// Checks every node as its builder did, so a file cannot hold a graph that a program could not build.
    pub fn add_stored(&mut self, nodes: Vec<Node>, constants: ReadConstant) -> Result {
        for node in nodes {
            let operator = operator_of(self, node, constants)
                .within(format_args!("node {}", self.nodes.len()))?;
            self.add_shared(operator)?;
        }
        Ok(())
    }
}

fn with_nodes(mut shape: Vec<Size>, nodes: &[NodeId]) -> Result<Vec<Size>> {
    let expected = shape.iter().filter(|size| matches!(size, Size::Calculated(_))).count();
    ensure!(nodes.len() == expected, Argument, "this node takes {} inputs", expected + 1);
    let calculated = shape.iter_mut().filter(|size| matches!(size, Size::Calculated(_)));
    calculated.zip(nodes).for_each(|(size, &node)| *size = Size::Calculated(node));
    Ok(shape)
}

fn operator_of(
    graph: &Graph,
    Node { kind, inputs }: Node,
    constants: ReadConstant,
) -> Result<Arc<dyn Operator>> {
    let has_integers = matches!(
        kind,
        Kind::Attention(Heads { masked: true, .. })
            | Kind::Recurrent(
                Recurrence::Cells { ragged: true, .. }
                    | Recurrence::Resumed { ragged: true, .. }
                    | Recurrence::LastStep { ragged: true, .. }
            )
    );
    let (rest, integers) = inputs.split_at(inputs.len().saturating_sub(has_integers.into()));
    let integers = integers.first().copied();
    // The optional operand after the required ones.
    let third = inputs.get(2).copied();
    let conv =
        |extent, groups| Conv { x: inputs[0], weight: inputs[1], bias: third, extent, groups };
    let activation = |function| Activation { x: inputs[0], function };

    Ok(match (kind, rest) {
        (Kind::Input { shape }, []) => Arc::new(Input::samples(graph, shape)?),
        (Kind::Images { channels, height, width }, []) => {
            Arc::new(Input::images(graph, [channels, height, width])?)
        }
        (Kind::Sequences { channels }, []) => Arc::new(Input::sequences(graph, channels)),
        (Kind::Tokens { max_length }, []) => Arc::new(Input::tokens(graph, max_length)),
        (Kind::Lengths, []) => Arc::new(Input::lengths()),
        (Kind::TypedInput { name, dtype, shape, max_length, channels_first }, []) => {
            Arc::new(Input { name, dtype, shape, max_length, channels_first })
        }
        (Kind::Parameter { name, shape, mean, deviation, ramp }, []) => Arc::new(Weight {
            name,
            shape,
            start: ramp.map_or(Start::Normal(mean, deviation), Start::Ramp),
        }),
        (Kind::Statistic { name, channels, start }, []) => {
            Arc::new(Weight { name, shape: [channels].into(), start: Start::Statistic(start) })
        }
        (Kind::Constant { dtype, shape }, []) => {
            Arc::new(Constant { dtype, shape, bytes: constants(graph.nodes.len(), dtype, shape)? })
        }

        (Kind::Flatten, &[x]) => Arc::new(Reshape::flatten(x)),
        (Kind::Recurrent(Recurrence::MergeHeads), &[x]) => Arc::new(Reshape::merge_heads(x)),
        (Kind::Reshape { shape }, &[x, ref sizes @ ..]) => {
            Arc::new(Reshape { x, shape: with_nodes(shape, sizes)? })
        }
        (Kind::Expand { shape }, &[x, ref sizes @ ..]) => {
            Arc::new(Expand { x, shape: with_nodes(shape, sizes)? })
        }
        (Kind::Calculation { rule }, _) => Arc::new(Calculation { rule, inputs: rest.to_vec() }),
        (Kind::Crop { axis }, &[x, start, end, step]) => {
            Arc::new(Crop { x, axis, bounds: [start, end, step] })
        }
        (Kind::Extend { axis, mode, value }, &[x, before, after]) => {
            Arc::new(Extend { x, axis, amounts: [before, after], mode, value: value.0 })
        }
        (Kind::Arange, &[count]) => Arc::new(Arange { count }),
        (Kind::Branch, &[condition, a, b]) => Arc::new(Branch { condition, values: [a, b] }),
        (Kind::Round { rounding, is_straight_through }, &[x]) => {
            Arc::new(Round { x, rounding, is_straight_through })
        }
        (Kind::CumulativeSum { axis, reverse }, &[x]) => {
            Arc::new(CumulativeSum { x, axis, reverse })
        }
        (Kind::TopIndices { axis }, &[x, k]) => Arc::new(TopIndices { x, k, axis }),
        (Kind::ScatterSum, &[rows, indices, count]) => {
            Arc::new(ScatterSum { rows, indices, count })
        }
        (Kind::Sample { axis, sampling }, &[x, size, scale]) => {
            Arc::new(Sample { x, axis, size, scale, sampling })
        }
        (Kind::Unsqueeze { axis }, &[x]) => Arc::new(Unsqueeze { x, axis }),
        (Kind::Transpose { axes }, &[x]) => Arc::new(Transpose { x, axes }),
        (Kind::Channels { first, count }, &[x]) => Arc::new(Slice::channels(x, first, count)),
        (Kind::Slice { axis, start, end, step }, &[x]) => {
            Arc::new(Slice { x, axis, start, end, step })
        }
        (Kind::Select { axis, index }, &[x]) => Arc::new(Select { x, axis, index }),
        (Kind::Recurrent(Recurrence::Join), [_, _]) => {
            Arc::new(Concat { inputs: rest.to_vec(), axis: 2 })
        }
        (Kind::Concat { axis }, _) => Arc::new(Concat { inputs: rest.to_vec(), axis }),
        (Kind::Pad { pads, mode, value }, &[x]) => Arc::new(Pad { x, pads, mode, value: value.0 }),
        (Kind::Gather { axis }, &[x, indices]) => Arc::new(Gather { x, indices, axis }),
        (Kind::Cast { dtype }, &[x]) => Arc::new(Convert { x, dtype }),

        (Kind::Add, &[a, b]) => Arc::new(Arithmetic::sum(a, b)),
        (Kind::Multiply, &[a, b]) => Arc::new(Arithmetic::product(a, b)),
        (Kind::Binary { op }, &[a, b]) => Arc::new(Arithmetic { op, a, b, broadcasts: true }),
        (Kind::Compare { op }, &[a, b]) => Arc::new(Comparison { op, a, b }),
        (Kind::Where, &[condition, a, b]) => Arc::new(Choice { condition, a, b }),
        (Kind::Matmul, &[a, b]) => Arc::new(Matmul { a, b }),
        (Kind::Reduce { op, axes, keeps_axes }, &[x]) => {
            Arc::new(Reduction { op, x, axes, keeps_axes })
        }
        (Kind::Unary { op }, [_]) => Arc::new(activation(Function::Unary(op))),
        (Kind::LeakyRelu { slope }, [_]) => Arc::new(activation(Function::LeakyRelu(slope))),
        (Kind::Elu { alpha }, [_]) => Arc::new(activation(Function::Elu(alpha))),
        (Kind::Clip { low, high }, [_]) => Arc::new(activation(Function::Clip(low.0, high.0))),
        (Kind::Softmax { axis }, &[x]) => Arc::new(Softmax { x, axis }),
        (Kind::LogSoftmax { axis }, &[x]) => Arc::new(LogSoftmax { x, axis }),
        (Kind::LogSumExp, &[x]) => Arc::new(LogSumExp { x }),
        (Kind::Dropout { rate }, &[x]) => Arc::new(Dropout { x, rate }),

        (Kind::Linear, &[x, weight] | &[x, weight, _]) => {
            Arc::new(Linear { x, weight, bias: third })
        }
        (Kind::LayerNorm { eps, axis }, &[x, weight] | &[x, weight, _]) => Arc::new(Norm {
            x,
            weight,
            bias: third,
            settings: NormSettings { centred: true, eps, axis },
        }),
        (Kind::RmsNorm { eps }, &[x, weight]) => {
            Arc::new(Norm { x, weight, bias: None, settings: NormSettings::rms(eps) })
        }
        (Kind::Conv { window, groups }, [_, _] | [_, _, _]) => {
            Arc::new(conv(Sliding::Plane(window), groups))
        }
        (Kind::Conv1d { slide, groups }, [_, _] | [_, _, _]) => {
            Arc::new(conv(Sliding::Line(slide), groups))
        }
        (
            Kind::ConvTransposed { window, output_padding, groups },
            &[x, weight] | &[x, weight, _],
        ) => Arc::new(ConvTransposed { x, weight, bias: third, window, output_padding, groups }),
        (Kind::Pool(pooling), &[x]) => Arc::new(Pool { x, pooling }),
        (Kind::Resize { size, interpolation, aligns_corners }, &[x] | &[x, _]) => {
            Arc::new(Resize {
                x,
                like: inputs.get(1).copied(),
                size,
                interpolation,
                aligns_corners,
            })
        }
        (Kind::BatchNorm { eps, momentum }, &[x, weight, bias, running_mean, running_variance]) => {
            Arc::new(ChannelNorm {
                x,
                weight,
                bias,
                eps,
                over: Over::Batch { running_mean, running_variance, momentum },
            })
        }
        (Kind::GroupNorm { groups, eps }, &[x, weight, bias]) => {
            Arc::new(ChannelNorm { x, weight, bias, eps, over: Over::Groups(groups) })
        }

        (Kind::Embedding { padding }, &[tokens, table] | &[tokens, table, _]) => {
            Arc::new(Embedding { tokens, table, positions: third, padding })
        }
        (Kind::Swiglu, &[gate, up]) => Arc::new(Swiglu { gate, up }),
        (Kind::Rope { heads, rotation }, &[x]) => Arc::new(Rope { x, heads, rotation }),
        (
            Kind::Attention(Heads { heads, key_heads, causal, window, scale, dropout, .. }),
            &[q] | &[q, _, _],
        ) => Arc::new(Attention {
            q,
            keys_and_values: rest[1..].try_into().ok(),
            key_mask: integers,
            settings: AttentionSettings { heads, key_heads, causal, window, scale, dropout },
        }),
        (
            Kind::Recurrent(Recurrence::Cells { cell, reverse, .. }),
            &[x, weight_ih, weight_hh] | &[x, weight_ih, weight_hh, _, _],
        ) => {
            let (biases, lengths) = (rest[3..].try_into().ok(), integers);
            Arc::new(Cells {
                initial: None,
                x,
                weight_ih,
                weight_hh,
                biases,
                lengths,
                cell,
                reverse,
            })
        }
        (
            Kind::Recurrent(Recurrence::Resumed { cell, reverse, .. }),
            &[initial, x, weight_ih, weight_hh] | &[initial, x, weight_ih, weight_hh, _, _],
        ) => {
            let (initial, biases, lengths) = (Some(initial), rest[4..].try_into().ok(), integers);
            Arc::new(Cells { initial, x, weight_ih, weight_hh, biases, lengths, cell, reverse })
        }
        (Kind::Recurrent(Recurrence::LastStep { bidirectional, .. }), &[x]) => {
            Arc::new(LastStep { x, lengths: integers, bidirectional })
        }
        (Kind::Recurrent(Recurrence::Retention { decays }), &[q, k, v]) => {
            Arc::new(Retention { q, k, v, decays })
        }
        (Kind::Scan { scan: ScanKind::CausalConv }, &[x, weight] | &[x, weight, _]) => {
            Arc::new(Scan::CausalConv { x, weight, bias: third })
        }
        (Kind::Scan { scan: ScanKind::TokenShift }, &[x, mix]) => {
            Arc::new(Scan::TokenShift { x, mix })
        }
        (Kind::Scan { scan: ScanKind::Mamba }, &[x, z, log_a, b, c, d]) => {
            Arc::new(Scan::Mamba { x, z, log_a, b, c, d })
        }
        (Kind::Scan { scan: ScanKind::Rwkv }, &[r, k, v, log_w, u]) => {
            Arc::new(Scan::Rwkv { r, k, v, log_w, u })
        }
        (Kind::Fuzzy(Fuzzy::Logic(formula)), &[a] | &[a, _]) => {
            Arc::new(Logic { formula, a, b: inputs.get(1).copied() })
        }
        (Kind::Fuzzy(Fuzzy::PowerMean { axis, p }), &[x]) => Arc::new(PowerMean { x, axis, p }),
        (Kind::Custom { op }, _) => Arc::new(Custom::find(graph, &op, rest.to_vec())?),
        _ => {
            return Err(error!(
                Argument,
                "this kind of node does not take {} inputs",
                inputs.len()
            ));
        }
    })
}
