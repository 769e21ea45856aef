//! The structs of `kernels/strips.cuh` that say where elements are.

use bytemuck::{Pod, Zeroable};

use super::driver::BLOCK;
use crate::base::{Axes, Axis, Dims, Dtype, Layout, MAX_RANK, Named, Scalar};
use crate::memory::View;

/// The neighbours that one thread takes at a time, unless a streaming kernel takes more.
pub const PACK: usize = 4;
/// The bytes of the widest access that a thread can make.
pub const WIDEST_ACCESS: usize = 16;
/// The kernels' dtype for the bits of a half type.
const U16: u32 = 11;

/// `Access` of `kernels/strips.cuh`.
pub mod access {
    pub const STRIDED: u32 = 1;
    pub const ALIGNED: u32 = 2;
    pub const REPEATED: u32 = 3;
}

/// The pack of a streaming kernel that computes in the type for `dtype`, and whose narrowest
/// operand is or is not of a half type. It never depends on addresses, as the order of sums does on it.
pub fn streaming_pack(dtype: Dtype, has_halves: bool) -> usize {
    if has_halves && dtype.computed().size() == 4 { WIDEST_ACCESS / 2 } else { PACK }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Shape {
    pub extents: [usize; MAX_RANK + 1],
    pub strips: usize,
    pub rank: u32,
    /// 0 for [`PACK`].
    pack: u16,
    has_whole_packs: u16,
}

impl Shape {
    pub fn length(&self) -> usize {
        self.extents[0]
    }

    pub fn pack(&self) -> usize {
        PACK.max(self.pack.into())
    }

    pub fn packs(&self) -> usize {
        self.strips * self.length().div_ceil(self.pack())
    }

    /// A thread for each pack.
    pub fn blocks(&self) -> usize {
        self.packs().div_ceil(BLOCK)
    }

    /// The threads that share a strip: enough for about four packs each, or one if there are few strips.
    pub fn width(&self) -> usize {
        let packs = self.length().div_ceil(self.pack());
        group_width(packs.min(32).max(if self.strips < 1024 { packs } else { packs / 4 }))
    }

    /// A group for each strip.
    pub fn group_blocks(&self) -> usize {
        if self.length() == 0 { 0 } else { self.strips.div_ceil(BLOCK / self.width()) }
    }
}

pub fn group_width(threads: usize) -> usize {
    threads.min(BLOCK).next_power_of_two()
}

/// All zeros if it is absent.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Operand {
    address: usize,
    pub strides: [usize; MAX_RANK + 1],
    pub dtype: u32,
    access: u32,
}

impl Operand {
    fn size(&self) -> usize {
        Dtype::ALL.get(self.dtype as usize).map_or(2, |dtype| dtype.size())
    }

    /// For a kernel that also moves the operand's address by multiples of this many elements.
    pub fn allow_step(&mut self, step: usize, pack: usize) {
        let alignment = WIDEST_ACCESS.min(pack * self.size());
        if self.access == access::ALIGNED && !(step * self.size()).is_multiple_of(alignment) {
            self.access = access::STRIDED;
        }
    }

    /// The same elements as integers of their size, so that a copy keeps every bit.
    pub fn as_bits(self, dtype: Dtype) -> Self {
        let dtype = match dtype.size() {
            1 => Dtype::U8 as u32,
            2 => U16,
            4 => Dtype::I32 as u32,
            _ => Dtype::I64 as u32,
        };
        Self { dtype, ..self }
    }
}

/// The type in which kernels hold [`Operand::as_bits`].
pub fn bits_type(dtype: Dtype) -> Dtype {
    if dtype.size() == 8 { Dtype::I64 } else { Dtype::I32 }
}

/// A scalar as kernels that compute in `dtype` take it.
pub fn scalar_bits(value: Scalar, dtype: Dtype) -> u64 {
    match (value, dtype.computed()) {
        (Scalar::Integer(value), Dtype::F32) => f64::from(value as f32).to_bits(),
        (_, Dtype::F32 | Dtype::F64) => value.real().to_bits(),
        _ => value.integer() as u64,
    }
}

/// 0 for an absent operand.
pub fn address_of(view: Option<View>) -> usize {
    view.map_or(0, |view| view.address())
}

/// An operand, if it is there, under a layout that may leave out or repeat axes.
pub type Placed<'a> = Option<(&'a View, Layout)>;

pub fn whole<'a>(view: impl Into<Option<&'a View>>) -> Placed<'a> {
    view.into().map(|view| (view, *view.layout()))
}

/// One element for each row of `x` along `axis`, whether or not the view kept that axis.
#[inline(never)]
pub fn per_row<'a>(view: impl Into<Option<&'a View>>, x: &View, axis: usize) -> Placed<'a> {
    view.into().map(|view| {
        let mut strides = view.strides().iter().copied();
        let stride = |index: usize| {
            if index == axis && view.rank() < x.rank() { 0 } else { strides.next().unwrap_or(0) }
        };
        (
            view,
            Layout {
                shape: *x.shape(),
                strides: (0..x.rank()).map(stride).collect::<Dims>().with(axis, 0),
            },
        )
    })
}

