//! What each op takes and checks. Back ends see an op only after [`Checked::new`] accepted it.

pub mod attention;
mod binder;
pub mod channel_norm;
mod compose;
pub mod conv;
pub mod elementwise;
pub mod expect;
pub mod field;
pub mod gate;
pub mod index;
pub mod logic;
pub mod loss;
pub mod matmul;
pub mod norm;
pub mod pool;
pub mod quantized;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod relevance;
pub mod resample;
pub mod retention;
pub mod rl;
pub mod rope;
pub mod scan;
pub mod select;
pub mod softmax;
pub mod step;
pub mod update;
pub mod window;

pub use binder::{Checked, Op, Operand, bind};
pub use compose::Scratch;
pub use expect::{expect_dtype, expect_float, expect_like, expect_shape};

use std::any::Any;

use crate::base::{Result, named_enum};
use crate::memory::{DeviceId, View};

named_enum! {
    /// What a backward op does with the values that its outputs already hold.
    pub enum WriteMode { Overwrite = "overwrite", Accumulate = "accumulate" }
}

/// Everything that a back end computes.
pub trait Kernels:
    attention::Kernels
    + channel_norm::Kernels
    + conv::Kernels
    + elementwise::Kernels
    + field::Kernels
    + gate::Kernels
    + index::Kernels
    + logic::Kernels
    + loss::Kernels
    + matmul::Kernels
    + norm::Kernels
    + pool::Kernels
    + quantized::Kernels
    + random::Kernels
    + recurrent::Kernels
    + reduce::Kernels
    + relevance::Kernels
    + resample::Kernels
    + retention::Kernels
    + rl::Kernels
    + rope::Kernels
    + scan::Kernels
    + select::Kernels
    + softmax::Kernels
    + step::Kernels
    + update::Kernels
    + Scratch
{
}

/// An op for which back ends have a kernel.
pub trait Primitive: Op + Into<AnyOp> + Any {
    const NAME: &str;

    fn launch(op: Checked<Self>, kernels: &mut dyn Kernels) -> Result;
}

/// A primitive, whatever its type.
pub trait Runnable: Any {
    fn name(&self) -> &'static str;
    fn arithmetic(&self) -> f64;
    fn visit_operands(&self, visit: &mut dyn FnMut(&Operand));
    fn launch_trusted(&self, kernels: &mut dyn Kernels, proof: Proof) -> Result;
}

/// Only this module makes one, and only for an op that has been checked.
pub struct Proof(());

impl<O: Primitive> Runnable for O {
    fn name(&self) -> &'static str {
        self.variant().unwrap_or(O::NAME)
    }

    fn arithmetic(&self) -> f64 {
        self.flops()
    }

    fn visit_operands(&self, visit: &mut dyn FnMut(&Operand)) {
        self.operands().as_ref().iter().for_each(visit);
    }

    fn launch_trusted(&self, kernels: &mut dyn Kernels, _: Proof) -> Result {
        O::launch(Checked::trusted(self), kernels)
    }
}

impl Checked<'_, dyn Runnable> {
    #[inline]
    pub fn launch(self, kernels: &mut dyn Kernels) -> Result {
        self.launch_trusted(kernels, Proof(()))
    }
}

/// Any checked op, owned, to be launched many times.
pub struct Prepared {
    op: AnyOp,
    /// A bit for each operand that nothing reads afterwards.
    spent: u32,
}

impl Prepared {
    pub fn new(op: impl Primitive, device: DeviceId) -> Result<Self> {
        Checked::new(&op, device)?;
        Ok(Self { op: op.into(), spent: 0 })
    }

    /// Notes that this op is the last to read the view.
    pub fn spend(&mut self, view: &View) {
        let (mut spent, mut bit) = (self.spent, 1u32);
        let is_spent = |own: &View| own == view || Some(*own) == view.as_rows();
        self.op().visit_operands(&mut |operand| {
            spent |= if operand.view().is_some_and(is_spent) { bit } else { 0 };
            bit <<= 1;
        });
        self.spent = spent;
    }

    #[inline]
    pub fn visit_spent(&self, mut visit: impl FnMut(&View)) {
        let mut spent = self.spent;
        if spent != 0 {
            self.op().visit_operands(&mut |operand| {
                operand.view().filter(|_| spent & 1 == 1).into_iter().for_each(&mut visit);
                spent >>= 1;
            });
        }
    }
}

