//! Runs one piece of some of a stream's sequences through a model.

use std::cell::Cell;
use std::ops::Range;

use super::Stream;
use crate::base::{Dtype, Layout, Result, ensure, error, reserve};
use crate::graph::{Batch, Cache, Graph, Pass};
use crate::memory::Tensor;
use crate::model::generate::Language;
use crate::model::{Memory, Model, Needs};

/// The tokens of a prompt that go through the model together, which bounds the activations.
pub const PROMPT_PIECE: usize = 256;

impl Stream {
    /// Makes the cursor large enough for a piece, and returns the place of the piece's tokens in it.
    fn token_place(&mut self, [batch, len]: [usize; 2]) -> Result<Tensor> {
        let count = batch + 3 * batch * len;
        if self.cursor.count() < count {
            self.cursor = self.device.tensor(Dtype::I64, [count])?;
        }
        Ok(self
            .cursor
            .map(|all| all.slice(count - batch * len..count).reshaped([batch, len].into())))
    }

    /// Uploads where the next `len` positions of these slots lie, and as many of their waiting tokens.
    fn aim(&mut self, active: Range<usize>, len: usize) -> Result<Cache> {
        let ends = self.sequences[active.clone()].iter().map(|own| own.computed + len);
        self.reserve(ends.max().unwrap_or(0))?;
        let (batch, capacity) = (active.len(), self.slots().capacity());
        self.token_place([batch, len])?;
        let (sequences, host) = (&self.sequences[active.clone()], &mut self.host_cursor);
        host.clear();
        reserve(host, batch + 3 * batch * len)?;
        host.extend(sequences.iter().map(|own| (own.computed + len) as i64));
        for pitch in [0, capacity] {
            for (slot, own) in active.clone().zip(sequences) {
                host.extend(
                    (own.computed..own.computed + len).map(|at| (slot * pitch + at) as i64),
                );
            }
        }
        for own in sequences {
            host.extend(own.waiting().iter().take(len).map(|&token| i64::from(token)));
        }
        self.device.write(&self.cursor.slice(0..host.len()), host)?;

        let [positions, places] = [batch, batch + batch * len].map(|start| {
            self.cursor.slice(start..start + batch * len).reshaped([batch, len].into())
        });
        Ok(Cache {
            keys_and_values: self.slots().flat_keys_and_values(),
            states: self.slots().states.clone(),
            slots: self.slots().count(),
            capacity,
            active,
            used: self.cursor.slice(0..batch),
            positions,
            places,
        })
    }

    /// Records the outcome of a run. Keys and values past a sequence's length do no harm, so a run that
    /// fails only spoils recurrent states.
    fn advance(&mut self, cache: &Cache, outcome: Result<usize>) -> Result {
        let is_spoilt = outcome.is_err() && self.has_recurrence();
        for sequence in &mut self.sequences[cache.active.clone()] {
            sequence.computed += outcome.as_ref().unwrap_or(&0);
            sequence.is_spoilt = is_spoilt;
        }
        outcome.map(drop)
    }
}

/// What a run of tokens does beside filling the cache.
pub struct Decoding<'a> {
    /// For the logits that follow each sequence's last token. It may be empty.
    pub logits: &'a [Tensor],
    /// Queues the ops that follow the model's.
    pub then: &'a dyn Fn() -> Result,
    pub stops: &'a dyn Fn() -> bool,
}

