//! Convolution and pooling.

use super::ops;
use crate::onnx::prelude::*;
use crate::ops::pool::{PoolOp, Pooling};
use crate::ops::window::Slide;

ops! { |b, call|
    "AveragePool"(1) => pool(b, call, PoolOp::Average),
    "Conv"(3) => conv(b, call, call.input(0)?, call.input(1)?, call.optional(2)),
    "ConvTranspose"(3) => conv_transposed(b, call),
    "GlobalAveragePool"(1) => global_pool(b, call.input(0)?, ReduceOp::Mean),
    "GlobalMaxPool"(1) => global_pool(b, call.input(0)?, ReduceOp::Max),
    "MaxPool"(1) => pool(b, call, PoolOp::Max),
}

const ZEROS: (PadMode, f64) = (PadMode::Constant, 0.0);

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Given,
    Valid,
    /// An odd total has its larger half at the end, or else at the start.
    Same {
        is_upper: bool,
    },
}

/// A window along the axes after the channels.
struct Geometry {
    /// Without any padding.
    slides: Vec<Slide>,
    padding: Padding,
    /// Before and after each axis.
    pads: Vec<[Count; 2]>,
}

fn sizes(call: &Call, name: &str, count: usize, default: usize) -> Result<Vec<usize>> {
    let Some(given) = call.ints(name)? else { return Ok(vec![default; count]) };
    let fits = given.len() == count
        && given.iter().all(|&own| (default.min(1) as i64..=i32::MAX.into()).contains(&own));
    ensure!(fits, Format, "{name} does not have {count} valid entries");
    Ok(given.iter().map(|&own| own as usize).collect())
}

impl Geometry {
    fn read(b: &Builder, call: &Call, x: NodeId, weight: Option<NodeId>) -> Result<Self> {
        let axes = b.rank(x).saturating_sub(2);
        ensure!(axes > 0, Format, "the shape {} has no axis after the channels", b.shape(x));
        let mut kernel = sizes(call, "kernel_shape", axes, 0)?;
        if let Some(weight) = weight {
            ensure!(axes <= 2, Unsupported, "convolution over {axes} axes is not supported");
            let own = b.fixed_shape(weight).filter(|own| own.len() == axes + 2);
            kernel = own.ok_or_else(|| {
                error!(
                    Format,
                    "the weight has shape {}, expected a fixed shape with the input's rank",
                    b.shape(weight)
                )
            })?[2..]
                .to_vec();
        }
        let (strides, dilations) =
            (sizes(call, "strides", axes, 1)?, sizes(call, "dilations", axes, 1)?);
        let slide = |axis: usize| {
            let slide = Slide {
                kernel: kernel[axis],
                stride: strides[axis],
                padding: 0,
                dilation: dilations[axis],
            };
            slide.check("window").map(|()| slide)
        };
        let [upper, lower] = [true, false].map(|is_upper| Padding::Same { is_upper });
        let choices = [
            ("NOTSET", Padding::Given),
            ("", Padding::Given),
            ("VALID", Padding::Valid),
            ("SAME_UPPER", upper),
            ("SAME_LOWER", lower),
        ];
        let (padding, pads) =
            (call.choice("auto_pad", &choices)?, sizes(call, "pads", 2 * axes, 0)?);
        let given = |at: usize| Count::from(if padding == Padding::Given { pads[at] } else { 0 });
        let pads = (0..axes).map(|axis| [given(axis), given(axes + axis)]).collect();
        Ok(Self { slides: (0..axes).map(slide).collect::<Result<_>>()?, padding, pads })
    }

    fn halves(&self, b: &Builder, total: Count) -> Result<[Count; 2]> {
        let total = b.larger(total, 0.0)?;
        let smaller = b.quotient(total, 2.0)?;
        let larger = b.difference(total, smaller)?;
        Ok(if self.padding == (Padding::Same { is_upper: true }) {
            [smaller, larger]
        } else {
            [larger, smaller]
        })
    }

