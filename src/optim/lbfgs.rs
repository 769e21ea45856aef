//! L-BFGS. The vectors and the scalars of the two-loop recursion stay on the device; the host reads
//! only what the line search and the test of curvature need.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::line_search::{Trial, search};
use super::{Extent, LineSearch, Memory, State};
use crate::base::{Dtype, Result, Scalar, ensure};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::{Axpy, Binary, BinaryOp, BinaryScalar, Cast, Fill};
use crate::ops::reduce::{Dot, Norm};

/// The least cosine between a step and its change of gradient for the pair to be kept.
const LEAST_CURVATURE: f64 = 1e-8;

/// Something to minimize: `evaluate` reads `point`, writes `gradient` and returns the loss.
pub struct Problem<'a> {
    pub point: View,
    pub gradient: View,
    /// Parts of a flat point that must not move.
    pub frozen: &'a [Range<usize>],
    pub evaluate: &'a mut dyn FnMut() -> Result<f64>,
    pub evaluations: u64,
    pub max_evaluations: u64,
}

/// What is known at the present point.
#[derive(Clone, Copy)]
pub struct Point {
    pub loss: f64,
    pub gradient_norm: f64,
}

impl Point {
    pub fn require_finite(self) -> Result<Self> {
        let Self { loss, gradient_norm } = self;
        ensure!(loss.is_finite(), Data, "the loss is {loss}, which is not finite");
        ensure!(
            gradient_norm.is_finite(),
            Data,
            "the gradient is not finite (its norm is {gradient_norm})"
        );
        Ok(self)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// From the oldest.
    pairs: VecDeque<Pair>,
    /// Whole steps in a row that met no curvature. Each doubles the next first step, which would
    /// otherwise stay as short as the stale pairs make it.
    flat_steps: u8,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Pair {
    slot: usize,
    /// `s . y` and `y . y`, for the step `s` and the change of gradient `y`.
    curvature: f64,
    change: f64,
}

impl History {
    pub fn is_blank(&self) -> bool {
        self.pairs.is_empty() && self.flat_steps == 0
    }

    fn clear(&mut self) {
        self.pairs.clear();
        self.flat_steps = 0;
    }

    /// Whether a ring of that capacity can have come to this: its slots fill in order, and then turn.
    pub fn fits(&self, capacity: usize) -> bool {
        let len = self.pairs.len();
        let oldest =
            self.pairs.front().filter(|_| len == capacity).map_or(0, |pair| pair.slot % len);
        len <= capacity
            && self.pairs.iter().zip(oldest..).all(|(pair, position)| {
                pair.slot == position % len && pair.curvature > 0.0 && pair.change > 0.0
            })
    }
}

pub struct Vectors {
    steps: Tensor,
    changes: Tensor,
    /// The present point and its gradient, the direction, and the trial point and its gradient.
    work: Tensor,
    /// Three for the host to read, and then one for each pair.
    scalars: Tensor,
}

impl Vectors {
    pub fn new(device: &Device, Extent { dtype, count }: Extent, capacity: usize) -> Result<Self> {
        let rows = |rows: usize| device.tensor(dtype.computed(), [rows, count]);
        Ok(Self {
            steps: rows(capacity)?,
            changes: rows(capacity)?,
            work: rows(5)?,
            scalars: device.tensor(Dtype::F64, [3 + capacity])?,
        })
    }

    pub fn named(&self, history: &History) -> Vec<(String, Tensor)> {
        let kinds = [("step", &self.steps), ("change", &self.changes)];
        let slots = history.pairs.iter().map(|pair| pair.slot);
        slots
            .flat_map(|slot| {
                kinds.map(|(kind, rows)| (format!("{kind}.{slot}"), rows.map(|rows| rows.at(slot))))
            })
            .collect()
    }
}

impl State {
    /// Evaluates the problem's point, from which [`Self::lbfgs_iterate`] goes on.
    pub fn lbfgs_start(&mut self, problem: &mut Problem) -> Result<Point> {
        let solver = self.solver();
        solver.copy(problem.point, solver.trial_point)?;
        let (point, _) = solver.evaluate(problem)?;
        solver.accept()?;
        point.require_finite()
    }

    /// Moves to a point that is no worse. With `None`, or an error, the problem is back where it was.
    pub fn lbfgs_iterate(&mut self, problem: &mut Problem, from: Point) -> Result<Option<Point>> {
        let mut solver = self.solver();
        // Running statistics are among the frozen parts, and move between iterations.
        for range in problem.frozen {
            solver.copy(problem.point.slice(range.clone()), solver.point.slice(range.clone()))?;
        }
        let mut outcome = solver.advance(problem, from);
        if matches!(outcome, Ok(None))
            && !solver.history.is_blank()
            && problem.evaluations < problem.max_evaluations
        {
            solver.history.clear();
            outcome = solver.advance(problem, from);
        }
        if let Ok(Some(_)) = outcome {
            self.progress.steps += 1;
        } else {
            solver.copy(solver.point, problem.point)?;
            solver.copy(solver.gradient, problem.gradient)?;
        }
        outcome
    }

    /// The optimizer has been attached, and the problem is as long as what it holds.
    fn solver(&mut self) -> Solver<'_> {
        let Some((_, Memory::Lbfgs(vectors))) = &self.memory else {
            unreachable!("the method is L-BFGS")
        };
        let [point, gradient, direction, trial_point, trial_gradient] =
            [0, 1, 2, 3, 4].map(|row| vectors.work.at(row));
        let (device, history, line_search) =
            (&*self.device, &mut self.progress.history, self.settings.line_search);
        // All at once, so that no later step allocates.
        history.pairs.reserve(self.settings.history_size - history.pairs.len());
        Solver {
            device,
            vectors,
            history,
            line_search,
            point,
            gradient,
            direction,
            trial_point,
            trial_gradient,
        }
    }
}

struct Solver<'a> {
    device: &'a Device,
    vectors: &'a Vectors,
    history: &'a mut History,
    line_search: LineSearch,
    point: View,
    gradient: View,
    direction: View,
    trial_point: View,
    trial_gradient: View,
}

