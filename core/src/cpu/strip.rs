//! How kernels reach memory. They compute on contiguous spans of five types; any other dtype or
//! stride is staged through a small buffer, so that each formula is compiled only for those five.

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ops::Range;

use float8::F8E4M3;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::bf16_rows;
use super::element::{Element, Flag, Stored};
use super::matrix::Dense;
use super::simd::{Simd, Span, prefetch_bytes};
use crate::base::Dtype;
use crate::memory::View;

/// The elements that a [`Stage`] holds; a few stages fit the first-level cache.
pub const STAGE: usize = 1024;

/// A buffer on the stack. It is not cleared, so each element is written before it is read.
#[repr(align(64))]
pub struct Stage<T>(UnsafeCell<MaybeUninit<[T; STAGE]>>);

impl<T: Element> Stage<T> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }

    #[inline(always)]
    pub fn span(&self) -> Span<'_, T> {
        // SAFETY: cells have the layout of their contents, and the array is in an `UnsafeCell`.
        unsafe { std::slice::from_raw_parts(self.0.get().cast(), STAGE) }
    }
}

/// Evenly spaced elements of an operand of the op that is running. Tasks write to disjoint strips.
#[derive(Clone, Copy)]
pub struct Strip {
    address: usize,
    stride: usize,
    len: usize,
    dtype: Dtype,
    simd: Simd,
}

impl Strip {
    /// # Safety
    /// The elements are aligned, and stay valid for as long as the strip is used.
    #[inline(always)]
    pub unsafe fn new(simd: Simd, address: usize, dtype: Dtype, stride: usize, len: usize) -> Self {
        Self { address, stride, len, dtype, simd }
    }

    /// All of an operand that has one axis or one element.
    #[inline]
    pub fn whole(simd: Simd, view: &View) -> Self {
        assert!(view.rank() == 1 || view.count() == 1);
        // SAFETY: these are the view's own elements, which live while its op runs.
        unsafe {
            Self::new(simd, view.address(), view.dtype(), view.strides().width(), view.count())
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn address(&self) -> usize {
        self.address
    }

    #[inline(always)]
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let address = self.address + range.start * self.stride * self.dtype.size();
        Self { address, len: range.len(), ..*self }
    }

    /// `count` elements, not 0, that lie `step` apart from the one at `first` on.
    pub fn every(&self, first: usize, step: usize, count: usize) -> Self {
        let covered = self.slice(first..first + (count - 1) * step + 1);
        Self { stride: self.stride.wrapping_mul(step), len: count, ..covered }
    }

    /// Whether it is one element over and over.
    pub fn is_repeated(&self) -> bool {
        self.stride == 0
    }

    /// # Safety
    /// The elements that lie so many further on belong to the same operand.
    #[inline(always)]
    pub unsafe fn shifted(&self, elements: usize) -> Self {
        Self { address: self.address + elements * self.dtype.size(), ..*self }
    }

    /// Consecutive pieces that each fit a stage, with their starts.
    pub fn pieces(self) -> impl Iterator<Item = (usize, Self)> {
        (0..self.len)
            .step_by(STAGE)
            .map(move |start| (start, self.slice(start..self.len.min(start + STAGE))))
    }

    /// The elements themselves, if a kernel can work on them where they are.
    #[inline(always)]
    pub fn direct<T: Element>(&self) -> Option<Span<'_, T>> {
        let direct = self.dtype == T::DTYPE && (self.stride == 1 || self.len <= 1);
        // SAFETY: the strip is `len` valid, contiguous elements of `T`.
        direct.then(|| unsafe {
            std::slice::from_raw_parts(self.address as *const Cell<T>, self.len)
        })
    }

    #[inline(always)]
    pub fn read<'a, T: Element>(&'a self, buffer: Span<'a, T>) -> Span<'a, T> {
        self.direct().unwrap_or_else(|| {
            let staged = &buffer[..self.len];
            self.load_into(staged);
            staged
        })
    }

    /// Where to put the results; [`Self::commit`] completes the write.
    #[inline(always)]
    pub fn target<'a, T: Element>(&'a self, buffer: Span<'a, T>) -> Span<'a, T> {
        self.direct().unwrap_or_else(|| &buffer[..self.len])
    }

