//! Convolutions on tensor cores: a pointwise one as the vendor's product, and others through cuDNN.
//! Those write plain sums with the channels last, and one pass does the rest.

use super::pointwise;
use crate::base::{Dims, Dtype, Result};
use crate::gpu::Gpu;
use crate::gpu::chain::Formula;
use crate::gpu::driver::FAST_ALIGNMENT;
use crate::gpu::driver::cudnn::{Computes, ConvCall, ConvShape, Cudnn};
use crate::gpu::queue::Command;
use crate::memory::{View, overlaps};
use crate::ops::WriteMode;
use crate::ops::conv::{Conv, ConvBackward};
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::MathMode;
use crate::ops::window::Window;

impl Gpu {
    /// Says whether the convolution has been taken care of.
    pub(super) fn convolve_by_vendor(&mut self, op: &Conv) -> Result<bool> {
        let dtype = op.out.dtype();
        let has_rest =
            op.scale.or(op.bias).or(op.residual).is_some() || op.activation != UnaryOp::Identity;
        if has_rest && dtype.is_half() && op.math != MathMode::Half {
            return Ok(false);
        }
        let plain = Conv {
            forms: None,
            scale: None,
            bias: None,
            residual: None,
            activation: UnaryOp::Identity,
            ..*op
        };
        let keeps_out = op.residual.is_some_and(|residual| overlaps(&residual, &op.out));
        if !keeps_out && self.offer_to_vendor(pointwise::forward(&plain))? {
            return self.finish_convolution(op, &op.out).map(|()| true);
        }
        let tensors = [op.x, op.weight, op.out];
        self.through_cudnn(
            Computes::Output,
            tensors,
            (&op.window, op.math),
            keeps_out,
            &|gpu, sums| {
                if has_rest || *sums != op.out { gpu.finish_convolution(op, sums) } else { Ok(()) }
            },
        )
    }

    /// The same for the gradient of the input or of the weight.
    pub(super) fn differentiate_by_cudnn(
        &mut self,
        op: &ConvBackward,
        computes: Computes,
        out: &View,
    ) -> Result<bool> {
        let (dtype, accumulates) = (op.x.dtype(), op.mode == WriteMode::Accumulate);
        let has_rest = accumulates || out.dtype() != dtype;
        if has_rest && dtype.is_half() && op.math != MathMode::Half {
            return Ok(false);
        }
        let mut tensors = [op.x, op.weight, op.dy];
        tensors[computes as usize] = *out;
        self.through_cudnn(computes, tensors, (&op.window, op.math), has_rest, &|gpu, sums| {
            match sums == out {
                true => Ok(()),
                false => gpu.chain_op(Formula::Unary(UnaryOp::Identity), sums, op.mode, out),
            }
        })
    }

    /// Computes one of x, the weight and y, and gives `finish` the sums. They are in that tensor
    /// itself only if its layout suits cuDNN and `keeps_result` is false.
    fn through_cudnn(
        &mut self,
        computes: Computes,
        tensors: [View; 3],
        (window, math): (&Window, MathMode),
        keeps_result: bool,
        finish: &dyn Fn(&mut Self, &View) -> Result,
    ) -> Result<bool> {
        let (result, dtype) = (computes as usize, tensors[(computes as usize + 1) % 3].dtype());
        let uses_tensor_cores = dtype.is_half() || dtype == Dtype::F32 && math == MathMode::Tf32;
        let fits = |view: &View| (1..=i32::MAX as usize).contains(&view.count());
        if !uses_tensor_cores || !tensors.iter().all(fits) {
            return Ok(false);
        }
        let shape = ConvShape {
            computes,
            dtype,
            tensors: tensors.map(|view| std::array::from_fn(|axis| view.shape()[axis] as i64)),
            strides: window.map(|slide| slide.stride as i64),
            paddings: window.map(|slide| slide.padding as i64),
            dilations: window.map(|slide| slide.dilation as i64),
        };
        let Some(workspace_bytes) = self.prepare_convolution(&shape)? else { return Ok(false) };

        let is_copied = |which: usize| {
            let view = channels_last(&tensors[which]);
            which == result && keeps_result
                || !view.is_packed()
                || !view.address().is_multiple_of(FAST_ALIGNMENT)
        };
        let room = |which: usize| match is_copied(which) {
            true => (dtype, *channels_last(&tensors[which]).shape()),
            false => (dtype, Dims::from([0])),
        };
        let scratches =
            self.temporaries([room(0), room(1), room(2), (Dtype::U8, [workspace_bytes].into())])?;
        let used = [0, 1, 2].map(|which| match is_copied(which) {
            true => scratches[which].swapped(2, 3).swapped(1, 2),
            false => tensors[which],
        });
        for which in (0..3).filter(|&which| which != result && is_copied(which)) {
            self.copy_elements(&tensors[which], &used[which])?;
        }
        let (tensors, workspace) = (used.map(|view| view.address()), scratches[3].address());
        self.submit(Command::Conv(ConvCall { shape, tensors, workspace }))?;
        finish(self, &used[result]).map(|()| true)
    }

    /// Returns the bytes of the workspace, if cuDNN is there and has an engine for the shape.
    fn prepare_convolution(&mut self, shape: &ConvShape) -> Result<Option<usize>> {
        let libraries = &mut self.queue.libraries;
        if libraries.blas.is_none() || !self.programs.target.is_nvidia_from((0, 0)) {
            return Ok(None);
        }
        let mut prepare = || {
            let cudnn = match &mut libraries.cudnn {
                Some(cudnn) => cudnn,
                unsought => unsought.insert(Cudnn::open()?),
            };
            cudnn.as_mut().map_or(Ok(None), |cudnn| cudnn.prepare(shape))
        };
        self.context.with(|_| self.pool.retrying_after_release(&mut prepare))
    }
}

fn channels_last(images: &View) -> View {
    images.swapped(1, 2).swapped(2, 3)
}
