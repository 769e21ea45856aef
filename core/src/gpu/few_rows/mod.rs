//! Dense layers for a few rows, as in generating text. Each small kernel would take as long as reading
//! megabytes of weights, so within a sequence one launch gathers a norm, up to three layers that read
//! its result, and the ops that follow on their outputs. Its results have the bits of the separate ops.

mod arguments;
mod followers;

use std::ops::Range;

use bytemuck::Zeroable;
use smallvec::SmallVec;

use self::arguments::{Arguments, MAX_PARTS, Part};
use super::Gpu;
use super::arguments::{group_width, streaming_pack};
use super::matrix::Matrix;
use super::programs::{SINGLE, Target, family};
use super::quantized::Panels;
use crate::base::{Dtype, Result};
use crate::memory::{View, same_elements};
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::{Epilogue, Gemm};
use crate::ops::norm::LayerNorm;
use crate::ops::quantized::QuantizedLinear;

family!(
    "few_rows", variants: SINGLE, streaming: true,
    headers: ["activation.cuh", "matrix.cuh", "normalizer.cuh", "quantized.cuh", "staged_rows.cuh", "turn.cuh"],
    Arguments: multiply_few_rows
);

/// With more rows, the vendor's product is quicker, even on a weight that must be dequantized first.
const MAX_DENSE_ROWS: usize = 4;
const MAX_QUANTIZED_ROWS: usize = 16;
/// The rows that share one reading of the weights.
const MAX_BAND_ROWS: usize = 4;
/// The outputs that a block computes at a time.
const TILE: usize = 16;
/// The neighbours in a row that a thread multiplies at a time.
const STEP: usize = 8;
/// One block reads a whole row, so a long one with few outputs would leave most of the card idle.
const MAX_DENSE_DEPTH: usize = 1 << 15;
/// The values of the left factor that fit in shared memory, as floats and as 16-bit integers.
const STAGED_FLOATS: usize = 8192;
const STAGED_INTEGERS: usize = 14336;
const BLOCKS_PER_MULTIPROCESSOR: usize = 3;

/// `out = activation(x weight' + bias)`.
pub struct Product {
    x: View,
    /// The matrix of (outputs, inputs), or the bytes of its panels.
    weight: View,
    panels: Option<Panels>,
    /// Whether `x` is rounded to 16-bit integers, with which a quantized weight takes half the instructions.
    rounds_x: bool,
    bias: Option<View>,
    preactivation: Option<View>,
    activation: UnaryOp,
    out: View,
}

impl Product {
    pub fn dense(op: &Gemm) -> Option<Self> {
        let (activation, preactivation) = match op.epilogue {
            Epilogue::None => (UnaryOp::Identity, None),
            Epilogue::Activate { op, preactivation } => (op, preactivation),
            Epilogue::Derive(_) => return None,
        };
        let (&Gemm { a: x, bias, c: out, .. }, depth) = (op, op.depth());
        let suits = out.rank() == 2
            && (op.alpha, op.beta) == (1.0, 0.0)
            && matches!(x.dtype(), Dtype::F32 | Dtype::F16 | Dtype::Bf16)
            && op.b.dtype() == x.dtype()
            && op.b.strides()[0] == 1
            && (1..=MAX_DENSE_DEPTH).contains(&depth)
            && depth.is_multiple_of(STEP);
        let product = Self {
            x,
            weight: op.b.transposed(),
            panels: None,
            rounds_x: false,
            bias,
            preactivation,
            activation,
            out,
        };
        Some(product).filter(|own| suits && own.fits(MAX_DENSE_ROWS))
    }

    /// Only NVIDIA's cards multiply 16-bit integers by bytes.
    pub fn quantized(op: &QuantizedLinear, target: &Target) -> Option<Self> {
        let (&QuantizedLinear { x, bias, out, .. }, weight) = (op, op.weight.blocks);
        let (panels, activation) = (Some(Panels::new(&op.weight)), UnaryOp::Identity);
        let rounds_x =
            !op.is_exact && x.count() <= STAGED_INTEGERS && target.is_nvidia_from((6, 1));
        Some(Self { x, weight, panels, rounds_x, bias, preactivation: None, activation, out })
            .filter(|own| own.fits(MAX_QUANTIZED_ROWS))
    }

