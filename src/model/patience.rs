//! Early stopping. A fit keeps a copy of the weights with the lowest validation loss, and ends with those.

use flate2::Crc;

use super::resume::sample_checksum;
use super::{Model, Needs, State};
use crate::base::{Result, ensure};
use crate::graph::{Batch, Loss};
use crate::io::file::for_pieces;
use crate::memory::{Packing, View, parts_in};
use crate::ops::elementwise::Cast;
use crate::optim::{self, Best, Record};

/// The most elements that pass through a temporary tensor while two sets of weights are exchanged.
const EXCHANGE_LEN: usize = 1 << 22;

/// The fields `patience` and `min_improvement` of `px_fit_options`.
#[derive(Clone, Copy)]
pub struct Patience {
    pub epochs: u64,
    pub min_improvement: f64,
}

impl Model {
    /// Checks the options and makes room for the best weights, unless the optimizer has those of an earlier
    /// fit on the same validation data. Nothing changes yet.
    pub(super) fn prepare_patience(
        &self,
        state: &mut State,
        optimizer: &optim::State,
        loss: Loss,
        validation: Option<Batch>,
    ) -> Result<Option<Best>> {
        // The ranks validate together on their shards, and a checkpoint only knows one of those.
        let data = match validation.filter(|_| state.link.is_none()) {
            Some(data) => sample_checksum(&self.device, data)? ^ loss as u32,
            None => 0,
        };
        ensure!(
            validation.is_some() || state.link.is_some(),
            Argument,
            "patience is set, but there is no validation data"
        );
        let graph = &state.graph;
        let changing = Packing::compact(graph.trained_ranges()).united(graph.statistic_ranges());
        let ranges: Vec<_> = changing.ranges().collect();
        if let Some(best) = &optimizer.best
            && (&best.record.ranges, best.record.data) == (&ranges, data)
            && (best.record.exchanged.is_none()
                || best.record.exchanged == Some(self.checksum(state, best)?))
        {
            return Ok(None);
        }
        let record = Record { ranges, data, best: None, stale_epochs: 0, exchanged: None };
        Best::new(&self.device, state.graph.dtype(), record).map(Some)
    }

    /// If the last fit left the best weights in the model, this one goes on from the latest.
    pub(super) fn resume_patience(&self, state: &mut State, best: &mut Best) -> Result {
        if best.record.exchanged.is_some() {
            self.exchange(state, best)?;
            best.record.exchanged = None;
        }
        Ok(())
    }

    /// Takes note of an epoch's validation loss, and says whether patience has run out. The model gets the
    /// best weights if so, or if the epoch is the fit's last.
    pub(super) fn judge_epoch(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        patience: Patience,
        (loss, is_last): (f64, bool),
    ) -> Result<(Option<(f64, u64)>, bool)> {
        let Some(best) = &mut optimizer.best else { return Ok((None, false)) };
        let lowest = best.record.best.map_or(f64::INFINITY, |(lowest, _)| lowest);
        if loss.is_finite() && loss < lowest - patience.min_improvement {
            self.visit(state, best, &mut |src, dst| self.device.run(Cast { src, dst }))?;
            (best.record.best, best.record.stale_epochs) =
                (Some((loss, optimizer.progress.epochs)), 0);
            return Ok((best.record.best, false));
        }
        best.record.stale_epochs += 1;
        let (found, has_run_out) = (best.record.best, best.record.stale_epochs >= patience.epochs);
        if found.is_some() && (has_run_out || is_last) {
            self.exchange(state, best)?;
            best.record.exchanged = Some(self.checksum(state, best)?);
        }
        optimizer.best.take_if(|_| has_run_out);
        Ok((found, has_run_out))
    }

    /// Calls `visit` with each part of the model's weights that training changes, and its place in the copy.
    fn visit(
        &self,
        state: &mut State,
        best: &Best,
        visit: &mut dyn FnMut(View, View) -> Result,
    ) -> Result {
        let blocks = state.ready(&self.device, Needs::SameParameters)?.1.storage.weights.blocks();
        let packing = Packing::compact(best.record.ranges.iter().cloned());
        let mut parts = packing.ranges().flat_map(|range| parts_in(blocks, range));
        parts.try_for_each(|(range, own)| visit(own, best.weights.slice(packing.locate(range))))
    }

    fn exchange(&self, state: &mut State, best: &Best) -> Result {
        let spare =
            self.device.tensor(best.weights.dtype(), [best.weights.count().min(EXCHANGE_LEN)])?;
        state.memory.iter_mut().for_each(super::Memory::note_change);
        self.visit(state, best, &mut |own, kept| {
            (0..own.count()).step_by(EXCHANGE_LEN).try_for_each(|start| {
                let range = start..own.count().min(start + EXCHANGE_LEN);
                let (spare, own, kept) =
                    (spare.slice(0..range.len()), own.slice(range.clone()), kept.slice(range));
                let moves = [(own, spare), (kept, own), (spare, kept)];
                moves.into_iter().try_for_each(|(src, dst)| self.device.run(Cast { src, dst }))
            })
        })
    }

    /// Of the model's weights that training changes.
    fn checksum(&self, state: &mut State, best: &Best) -> Result<u32> {
        let mut checksum = Crc::new();
        self.visit(state, best, &mut |own, _| {
            for_pieces(&own, |piece, bytes| {
                self.device.read(piece, bytes).map(|()| checksum.update(bytes))
            })
        })?;
        Ok(checksum.sum())
    }
}
