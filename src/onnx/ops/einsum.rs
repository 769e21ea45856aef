//! Matrix products.

use super::{MANY, ops};
use crate::onnx::prelude::*;

ops! { |b, call|
    "Einsum"(MANY) => einsum(b, call),
    "Gemm"(3) => gemm(b, call),
    "MatMul"(2) => b.matmul(call.input(0)?, call.input(1)?),
}

fn gemm(b: &Builder, call: &Call) -> Result<NodeId> {
    let factor = |input: usize, name: &str| {
        if call.flag(name, false)? {
            b.swap_last_axes(call.input(input)?)
        } else {
            call.input(input)
        }
    };
    let product = b.matmul(factor(0, "transA")?, factor(1, "transB")?)?;
    let scaled = |x: NodeId, by: f64| if by == 1.0 { Ok(x) } else { b.times(b.as_floats(x)?, by) };
    let (product, beta) = (scaled(product, call.float("alpha", 1.0)?)?, call.float("beta", 1.0)?);
    call.optional(2)
        .filter(|_| beta != 0.0)
        .map_or(Ok(product), |term| b.plus(product, scaled(term, beta)?))
}

/// A value with a label for each axis. The axes of an ellipsis have the labels 0, 1 and so on, from the last.
struct Labelled {
    node: NodeId,
    labels: Vec<u8>,
}

fn labels_of(term: &str, ellipsis: impl FnOnce(usize) -> usize) -> Result<Vec<u8>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let letters = before.bytes().chain(after.bytes());
    ensure!(
        letters.clone().all(|own| own.is_ascii_alphabetic()),
        Format,
        "the equation's term {term:?} is not valid, expected letters"
    );
    let hidden = if term.contains("...") { ellipsis(letters.count()) } else { 0 };
    Ok(before.bytes().chain((0..hidden as u8).rev()).chain(after.bytes()).collect())
}

impl Labelled {
    fn axes(&self, labels: &[u8]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    /// Takes the diagonal of a label that comes twice, and sums over the labels that are not needed.
    fn reduced(mut self, b: &Builder, is_needed: impl Fn(u8) -> bool) -> Result<Self> {
        for axis in (0..self.labels.len()).rev() {
            let (label, rank) = (self.labels[axis], self.labels.len());
            if let Some(first) = self.labels[..axis].iter().position(|&own| own == label) {
                let [rows, columns] =
                    [first, axis].map(|own| b.ramp(b.size(self.node, own)?, own, rank));
                self.node = b.choose(b.compare(CompareOp::Eq, rows?, columns?)?, self.node, 0.0)?;
            } else if is_needed(label) {
                continue;
            }
            self.node =
                b.replace_axes(b.reduce(ReduceOp::Sum, self.node, &[axis])?, axis..axis + 1, &[])?;
            self.labels.remove(axis);
        }
        Ok(self)
    }

    /// A batch of matrices, with the sizes of their rows' labels and of their columns'.
    fn as_matrices(
        &self,
        b: &Builder,
        [batch, rows, columns]: [&[u8]; 3],
    ) -> Result<(NodeId, [Vec<Count>; 2])> {
        let node = b.transpose(self.node, &self.axes(&[batch, rows, columns].concat()))?;
        let sizes = b.sizes(node)?;
        let (rows, columns) = sizes[batch.len()..].split_at(rows.len());
        let matrix = [b.product_of(rows)?, b.product_of(columns)?];
        Ok((
            b.replace_axes(node, batch.len()..sizes.len(), &matrix)?,
            [rows.to_vec(), columns.to_vec()],
        ))
    }

    fn times(self, b: &Builder, other: Self, is_needed: impl Fn(u8) -> bool) -> Result<Self> {
        let left = self.reduced(b, |label| is_needed(label) || other.labels.contains(&label))?;
        let right = other.reduced(b, |label| is_needed(label) || left.labels.contains(&label))?;
        let (shared, rows): (Vec<_>, Vec<_>) =
            left.labels.iter().partition(|own| right.labels.contains(own));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.iter().partition(|&&own| is_needed(own));
        let columns: Vec<_> =
            right.labels.iter().copied().filter(|own| !shared.contains(own)).collect();
        let (x, [row_sizes, _]) = left.as_matrices(b, [&batch, &rows, &summed])?;
        let (y, [_, column_sizes]) = right.as_matrices(b, [&batch, &summed, &columns])?;
        let node = b.replace_axes(
            b.matmul(x, y)?,
            batch.len()..batch.len() + 2,
            &[row_sizes, column_sizes].concat(),
        )?;
        Ok(Self { node, labels: [batch, rows, columns].concat() })
    }
}

fn einsum(b: &Builder, call: &Call) -> Result<NodeId> {
    let (equation, inputs) = (call.text("equation", "")?.replace(' ', ""), call.all_inputs()?);
    let (terms, result) = equation
        .split_once("->")
        .map_or((&*equation, None), |(terms, result)| (terms, Some(result)));
    ensure!(
        terms.split(',').count() == inputs.len(),
        Format,
        "the equation does not have a term for each input"
    );
    let mut operands = Vec::new();
    for (term, &node) in terms.split(',').zip(&inputs) {
        let labels = labels_of(term, |named| b.rank(node).saturating_sub(named))?;
        ensure!(
            labels.len() == b.rank(node),
            Format,
            "the term {term:?} does not match the rank of shape {}",
            b.shape(node)
        );
        operands.push(Labelled { node, labels });
    }
    let all: Vec<_> = operands.iter().flat_map(|own| own.labels.clone()).collect();
    let hidden =
        all.iter().filter(|own| !own.is_ascii_alphabetic()).max().map_or(0, |&last| last + 1);
    let is_single = |label: &u8| all.iter().filter(|&own| own == label).count() == 1;
    let implicit = (0..hidden).rev().chain((b'A'..=b'z').filter(is_single));
    let result =
        result.map_or_else(|| Ok(implicit.collect()), |term| labels_of(term, |_| hidden.into()))?;

    let mut product = operands.remove(0);
    while !operands.is_empty() {
        let next = operands.remove(0);
        let is_needed = |label| {
            result.contains(&label) || operands.iter().any(|own| own.labels.contains(&label))
        };
        product = product.times(b, next, is_needed)?;
    }
    let product = product.reduced(b, |label| result.contains(&label))?;
    let axes = product.axes(&result);
    ensure!(
        axes.len() == result.len(),
        Format,
        "the equation's result has a label that no input has"
    );
    b.cast(b.transpose(product.node, &axes)?, b.dtype(inputs[0]))
}
