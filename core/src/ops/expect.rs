//! The pieces of which ops build their checks. An absent operand passes each of them.

use crate::base::{Dims, Dtype, Result, ensure};
use crate::memory::View;

#[inline]
pub fn expect_shape<'a>(name: &str, view: impl Into<Option<&'a View>>, expected: &Dims) -> Result {
    let Some(shape) = view.into().map(View::shape) else { return Ok(()) };
    ensure!(shape == expected, Shape, "{name} has shape {shape}, expected {expected}");
    Ok(())
}

#[inline]
pub fn expect_dtype<'a>(name: &str, view: impl Into<Option<&'a View>>, expected: Dtype) -> Result {
    let Some(dtype) = view.into().map(View::dtype) else { return Ok(()) };
    ensure!(dtype == expected, Dtype, "{name} has dtype {dtype}, expected {expected}");
    Ok(())
}

/// The dtype of `model`, or the wider one in which that is computed.
pub fn expect_dtype_or_wider<'a>(
    name: &str,
    view: impl Into<Option<&'a View>>,
    model: &View,
) -> Result {
    let view = view.into().filter(|view| view.dtype() != model.dtype().computed());
    expect_dtype(name, view, model.dtype())
}

#[inline]
pub fn expect_like<'a>(name: &str, view: impl Into<Option<&'a View>>, model: &View) -> Result {
    let view = view.into();
    expect_dtype(name, view, model.dtype())?;
    expect_shape(name, view, model.shape())
}

pub fn expect_float<'a>(name: &str, view: impl Into<Option<&'a View>>) -> Result {
    let Some(dtype) = view.into().map(View::dtype) else { return Ok(()) };
    ensure!(dtype.is_float(), Dtype, "{name} has dtype {dtype}, expected a floating-point dtype");
    Ok(())
}

pub fn expect_integer(name: &str, view: &View) -> Result {
    let dtype = view.dtype();
    ensure!(dtype.is_integer(), Dtype, "{name} has dtype {dtype}, expected an integer dtype");
    Ok(())
}

#[inline]
pub fn expect_accepted(
    name: &str,
    view: &View,
    op: impl std::fmt::Display,
    accepted: bool,
) -> Result {
    ensure!(accepted, Dtype, "{name} has dtype {}, which {op} does not support", view.dtype());
    Ok(())
}

pub fn expect_rank_at_least(name: &str, view: &View, least: usize) -> Result {
    let shape = view.shape();
    ensure!(
        shape.len() >= least,
        Shape,
        "{name} has shape {shape}, expected a rank of at least {least}"
    );
    Ok(())
}

/// One element, at any rank.
pub fn expect_single<'a>(name: &str, view: impl Into<Option<&'a View>>) -> Result {
    let Some(shape) = view.into().map(View::shape) else { return Ok(()) };
    ensure!(shape.count() == 1, Shape, "{name} has shape {shape}, expected a single element");
    Ok(())
}

/// The shape of `x` with `axis` dropped or kept as 1.
pub fn expect_reduced<'a>(
    name: &str,
    view: impl Into<Option<&'a View>>,
    x: &View,
    axis: usize,
) -> Result {
    let view = view.into().filter(|view| *view.shape() != x.shape().with(axis, 1));
    expect_shape(name, view, &x.shape().without(axis))
}

/// A float for each row of `x`.
pub fn expect_per_row<'a>(name: &str, view: impl Into<Option<&'a View>>, x: &View) -> Result {
    let view = view.into();
    expect_float(name, view)?;
    expect_reduced(name, view, x, x.rank() - 1)
}

/// The most channels of an attention head, which a GPU keeps in registers.
pub const MAX_HEAD_SIZE: usize = 256;

pub fn expect_heads(name: &str, view: &View) -> Result {
    let shape = view.shape();
    ensure!(
        shape.len() == 4,
        Shape,
        "{name} has shape {shape}, expected [batch, length, heads, channels]"
    );
    check_head_size(shape.width())
}

pub fn check_head_size(size: usize) -> Result {
    ensure!(
        (1..=MAX_HEAD_SIZE).contains(&size),
        Shape,
        "a head has {size} channels, expected 1 to {MAX_HEAD_SIZE}"
    );
    Ok(())
}

/// A float for each position of the second axis.
pub fn expect_per_channel(name: &str, view: &Option<View>, x: &View) -> Result {
    expect_dtype_or_wider(name, view, x)?;
    expect_shape(name, view, &[x.shape()[1]].into())
}

/// Of that shape, in the dtype of the activations `x` or the wider one.
pub fn expect_relevance<'a>(
    name: &str,
    view: impl Into<Option<&'a View>>,
    x: &View,
    shape: &Dims,
) -> Result {
    let view = view.into();
    expect_dtype_or_wider(name, view, x)?;
    expect_shape(name, view, shape)
}

pub fn expect_broadcast<'a>(name: &str, view: impl Into<Option<&'a View>>, to: &Dims) -> Result {
    let Some(shape) = view.into().map(View::shape) else { return Ok(()) };
    ensure!(
        shape.broadcast(to) == Some(*to),
        Shape,
        "{name} has shape {shape}, which does not broadcast to {to}"
    );
    Ok(())
}

/// This shape, in the dtype of `model` or the wider one in which that is computed.
#[inline(never)]
pub fn expect_beside(name: &str, view: &Option<View>, model: &View, shape: &Dims) -> Result {
    expect_dtype_or_wider(name, view, model)?;
    expect_shape(name, view, shape)
}

/// What ops take whose kernels compute in f32 alone.
pub fn is_narrow_float(dtype: Dtype) -> bool {
    dtype.is_float() && dtype != Dtype::F64
}

#[inline(never)]
pub fn expect_narrow_float(name: &str, view: &View) -> Result {
    let dtype = view.dtype();
    ensure!(is_narrow_float(dtype), Dtype, "{name} has dtype {dtype}, expected f32, f16 or bf16");
    Ok(())
}
