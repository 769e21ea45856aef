//! A correlation as a product on AMX. The left factor has a row for each output pixel, with the
//! channels of one tap after the other. Tasks copy those rows straight from the images into their strips.

use super::amx_patches::Patches;
use super::correlate::Correlation;
use super::packing::Shared;
use crate::base::{Layout, Result};
use crate::cpu::gemm::amx::{self, Factor, Form, Last, Operands, Output, SIDE, Side};
use crate::cpu::images::Images;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Simd, Span};
use crate::cpu::strip::Strip;
use crate::cpu::walk::Track;
use crate::cpu::{Cpu, Split};

/// The kind of a weight's packed form. The other kernels' kinds are smaller numbers.
const STRIPS_FORM: usize = 32;
/// The zeros that pad a weight to whole tiles may make it at most so many times larger.
const MOST_PADDING: usize = 4;

impl Correlation<'_> {
    /// The rows, columns and terms of each group's product.
    fn product_sizes(&self) -> [usize; 3] {
        let ([batch, channels, height, width], [down, across]) = (self.out.shape, self.sweeps);
        let depth = self.source.shape[1] / self.groups * down.taps * across.taps;
        [batch * height * width, channels / self.groups, depth]
    }

    /// The form in which AMX takes the factors, if it is quicker than the vector units.
    pub fn form_on_amx(&self, simd: Simd) -> Option<Form> {
        let sizes @ [_, cols, depth] = self.product_sizes();
        let form = Form::for_dtype(self.weight.dtype, self.math)?;
        let is_dense = MOST_PADDING * cols * depth
            >= cols.next_multiple_of(SIDE) * depth.next_multiple_of(SIDE);
        let pays = self.source.dtype() == self.weight.dtype && is_dense && form.suits(sizes);
        (pays && simd.has_amx()).then_some(form)
    }

    pub fn run_on_amx(&self, cpu: &mut Cpu, form: Form) -> Result {
        let (simd, sizes @ [_, outputs, depth]) = (cpu.simd, self.product_sizes());
        let (weights, inputs) =
            (Shared::new(self.strips(cpu, form)?), self.source.shape[1] / self.groups);
        let source = with_channels_last(cpu, self.source)?;
        let is_pointwise = source.shape[2..] == self.out.shape[2..]
            && self.sweeps.iter().all(|own| (own.first, own.stride, own.taps) == (0, 1, 1));
        amx::multiply(
            (&mut cpu.team, &mut cpu.workspace),
            form,
            sizes,
            self.groups,
            &|group, run| {
                let own = group * outputs..(group + 1) * outputs;
                let patches = Patches {
                    form,
                    source: source.narrowed(group * inputs..(group + 1) * inputs),
                    sweeps: self.sweeps,
                    outputs: [self.out.shape[2], self.out.shape[3]],
                    is_flipped: self.is_transposed,
                };
                let pack_rows = |pixels, terms, strips: Span<f32>| {
                    patches.pack([pixels, terms], Side::Left, strips)
                };
                let pixels = patches.source.pixel_rows().as_matrix().filter(|_| is_pointwise);
                let strips = &weights.get()[group * form.packed_len(outputs, depth)..];
                let [scale, bias] = [self.finish.scale, self.finish.bias]
                    .map(|vector| vector.map(|view| Strip::whole(simd, &view).slice(own.clone())));
                let rows = |images: Images| images.narrowed(own.clone()).pixel_rows();
                run(&Operands {
                    factors: [
                        pixels.map_or(Factor::Computed(&pack_rows), Factor::Plain),
                        Factor::Packed(strips, depth),
                    ],
                    terms: 0..depth,
                    output: Output {
                        alpha: 1.0,
                        scale,
                        bias,
                        addend: self.finish.residual.map(|residual| (1.0, rows(residual))),
                        last: Last::Activate(self.finish.activation, None),
                        out: rows(self.out),
                    },
                });
            },
        )
    }

    /// The weight as right strips, one group after the other.
    fn strips<'a>(&self, cpu: &mut Cpu, form: Form) -> Result<Span<'a, f32>> {
        let [_, outputs, depth] = self.product_sizes();
        let (strip_len, per_group) = (form.packed_len(1, depth), outputs.div_ceil(SIDE));
        self.kept_form(cpu, STRIPS_FORM, self.groups * per_group * strip_len, &|cpu, span| {
            let (weight, span) = (self.weight_by_taps(cpu)?, Shared::new(span));
            let split = Split::new(&cpu.team, self.groups * per_group, strip_len);
            cpu.team.run(split.tasks, &|task, _| {
                for index in split.range(task) {
                    let (group, first) = (index / per_group * outputs, index % per_group * SIDE);
                    let rows = group + first..group + outputs.min(first + SIDE);
                    let strip = &span.get()[index * strip_len..];
                    form.pack(&weight.block(rows, 0..depth), Side::Right, strip);
                }
            });
            Ok(())
        })
    }

    /// The weight with a row for each channel of `out`, and the channels of one tap after the other.
    /// Unless the weight serves where it lies, the matrix lasts until the shared workspace is next used.
    fn weight_by_taps(&self, cpu: &mut Cpu) -> Result<Matrix> {
        let (Layout { shape, strides }, [_, outputs, depth]) =
            (self.weight.layout, self.product_sizes());
        let (own, other) = if self.is_transposed { (1, 0) } else { (0, 1) };
        let (address, pitches) = if shape[2] * shape[3] == 1 && (self.groups == 1 || own == 0) {
            (self.weight.address, [strides[own], strides[other]])
        } else {
            let inputs = depth / (shape[2] * shape[3]);
            let group_stride = shape[0] / self.groups * strides[0];
            let layout = Layout {
                shape: [self.groups, outputs, shape[2], shape[3], inputs].into(),
                strides: [group_stride, strides[own], strides[2], strides[3], strides[other]]
                    .into(),
            };
            let address = cpu
                .shared_workspace
                .table::<u8>(shape.count() * self.weight.dtype.size())?
                .as_mut_ptr() as usize;
            let copy =
                Track { address, dtype: self.weight.dtype, layout: Layout::packed(layout.shape) };
            cpu.copy(Track { layout, ..self.weight }, copy);
            (address, [depth, 1])
        };
        // SAFETY: these are the elements of the weight, or of its copy.
        Ok(unsafe {
            Matrix::new(
                cpu.simd,
                address,
                self.weight.dtype,
                [self.groups * outputs, depth],
                pitches,
            )
        })
    }
}

/// The images themselves if their channels lie together, and else a copy in the shared workspace.
fn with_channels_last(cpu: &mut Cpu, images: Images) -> Result<Images> {
    let [batch, channels, height, width] = images.shape;
    if images.pixel_rows().has_contiguous_rows() {
        return Ok(images);
    }
    let count = batch * channels * height * width;
    let address =
        cpu.shared_workspace.table::<u8>(count * images.dtype().size())?.as_mut_ptr() as usize;
    // SAFETY: the workspace holds that many elements.
    let copy = unsafe { images.channels_last_at(address) };
    cpu.copy(images.into(), copy.into());
    Ok(copy)
}
