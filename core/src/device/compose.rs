//! Calls that are made of several primitives, so that every back end has them. All of those are
//! checked, and their temporaries allocated, before the first one runs.

use super::Device;
use crate::base::{Dims, Dtype, Result};
use crate::memory::{Tensor, View};
use crate::ops::{Operand, Sequence, bind};

pub(super) struct Composition<'a> {
    /// Of the temporaries.
    pub dtype: Dtype,
    pub ops: Sequence<'a>,
    device: &'a Device,
    temporaries: &'a mut Vec<Tensor>,
}

impl Composition<'_> {
    pub fn scratch(&mut self, shape: &Dims) -> Result<View> {
        let tensor = self.device.tensor(self.dtype, *shape)?;
        let view = tensor.view();
        self.temporaries.push(tensor);
        Ok(view)
    }
}

impl Device {
    /// `operands` are the caller's.
    pub(super) fn compose(
        &self,
        dtype: Dtype,
        operands: &[Operand],
        lower: impl FnOnce(&mut Composition) -> Result,
    ) -> Result {
        bind(operands, self.id())?;
        let (mut prepared, temporaries) = (Vec::new(), &mut Vec::new());
        let ops = Sequence::new(self.id(), &mut prepared);
        lower(&mut Composition { dtype, ops, device: self, temporaries })?;
        self.replay(&prepared)
    }
}
