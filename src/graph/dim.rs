//! The size of an axis while a graph is built: a number, or a formula in the names that the inputs
//! give their variable axes.
//!
//! A plan is compiled for actual sizes, and checks everything again. So a formula only has to find
//! the mistakes that are certain, to cancel in a reshape, and to read well in a message.

use std::fmt;
use std::sync::Arc;

/// A longer formula is replaced by [`UNKNOWN`], so that formulas do not grow with a graph's depth.
const MAX_FORMULA_BYTES: usize = 120;
const UNKNOWN: &str = "?";

#[derive(Clone)]
pub struct Dim {
    /// The size itself, or what a variable one is for the usual input.
    usual: usize,
    /// Whether the user gave the usual size. If not, it counts each name as 1.
    is_given: bool,
    formula: Option<Arc<Formula>>,
}

/// `scale * product(factors) + offset`. A factor is a name, or the text of any other formula.
#[derive(Clone, PartialEq)]
struct Formula {
    factors: Vec<String>,
    scale: i128,
    offset: i128,
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self { usual: size, is_given: true, formula: None }
    }
}

impl Dim {
    pub fn named(name: &str, usual: Option<usize>) -> Self {
        let formula = Formula { factors: vec![name.to_owned()], scale: 1, offset: 0 };
        Self {
            usual: usual.unwrap_or(1),
            is_given: usual.is_some(),
            formula: Some(Arc::new(formula)),
        }
    }

    /// A size about which nothing is known until a plan is compiled.
    pub fn unknown() -> Self {
        Self::named(UNKNOWN, None)
    }

    /// Whether the formula is at least 0 for every input, which a difference need not be.
    pub fn is_never_negative(&self) -> bool {
        self.formula.as_ref().is_none_or(|own| own.offset >= 0)
    }

    /// The size, unless it is variable.
    pub fn fixed(&self) -> Option<usize> {
        self.formula.is_none().then_some(self.usual)
    }

    /// The size, or a variable one's usual size if the user gave that.
    pub fn given(&self) -> Option<usize> {
        self.is_given.then_some(self.usual)
    }

    pub fn usual(&self) -> usize {
        self.usual
    }

    pub fn is(&self, size: usize) -> bool {
        self.fixed() == Some(size)
    }

    /// Whether the two are equal for every input.
    pub fn equals(&self, other: &Self) -> bool {
        match (&self.formula, &other.formula) {
            (Some(a), Some(b)) => a == b && a.is_known(),
            (a, b) => a.is_none() && b.is_none() && self.usual == other.usual,
        }
    }

    /// Whether the two are equal for no input.
    pub fn differs(&self, other: &Self) -> bool {
        match (&self.formula, &other.formula) {
            (Some(a), Some(b)) => {
                a.is_known()
                    && (&a.factors, a.scale) == (&b.factors, b.scale)
                    && a.offset != b.offset
            }
            (a, b) => a.is_none() && b.is_none() && self.usual != other.usual,
        }
    }

    /// The same formula with another usual size, which then counts as given.
    pub fn with_usual(self, usual: usize) -> Self {
        Self { usual, is_given: true, ..self }
    }

    /// A size that follows from this one by `size`, and that `text` describes if it is variable.
    pub fn mapped(&self, size: impl Fn(usize) -> usize, text: fmt::Arguments) -> Self {
        let formula = self.formula.as_ref().map(|_| Formula::opaque(text));
        self.derived(self, size(self.usual), formula)
    }

    pub fn offset(&self, offset: i128) -> Self {
        let formula = self
            .formula
            .as_deref()
            .map(|own| Formula { offset: own.offset.saturating_add(offset), ..own.clone() });
        let usual = (self.usual as i128).saturating_add(offset).clamp(0, usize::MAX as i128);
        self.derived(self, usual as usize, formula)
    }

    pub fn plus(&self, other: &Self) -> Self {
        let formula = match (self.formula.as_deref(), other.formula.as_deref()) {
            (None, _) => return other.offset(self.usual as i128),
            (_, None) => return self.offset(other.usual as i128),
            (Some(a), Some(b)) if a.factors == b.factors => Formula {
                scale: a.scale.saturating_add(b.scale),
                offset: a.offset.saturating_add(b.offset),
                ..a.clone()
            },
            _ => Formula::opaque(format_args!("({self} + {other})")),
        };
        self.derived(other, self.usual.saturating_add(other.usual), Some(formula))
    }