/// Operands of one shape, as a kernel takes them.
pub struct Frame<const N: usize> {
    pub shape: Shape,
    pub operands: [Operand; N],
}

impl<const N: usize> Frame<N> {
    /// In the order of the first operand's memory. The others broadcast to its shape.
    pub fn unordered(placed: [Placed; N]) -> Self {
        let axes = Axes::unordered(layouts(&placed).each_ref());
        Self::with_strip(&placed, axes[0], &axes[1..])
    }

    /// In row-major order, so that a position is an element's index.
    pub fn ordered(placed: [Placed; N]) -> Self {
        let axes = Axes::ordered(layouts(&placed).each_ref());
        Self::with_strip(&placed, axes[0], &axes[1..])
    }

    /// Each element as a strip of its own, in row-major order.
    pub fn singles(placed: [Placed; N]) -> Self {
        Self::with_strip(&placed, Axis::SINGLE, &Axes::ordered(layouts(&placed).each_ref()))
    }

    /// Strips along an axis.
    pub fn rows(axis: usize, placed: [Placed; N]) -> Self {
        let mut layouts = layouts(&placed);
        let mut row = Axis { extent: layouts[0].shape[axis], strides: [0; N] };
        take_out(axis, &mut layouts, &mut row.strides);
        Self::with_strip(&placed, row, &Axes::ordered(layouts.each_ref()))
    }

    /// For a streaming kernel that computes in the type for `dtype`.
    pub fn streaming(self, dtype: Dtype) -> Self {
        let has_halves = self.operands.iter().any(|operand| operand.size() == 2);
        self.in_packs(streaming_pack(dtype, has_halves))
    }

    pub fn in_packs(mut self, pack: usize) -> Self {
        classify(&mut self.shape, &mut self.operands, pack);
        self
    }

    #[inline(never)]
    pub fn with_strip(placed: &[Placed; N], strip: Axis<N>, others: &[Axis<N>]) -> Self {
        let (mut operands, axes) = ([Operand::default(); N], [&strip].into_iter().chain(others));
        let shape =
            fill(placed, &mut axes.map(|axis| (axis.extent, &axis.strides[..])), &mut operands);
        Self { shape, operands }
    }
}

// The rest takes slices, so that there is one copy for any number of operands.

/// An empty shape becomes one strip of no elements.
#[inline(never)]
fn fill(
    placed: &[Placed],
    axes: &mut dyn Iterator<Item = (usize, &[usize])>,
    operands: &mut [Operand],
) -> Shape {
    let mut shape = Shape { strips: 1, ..Default::default() };
    for (operand, placed) in operands.iter_mut().zip(placed) {
        if let Some((view, _)) = placed {
            (operand.address, operand.dtype) = (view.address(), view.dtype() as u32);
            operand.access = access::STRIDED;
        }
    }
    let is_empty = placed[0].is_some_and(|(_, layout)| layout.shape.count() == 0);
    for (index, (extent, strides)) in axes.enumerate().filter(|_| !is_empty) {
        (shape.extents[index], shape.rank) = (extent, index as u32 + 1);
        shape.strips *= if index == 0 { 1 } else { extent };
        for ((operand, placed), &stride) in operands.iter_mut().zip(placed).zip(strides) {
            operand.strides[index] = if placed.is_some() { stride } else { 0 };
        }
    }
    shape
}

/// Finds the operands whose packs can be moved whole without a check.
#[inline(never)]
fn classify(shape: &mut Shape, operands: &mut [Operand], pack: usize) {
    (shape.pack, shape.has_whole_packs) = (pack as u16, shape.length().is_multiple_of(pack).into());
    for operand in operands.iter_mut().filter(|operand| operand.access == access::STRIDED) {
        let is_aligned = operand.address.is_multiple_of(WIDEST_ACCESS.min(pack * operand.size()));
        operand.access = match operand.strides[0] {
            0 => access::REPEATED,
            1 if is_aligned && shape.length() >= pack => access::ALIGNED,
            _ => access::STRIDED,
        };
        for axis in (1..shape.rank as usize).filter(|&axis| shape.extents[axis] > 1) {
            operand.allow_step(operand.strides[axis], pack);
        }
    }
}

#[inline(never)]
fn take_out(axis: usize, layouts: &mut [Layout], strides: &mut [usize]) {
    for (layout, stride) in layouts.iter_mut().zip(strides) {
        (*stride, *layout) = (layout.strides[axis], layout.without(axis));
    }
}

/// An absent operand takes the first one's layout, so that it never keeps axes apart.
#[inline(never)]
fn layouts<const N: usize>(placed: &[Placed; N]) -> [Layout; N] {
    let (_, first) = placed[0].expect("the first operand is there");
    let mut layouts = [first; N];
    for (layout, placed) in layouts.iter_mut().zip(placed) {
        placed.iter().for_each(|(_, own)| *layout = own.stretched(&first.shape));
    }
    layouts
}