/// Collects the checked ops of which a larger one is composed.
pub struct Sequence<'a> {
    device: DeviceId,
    ops: &'a mut Vec<Prepared>,
}

impl<'a> Sequence<'a> {
    pub fn new(device: DeviceId, ops: &'a mut Vec<Prepared>) -> Self {
        Self { device, ops }
    }

    pub fn push(&mut self, op: impl Primitive) -> Result {
        Prepared::new(op, self.device).map(|op| self.ops.push(op))
    }
}

macro_rules! primitives {
    ($($family:ident::$op:ident => $kernel:ident),+ $(,)?) => {
        #[expect(clippy::large_enum_variant, reason = "a box would be an allocation for each op")]
        pub enum AnyOp { $($op($family::$op)),+ }

        impl Prepared {
            pub fn op(&self) -> Checked<'_, dyn Runnable> {
                Checked::trusted(match &self.op { $(AnyOp::$op(op) => op as &dyn Runnable),+ })
            }
        }

        $(
            impl From<$family::$op> for AnyOp {
                fn from(op: $family::$op) -> Self {
                    Self::$op(op)
                }
            }

            impl Primitive for $family::$op {
                const NAME: &str = stringify!($kernel);

                #[inline]
                fn launch(op: Checked<Self>, kernels: &mut dyn Kernels) -> Result {
                    kernels.$kernel(op)
                }
            }
        )+
    };
}

primitives! {
    attention::Attention => attention,
    attention::AttentionBackward => attention_backward,
    channel_norm::ChannelNorm => channel_norm,
    channel_norm::ChannelNormBackward => channel_norm_backward,
    conv::Col2Im => col2im,
    conv::Conv => conv,
    conv::ConvBackward => conv_backward,
    conv::Im2Col => im2col,
    elementwise::Axpy => axpy,
    elementwise::Binary => binary,
    elementwise::BinaryScalar => binary_scalar,
    elementwise::Cast => cast,
    elementwise::Compare => compare,
    elementwise::Fill => fill,
    elementwise::Unary => unary,
    elementwise::UnaryBackward => unary_backward,
    elementwise::Where => choose,
    field::Field => field,
    gate::Swiglu => swiglu,
    gate::SwigluBackward => swiglu_backward,
    index::Encoder => encoder,
    index::GatherRows => gather_rows,
    index::ScatterRows => scatter_rows,
    logic::Logic => logic,
    logic::PowerMean => power_mean,
    loss::CrossEntropy => cross_entropy,
    loss::CrossEntropyBackward => cross_entropy_backward,
    loss::PointwiseLoss => pointwise_loss,
    matmul::Gemm => gemm,
    norm::LayerNorm => layer_norm,
    norm::LayerNormBackward => layer_norm_backward,
    pool::Pool => pool,
    pool::PoolBackward => pool_backward,
    quantized::Dequantize => dequantize,
    quantized::QuantizedLinear => quantized_linear,
    quantized::QuantizedLinearBackward => quantized_linear_backward,
    random::Dropout => dropout,
    random::Random => random,
    recurrent::CellStep => cell,
    recurrent::CellStepBackward => cell_backward,
    recurrent::LastSteps => last_steps,
    recurrent::Recurrent => recurrent,
    recurrent::RecurrentBackward => recurrent_backward,
    reduce::Dot => dot,
    reduce::Norm => norm,
    reduce::Reduce => reduce,
    relevance::Apportion => apportion,
    resample::Resample => resample,
    retention::Retention => retention,
    retention::RetentionBackward => retention_backward,
    retention::RetentionReadout => retention_readout,
    retention::RetentionScores => retention_scores,
    rl::ActionLoss => action_loss,
    rl::DqnTarget => dqn_target,
    rl::Gae => gae,
    rl::PolyakBlend => polyak_blend,
    rl::SampleCategorical => sample_categorical,
    rl::TanhGaussian => tanh_gaussian,
    rope::Rope => rope,
    scan::CausalConv => causal_conv,
    scan::CausalConvBackward => causal_conv_backward,
    scan::Mamba => mamba,
    scan::MambaBackward => mamba_backward,
    scan::Rwkv => rwkv,
    scan::RwkvBackward => rwkv_backward,
    select::TopK => top_k,
    softmax::LogSumExp => logsumexp,
    softmax::Softmax => softmax,
    softmax::SoftmaxBackward => softmax_backward,
    step::Advance => advance,
    step::RequireFiniteSum => require_finite_sum,
    update::Update => update,
}
