//! What a device ran, and for how long.

use std::fmt::Write;
use std::ops::Range;
use std::time::Instant;

use crate::ops::{Operand, Runnable};

/// These bound the memory of a profile that is left running.
const MAX_CALLS: usize = 1 << 20;
const MAX_ROWS: usize = 4096;

/// All calls of one op on operands of the same shapes.
pub struct Row {
    pub op: String,
    pub operands: String,
    pub calls: u64,
    pub seconds: f64,
    pub flops: f64,
    pub bytes: f64,
}

pub struct Call {
    pub row: usize,
    /// In seconds since the profile began.
    pub span: Range<f64>,
}

pub struct Profile {
    start: Instant,
    pub seconds: f64,
    pub rows: Vec<Row>,
    pub calls: Vec<Call>,
    /// Indices of the rows: by name while it runs, and then the slowest first.
    pub order: Vec<usize>,
}

impl Profile {
    pub(super) fn new() -> Self {
        let (rows, calls, order) = Default::default();
        Self { start: Instant::now(), seconds: 0.0, rows, calls, order }
    }

    pub(super) fn record(&mut self, op: &dyn Runnable, span: Range<Instant>) {
        let (mut operands, mut bytes) = (String::new(), 0.0);
        op.visit_operands(&mut |operand| bytes += describe(operand, &mut operands));
        if self.rows.len() >= MAX_ROWS && self.find(op.name(), &operands).is_err() {
            operands = "of other shapes".into();
        }
        let index = self.find(op.name(), &operands).unwrap_or_else(|place| {
            self.order.insert(place, self.rows.len());
            let op = op.name().into();
            self.rows.push(Row { op, operands, calls: 0, seconds: 0.0, flops: 0.0, bytes: 0.0 });
            self.order[place]
        });
        let [start, end] = [span.start, span.end].map(|at| (at - self.start).as_secs_f64());
        let row = &mut self.rows[index];
        row.calls += 1;
        row.seconds += end - start;
        row.flops += op.arithmetic();
        row.bytes += bytes;
        if self.calls.len() < MAX_CALLS && self.calls.try_reserve(1).is_ok() {
            self.calls.push(Call { row: index, span: start..end });
        }
    }

    /// The row, or else its place in the order.
    fn find(&self, op: &str, operands: &str) -> Result<usize, usize> {
        let key = |index: &usize| (&*self.rows[*index].op, &*self.rows[*index].operands);
        self.order.binary_search_by_key(&(op, operands), key).map(|place| self.order[place])
    }

    pub(super) fn ended(mut self) -> Self {
        self.seconds = self.start.elapsed().as_secs_f64();
        let mut order = Vec::new();
        for (index, row) in self.rows.iter().enumerate() {
            let is_slower = |other: &usize| self.rows[*other].seconds >= row.seconds;
            order.insert(order.partition_point(is_slower), index);
        }
        Self { order, ..self }
    }
}

/// Appends the operand to the text, and gives its bytes, of which a repeated one counts once.
fn describe(operand: &Operand, text: &mut String) -> f64 {
    let Some(view) = operand.view() else { return 0.0 };
    let comma = if text.is_empty() { "" } else { ", " };
    let _ = write!(text, "{comma}{} {}{}", operand.name(), view.dtype(), view.shape());
    view.bytes().min(view.addresses().len()) as f64
}
