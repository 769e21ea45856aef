//! The embedding of tokens, and of their positions.

use super::prelude::*;
use super::quantized::QuantizedWeight;
use crate::graph::Pass;
use crate::graph::program::Emitter;
use crate::ops::Op;
use crate::ops::elementwise::{Cast, Fill};
use crate::ops::index::{Encoder, EncoderBackward};

pub struct Embedding {
    pub tokens: NodeId,
    pub table: NodeId,
    pub positions: Option<NodeId>,
    /// The token whose row gets no gradient.
    pub padding: Option<usize>,
}

impl Operator for Embedding {
    fn name(&self) -> &'static str {
        "embedding"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["tokens": self.tokens, "the table": self.table, "the table of positions": self.positions]
    }

    fn role(&self) -> Role {
        Role::Language
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (tokens, table) = (
            types.integers("tokens", self.tokens)?.shape,
            types.floats("the table", self.table)?.shape,
        );
        ensure!(table.len() == 2, Shape, "the table has shape {table}, expected [rows, channels]");
        ensure!(tokens.len() == 2, Shape, "tokens has shape {tokens}, expected [batch, length]");
        let (rows, row) = (table[0].usual(), self.padding.unwrap_or(0));
        ensure!(row < rows, Argument, "the padding token is {row}, but the table has {rows} rows");
        if let Some(positions) = self.positions {
            let rows = types
                .of(positions)
                .shape
                .first()
                .map_or(0, |rows| rows.usual().max(tokens[1].usual()));
            types.expect("the table of positions", positions, [rows.into(), table[1].clone()])?;
        }
        Ok(Type::new(types.dtype, [&tokens[0], &tokens[1], &table[1]].map(Dim::clone)))
    }

    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        match operand.name {
            "tokens" if self.positions.is_some() => Axis::of_sequence(axis, true),
            name => Axis::kept_if(name == "tokens", axis),
        }
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let tokens = lowering.value(self.tokens);
        let ((indices, table), padding) = match QuantizedWeight::of(lowering, self.table) {
            Some(table) => (table.rows_for(lowering, tokens)?, None),
            None => ((tokens, lowering.factor(self.table)), self.padding),
        };
        let (positions, y) =
            (self.positions.map(|positions| lowering.factor(positions)), lowering.result());
        let embedded = Embedded { tokens: indices, table, positions, padding, y };
        lowering.record(embedded);
        // The positions keep their share of the relevance, as a bias does.
        let share = (lowering.pass == Pass::Explain && positions.is_some()).then(|| {
            let y = lowering.program.like(y);
            lowering.program.push(Embedded { positions: None, y, ..embedded }.forward());
            y
        });
        lowering.note_lookup(y, tokens, share);
        Ok(y)
    }

    fn stored(&self) -> Kind {
        Kind::Embedding { padding: self.padding }
    }
}

#[derive(Clone, Copy)]
struct Embedded {
    tokens: ValueId,
    table: ValueId,
    positions: Option<ValueId>,
    padding: Option<usize>,
    y: ValueId,
}

fn backward(ops: &mut Emitter, [tokens, dy]: [View; 2], tables: [Option<View>; 2]) -> Result {
    let [dtoken_table, dposition_table] = tables;
    let op = EncoderBackward {
        tokens,
        positions: None,
        dy,
        mode: ops.mode,
        dtoken_table,
        dposition_table,
    };
    op.check().and_then(|()| op.lower(&mut ops.sequence()))
}

impl Computation for Embedded {
    fn forward(&self) -> Instruction {
        let Self { tokens, table, positions: position_table, y, .. } = *self;
        instruction!(reads(tokens, table, position_table), writes(y), |ops| {
            let positions = position_table.and(ops.positions());
            ops.push(Encoder { tokens, positions, token_table: table, position_table, out: y })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { tokens, table, padding, .. } = *self;
        if let Some(positions) = self.positions {
            walk.derive(positions, |out| {
                instruction!(reads(dy, tokens), writes(out), |ops| backward(
                    ops,
                    [tokens, dy],
                    [None, Some(out)]
                ))
                .accumulating()
            });
        }
        let (dtable, program) = (walk.gradient_like(table), &mut *walk.program);
        let saved =
            padding.map(|_| program.value(program[dtable].dtype, program.shape(table).with(0, 1)));
        let scatter = instruction!(reads(dy, tokens), writes(dtable, saved), |ops| {
            // The padding's row gets back what it held before.
            let kept = padding.map(|row| dtable.slice(row..row + 1)).zip(saved);
            match (kept, ops.mode) {
                (Some((_, saved)), WriteMode::Overwrite) => ops.push(Fill::zeros(saved))?,
                (Some((row, saved)), WriteMode::Accumulate) => {
                    ops.push(Cast { src: row, dst: saved })?
                }
                (None, _) => {}
            }
            backward(ops, [tokens, dy], [Some(dtable), None])?;
            kept.map_or(Ok(()), |(row, saved)| ops.push(Cast { src: saved, dst: row }))
        });
        program.push(scatter.accumulating());
        walk.contribute(table, dtable);
    }

    /// The explainer gives tokens that vary their relevance by itself, and no others get any.
    fn relevance(&self, _: &mut Explainer, _: ValueId) -> Result {
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
