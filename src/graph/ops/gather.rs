//! Picks positions of an axis by their indices.

use super::prelude::*;
use crate::base::reserve;
use crate::ops::elementwise::Fill;
use crate::ops::index::{GatherRows, ScatterRows};

/// The axes of the indices take the place of the axis. A negative index counts from the end.
pub struct Gather {
    pub x: NodeId,
    pub indices: NodeId,
    pub axis: i32,
}

impl Operator for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "indices": self.indices]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, indices) = (types.of(self.x), types.integers("indices", self.indices)?);
        let axis = x.shape.axis(self.axis)?;
        let dims = x.shape[..axis].iter().chain(indices.shape.iter()).chain(&x.shape[axis + 1..]);
        Ok(x.resized(dims.cloned().collect()))
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        let own = types.of(self.x).shape.axis(self.axis).unwrap_or_default();
        match operand.name {
            "indices" => Axis::Kept(own + axis),
            _ if axis <= own => Axis::kept_if(axis < own, axis),
            _ => Axis::Kept(axis - 1 + types.of(self.indices).shape.len()),
        }
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, given) = (lowering.value(self.x), lowering.value(self.indices));
        let (program, mut indices) = (&mut lowering.program, given);
        let axis = program.shape(x).axis(self.axis)?;
        if !matches!(program[given].dtype, Dtype::U8 | Dtype::U64) {
            // One that is out of range stays as it is, for the message.
            let size = program.shape(x)[axis] as f64;
            let [zero, size] = [0.0, size].map(|number| program.number(number, Dtype::I64));
            let wide = program.cast(given, Dtype::I64);
            let wrapped = program.binary(BinaryOp::Add, wide, size);
            let is_negative = program.compare(CompareOp::Lt, wide, zero);
            let fits = program.compare(CompareOp::Ge, wrapped, zero);
            let wraps = program.binary(BinaryOp::Min, is_negative, fits);
            indices = program.choose(wraps, wrapped, wide);
        }
        let is_table = axis == 0 && !program[x].varies && program[x].dtype.is_float();
        let y = lowering.gather(x, axis, indices, lowering.shape);
        let y = if lowering.dtype.is_float() { lowering.cast(y, lowering.dtype) } else { y };
        if is_table {
            lowering.note_lookup(y, given, None);
        }
        Ok(y)
    }

    fn stored(&self) -> Kind {
        Kind::Gather { axis: self.axis }
    }
}

impl Lowering<'_> {
    fn gather(&mut self, x: ValueId, axis: usize, indices: ValueId, shape: Dims) -> ValueId {
        let (dtype, index_rank) = (self.program[x].dtype, self.program.shape(indices).len());
        let y = match index_rank {
            1 => self.program.resized_like(x, dtype, shape),
            _ => self.program.value(dtype, shape),
        };
        self.record(Gathered { x, indices, axis, y })
    }

    /// Gathers positions that are known when the plan is compiled.
    pub fn pick(
        &mut self,
        x: ValueId,
        axis: usize,
        positions: impl ExactSizeIterator<Item = i64>,
    ) -> Result<ValueId> {
        let (count, mut table) = (positions.len(), Vec::new());
        reserve(&mut table, count)?;
        table.extend(positions);
        let indices = self.program.table(Dtype::I64, [count].into(), &table)?;
        Ok(self.gather(x, axis, indices, self.program.shape(x).with(axis, count)))
    }
}

struct Gathered {
    x: ValueId,
    indices: ValueId,
    axis: usize,
    y: ValueId,
}

/// The view with `count` axes from `first` on moved to the front.
fn leading(view: &View, first: usize, count: usize) -> View {
    let order: Dims =
        (first..first + count).chain(0..first).chain(first + count..view.rank()).collect();
    view.part(0, view.layout().permuted(&order))
}

impl Computation for Gathered {
    fn forward(&self) -> Instruction {
        let Self { x, indices, axis, y } = *self;
        instruction!(reads(x, indices), writes(y), |ops| {
            let (table, out) = (leading(&x, axis, 1), leading(&y, axis, indices.rank()));
            ops.push(GatherRows { table, indices, out })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { indices, axis, .. } = *self;
        walk.derive(self.x, |dx| {
            let scatter = instruction!(reads(dy, indices), writes(dx), |ops| {
                if ops.mode == WriteMode::Overwrite {
                    ops.push(Fill::zeros(dx))?;
                }
                let (rows, table) = (leading(&dy, axis, indices.rank()), leading(&dx, axis, 1));
                ops.push(ScatterRows {
                    rows,
                    indices,
                    are_distinct: false,
                    mode: WriteMode::Accumulate,
                    table,
                })
            });
            scatter.accumulating()
        });
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        self.gradient(&mut explainer.walk, flow);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