    /// Works out the padding that gives one output for each stride.
    fn padded_for(mut self, b: &Builder, x: NodeId) -> Result<Self> {
        for axis in (0..self.slides.len()).filter(|_| matches!(self.padding, Padding::Same { .. }))
        {
            let (slide, last) = (self.slides[axis], b.difference(b.size(x, 2 + axis)?, 1.0)?);
            let spare =
                b.difference(last, b.product(b.quotient(last, slide.stride)?, slide.stride)?)?;
            self.pads[axis] = self.halves(b, b.difference(slide.reach() - 1, spare)?)?;
        }
        Ok(self)
    }

    /// The slides with their padding, if that is fixed and the same on both sides.
    fn symmetric(&self) -> Option<Vec<Slide>> {
        let padded = |(slide, [before, after]): (&Slide, &[Count; 2])| {
            Some(Slide { padding: before.fixed().filter(|_| before == after)? as usize, ..*slide })
        };
        self.slides.iter().zip(&self.pads).map(padded).collect()
    }
}

pub(super) fn conv(
    b: &Builder,
    call: &Call,
    mut x: NodeId,
    weight: NodeId,
    bias: Option<NodeId>,
) -> Result<NodeId> {
    let geometry = Geometry::read(b, call, x, Some(weight))?.padded_for(b, x)?;
    let slides = match geometry.symmetric() {
        Some(slides) => slides,
        None => {
            for (axis, &pads) in geometry.pads.iter().enumerate() {
                x = b.pad(x, 2 + axis, pads, ZEROS)?;
            }
            geometry.slides
        }
    };
    let extent = if let [height, width] = slides[..] {
        Sliding::Plane([height, width])
    } else {
        Sliding::Line(slides[0])
    };
    b.add(Conv { x, weight, bias, extent, groups: call.positive("group", 1)? })
}

fn conv_transposed(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, weight, bias) = (call.input(0)?, call.input(1)?, call.optional(2));
    let mut geometry = Geometry::read(b, call, x, Some(weight))?;
    let (axes, groups) = (geometry.slides.len(), call.positive("group", 1)?);
    let (extra, wanted) =
        (sizes(call, "output_padding", axes, 0)?, sizes(call, "output_shape", axes, 0)?);
    // What must be added at the end where the wanted size is beyond the reach of the kernel.
    let mut growth: Vec<_> = extra.iter().map(|&own| Count::from(own)).collect();
    for (axis, slide) in geometry.slides.clone().into_iter().enumerate() {
        let overlap = (slide.reach() + extra[axis]) as f64 - slide.stride as f64;
        let total = match (wanted[axis], geometry.padding) {
            (0, Padding::Same { .. }) => overlap.into(),
            (0, _) => continue,
            (size, _) => {
                b.sum(b.product(b.size(x, 2 + axis)?, slide.stride)?, overlap - size as f64)?
            }
        };
        geometry.pads[axis] = geometry.halves(b, total)?;
        growth[axis] = b.difference(growth[axis], b.smaller(total, 0.0)?)?;
    }
    let spread = |slides: &[Slide], extra: &[usize], bias| {
        if let (&[height, width], &[rows, columns]) = (slides, extra) {
            return b.add(ConvTransposed {
                x,
                weight,
                bias,
                window: [height, width],
                output_padding: [rows, columns],
                groups,
            });
        }
        let (x, weight, window) =
            (b.unsqueeze(x, 2)?, b.unsqueeze(weight, 2)?, [Slide::POINT, slides[0]]);
        b.replace_axes(
            b.add(ConvTransposed {
                x,
                weight,
                bias,
                window,
                output_padding: [0, extra[0]],
                groups,
            })?,
            2..3,
            &[],
        )
    };
    let is_plain = (0..axes).all(|axis| {
        growth[axis] == extra[axis].into() && extra[axis] < geometry.slides[axis].stride
    });
    if let Some(slides) = geometry.symmetric().filter(|_| is_plain) {
        return spread(&slides, &extra, bias);
    }
    let mut y = spread(&geometry.slides, &vec![0; axes], None)?;
    for (axis, &[before, after]) in geometry.pads.iter().enumerate() {
        y = b.pad(
            y,
            2 + axis,
            [b.difference(0.0, before)?, b.difference(growth[axis], after)?],
            ZEROS,
        )?;
    }
    bias.map_or(Ok(y), |bias| b.plus(y, b.along(bias, 1, axes + 2)?))
}

