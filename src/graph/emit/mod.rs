//! From an instruction, and the memory that its values are in, to checked ops.

mod agents;
mod attention;
mod conv;
mod recurrent;
mod relevance;
mod scan;

use smallvec::SmallVec;

use self::attention::in_heads;
use super::Loss;
use super::action::{Action, Slope};
use super::bindings::Bindings;
use super::program::{Instruction, Place, Program, ValueId};
use crate::base::philox::Stream;
use crate::base::{Result, Scalar};
use crate::memory::View;
use crate::ops::channel_norm::{ChannelNorm, ChannelNormBackward};
use crate::ops::elementwise::*;
use crate::ops::gate::{Swiglu, SwigluBackward};
use crate::ops::index::{Encoder, EncoderBackward};
use crate::ops::loss::*;
use crate::ops::matmul::{Epilogue, Gemm, Linear};
use crate::ops::norm::{LayerNorm, LayerNormBackward, Residual};
use crate::ops::pool::{Pool, PoolBackward};
use crate::ops::random::Dropout;
use crate::ops::reduce::{Reduce, ReduceOp};
use crate::ops::rope::Rope;
use crate::ops::softmax::{LogSumExp, Softmax, SoftmaxBackward};
use crate::ops::{Op, Prepared, Primitive, Sequence, WriteMode};

pub const IGNORE_INDEX: i64 = -100;

/// Room for the operands of any built-in action.
type Operands<T> = SmallVec<[T; 8]>;

/// Replaces `ops`; there are none for a custom op. A batch at a new address is emitted again, so this
/// allocates nothing once `ops` has room.
pub fn emit(
    program: &Program,
    instruction: &Instruction,
    bindings: &Bindings,
    ops: &mut Vec<Prepared>,
) -> Result {
    ops.clear();
    // Most instructions are one op, and an op is large.
    ops.reserve_exact(1);
    if instruction.action.is_custom() {
        return Ok(());
    }
    let view = |&id: &ValueId| bindings.tensor(program, id).map(|tensor| tensor.view());
    let mode = match instruction.outputs[0].map(|id| program.values[id].place) {
        Some(Place::Gradient { adds: true, .. }) => WriteMode::Accumulate,
        Some(Place::Gradient { .. }) => bindings.mode,
        _ => WriteMode::Overwrite,
    };
    let mut emitter = Emitter {
        bindings,
        inputs: &instruction.inputs.iter().map(view).collect::<Result<Operands<_>>>()?,
        outputs: &instruction
            .outputs
            .iter()
            .map(|id| id.as_ref().map(view).transpose())
            .collect::<Result<Operands<_>>>()?,
        mode,
        ops,
    };
    emitter.emit(&instruction.action)?;
    if let [op] = &mut ops[..] {
        instruction.spent.iter().try_for_each(|id| view(id).map(|view| op.spend(&view)))?;
    }
    Ok(())
}

struct Emitter<'a> {
    bindings: &'a Bindings<'a>,
    inputs: &'a [View],
    outputs: &'a [Option<View>],
    mode: WriteMode,
    ops: &'a mut Vec<Prepared>,
}

