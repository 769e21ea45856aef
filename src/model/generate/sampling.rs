//! Chooses a token from its logits, with the steps and the order of transformers. Where the options
//! allow it, the device finds the candidates, so that little is read back.

use std::cmp::Ordering;

use crate::base::philox::{Stream, stage};
use crate::base::{Dtype, Result, ensure, reserve, zeroed};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::select::TopK;

/// The fields of `px_generate_options`, which documents them.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub repetition_penalty: f64,
    pub edits_logits: bool,
    /// If log-probabilities are wanted, for how many of the most likely tokens beside the drawn one.
    pub log_probabilities: Option<usize>,
}

impl Sampling {
    pub fn check(&self) -> Result {
        let Self { temperature, top_p, min_p, repetition_penalty, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Argument,
            "temperature is {temperature}, expected a finite value of at least 0"
        );
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            Argument,
            "top_p is {top_p}, expected more than 0 and at most 1"
        );
        ensure!((0.0..=1.0).contains(&min_p), Argument, "min_p is {min_p}, expected 0 to 1");
        ensure!(
            repetition_penalty > 0.0 && repetition_penalty.is_finite(),
            Argument,
            "repetition_penalty is {repetition_penalty}, expected a finite value above 0"
        );
        Ok(())
    }

    /// How many of the most likely tokens matter, unless all do.
    fn limit(&self, vocabulary: usize) -> Option<usize> {
        let greedy = self.log_probabilities.map_or(1, |_| 0);
        Some(if self.temperature == 0.0 { greedy } else { self.top_k })
            .filter(|limit| (1..vocabulary).contains(limit))
    }
}

pub struct Drawn<'a> {
    pub token: i32,
    /// The rest is 0 or empty unless it was asked for.
    pub log_probability: f64,
    pub top_tokens: &'a [i32],
    pub top_log_probabilities: &'a [f64],
}

/// A token, with its logit and later its weight.
type Candidate = (f64, usize);

pub struct Sampler {
    sampling: Sampling,
    /// (sequences, 1, vocabulary).
    logits: Tensor,
    /// Where the device finds the candidates: their i64 ids and then their f32 logits, for one read.
    best: Option<Tensor>,
    /// The candidates or the logits in each row that is read.
    width: usize,
    /// What was last read, of that many rows.
    words: Vec<u32>,
    rows: usize,
    candidates: Vec<Candidate>,
    /// Marks the tokens that a row's penalty has reached.
    is_penalized: Vec<bool>,
    top_tokens: Vec<i32>,
    top_log_probabilities: Vec<f64>,
}

impl Sampler {
    pub fn new(
        device: &Device,
        sampling: Sampling,
        [rows, vocabulary]: [usize; 2],
    ) -> Result<Self> {
        let penalizes = sampling.repetition_penalty != 1.0;
        let count = sampling.limit(vocabulary).filter(|_| !penalizes && !sampling.edits_logits);
        let logits = device.tensor(Dtype::F32, [rows, 1, vocabulary])?;
        let best = count.map(|count| device.tensor(Dtype::U8, [12 * rows * count])).transpose()?;
        let (width, mut candidates) = (count.unwrap_or(vocabulary), Vec::new());
        reserve(&mut candidates, width)?;
        let top = sampling.log_probabilities.unwrap_or(0).min(width);
        Ok(Self {
            sampling,
            words: zeroed(best.as_ref().unwrap_or(&logits).bytes() / 4)?,
            rows: 0,
            logits,
            best,
            width,
            candidates,
            is_penalized: zeroed(if penalizes { vocabulary } else { 0 })?,
            top_tokens: zeroed(top)?,
            top_log_probabilities: zeroed(top)?,
        })
    }

    pub fn logits(&self, rows: usize) -> Tensor {
        self.logits.map(|all| all.slice(0..rows))
    }

    /// Queues the device's part.
    pub fn narrow(&self, device: &Device, rows: usize) -> Result {
        let (Some(best), k) = (&self.best, self.width) else { return Ok(()) };
        let part = |offset, dtype| {
            Tensor::packed(best.region().clone(), offset, dtype, [rows, 1, k].into())
                .map(|part| Some(part.view()))
        };
        device.run(TopK {
            x: self.logits.slice(0..rows),
            k,
            axis: 2,
            values: part(8 * rows * k, Dtype::F32)?,
            indices: part(0, Dtype::I64)?,
        })
    }

    pub fn fetch(&mut self, device: &Device, rows: usize) -> Result {
        let source: View = match &self.best {
            Some(best) => best.slice(0..12 * rows * self.width),
            None => self.logits.slice(0..rows),
        };
        self.rows = rows;
        device.read(&source, &mut self.words[..source.bytes() / 4])
    }

