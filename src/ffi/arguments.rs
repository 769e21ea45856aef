//! Turns C arguments into checked Rust values.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::path::Path;

use super::px_bool;
use crate::base::{Named, Result, ensure, error, reserve};

/// No struct of any later version will be larger, so a larger `struct_size` was never set.
const MAX_STRUCT_BYTES: usize = 4096;

#[inline]
pub(super) fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| error!(Argument, "{name} is NULL"))
}

/// Checks the place for a result before the result is made.
pub(super) fn produce<T>(
    name: &str,
    out: Option<&mut MaybeUninit<T>>,
    make: impl FnOnce() -> Result<T>,
) -> Result {
    required(name, out)?.write(make()?);
    Ok(())
}

#[inline]
pub(super) fn decode<E: Named>(name: &str, value: u32) -> Result<E> {
    let known = E::ALL.get(value as usize).copied();
    known.ok_or_else(|| {
        error!(Argument, "{name} is {value}, expected a constant from 0 to {}", E::ALL.len() - 1)
    })
}

pub(super) fn boolean(name: &str, value: px_bool) -> Result<bool> {
    ensure!(value <= 1, Argument, "{name} is {value}, expected 0 or 1");
    Ok(value == 1)
}

/// A number of elements along an axis, which may be 0.
pub(super) fn extent(name: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(Argument, "{name} is {value}, expected at least 0"))
}

/// One that may not.
pub(super) fn size(name: &str, value: i64) -> Result<usize> {
    ensure!(value > 0, Argument, "{name} is {value}, expected at least 1");
    Ok(value as usize)
}

#[inline]
pub(super) fn known_flags(name: &str, flags: u64, known: u64) -> Result {
    ensure!(flags & !known == 0, Argument, "{name} has the unknown bits {:#x}", flags & !known);
    Ok(())
}

pub(super) unsafe fn c_string<'a>(name: &str, pointer: *const c_char) -> Result<&'a CStr> {
    ensure!(!pointer.is_null(), Argument, "{name} is NULL");
    // SAFETY: the caller passes a terminated string.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

pub(super) unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller passes a terminated string.
    let string = unsafe { c_string(name, pointer) }?;
    string.to_str().map_err(|_| error!(Argument, "{name} is {string:?}, which is not UTF-8"))
}

pub(super) unsafe fn optional_text<'a>(
    name: &str,
    pointer: *const c_char,
) -> Result<Option<&'a str>> {
    // SAFETY: the caller passes NULL or a terminated string.
    (!pointer.is_null()).then(|| unsafe { text(name, pointer) }).transpose()
}

pub(super) unsafe fn file_path<'a>(pointer: *const c_char) -> Result<&'a Path> {
    // SAFETY: the caller passes a terminated string.
    let path = unsafe { c_string("path", pointer) }?;
    crate::system::path_of(path.to_bytes())
        .ok_or_else(|| error!(Argument, "path is {path:?}, which is not UTF-8"))
}

/// An empty array may be NULL.
pub(super) unsafe fn array<'a, T>(
    name: &str,
    first: *const T,
    count: usize,
    most: usize,
) -> Result<&'a [T]> {
    ensure!(count <= most, Argument, "{name} has {count} entries, expected at most {most}");
    ensure!(count == 0 || !first.is_null(), Argument, "{name} is NULL");
    // SAFETY: the caller passes `count` entries.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } })
}

/// An array of strings.
pub(super) unsafe fn texts<'a>(
    name: &str,
    first: *const *const c_char,
    count: usize,
) -> Result<Vec<&'a str>> {
    const MOST: usize = 1 << 24;
    // SAFETY: the caller passes `count` entries.
    let (pointers, mut texts) = (unsafe { array(name, first, count, MOST) }?, Vec::new());
    reserve(&mut texts, count)?;
    for (index, &pointer) in pointers.iter().enumerate() {
        ensure!(!pointer.is_null(), Argument, "{name}[{index}] is NULL");
        // SAFETY: each is a terminated string.
        texts.push(unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|cause| {
            error!(Argument, "{name}[{index}] is not UTF-8 at byte {}", cause.valid_up_to())
        })?);
    }
    Ok(texts)
}

/// A struct that begins with its size, and may be shorter or longer in the caller's header.
///
/// # Safety
/// It is `repr(C)` without padding, its first field is `struct_size`, and any bits are valid for it.
pub(super) unsafe trait Growable: Copy {}

fn check_size(name: &str, size: usize) -> Result {
    ensure!(
        (size_of::<usize>()..=MAX_STRUCT_BYTES).contains(&size) && size.is_multiple_of(8),
        Argument,
        "the struct_size of {name} is {size}, expected the struct's sizeof"
    );
    Ok(())
}

