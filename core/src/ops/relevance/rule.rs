//! The rules for dense layers and convolutions (Bach et al. 2015, Montavon et al. 2019), as sums of terms.

use smallvec::{SmallVec, smallvec};

use super::Gate;
use crate::base::{Result, ensure, named_enum};
use crate::ops::norm::check_eps;

named_enum! {
    pub enum RuleKind {
        Epsilon = "epsilon",
        Gamma = "gamma",
        AlphaBeta = "alpha-beta",
        ZPlus = "z-plus",
        ZBox = "z-box",
        Flat = "flat",
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Rule {
    pub kind: RuleKind,
    pub eps: f64,
    pub gamma: f64,
    pub alpha: f64,
    pub beta: f64,
    pub ignores_bias: bool,
}

/// Factors for the positive and the negative elements.
pub(super) type Slopes = [f64; 2];
pub(super) const WHOLE: Slopes = [1.0, 1.0];
const POSITIVE: Slopes = [1.0, 0.0];
const NEGATIVE: Slopes = [0.0, 1.0];

/// What stands for the layer's input in a term.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Part(Slopes),
    /// The input less its lower bound (0) or its upper one (1).
    FromBound(usize),
    /// The weight is then ones too.
    Ones,
}

#[derive(Clone, Copy)]
pub(super) struct Term {
    pub source: Source,
    pub weight: Slopes,
}

/// Terms that share one denominator: their sum, with that part of the bias.
pub(super) struct Branch {
    pub terms: SmallVec<[Term; 2]>,
    pub bias: Option<Slopes>,
    pub share: f64,
    /// On the layer's own output.
    pub gate: Gate,
}

impl Rule {
    pub fn new(kind: RuleKind, eps: f64) -> Self {
        Self { kind, eps, gamma: 0.25, alpha: 2.0, beta: 1.0, ignores_bias: false }
    }

    pub fn check(&self) -> Result {
        let Self { kind, eps, gamma, alpha, beta, .. } = *self;
        check_eps(eps)?;
        ensure!(
            kind != RuleKind::Gamma || gamma >= 0.0 && gamma.is_finite(),
            Argument,
            "gamma is {gamma}, expected a finite value of at least 0"
        );
        ensure!(
            kind != RuleKind::AlphaBeta || beta >= 0.0 && (alpha - beta - 1.0).abs() < 1e-6,
            Argument,
            "alpha is {alpha} and beta is {beta}, expected beta >= 0 and alpha = beta + 1"
        );
        Ok(())
    }

    /// Whether an input of 0 gets no relevance, so that the rule can be written as a gradient.
    pub fn is_proportional(&self) -> bool {
        !matches!(self.kind, RuleKind::ZBox | RuleKind::Flat)
    }

    pub fn reads_output(&self) -> bool {
        self.kind == RuleKind::Gamma || self.kind == RuleKind::Epsilon && !self.ignores_bias
    }

    /// An input that cannot be negative needs half of the terms.
    pub(super) fn branches(&self, is_nonnegative: bool) -> SmallVec<[Branch; 2]> {
        let plain = |terms| Branch { terms, bias: None, share: 1.0, gate: Gate::None };
        // The products of one sign: `weight` meets the positive inputs, and its mirror the others.
        let signed = |weight: Slopes, share: f64, gate: Gate| {
            let term = |input, weight| Term { source: Source::Part(input), weight };
            let terms = match is_nonnegative {
                true => smallvec![term(WHOLE, weight)],
                false => smallvec![term(POSITIVE, weight), term(NEGATIVE, [weight[1], weight[0]])],
            };
            Branch { terms, bias: Some(weight).filter(|_| !self.ignores_bias), share, gate }
        };
        let favoured = 1.0 + self.gamma;
        match self.kind {
            RuleKind::Epsilon => {
                smallvec![plain(smallvec![Term { source: Source::Part(WHOLE), weight: WHOLE }])]
            }
            RuleKind::Gamma => smallvec![
                signed([favoured, 1.0], 1.0, Gate::Positive),
                signed([1.0, favoured], 1.0, Gate::Negative)
            ],
            RuleKind::AlphaBeta if self.beta > 0.0 => smallvec![
                signed(POSITIVE, self.alpha, Gate::None),
                signed(NEGATIVE, -self.beta, Gate::None)
            ],
            RuleKind::AlphaBeta | RuleKind::ZPlus => smallvec![signed(POSITIVE, 1.0, Gate::None)],
            // The bias cancels.
            RuleKind::ZBox => smallvec![plain(smallvec![
                Term { source: Source::FromBound(0), weight: POSITIVE },
                Term { source: Source::FromBound(1), weight: NEGATIVE }
            ])],
            RuleKind::Flat => {
                smallvec![plain(smallvec![Term { source: Source::Ones, weight: WHOLE }])]
            }
        }
    }
}
