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

/// Before work that cannot report a lack of memory, such as another crate's: sees that so much is
/// to be had, and a little for the bookkeeping around it, without touching it.
pub fn check_free_memory(bytes: usize) -> Result {
    let mut trial = Vec::<u8>::new();
    reserve(&mut trial, bytes.saturating_add(bytes / 16))?;
    drop(std::hint::black_box(trial));
    Ok(())
}
