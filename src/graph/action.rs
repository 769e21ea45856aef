//! What an instruction does.

use std::sync::Arc;

use super::recurrent::Recurring;
use super::{Fuzzy, Heads, Loss, Scan};
use crate::device::registry::CustomOp;
use crate::ops::channel_norm::Statistics;
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::logic::Way;
use crate::ops::pool::Pooling;
use crate::ops::relevance::{LinearMap, Rule};
use crate::ops::rope::Rotation;
use crate::ops::window::Window;

/// A unary op whose derivative comes from its output, or else from its input.
#[derive(Clone, Copy)]
pub struct Slope {
    pub op: UnaryOp,
    pub from_output: bool,
}

/// Each with its inputs and its outputs.
#[derive(Clone)]
pub enum Action {
    /// x, weight, bias? -> y, preactivation?
    Linear(UnaryOp),
    /// dy, weight, saved? -> dx
    InputGradient(Option<Slope>),
    /// dy, x -> dweight
    WeightGradient,
    /// dy -> dbias
    BiasGradient,
    /// x -> y
    Unary(UnaryOp),
    /// dy, saved -> dx
    UnaryBackward(Slope),
    /// a, b -> y
    Binary(BinaryOp),
    /// x -> y
    Softmax,
    /// y, dy -> dx
    SoftmaxBackward,
    /// x -> y
    LogSumExp,
    /// x, weight, bias? -> y, rstd?, mean?; or with an addend before x, also -> their sum
    Norm { eps: f64, centred: bool },
    /// x, weight, dy, rstd, mean if centred, bypass? -> dx?, dweight?, dbias?
    NormBackward { centred: bool },
    /// tokens, table, positions' table? -> y
    Embedding { padding: Option<usize> },
    /// dy, tokens -> dtable, and room for the padding's row
    TableGradient { padding: Option<usize> },
    /// dy, tokens -> the gradient of the positions' table
    PositionGradient,
    /// gate, up -> y
    Swiglu,
    /// gate, up, dy -> dgate?, dup?
    SwigluBackward,
    /// x -> y
    Rope { heads: usize, rotation: Rotation, inverse: bool },
    /// qkv or q, k, v; mask? -> y, lse?
    Attention(Attending),
    /// dy, y, lse, the inputs above -> a gradient? for each but the mask, those of q, k and v times a share each
    AttentionBackward(Attending, [f64; 3]),
    /// As each of these says
    Recurrent(Recurring),
    /// The node's inputs, with `a` and `w` themselves; its state if it streams -> y
    Scan { scan: Scan, streams: bool },
    /// The inputs above, dy -> a gradient? for each
    ScanBackward(Scan),
    /// The node's inputs -> y; or they and the flow at y -> a flow? for each
    Fuzzy(Fuzzy, Way),
    /// x -> its channels from that one on
    Channels(usize),
    /// dy -> zeros with dy in those channels
    ChannelsBackward(usize),
    /// x, weight, bias?, a norm's four vectors?, residual? -> y, and the norm's other outputs as room
    Conv(Convolving),
    /// dy, x, weight -> dx
    ConvInputGradient(Convolving),
    /// dy, x, weight -> dweight?, dbias?
    ConvWeightGradient(Convolving),
    /// x -> y
    Pool(Pooling),
    /// dy, and for a maximum x -> dx
    PoolBackward(Pooling),
    /// x, weight, bias, a mean and variance to use or to replace? -> y, mean, rstd, and room to be folded in?
    ChannelNorm { statistics: Statistics, eps: f64 },
    /// x, weight, dy, mean, rstd -> dx?, dweight?, dbias?
    ChannelNormBackward(Statistics),
    /// x -> x in another dtype or layout, or with its samples flattened or restored
    Cast,
    /// x -> x times the loss scale, or over it
    Scale { inverse: bool },
    /// x -> one of its positions
    Position(usize),
    /// dy -> zeros with dy at that position
    PositionBackward(usize),
    /// x -> y, forward and backward alike
    Dropout { rate: f64, stage: u32 },
    /// images -> the same as (batch, height, width, channels); or the inverse
    ChannelsToEnd { inverse: bool },
    /// prediction, targets... -> loss, gradient?, terms, correct?
    Loss(Loss),
    /// inputs... -> y
    Custom(Arc<dyn CustomOp>, String),
    /// y, dy, inputs... -> a gradient? for each input
    CustomBackward(Arc<dyn CustomOp>, String),
    /// The same with relevance
    CustomRelevance(Arc<dyn CustomOp>, String),
    /// x, divisor if it divides, multiplier? -> y
    Share(Sharing),
    /// x -> its sums over the axes that the output lacks at the end
    Sum,
    /// A batch norm's four vectors, the bias before it? -> factor, shift, and room
    FoldNorm { eps: f64 },
    /// relevance, x, weight, bias?, scale?, y?, bounds? -> x's relevance, and room like x, y, bias and weight?
    LayerRelevance(Ruling),
    /// x, y, relevance -> x's relevance, and room for the rows' sums
    SoftmaxRelevance,
    /// gradient? -> its final place; without one, zeros
    Store,
}

