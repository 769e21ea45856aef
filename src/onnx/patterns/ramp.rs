//! Follows integers that are a linear function of their position, as those are from which exporters
//! compute a causal mask.

use std::collections::HashMap;

use crate::base::MAX_RANK;
use crate::onnx::builder::Source;
use crate::onnx::prelude::*;
use crate::onnx::views::are_equal;

const MAX_DEPTH: usize = 40;

/// An element is `start` plus each of its indices times that axis's slope.
#[derive(Clone, Copy)]
pub struct Ramp {
    pub start: Count,
    /// From the last axis to the first. An axis of 1 has the slope 0.
    pub slopes: [f64; MAX_RANK],
}

impl Ramp {
    fn flat(start: impl Into<Count>) -> Self {
        Self { start: start.into(), slopes: [0.0; MAX_RANK] }
    }

    /// The number that all elements are, if there is one.
    pub fn uniform(&self) -> Option<f64> {
        self.start.fixed().filter(|_| self.slopes == [0.0; MAX_RANK])
    }

    pub fn is_never_negative(&self) -> bool {
        self.start.fixed().is_some_and(|start| start >= 0.0)
            && self.slopes.iter().all(|&own| own >= 0.0)
    }
}

#[derive(Default)]
pub struct Ramps {
    found: HashMap<NodeId, Option<Ramp>>,
    /// For the results of GatherND that are single elements: the data, and the indices for each of its axes.
    pub lookups: HashMap<NodeId, (NodeId, Vec<NodeId>)>,
}

impl Builder {
    pub(super) fn ramp_in(&self, node: NodeId) -> Option<Ramp> {
        self.follow(node, MAX_DEPTH)
    }

    /// `a + factor * b`.
    pub(super) fn add_ramps(&self, a: Ramp, factor: f64, b: Ramp) -> Option<Ramp> {
        let start = self.sum(a.start, self.product(b.start, factor).ok()?).ok()?;
        Some(Ramp {
            start,
            slopes: std::array::from_fn(|axis| a.slopes[axis] + factor * b.slopes[axis]),
        })
    }

    fn follow(&self, node: NodeId, depth: usize) -> Option<Ramp> {
        if let Some(&found) = self.state.borrow().ramps.found.get(&node) {
            return found;
        }
        let is_wide = matches!(self.dtype(node), Dtype::Bool | Dtype::I32 | Dtype::I64);
        let depth =
            depth.checked_sub(1).filter(|_| is_wide && self.source(node) <= Source::Sizes)?;
        let mut found = self.derive(node, &|operand| self.follow(operand, depth));
        for (from_end, _) in self.shape(node).iter().rev().enumerate().filter(|(_, dim)| dim.is(1))
        {
            found.iter_mut().for_each(|ramp| ramp.slopes[from_end] = 0.0);
        }
        self.state.borrow_mut().ramps.found.insert(node, found);
        found
    }