    #[inline(always)]
    pub fn commit<T: Element>(&self, results: Span<T>) {
        if results.as_ptr() as usize != self.address || self.dtype != T::DTYPE {
            self.store_from(results);
        }
    }

    /// Asks for the elements early, if they lie together.
    #[inline]
    pub fn prefetch(&self) {
        if self.stride == 1 {
            prefetch_bytes(self.address, self.len * self.dtype.size());
        }
    }

    /// The first element.
    #[inline(never)]
    pub fn get<T: Element>(&self) -> T {
        self.slice(0..1).read(&[Cell::new(T::ZERO)])[0].get()
    }

    /// Sets the first element.
    #[inline(never)]
    pub fn set<T: Element>(&self, value: T) {
        let first = self.slice(0..1);
        match first.direct() {
            Some(span) => span[0].set(value),
            None => first.store_from(&[Cell::new(value)]),
        }
    }

    #[inline(never)]
    pub fn load_into<T: Element>(&self, out: Span<T>) {
        assert!(out.len() == self.len);
        match self.dtype {
            Dtype::F32 => self.load_as::<f32, T>(out),
            Dtype::F64 => self.load_as::<f64, T>(out),
            Dtype::F16 if self.is_run_of_f32::<T>(out) => {
                // SAFETY: both are `len` contiguous elements, disjoint, and not otherwise in use.
                let (halves, out) = unsafe { (&*self.raw::<f16>(), &mut *raw_f32(out)) };
                halves.convert_to_f32_slice(out);
            }
            Dtype::F16 => self.load_as::<f16, T>(out),
            Dtype::Bf16 if self.is_run_of_f32::<T>(out) => {
                let (from, to) = (one_row(self.raw()), one_row(raw_f32(out)));
                // SAFETY: both are `len` contiguous elements, and disjoint.
                unsafe { bf16_rows::widen(self.simd, from, to, [1, self.len]) }
            }
            Dtype::Bf16 => self.load_as::<bf16, T>(out),
            Dtype::I8 => self.load_as::<i8, T>(out),
            Dtype::U8 => self.load_as::<u8, T>(out),
            Dtype::I32 => self.load_as::<i32, T>(out),
            Dtype::I64 => self.load_as::<i64, T>(out),
            Dtype::U64 => self.load_as::<u64, T>(out),
            Dtype::Bool => self.load_as::<Flag, T>(out),
            Dtype::F8E4m3 => self.load_as::<F8E4M3, T>(out),
        }
    }

    #[inline(never)]
    pub fn store_from<T: Element>(&self, values: Span<T>) {
        assert!(values.len() == self.len);
        match self.dtype {
            Dtype::F32 => self.store_as(values, T::to_f32),
            Dtype::F64 => self.store_as(values, T::to_f64),
            Dtype::F16 if self.is_run_of_f32::<T>(values) => {
                // SAFETY: both are `len` contiguous elements, disjoint, and not otherwise in use.
                let (halves, values) = unsafe { (&mut *self.raw::<f16>(), &*raw_f32(values)) };
                halves.convert_from_f32_slice(values);
            }
            Dtype::F16 => self.store_as(values, |value| f16::from_f32(value.narrowed())),
            Dtype::Bf16 if self.is_run_of_f32::<T>(values) => {
                let (from, to) = (one_row(raw_f32(values)), one_row(self.raw()));
                // SAFETY: both are `len` contiguous elements, and disjoint.
                unsafe { bf16_rows::round(self.simd, from, to, [1, self.len]) }
            }
            Dtype::Bf16 => self.store_as(values, |value| bf16::from_f32(value.narrowed())),
            Dtype::I8 => self.store_as(values, T::to_i8),
            Dtype::U8 => self.store_as(values, T::to_u8),
            Dtype::I32 => self.store_as(values, T::to_i32),
            Dtype::I64 => self.store_as(values, T::to_i64),
            Dtype::U64 => self.store_as(values, T::to_u64),
            Dtype::Bool => self.store_as(values, |value| u8::from(value != T::ZERO)),
            Dtype::F8E4m3 => self.store_as(values, |value| F8E4M3::from_f32(value.narrowed())),
        }
    }

