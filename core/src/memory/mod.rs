//! Owned regions of memory, and the typed views that ops work on.

mod flat;
mod forms;
mod heap;
mod host;
mod overlap;
mod partition;
mod region;
mod view;

pub use flat::{Block, Packing, parts_in};
pub use forms::{FormKey, PackedForms};
pub use heap::{Allocator, Borrowing, Heap};
pub use host::{HostAllocator, with_host_bytes, with_host_bytes_mut};
pub use overlap::{overlaps, overlaps_itself, same_elements};
pub use partition::Partition;
pub use region::{ALIGNMENT, DeviceId, Ledger, MemoryKind, MemoryStats, Region};
pub use view::{Tensor, View};
