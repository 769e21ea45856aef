//! Attention over the pairs of a query and a key that the masks allow; no other pair enters a formula.

use super::reduce::dot;
use super::softmax::{logsumexp, softmax};
use super::{Estimate, exact, sum};
use crate::support::Dtype;

pub struct Attention<'a> {
    pub dtype: Dtype,
    /// Batch, queries, keys, heads, key heads and channels.
    pub sizes: [usize; 6],
    pub qkv: &'a [Vec<Estimate>; 3],
    /// Of (batch, keys).
    pub is_shown: &'a [bool],
    pub causal: bool,
    pub window: usize,
    pub scale: f64,
    /// Dropout's, for each weight.
    pub factors: &'a [Estimate],
}

pub struct Forward {
    pub out: Vec<Estimate>,
    pub lse: Vec<Estimate>,
    pub weights: Vec<Estimate>,
}

/// A query of one head, and the keys that it sees.
struct Row {
    /// Among the vectors of `q`.
    query: usize,
    pairs: Vec<Pair>,
}

struct Pair {
    /// Among the vectors of `k` and `v`.
    key: usize,
    /// Among the weights.
    weight: usize,
    score: Estimate,
}

impl Attention<'_> {
    fn vector<'v>(&self, vectors: &'v [Estimate], index: usize) -> &'v [Estimate] {
        &vectors[index * self.sizes[5]..][..self.sizes[5]]
    }

    /// In the order of `lse`.
    fn rows(&self) -> impl Iterator<Item = Row> {
        let ([batch, queries, keys, heads, key_heads, _], [q, k, _]) = (self.sizes, self.qkv);
        let scale = in_any_base(self.scale);
        (0..batch * heads * queries).map(move |row| {
            let (item, head, time) = (row / queries / heads, row / queries % heads, row % queries);
            let query = (item * queries + time) * heads + head;
            let sees = |&other: &usize| {
                self.is_shown[item * keys + other]
                    && (!self.causal || other + queries <= time + keys)
                    && (self.window == 0 || other + queries + self.window > time + keys)
            };
            let pair = |other| {
                let key = (item * keys + other) * key_heads + head / (heads / key_heads);
                let score = dot(self.vector(q, query), self.vector(k, key)) * scale;
                Pair { key, weight: row * keys + other, score }
            };
            Row { query, pairs: (0..keys).filter(sees).map(pair).collect() }
        })
    }

    /// Tensor cores take a factor in the half type. A kernel may round it before or after it
    /// multiplies by `scale`, or by anything below 1, so the bound is relative but for underflow.
    fn as_factor(&self, factor: Estimate, scale: f64) -> Estimate {
        let (dtype, computed) = (self.dtype, self.dtype.computed());
        let lost = dtype.roundoff() * factor.value.abs() + 0.5 * dtype.ulp(0.0) * scale.max(1.0);
        let error = if dtype == computed { 0.0 } else { lost / computed.roundoff() };
        Estimate { error: factor.error + error, ..factor }
    }

    /// An exponential has no promised accuracy where it is subnormal.
    fn with_underflow(&self, weight: Estimate) -> Estimate {
        let computed = self.dtype.computed();
        Estimate { error: weight.error + computed.least_normal() / computed.roundoff(), ..weight }
    }

    /// The sum of vectors, each given by its index and its factor.
    fn combination(&self, vectors: &[Estimate], terms: &[(usize, Estimate)]) -> Vec<Estimate> {
        let channel = |channel: usize| {
            sum(terms.iter().map(|&(index, factor)| factor * self.vector(vectors, index)[channel]))
        };
        (0..self.sizes[5]).map(channel).collect()
    }

    pub fn forward(&self) -> Forward {
        let [q, _, v] = self.qkv;
        let (mut out, mut lse) = (vec![exact(0.0); q.len()], Vec::new());
        let mut weights = vec![exact(0.0); self.factors.len()];
        for Row { query, pairs } in self.rows() {
            let scores: Vec<_> = pairs.iter().map(|pair| pair.score).collect();
            let mut terms = Vec::new();
            for (pair, share) in pairs.iter().zip(softmax(&scores)) {
                let factor = self.factors[pair.weight];
                weights[pair.weight] = self.with_underflow(share) * factor;
                terms.push((pair.key, self.as_factor(weights[pair.weight], factor.value)));
            }
            let channels = self.sizes[5];
            out[query * channels..][..channels].copy_from_slice(&self.combination(v, &terms));
            lse.push(logsumexp(&scores) * in_any_base(1.0));
        }
        Forward { out, lse, weights }
    }

    /// The gradients of `q`, `k` and `v`, given what the forward pass wrote.
    pub fn backward(&self, y: &[Estimate], lse: &[f64], dy: &[Estimate]) -> [Vec<Estimate>; 3] {
        let [q, k, v] = self.qkv;
        let [mut of_q, mut of_k, mut of_v] =
            [q, k, v].map(|vectors| vec![Vec::new(); vectors.len() / self.sizes[5].max(1)]);
        for (Row { query, pairs }, &lse) in self.rows().zip(lse) {
            let gradient = self.vector(dy, query);
            let expected = dot(gradient, self.vector(y, query));
            for Pair { key, weight, score } in pairs {
                let share = self.with_underflow((score - in_any_base(lse)).exp());
                let factor = self.factors[weight];
                let dshare = dot(gradient, self.vector(v, key)) * factor;
                let dscore = share * (dshare - expected) * Estimate::rounded(self.scale);
                let dscore = self.as_factor(dscore, self.scale * factor.value.max(1.0));
                of_q[query].push((key, dscore));
                of_k[key].push((query, dscore));
                of_v[key].push((query, self.as_factor(share * factor, factor.value)));
            }
        }
        [(of_q, &k[..]), (of_k, q), (of_v, dy)].map(|(sums, vectors)| {
            sums.iter().flat_map(|terms| self.combination(vectors, terms)).collect()
        })
    }
}

/// A kernel may work in base 2, which costs a rounded constant and a product.
fn in_any_base(value: f64) -> Estimate {
    Estimate { value, error: 3.0 * value.abs() }
}
