//! Finds out whether the mask of an attention only hides later keys and padding, which is what the
//! kernel can do. A mask of integers is taken to hold only 0 and 1.

use crate::onnx::builder::Source;
use crate::onnx::prelude::*;

/// The shape of an attention's scores, whose last two axes are the queries and the keys.
pub type Scores = Shape;

const MAX_DEPTH: usize = 12;

/// Whether a softmax gives no weight to a score with this number added.
pub fn hides(number: f64) -> bool {
    number <= -1e4
}

#[derive(Default)]
pub struct Mask {
    pub is_causal: bool,
    /// Values that vary only with the sample and the key, each with whether it shows a key where it
    /// is not 0, or else where it is 0.
    keys: Vec<(NodeId, bool)>,
}

impl Mask {
    fn causal() -> Self {
        Self { is_causal: true, keys: Vec::new() }
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            is_causal: self.is_causal || other.is_causal,
            keys: [self.keys, other.keys].concat(),
        }
    }
}

impl Builder {
    /// For a value that is added to the scores.
    pub(super) fn additive_mask(&self, node: NodeId, scores: &Scores) -> Option<Mask> {
        self.additive(node, scores, MAX_DEPTH)
    }

    /// For a value that shows a key where its truth is `shows`.
    pub(super) fn boolean_mask(&self, node: NodeId, shows: bool, scores: &Scores) -> Option<Mask> {
        self.boolean(node, shows, scores, MAX_DEPTH)
    }

    /// The node without the broadcasts, leading axes and casts that leave its truth as it is.
    fn bare(&self, mut node: NodeId) -> NodeId {
        loop {
            let (own, Some(&x)) = (self.node(node), self.node(node).inputs.first()) else {
                return node;
            };
            let (inner, outer) = (self.shape(x), &own.result.shape);
            let is_transparent = match own.operator.name() {
                "expand" => true,
                "cast" => {
                    own.result.dtype == Dtype::Bool
                        || !self.dtype(x).is_float()
                            && own.result.dtype.size() >= self.dtype(x).size().min(4)
                }
                "reshape" => outer
                    .len()
                    .checked_sub(inner.len())
                    .is_some_and(|added| crate::onnx::views::are_equal(&outer[added..], &inner)),
                _ => false,
            };
            if !is_transparent {
                return node;
            }
            node = x;
        }
    }

    fn additive(&self, node: NodeId, scores: &Scores, depth: usize) -> Option<Mask> {
        let (node, depth) = (self.bare(node), depth.checked_sub(1)?);
        if self.uniform(node) == Some(0.0) {
            return Some(Mask::default());
        }
        if let Some([a, b]) = self.operands_of(node, BinaryOp::Add) {
            return Some(self.additive(a, scores, depth)?.and(self.additive(b, scores, depth)?));
        }
        if let Some((flags, _)) = self.with_number(node, BinaryOp::Mul).filter(|own| hides(own.1)) {
            return self
                .is_zero_or_one(flags)
                .then(|| self.boolean(flags, false, scores, depth))?;
        }
        let Some((condition, a, b)) = self.view(node, |own: &Choice| (own.condition, own.a, own.b))
        else {
            return self.stored_mask(node, scores, &|number| {
                (number == 0.0 || hides(number)).then_some(number == 0.0)
            });
        };
        let is_hidden = |node: NodeId| self.uniform(node).is_some_and(hides);
        let (shown, shows) = [(a, true), (b, false)][usize::from(is_hidden(a))];
        let outer = self
            .boolean(condition, shows, scores, depth)
            .filter(|_| is_hidden(a) || is_hidden(b))?;
        // A value that serves as its own condition is 0 wherever it is chosen.
        let is_zero = !shows && self.bare(shown) == self.bare(condition);
        Some(if is_zero { outer } else { outer.and(self.additive(shown, scores, depth)?) })
    }

    fn is_zero_or_one(&self, node: NodeId) -> bool {
        let node = self.bare(node);
        let inner = self.complemented(node).map_or(node, |inner| self.bare(inner));
        self.dtype(inner) == Dtype::Bool
            || self.dtype(inner).is_integer() && self.is_from_input(inner)
    }

    fn is_from_input(&self, node: NodeId) -> bool {
        let node = self.view(node, |own: &Reshape| own.x).unwrap_or(node);
        self.view(self.bare(node), |_: &Input| ()).is_some()
    }

    /// `x`, if the node is `1 - x`.
    fn complemented(&self, node: NodeId) -> Option<NodeId> {
        self.operands_of(node, BinaryOp::Sub)
            .filter(|own| self.uniform(own[0]) == Some(1.0))
            .map(|own| own[1])
    }