    fn derive(&self, id: NodeId, of: &dyn Fn(NodeId) -> Option<Ramp>) -> Option<Ramp> {
        let (node, shape) = (self.node(id), self.shape(id));
        let from_end = |axis: i32| shape.len() - 1 - axis as usize;
        let shifted = |x: NodeId, axis: i32, first: Option<f64>| {
            let (own, first) = (of(x)?, first.filter(|&first| first >= 0.0)?);
            self.add_ramps(own, own.slopes[from_end(axis)], Ramp::flat(first))
        };
        let lookup = self.state.borrow().ramps.lookups.get(&id).cloned();
        if let Some((x, indices)) = lookup {
            let data = of(x)?;
            return indices.iter().rev().zip(data.slopes).try_fold(
                Ramp::flat(data.start),
                |all, (&index, slope)| {
                    self.add_ramps(all, slope, of(index).filter(Ramp::is_never_negative)?)
                },
            );
        } else if self.stored(id).is_some() {
            return self.stored_ramp(id);
        } else if self.fixed_shape(id).is_some_and(|own| own.count() == 1)
            && let Ok(known) = self.deciding("", id)
        {
            return Some(Ramp::flat(known[0]));
        }
        if node.operator_as::<Arange>().is_some() {
            Some(Ramp {
                slopes: std::array::from_fn(|axis| f64::from(axis == 0)),
                ..Ramp::flat(0.0)
            })
        } else if let Some(&Expand { x, .. }) = node.operator_as() {
            of(x)
        } else if let Some(&Convert { x, dtype }) = node.operator_as() {
            of(x).filter(|_| dtype.size() >= self.dtype(x).size())
        } else if let Some(&Reshape { x, .. }) = node.operator_as() {
            let long = |shape: &Shape| -> (Vec<usize>, Vec<Dim>) {
                shape.iter().rev().cloned().enumerate().filter(|(_, dim)| !dim.is(1)).unzip()
            };
            let (own, (old_axes, old), (new_axes, new)) =
                (of(x)?, long(&self.shape(x)), long(&shape));
            let mut moved = Ramp::flat(own.start);
            new_axes
                .into_iter()
                .zip(old_axes)
                .for_each(|(new, old)| moved.slopes[new] = own.slopes[old]);
            (are_equal(&old, &new)
                || [old.len(), new.len()] == [1; 2]
                || own.slopes == [0.0; MAX_RANK])
                .then_some(moved)
        } else if let Some(&Arithmetic { op: op @ (BinaryOp::Add | BinaryOp::Sub), a, b, .. }) =
            node.operator_as()
        {
            self.add_ramps(of(a)?, if op == BinaryOp::Add { 1.0 } else { -1.0 }, of(b)?)
        } else if let Some(&Comparison { op, a, b }) = node.operator_as() {
            let difference = self.add_ramps(of(a)?, -1.0, of(b)?)?;
            match (op, difference.uniform()) {
                (_, Some(number)) => Rule::Compare(op).apply(&[number, 0.0]).map(Ramp::flat),
                (CompareOp::Ge, _) => difference.is_never_negative().then(|| Ramp::flat(1.0)),
                _ => None,
            }
        } else if let Some(&CumulativeSum { x, .. }) = node.operator_as() {
            of(x).filter(|own| own.uniform() == Some(0.0))
        } else if let Some(&Slice { x, axis, start, step: 1, .. }) = node.operator_as() {
            shifted(x, axis, Some(start as f64))
        } else if let Some(&Crop { x, axis, bounds: [start, _, step] }) = node.operator_as() {
            shifted(x, axis, self.count(start).fixed().filter(|_| self.count(step).is(1.0)))
        } else if let (Some(&Concat { axis, .. }), &[first, rest]) =
            (node.operator_as(), &node.inputs[..])
        {
            // One position in front of a ramp, which continues it.
            let (front, rest) =
                (of(first).filter(|_| self.shape(first)[axis as usize].is(1))?, of(rest)?);
            let whole = self.add_ramps(rest, -rest.slopes[from_end(axis)], Ramp::flat(1.0))?;
            let fits = (0..MAX_RANK)
                .all(|own| own == from_end(axis) || front.slopes[own] == whole.slopes[own]);
            (fits && front.start == whole.start).then_some(whole)
        } else {
            None
        }
    }

    fn stored_ramp(&self, node: NodeId) -> Option<Ramp> {
        let stored = self.stored(node)?;
        let (numbers, shape) = (stored.numbers().ok()?, stored.shape);
        let (start, mut stride) = (numbers.clone().next()?, 1);
        let mut ramp = Ramp::flat(start);
        for (slope, &size) in ramp.slopes.iter_mut().zip(shape.iter().rev()) {
            *slope = numbers.clone().nth(stride).map_or(0.0, |next| next - start);
            stride *= size;
        }
        let expected = |mut flat: usize| {
            ramp.slopes.iter().zip(shape.iter().rev()).fold(start, |sum, (slope, &size)| {
                let index = flat % size;
                flat /= size;
                sum + slope * index as f64
            })
        };
        numbers.enumerate().all(|(flat, number)| number == expected(flat)).then_some(ramp)
    }
}
