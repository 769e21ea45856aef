//! Products on Intel's AMX. Its tiles multiply sixteen times as fast as the vector units do, so
//! the time goes into moving and packing the factors, and these products have loops of their own.

mod cached;
mod driver;
mod factor;
mod output;
mod pack;
mod plan;
mod split;
mod task;

pub use self::cached::multiply_cached;
pub use self::driver::{Operands, multiply};
pub use self::factor::Factor;
pub use self::output::{Last, Output};
pub use self::pack::{Form, Side, finish_step};
use super::blocked::add_parts;
use super::grid::share;
use super::{Batch, Product};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Simd;
pub use crate::cpu::simd::amx::SIDE;
use crate::cpu::team::Team;
use crate::cpu::workspace::{Slots, Workspace};
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::Epilogue;

/// A result of at most so many elements is summed in parts of at least so many terms, and in at most so
/// many of them. Threads that shared its rows or columns would each pack the same factors.
const FEW_OUTPUTS: usize = 64 << 10;
const PART_TERMS: usize = 1536;
const MAX_PARTS: usize = 32;

/// Runs a batch of matrix products.
pub(super) fn multiply_batch(cpu: &mut Cpu, batch: &Batch, form: Form) -> Result {
    let Product { a, c, .. } = batch.first;
    let factors = |product: &Product| [product.a, product.b.transposed()].map(Factor::Plain);
    let sizes = [c.rows, c.cols, a.cols];
    if parts_of(sizes) == 1 {
        return multiply(
            (&mut cpu.team, &mut cpu.workspace),
            form,
            sizes,
            batch.count(),
            &|index, run| {
                let product = batch.product(index);
                run(&Operands {
                    factors: factors(&product),
                    terms: 0..a.cols,
                    output: product.output(),
                });
            },
        );
    }
    (0..batch.count()).map(|index| batch.product(index)).try_for_each(|product| {
        let (partials, parts) = sum_parts(
            (&mut cpu.team, &mut cpu.workspace, &mut cpu.shared_workspace),
            (c.simd, form),
            sizes,
            &|run| run(factors(&product)),
        )?;
        add_parts(&mut cpu.team, &product, &partials, parts);
        Ok(())
    })
}

/// The parts of a product's depth that are summed apart. Their number is a power of two.
fn parts_of([rows, cols, depth]: [usize; 3]) -> usize {
    let is_small = rows.saturating_mul(cols) <= FEW_OUTPUTS;
    1 << if is_small { (depth / PART_TERMS).clamp(1, MAX_PARTS).ilog2() } else { 0 }
}

/// Hands the left and the right factor to a task.
type WithFactors<'a> = &'a (dyn Fn(&dyn Fn([Factor; 2])) + Sync);

/// Returns the plain sums of each part of the depth, in the second workspace, and the number of parts.
pub fn sum_parts<'a>(
    (team, workspace, results): (&mut Team, &mut Workspace, &'a mut Workspace),
    (simd, form): (Simd, Form),
    sizes @ [rows, cols, depth]: [usize; 3],
    with_factors: WithFactors,
) -> Result<(Slots<'a, f32>, usize)> {
    let parts = parts_of(sizes);
    let partials = results.slots::<f32>(parts, rows * cols)?;
    let longest = depth.min(depth.div_ceil(SIDE).div_ceil(parts) * SIDE);
    multiply((team, workspace), form, [rows, cols, longest], parts, &|part, run| {
        let output = Output::plain(Matrix::packed(simd, partials.get(part), rows, cols).into());
        with_factors(&|factors| {
            run(&Operands { factors, terms: share(depth, SIDE, parts, part), output })
        });
    })?;
    Ok((partials, parts))
}

impl<'a> Product<'a> {
    fn output(&self) -> Output<'a> {
        let (out, companion) = (self.c.into(), self.companion.into());
        Output {
            alpha: self.alpha as f32,
            scale: None,
            bias: self.bias,
            addend: Some((self.op.beta as f32, out)).filter(|(beta, _)| *beta != 0.0),
            last: match &self.op.epilogue {
                Epilogue::None => Last::Activate(UnaryOp::Identity, None),
                Epilogue::Activate { op, preactivation } => {
                    Last::Activate(*op, preactivation.map(|_| companion))
                }
                Epilogue::Derive(derivative) => Last::Derive(derivative, companion),
            },
            out,
        }
    }
}
