//! A rule on a dense layer or a convolution: a modified forward pass, a stabilized divide, the input's
//! gradient, and a multiplication.

use super::rule::{Branch, Rule, RuleKind, Slopes, Source, Term, WHOLE};
use super::{Apportion, Gate};
use crate::base::{Dims, Result, Scalar};
use crate::memory::View;
use crate::ops::conv::{Conv, ConvBackward, ConvTransposed};
use crate::ops::elementwise::{Fill, UnaryOp};
use crate::ops::matmul::Gemm;
use crate::ops::matmul::MathMode;
use crate::ops::window::Window;
use crate::ops::{Sequence, WriteMode};

#[derive(Clone, Copy)]
pub enum LinearMap {
    /// Over the last axis, of operands whose other axes make even rows.
    Dense,
    Conv {
        window: Window,
        groups: usize,
    },
    ConvTransposed {
        window: Window,
        groups: usize,
    },
}

impl LinearMap {
    /// Whether a batch norm after it scales the first axis of its weight, given its result's shape.
    pub fn can_fold_norm(&self, y: &Dims) -> bool {
        match self {
            Self::Dense => y.len() == 2,
            Self::Conv { .. } => true,
            Self::ConvTransposed { .. } => false,
        }
    }

    pub fn forward(
        &self,
        (ops, math): (&mut Sequence, MathMode),
        [x, weight]: [View; 2],
        bias: Option<View>,
        mode: WriteMode,
        out: View,
    ) -> Result {
        match *self {
            Self::Dense => ops.push(Gemm {
                bias,
                math,
                ..Gemm::product(rows(x), weight.transposed(), mode, rows(out))
            }),
            Self::Conv { window, groups } => ops.push(Conv {
                forms: None,
                math,
                x,
                weight,
                window,
                groups,
                scale: None,
                bias,
                residual: (mode == WriteMode::Accumulate).then_some(out),
                activation: UnaryOp::Identity,
                out,
            }),
            Self::ConvTransposed { window, groups } => {
                ConvTransposed { x, weight, forms: None, bias, window, groups, mode, math, out }
                    .lower(ops)
            }
        }
    }

    /// `x` only gives the shape.
    fn backward(
        &self,
        (ops, math): (&mut Sequence, MathMode),
        [x, weight, dy]: [View; 3],
        dx: View,
    ) -> Result {
        let mode = WriteMode::Overwrite;
        match *self {
            Self::Dense => {
                ops.push(Gemm { math, ..Gemm::product(rows(dy), weight, mode, rows(dx)) })
            }
            Self::Conv { window, groups } => ops.push(ConvBackward {
                through_relu: false,
                forms: None,
                math,
                x,
                weight,
                window,
                groups,
                dy,
                mode,
                dx: Some(dx),
                dweight: None,
                dbias: None,
            }),
            Self::ConvTransposed { window, groups } => {
                Self::Conv { window, groups }.forward((ops, math), [dy, weight], None, mode, dx)
            }
        }
    }
}

fn rows(view: View) -> View {
    view.as_rows().expect("the rows are even")
}

/// Space that the rule overwrites.
pub struct Scratch {
    pub like_input: View,
    /// Only where [`Scratch::holds_weight`].
    pub like_weight: Option<View>,
    pub like_bias: View,
    pub like_output: View,
}

impl Scratch {
    pub fn holds_weight(rule: &Rule, is_scaled: bool) -> bool {
        is_scaled || rule.kind != RuleKind::Epsilon
    }
}

/// The operands have been checked, and all but the bounds have one dtype.
pub struct LayerRelevance {
    pub map: LinearMap,
    pub math: MathMode,
    pub rule: Rule,
    pub x: View,
    pub is_nonnegative: bool,
    pub weight: View,
    /// For each output, from a batch norm that is folded in. The bias already has it.
    pub scale: Option<View>,
    pub bias: Option<View>,
    /// The layer's output, where the rule reads it.
    pub output: Option<View>,
    /// For the box.
    pub bounds: Option<[View; 2]>,
    pub relevance: View,
    pub scratch: Scratch,
    pub out: View,
}

impl LayerRelevance {
    pub fn lower(&self, ops: &mut Sequence) -> Result {
        let mut lowering = Lowering { op: self, ops, weight: None, mode: WriteMode::Overwrite };
        if self.rule.kind == RuleKind::Gamma && !self.rule.ignores_bias {
            return lowering.gamma();
        }
        for branch in self.rule.branches(self.is_nonnegative) {
            let divisor = lowering.denominator(&branch)?;
            lowering.ops.push(Apportion {
                slopes: [branch.share; 2],
                gate: branch.gate,
                gating: self.output.filter(|_| branch.gate != Gate::None),
                ..Apportion::of(self.relevance, self.scratch.like_output)
                    .over(divisor, self.rule.eps)
            })?;
            // The last term's weight is still in the scratch.
            branch.terms.iter().rev().try_for_each(|term| lowering.distribute(term))?;
        }
        Ok(())
    }

    /// The term's stand-in for the input, into `out`.
    fn source(&self, source: Source, out: View) -> Apportion {
        match source {
            Source::Part(slopes) => Apportion { slopes, ..Apportion::of(self.x, out) },
            Source::FromBound(which) => Apportion {
                offset: Some(self.bounds.expect("the box has bounds")[which]),
                ..Apportion::of(self.x, out)
            },
            Source::Ones => unreachable!("ones are filled in"),
        }
    }
}

