use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::{Holder, run_op};
use super::{px_device, px_status, px_tensor, px_unary_op, px_write_mode};
use crate::base::Result;
use crate::memory::View;
use crate::ops::conv::{Col2Im, Conv, ConvBackward, Im2Col};
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::MathMode;
use crate::ops::window::{Slide, Window};

/// A window that slides over images of shape (batch, channels, height, width). Each field has an
/// entry for the height and then one for the width. Along each axis, the output has `(size + 2 *
/// padding - dilation * (kernel - 1) - 1) / stride + 1` positions.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_window_options {
    pub struct_size: usize,
    /// The size of the window. In a call that takes a weight, 0 means the weight's kernel size.
    /// Default: 0.
    pub kernel: [i64; 2],
    /// The step between windows. A value of 0 means 1, or in pooling the kernel size. Default: 0.
    pub stride: [i64; 2],
    /// The padding on each of the two sides. Default: 0.
    pub padding: [i64; 2],
    /// The spacing between the kernel's elements. Default: 1.
    pub dilation: [i64; 2],
}

growable!(px_window_options: 72);

const DEFAULTS: px_window_options = px_window_options {
    struct_size: 0,
    kernel: [0; 2],
    stride: [0; 2],
    padding: [0; 2],
    dilation: [1; 2],
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_window_options_init(
    options: *mut px_window_options,
    size: usize,
) -> px_status {
    guard("px_window_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Computes a 2D convolution with zero padding, as PyTorch's conv2d does.
///
/// `x` is a float tensor of shape (batch, channels, height, width). `weight` has shape
/// (outputs, channels / groups, kernel height, kernel width), and `out` has shape
/// (batch, outputs, output height, output width). `bias` has shape (outputs). It may be NULL, and
/// may be f32 if `x` is half precision. Any strides work, but channels-last images, passed as
/// transposed views, are the fastest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_conv2d(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    window: *const px_window_options,
    groups: i64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_conv2d", || {
        let held = &mut Holder::default();
        let (device, weight) = (open_device(device)?, held.operand("weight", weight)?);
        // SAFETY: a struct, as documented.
        let window = unsafe { read_conv_window(window, &weight) }?;
        device.run(Conv {
            math: MathMode::Exact,
            forms: None,
            x: held.operand("x", x)?,
            weight,
            window,
            groups: size("groups", groups)?,
            scale: None,
            bias: held.optional("bias", bias)?,
            residual: None,
            activation: UnaryOp::Identity,
            out: held.operand("out", out)?,
        })
    })
}

/// Computes px_conv2d and the steps that follow it in one pass:
/// `out = activation(scale * convolution + bias + residual)`. `scale` follows the rules of `bias`.
/// `residual` has the shape and dtype of `out`, and `out` may overwrite it. Each of `scale`, `bias`
/// and `residual` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_conv2d_fused(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    window: *const px_window_options,
    groups: i64,
    scale: Option<&px_tensor>,
    residual: Option<&px_tensor>,
    activation: px_unary_op,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_conv2d_fused", || {
        let held = &mut Holder::default();
        let (device, weight) = (open_device(device)?, held.operand("weight", weight)?);
        // SAFETY: a struct, as documented.
        let window = unsafe { read_conv_window(window, &weight) }?;
        device.run(Conv {
            math: MathMode::Exact,
            forms: None,
            x: held.operand("x", x)?,
            weight,
            window,
            groups: size("groups", groups)?,
            scale: held.optional("scale", scale)?,
            bias: held.optional("bias", bias)?,
            residual: held.optional("residual", residual)?,
            activation: decode("activation", activation)?,
            out: held.operand("out", out)?,
        })
    })
}

/// Computes the gradients of px_conv2d. Each of `dx`, `dweight` and `dbias` may be NULL. `dweight`
/// and `dbias` may be f32 if `x` is half precision.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_conv2d_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    window: *const px_window_options,
    groups: i64,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight: Option<&px_tensor>,
    dbias: Option<&px_tensor>,
) -> px_status {
    guard("px_conv2d_backward", || {
        let held = &mut Holder::default();
        let (device, weight) = (open_device(device)?, held.operand("weight", weight)?);
        // SAFETY: a struct, as documented.
        let window = unsafe { read_conv_window(window, &weight) }?;
        device.run(ConvBackward {
            through_relu: false,
            math: MathMode::Exact,
            forms: None,
            x: held.operand("x", x)?,
            weight,
            window,
            groups: size("groups", groups)?,
            dy: held.operand("dy", dy)?,
            mode: decode("mode", mode)?,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dweight", dweight)?,
            dbias: held.optional("dbias", dbias)?,
        })
    })
}

/// Copies the patches of the float images `x` into `columns`, as PyTorch's unfold does. `columns`
/// has shape (batch, channels * kernel height * kernel width, output height * output width).
/// px_conv2d does not need this step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_im2col(
    device: *mut px_device,
    x: Option<&px_tensor>,
    window: *const px_window_options,
    columns: Option<&px_tensor>,
) -> px_status {
    guard("px_im2col", || {
        // SAFETY: a struct, as documented.
        let window = unsafe { read_window(window, false) }?;
        run_op!(device, Im2Col { window: window }, x, columns)
    })
}

/// Adds each element of `columns` to the element of `x` that px_im2col would copy it from. This is
/// the adjoint of px_im2col.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_col2im_add(
    device: *mut px_device,
    columns: Option<&px_tensor>,
    window: *const px_window_options,
    x: Option<&px_tensor>,
) -> px_status {
    guard("px_col2im_add", || {
        // SAFETY: a struct, as documented.
        let window = unsafe { read_window(window, false) }?;
        run_op!(device, Col2Im { window: window }, columns, x)
    })
}

/// A negative size becomes a huge one, which the ops refuse.
pub(super) unsafe fn read_window(options: *const px_window_options, pools: bool) -> Result<Window> {
    // SAFETY: the caller passes a struct or NULL.
    let px_window_options { kernel, stride, padding, dilation, .. } =
        unsafe { read_struct("window", options, DEFAULTS) }?;
    Ok([0, 1].map(|axis| Slide {
        kernel: kernel[axis] as usize,
        stride: match stride[axis] {
            0 if pools => kernel[axis] as usize,
            0 => 1,
            stride => stride as usize,
        },
        padding: padding[axis] as usize,
        dilation: dilation[axis] as usize,
    }))
}

pub(super) unsafe fn read_conv_window(
    options: *const px_window_options,
    weight: &View,
) -> Result<Window> {
    // SAFETY: the caller passes a struct or NULL.
    let mut window = unsafe { read_window(options, false) }?;
    for (slide, &kernel) in
        window.iter_mut().zip(weight.shape().iter().skip(2)).filter(|(slide, _)| slide.kernel == 0)
    {
        slide.kernel = kernel;
    }
    Ok(window)
}
