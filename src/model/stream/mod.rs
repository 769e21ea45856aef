//! What a model remembers of sequences between calls: `px_state`.

mod feed;
mod sequence;
mod slots;

use std::sync::Arc;

pub use self::feed::{Decoding, PROMPT_PIECE};
pub use self::sequence::Sequence;
use self::slots::Slots;
use crate::base::{Dtype, Result, check_free_memory, ensure, error, reserve};
use crate::device::Device;
use crate::graph::CacheParts;
use crate::memory::Tensor;

/// A cache grows by half its size, in whole steps of so many positions.
const GROWTH_STEP: usize = 64;

pub struct Stream {
    device: Arc<Device>,
    /// If there is such a limit, attention gets room for so many positions at once.
    max_length: Option<usize>,
    /// In the order of their slots.
    pub(super) sequences: Vec<Sequence>,
    /// Made with the first plan, which knows their sizes.
    slots: Option<Slots>,
    /// All that changes from piece to piece, for one upload: lengths, positions, places and tokens.
    cursor: Tensor,
    host_cursor: Vec<i64>,
}

impl Stream {
    pub fn new(device: &Arc<Device>, max_length: Option<usize>) -> Result<Self> {
        Ok(Self {
            device: Arc::clone(device),
            max_length,
            sequences: Vec::new(),
            slots: None,
            cursor: device.tensor(Dtype::I64, [0])?,
            host_cursor: Vec::new(),
        })
    }

    /// Of its longest sequence.
    pub fn length(&self) -> usize {
        self.sequences.iter().map(Sequence::len).max().unwrap_or(0)
    }

    /// In the caller's order. A stream that has seen nothing has no sequences.
    pub fn lengths(&self) -> Result<Vec<i64>> {
        let mut lengths = crate::base::zeroed(self.sequences.len())?;
        self.sequences.iter().for_each(|own| lengths[own.number] = own.len() as i64);
        Ok(if self.length() == 0 { Vec::new() } else { lengths })
    }

    pub fn reset(&mut self) -> Result {
        self.rewind(0)
    }

    /// Cuts each longer sequence to that length, or changes nothing if one cannot be cut.
    pub fn rewind(&mut self, length: usize) -> Result {
        let longest = self.length();
        ensure!(
            length <= longest,
            Argument,
            "length is {length}, but the state has seen only {longest} positions"
        );
        let all = 0..self.sequences.len();
        all.clone().try_for_each(|slot| self.way_back(slot, length).map(drop))?;
        all.into_iter().try_for_each(|slot| {
            self.go_back(slot, length).map(|()| self.sequences[slot].truncate(length))
        })
    }

    pub fn duplicate(&self) -> Result<Self> {
        let bytes = |own: &Sequence| size_of::<Sequence>() + size_of_val(&own.tokens[..]);
        check_free_memory(self.sequences.iter().map(bytes).sum())?;
        Ok(Self {
            sequences: self.sequences.clone(),
            slots: self.slots.as_ref().map(|own| self.copy_of(own, own.capacity())).transpose()?,
            ..Self::new(&self.device, self.max_length)?
        })
    }

    pub(super) fn check_device(&self, device: &Device) -> Result {
        ensure!(self.device.id() == device.id(), WrongDevice, "state belongs to another device");
        Ok(())
    }

    pub(super) fn has_recurrence(&self) -> bool {
        self.slots.as_ref().is_some_and(Slots::has_recurrence)
    }

    /// The most positions that a sequence may have with these layers.
    pub(super) fn limit_for(&self, parts: &CacheParts) -> usize {
        self.max_length.filter(|_| !parts.heads.is_empty()).unwrap_or(usize::MAX)
    }

    /// Readies it for that many sequences through these layers, each in the slot of its number. Only
    /// what has seen nothing can take another shape.
    pub(super) fn arrange(&mut self, parts: &CacheParts, dtype: Dtype, count: usize) -> Result {
        let fits = |own: &Slots| {
            (&own.parts, own.keys_and_values.dtype(), own.count()) == (parts, dtype, count)
        };
        if self.slots.as_ref().is_some_and(fits) {
            return self.put_in_order();
        }
        let held = self.sequences.len();
        ensure!(
            self.length() == 0,
            State,
            "the state was last used with another {}, so it must be reset first",
            if held == count { "model or precision".into() } else { format!("batch size, {held}") }
        );
        self.slots = None;
        self.sequences.clear();
        reserve(&mut self.sequences, count)?;
        let capacity = self.max_length.unwrap_or(0);
        self.slots = Some(Slots::new(&self.device, parts.clone(), dtype, [count, capacity])?);
        self.sequences.extend((0..count).map(Sequence::numbered));
        Ok(())
    }

    fn slots(&self) -> &Slots {
        self.slots.as_ref().expect("the stream has been arranged")
    }

