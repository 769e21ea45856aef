//! Adds the layers that only rearrange elements. Neighbouring ones merge or cancel, so that a pattern
//! can undo the reshapes around it, and leave the graph that a person would have built.

use super::prelude::*;
use crate::base::MAX_RANK;
use crate::graph::stored::Size;

/// A slice up to here goes to the end.
pub const END: f64 = i64::MAX as f64;

impl Builder {
    fn new_size(&self, count: Count, own: Option<&Dim>) -> Result<Size> {
        Ok(match count {
            Count::Fixed(-1.0) => Size::Rest,
            Count::Fixed(size @ 1.0..END) => Size::Number(size as usize),
            _ if own.is_some_and(|own| self.is_size(count, own)) => Size::Same,
            _ => Size::Calculated(self.calculation(count)?),
        })
    }

    pub fn reshape(&self, x: NodeId, sizes: &[Count]) -> Result<NodeId> {
        let rank = sizes.len();
        ensure!(rank <= MAX_RANK, Unsupported, "the rank is {rank}, expected at most {MAX_RANK}");
        let x = self.view(x, |earlier: &Reshape| earlier.x).unwrap_or(x);
        let own = self.shape(x);
        let shape =
            sizes.iter().enumerate().map(|(axis, &size)| self.new_size(size, own.get(axis)));
        let y = self.add(Reshape { x, shape: shape.collect::<Result<_>>()? })?;
        if are_equal(&self.shape(y), &own) {
            return Ok(x);
        }
        Ok(self.batched_transpose(x, &self.shape(y))?.unwrap_or(y))
    }

    /// PyTorch transposes the keys of an attention as one list of matrices, between two reshapes.
    fn batched_transpose(&self, x: NodeId, shape: &Shape) -> Result<Option<NodeId>> {
        let inner = self.view(x, |own: &Transpose| (own.axes == [0, 2, 1]).then_some(own.x));
        let Some(list) = inner.flatten() else { return Ok(None) };
        let Some(source) = self.view(list, |own: &Reshape| own.x) else { return Ok(None) };
        let (mut swapped, rank) = (self.shape(source), self.rank(source));
        if rank < 3 || !are_equal(&swapped[rank - 2..], &self.shape(list)[1..]) {
            return Ok(None);
        }
        swapped.swap(rank - 2, rank - 1);
        are_equal(&swapped, shape).then(|| self.swap_last_axes(source)).transpose()
    }

    pub fn flat(&self, x: NodeId) -> Result<NodeId> {
        self.reshape(x, &[self.product_of(&self.sizes(x)?)?])
    }

    /// Puts these sizes in the place of some axes.
    pub fn replace_axes(
        &self,
        x: NodeId,
        axes: std::ops::Range<usize>,
        sizes: &[Count],
    ) -> Result<NodeId> {
        let mut all = self.sizes(x)?;
        ensure!(axes.end <= all.len(), Format, "the shape {} has too few axes", self.shape(x));
        all.splice(axes, sizes.iter().copied());
        self.reshape(x, &all)
    }

    pub fn unsqueeze(&self, x: NodeId, axis: usize) -> Result<NodeId> {
        self.replace_axes(x, axis..axis, &[1.0.into()])
    }

    /// Drops the axes of 1 that are marked, of which there are `count`.
    pub fn squeeze(&self, x: NodeId, marks: &[Count], count: usize) -> Result<NodeId> {
        let (mut kept, mut position) = (vec![Count::Fixed(1.0); marks.len() - count], 0.0.into());
        for (&is_dropped, size) in marks.iter().zip(self.sizes(x)?) {
            for (index, slot) in kept.iter_mut().enumerate() {
                let if_kept = self.either(self.are_equal(position, index)?, size, *slot)?;
                *slot = self.either(is_dropped, *slot, if_kept)?;
            }
            position = self.sum(position, self.difference(1.0, is_dropped)?)?;
        }
        self.reshape(x, &kept)
    }

    /// A vector as a value of that rank, in which it lies along the axis.
    pub fn along(&self, vector: NodeId, axis: usize, rank: usize) -> Result<NodeId> {
        ensure!(axis < rank, Format, "axis {axis} is out of range for a rank of {rank}");
        let mut sizes = vec![Count::Fixed(1.0); rank - axis];
        sizes[0] = self.product_of(&self.sizes(vector)?)?;
        self.reshape(vector, &sizes)
    }

    pub fn transpose(&self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        let plain =
            self.add(Transpose { x, axes: axes.iter().map(|&own| own as i32).collect() })?;
        let merged = self.view(x, |earlier: &Transpose| {
            (earlier.x, axes.iter().map(|&axis| earlier.axes[axis] as usize).collect::<Vec<_>>())
        });
        match merged {
            _ if axes.is_sorted() => Ok(x),
            Some((x, axes)) => self.transpose(x, &axes),
            None => Ok(plain),
        }
    }

