//! The kinds of node. Checkpoints store them under these names, which therefore never change.

use serde::{Deserialize, Serialize};

use crate::base::{Dims, Dtype, MAX_RANK, Result, ensure, error};
use crate::device::registry::CustomOp;
use crate::ops::elementwise::UnaryOp;
use crate::ops::norm::check_eps;
use crate::ops::random::{Distribution, check_rate};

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
    /// It starts from a normal distribution.
    Parameter {
        name: String,
        shape: Dims,
        mean: f64,
        deviation: f64,
    },
    /// Takes x, a weight and perhaps a bias.
    Linear,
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
    Dropout {
        rate: f64,
    },
    Custom {
        op: String,
    },
}

impl NodeKind {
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
            (Self::Add | Self::Multiply, [a, b]) => {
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
                op.output_shapes(dtype, inputs)?[0]
            }
            _ => {
                return Err(error!(
                    Argument,
                    "this kind of node does not take {} inputs",
                    inputs.len()
                ));
            }
        };
        shape.bytes(dtype.computed().size())?;
        Ok(shape)
    }
}

fn expect(name: &str, shape: &Dims, expected: impl Into<Dims>) -> Result {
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
