//! How many updates each parameter has had, which Adam's bias correction needs. A frozen parameter
//! misses updates, so its count falls behind the optimizer's.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The counts are recorded only when the set of trained parameters changes. In between, every
/// trained parameter gains as many updates as the optimizer does.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StepCounts {
    /// The optimizer's number of updates when the spans were recorded.
    recorded_at: u64,
    /// They cover the flat vector in order. There are none before the first step.
    spans: Vec<Span>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Span {
    range: Range<usize>,
    steps: u64,
    is_trained: bool,
}

impl StepCounts {
    /// From consecutive ranges, each with the updates that it has had out of the optimizer's `now`.
    pub fn new(now: u64, counts: impl Iterator<Item = (Range<usize>, u64)>) -> Self {
        let spans = counts.map(|(range, steps)| Span { range, steps, is_trained: false }).collect();
        Self { recorded_at: now, spans }
    }

    /// Whether an optimizer with `now` updates on `count` parameters can have these counts.
    pub fn fits(&self, now: u64, count: usize) -> bool {
        let end = self.spans.iter().try_fold(0, |end, Span { range, steps, .. }| {
            (range.start == end && range.end >= end && *steps <= self.recorded_at)
                .then_some(range.end)
        });
        self.recorded_at <= now && (self.spans.is_empty() || end == Some(count))
    }

    /// The ranges that are being trained, each with its number of updates.
    pub fn trained(&self, now: u64) -> impl Iterator<Item = (Range<usize>, u64)> {
        let spans = self.spans.iter().filter(|span| span.is_trained);
        spans.map(move |span| (span.range.clone(), span.steps + (now - self.recorded_at)))
    }

    /// Whether the trained ranges are exactly these, of which no two are adjacent.
    pub fn trains(&self, ranges: impl Iterator<Item = Range<usize>>) -> bool {
        let runs = self.spans.chunk_by(|a, b| a.is_trained == b.is_trained);
        let runs = runs.filter(|run| run[0].is_trained);
        runs.map(|run| run[0].range.start..run[run.len() - 1].range.end).eq(ranges)
    }

    /// Records the counts, and trains these ascending ranges of `count` parameters from now on.
    pub fn train(&mut self, now: u64, count: usize, ranges: impl Iterator<Item = Range<usize>>) {
        let mut earlier = std::mem::take(&mut self.spans);
        if earlier.is_empty() {
            earlier.push(Span { range: 0..count, steps: 0, is_trained: true });
        }
        let mut ranges = ranges.peekable();
        for Span { range: mut rest, steps, is_trained } in earlier {
            let steps = steps + if is_trained { now - self.recorded_at } else { 0 };
            while !rest.is_empty() {
                while ranges.next_if(|range| range.end <= rest.start).is_some() {}
                let next = ranges.peek().cloned().unwrap_or(count..count);
                let is_trained = next.start <= rest.start;
                let end = rest.end.min(if is_trained { next.end } else { next.start });
                self.push(Span { range: rest.start..end, steps, is_trained });
                rest.start = end;
            }
        }
        self.recorded_at = now;
    }

    fn push(&mut self, span: Span) {
        match self.spans.last_mut() {
            Some(last) if (last.steps, last.is_trained) == (span.steps, span.is_trained) => {
                last.range.end = span.range.end;
            }
            _ => self.spans.push(span),
        }
    }
}
