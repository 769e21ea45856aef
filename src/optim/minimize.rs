//! Runs any optimizer on any objective until a limit is met.

use super::{Method, Point, Problem, State};
use crate::base::{Dtype, Result, ensure};
use crate::ops::reduce::Norm;
use crate::ops::{Operand, bind};

/// The discriminants are the ABI's constants.
#[derive(Clone, Copy, PartialEq)]
pub enum StopReason {
    Running = 0,
    Iterations = 1,
    Evaluations = 2,
    GradientTolerance = 3,
    LossTolerance = 4,
    NoProgress = 5,
    Callback = 6,
    Token = 7,
    Context = 8,
    Patience = 9,
    String = 10,
    Request = 11,
}

pub struct Limits {
    pub max_iterations: u64,
    pub gradient_tolerance: f64,
    pub loss_tolerance: f64,
}

impl Limits {
    fn met_by(&self, iterations: u64, previous: Option<Point>, point: Point) -> Option<StopReason> {
        let settled = |previous: Point| {
            (previous.loss - point.loss).abs()
                < self.loss_tolerance * previous.loss.abs().max(point.loss.abs())
        };
        let tests = [
            (point.gradient_norm <= self.gradient_tolerance, StopReason::GradientTolerance),
            (previous.is_some_and(settled), StopReason::LossTolerance),
            (iterations >= self.max_iterations, StopReason::Iterations),
        ];
        tests.into_iter().find_map(|(met, reason)| met.then_some(reason))
    }
}

impl State {
    /// `record` sees the starting point, and then the point after each iteration.
    pub fn minimize(
        &mut self,
        problem: &mut Problem,
        limits: &Limits,
        record: &mut dyn FnMut(Point),
    ) -> Result<StopReason> {
        for (name, value) in [
            ("gradient_tolerance", limits.gradient_tolerance),
            ("loss_tolerance", limits.loss_tolerance),
        ] {
            ensure!(value >= 0.0, Argument, "{name} is {value}, expected at least 0");
        }
        bind(&[Operand::output("parameters", &problem.point)], self.device.id())?;
        self.require_rate()?;
        self.attach_whole(&problem.point)?;
        let is_lbfgs = self.settings.method == Method::Lbfgs;
        let norm = self.device.tensor(Dtype::F64, [])?;
        let measure = |state: &Self, problem: &mut Problem| {
            problem.evaluations += 1;
            let loss = (problem.evaluate)()?;
            state.device.run(Norm { x: problem.gradient, out: *norm })?;
            state
                .device
                .read_f64(&norm)
                .and_then(|[gradient_norm]| Point { loss, gradient_norm }.require_finite())
        };

        let mut point = if is_lbfgs { self.lbfgs_start(problem) } else { measure(self, problem) }?;
        let (mut iterations, mut previous) = (0, None);
        loop {
            record(point);
            let is_spent = |problem: &Problem| problem.evaluations >= problem.max_evaluations;
            if let Some(reason) = limits
                .met_by(iterations, previous, point)
                .or(is_spent(problem).then_some(StopReason::Evaluations))
            {
                return Ok(reason);
            }
            let next = if is_lbfgs {
                self.lbfgs_iterate(problem, point)?
            } else {
                self.step_whole(&problem.point, &problem.gradient)?;
                Some(measure(self, problem)?)
            };
            let Some(next) = next else {
                return Ok(if is_spent(problem) {
                    StopReason::Evaluations
                } else {
                    StopReason::NoProgress
                });
            };
            self.end_epoch();
            (iterations, previous, point) = (iterations + 1, Some(point), next);
        }
    }
}
