//! Arithmetic on the numbers that decide shapes. What is not known at once becomes a calculation,
//! which each plan does for its own sizes.

use super::builder::Source;
use super::call::axis_in;
use super::prelude::*;
use crate::graph::stored::Real;

#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    Fixed(f64),
    Calculated(NodeId),
}

impl Count {
    /// In a new shape, it stands for what the other axes leave.
    pub const REST: Self = Self::Fixed(-1.0);

    pub fn fixed(self) -> Option<f64> {
        if let Self::Fixed(number) = self { Some(number) } else { None }
    }

    pub fn is(self, number: f64) -> bool {
        self == Self::Fixed(number)
    }
}

impl From<f64> for Count {
    fn from(number: f64) -> Self {
        Self::Fixed(number)
    }
}

impl From<usize> for Count {
    fn from(size: usize) -> Self {
        Self::Fixed(size as f64)
    }
}

macro_rules! calculations {
    ($($name:ident: $rule:expr),* $(,)?) => {$(
        pub fn $name(&self, a: impl Into<Count>, b: impl Into<Count>) -> Result<Count> {
            self.calculate($rule, &[a.into(), b.into()])
        }
    )*};
}

impl Builder {
    pub fn calculate(&self, rule: Rule, operands: &[Count]) -> Result<Count> {
        use {BinaryOp::*, Count::Fixed};
        let fixed: Option<Vec<_>> = operands.iter().map(|own| own.fixed()).collect();
        if let Some(number) = fixed.and_then(|fixed| rule.apply(&fixed)) {
            return Ok(Fixed(number));
        }
        match (rule, operands) {
            (Rule::Binary(Add | Sub), &[same, Fixed(0.0)])
            | (Rule::Binary(Add), &[Fixed(0.0), same])
            | (Rule::Binary(Mul | Div) | Rule::Quotient, &[same, Fixed(1.0)])
            | (Rule::Binary(Mul), &[Fixed(1.0), same])
            | (Rule::Choose, &[Fixed(0.0), _, same] | &[Fixed(_), same, _]) => Ok(same),
            (Rule::Choose, &[_, a, b]) if a == b => Ok(a),
            _ => {
                let inputs = operands.iter().map(|&own| self.calculation(own));
                self.add_calculation(rule, inputs.collect::<Result<_>>()?)
                    .map(|own| self.count(own))
            }
        }
    }

    pub(super) fn add_calculation(&self, rule: Rule, inputs: Vec<NodeId>) -> Result<NodeId> {
        let key = serde_json::to_vec(&(rule, &inputs)).expect("it is plain data");
        self.add_once(Some(key), Source::Sizes, Calculation { rule, inputs })
    }

    /// The node that a layer takes for this number.
    pub fn calculation(&self, count: Count) -> Result<NodeId> {
        match count {
            Count::Fixed(number) => self.add_calculation(Rule::Literal(Real(number)), Vec::new()),
            Count::Calculated(node) => Ok(node),
        }
    }

    /// The inverse of [`Self::calculation`].
    pub fn count(&self, calculation: NodeId) -> Count {
        let exact = self.number(Count::Calculated(calculation)).exact();
        exact.map_or(Count::Calculated(calculation), Count::Fixed)
    }

    pub fn number(&self, count: Count) -> Number {
        match count {
            Count::Fixed(number) => Number::Exact(number),
            Count::Calculated(node) => {
                self.state.borrow().graph.number(node).cloned().unwrap_or(Number::Unknown)
            }
        }
    }

    /// Whether the number is that size for every input.
    pub fn is_size(&self, count: Count, dim: &Dim) -> bool {
        self.number(count).dim().is_ok_and(|own| own.equals(dim))
    }

    calculations! {
        sum: Rule::Binary(BinaryOp::Add),
        difference: Rule::Binary(BinaryOp::Sub),
        product: Rule::Binary(BinaryOp::Mul),
        ratio: Rule::Binary(BinaryOp::Div),
        quotient: Rule::Quotient,
        smaller: Rule::Binary(BinaryOp::Min),
        larger: Rule::Binary(BinaryOp::Max),
        are_equal: Rule::Compare(CompareOp::Eq),
        is_less: Rule::Compare(CompareOp::Lt),
    }

    pub fn either(&self, test: Count, a: impl Into<Count>, b: impl Into<Count>) -> Result<Count> {
        self.calculate(Rule::Choose, &[test, a.into(), b.into()])
    }

    pub fn whole(&self, count: Count, rounding: Rounding) -> Result<Count> {
        self.calculate(Rule::Round(rounding), &[count])
    }

    pub fn product_of(&self, counts: &[Count]) -> Result<Count> {
        counts.iter().try_fold(Count::Fixed(1.0), |all, &count| self.product(all, count))
    }

    pub fn size(&self, x: NodeId, axis: usize) -> Result<Count> {
        match self.shape(x).get(axis).and_then(Dim::fixed) {
            Some(size) => Ok(size.into()),
            None => self.add_calculation(Rule::AxisSize(axis), vec![x]).map(Count::Calculated),
        }
    }

    pub fn sizes(&self, x: NodeId) -> Result<Vec<Count>> {
        (0..self.rank(x)).map(|axis| self.size(x, axis)).collect()
    }

    /// For each axis, the entry of `values` whose entry of `axes` names it, or else the default. So
    /// an op can take its axes from an input of the model.
    pub fn for_each_axis(
        &self,
        rank: usize,
        axes: &[Count],
        values: &[Count],
        default: f64,
    ) -> Result<Vec<Count>> {
        let (named, given) = (axes.len(), values.len());
        ensure!(
            named == given && named <= rank,
            Format,
            "there are {given} values for {named} axes, expected one per axis and at most {rank} axes"
        );
        let (mut all, mut seen) = (vec![Count::Fixed(default); rank], Vec::new());
        for (&axis, &value) in axes.iter().zip(values) {
            if let Some(axis) = axis.fixed() {
                let axis = axis_in(axis as i64, rank)?;
                ensure!(!seen.contains(&axis), Format, "axis {axis} is named twice");
                seen.push(axis);
            }
            let axis = self.either(self.is_less(axis, 0.0)?, self.sum(axis, rank)?, axis)?;
            for (position, slot) in all.iter_mut().enumerate() {
                *slot = self.either(self.are_equal(axis, position)?, value, *slot)?;
            }
        }
        Ok(all)
    }

    /// For each axis, whether it is among `axes`.
    pub fn marks(&self, rank: usize, axes: &[Count]) -> Result<Vec<Count>> {
        self.for_each_axis(rank, axes, &vec![Count::Fixed(1.0); axes.len()], 0.0)
    }

    /// The number as a scalar that layers can compute with.
    pub fn value(&self, count: Count, dtype: Dtype) -> Result<NodeId> {
        match count {
            Count::Fixed(number) => self.scalar(dtype, number),
            Count::Calculated(node) => self.cast(node, dtype),
        }
    }

    /// The integers below `count`, along one axis of a rank, with 1 for the other axes.
    pub fn ramp(&self, count: Count, axis: usize, rank: usize) -> Result<NodeId> {
        let mut shape = vec![Count::Fixed(1.0); rank];
        shape[axis] = count;
        // It is not folded, because a causal mask is recognized by its ramps.
        let arange = Arange { count: self.calculation(count)? };
        let key = format!("arange {}", arange.count).into_bytes();
        self.reshape(self.add_once(Some(key), Source::Sizes, arange)?, &shape)
    }
}