    /// The logits that were read of a row. They are all of them if the sampling edits them.
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        let start = (self.best.as_ref().map_or(0, |_| 2 * self.rows) + row) * self.width;
        bytemuck::cast_slice_mut(&mut self.words[start..start + self.width])
    }

    /// Makes each token that the sequence has less likely, once however often it occurs.
    pub fn penalize(&mut self, row: usize, tokens: &[i32]) {
        let penalty = self.sampling.repetition_penalty as f32;
        if self.is_penalized.is_empty() {
            return;
        }
        self.is_penalized.fill(false);
        for &token in tokens {
            if let Some(mark @ false) = self.is_penalized.get_mut(token as usize) {
                *mark = true;
                let logit = &mut self.row(row)[token as usize];
                *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
            }
        }
    }

    /// The token at a position takes the draw of that number, so continuing a text equals making it at once.
    pub fn draw(&mut self, row: usize, seed: u64, position: usize) -> Result<Drawn<'_>> {
        let Sampling { temperature, log_probabilities, .. } = self.sampling;
        self.list_candidates(row);
        let best = self.candidates.iter().copied().min_by(rank).unwrap_or((f64::NAN, 0));
        ensure!(
            best.0.is_finite(),
            Data,
            "the largest logit for position {position} is {}, which is not finite",
            best.0
        );
        let mut drawn = (1.0, best.1);
        let mut total = 1.0;
        if temperature > 0.0 || log_probabilities.is_some() {
            let divisor = if temperature > 0.0 { temperature } else { 1.0 };
            for (weight, _) in &mut self.candidates {
                *weight = ((*weight - best.0) / divisor).exp();
            }
            if temperature > 0.0 {
                self.drop_unlikely();
            }
            total = sum(&self.candidates);
        }
        if temperature > 0.0 {
            let draw = Stream::new(seed, stage::SAMPLING, 0).draw(position as u64);
            let point = (draw >> 11) as f64 / (1u64 << 53) as f64 * total;
            drawn = self.candidates[first_past(&self.candidates, |sum| sum > point)];
        }

        let top = self.top_tokens.len();
        if top > 0 {
            self.candidates.retain(|&(weight, _)| weight > 0.0);
            keep_best(&mut self.candidates, top);
        }
        let top = top.min(self.candidates.len());
        for (index, &(weight, token)) in self.candidates[..top].iter().enumerate() {
            self.top_tokens[index] = token as i32;
            self.top_log_probabilities[index] = (weight / total).ln();
        }
        Ok(Drawn {
            token: drawn.1 as i32,
            log_probability: log_probabilities.map_or(0.0, |_| (drawn.0 / total).ln()),
            top_tokens: &self.top_tokens[..top],
            top_log_probabilities: &self.top_log_probabilities[..top],
        })
    }

    /// The host leaves the same candidates in the same order as the device would.
    fn list_candidates(&mut self, row: usize) {
        let mut candidates = std::mem::take(&mut self.candidates);
        candidates.clear();
        candidates.extend(self.row(row).iter().map(|&logit| f64::from(logit)).zip(0..));
        if self.best.is_some() {
            let ids = self.words[2 * row * self.width..].iter().step_by(2);
            candidates.iter_mut().zip(ids).for_each(|((_, token), &id)| *token = id as usize);
        } else if let Some(limit) = self.sampling.limit(self.width) {
            keep_best(&mut candidates, limit);
        }
        self.candidates = candidates;
    }

    /// Applies `top_p` and then `min_p`. The most likely token has the weight 1.
    fn drop_unlikely(&mut self) {
        let (Sampling { top_p, min_p, .. }, candidates) = (self.sampling, &mut self.candidates);
        if top_p < 1.0 {
            // Those below this are outside the nucleus even all together, and need no sorting.
            let total = sum(candidates);
            let least = (1.0 - top_p) * total / candidates.len() as f64;
            candidates.retain(|&(weight, _)| weight >= least.min(1.0));
            candidates.sort_unstable_by(rank);
            candidates.truncate(1 + first_past(candidates, |sum| sum >= top_p * total));
        }
        if min_p > 0.0 {
            candidates.retain(|&(weight, _)| weight >= min_p);
        }
    }
}

/// A NaN comes first, then larger values, and then smaller ids.
fn rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.0.partial_cmp(&a.0).unwrap_or_else(|| b.0.is_nan().cmp(&a.0.is_nan())).then(a.1.cmp(&b.1))
}

fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count - 1, rank);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(rank);
}

fn sum(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|(weight, _)| weight).sum()
}

/// Where the running sum of the weights first is enough, or else the last place.
fn first_past(candidates: &[Candidate], is_enough: impl Fn(f64) -> bool) -> usize {
    let mut sum = 0.0;
    let found = candidates.iter().position(|(weight, _)| {
        sum += weight;
        is_enough(sum)
    });
    found.unwrap_or(candidates.len() - 1)
}
