use crate::base::{Dtype, Result, ensure, named_enum};
use crate::ops::matmul::MathMode;

named_enum! {
    /// How a model computes. Its parameters and their gradient keep their own dtype.
    pub enum Precision { Full = "full", Tf32 = "tf32", Bf16 = "bf16", F16 = "f16" }
}

impl Precision {
    pub fn check(self, dtype: Dtype) -> Result {
        ensure!(
            self == Self::Full || dtype == Dtype::F32,
            Dtype,
            "the precision {self} needs f32 parameters, but the model's are {dtype}"
        );
        Ok(())
    }

    /// The dtype of the activations, and of a working copy of the parameters.
    pub fn half(self) -> Option<Dtype> {
        match self {
            Self::Full | Self::Tf32 => None,
            Self::Bf16 => Some(Dtype::Bf16),
            Self::F16 => Some(Dtype::F16),
        }
    }

    /// For a model with parameters of that dtype.
    pub fn math(self, dtype: Dtype) -> MathMode {
        match self {
            Self::Tf32 => MathMode::Tf32,
            Self::Full if !dtype.is_half() => MathMode::Layer,
            _ => MathMode::Half,
        }
    }

    /// Small gradients would vanish in f16.
    pub fn scales_loss(self) -> bool {
        self == Self::F16
    }
}