    fn boolean(&self, node: NodeId, shows: bool, scores: &Scores, depth: usize) -> Option<Mask> {
        let (node, depth) = (self.bare(node), depth.checked_sub(1)?);
        if let Some(number) = self.uniform(node).or_else(|| self.ramp_in(node)?.uniform()) {
            return ((number != 0.0) == shows).then(Mask::default);
        }
        let both = self.operands_of(node, if shows { BinaryOp::Min } else { BinaryOp::Max });
        if let Some([a, b]) = both.filter(|_| self.dtype(node) == Dtype::Bool) {
            return Some(
                self.boolean(a, shows, scores, depth)?.and(self.boolean(b, shows, scores, depth)?),
            );
        }
        if let Some(inner) = self.complemented(node).filter(|_| self.is_zero_or_one(node)) {
            return self.boolean(inner, !shows, scores, depth);
        }
        if let Some((op, a, b)) = self.view(node, |own: &Comparison| (own.op, own.a, own.b)) {
            if let (CompareOp::Eq | CompareOp::Ne, Some(0.0)) = (op, self.uniform(b)) {
                return self.boolean(a, shows == (op == CompareOp::Ne), scores, depth);
            } else if let Some(causal) = self.compared_ramps(op, [a, b], shows, scores) {
                return Some(causal);
            }
        }
        // Trilu keeps a value where its condition holds.
        if let Some((condition, a, b)) =
            self.view(node, |own: &Choice| (own.condition, own.a, own.b))
            && let (Some(a), Some(b)) = (self.uniform(a), self.uniform(b))
            && (a != 0.0) != (b != 0.0)
        {
            return self.boolean(condition, shows == (a != 0.0), scores, depth);
        }
        let (shape, inner) = (self.shape(node), scores.len() - 2);
        if shape.iter().rev().skip(1).take(inner).all(|dim| dim.is(1)) {
            return Some(Mask { is_causal: false, keys: vec![(node, shows)] });
        }
        self.stored_mask(node, scores, &|number| Some((number != 0.0) == shows))
    }

    /// The kernel's query `t` sees the keys up to `t + keys - queries`.
    fn compared_ramps(
        &self,
        op: CompareOp,
        [a, b]: [NodeId; 2],
        shows: bool,
        scores: &Scores,
    ) -> Option<Mask> {
        use CompareOp::*;
        // A key is shown where `high - low` is at least `gap`.
        let (low, high, gap) = match (op, shows) {
            (Le, true) | (Gt, false) => (a, b, 0.0),
            (Ge, true) | (Lt, false) => (b, a, 0.0),
            (Lt, true) | (Ge, false) => (a, b, 1.0),
            (Gt, true) | (Le, false) => (b, a, 1.0),
            (Eq | Ne, _) => return None,
        };
        let margin = self.add_ramps(self.ramp_in(high)?, -1.0, self.ramp_in(low)?)?;
        let [queries, keys] = [2, 1].map(|from_end| &scores[scores.len() - from_end]);
        let is_diagonal =
            margin.slopes[..2] == [-1.0, 1.0] && margin.slopes[2..].iter().all(|&own| own == 0.0);
        let lead = self.number(self.difference(margin.start, gap).ok()?).dim().ok()?;
        (is_diagonal && lead.plus(queries).equals(keys)).then(Mask::causal)
    }

    /// A constant that is a lower triangle, or the corner of one that older models slice from a buffer.
    fn stored_mask(
        &self,
        mut node: NodeId,
        scores: &Scores,
        shows: &dyn Fn(f64) -> Option<bool>,
    ) -> Option<Mask> {
        while let Some(Some(x)) = self.view(node, |own: &Crop| {
            let [start, _, step] = own.bounds.map(|bound| self.count(bound));
            (start.is(0.0) && step.is(1.0)).then_some(own.x)
        }) {
            node = self.bare(x);
        }
        let stored = self.stored(node).filter(|_| self.source(node) == Source::Constants)?;
        let [queries, keys] = [2, 1].map(|from_end| &scores[scores.len() - from_end]);
        let side = stored.shape.width();
        let is_square = side > 1
            && stored.shape.count() == side * side
            && stored.shape.without_last(1).width() == side;
        let is_triangle = is_square
            && stored
                .numbers()
                .ok()?
                .enumerate()
                .all(|(at, own)| shows(own) == Some(at % side <= at / side));
        (is_triangle && queries.equals(keys)).then(Mask::causal)
    }

    /// The kernel's mask of (batch, keys), for keys of (batch, keys, channels).
    pub(super) fn key_mask(&self, mask: &Mask, keys: NodeId) -> Result<Option<NodeId>> {
        let mut all = None;
        for &(node, shows) in &mask.keys {
            let sizes = self.sizes(node)?;
            let (batch, last) = sizes.split_at(sizes.len().saturating_sub(1));
            let rows = self.reshape(node, &[self.product_of(batch)?, self.product_of(last)?])?;
            let own = self.compare(if shows { CompareOp::Ne } else { CompareOp::Eq }, rows, 0.0)?;
            all = Some(all.map_or(Ok(own), |all| self.least(all, own))?);
        }
        let sizes = self.sizes(keys)?;
        all.map(|all| self.expand(all, &sizes[..2])).transpose()
    }
}
