//! Host memory whose size the user's data decides, so that a lack of it is an error and no abort.

use super::{Result, ensure};

pub fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result {
    ensure!(
        values.try_reserve_exact(more).is_ok(),
        OutOfMemory,
        "cannot allocate {} bytes of host memory",
        more.saturating_mul(size_of::<T>())
    );
    Ok(())
}

pub fn zeroed<T: Default + Clone>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    reserve(&mut values, len)?;
    values.resize(len, T::default());
    Ok(values)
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