    /// The kernel counts in 32 bits.
    fn fits(&self, max_rows: usize) -> bool {
        (1..=max_rows).contains(&self.out.shape()[0])
            && [&self.x, &self.out].iter().all(|view| (1..1 << 28).contains(&view.shape()[1]))
    }
}

/// The launch that waits for more ops to join it.
pub struct Gathered {
    arguments: Arguments,
    /// What runs instead if no product follows it.
    norm: Option<LayerNorm>,
    /// The left factor of the products: `x`, or its norm.
    factor: View,
    /// Each part's outputs, and their copy in another dtype.
    results: SmallVec<[(View, Option<View>); MAX_PARTS]>,
    /// The blocks run in any order, so nothing that one writes may be read or written by another.
    reads: SmallVec<[Range<usize>; 16]>,
    writes: SmallVec<[Range<usize>; 16]>,
}

fn meets(ranges: &[Range<usize>], view: &View) -> bool {
    let own = view.addresses();
    ranges.iter().any(|other| own.start.max(other.start) < own.end.min(other.end))
}

/// Whether the view has the matrix's elements in the same order, under any shape.
fn is_matrix(view: &View, matrix: &View) -> bool {
    view.dtype() == matrix.dtype()
        && match view.is_packed() && matrix.is_packed() {
            true => view.addresses() == matrix.addresses(),
            false => view.as_rows().is_some_and(|rows| same_elements(&rows, matrix)),
        }
}

impl Gathered {
    fn new(x: View) -> Self {
        let rows = x.shape()[0];
        let arguments = Arguments {
            x: Matrix::new(&x),
            rows: rows as u32,
            depth: x.shape()[1] as u32,
            band_rows: rows.next_power_of_two().min(MAX_BAND_ROWS) as u8,
            ..Arguments::zeroed()
        };
        let (results, writes) = Default::default();
        let reads = [x.addresses()].into_iter().collect();
        Self { arguments, norm: None, factor: x, results, reads, writes }
    }

    fn after_norm(op: &LayerNorm) -> Option<Self> {
        let (x, out) = (op.x.as_rows()?, op.out.as_rows()?);
        let (rows, depth) = (x.shape()[0], x.shape()[1]);
        let suits = op.residual.is_none()
            && op.mean.or(op.rstd).is_none()
            && x.dtype() != Dtype::F64
            && rows <= MAX_QUANTIZED_ROWS
            && (1..=STAGED_FLOATS).contains(&x.count())
            && depth.is_multiple_of(STEP);
        let mut own = suits.then(|| Self::new(x))?;
        own.take_on(&[op.weight.as_ref(), op.bias.as_ref()], &[Some(&out)])?;
        let packs = depth / streaming_pack(x.dtype(), x.dtype().is_half());
        own.arguments = Arguments {
            normalized: Matrix::new(&out),
            norm_weight: Matrix::of(op.weight.as_ref()),
            norm_bias: Matrix::of(op.bias.as_ref()),
            eps: op.eps,
            is_centred: op.centred.into(),
            norm_width: group_width(packs) as u16,
            ..own.arguments
        };
        Some(Self { norm: Some(*op), factor: out, ..own })
    }

    /// Adds operands, unless they would race with those that it has.
    fn take_on(&mut self, reads: &[Option<&View>], writes: &[Option<&View>]) -> Option<()> {
        let [reads, writes] = [reads, writes].map(|views| views.iter().flatten());
        if reads.clone().chain(writes.clone()).any(|view| meets(&self.writes, view))
            || writes.clone().any(|view| meets(&self.reads, view))
        {
            return None;
        }
        self.reads.extend(reads.map(|view| view.addresses()));
        self.writes.extend(writes.map(|view| view.addresses()));
        Some(())
    }

