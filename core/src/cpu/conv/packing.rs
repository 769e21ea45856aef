//! A convolution's weight as the right factor of its products.

use std::cell::Cell;

use super::correlate::Correlation;
use super::weight_lanes::WeightLanes;
use crate::base::{Layout, Result};
use crate::cpu::block::Block;
use crate::cpu::gemm::{Factors, PackedPanels, as_f32};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Real, Simd, Span};
use crate::cpu::walk::Track;
use crate::cpu::{Cpu, Split};
use crate::memory::FormKey;

impl Correlation<'_> {
    /// The weight with a row for each source channel and tap. In a transposed correlation the groups
    /// follow one another down the rows, and otherwise along them. Unless the weight serves where it
    /// lies, the matrix lasts until the shared workspace is next used.
    pub fn weight_matrix<T: Real>(&self, cpu: &mut Cpu) -> Result<Matrix> {
        let is_depthwise = self.is_depthwise();
        let (simd, mut weight) = (cpu.simd, self.weight);
        let (shape, count) = (weight.layout.shape, weight.layout.shape.count());
        if !is_depthwise
            && weight.layout.is_packed()
            && (!self.is_transposed || shape[2] * shape[3] == 1)
        {
            let row = count / shape[0];
            // SAFETY: these are the weight's elements.
            let rows = unsafe {
                Matrix::new(simd, weight.address, weight.dtype, [shape[0], row], [row, 1])
            };
            return Ok(if self.is_transposed { rows } else { rows.transposed() });
        }
        if is_depthwise || !self.is_transposed {
            weight.layout = weight.layout.swapped(0, 1);
        }
        weight.layout = weight.layout.swapped(1, 2).swapped(2, 3);
        let (address, cols) =
            (cpu.shared_workspace.table::<T>(count)?.as_mut_ptr() as usize, weight.layout.shape[3]);
        if count > 0 {
            cpu.copy(
                weight,
                Track { address, dtype: T::DTYPE, layout: Layout::packed(weight.layout.shape) },
            );
        }
        // SAFETY: the workspace holds these elements.
        Ok(unsafe { Matrix::new(simd, address, T::DTYPE, [count / cols, cols], [cols, 1]) })
    }

    /// One group's part of [`Self::weight_matrix`].
    pub fn weights_of_group(&self, matrix: &Matrix, group: usize) -> Matrix {
        let share = |len: usize| group * (len / self.groups)..(group + 1) * (len / self.groups);
        match self.is_transposed {
            true => matrix.block(share(matrix.rows), 0..matrix.cols),
            false => matrix.block(0..matrix.rows, share(matrix.cols)),
        }
    }

    /// The weights of one tap, with a row for each source channel. There is one group.
    pub fn weights_of_tap(&self, simd: Simd, [row, col]: [usize; 2]) -> Matrix {
        let Track { address, dtype, layout: Layout { shape, strides } } = self.weight;
        assert!(row < shape[2] && col < shape[3]);
        let address = address + (row * strides[2] + col * strides[3]) * dtype.size();
        // SAFETY: these are elements of the weight.
        let rows = unsafe {
            Matrix::new(simd, address, dtype, [shape[0], shape[1]], [strides[0], strides[1]])
        };
        if self.is_transposed { rows } else { rows.transposed() }
    }

    /// A [`Self::kept_form`] that `fill` makes from [`Self::weight_matrix`].
    pub fn packed_form<'a, T: Real>(
        &self,
        cpu: &mut Cpu,
        (kind, len): (usize, usize),
        fill: &dyn Fn(&mut Cpu, &Matrix, Span<T>),
    ) -> Result<Span<'a, T>> {
        self.kept_form(cpu, kind, len, &|cpu, span| {
            let matrix = self.weight_matrix::<T>(cpu)?;
            fill(cpu, &matrix, span);
            Ok(())
        })
    }

    /// A form of the weight of one `kind`, with `len` elements, which `fill` makes. It is kept with the
    /// weight if that has a place for it, and else lasts until the op ends.
    pub fn kept_form<'a, T: Real>(
        &self,
        cpu: &mut Cpu,
        kind: usize,
        len: usize,
        fill: &dyn Fn(&mut Cpu, Span<T>) -> Result,
    ) -> Result<Span<'a, T>> {
        // SAFETY: each address below is that of `len` elements, which outlast the op.
        let span =
            |address: usize| unsafe { std::slice::from_raw_parts(address as *const Cell<T>, len) };
        let make = |cpu: &mut Cpu, address: usize| fill(cpu, span(address));
        let Some(forms) = self.forms else {
            let address = cpu.outer_workspace.table::<T>(len)?.as_mut_ptr() as usize;
            return make(cpu, address).map(|()| span(address));
        };
        let Track { address, layout, .. } = self.weight;
        let key =
            FormKey { address, layout, recipe: [kind, self.groups, self.is_transposed.into()] };
        let allocate = cpu.workspace.allocator(len.saturating_mul(size_of::<T>()));
        forms.find_or_make(key, allocate, |address| make(cpu, address)).map(span)
    }

    /// The panels of each group, one group after the other. The depth is in steps of the factors.
    pub fn panels<'a, T: Real>(
        &self,
        cpu: &mut Cpu,
        factors: Factors,
        depth: usize,
    ) -> Result<Span<'a, T>> {
        let (simd, outputs) = (cpu.simd, self.out.shape[1] / self.groups);
        let (group_len, width) =
            (PackedPanels::<T>::len(simd, depth, outputs), PackedPanels::<T>::width(simd));
        let (len, per_group) = (group_len.saturating_mul(self.groups), outputs.div_ceil(width));
        let taps = self.sweeps[0].taps * self.sweeps[1].taps;
        self.kept_form(cpu, factors as usize, len, &|cpu, span| {
            let is_gathered = factors == Factors::Bf16Pairs
                && (taps > 1 || self.source.shape[1] / self.groups % 2 == 1);
            let matrix = (!is_gathered).then(|| self.weight_matrix::<T>(cpu)).transpose()?;
            let split = Split::new(&cpu.team, self.groups * per_group, depth * width);
            let span = Shared::new(span);
            cpu.team.run(split.tasks, &|task, _| {
                for (group, panel) in
                    split.range(task).map(|index| (index / per_group, index % per_group))
                {
                    let cols = panel * width..outputs.min((panel + 1) * width);
                    let all =
                        PackedPanels::new(simd, &span.get()[group * group_len..], depth, outputs);
                    let panel = all.holding(factors).columns(cols.clone());
                    match matrix.map(|matrix| self.weights_of_group(&matrix, group)) {
                        Some(weights) => panel.fill(&weights.block(0..weights.rows, cols)),
                        None => {
                            let out = Block::new(as_f32(panel.rows().span), panel.rows().pitch());
                            // SAFETY: the factors are pairs only if the processor has the instructions.
                            unsafe {
                                WeightLanes::new(self, group).fill_panel(cols, &out, [taps, 1])
                            }
                        }
                    }
                }
            });
            Ok(())
        })
    }
}

/// A span that the tasks of an op all read, or of which each writes its own part.
#[derive(Clone, Copy)]
pub struct Shared<'a, T>(Span<'a, T>);

// SAFETY: no two tasks write the same element, and none reads what another is writing.
unsafe impl<T> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(span: Span<'a, T>) -> Self {
        Self(span)
    }

    pub fn get(&self) -> Span<'a, T> {
        self.0
    }
}
