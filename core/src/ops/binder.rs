//! The checks that all ops share: device, writability and overlap.

use std::ops::Deref;

use super::Runnable;
use crate::base::{Result, ensure};
use crate::memory::{DeviceId, View, overlaps, overlaps_itself, same_elements};

pub trait Op: Sized {
    /// Checks shapes, dtypes and parameters.
    fn check(&self) -> Result;

    fn operands(&self) -> impl AsRef<[Operand<'_>]>;

    /// For a profile: the function that it applies, where it has a choice.
    fn variant(&self) -> Option<&'static str> {
        None
    }

    /// For a profile: the multiplications and additions of its products.
    fn flops(&self) -> f64 {
        0.0
    }
}

#[derive(Clone, Copy)]
pub struct Operand<'a> {
    name: &'static str,
    view: Option<&'a View>,
    written: bool,
    may_equal: &'static [&'static str],
}

impl<'a> Operand<'a> {
    #[inline(always)]
    pub fn input(name: &'static str, view: impl Into<Option<&'a View>>) -> Self {
        Self { name, view: view.into(), written: false, may_equal: &[] }
    }

    #[inline(always)]
    pub fn output(name: &'static str, view: impl Into<Option<&'a View>>) -> Self {
        Self { written: true, ..Self::input(name, view) }
    }

    /// Names the inputs that this output may replace in place.
    #[inline(always)]
    pub fn may_equal(self, inputs: &'static [&'static str]) -> Self {
        Self { may_equal: inputs, ..self }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn view(&self) -> Option<&View> {
        self.view
    }
}

/// Proof that an op may run on the device that it was checked for.
pub struct Checked<'a, O: ?Sized>(&'a O);

impl<'a, O: Op> Checked<'a, O> {
    #[inline]
    pub fn new(op: &'a O, device: DeviceId) -> Result<Self> {
        op.check()?;
        let operands = op.operands();
        if !is_plain(operands.as_ref(), device) {
            bind(operands.as_ref(), device)?;
        }
        Ok(Self(op))
    }
}

impl<'a, O: Runnable> Checked<'a, O> {
    #[inline]
    pub fn erased(self) -> Checked<'a, dyn Runnable> {
        Checked(self.0)
    }
}

impl<'a, O: ?Sized> Checked<'a, O> {
    pub(super) fn trusted(op: &'a O) -> Self {
        Self(op)
    }
}

impl<O: ?Sized> Clone for Checked<'_, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<O: ?Sized> Copy for Checked<'_, O> {}

impl<O: ?Sized> Deref for Checked<'_, O> {
    type Target = O;

    fn deref(&self) -> &O {
        self.0
    }
}

/// A few operands that pass [`bind`] at a glance. Unrolled, this spares a small op its loops.
#[inline(always)]
fn is_plain(operands: &[Operand], device: DeviceId) -> bool {
    let [first, second, out] = operands else { return false };
    let (Some(a), Some(b), Some(written)) = (first.view, second.view, out.view) else {
        return false;
    };
    let is_apart = |input: &View| {
        let (own, other) = (written.addresses(), input.addresses());
        input.device() == device && (own.end <= other.start || other.end <= own.start)
    };
    !(first.written || second.written)
        && written.device() == device
        && written.is_writable()
        && written.is_packed()
        && is_apart(a)
        && is_apart(b)
}

pub fn bind(operands: &[Operand], device: DeviceId) -> Result {
    for (position, operand) in operands.iter().enumerate() {
        let (name, Some(view)) = (operand.name, operand.view) else { continue };
        ensure!(
            view.device() == device,
            WrongDevice,
            "{name} belongs to another device, or is host memory"
        );
        if !operand.written {
            continue;
        }
        ensure!(view.is_writable(), Argument, "{name} is an output, but its buffer is read-only");
        ensure!(
            !overlaps_itself(view),
            Overlap,
            "{name} overlaps itself: shape {}, strides {}",
            view.shape(),
            view.strides()
        );
        for (other_position, other) in operands.iter().enumerate() {
            let Some(other_view) = other.view.filter(|_| other_position != position) else {
                continue;
            };
            let in_place =
                || operand.may_equal.contains(&other.name) && same_elements(view, other_view);
            ensure!(
                !overlaps(view, other_view) || in_place(),
                Overlap,
                "{name} overlaps {}",
                other.name
            );
        }
    }
    Ok(())
}
