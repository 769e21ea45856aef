//! Layer norm and RMS norm, and the weights and biases that follow a norm.

use crate::onnx::prelude::*;

impl Builder {
    /// The operand and the axis, if the node is a mean over one axis that is kept.
    fn mean_of(&self, node: NodeId) -> Option<(NodeId, i32)> {
        self.view(node, |own: &Reduction| match (own.op, &own.axes[..], own.keeps_axes) {
            (ReduceOp::Mean, &[axis], true) => Some((own.x, axis)),
            _ => None,
        })?
    }

    fn is_square_of(&self, node: NodeId, x: NodeId) -> bool {
        let power =
            self.operands_of(node, BinaryOp::Pow).map(|[base, power]| (base, self.literal(power)));
        power == Some((x, Some(2.0))) || self.operands_of(node, BinaryOp::Mul) == Some([x, x])
    }

    /// `x / sqrt(variance)`, where the variance is the mean of `x^2` plus eps.
    fn norm(&self, x: NodeId, variance: Option<NodeId>) -> Result<Option<NodeId>> {
        let find = || {
            let (mean, eps) = self.with_number(variance?, BinaryOp::Add)?;
            let (_, axis) = self.mean_of(mean).filter(|own| self.is_square_of(own.0, x))?;
            let channels = self.shape(x)[axis as usize].fixed().filter(|&own| own > 0)?;
            let difference = self.operands_of(x, BinaryOp::Sub);
            let centred = difference.filter(|&[x, mean]| self.mean_of(mean) == Some((x, axis)));
            let settings = NormSettings { centred: centred.is_some(), eps, axis };
            // A checkpoint has RMS norm only over the last axis.
            let is_stored = settings.centred || axis as usize + 1 == self.rank(x);
            let fits = self.rank(x) >= 2 && (0.0..1.0).contains(&eps) && is_stored;
            fits.then_some((centred.map_or(x, |own| own[0]), channels, settings))
        };
        let add = |(x, channels, settings)| {
            let weight = self.filled(self.floats, [channels], 1.0)?;
            self.add(Norm { x, weight, bias: None, settings })
        };
        find().map(add).transpose()
    }

    pub(super) fn norm_by_deviation(&self, x: NodeId, divisor: NodeId) -> Result<Option<NodeId>> {
        self.norm(x, self.argument_of(divisor, UnaryOp::Sqrt))
    }

    pub(super) fn norm_by_reciprocal(&self, x: NodeId, factor: NodeId) -> Result<Option<NodeId>> {
        match [BinaryOp::Div, BinaryOp::Pow].map(|op| self.operands_of(factor, op)) {
            [Some([one, root]), _] if self.literal(one) == Some(1.0) => {
                self.norm_by_deviation(x, root)
            }
            [_, Some([variance, power])] if self.literal(power) == Some(-0.5) => {
                self.norm(x, Some(variance))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn norm_with_weight(&self, y: NodeId, factor: NodeId) -> Result<Option<NodeId>> {
        let node = self.node(y);
        if let Some(&Norm { x, weight, bias: None, settings }) = node.operator_as()
            && self.uniform(weight) == Some(1.0)
            && let Some(weight) = self.vector_for(factor, y, settings.axis as usize)?
        {
            return self.add(Norm { x, weight, bias: None, settings }).map(Some);
        }
        if let Some(own @ &ChannelNorm { over: Over::Groups(_), .. }) = node.operator_as()
            && [own.weight, own.bias].map(|vector| self.uniform(vector)) == [Some(1.0), Some(0.0)]
            && let Some(weight) = self.vector_for(factor, y, 1)?
        {
            return self.add(ChannelNorm { weight, ..*own }).map(Some);
        }
        Ok(None)
    }

    pub(super) fn norm_with_bias(&self, y: NodeId, term: NodeId) -> Result<Option<NodeId>> {
        let node = self.node(y);
        if let Some(own @ &Norm { bias: None, settings, .. }) = node.operator_as()
            && settings.centred
            && let bias @ Some(_) = self.vector_for(term, y, settings.axis as usize)?
        {
            return self.add(Norm { bias, ..*own }).map(Some);
        }
        if let Some(own @ &ChannelNorm { over: Over::Groups(_), .. }) = node.operator_as()
            && self.uniform(own.bias) == Some(0.0)
            && let Some(bias) = self.vector_for(term, y, 1)?
        {
            return self.add(ChannelNorm { bias, ..*own }).map(Some);
        }
        Ok(None)
    }
}
