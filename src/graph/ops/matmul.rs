//! The product of two values, by the rules of NumPy's `matmul`.

use super::Softmaxed;
use super::prelude::*;
use crate::graph::types::promoted;
use crate::ops::matmul::Gemm;

pub struct Matmul {
    pub a: NodeId,
    pub b: NodeId,
}

impl Operator for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["a": self.a, "b": self.b]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (left, right) = (types.floats("a", self.a)?, types.floats("b", self.b)?);
        let (a, b) = (&left.shape, &right.shape);
        ensure!(
            !a.is_empty() && !b.is_empty(),
            Shape,
            "a has shape {a} and b has shape {b}, expected at least one axis in each"
        );
        let [a_batch, b_batch] = [a, b].map(|own| own.len().saturating_sub(2));
        let (columns, rows) = (a.width(), &b[b_batch]);
        ensure!(
            !columns.differs(rows),
            Shape,
            "a has shape {a} and b has shape {b}: the inner sizes {columns} and {rows} differ"
        );
        let batches =
            [&a[..a_batch], &b[..b_batch]].map(|own| own.iter().cloned().collect::<Shape>());
        let mut shape = batches[0].broadcast(&batches[1]).ok_or_else(|| {
            error!(Shape, "a has shape {a} and b has shape {b}, whose batch axes do not broadcast")
        })?;
        shape.extend(a[a_batch..a.len() - 1].iter().chain(&b[b_batch + 1..]).cloned());
        Ok(Type::new(promoted(left.dtype, right.dtype), shape))
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        let [a, b] = [self.a, self.b].map(|node| types.of(node).shape.len());
        let (batch, is_left) = (a.max(b).saturating_sub(2), operand.name == "a");
        match (if is_left { a } else { b }, is_left) {
            (rank, _) if axis + 2 < rank => Axis::Kept(axis + batch + 2 - rank),
            (rank, true) => Axis::kept_if(axis + 2 == rank, batch),
            (rank, false) => {
                Axis::kept_if(rank > 1 && axis + 1 == rank, batch + usize::from(a > 1))
            }
        }
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let [mut a, mut b] = [self.a, self.b].map(|node| lowering.factor(node));
        if lowering.program.shape(b).len() == 1 {
            b = lowering.unsqueeze(b, 1);
        }
        let (left, right) = (lowering.program.shape(a), lowering.program.shape(b));
        // With one matrix on the right, all rows on the left make one large product.
        if left.len() != 2 && (left.len() == 1 || right.len() == 2) {
            a = lowering.reshape(a, [left.without_last(1).count(), left.width()].into());
        }
        let left = lowering.program.shape(a);
        let batch = left.without_last(2).broadcast(&right.without_last(2)).expect("they broadcast");
        let shape: Dims =
            batch.iter().copied().chain([left[left.len() - 2], right.width()]).collect();
        let y = lowering.program.value(lowering.dtype, shape);
        lowering.record(Product { a, b, y });
        Ok(if shape == lowering.shape { y } else { lowering.reshape(y, lowering.shape) })
    }

    fn stored(&self) -> Kind {
        Kind::Matmul
    }
}

struct Product {
    a: ValueId,
    b: ValueId,
    y: ValueId,
}

impl Product {
    /// The gradient of the left factor, or of the right one.
    fn gradient_of(&self, walk: &mut Walk, is_left: bool, dy: ValueId) -> ValueId {
        let (own, other) = if is_left { (self.a, self.b) } else { (self.b, self.a) };
        let (shape, batch) = (walk.program.shape(own), walk.program.shape(dy).without_last(2));
        let whole: Dims = batch.iter().chain(&shape[shape.len() - 2..]).copied().collect();
        // A factor that was broadcast gets a gradient for each product, and those are added up later.
        let out = match whole == shape {
            true => walk.gradient_like(own),
            false => walk.program.value(walk.program[dy].dtype.computed(), whole),
        };
        let product = instruction!(reads(dy, other), writes(out), |ops| {
            let [a, b] = if is_left { [dy, other.transposed()] } else { [other.transposed(), dy] };
            ops.push(Gemm { math: ops.math, ..Gemm::product(a, b, ops.mode, out) })
        });
        walk.program.push(product.with_pitch(Pitch::Aligned).accumulating());
        out
    }
}

impl Computation for Product {
    fn forward(&self) -> Instruction {
        let Self { a, b, y } = *self;
        let product = instruction!(reads(a, b), writes(y), |ops| {
            ops.push(Gemm { math: ops.math, ..Gemm::product(a, b, WriteMode::Overwrite, y) })
        });
        product.with_pitch(Pitch::Aligned)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        for (factor, is_left) in [(self.b, false), (self.a, true)] {
            let gradient = self.gradient_of(walk, is_left, dy);
            walk.contribute(factor, gradient);
        }
    }

    /// The epsilon rule if one factor is constant. Otherwise each gets half, but under CP-LRP the
    /// weights of an attention count as constants.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let Self { a, b, y } = *self;
        let is_conserving = explainer.policy.method.holds_gates();
        let takes_part = [a, b].map(|factor| {
            let is_attention = is_conserving && explainer.survey.comes_from::<Softmaxed>(factor);
            explainer.walk.program[factor].varies && !is_attention
        });
        if takes_part == [true; 2] || takes_part == [false; 2] {
            let whole = explainer.gradient_with(explainer.policy.stabilizer / 2.0, flow, y);
            let varying =
                [a, b].iter().filter(|&&factor| explainer.walk.program[factor].varies).count();
            let share =
                explainer.walk.program.share(Share::of(whole).scaled(1.0 / varying.max(1) as f64));
            self.gradient(&mut explainer.walk, share);
            return Ok(());
        }
        let dy = explainer.gradient(flow, y);
        let gradient = self.gradient_of(&mut explainer.walk, takes_part[0], dy);
        explainer.walk.contribute(if takes_part[0] { a } else { b }, gradient);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
