//! What dense layers share, whether or not their weight is quantized.

use super::prelude::*;
use crate::ops::reduce::{Reduce, ReduceOp};

pub(super) fn rows(view: View) -> View {
    view.as_rows().expect("the rows of a value are evenly spaced")
}

pub(super) fn bias_gradient(walk: &mut Walk, bias: ValueId, dy: ValueId) {
    walk.derive(bias, |out| {
        let sum = instruction!(reads(dy), writes(out), |ops| {
            ops.push(Reduce { op: ReduceOp::Sum, x: rows(dy), axis: Some(0), mode: ops.mode, out })
        });
        sum.with_pitch(Pitch::Any).accumulating()
    });
}
