//! Finds the elements of a small node without running the model. Exporters compute shapes with
//! ordinary ops on small tensors, and this turns those into numbers and calculations.

use std::rc::Rc;

use super::prelude::*;
use super::tensor::Stored;
use crate::graph::{MAX_DECIDING_ELEMENTS, Node};

/// In row-major order.
pub type Known = Rc<[Count]>;

/// The longest chain of ops from an input to a shape.
const MAX_DEPTH: usize = 64;
/// Up to here, f64 holds every integer.
const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

/// The indices of all elements, in row-major order.
fn indices(shape: Dims) -> impl Iterator<Item = Dims> {
    (0..shape.count()).map(move |mut flat| {
        let mut index = shape;
        for slot in index.iter_mut().rev() {
            (flat, *slot) = (flat / *slot, flat % *slot);
        }
        index
    })
}

struct Array {
    shape: Dims,
    elements: Known,
}

impl Array {
    /// The index may be that of a larger shape, to which this one broadcasts.
    fn at(&self, index: &[usize]) -> Count {
        let own = index[index.len() - self.shape.len()..].iter().zip(self.shape.iter());
        self.elements[own.fold(0, |flat, (&at, &size)| flat * size + at % size)]
    }
}

impl Builder {
    /// The elements of a node that decides a shape. `name` is what the op calls it.
    pub fn deciding(&self, name: &str, node: NodeId) -> Result<Vec<Count>> {
        self.known(node, MAX_DEPTH)?.map(|known| known.to_vec()).ok_or_else(|| {
            error!(
                Unsupported,
                "the result's shape depends on {name}, which is computed from data; only \
                 constants, sizes and inputs of up to {MAX_DECIDING_ELEMENTS} elements can determine a shape"
            )
        })
    }

    /// A constant in the node's place, if its elements are known and a kernel would give the same.
    pub(super) fn folded(&self, node: NodeId) -> Result<NodeId> {
        let (dtype, operands) = (self.dtype(node), self.node(node).inputs);
        let (Some(shape), Some(known)) = (self.fixed_shape(node), self.known(node, 2)?) else {
            return Ok(node);
        };
        let is_exact = |dtype: Dtype, number: f64| {
            dtype.integer_range().is_none_or(|(least, most)| {
                number.abs() <= EXACT_INTEGERS && (least..=most).contains(&(number as i128))
            })
        };
        let has_exact_operands = operands.iter().filter_map(|&own| self.stored(own)).all(|own| {
            own.numbers().is_ok_and(|mut all| all.all(|number| is_exact(own.dtype, number)))
        });
        let numbers = known.iter().map(|own| own.fixed().filter(|&own| is_exact(dtype, own)));
        match numbers.collect::<Option<Vec<_>>>() {
            // A constant of floats has the model's dtype.
            Some(numbers) if has_exact_operands && (dtype == self.floats || !dtype.is_float()) => {
                self.constant(&Stored::of_numbers(dtype, shape, numbers)?)
            }
            _ => Ok(node),
        }
    }

    fn known(&self, id: NodeId, depth: usize) -> Result<Option<Known>> {
        if let Some(known) = self.state.borrow().known.get(&id) {
            return Ok(known.clone());
        }
        let is_small = |shape: &Dims| shape.count() <= MAX_DECIDING_ELEMENTS;
        let Some(shape) = self.fixed_shape(id).filter(|own| depth > 0 && is_small(own)) else {
            return Ok(None);
        };
        let node = self.node(id);
        let known: Option<Known> = if let Some(stored) = self.stored(id) {
            Some(stored.numbers()?.map(Count::Fixed).collect())
        } else if shape.count() == 0 {
            Some([].into())
        } else if node.operator_as::<Calculation>().is_some() {
            Some([self.count(id)].into())
        } else if node.operator_as::<Input>().is_some() {
            let element = |at| self.add_calculation(Rule::InputElement(at), vec![id]);
            let elements = (0..shape.count()).map(|at| element(at).map(Count::Calculated));
            Some(elements.collect::<Result<_>>()?)
        } else {
            let mut operands = Vec::new();
            for &input in &node.inputs {
                let Some(elements) = self.known(input, depth - 1)? else { return Ok(None) };
                operands.push(Array { shape: self.shape(input).usual(), elements });
            }
            let elements = indices(shape).enumerate();
            let elements =
                elements.map(|(flat, index)| self.element(&node, &operands, flat, index));
            elements.collect::<Result<_>>()?
        };
        self.state.borrow_mut().known.insert(id, known.clone());
        Ok(known)
    }

