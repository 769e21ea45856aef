//! The kinds of node. Checkpoints store them under these names, which therefore never change.

use serde::{Deserialize, Serialize};

use super::{Fuzzy, Ramp, Recurrence, Scan, sequence_channels};
use crate::base::{Dims, Dtype, Error, MAX_RANK, Result, ensure, error};
use crate::device::registry::CustomOp;
use crate::ops::attention::{check_head_size, check_settings};
use crate::ops::channel_norm::{Statistics, check_momentum};
use crate::ops::conv::conv_shape;
use crate::ops::elementwise::UnaryOp;
use crate::ops::norm::check_eps;
use crate::ops::pool::Pooling;
use crate::ops::random::{Distribution, check_rate};
use crate::ops::rope::Rotation;
use crate::ops::window::Window;

pub type NodeId = usize;

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    #[serde(flatten)]
    pub kind: NodeKind,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<NodeId>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum NodeKind {
    /// The shape of one sample.
    Input {
        shape: Dims,
    },
    /// An input of images with any height and width. Shapes within a graph have the usual ones.
    Images {
        channels: usize,
        height: usize,
        width: usize,
    },
    /// An input of (batch, length, channels) with any length. Shapes within a graph have a length of 1.
    Sequences {
        channels: usize,
    },
    /// An input of integers, of shape (batch, length). Shapes within a graph have the longest length.
    Tokens {
        max_length: usize,
    },
    /// An input of one integer for each sample.
    Lengths,
    /// It starts from its ramp, or else from a normal distribution.
    Parameter {
        name: String,
        shape: Dims,
        mean: f64,
        deviation: f64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ramp: Option<Ramp>,
    },
    /// Kept with the parameters, but changed by its layer and never by an optimizer.
    Statistic {
        name: String,
        channels: usize,
        start: f64,
    },
    /// Takes x, a weight and perhaps a bias.
    Linear,
    /// Takes the same.
    Conv {
        window: Window,
        groups: usize,
    },
    Pool(Pooling),
    /// Takes x, a weight, a bias, and two statistics: the running mean and variance.
    BatchNorm {
        eps: f64,
        momentum: f64,
    },
    /// Takes x, a weight and a bias.
    GroupNorm {
        groups: usize,
        eps: f64,
    },
    /// Makes each sample one row, in row-major order.
    Flatten,
    Unary {
        op: UnaryOp,
    },
    Add,
    Multiply,
    Softmax,
    /// Takes x, a weight and perhaps a bias.
    LayerNorm {
        eps: f64,
    },
    /// Takes x and a weight.
    RmsNorm {
        eps: f64,
    },
    Dropout {
        rate: f64,
    },
    /// Takes tokens, their table, and perhaps one of positions. The padding's row gets no gradient.
    Embedding {
        padding: Option<usize>,
    },
    /// Over the last axis, which is kept as 1.
    LogSumExp,
    /// Takes the gate and what it gates.
    Swiglu,
    Rope {
        heads: usize,
        rotation: Rotation,
    },
    /// Takes q, k and v, or all three side by side; and then tokens if it is masked.
    Attention(Heads),
    Recurrent(Recurrence),
    Fuzzy(Fuzzy),
    Scan {
        scan: Scan,
    },
    /// Some of a sequence's channels.
    Channels {
        first: usize,
        count: usize,
    },
    Custom {
        op: String,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Heads {
    pub heads: usize,
    pub key_heads: usize,
    pub causal: bool,
    pub masked: bool,
    pub scale: f64,
    pub dropout: f64,
}

impl Heads {
    fn output_shape(&self, inputs: &[Dims]) -> Result<Dims> {
        let Self { heads, key_heads, .. } = *self;
        check_settings(heads, key_heads, self.scale, self.dropout)?;
        let (floats, mask) = inputs.split_at(inputs.len().saturating_sub(self.masked.into()));
        let (q, keys, size) = match floats {
            [qkv] => (
                qkv,
                qkv,
                head_size("qkv", qkv, heads.saturating_add(key_heads.saturating_mul(2)))?,
            ),
            [q, k, v] => {
                let size = head_size("q", q, heads)?;
                expect("k", k, [q[0], k.get(1).copied().unwrap_or(1), key_heads * size])?;
                expect("v", v, *k)?;
                (q, k, size)
            }
            _ => return Err(wrong_count(inputs)),
        };
        mask.iter().try_for_each(|mask| expect("key_mask", mask, keys.without_last(1)))?;
        Ok(q.with_last(heads * size))
    }
}

impl NodeKind {
    /// Whether that one of its inputs is a statistic, which it changes.
    pub fn takes_statistic(&self, index: usize) -> bool {
        matches!(self, Self::BatchNorm { .. }) && index >= 3
    }

    /// Whether that one of its `count` inputs is tokens, and not floats.
    // Inlined, it tests a field before the variant, which valgrind reports to the host's author.
    #[inline(never)]
    pub fn takes_tokens(&self, index: usize, count: usize) -> bool {
        match self {
            Self::Embedding { .. } => index == 0,
            Self::Attention(heads) => heads.masked && index + 1 == count,
            Self::Recurrent(own) => own.is_ragged() && index + 1 == count,
            _ => false,
        }
    }

    /// Whether it gives the same for a sequence in pieces, with what a stream remembers.
    pub fn is_stepwise(&self) -> bool {
        match self {
            Self::Attention(heads) => heads.causal && !heads.masked,
            Self::Recurrent(own) => own.is_stepwise(),
            Self::Fuzzy(own) => !matches!(own, Fuzzy::PowerMean { axis: 1, .. }),
            Self::Conv { .. }
            | Self::Pool(_)
            | Self::BatchNorm { .. }
            | Self::GroupNorm { .. }
            | Self::Flatten
            | Self::Custom { .. } => false,
            _ => true,
        }
    }

    /// Whether a piece of a sequence needs to know of the pieces before it.
    pub fn remembers(&self) -> bool {
        matches!(self, Self::Attention(_) | Self::Rope { .. } | Self::Scan { .. })
            || matches!(
                self,
                Self::Recurrent(Recurrence::Cells { .. } | Recurrence::Retention { .. })
            )
    }

    /// Checks the node against the shapes of its inputs.
    pub fn output_shape(
        &self,
        dtype: Dtype,
        batch: usize,
        inputs: &[Dims],
        custom: Option<&dyn CustomOp>,
    ) -> Result<Dims> {
        let shape = match (self, inputs) {
            (Self::Input { shape }, []) => {
                ensure!(
                    shape.len() < MAX_RANK,
                    Shape,
                    "a sample has rank {}, which leaves no axis for the batch",
                    shape.len()
                );
                ensure!(!shape.contains(&0), Shape, "a sample has shape {shape}, which is empty");
                [batch].iter().chain(shape.iter()).copied().collect()
            }
            (&Self::Images { channels, height, width }, []) => {
                return Self::Input { shape: [channels, height, width].into() }
                    .output_shape(dtype, batch, inputs, custom);
            }
            (&Self::Sequences { channels }, []) => {
                return Self::Input { shape: [1, channels].into() }
                    .output_shape(dtype, batch, inputs, custom);
            }
            (&Self::Statistic { channels, start, .. }, []) => {
                ensure!(
                    channels > 0 && start.is_finite(),
                    Argument,
                    "a statistic of {channels} channels cannot start at {start}"
                );
                [channels].into()
            }
            (Self::Conv { window, groups }, [x, weight, bias @ ..]) if bias.len() <= 1 => {
                let shape = conv_shape(x, weight, window, *groups)?;
                bias.iter()
                    .try_for_each(|bias| expect("the bias", bias, [shape[1]]))
                    .map(|()| shape)?
            }
            (Self::Pool(pooling), [x]) => pooling.output_shape(x)?,
            (&Self::BatchNorm { eps, momentum }, [x, vectors @ ..]) if vectors.len() == 4 => {
                check_momentum(momentum)?;
                channel_norm_shape(Statistics::Running, eps, x, vectors)?
            }
            (&Self::GroupNorm { groups, eps }, [x, vectors @ ..]) if vectors.len() == 2 => {
                channel_norm_shape(Statistics::Groups(groups), eps, x, vectors)?
            }
            (Self::Flatten, [x]) => {
                expect_features(x).map(|()| [x[0], x[1..].iter().product()].into())?
            }
            (&Self::Tokens { max_length }, []) => {
                ensure!(max_length > 0, Shape, "max_length is 0, expected at least 1");
                [batch, max_length].into()
            }
            (Self::Embedding { padding }, [tokens, table, positions @ ..])
                if positions.len() <= 1 =>
            {
                ensure!(
                    table.len() == 2,
                    Shape,
                    "the table has shape {table}, expected [rows, channels]"
                );
                expect("tokens", tokens, [tokens[0], tokens.width()])?;
                let (rows, row) = (table[0], padding.unwrap_or(0));
                ensure!(
                    row < rows,
                    Argument,
                    "the padding token is {row}, but the table has {rows} rows"
                );
                for shape in positions {
                    let rows = shape.first().map_or(0, |&rows| rows.max(tokens[1]));
                    expect("the table of positions", shape, [rows, table[1]])?;
                }
                [tokens[0], tokens[1], table[1]].into()
            }
            (Self::RmsNorm { eps }, [x, weight]) => {
                check_eps(*eps)?;
                expect_features(x)?;
                expect("the weight", weight, [x.width()]).map(|()| *x)?
            }
            (Self::LogSumExp, [x]) => expect_features(x).map(|()| x.with_last(1))?,
            (Self::Rope { heads, rotation }, [x]) => {
                rotation.check(head_size("the input", x, *heads)?).map(|()| *x)?
            }
            (Self::Attention(heads), _) => heads.output_shape(inputs)?,
            (Self::Fuzzy(own), _) => own.output_shape(dtype, inputs)?,
            (Self::Lengths, []) => [batch].into(),
            (Self::Recurrent(own), _) => own.output_shape(inputs)?,
            (Self::Scan { scan }, _) => scan.output_shape(dtype, inputs)?,
            (&Self::Channels { first, count }, [x]) => {
                let fits = count > 0 && first.saturating_add(count) <= sequence_channels(x)?;
                ensure!(
                    fits,
                    Shape,
                    "the input has shape {x}, without {count} channels from {first} on"
                );
                x.with_last(count)
            }
            (Self::Parameter { shape, mean, deviation, .. }, []) => {
                Distribution::Normal { mean: *mean, deviation: *deviation }.check()?;
                ensure!(
                    !shape.contains(&0),
                    Shape,
                    "the parameter has shape {shape}, which is empty"
                );
                *shape
            }
            (Self::Linear, [x, weight, bias @ ..]) if bias.len() <= 1 => {
                let outputs = weight.first().copied().unwrap_or(0);
                expect_features(x)?;
                expect("the weight", weight, [outputs, x.width()])?;
                bias.iter().try_for_each(|bias| expect("the bias", bias, [outputs]))?;
                x.with_last(outputs)
            }
            (Self::LayerNorm { eps }, [x, affine @ ..]) if matches!(affine.len(), 1 | 2) => {
                check_eps(*eps)?;
                expect_features(x)?;
                affine.iter().try_for_each(|shape| expect("a parameter", shape, [x.width()]))?;
                *x
            }
            (Self::Add | Self::Multiply | Self::Swiglu, [a, b]) => {
                expect("the second input", b, *a).map(|()| *a)?
            }
            (Self::Unary { .. }, [x]) => *x,
            (Self::Softmax, [x]) => expect_features(x).map(|()| *x)?,
            (Self::Dropout { rate }, [x]) => check_rate(*rate).map(|()| *x)?,
            (Self::Custom { op: name }, _) => {
                let op = custom.expect("the graph has looked the op up");
                ensure!(
                    inputs.len() == op.input_count(),
                    Argument,
                    "{name:?} takes {} inputs, but got {}",
                    op.input_count(),
                    inputs.len()
                );
                ensure!(
                    op.output_count() == 1,
                    Unsupported,
                    "{name:?} has {} outputs, but a layer has one",
                    op.output_count()
                );
                op.output_shapes(&inputs.iter().map(|&shape| (dtype, shape)).collect::<Vec<_>>())?
                    [0]
            }
            _ => return Err(wrong_count(inputs)),
        };
        shape.bytes(dtype.computed().size())?;
        Ok(shape)
    }
}

fn channel_norm_shape(
    statistics: Statistics,
    eps: f64,
    x: &Dims,
    vectors: &[Dims],
) -> Result<Dims> {
    check_eps(eps)?;
    statistics.shape(x)?;
    vectors.iter().try_for_each(|shape| expect("a parameter", shape, [x[1]])).map(|()| *x)
}

pub(super) fn wrong_count(inputs: &[Dims]) -> Error {
    error!(Argument, "this kind of node does not take {} inputs", inputs.len())
}

fn head_size(name: &str, shape: &Dims, heads: usize) -> Result<usize> {
    ensure!(
        shape.len() == 3 && heads > 0 && shape[2].is_multiple_of(heads),
        Shape,
        "{name} has shape {shape}, expected [batch, length, channels] with {heads} heads in the channels"
    );
    check_head_size(shape[2] / heads).map(|()| shape[2] / heads)
}

pub(super) fn expect(name: &str, shape: &Dims, expected: impl Into<Dims>) -> Result {
    let expected = expected.into();
    ensure!(*shape == expected, Shape, "{name} has shape {shape}, expected {expected}");
    Ok(())
}

fn expect_features(x: &Dims) -> Result {
    ensure!(
        x.len() >= 2,
        Shape,
        "the input has shape {x}, expected an axis of features after the batch"
    );
    Ok(())
}
