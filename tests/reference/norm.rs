use super::{Estimate, exact, sum};

fn mean(terms: impl ExactSizeIterator<Item = Estimate>) -> Estimate {
    let count = exact(terms.len() as f64);
    sum(terms) / count
}

/// The mean and the reciprocal standard deviation of a row.
pub fn statistics(x: &[Estimate], eps: f64) -> (Estimate, Estimate) {
    let centre = mean(x.iter().copied());
    let variance = mean(x.iter().map(|&x| (x - centre) * (x - centre)));
    (centre, exact(1.0) / (variance + Estimate::rounded(eps)).sqrt())
}

pub fn normalized(x: &[Estimate], mean: Estimate, rstd: Estimate) -> Vec<Estimate> {
    x.iter().map(|&x| (x - mean) * rstd).collect()
}

/// The gradient of a row, given that of its normalized values.
pub fn input_gradient(
    normalized: &[Estimate],
    gradient: &[Estimate],
    rstd: Estimate,
) -> Vec<Estimate> {
    let pairs = || gradient.iter().copied().zip(normalized.iter().copied());
    let (shift, stretch) = (mean(gradient.iter().copied()), mean(pairs().map(|(g, x)| g * x)));
    pairs().map(|(g, x)| (g - shift - x * stretch) * rstd).collect()
}
