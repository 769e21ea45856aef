//! Owned regions of memory, and the typed views that ops work on.

mod host;
mod overlap;
mod region;
mod view;

pub use host::HostAllocator;
pub use overlap::{overlaps, overlaps_itself, same_elements};
pub use region::{ALIGNMENT, Allocator, DeviceId, Ledger, MemoryKind, MemoryStats, Region};
pub use view::{Tensor, View};