    /// Lets each slot hold that many positions.
    pub(super) fn reserve(&mut self, positions: usize) -> Result {
        let capacity = self.slots().capacity();
        if self.slots().has_attention() && positions > capacity {
            let grown = positions.max(capacity + capacity / 2).next_multiple_of(GROWTH_STEP);
            self.slots = Some(self.copy_of(self.slots(), grown)?);
        }
        Ok(())
    }

    fn copy_of(&self, slots: &Slots, capacity: usize) -> Result<Slots> {
        let copy = slots.like(&self.device, [slots.count(), capacity])?;
        for (slot, sequence) in self.sequences.iter().enumerate() {
            copy.copy(&self.device, slot, (slots, slot), sequence.computed)?;
        }
        Ok(copy)
    }

    /// Exchanges the slots of two sequences.
    pub(super) fn swap(&mut self, first: usize, second: usize) -> Result {
        if first == second {
            return Ok(());
        }
        let (device, slots) = (&self.device, self.slots());
        let lens = [first, second].map(|slot| self.sequences[slot].computed);
        let spare = slots.like(device, [1, lens[0]])?;
        spare.copy(device, 0, (slots, first), lens[0])?;
        slots.copy(device, first, (slots, second), lens[1])?;
        slots.copy(device, second, (&spare, 0), lens[0])?;
        self.sequences.swap(first, second);
        Ok(())
    }

    fn put_in_order(&mut self) -> Result {
        for slot in 0..self.sequences.len() {
            while self.sequences[slot].number != slot {
                self.swap(slot, self.sequences[slot].number)?;
            }
        }
        Ok(())
    }

    /// Makes the prompt a slot's sequence. All but its last token may be taken from what the slot holds,
    /// or without recurrent layers from what any slot holds.
    pub(super) fn replace(&mut self, slot: usize, prompt: &[i32], model: [u64; 2]) -> Result {
        let reusable =
            |slot: usize| self.sequences[slot].reusable(prompt, model).min(prompt.len() - 1);
        let others = 0..if self.has_recurrence() { 0 } else { self.sequences.len() };
        let source = others.chain([slot]).max_by_key(|&own| reusable(own)).unwrap_or(slot);
        let (kept, mut tokens) = (reusable(source), Vec::new());
        reserve(&mut tokens, prompt.len() + GROWTH_STEP)?;
        tokens.extend_from_slice(prompt);
        if source == slot {
            self.go_back(slot, kept)?;
        } else {
            self.slots().copy(&self.device, slot, (self.slots(), source), kept)?;
            self.sequences[slot].computed = kept;
        }
        let sequence = &mut self.sequences[slot];
        (sequence.unknown, sequence.tokens, sequence.made_by) = (0, tokens, model);
        Ok(())
    }

    /// Keeps a copy of a slot's recurrent states, to go back to.
    pub(super) fn take_snapshot(&mut self, slot: usize) -> Result {
        let Sequence { computed, snapshots, .. } = &self.sequences[slot];
        if snapshots.last().map_or(0, |(position, _)| *position) < *computed {
            let states = self.slots().like(&self.device, [1, 0])?;
            states.copy(&self.device, 0, (self.slots(), slot), 0)?;
            self.sequences[slot].keep_snapshot(states);
        }
        Ok(())
    }

    /// Lets a slot hold at most so many positions, and nothing of a failed piece. A recurrent state
    /// returns to a snapshot, and the tokens since then wait to be computed again.
    pub(super) fn go_back(&mut self, slot: usize, length: usize) -> Result {
        let (start, sequence) = (self.way_back(slot, length)?, &self.sequences[slot]);
        let kept = sequence.snapshots.partition_point(|(position, _)| *position <= start);
        if start < sequence.computed || sequence.is_spoilt {
            match sequence.snapshots[..kept].last() {
                Some((_, states)) => self.slots().copy(&self.device, slot, (states, 0), 0)?,
                None => self.slots().clear(&self.device, slot)?,
            }
        }
        let sequence = &mut self.sequences[slot];
        sequence.snapshots.truncate(kept);
        (sequence.computed, sequence.is_spoilt) = (start, false);
        Ok(())
    }

    /// How many positions [`Self::go_back`] would leave in the slot.
    fn way_back(&self, slot: usize, length: usize) -> Result<usize> {
        let Sequence { computed, is_spoilt, unknown, ref snapshots, .. } = self.sequences[slot];
        if !self.has_recurrence() || computed <= length && !is_spoilt {
            return Ok(computed.min(length));
        }
        let positions = snapshots.iter().map(|(position, _)| *position);
        let start = positions.filter(|&position| position <= length).max().unwrap_or(0);
        match (start >= unknown.min(length), is_spoilt) {
            (true, _) => Ok(start),
            (_, true) => Err(error!(State, "an earlier call failed, so the state must be reset")),
            _ => Err(error!(
                Unsupported,
                "recurrent layers cannot be rewound into the input of px_model_feed; clone \
                 the state beforehand instead"
            )),
        }
    }
}
