//! Does with a model all that a program might, since a graph that loads must be safe to run.

use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use pulsatrix::*;

use crate::calls::{Owned, Tensor, accepted, defaults, first, made, required, summary};
use crate::host::Host;

const ROWS: i64 = 2;
/// Larger models are valid, but slow.
const MAX_ELEMENTS: i64 = 1 << 12;
const MAX_PARAMETERS: usize = 256;

pub fn exercise(host: &Host, model: *mut px_model, optimizer: *mut px_optimizer) -> Option<()> {
    let about = summary(px_model_summarize, model);
    (about.parameter_count <= MAX_PARAMETERS).then_some(())?;
    prepare_picture(host, model);

    let input = |index| small(host, made(|out| px_model_input_shape(model, index, out))?);
    let inputs: Vec<_> = (0..about.input_count).map(input).collect::<Option<_>>()?;
    inputs
        .iter()
        .try_for_each(|own| required(px_fill(host.device, px_scalar_i64(1), Some(&own.0))))?;
    let outputs = outputs_for(host, model, &inputs, about.output_count)?;
    let ((x, xs), (y, ys)) = ((first(&inputs), inputs.len()), (first(&outputs), outputs.len()));
    let relevance: Vec<_> = inputs
        .iter()
        .map(|Tensor(own)| host.tensor(PX_DTYPE_F32, &own.shape[..own.rank as usize]))
        .collect::<Option<_>>()?;
    let state = Owned(made(|out| px_state_create(host.device, 16, out))?, px_state_free);
    let fit = px_fit_options { epochs: 1, batch_size: 1, ..defaults(px_fit_options_init) };
    // SAFETY: the arrays have these counts, and the options and results may be NULL.
    unsafe {
        accepted(px_model_predict(model, x, xs, y, ys));
        accepted(px_model_explain(model, x, xs, null(), first(&relevance), xs, null_mut(), 0));
        (0..2).try_for_each(|_| accepted(px_model_feed(model, state.0, x, xs, y, ys)));
        accepted(px_model_generate(model, &0, 1, 2, null(), [0; 2].as_mut_ptr(), null_mut()));
        required(px_fill(host.device, px_scalar_i64(0), Some(&outputs[0].0)));
        accepted(px_model_loss_and_gradient(model, PX_LOSS_MSE, x, xs, y, 1, 0, 0, None));
        accepted(px_model_fit(model, optimizer, PX_LOSS_MSE, x, xs, y, 1, &fit, null_mut()));
    }
    Some(())
}

/// Of that shape, with more rows.
fn small(host: &Host, mut like: px_tensor) -> Option<Tensor> {
    let shape = &mut like.shape[..like.rank as usize];
    *shape.first_mut()? = ROWS;
    is_small(shape).then(|| host.tensor(like.dtype, shape))?
}

fn is_small(shape: &[i64]) -> bool {
    shape.iter().fold(1, |count, &extent| extent.saturating_mul(count)) <= MAX_ELEMENTS
}

fn outputs_for(
    host: &Host,
    model: *mut px_model,
    inputs: &[Tensor],
    count: usize,
) -> Option<Vec<Tensor>> {
    let mut likes = vec![inputs[0].0; count];
    // SAFETY: the arrays have these counts.
    accepted(unsafe {
        px_model_infer_shapes(model, first(inputs), inputs.len(), null(), count, likes.as_mut_ptr())
    })?;
    let output = |like: &px_tensor| {
        let shape = &like.shape[..like.rank as usize];
        is_small(shape).then(|| host.tensor(like.dtype, shape))?
    };
    likes.iter().map(output).collect()
}

fn prepare_picture(host: &Host, model: *mut px_model) -> Option<()> {
    let (picture, out) =
        (host.tensor(PX_DTYPE_U8, &[5, 7, 3])?, host.tensor(PX_DTYPE_F32, &[3, 4, 4])?);
    accepted(px_model_prepare_picture(model, Some(&picture.0), Some(&out.0)))
}

/// `check` is [`accepted`] or [`required`].
pub fn load(
    host: &Host,
    name: &str,
    check: fn(px_status) -> Option<()>,
) -> Option<(Owned<px_model>, Owned<px_optimizer>)> {
    let (path, mut model, mut optimizer) =
        (host.path(name), MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: a string; a call that succeeds writes both handles.
    unsafe {
        check(px_model_load(host.device, path.as_ptr(), Some(&mut model), Some(&mut optimizer)))?;
        let optimizer = Owned(optimizer.assume_init(), px_optimizer_free);
        Some((Owned(model.assume_init(), px_model_free), optimizer))
    }
}
