//! A convolution's weight as the right factor of its products.

use std::cell::Cell;

use super::correlate::Correlation;
use crate::base::{Layout, Result};
use crate::cpu::gemm::{Factors, PackedPanels};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Real, Simd, Span};
use crate::cpu::walk::Track;
use crate::cpu::{Cpu, Split};
use crate::memory::FormKey;

impl Correlation<'_> {
    /// The weight with a row for each source channel and tap. Where the factors are pairs, each tap has
    /// the rows of two channels together. In a transposed correlation the groups
    /// follow one another down the rows, and otherwise along them. Unless the weight serves where it
    /// lies, the matrix lasts until the shared workspace is next used.
    pub fn weight_matrix<T: Real>(
        &self,
        cpu: &mut Cpu,
        factors: Factors,
        is_depthwise: bool,
    ) -> Result<Matrix> {
        let (simd, mut weight) = (cpu.simd, self.weight);
        let (shape, count) = (weight.layout.shape, weight.layout.shape.count());
        if !is_depthwise
            && weight.layout.is_packed()
            && (!self.is_transposed && factors == Factors::Plain || shape[2] * shape[3] == 1)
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
        let (Layout { shape, strides }, terms) = (weight.layout, factors.per_step());
        weight.layout = Layout {
            shape: [shape[0] / terms, shape[2], shape[3], terms, shape[1]].into(),
            strides: [strides[0] * terms, strides[2], strides[3], strides[0], strides[1]].into(),
        };
        let (address, cols) =
            (cpu.shared_workspace.table::<T>(count)?.as_mut_ptr() as usize, shape[1]);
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
        (kind, factors, len): (usize, Factors, usize),
        fill: &dyn Fn(&mut Cpu, &Matrix, Span<T>),
    ) -> Result<Span<'a, T>> {
        self.kept_form(cpu, kind, len, &|cpu, span| {
            let matrix = self.weight_matrix::<T>(cpu, factors, self.is_depthwise())?;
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
        let form = (factors as usize, factors, group_len.saturating_mul(self.groups));
        self.packed_form(cpu, form, &|cpu, matrix, span| {
            let (per_group, span) = (outputs.div_ceil(width), Shared::new(span));
            let split = Split::new(&cpu.team, self.groups * per_group, depth * width);
            cpu.team.run(split.tasks, &|task, _| {
                for (group, panel) in
                    split.range(task).map(|index| (index / per_group, index % per_group))
                {
                    let cols = panel * width..outputs.min((panel + 1) * width);
                    let all =
                        PackedPanels::new(simd, &span.get()[group * group_len..], depth, outputs);
                    let weights = self.weights_of_group(matrix, group);
                    all.holding(factors)
                        .columns(cols.clone())
                        .fill(&weights.block(0..weights.rows, cols));
                }
            });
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