    /// One element of a node whose operands are known, unless its layer is not followed here.
    fn element(
        &self,
        node: &Node,
        operands: &[Array],
        flat: usize,
        mut index: Dims,
    ) -> Result<Option<Count>> {
        let (Some(x), dtype) = (operands.first(), node.result.dtype) else { return Ok(None) };
        let axis_of = |axis: i32| x.shape.axis(axis);
        let all = || operands.iter().map(|own| own.at(&index)).collect::<Vec<_>>();
        let element = if node.operator_as::<Reshape>().is_some() {
            return Ok(Some(x.elements[flat]));
        } else if node.operator_as::<Expand>().is_some() {
            return Ok(Some(x.at(&index)));
        } else if node.operator_as::<Arange>().is_some() {
            return Ok(Some(flat.into()));
        } else if let Some(slice) = node.operator_as::<Slice>() {
            let axis = axis_of(slice.axis)?;
            let first = slice.positions(x.shape[axis]).0 as i64;
            index[axis] = (first + index[axis] as i64 * slice.step) as usize;
            return Ok(Some(x.at(&index)));
        } else if let Some(Transpose { axes, .. }) = node.operator_as() {
            let moved = axes.iter().zip(index.iter());
            let own = moved.fold(index, |own, (&axis, &at)| own.with(axis as usize, at));
            return Ok(Some(x.at(&own)));
        } else if let Some(&Concat { axis, .. }) = node.operator_as() {
            let axis = axis_of(axis)?;
            for part in operands {
                match index[axis].checked_sub(part.shape[axis]) {
                    Some(rest) => index[axis] = rest,
                    None => return Ok(Some(part.at(&index))),
                }
            }
            return Ok(None);
        } else if let Some(&Gather { axis, .. }) = node.operator_as() {
            let (axis, rank) = (axis_of(axis)?, operands[1].shape.len());
            let (size, position) = (x.shape[axis] as f64, operands[1].at(&index[..axis + rank]));
            let position = position.fixed().filter(|own| (-size..size).contains(own));
            return Ok(position.map(|position| {
                let at = [position.rem_euclid(size) as usize];
                x.at(&[&index[..axis], &at, &index[axis + rank..]].concat())
            }));
        } else if node.operator_as::<Choice>().is_some() {
            return self.calculate(Rule::Choose, &all()).map(Some);
        } else if let Some(&Comparison { op, .. }) = node.operator_as() {
            return self.calculate(Rule::Compare(op), &all()).map(Some);
        } else if let Some(&Arithmetic { op, .. }) = node.operator_as() {
            let divides_integers = op == BinaryOp::Div && !dtype.is_float();
            self.calculate(
                if divides_integers { Rule::Quotient } else { Rule::Binary(op) },
                &all(),
            )?
        } else if let Some(&Round { rounding, .. }) = node.operator_as() {
            self.whole(x.elements[flat], rounding)?
        } else if let Some(&Convert { x: source, .. }) = node.operator_as() {
            match dtype {
                Dtype::Bool => {
                    self.calculate(Rule::Compare(CompareOp::Ne), &[x.elements[flat], 0.0.into()])?
                }
                Dtype::F32 | Dtype::F64 => x.elements[flat],
                Dtype::I32 | Dtype::I64 if !self.dtype(source).is_float() => x.elements[flat],
                Dtype::I32 | Dtype::I64 => self.whole(x.elements[flat], Rounding::TowardZero)?,
                _ => return Ok(None),
            }
        } else if let Some(&Activation { function, .. }) = node.operator_as() {
            let x = x.elements[flat];
            match function {
                Function::Unary(UnaryOp::Neg) => self.product(x, -1.0)?,
                Function::Unary(UnaryOp::Abs) => self.larger(x, self.difference(0.0, x)?)?,
                Function::Unary(UnaryOp::Relu) => self.larger(x, 0.0)?,
                Function::Unary(UnaryOp::Sqrt) if x.fixed().is_some() => {
                    x.fixed().map_or(x, |x| x.sqrt().into())
                }
                Function::Clip(low, high) => self.smaller(self.larger(x, low)?, high)?,
                _ => return Ok(None),
            }
        } else if let Some(&Reduction { op, .. }) = node.operator_as() {
            let (op, start) = match op {
                _ if node.result.shape.usual().count() != 1 => return Ok(None),
                ReduceOp::Sum => (BinaryOp::Add, 0.0),
                ReduceOp::Prod => (BinaryOp::Mul, 1.0),
                ReduceOp::Min => (BinaryOp::Min, f64::INFINITY),
                ReduceOp::Max => (BinaryOp::Max, f64::NEG_INFINITY),
                _ => return Ok(None),
            };
            let fold = |all, &next| self.calculate(Rule::Binary(op), &[all, next]);
            x.elements.iter().try_fold(start.into(), fold)?
        } else {
            return Ok(None);
        };
        Ok(match dtype {
            Dtype::F32 => Some(self.calculate(Rule::Single, &[element])?),
            Dtype::F64 | Dtype::I32 | Dtype::I64 | Dtype::Bool => Some(element),
            _ => None,
        })
    }
}
