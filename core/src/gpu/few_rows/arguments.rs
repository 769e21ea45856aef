//! `FewRows` of `kernels/few_rows.cu`.

use bytemuck::{Pod, Zeroable};

use crate::base::{Dtype, Named};
use crate::gpu::arguments::streaming_pack;
use crate::gpu::constants::{Collector, Streaming};
use crate::gpu::matrix::Matrix;
use crate::gpu::quantized::Panels;
use crate::gpu::rope::MAX_PAIRS;
use crate::ops::elementwise::UnaryOp;

pub const MAX_PARTS: usize = 3;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Part {
    pub quantized: Panels,
    pub dense: Matrix,
    pub bias: Matrix,
    pub preactivation: Matrix,
    pub out: Matrix,
    pub copy: Matrix,
    pub table: usize,
    pub outputs: u32,
    pub tiles: u32,
    pub activation: u16,
    /// 0, or one more than the number of the rotary embedding's pairing.
    pub pairing: u16,
    pub has_table: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Arguments {
    pub parts: [Part; MAX_PARTS],
    pub x: Matrix,
    pub normalized: Matrix,
    pub norm_weight: Matrix,
    pub norm_bias: Matrix,
    pub addend: Matrix,
    pub eps: f64,
    pub rows: u32,
    pub depth: u32,
    pub part_count: u8,
    pub band_rows: u8,
    pub is_gated: u8,
    pub is_centred: u8,
    pub norm_width: u16,
    pub rounds_x: u16,
    pub channels: usize,
    pub positions: usize,
    pub indices: usize,
    /// Its rows, and the bytes between its rows and between its heads.
    pub table_layout: [usize; 3],
    pub fault: usize,
    pub turns: [f64; MAX_PAIRS],
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        for part in &self.parts[..self.part_count.into()] {
            constants.word(&part.quantized.format);
            constants.word(&part.activation);
            constants.uses_op(part.activation.into());
            for matrix in [&part.dense, &part.bias, &part.preactivation, &part.out, &part.copy] {
                matrix.name_constants(constants);
            }
        }
        for matrix in [&self.x, &self.normalized, &self.norm_weight, &self.norm_bias, &self.addend]
        {
            matrix.name_constants(constants);
        }
        constants.word(&self.part_count);
        constants.uses_op(UnaryOp::Silu as u64);
        constants
            .uses_pack(streaming_pack(Dtype::F32, Dtype::ALL[self.x.dtype as usize].is_half()));
    }
}