impl Solver<'_> {
    fn advance(&mut self, problem: &mut Problem, from: Point) -> Result<Option<Point>> {
        let slope = self.choose_direction(from, problem.frozen)?;
        if slope >= 0.0 || !slope.is_finite() {
            return Ok(None);
        }
        let first_step = 2f64.powi(self.history.flat_steps.into());
        let mut last = (0.0, from);
        let found = search(
            self.line_search,
            Trial { step: 0.0, loss: from.loss, slope },
            first_step,
            &mut |step| {
                if problem.evaluations >= problem.max_evaluations {
                    return Ok(None);
                }
                let (point, slope) = self.try_step(problem, step)?;
                last = (step, point);
                Ok(Some(Trial {
                    step,
                    loss: point.loss,
                    slope: if point.gradient_norm.is_finite() { slope } else { f64::NAN },
                }))
            },
        )?;
        let Some(Trial { step, .. }) = found else { return Ok(None) };
        if step != last.0 && problem.evaluations < problem.max_evaluations {
            last = (step, self.try_step(problem, step)?.0);
        }
        let is_better =
            step == last.0 && last.1.loss <= from.loss && last.1.gradient_norm.is_finite();
        if !is_better || !self.remember(step >= first_step)? {
            return Ok(None);
        }
        self.accept()?;
        Ok(Some(last.1))
    }

    /// The two-loop recursion. Returns the loss's derivative along the direction.
    fn choose_direction(&self, from: Point, frozen: &[Range<usize>]) -> Result<f64> {
        let (device, vectors, direction) = (self.device, self.vectors, self.direction);
        let scale = |a: View, factor: f64| {
            device.run(BinaryScalar {
                op: BinaryOp::Mul,
                a,
                b: Scalar::Real(factor),
                out: direction,
            })
        };
        let (scratch, weight) =
            (vectors.scalars.at(0), |pair: &Pair| vectors.scalars.at(3 + pair.slot));

        scale(self.gradient, -1.0)?;
        for pair in self.history.pairs.iter().rev() {
            device.run(Dot { x: vectors.steps.at(pair.slot), y: direction, out: weight(pair) })?;
            device.run(Axpy {
                alpha: -1.0 / pair.curvature,
                factor: Some(weight(pair)),
                x: vectors.changes.at(pair.slot),
                y: direction,
            })?;
        }
        let newest = self.history.pairs.back();
        scale(
            direction,
            newest.map_or((1.0 / from.gradient_norm).min(1.0), |pair| pair.curvature / pair.change),
        )?;
        for pair in &self.history.pairs {
            device.run(Dot { x: vectors.changes.at(pair.slot), y: direction, out: scratch })?;
            device.run(Binary { op: BinaryOp::Sub, a: weight(pair), b: scratch, out: scratch })?;
            device.run(Axpy {
                alpha: 1.0 / pair.curvature,
                factor: Some(scratch),
                x: vectors.steps.at(pair.slot),
                y: direction,
            })?;
        }
        frozen
            .iter()
            .try_for_each(|range| device.run(Fill::zeros(direction.slice(range.clone()))))?;
        self.dots([(self.gradient, direction)]).map(|[slope]| slope)
    }

    /// Returns what it finds there, and the derivative along the direction.
    fn try_step(&self, problem: &mut Problem, step: f64) -> Result<(Point, f64)> {
        self.copy(self.point, self.trial_point)?;
        self.device.run(Axpy {
            alpha: step,
            factor: None,
            x: self.direction,
            y: self.trial_point,
        })?;
        self.copy(self.trial_point, problem.point)?;
        if problem.point.dtype() != self.trial_point.dtype() {
            // The step that counts is the one that the half type could take.
            self.copy(problem.point, self.trial_point)?;
        }
        self.evaluate(problem)
    }

    fn evaluate(&self, problem: &mut Problem) -> Result<(Point, f64)> {
        problem.evaluations += 1;
        let loss = (problem.evaluate)()?;
        self.copy(problem.gradient, self.trial_gradient)?;
        let scalars = &self.vectors.scalars;
        self.device.run(Norm { x: self.trial_gradient, out: scalars.at(0) })?;
        self.device.run(Dot { x: self.trial_gradient, y: self.direction, out: scalars.at(1) })?;
        let [gradient_norm, slope] = self.device.read_f64(&scalars.slice(0..2))?;
        Ok((Point { loss, gradient_norm }, slope))
    }

    /// Keeps the step to the trial point as a pair, if it has curvature. Says whether the point moved.
    fn remember(&mut self, whole_step: bool) -> Result<bool> {
        let (step, change) = (self.direction, self.gradient);
        let subtract = |a, b, out| self.device.run(Binary { op: BinaryOp::Sub, a, b, out });
        subtract(self.trial_point, self.point, step)?;
        self.device.run(Norm { x: step, out: self.vectors.scalars.at(0) })?;
        let [length] = self.device.read_f64(&self.vectors.scalars.at(0))?;
        if length == 0.0 {
            return Ok(false);
        }
        subtract(self.trial_gradient, self.gradient, change)?;
        let [curvature, squared_change] = self.dots([(step, change), (change, change)])?;
        let has_curvature = curvature > LEAST_CURVATURE * length * squared_change.sqrt()
            && (curvature / squared_change).is_normal();
        self.history.flat_steps =
            if whole_step && !has_curvature { self.history.flat_steps.min(59) + 1 } else { 0 };
        if has_curvature {
            let pairs = &mut self.history.pairs;
            let is_full = pairs.len() == self.vectors.steps.shape()[0];
            let slot = pairs.pop_front_if(|_| is_full).map_or(pairs.len(), |oldest| oldest.slot);
            pairs.push_back(Pair { slot, curvature, change: squared_change });
            self.copy(step, self.vectors.steps.at(slot))?;
            self.copy(change, self.vectors.changes.at(slot))?;
        }
        Ok(true)
    }

    fn accept(&self) -> Result {
        self.copy(self.trial_point, self.point)?;
        self.copy(self.trial_gradient, self.gradient)
    }

    fn dots<const N: usize>(&self, pairs: [(View, View); N]) -> Result<[f64; N]> {
        for (index, (x, y)) in pairs.into_iter().enumerate() {
            self.device.run(Dot { x, y, out: self.vectors.scalars.at(index) })?;
        }
        self.device.read_f64(&self.vectors.scalars.slice(0..N))
    }

    /// Between a flat vector of the solver's and another, or the problem's of any shape.
    fn copy(&self, src: View, dst: View) -> Result {
        self.device.run(match (src.rank(), dst.rank()) {
            (1, 1) => Cast { src, dst },
            (1, _) => Cast { src: src.reshaped(*dst.shape()), dst },
            _ => Cast { src, dst: dst.reshaped(*src.shape()) },
        })
    }
}
