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

/// A window that slides over images of (batch, channels, height, width). Each field is for the
/// height and then the width. Along an axis it has
/// `(size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1` positions.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_window_options {
    pub struct_size: usize,
    /// 0, the default, stands for the weight's where there is one.
    pub kernel: [i64; 2],
    /// 0, the default, stands for 1, and in pooling for the kernel.
    pub stride: [i64; 2],
    /// On both sides; 0.
    pub padding: [i64; 2],
    /// The distance between the kernel's taps; 1.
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

/// Sets the defaults. `size` is `sizeof *options`.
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

/// Convolves as PyTorch does, with zeros as padding. `x` is floats of (batch, channels, height, width),
/// `weight` (outputs, channels / groups, kernel height, kernel width), and `out` (batch, outputs, and
/// the window's positions). `bias` is (outputs), and may be NULL, or f32 beside a half `x`. Any strides
/// serve; images whose channels lie together, viewed by transposing, are the fastest.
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

/// px_conv2d and more in one pass: `out = activation(scale * convolution + bias + residual)`. `scale` is
/// like `bias`, and `residual` like `out`, which may replace it. Each of the three may be NULL.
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

/// The gradients of px_conv2d. Each may be NULL, and `dweight` and `dbias` may be f32 beside a half `x`.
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

/// Copies the patches of float images into `columns` of (batch, channels * kernel height * kernel
/// width, positions down * positions across), as PyTorch's unfold does. px_conv2d does not need it.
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

/// The adjoint of px_im2col: adds each element of `columns` to the element of `x` that it stands for.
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