/// Fields that the caller's struct lacks keep their defaults; those that this one lacks must be 0.
pub(super) unsafe fn read_struct<S: Growable>(
    name: &str,
    pointer: *const S,
    mut defaults: S,
) -> Result<S> {
    if pointer.is_null() {
        return Ok(defaults);
    }
    // SAFETY: the caller's struct begins with its size, and has that many bytes.
    let bytes = unsafe {
        let size = pointer.cast::<usize>().read();
        check_size(name, size)?;
        std::slice::from_raw_parts(pointer.cast::<u8>(), size)
    };
    let (known, newer) = bytes.split_at(bytes.len().min(size_of::<S>()));
    ensure!(
        newer.iter().all(|&byte| byte == 0),
        Unsupported,
        "{name} sets a field that needs a later version of the library"
    );
    // SAFETY: `known` is no longer than `S`, for which any bits are valid.
    unsafe { known.as_ptr().copy_to_nonoverlapping((&raw mut defaults).cast(), known.len()) };
    Ok(defaults)
}

/// The caller's struct, whose size has been checked.
pub(super) struct StructOut<S> {
    pointer: *mut S,
    size: usize,
}

impl<S: Growable> StructOut<S> {
    unsafe fn sized(name: &str, pointer: *mut S, size: usize) -> Result<Self> {
        ensure!(!pointer.is_null(), Argument, "{name} is NULL");
        check_size(name, size)?;
        Ok(Self { pointer, size })
    }

    /// For a result, whose `struct_size` the caller has set.
    pub(super) unsafe fn new(name: &str, pointer: *mut S) -> Result<Self> {
        ensure!(!pointer.is_null(), Argument, "{name} is NULL");
        // SAFETY: the caller's struct begins with its size, and has that many bytes.
        unsafe { Self::sized(name, pointer, pointer.cast::<usize>().read()) }
    }

    pub(super) unsafe fn optional(name: &str, pointer: *mut S) -> Result<Option<Self>> {
        // SAFETY: as for `new`.
        (!pointer.is_null()).then(|| unsafe { Self::new(name, pointer) }).transpose()
    }

    /// Of an array that begins with this struct, and has that entry.
    pub(super) unsafe fn nth(&self, index: usize) -> Self {
        // SAFETY: the caller vouches for the entry.
        Self { pointer: unsafe { self.pointer.byte_add(index * self.size) }, size: self.size }
    }

    /// Fields of a later version become 0.
    pub(super) fn write(self, value: S) {
        let bytes = self.pointer.cast::<u8>();
        // SAFETY: the struct has `size` bytes, at least those of its first field.
        unsafe {
            bytes.write_bytes(0, self.size);
            bytes
                .copy_from_nonoverlapping((&raw const value).cast(), self.size.min(size_of::<S>()));
            bytes.cast::<usize>().write(self.size);
        }
    }
}

/// The body of every `px_*_options_init`.
pub(super) unsafe fn initialize<S: Growable>(options: *mut S, size: usize, defaults: S) -> Result {
    // SAFETY: the caller's struct has `size` bytes.
    unsafe { StructOut::sized("options", options, size) }.map(|out| out.write(defaults))
}

/// Declares structs [`Growable`], given the size that shows that they have no padding.
macro_rules! growable {
    ($($type:ty: $bytes:literal),+) => {$(
        const _: () = assert!(size_of::<$type>() == $bytes && std::mem::offset_of!($type, struct_size) == 0);
        // SAFETY: asserted above; the fields are numbers, raw pointers and optional functions.
        unsafe impl $crate::ffi::arguments::Growable for $type {}
    )+};
}
pub(super) use growable;

/// Stores a result that the caller may have declined.
pub(super) fn provide<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

pub(super) fn check_buffer<T>(name: &str, first: *mut T, capacity: usize) -> Result {
    ensure!(
        capacity == 0 || !first.is_null(),
        Argument,
        "{name} is NULL, but capacity is {capacity}"
    );
    Ok(())
}

/// Copies a result into the caller's array, unless that is NULL.
pub(super) unsafe fn fill<T: Copy>(values: &[T], first: *mut T, capacity: usize) -> Result {
    if !first.is_null() {
        ensure!(
            values.len() <= capacity,
            Bounds,
            "capacity is {capacity}, but the result needs {}",
            values.len()
        );
        // SAFETY: the caller has room for `capacity`.
        unsafe { first.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    }
    Ok(())
}

/// [`fill`] with a terminating 0.
pub(super) unsafe fn fill_text(text: String, first: *mut c_char, capacity: usize) -> Result {
    let mut bytes = text.into_bytes();
    reserve(&mut bytes, 1)?;
    bytes.push(0);
    // SAFETY: the caller has room for `capacity`.
    unsafe { fill(&bytes, first.cast(), capacity) }
}

/// Returns the text that `make` computes in the caller's buffer, and its length. Each output comes
/// with its name. The buffer must be NULL, or have room for `capacity` bytes.
pub(super) unsafe fn give_text(
    (name, first): (&str, *mut c_char),
    capacity: usize,
    (length_name, length): (&str, Option<&mut MaybeUninit<usize>>),
    make: impl FnOnce() -> Result<String>,
) -> Result {
    let length = required(length_name, length)?;
    check_buffer(name, first, capacity)?;
    let text = make()?;
    length.write(text.len());
    // SAFETY: the caller's promise.
    unsafe { fill_text(text, first, capacity) }
}
