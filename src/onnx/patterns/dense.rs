//! Products with a weight, and their biases.

use crate::onnx::builder::Source;
use crate::onnx::prelude::*;

impl Builder {
    pub fn matmul(&self, a: NodeId, b: NodeId) -> Result<NodeId> {
        let dtype = self.dtype(a);
        if !dtype.is_float() {
            let [a, b] = [self.cast(a, Dtype::F64)?, self.cast(b, Dtype::F64)?];
            return self.cast(self.add(Matmul { a, b })?, dtype);
        }
        // It also checks the shapes for the patterns.
        let plain = self.add(Matmul { a, b })?;
        let is_weight = self.source(b) < Source::Inputs
            && self.fixed_shape(b).is_some_and(|own| own.len() == 2);
        match self.dtype(plain) == self.floats && self.rank(a) >= 2 {
            true if is_weight => self.dense(a, self.transpose(b, &[1, 0])?),
            true => Ok(self.attention(a, b)?.unwrap_or(plain)),
            false => Ok(plain),
        }
    }

    /// The weight is of (outputs, inputs). Gemm takes only matrices, so exporters flatten a sequence
    /// before it. The reshape moves behind the layer, where it meets its inverse.
    pub fn dense(&self, x: NodeId, weight: NodeId) -> Result<NodeId> {
        let keeps_features = |&whole: &NodeId| {
            self.rank(x) == 2
                && self.rank(whole) > 2
                && self.shape(whole).width().equals(&self.shape(x)[1])
        };
        match self.view(x, |own: &Reshape| own.x).filter(keeps_features) {
            Some(x) => {
                let y = self.add(Linear { x, weight, bias: None })?;
                self.reshape(y, &[Count::REST, self.size(weight, 0)?])
            }
            None => self.add(Linear { x, weight, bias: None }),
        }
    }

    pub(super) fn dense_with_bias(&self, y: NodeId, term: NodeId) -> Result<Option<NodeId>> {
        let product = self.view(y, |own: &Reshape| own.x).unwrap_or(y);
        let node = self.node(product);
        if let Some(own @ &Linear { bias: None, .. }) = node.operator_as()
            && self.rank(y) > 0
            && self.shape(y).width().equals(&node.result.shape.width())
            && let bias @ Some(_) = self.vector_for(term, y, self.rank(y) - 1)?
        {
            let biased = self.add(Linear { bias, ..*own })?;
            return if product == y { Ok(biased) } else { self.reshape(biased, &self.sizes(y)?) }
                .map(Some);
        }
        // Converters from TensorFlow give a convolution its bias in this way.
        if let Some(own @ &Conv { bias: None, .. }) = self.node(y).operator_as()
            && let bias @ Some(_) = self.vector_for(term, y, 1)?
        {
            return self.add(Conv { bias, ..*own }).map(Some);
        }
        Ok(None)
    }
}
