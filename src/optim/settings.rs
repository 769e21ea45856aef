use serde::{Deserialize, Serialize};

use crate::base::{Result, ensure, named_enum};
use crate::ops::step::{Schedule, rule};

const MAX_HISTORY: usize = 1024;

named_enum! {
    pub enum Method { Gd = "gd", Sgd = "sgd", Adam = "adam", AdamW = "adamw", Lbfgs = "lbfgs" }
}

named_enum! {
    pub enum LineSearch { Armijo = "armijo", StrongWolfe = "strong_wolfe" }
}

/// The fields of `px_optimizer_options`, which documents them. Checkpoints store them by name.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub method: Method,
    pub learning_rate: f64,
    pub momentum: f64,
    pub beta1: f64,
    pub beta2: f64,
    #[serde(rename = "epsilon")]
    pub eps: f64,
    pub weight_decay: f64,
    pub max_gradient_norm: f64,
    pub accumulation_steps: u64,
    pub warmup_steps: u64,
    pub cosine_steps: u64,
    pub min_learning_rate: f64,
    pub decay_epochs: u64,
    pub decay_factor: f64,
    #[serde(rename = "history")]
    pub history_size: usize,
    pub line_search: LineSearch,
}

impl Settings {
    pub fn check(&self) -> Result {
        let at_least_zero = [
            ("learning_rate", self.learning_rate),
            ("weight_decay", self.weight_decay),
            ("max_gradient_norm", self.max_gradient_norm),
            ("min_learning_rate", self.min_learning_rate),
            ("decay_factor", self.decay_factor),
        ];
        for (name, value) in at_least_zero {
            ensure!(
                value >= 0.0 && value.is_finite(),
                Argument,
                "{name} is {value}, expected a finite value of at least 0"
            );
        }
        for (name, value) in
            [("momentum", self.momentum), ("beta1", self.beta1), ("beta2", self.beta2)]
        {
            ensure!(
                (0.0..1.0).contains(&value),
                Argument,
                "{name} is {value}, expected at least 0 and less than 1"
            );
        }
        // Below this it would vanish in f32, and a gradient of 0 would turn its weight into NaN.
        ensure!(
            (1e-37..=1e37).contains(&self.eps),
            Argument,
            "eps is {}, expected 1e-37 to 1e37",
            self.eps
        );
        ensure!(
            self.accumulation_steps > 0,
            Argument,
            "accumulation_steps is 0, expected at least 1"
        );
        ensure!(
            (1..=MAX_HISTORY).contains(&self.history_size),
            Argument,
            "history_size is {}, expected 1 to {MAX_HISTORY}",
            self.history_size
        );

        let alters_steps = [
            ("weight_decay", self.weight_decay != 0.0),
            ("max_gradient_norm", self.max_gradient_norm != 0.0),
            ("accumulation_steps", self.accumulation_steps != 1),
            ("warmup_steps", self.warmup_steps != 0),
            ("cosine_steps", self.cosine_steps != 0),
            ("decay_epochs", self.decay_epochs != 0),
        ];
        for (name, is_set) in alters_steps {
            ensure!(
                !is_set || self.method != Method::Lbfgs,
                Argument,
                "{name} is set, but does not apply to L-BFGS, which uses a line search"
            );
        }
        Ok(())
    }

    /// Of every field, to tell whether two optimizers take the same steps.
    pub fn bits(&self) -> [u64; 16] {
        let Self {
            method,
            learning_rate,
            momentum,
            beta1,
            beta2,
            eps,
            weight_decay,
            max_gradient_norm,
            accumulation_steps,
            warmup_steps,
            cosine_steps,
            min_learning_rate,
            decay_epochs,
            decay_factor,
            history_size,
            line_search,
        } = *self;
        [
            method as u64,
            learning_rate.to_bits(),
            momentum.to_bits(),
            beta1.to_bits(),
            beta2.to_bits(),
            eps.to_bits(),
            weight_decay.to_bits(),
            max_gradient_norm.to_bits(),
            accumulation_steps,
            warmup_steps,
            cosine_steps,
            min_learning_rate.to_bits(),
            decay_epochs,
            decay_factor.to_bits(),
            history_size as u64,
            line_search as u64,
        ]
    }

    /// Whether a fit takes all rows in each step.
    pub fn is_full_batch(&self) -> bool {
        matches!(self.method, Method::Gd | Method::Lbfgs)
    }

    /// How many moments each weight has.
    pub fn moments(&self) -> usize {
        match self.method {
            Method::Adam | Method::AdamW => 2,
            Method::Gd | Method::Sgd => usize::from(self.momentum > 0.0),
            Method::Lbfgs => 0,
        }
    }

    /// For the updates that follow so many epochs.
    pub fn schedule(&self, epochs: u64) -> Schedule {
        Schedule {
            rule: match self.method {
                Method::Gd => rule::GD,
                Method::Sgd | Method::Lbfgs => rule::SGD,
                Method::Adam => rule::ADAM,
                Method::AdamW => rule::ADAMW,
            },
            learning_rate: self.learning_rate,
            min_learning_rate: self.min_learning_rate,
            warmup_steps: self.warmup_steps as f64,
            cosine_steps: self.cosine_steps as f64,
            decay: self
                .decay_factor
                .powf(epochs.checked_div(self.decay_epochs).unwrap_or(0) as f64),
            accumulation_steps: self.accumulation_steps as f64,
            momentum: self.momentum,
            betas: [self.beta1, self.beta2],
            eps: self.eps,
            max_norm: self.max_gradient_norm,
        }
    }

    /// The rate of the update that follows so many updates and epochs.
    pub fn rate(&self, steps: u64, epochs: u64) -> f64 {
        self.schedule(epochs).rate(steps as f64)
    }
}