    fn join(&mut self, product: &Product) -> Option<()> {
        let Arguments { part_count, is_gated, addend, rounds_x, .. } = self.arguments;
        let has_room = usize::from(part_count) < MAX_PARTS && is_gated == 0 && addend.access == 0;
        // The memory of a norm's result that has been discarded may hold another value by now.
        let has_factor = self.norm.is_none() || self.arguments.normalized.access != 0;
        let shares_factor = has_factor
            && product.x.shape() == self.factor.shape()
            && is_matrix(&product.x, &self.factor);
        let rounds_alike = part_count == 0 || rounds_x == u16::from(product.rounds_x);
        (has_room && shares_factor && rounds_alike).then_some(())?;
        self.take_on(
            &[Some(&product.weight), product.bias.as_ref()],
            &[Some(&product.out), product.preactivation.as_ref()],
        )?;
        self.push(product);
        Some(())
    }

    fn push(&mut self, product: &Product) {
        let outputs = product.out.shape()[1];
        self.arguments.parts[self.results.len()] = Part {
            quantized: product.panels.unwrap_or(Panels::DENSE),
            dense: Matrix::of(Some(&product.weight).filter(|_| product.panels.is_none())),
            bias: Matrix::of(product.bias.as_ref()),
            preactivation: Matrix::of(product.preactivation.as_ref()),
            out: Matrix::new(&product.out),
            outputs: outputs as u32,
            tiles: outputs.div_ceil(TILE) as u32,
            activation: product.activation as u16,
            ..Part::zeroed()
        };
        self.arguments.part_count += 1;
        self.arguments.rounds_x = product.rounds_x.into();
        self.results.push((product.out, None));
    }

    /// Nothing reads these elements again before it writes them, so they need not be stored.
    pub fn discard(&mut self, view: &View) {
        let is_normalized = self.norm.is_some() && !self.results.is_empty();
        let normalized = is_normalized.then_some((&self.factor, &mut self.arguments.normalized));
        let outs = self.results.iter().zip(&mut self.arguments.parts);
        for (own, matrix) in outs.map(|((own, _), part)| (own, &mut part.out)).chain(normalized) {
            if matrix.access != 0 && is_matrix(view, own) {
                matrix.access = 0;
                self.writes.retain(|range| *range != own.addresses());
            }
        }
    }
}

impl Gpu {
    pub(super) fn multiply_few_rows(&mut self, product: &Product) -> Result {
        if self.gathered.as_mut().and_then(|gathered| gathered.join(product)).is_none() {
            self.close_fusions()?;
            let gathered = self.gathered.insert(Gathered::new(product.x));
            if gathered.join(product).is_none() {
                // The op's own operands interleave, so nothing else may join it.
                gathered.push(product);
                return self.close_gathered();
            }
        }
        if self.queue.is_in_sequence() { Ok(()) } else { self.close_gathered() }
    }

    /// Holds a norm back for the products that may follow, and says whether it has. Its residual goes
    /// to the product before it.
    pub(super) fn gather_norm(&mut self, op: &LayerNorm) -> Result<bool> {
        let plain = LayerNorm { x: *op.sum().unwrap_or(&op.x), residual: None, ..*op };
        let Some(next) =
            self.queue.is_in_sequence().then(|| Gathered::after_norm(&plain)).flatten()
        else {
            return Ok(false);
        };
        if let Some(residual) = &op.residual
            && !self.follow(|own| own.add_residual(&op.x, residual))
        {
            return Ok(false);
        }
        self.close_fusions()?;
        self.gathered = Some(next);
        Ok(true)
    }

    /// Offers an op to the products before it, and says whether they have taken it.
    pub(super) fn follow(&mut self, offer: impl FnOnce(&mut Gathered) -> Option<()>) -> bool {
        self.gathered.as_mut().and_then(offer).is_some()
    }

    pub(super) fn close_gathered(&mut self) -> Result {
        let Some(Gathered { mut arguments, norm, .. }) = self.gathered.take() else {
            return Ok(());
        };
        if let (Some(norm), 0) = (&norm, arguments.part_count) {
            return self.normalize_rows(norm);
        }
        arguments.fault = self.fault.address();
        let tiles: usize = arguments.parts.iter().map(|part| part.tiles as usize).sum();
        // Every block gets the same number of tiles, or one fewer.
        let most = BLOCKS_PER_MULTIPROCESSOR * self.programs.multiprocessors;
        let blocks = tiles.div_ceil(tiles.div_ceil(most));
        self.stream(&FAMILY, "multiply_few_rows", Dtype::F32, blocks, &arguments)
    }
}
