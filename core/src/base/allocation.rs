//! Host memory whose size the user's data decides, so that a lack of it is an error and no abort.

use bytemuck::Zeroable;

use super::{Error, Result, error};

pub fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result {
    values.try_reserve_exact(more).map_err(|_| out_of_memory(more, size_of::<T>()))
}

pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| out_of_memory(len, size_of::<T>()))
}

pub fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    reserve(&mut values, len)?;
    values.resize(len, value);
    Ok(values)
}

#[cold]
fn out_of_memory(count: usize, size: usize) -> Error {
    error!(OutOfMemory, "cannot allocate {} bytes of host memory", count.saturating_mul(size))
}

/// Checks that this much memory, and a little more for bookkeeping, can be allocated, without touching
/// it. Call it before code that would abort the host if an allocation failed, such as another crate's
/// parser: stable Rust has no way to catch that.
pub fn check_free_memory(bytes: usize) -> Result {
    let mut trial = Vec::<u8>::new();
    reserve(&mut trial, bytes.saturating_add(bytes / 16))?;
    drop(std::hint::black_box(trial));
    Ok(())
}
