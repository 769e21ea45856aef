//! The host's record of one sequence of a stream.

use std::sync::Arc;

use super::slots::Slots;
use crate::base::{Result, reserve};

/// With these, a recurrent model can go back to the start of its latest replies.
const KEPT_SNAPSHOTS: usize = 4;

#[derive(Clone, Default)]
pub struct Sequence {
    /// Its place among the caller's sequences, which its slot may differ from.
    pub number: usize,
    /// The positions that its slot holds. Any later tokens wait for the next call.
    pub computed: usize,
    /// A piece has failed halfway, and some recurrent layers may remember it.
    pub is_spoilt: bool,
    /// The positions before `tokens`. They were fed as tensors, which the host does not read.
    pub unknown: usize,
    pub tokens: Vec<i32>,
    /// The edition and the weights' version of the model that computed it.
    pub made_by: [u64; 2],
    /// Copies of the recurrent states, each after so many positions, in rising order.
    pub snapshots: Vec<(usize, Arc<Slots>)>,
}

impl Sequence {
    pub fn numbered(number: usize) -> Self {
        Self { number, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.unknown + self.tokens.len()
    }

    /// The tokens that its slot does not hold yet.
    pub fn waiting(&self) -> &[i32] {
        &self.tokens[self.computed - self.unknown..]
    }

    pub fn push(&mut self, tokens: &[i32]) -> Result {
        if self.tokens.spare_capacity_mut().len() < tokens.len() {
            let more = tokens.len().max(self.tokens.len());
            reserve(&mut self.tokens, more)?;
        }
        self.tokens.extend_from_slice(tokens);
        Ok(())
    }

    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len.saturating_sub(self.unknown));
        self.unknown = self.unknown.min(len);
    }

    /// How many of the prompt's first tokens its slot holds, as that model would compute them.
    pub fn reusable(&self, prompt: &[i32], model: [u64; 2]) -> usize {
        if self.unknown > 0 || self.made_by != model {
            return 0;
        }
        let computed = &self.tokens[..self.computed];
        computed.iter().zip(prompt).take_while(|(own, given)| own == given).count()
    }

    pub fn keep_snapshot(&mut self, states: Slots) {
        if self.snapshots.len() == KEPT_SNAPSHOTS {
            self.snapshots.remove(0);
        }
        self.snapshots.push((self.computed, Arc::new(states)));
    }
}