impl Model {
    /// [`Self::predict`] for the next piece of each sequence.
    pub fn feed(&self, stream: &mut Stream, inputs: &[Tensor], outputs: &[Tensor]) -> Result {
        let batch = Batch { inputs, targets: &[] };
        stream.check_device(&self.device)?;
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            graph.require_stepwise()?;
            let rows = batch.check(graph, self.device.id())?;
            let len = piece_length(graph, inputs, stream.length())?;
            let last = last_logits(graph, outputs);
            let (pass, outputs) = match &last {
                Some(last) => (Pass::Decode, std::slice::from_ref(last)),
                None => (Pass::Feed, outputs),
            };
            ensure!(
                len > 0 || pass == Pass::Feed,
                Shape,
                "the chunk is empty, so it has no last position"
            );
            memory.runner.prepare(graph, pass, batch)?;
            memory.runner.check_outputs(outputs)?;
            let (end, limit) =
                (stream.length() + len, stream.limit_for(memory.runner.cache_parts()));
            ensure!(
                end <= limit,
                Shape,
                "attention would see {end} positions, more than the state's max_length of {limit}"
            );
            stream.arrange(memory.runner.cache_parts(), graph.cache_dtype(), rows)?;
            for slot in 0..rows {
                stream.go_back(slot, usize::MAX)?;
                while let len @ 1.. = stream.sequences[slot].waiting().len().min(PROMPT_PIECE) {
                    let decoding = Decoding { logits: &[], then: &|| Ok(()), stops: &|| false };
                    decode(graph, memory, stream, (slot..slot + 1, len), decoding)?;
                    memory.runner.prepare(graph, pass, batch)?;
                }
            }

            let cache = stream.aim(0..rows, len)?;
            let fed = memory.runner.feed(&memory.storage, batch, &cache, outputs, &|| false);
            stream.advance(&cache, fed.map(|()| len))?;
            for sequence in &mut stream.sequences {
                sequence.unknown = sequence.computed;
                sequence.tokens.clear();
            }
            Ok(())
        })
    }

    /// Computes so many waiting tokens of each of the slots. Returns false if it was stopped first, and
    /// then the tokens still wait.
    pub(in crate::model) fn decode(
        &self,
        stream: &mut Stream,
        piece: (Range<usize>, usize),
        decoding: Decoding,
    ) -> Result<bool> {
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::SameParameters)?;
            decode(graph, memory, stream, piece, decoding)
        })
    }

    /// Readies the stream for generating that many sequences from prompts of that length. Returns the most
    /// positions that it takes, and what tells this model as it is now from any other.
    pub(in crate::model) fn open(
        &self,
        stream: &mut Stream,
        [count, len]: [usize; 2],
    ) -> Result<(usize, [u64; 2])> {
        stream.check_device(&self.device)?;
        let inputs = &[stream.token_place([1, len])?];
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            memory.runner.prepare(graph, Pass::Decode, Batch { inputs, targets: &[] })?;
            let parts = memory.runner.cache_parts();
            stream.arrange(parts, graph.cache_dtype(), count)?;
            Ok((stream.limit_for(parts), [memory.edition, memory.storage.weights.version()]))
        })
    }
}

fn decode(
    graph: &Graph,
    memory: &mut Memory,
    stream: &mut Stream,
    (active, len): (Range<usize>, usize),
    Decoding { logits, then, stops }: Decoding,
) -> Result<bool> {
    if stops() {
        return Ok(false);
    }
    let batch = Batch { inputs: &[stream.token_place([active.len(), len])?], targets: &[] };
    memory.runner.prepare(graph, Pass::Decode, batch)?;
    let slots = stream.slots();
    ensure!(
        (&slots.parts, slots.keys_and_values.dtype())
            == (memory.runner.cache_parts(), graph.cache_dtype()),
        State,
        "the model's layers or precision have changed since the state was first used"
    );
    // A recurrent state could not take back half a piece.
    let (may_stop, has_stopped) = (!stream.has_recurrence(), Cell::new(false));
    let stops = &|| {
        has_stopped.set(has_stopped.get() || may_stop && stops());
        has_stopped.get()
    };
    let cache = stream.aim(active, len)?;
    let outcome = stream.device.sequence(|| {
        memory.runner.feed(&memory.storage, batch, &cache, logits, stops).and_then(|()| then())
    });
    stream.advance(&cache, outcome.map(|()| if has_stopped.get() { 0 } else { len }))?;
    Ok(!has_stopped.get())
}

/// If the outputs are a language model's logits without the axis of the positions, they get one of size 1.
fn last_logits(graph: &Graph, outputs: &[Tensor]) -> Option<Tensor> {
    let [only] = outputs else { return None };
    let is_last = only.rank() == 2
        && graph.nodes()[graph.first_output()].result.shape.len() == 3
        && graph.outputs().len() == 1
        && Language::of(graph).is_ok();
    is_last.then(|| {
        let Layout { shape, strides } = *only.layout();
        let (shape, strides) = ([shape[0], 1, shape[1]], [strides[0], strides[0], strides[1]]);
        only.map(|view| view.part(0, Layout { shape: shape.into(), strides: strides.into() }))
    })
}

fn piece_length(graph: &Graph, inputs: &[Tensor], used: usize) -> Result<usize> {
    let mut length = None;
    for (input, own) in
        inputs.iter().zip(graph.input_operators()).filter(|(_, own)| own.is_sequence())
    {
        let most = own.max_length.unwrap_or(usize::MAX);
        let (len, first) = (input.shape()[1], *length.get_or_insert(input.shape()[1]));
        ensure!(len == first, Shape, "the inputs have different lengths, {first} and {len}");
        ensure!(
            used + len <= most,
            Shape,
            "the sequence would have {} tokens, more than the model's context of {most}",
            used + len
        );
    }
    length.ok_or_else(|| {
        error!(
            Unsupported,
            "the model has no token or sequence input that can be fed incrementally"
        )
    })
}