fn global_pool(b: &Builder, x: NodeId, op: ReduceOp) -> Result<NodeId> {
    b.reduce(op, x, &(2..b.rank(x)).collect::<Vec<_>>())
}

fn pool(b: &Builder, call: &Call, op: PoolOp) -> Result<NodeId> {
    // It concerns only the indices of the maxima.
    call.allow(&["storage_order"]);
    let (dtype, x) = (b.dtype(call.input(0)?), b.as_floats(call.input(0)?)?);
    let geometry = Geometry::read(b, call, x, None)?.padded_for(b, x)?;
    let rounds_up = call.flag("ceil_mode", false)? && geometry.padding == Padding::Given;
    let counts_padding = call.flag("count_include_pad", false)?;
    // The standard's tests and the runtimes disagree on what a last window then counts.
    let is_disputed =
        rounds_up && counts_padding && geometry.slides.iter().any(|own| own.dilation > 1);
    ensure!(
        !is_disputed,
        Unsupported,
        "dilations are not supported with both ceil_mode and count_include_pad"
    );
    let pooling = Pooling { op, window: [Slide::POINT; 2], rounds_up, counts_padding };
    let y = match geometry
        .symmetric()
        .filter(|all| all.iter().all(|own| own.padding < own.kernel))
        .as_deref()
    {
        Some(&[height, width]) => {
            b.add(Pool { x, pooling: Pooling { window: [height, width], ..pooling } })?
        }
        _ => {
            let mut axes = geometry.slides.iter().zip(&geometry.pads).enumerate();
            axes.try_fold(x, |x, (axis, (&slide, &pads))| {
                pool_axis(b, x, 2 + axis, pooling, slide, pads)
            })?
        }
    };
    b.cast(y, dtype)
}

/// Maxima and means over a box can be taken one axis after the other, which serves any rank and padding.
fn pool_axis(
    b: &Builder,
    x: NodeId,
    axis: usize,
    pooling: Pooling,
    slide: Slide,
    [before, after]: [Count; 2],
) -> Result<NodeId> {
    let (sizes, mut beyond) = (b.sizes(x)?, Count::Fixed(0.0));
    if pooling.rounds_up {
        // A last window may reach past the padding, if it starts before that.
        let inside = b.sum(sizes[axis], before)?;
        let slack = b.difference(b.sum(inside, after)?, slide.reach())?;
        let last =
            b.product(b.quotient(b.sum(slack, slide.stride - 1)?, slide.stride)?, slide.stride)?;
        let last = b.either(b.is_less(last, inside)?, last, b.difference(last, slide.stride)?)?;
        beyond = b.difference(last, slack)?;
    }
    let pooled = |rows: NodeId, [padding, outside]: [f64; 2]| {
        let padded = b.pad(rows, 2, [before, after], (PadMode::Constant, padding))?;
        let x = b.pad(padded, 2, [0.0.into(), beyond], (PadMode::Constant, outside))?;
        b.add(Pool {
            x,
            pooling: Pooling { window: [slide, Slide::POINT], rounds_up: false, ..pooling },
        })
    };
    let rows =
        [sizes[0], b.product_of(&sizes[1..axis])?, sizes[axis], b.product_of(&sizes[axis + 1..])?];
    let x = b.reshape(x, &rows)?;
    let y = if pooling.op == PoolOp::Max {
        pooled(x, [f64::NEG_INFINITY; 2])?
    } else {
        let ones =
            b.expand(b.scalar(b.floats, 1.0)?, &[1.0.into(), 1.0.into(), sizes[axis], 1.0.into()])?;
        b.over(pooled(x, [0.0; 2])?, pooled(ones, [pooling.counts_padding.into(), 0.0])?)?
    };
    b.reshape(y, &[&sizes[..axis], &[b.size(y, 2)?], &sizes[axis + 1..]].concat())
}