    /// Copies the bits of a strip of the same dtype. Neither needs to be aligned.
    pub fn copy_from(&self, source: &Self) {
        assert!(source.len == self.len && source.dtype == self.dtype);
        match self.dtype.size() {
            1 => self.copy_as::<u8>(source),
            2 => self.copy_as::<u16>(source),
            4 => self.copy_as::<u32>(source),
            _ => self.copy_as::<u64>(source),
        }
    }

    fn copy_as<B: Copy>(&self, source: &Self) {
        let (from, to) = (source.address as *const B, self.address as *mut B);
        // SAFETY: both strips have `len` valid elements of this size.
        unsafe {
            if self.stride == 1 && source.stride == 1 {
                return copy_bytes(self.simd, from.cast(), to.cast(), self.len * size_of::<B>());
            }
            for index in 0..self.len {
                to.add(index * self.stride)
                    .write_unaligned(from.add(index * source.stride).read_unaligned());
            }
        }
    }

    /// Whether the elements lie together and are converted to or from f32, for which the half types have
    /// loops of their own.
    fn is_run_of_f32<T: Element>(&self, _: Span<T>) -> bool {
        T::DTYPE == Dtype::F32 && self.stride == 1
    }

    fn raw<S>(&self) -> *mut [S] {
        std::ptr::slice_from_raw_parts_mut(self.address as *mut S, self.len)
    }

    #[inline(always)]
    fn load_as<S: Stored, T: Element>(&self, out: Span<T>) {
        let first = self.address as *const S;
        // SAFETY: `S` is the strip's dtype, and callers below stay within its `len` elements.
        let element = move |offset: usize| T::from_stored(unsafe { first.add(offset).read() });
        match self.stride {
            1 if is_common::<S, T>() => self.simd.vectorize(
                #[inline(always)]
                move || out.iter().enumerate().for_each(|(index, slot)| slot.set(element(index))),
            ),
            0 if !out.is_empty() => {
                let value = element(0);
                out.iter().for_each(|slot| slot.set(value));
            }
            stride => {
                out.iter().enumerate().for_each(|(index, slot)| slot.set(element(index * stride)))
            }
        }
    }

    #[inline(always)]
    fn store_as<S: Copy, T: Element>(&self, values: Span<T>, convert: impl Fn(T) -> S + Copy) {
        let first = self.address as *mut S;
        // SAFETY: `S` is the strip's dtype, and callers below stay within its `len` elements.
        let put = move |offset: usize, value: &Cell<T>| unsafe {
            first.add(offset).write(convert(value.get()))
        };
        match self.stride {
            1 if is_common::<S, T>() => self.simd.vectorize(
                #[inline(always)]
                move || values.iter().enumerate().for_each(|(index, value)| put(index, value)),
            ),
            stride => {
                values.iter().enumerate().for_each(|(index, value)| put(index * stride, value))
            }
        }
    }
}

/// For a few pages, `memmove` takes a string instruction that is slow on memory that is not in cache.
///
/// # Safety
/// Both ranges are valid, and either disjoint or the same.
unsafe fn copy_bytes(simd: Simd, from: *const u8, to: *mut u8, bytes: usize) {
    let lines = if (1 << 10..64 << 10).contains(&bytes) { bytes / 64 } else { 0 };
    // SAFETY: the lines and the rest make up the ranges.
    unsafe {
        simd.vectorize(
            #[inline(always)]
            move || (0..lines).for_each(|line| from.add(64 * line).copy_to(to.add(64 * line), 64)),
        );
        from.add(64 * lines).copy_to(to.add(64 * lines), bytes - 64 * lines);
    }
}

/// Conversions between 64-bit integers and narrower types get no loop per level, to keep the library small.
const fn is_common<S, T: Element>() -> bool {
    size_of::<T>() == 4 || T::DTYPE.is_float() || size_of::<S>() >= 4
}

fn raw_f32<T>(span: Span<T>) -> *mut [f32] {
    std::ptr::slice_from_raw_parts_mut(span.as_ptr() as *mut f32, span.len())
}

fn one_row<S>(elements: *mut [S]) -> Dense<S> {
    Dense { first: elements.cast(), pitch: elements.len() }
}