/// An attention node within a plan.
#[derive(Clone, Copy)]
pub struct Attending {
    /// With the dropout of this pass.
    pub heads: Heads,
    pub stage: u32,
    /// Where its keys and values start among a token's elements in the cache.
    pub cache: Option<usize>,
}

/// A convolution, and what has been fused into it.
#[derive(Clone, Copy)]
pub struct Convolving {
    pub window: Window,
    pub groups: usize,
    pub has_bias: bool,
    /// The eps of a batch norm with running statistics.
    pub norm: Option<f64>,
    pub has_residual: bool,
    pub activation: UnaryOp,
}

/// `scale * x / stab(divisor) * multiplier`.
#[derive(Clone, Copy)]
pub struct Sharing {
    pub scale: f64,
    pub divides: bool,
    pub eps: f64,
    /// The quotient where the stabilized divisor is 0.
    pub at_zero: f64,
}

impl Sharing {
    pub fn scaled(scale: f64) -> Self {
        Self { scale, divides: false, eps: 0.0, at_zero: 0.0 }
    }

    pub fn over(eps: f64) -> Self {
        Self { divides: true, eps, ..Self::scaled(1.0) }
    }
}

/// A rule on a dense layer or a convolution.
#[derive(Clone, Copy)]
pub struct Ruling {
    pub map: LinearMap,
    pub rule: Rule,
    pub is_nonnegative: bool,
    pub has_bias: bool,
    pub is_scaled: bool,
}

impl Action {
    /// Whether the kernel writes that output even if nobody reads it.
    pub fn requires(&self, output: usize) -> bool {
        match self {
            Self::NormBackward { .. }
            | Self::ChannelNormBackward(_)
            | Self::ConvWeightGradient(_)
            | Self::SwigluBackward
            | Self::ScanBackward(_)
            | Self::AttentionBackward(..)
            | Self::CustomBackward(..)
            | Self::CustomRelevance(..) => false,
            Self::FoldNorm { .. } | Self::LayerRelevance(_) | Self::SoftmaxRelevance => true,
            Self::Fuzzy(_, way) => *way == Way::Forward,
            Self::Recurrent(own) => own.requires(output),
            Self::Norm { .. } => output == 0 || output == 3,
            Self::TableGradient { .. } | Self::ChannelNorm { .. } | Self::Conv(_) => true,
            _ => output == 0,
        }
    }

    /// An output that may take over the memory of an input.
    pub fn in_place(&self) -> Option<(usize, usize)> {
        matches!(self, Self::Loss(_)).then_some((1, 0))
    }

    /// Whether it reads any layout, and writes images with their channels last.
    pub fn is_on_images(&self) -> bool {
        matches!(self, Self::Conv(_) | Self::Pool(_) | Self::ChannelNorm { .. })
    }

    /// Whether it works in whatever layout its operands share.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_)
                | Self::Binary(_)
                | Self::Swiglu
                | Self::Dropout { .. }
                | Self::Fuzzy(Fuzzy::Logic(_), _)
        )
    }

    pub fn draws(&self) -> bool {
        match self {
            Self::Attention(attending) => attending.heads.dropout > 0.0,
            _ => matches!(self, Self::Dropout { .. }),
        }
    }

    pub fn is_custom(&self) -> bool {
        matches!(self, Self::Custom(..) | Self::CustomBackward(..) | Self::CustomRelevance(..))
    }
}