    pub fn times(&self, other: &Self) -> Self {
        let formula = match (self.formula.as_deref(), other.formula.as_deref()) {
            (None, None) => None,
            (None, Some(_)) => return other.times(self),
            (Some(own), None) => {
                let [scale, offset] =
                    [own.scale, own.offset].map(|term| term.saturating_mul(other.usual as i128));
                Some(Formula { scale, offset, ..own.clone() }).filter(|_| scale != 0)
            }
            (Some(a), Some(b)) => {
                let (mut product, b) = (a.as_product(), b.as_product());
                product.factors.extend(b.factors);
                product.factors.sort();
                product.scale = product.scale.saturating_mul(b.scale);
                Some(product)
            }
        };
        self.derived(other, self.usual.saturating_mul(other.usual), formula)
    }

    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Self>) -> Self {
        dims.into_iter().fold(1.into(), |product: Self, dim| product.times(dim))
    }

    /// Rounds down. The divisor is not 0.
    pub fn over(&self, divisor: &Self) -> Self {
        let formula = match (self.formula.as_deref(), divisor.formula.as_deref()) {
            (None, None) => None,
            (Some(own), None) if own.scale % divisor.usual as i128 == 0 => {
                let [scale, offset] =
                    [own.scale, own.offset].map(|term| term.div_euclid(divisor.usual as i128));
                Some(Formula { scale, offset, ..own.clone() })
            }
            (own, other) => match own.zip(other).and_then(|(own, other)| own.cancelled(other)) {
                Some(rest) if rest.factors.is_empty() => {
                    return usize::try_from(rest.scale).unwrap_or(usize::MAX).into();
                }
                Some(rest) => Some(rest),
                None => Some(Formula::opaque(format_args!(
                    "({} / {})",
                    self.bracketed(),
                    divisor.bracketed()
                ))),
            },
        };
        self.derived(divisor, self.usual / divisor.usual.max(1), formula)
    }

    fn bracketed(&self) -> String {
        let is_simple = self.formula.as_ref().is_none_or(|own| own.is_single());
        if is_simple { self.to_string() } else { format!("({self})") }
    }

    fn derived(&self, other: &Self, usual: usize, formula: Option<Formula>) -> Self {
        let Some(mut formula) = formula else { return usual.into() };
        if formula.factors.iter().map(String::len).sum::<usize>() > MAX_FORMULA_BYTES {
            formula = Formula::opaque(format_args!("{UNKNOWN}"));
        }
        let is_given = self.is_given && other.is_given;
        let usual = if is_given { usual } else { usual.max(1) };
        Self { usual, is_given, formula: Some(Arc::new(formula)) }
    }
}

impl Formula {
    fn opaque(text: fmt::Arguments) -> Self {
        Self { factors: vec![text.to_string()], scale: 1, offset: 0 }
    }

    fn is_known(&self) -> bool {
        !self.factors.iter().any(|factor| factor.contains(UNKNOWN))
    }

    fn is_single(&self) -> bool {
        (self.factors.len(), self.scale, self.offset) == (1, 1, 0)
    }

    /// The same without an offset. The factor that the two terms share stays outside, so that it cancels.
    fn as_product(&self) -> Self {
        if self.offset == 0 {
            return self.clone();
        }
        let (mut shared, mut rest) = (self.scale, self.offset.saturating_abs());
        while rest != 0 {
            (shared, rest) = (rest, shared % rest);
        }
        let sum = Self { scale: self.scale / shared, offset: self.offset / shared, ..self.clone() };
        Self { scale: shared, ..Self::opaque(format_args!("({sum})")) }
    }

    /// The quotient, if all of the divisor cancels.
    fn cancelled(&self, divisor: &Self) -> Option<Self> {
        let (mut rest, divisor) = (self.as_product(), divisor.as_product());
        for factor in &divisor.factors {
            rest.factors.remove(rest.factors.iter().position(|own| own == factor)?);
        }
        let divides = divisor.is_known() && rest.scale % divisor.scale == 0;
        divides.then(|| Self { scale: rest.scale / divisor.scale, ..rest })
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.scale != 1 {
            write!(f, "{} * ", self.scale)?;
        }
        f.write_str(&self.factors.join(" * "))?;
        match self.offset {
            0 => Ok(()),
            1.. => write!(f, " + {}", self.offset),
            _ => write!(f, " - {}", self.offset.unsigned_abs()),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.formula {
            Some(formula) => formula.fmt(f),
            None => self.usual.fmt(f),
        }
    }
}