struct Lowering<'a, 'b> {
    op: &'a LayerRelevance,
    ops: &'a mut Sequence<'b>,
    /// Which part of the weight the scratch holds.
    weight: Option<Slopes>,
    /// Of the next write to the result.
    mode: WriteMode,
}

impl Lowering<'_, '_> {
    /// The gamma rule favours the terms that have the sign of their sum `y`. Those add up to
    /// `(y + sign(y) a) / 2`, where `a` is the sum of all terms' magnitudes. So three products do the
    /// work of the eight that the terms of each sign would take:
    ///
    /// `t = relevance / (g a + (1 + g) |y|)`, with `g = gamma / 2`
    ///
    /// `out = g |x| (t |W|) + (1 + g) x (sign(y) t W)`
    fn gamma(&mut self) -> Result {
        let LayerRelevance { map, rule, x, bias, output, relevance, ref scratch, .. } = *self.op;
        let (y, shares) = (output.expect("the rule reads the output"), scratch.like_output);
        let (half, magnitude) = (rule.gamma / 2.0, |scale: f64| [scale, -scale]);
        let of_magnitudes = Term { source: Source::Part(magnitude(half)), weight: magnitude(1.0) };
        let of_values = Term { source: Source::Part([1.0 + half; 2]), weight: WHOLE };

        if let Some(bias) = bias {
            self.ops.push(Apportion {
                slopes: magnitude(half),
                ..Apportion::of(bias, scratch.like_bias)
            })?;
        }
        self.ops
            .push(Apportion { slopes: magnitude(half), ..Apportion::of(x, scratch.like_input) })?;
        let operands = [scratch.like_input, self.weight(&of_magnitudes)?];
        map.forward(
            (self.ops, self.op.math),
            operands,
            bias.and(Some(scratch.like_bias)),
            WriteMode::Overwrite,
            shares,
        )?;
        let mode = WriteMode::Accumulate;
        self.ops.push(Apportion {
            slopes: magnitude(1.0 + half),
            mode,
            ..Apportion::of(y, shares)
        })?;
        self.ops.push(Apportion::of(relevance, shares).over(shares, rule.eps))?;

        // Where `y` is 0, so is its sign, and neither term passes anything on.
        let times_sign = Apportion {
            slopes: magnitude(1.0),
            ..Apportion::of(y, shares).over(y, 0.0).times(shares)
        };
        self.ops.push(times_sign)?;
        self.distribute(&of_values)?;
        self.ops.push(times_sign)?;
        self.distribute(&of_magnitudes)
    }

    fn denominator(&mut self, branch: &Branch) -> Result<View> {
        let LayerRelevance { map, rule, x, bias, output, ref scratch, .. } = *self.op;
        if rule.kind == RuleKind::Epsilon && rule.reads_output() {
            return Ok(output.expect("the rule reads the output"));
        }
        let mut modified_bias = None;
        if let Some((bias, slopes)) = bias.zip(branch.bias) {
            self.ops.push(Apportion { slopes, ..Apportion::of(bias, scratch.like_bias) })?;
            modified_bias = Some(scratch.like_bias);
        }
        for (term, mode) in branch.terms.iter().zip([WriteMode::Overwrite, WriteMode::Accumulate]) {
            let mut input = scratch.like_input;
            match term.source {
                Source::Part(WHOLE) => input = x,
                Source::Ones => self.ops.push(ones(input))?,
                source => self.ops.push(self.op.source(source, input))?,
            }
            let weight = self.weight(term)?;
            map.forward(
                (self.ops, self.op.math),
                [input, weight],
                modified_bias.take(),
                mode,
                scratch.like_output,
            )?;
        }
        Ok(scratch.like_output)
    }

    fn distribute(&mut self, term: &Term) -> Result {
        let LayerRelevance { map, x, out, ref scratch, .. } = *self.op;
        let operands = [x, self.weight(term)?, scratch.like_output];
        if term.source == Source::Ones {
            return map.backward((self.ops, self.op.math), operands, out);
        }
        map.backward((self.ops, self.op.math), operands, scratch.like_input)?;
        let mode = std::mem::replace(&mut self.mode, WriteMode::Accumulate);
        self.ops
            .push(Apportion { mode, ..self.op.source(term.source, out).times(scratch.like_input) })
    }

    fn weight(&mut self, term: &Term) -> Result<View> {
        let LayerRelevance { weight, scale, ref scratch, .. } = *self.op;
        let is_unchanged = term.weight == WHOLE && term.source != Source::Ones && scale.is_none();
        let Some(modified) = scratch.like_weight.filter(|_| !is_unchanged) else {
            return Ok(weight);
        };
        if self.weight.replace(term.weight) == Some(term.weight) {
            return Ok(modified);
        }
        let along_outputs = |scale: View| {
            scale.reshaped(Dims::from_iter(vec![1; weight.rank()]).with(0, scale.count()))
        };
        match term.source {
            Source::Ones => self.ops.push(ones(modified))?,
            _ => self.ops.push(Apportion {
                factor: scale.map(along_outputs),
                slopes: term.weight,
                ..Apportion::of(weight, modified)
            })?,
        }
        Ok(modified)
    }
}

fn ones(out: View) -> Fill {
    Fill { value: Scalar::Integer(1), out }
}
