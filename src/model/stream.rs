//! Sequences that go through a model in pieces.

use std::sync::Arc;

use super::{Model, Needs};
use crate::base::{Context, Dtype, Result, ensure, error, reserve};
use crate::device::Device;
use crate::graph::{Batch, Cache, Graph, Pass, Runner};
use crate::memory::Tensor;
use crate::ops::elementwise::Fill;

/// What a model remembers of the pieces so far.
pub struct Stream {
    device: Arc<Device>,
    /// The most positions that attention has room for.
    capacity: usize,
    used: usize,
    /// A piece has failed halfway, and some layers may remember it.
    is_spoilt: bool,
    /// Made with the first plan, which knows their sizes.
    memory: Option<Remembered>,
    /// All that changes from piece to piece, for one upload: `used`, the positions, and perhaps tokens.
    cursor: Tensor,
    host_cursor: Vec<i64>,
}

struct Remembered {
    keys_and_values: Tensor,
    /// Of the recurrences.
    state: Tensor,
    batch: usize,
}

impl Stream {
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Self> {
        Ok(Self {
            device: Arc::clone(device),
            capacity,
            used: 0,
            is_spoilt: false,
            memory: None,
            cursor: device.tensor(Dtype::I64, [0])?,
            host_cursor: Vec::new(),
        })
    }

    pub fn length(&self) -> usize {
        self.used
    }

    pub fn is_full(&self) -> bool {
        self.used == self.capacity
    }

    pub fn reset(&mut self) -> Result {
        (self.used, self.is_spoilt) = (0, false);
        self.memory.iter().try_for_each(|memory| self.device.run(Fill::zeros(memory.state.view())))
    }

    /// Uploads where the next `len` positions lie, and returns the tokens as a batch of one.
    pub(super) fn aim(&mut self, len: usize, tokens: &[i32]) -> Result<Tensor> {
        let count = 1 + len + tokens.len();
        if self.cursor.count() < count {
            self.cursor = self.device.tensor(Dtype::I64, [count])?;
        }
        let positions = self.used as i64..(self.used + len) as i64;
        self.host_cursor.clear();
        reserve(&mut self.host_cursor, count)?;
        self.host_cursor.push(positions.end);
        self.host_cursor.extend(positions.chain(tokens.iter().map(|&token| i64::from(token))));
        self.device.write(&self.cursor.slice(0..count), &self.host_cursor)?;
        Ok(self
            .cursor
            .map(|cursor| cursor.slice(1 + len..count).reshaped([1, tokens.len()].into())))
    }

    /// Counts the piece that was aimed at as fed, and gives the memory for the runner's prepared plan.
    pub(super) fn advance(
        &mut self,
        graph: &Graph,
        runner: &Runner,
        [batch, len]: [usize; 2],
    ) -> Result<Cache> {
        let ((width, state_len), dtype) = (runner.remembered(), graph.cache_dtype());
        ensure!(
            width == 0 || batch == 1,
            Unsupported,
            "the batch has {batch} sequences, but attention is fed one at a time"
        );
        ensure!(
            width == 0 || self.used + len <= self.capacity,
            Shape,
            "attention would see {} positions, past the state's max_length of {}",
            self.used + len,
            self.capacity
        );
        let fits = |memory: &Remembered| {
            let Remembered { keys_and_values, state, .. } = memory;
            (keys_and_values.dtype(), keys_and_values.shape()[0]) == (dtype, width)
                && (state.count(), memory.batch) == (state_len, batch)
        };
        if !self.memory.as_ref().is_some_and(fits) {
            ensure!(
                self.used == 0,
                State,
                "the earlier pieces had another batch size, model or precision"
            );
            self.memory = Some(Remembered {
                keys_and_values: self
                    .device
                    .tensor(dtype, [width, self.capacity])
                    .within("the cache")?,
                state: self.device.tensor(dtype.computed(), [state_len]).within("the state")?,
                batch,
            });
        }
        let Remembered { keys_and_values, state, .. } = self.memory.as_ref().expect("it was made");
        self.used += len;
        Ok(Cache {
            memory: keys_and_values.reshaped([keys_and_values.count()].into()),
            capacity: self.capacity,
            used: self.cursor.at(0),
            positions: self.cursor.slice(1..1 + len),
            state: state.clone(),
        })
    }
}

impl Model {
    /// [`Self::predict`] for the next piece of each sequence.
    pub fn feed(&self, stream: &mut Stream, inputs: &[Tensor], outputs: &[Tensor]) -> Result {
        let batch = Batch { inputs, targets: &[] };
        ensure!(
            stream.device.id() == self.device.id(),
            WrongDevice,
            "state belongs to another device"
        );
        ensure!(!stream.is_spoilt, State, "a piece has failed, so the state must be reset");
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            graph.require_stepwise()?;
            let rows = batch.check(graph, self.device.id())?;
            let len = piece_length(graph, inputs, stream.used)?;
            memory.runner.prepare(graph, Pass::Feed, batch)?;
            memory.runner.check_outputs(outputs)?;
            stream.aim(len, &[])?;
            let cache = stream.advance(graph, &memory.runner, [rows, len])?;
            let fed = memory.runner.feed(&memory.storage, batch, &cache, outputs);
            fed.inspect_err(|_| {
                // Before the first piece there was nothing to lose.
                stream.is_spoilt = stream.used > len || stream.reset().is_err();
            })
        })
    }
}

fn piece_length(graph: &Graph, inputs: &[Tensor], used: usize) -> Result<usize> {
    let mut length = None;
    for (input, own) in
        inputs.iter().zip(graph.input_operators()).filter(|(_, own)| own.is_sequence())
    {
        let most = own.max_length.unwrap_or(usize::MAX);
        let (len, first) = (input.shape()[1], *length.get_or_insert(input.shape()[1]));
        ensure!(len == first, Shape, "one input has the length {first}, and another {len}");
        ensure!(
            used + len <= most,
            Shape,
            "the sequence would have {} tokens, past the model's context of {most}",
            used + len
        );
    }
    length.ok_or_else(|| {
        error!(Unsupported, "the model has no input of tokens or sequences to feed in pieces")
    })
}