    pub fn swap_last_axes(&self, x: NodeId) -> Result<NodeId> {
        let rank = self.rank(x);
        ensure!(
            rank >= 2,
            Format,
            "the input has shape {}, expected at least 2 axes",
            self.shape(x)
        );
        self.move_axis(x, rank - 2, rank - 1)
    }

    pub fn move_axis(&self, x: NodeId, from: usize, to: usize) -> Result<NodeId> {
        let mut axes: Vec<_> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        axes.insert(to.min(axes.len()), from);
        self.transpose(x, &axes)
    }

    /// Broadcasts `x` and the shape against each other.
    pub fn expand(&self, x: NodeId, sizes: &[Count]) -> Result<NodeId> {
        let (own, rank) = (self.shape(x), self.rank(x).max(sizes.len()));
        let size = |axis: usize| {
            let wanted = (axis + sizes.len()).checked_sub(rank).map_or(1.0.into(), |at| sizes[at]);
            let Some(at) = (axis + own.len()).checked_sub(rank) else {
                return self.new_size(wanted, None);
            };
            let may_be_one = wanted.fixed().is_none() && !own[at].is(1);
            match wanted {
                _ if wanted.is(1.0) || self.is_size(wanted, &own[at]) => Ok(Size::Same),
                _ if may_be_one && own[at].fixed().is_some() => Ok(Size::Same),
                _ if may_be_one => {
                    let is_one = self.are_equal(wanted, 1.0)?;
                    self.new_size(self.either(is_one, self.size(x, at)?, wanted)?, None)
                }
                _ => self.new_size(wanted, None),
            }
        };
        let shape = (0..rank).map(size).collect::<Result<Vec<_>>>()?;
        if shape.iter().all(|size| *size == Size::Same) {
            Ok(x)
        } else {
            self.add(Expand { x, shape })
        }
    }

    pub fn slice(&self, x: NodeId, axis: usize, bounds: [Count; 3]) -> Result<NodeId> {
        let (dim, axis) = (self.shape(x).get(axis).cloned().unwrap_or(Dim::unknown()), axis as i32);
        let [start, end, step] = bounds;
        let reaches_end = self.is_size(end, &dim)
            || end.fixed().is_some_and(|end| end >= dim.fixed().map_or(END, |size| size as f64));
        match bounds.map(Count::fixed) {
            _ if start.is(0.0) && reaches_end && step.is(1.0) => Ok(x),
            [Some(start), Some(end), Some(step)] => {
                self.add(Slice { x, axis, start: start as i64, end: end as i64, step: step as i64 })
            }
            _ => {
                let [start, end, step] = bounds.map(|bound| self.calculation(bound));
                self.add(Crop { x, axis, bounds: [start?, end?, step?] })
            }
        }
    }

    pub fn part(
        &self,
        x: NodeId,
        axis: usize,
        start: impl Into<Count>,
        end: impl Into<Count>,
    ) -> Result<NodeId> {
        self.slice(x, axis, [start.into(), end.into(), 1.0.into()])
    }

    /// One position of an axis, which is dropped.
    pub fn select(&self, x: NodeId, axis: usize, position: usize) -> Result<NodeId> {
        let is_stack = |own: &Concat| {
            own.axis == axis as i32 && own.inputs.iter().all(|&part| self.shape(part)[axis].is(1))
        };
        let stacked = self
            .view(x, |own: &Concat| own.inputs.get(position).copied().filter(|_| is_stack(own)));
        let part =
            stacked.flatten().map_or_else(|| self.part(x, axis, position, position + 1), Ok)?;
        self.replace_axes(self.cast(part, self.dtype(x))?, axis..axis + 1, &[])
    }

    pub fn concat(&self, inputs: Vec<NodeId>, axis: usize) -> Result<NodeId> {
        if let [only] = inputs[..] {
            Ok(only)
        } else {
            self.add(Concat { inputs, axis: axis as i32 })
        }
    }

    pub fn gather(&self, x: NodeId, indices: NodeId, axis: usize) -> Result<NodeId> {
        self.add(Gather { x, indices, axis: axis as i32 })
    }

    /// A negative amount cuts the axis instead.
    pub fn pad(
        &self,
        x: NodeId,
        axis: usize,
        [before, after]: [Count; 2],
        (mode, value): (PadMode, f64),
    ) -> Result<NodeId> {
        let cut = |x: NodeId| {
            let start = self.larger(self.difference(0.0, before)?, 0.0)?;
            self.part(x, axis, start, self.either(self.is_less(after, 0.0)?, after, END)?)
        };
        let extend = |x: NodeId| match [self.larger(before, 0.0)?, self.larger(after, 0.0)?] {
            [Count::Fixed(0.0), Count::Fixed(0.0)] => Ok(x),
            [before, after] => {
                let amounts = [self.calculation(before)?, self.calculation(after)?];
                self.add(Extend { x, axis, amounts, mode, value })
            }
        };
        // A cut may reach into the constant padding of the other side, but is not reflected.
        if mode == PadMode::Constant { cut(extend(x)?) } else { extend(cut(x)?) }
    }
}

/// Whether two shapes are equal for every input.
pub fn are_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.equals(b))
}
