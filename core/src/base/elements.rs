//! Single elements as bytes on the host, for the few numbers that no kernel handles.

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use super::Dtype;

impl Dtype {
    /// Reads one element of [`Self::size`] bytes. Integers beyond 2^53 are rounded.
    pub fn decode(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F32 => read::<f32>(bytes).into(),
            Self::F64 => read(bytes),
            Self::F16 => f16::from_bits(read(bytes)).into(),
            Self::Bf16 => bf16::from_bits(read(bytes)).into(),
            Self::I8 => read::<i8>(bytes).into(),
            Self::U8 => bytes[0].into(),
            Self::I32 => read::<i32>(bytes).into(),
            Self::I64 => read::<i64>(bytes) as f64,
            Self::U64 => read::<u64>(bytes) as f64,
            Self::Bool => (bytes[0] != 0).into(),
            Self::F8E4m3 => float8::F8E4M3::from_bits(bytes[0]).to_f64(),
        }
    }

    /// Appends the element that a cast of the number gives.
    pub fn encode(self, number: f64, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend((number as f32).to_le_bytes()),
            Self::F64 => bytes.extend(number.to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f64(number).to_le_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f64(number).to_le_bytes()),
            Self::I8 => bytes.push(number as i8 as u8),
            Self::U8 => bytes.push(number as u8),
            Self::I32 => bytes.extend((number as i32).to_le_bytes()),
            Self::I64 => bytes.extend((number as i64).to_le_bytes()),
            Self::U64 => bytes.extend((number as u64).to_le_bytes()),
            Self::Bool => bytes.push((number != 0.0).into()),
            Self::F8E4m3 => bytes.push(float8::F8E4M3::from_f64(number).to_bits()),
        }
    }
}