impl Emitter<'_> {
    fn emit(&mut self, action: &Action) -> Result {
        let (inputs, outputs, mode, bindings) =
            (self.inputs, self.outputs, self.mode, self.bindings);
        let (input, output) = (
            |index: usize| inputs.get(index).copied(),
            |index: usize| outputs.get(index).copied().flatten(),
        );
        let out = || output(0).expect("the action has this output");
        let derivative =
            |Slope { op, from_output }: Slope, saved| Derivative { op, saved, from_output };
        let (math, gradient_scale) = (bindings.math, bindings.storage.loss_factor(false));
        let positions = bindings.cache.map(|cache| cache.positions);

        match *action {
            Action::Linear(activation) => {
                let (x, weight, bias, preactivation) = (inputs[0], inputs[1], input(2), output(1));
                let linear = Linear {
                    x,
                    weight,
                    bias,
                    scales: [None; 2],
                    activation,
                    out: out(),
                    preactivation,
                };
                self.push(Gemm { math, ..linear.lower() })
            }
            Action::InputGradient(slope) => {
                let epilogue = slope.map_or(Epilogue::None, |slope| {
                    Epilogue::Derive(derivative(slope, rows(inputs[2])))
                });
                self.push(Gemm {
                    epilogue,
                    math,
                    ..Gemm::product(rows(inputs[0]), inputs[1], mode, rows(out()))
                })
            }
            Action::WeightGradient => self.push(Gemm {
                math,
                ..Gemm::product(rows(inputs[0]).transposed(), rows(inputs[1]), mode, out())
            }),
            Action::BiasGradient => self.push(Reduce {
                op: ReduceOp::Sum,
                x: rows(inputs[0]),
                axis: Some(0),
                mode,
                out: out(),
            }),
            Action::Unary(op) => self.push(Unary { op, x: inputs[0], out: out() }),
            Action::UnaryBackward(slope) => self.push(UnaryBackward {
                derivative: derivative(slope, inputs[1]),
                dy: inputs[0],
                mode,
                dx: out(),
            }),
            Action::Binary(op) => self.push(Binary { op, a: inputs[0], b: inputs[1], out: out() }),
            Action::Softmax => {
                self.push(Softmax { x: inputs[0], axis: out().rank() - 1, out: out() })
            }
            Action::SoftmaxBackward => self.push(SoftmaxBackward {
                y: inputs[0],
                dy: inputs[1],
                axis: out().rank() - 1,
                mode,
                dx: out(),
            }),
            Action::LogSumExp => {
                self.push(LogSumExp { x: inputs[0], axis: out().rank() - 1, out: out() })
            }
            Action::Norm { eps, centred } => {
                let residual = output(3).map(|sum| Residual { addend: inputs[0], sum });
                let [x, weight, bias] =
                    [0, 1, 2].map(|index| input(index + usize::from(residual.is_some())));
                let x = x.expect("the action has this input");
                self.push(LayerNorm {
                    centred,
                    x,
                    residual,
                    weight,
                    bias,
                    eps,
                    out: out(),
                    rstd: output(1),
                    mean: output(2),
                })
            }
            Action::NormBackward { centred } => self.push(LayerNormBackward {
                x: inputs[0],
                weight: input(1),
                dy: inputs[2],
                rstd: inputs[3],
                mean: input(4).filter(|_| centred),
                bypass: input(4 + usize::from(centred)),
                mode,
                dx: output(0),
                dweight: output(1),
                dbias: output(2),
            }),
            Action::Embedding { .. } => self.push(Encoder {
                tokens: inputs[0],
                positions,
                token_table: inputs[1],
                position_table: input(2),
                out: out(),
            }),
            Action::TableGradient { padding } => self.table_gradient(out(), padding.zip(output(1))),
            Action::PositionGradient => self.encoder_backward(None, output(0)),
            Action::Swiglu => self.push(Swiglu { gate: inputs[0], up: inputs[1], out: out() }),
            Action::SwigluBackward => self.push(SwigluBackward {
                gate: inputs[0],
                up: inputs[1],
                dy: inputs[2],
                mode,
                dgate: output(0),
                dup: output(1),
            }),
            Action::Rope { heads, rotation, inverse } => self.push(Rope {
                x: in_heads(inputs[0], heads),
                positions,
                rotation,
                inverse,
                out: in_heads(out(), heads),
            }),
            Action::Attention(attending) => self.attention(&attending, out(), output(1)),
            Action::AttentionBackward(attending, shares) => {
                self.attention_backward(&attending, shares)
            }
            Action::Scan { scan, streams } => self.scan(scan, streams, out()),
            Action::ScanBackward(scan) => self.scan_backward(scan),
            Action::Fuzzy(own, way) => self.fuzzy(own, way),
            Action::Channels(first) => self.channels(first, out()),
            Action::ChannelsBackward(first) => self.channels_backward(first, out()),
            Action::Dropout { rate, stage } => {
                let (stream, item_offset) = self.stream(stage);
                self.push(Dropout {
                    x: in_memory_order(inputs[0]),
                    rate,
                    stream,
                    item_offset,
                    first: 0,
                    out: in_memory_order(out()),
                })
            }
            Action::Recurrent(ref own) => self.recurrence(own),
            Action::Conv(convolving) => self.conv(&convolving, out()),
            Action::ConvInputGradient(convolving) => {
                self.conv_backward(&convolving, [output(0), None, None])
            }
            Action::ConvWeightGradient(convolving) => {
                self.conv_backward(&convolving, [None, output(0), output(1)])
            }
            Action::Pool(pooling) => self.push(Pool { pooling, x: inputs[0], out: out() }),
            Action::PoolBackward(pooling) => {
                self.push(PoolBackward { pooling, x: input(1), dy: inputs[0], mode, dx: out() })
            }
            Action::ChannelNorm { statistics, eps } => self.push(ChannelNorm {
                statistics,
                x: inputs[0],
                weight: input(1),
                bias: input(2),
                eps,
                running_mean: input(3),
                running_variance: input(4),
                momentum: 1.0,
                out: out(),
                mean: output(1),
                rstd: output(2),
            }),
            Action::ChannelNormBackward(statistics) => self.push(ChannelNormBackward {
                statistics,
                x: inputs[0],
                weight: input(1),
                dy: inputs[2],
                mean: inputs[3],
                rstd: inputs[4],
                mode,
                dx: output(0),
                dweight: output(1),
                dbias: output(2),
            }),
            Action::Cast => {
                // Of a sample and its flattened row, the row can always take the other's shape.
                let shape = if inputs[0].rank() > out().rank() {
                    *inputs[0].shape()
                } else {
                    *out().shape()
                };
                let [src, dst] = [inputs[0], out()]
                    .map(|view| if *view.shape() == shape { view } else { view.reshaped(shape) });
                self.push(Cast { src, dst })
            }
            Action::Scale { inverse } => {
                let b =
                    bindings.storage.loss_factor(inverse).expect("the precision has a loss scale");
                self.push(Binary { op: BinaryOp::Mul, a: inputs[0], b, out: out() })
            }
            Action::ChannelsToEnd { inverse } => {
                let moved = |images: View| images.swapped(1, 2).swapped(2, 3);
                self.push(match inverse {
                    false => Cast { src: moved(inputs[0]), dst: out() },
                    true => Cast { src: inputs[0], dst: moved(out()) },
                })
            }
            Action::Position(at) => {
                self.push(Cast { src: inputs[0].narrowed(1, at..at + 1), dst: out() })
            }
            Action::PositionBackward(at) => {
                self.push(Fill::zeros(out()))?;
                self.push(Cast { src: inputs[0], dst: out().narrowed(1, at..at + 1) })
            }
            Action::Share(sharing) => self.share(sharing, out()),
            Action::Sum => self.sum(out()),
            Action::FoldNorm { eps } => {
                self.fold_norm(eps, input(4), inputs, self.required_outputs())
            }
            Action::LayerRelevance(ruling) => self.layer_relevance(&ruling),
            Action::SoftmaxRelevance => self.softmax_relevance(),
            Action::Loss(Loss::CrossEntropy) => self.push(CrossEntropy {
                rows: Classified {
                    logits: inputs[0],
                    targets: inputs[1],
                    ignore_index: IGNORE_INDEX,
                },
                loss: output(0),
                row_losses: None,
                probabilities: None,
                gradient: output(1),
                gradient_scale,
                counted: output(2),
                correct: output(3),
            }),
            Action::Loss(loss) => {
                let value = Scalar::Real(loss.terms(inputs[0].shape()) as f64);
                self.push(Fill { value, out: output(2).expect("a loss counts its terms") })?;
                if let Some(objective) = loss.objective() {
                    return self.action_loss(objective);
                }
                let kind = if loss == Loss::SquaredError {
                    Pointwise::SquaredError
                } else {
                    Pointwise::BceWithLogits
                };
                let (prediction, target) = (inputs[0], inputs[1].reshaped(*inputs[0].shape()));
                self.push(PointwiseLoss {
                    kind,
                    prediction,
                    target,
                    loss: output(0),
                    gradient: output(1),
                    gradient_scale,
                })
            }
            Action::Store => match (input(0), mode) {
                (Some(src), WriteMode::Overwrite) => self.push(Cast { src, dst: out() }),
                (Some(x), WriteMode::Accumulate) => {
                    self.push(Axpy { alpha: 1.0, factor: None, x, y: out() })
                }
                (None, WriteMode::Overwrite) => self.push(Fill::zeros(out())),
                (None, WriteMode::Accumulate) => Ok(()),
            },
            Action::Custom(..) | Action::CustomBackward(..) | Action::CustomRelevance(..) => {
                unreachable!("it has no ops")
            }
        }
    }

    fn push(&mut self, op: impl Primitive) -> Result {
        self.sequence().push(op)
    }

    fn sequence(&mut self) -> Sequence<'_> {
        Sequence::new(self.bindings.device, self.ops)
    }

    fn required_outputs<const N: usize>(&self) -> [View; N] {
        std::array::from_fn(|index| self.outputs[index].expect("the action requires this output"))
    }

    fn stream(&self, stage: u32) -> (Stream, Option<View>) {
        (Stream::new(self.bindings.storage.seed, stage, 0), Some(self.bindings.dropout_item.view()))
    }

    /// The padding's row gets back what it held before.
    fn table_gradient(&mut self, table: View, padding: Option<(usize, View)>) -> Result {
        let Some((row, saved)) = padding.map(|(row, saved)| (table.slice(row..row + 1), saved))
        else {
            return self.encoder_backward(Some(table), None);
        };
        match self.mode {
            WriteMode::Overwrite => self.push(Fill::zeros(saved))?,
            WriteMode::Accumulate => self.push(Cast { src: row, dst: saved })?,
        }
        self.encoder_backward(Some(table), None)?;
        self.push(Cast { src: saved, dst: row })
    }

    fn encoder_backward(
        &mut self,
        dtoken_table: Option<View>,
        dposition_table: Option<View>,
    ) -> Result {
        let (dy, tokens, mode) = (self.inputs[0], self.inputs[1], self.mode);
        let op =
            EncoderBackward { tokens, positions: None, dy, mode, dtoken_table, dposition_table };
        op.check().and_then(|()| op.lower(&mut self.sequence()))
    }
}

fn rows(view: View) -> View {
    view.as_rows().expect("the rows of a value are evenly spaced")
}

/// A value as it lies, whatever its layout.
fn in_memory_order(view: View) -> View {
    if view.is_packed() { view } else { view.swapped(1, 2).swapped(2, 3) }
}
