//! Which of a graph's parameters are quantized, and in what format.

use super::ops::{Embedding, Linear};
use super::{Graph, Parameter};
use crate::base::{Context, Dtype, Result, ensure};
use crate::memory::View;
use crate::ops::quantized::{Format, GROUP, Quantized};

/// The projections of a Llama's blocks that suffer most from rounding.
const SENSITIVE: [&str; 2] = [".v_proj.weight", ".down_proj.weight"];

impl Parameter {
    /// The format and the shape, if it is quantized.
    pub fn quantized_matrix(&self) -> Option<(Format, [usize; 2])> {
        self.quantized.map(|format| (format, [self.shape[0], self.shape[1]]))
    }

    /// The matrix, if it is quantized and this is its memory.
    pub fn quantized_in(&self, &blocks: &View) -> Option<Quantized> {
        self.quantized_matrix().map(|(format, shape)| Quantized { format, shape, blocks })
    }
}

impl Graph {
    /// Marks a matrix as quantized, which also freezes it. The store must not hold it yet.
    pub fn mark_quantized(&mut self, index: usize, format: Format) -> Result {
        let parameter @ &mut Parameter { shape, .. } = &mut self.parameters[index];
        ensure!(self.dtype != Dtype::F64, Dtype, "an f64 model cannot have quantized weights");
        let name = &parameter.name;
        ensure!(
            !parameter.is_factor,
            State,
            "{name:?} is part of an adapter, so it cannot be quantized"
        );
        ensure!(
            shape.len() == 2,
            Shape,
            "{name:?} has shape {shape}, but only a matrix can be quantized"
        );
        format.bytes([shape[0], shape[1]]).within(format_args!("{name:?}"))?;
        (parameter.quantized, parameter.frozen, self.has_quantized) = (Some(format), true, true);
        Ok(())
    }

    /// Marks the weights of dense layers and the tables of tokens that are not quantized yet, and whose
    /// rows are whole groups. They get the mix of formats that llama.cpp's files of that name have.
    pub fn mark_all_quantized(&mut self, format: Format) -> Result {
        self.mark_quantized_except(format, &[])
    }

    /// The same, but the parameters of these names stay floats, so that they can be trained.
    pub fn mark_quantized_except(&mut self, format: Format, kept: &[String]) -> Result {
        let (mut chosen, mut has_tokens) = (vec![None; self.nodes.len()], false);
        for node in &self.nodes {
            let table = node.operator_as::<Embedding>().map(|own| own.table);
            has_tokens |= table.is_some();
            if let Some(weight) = table.or(node.operator_as::<Linear>().map(|own| own.weight)) {
                chosen[weight] = Some(format);
            }
        }
        let finer = if format == Format::Q8_0 { format } else { Format::Q6K };
        let last = self.nodes.get(self.outputs().first().copied().unwrap_or(0));
        if let Some(head) =
            last.and_then(|node| node.operator_as::<Linear>()).filter(|_| has_tokens)
        {
            chosen[head.weight] = Some(finer);
        }
        for ending in SENSITIVE.iter().filter(|_| matches!(format, Format::Q4K | Format::Q5K)) {
            let alike = self.parameters.iter().filter(|own| own.name.ends_with(ending));
            let count = alike.clone().count();
            // Those of the first and last eighth of the blocks, and every third between them.
            for (block, parameter) in alike.enumerate() {
                if block < count / 8 || block >= 7 * count / 8 || (block - count / 8) % 3 == 2 {
                    chosen[parameter.node] = chosen[parameter.node].and(Some(finer));
                }
            }
        }

        for index in 0..self.parameters.len() {
            let Parameter { node, shape, quantized, .. } = self.parameters[index];
            let is_open = quantized.is_none()
                && shape.width().is_multiple_of(GROUP)
                && !kept.contains(&self.parameters[index].name);
            if let Some(format) = chosen[node].filter(|_| is_open) {
                self.mark_quantized(index, for_width(format, shape.width()))?;
            }
        }
        Ok(())
    }

    /// Each with its index.
    pub fn quantized_parameters(&self) -> impl Iterator<Item = (usize, &Parameter)> {
        self.parameters.iter().enumerate().filter(|(_, parameter)| parameter.quantized.is_some())
    }

    pub fn first_quantized(&self) -> Option<&Parameter> {
        self.quantized_parameters().next().map(|(_, parameter)| parameter)
    }

    /// The dtype in which a stream keeps keys and values. Beside quantized weights, f32 would be most
    /// of the memory and of its traffic.
    pub fn cache_dtype(&self) -> Dtype {
        match self.activations() {
            Dtype::F32 if self.has_quantized => Dtype::F16,
            dtype => dtype,
        }
    }
}

/// Rows that are no whole long blocks take short ones with more bits.
fn for_width(format: Format, width: usize) -> Format {
    match format {
        _ if width.is_multiple_of(format.block_len()) => format,
        Format::Q4K => Format::Q5_0,
        Format::Q5K => Format::Q5_1,
        _ => Format::Q8_0,
    }
}
