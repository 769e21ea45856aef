//! Products of f32 by Winograd's algorithm for inner products, which trades multiplications for additions:
//!
//! ```text
//! (a0 + b1) (b0 + a1) = a0 b0 + a1 b1 + a0 a1 + b0 b1
//! ```
//!
//! The last two products are called the excess. Each involves only one factor, so they are summed once for
//! each row of `a` and each column of `b`, and subtracted at the end. AMD's processors have two vector adders
//! beside their two multiply-add units. Zen 5 takes two of every three terms in this way, which keeps all
//! four busy, and is a third faster than the multiply-add units alone can be. Zen 3 takes half of the
//! terms, and is a fifth faster.
//!
//! The rounding error is relative to the norms of the row and the column, and not to the sum of the terms'
//! magnitudes. The two are alike unless `b` is sparse, or has rows that are much smaller than the others.
//! Such panels of `b` take the ordinary tiles. That choice never depends on `a`, so a row of the result
//! depends on no other row of `a`.

mod layout;
mod left;
mod plan;
mod right;
mod task;
mod tile;

use self::layout::Form;
use self::plan::Plan;
use self::task::Task;
use super::Product;
use super::grid::share;
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::block::Block;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::workspace::{carve, carved_len};

/// The least columns if `a` also has to be transposed.
const LEAST_COLS_OF_TURNED: usize = 192;
const LEAST_PRODUCTS: usize = 16 << 20;
/// So many columns of `b`, and so many rows of each, are looked at to tell whether it is sparse.
const SAMPLES: [usize; 2] = [16, 6];

/// Whether a product of f32 with these sizes and strides is quicker in this way.
pub fn suits(a: &Matrix, b: &Matrix) -> bool {
    let has_lines =
        |matrix: &Matrix| matrix.direct::<f32>().or(matrix.transposed().direct()).is_some();
    let sizes @ [rows, cols, depth] = [a.rows, b.cols, a.cols];
    sizes.iter().zip(Form::of(a.simd).least_sizes).all(|(&size, least)| size >= least)
        && (rows * cols).saturating_mul(depth) >= LEAST_PRODUCTS
        && (a.has_contiguous_rows() || cols >= LEAST_COLS_OF_TURNED)
        && has_lines(a)
        && has_lines(b)
}

/// Whether a product whose factors suit can be written here. If `b` has many zeros or some sparse columns,
/// as after ReLU, its panels would take the ordinary tiles anyway, and those are quicker in their own loops.
pub(super) fn takes(Product { b, c, .. }: &Product) -> bool {
    let [cols, rows] = SAMPLES;
    let zeros: [usize; SAMPLES[0]] = std::array::from_fn(|sample| {
        let col = sample * b.cols / cols;
        // Each column is sampled in other rows.
        let row = |index: usize| (index * cols + sample) * b.rows / (rows * cols);
        (0..rows).filter(|&index| b.row(row(index)).slice(col..col + 1).get::<f32>() == 0.0).count()
    });
    c.direct::<f32>().is_some()
        && !zeros.contains(&rows)
        && zeros.iter().sum::<usize>() <= rows * cols / 4
}

/// Runs a product that [`suits`] and [`takes`] accept.
pub(super) fn multiply(cpu: &mut Cpu, product: &Product) -> Result {
    let Product { a, b, .. } = product;
    let form @ Form { band_rows, panel_cols, .. } = Form::of(cpu.simd);
    let plan = Plan::new([a.rows, b.cols, a.cols], form, cpu.team.threads());
    let Plan { block, row_parts, col_parts, .. } = plan;
    let tasks = row_parts * col_parts;
    let block_len = a.rows.div_ceil(band_rows).div_ceil(row_parts) * form.band_len(block);
    let lens = [
        1,
        plan.blocks_together * block_len,
        b.cols.div_ceil(panel_cols).div_ceil(col_parts) * form.panel_len(block),
        if a.has_contiguous_rows() {
            0
        } else {
            form.group_rows() * Block::<f32>::pitch_for(block + 1)
        },
    ];
    let count = cpu.team.slots_for(tasks);
    let slots = cpu.workspace.slots::<f32>(count, carved_len(&lens))?;
    let cols_of = |task: usize| share(b.cols, panel_cols, col_parts, task % col_parts);
    for slab in steps(a.cols, plan.blocks_together * block) {
        let terms_from = |start: usize| start..a.cols.min(start + block);
        // A thread keeps the bands of its last task. Its memory starts with the number of their part.
        (0..count).for_each(|slot| slots.get(slot)[0].set(f32::from_bits(u32::MAX)));
        cpu.team.run(tasks, &|task, slot| {
            let [kept, bands, panels, turned] = carve(slots.get(slot), lens);
            let part = task / col_parts;
            let has_bands = kept[0].replace(f32::from_bits(part as u32)).to_bits() == part as u32;
            let product = &product.block(share(a.rows, band_rows, row_parts, part), cols_of(task));
            for (index, terms) in slab.clone().step_by(block).map(terms_from).enumerate() {
                // A thread takes an even share of the tasks in order, and the same share of the next slab.
                let next_b = if terms.end < slab.end {
                    b.block(terms_from(terms.end), cols_of(task))
                } else if task + 1 == tasks * (slot + 1) / count {
                    b.block(terms_from(slab.end), cols_of(tasks * slot / count))
                } else {
                    b.block(terms_from(slab.start), cols_of(task + 1))
                };
                let bands = &bands[index * block_len..];
                Task { form, product, terms, bands, has_bands, panels, turned, next_b }.run();
            }
        });
    }
    Ok(())
}
