//! Copies between the host and the card.

use std::slice::from_raw_parts;
use std::sync::Arc;

use super::{Event, Gpu};
use crate::base::{Layout, Result};
use crate::memory::{Ledger, MemoryKind, Region, View};
use crate::ops::Checked;
use crate::ops::elementwise::{Cast, Kernels};

const MAILBOX_BYTES: usize = 4096;

impl Gpu {
    pub fn wait(&mut self) -> Result {
        self.flush()?;
        self.fault.synchronize(&self.context)
    }

    /// In the stream's order. Both are packed, and of one dtype and size.
    pub fn copy_packed(&mut self, src: &View, dst: &View) -> Result {
        self.copy_bytes(dst.address(), src.address(), dst.bytes())
    }

    pub fn copy_in(&mut self, bytes: &[u8], dst: &View) -> Result {
        self.through_packed(dst, |gpu, packed| {
            gpu.upload(bytes, packed.address())?;
            gpu.move_unless_same(packed, dst)
        })
    }

    pub fn copy_out(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        self.through_packed(src, |gpu, packed| {
            gpu.move_unless_same(src, packed)?;
            let Some(mailbox) = gpu.mailbox(bytes.len()) else {
                gpu.copy_bytes(bytes.as_mut_ptr() as usize, packed.address(), bytes.len())?;
                return gpu.wait();
            };
            gpu.copy_bytes(mailbox, packed.address(), bytes.len())?;
            gpu.wait()?;
            // SAFETY: the mailbox has room for the bytes, and the copy into it has ended.
            bytes.copy_from_slice(unsafe { from_raw_parts(mailbox as *const u8, bytes.len()) });
            Ok(())
        })
    }

    /// The address of pinned memory for a small read, unless the system has none left. A copy to other
    /// memory would wait for the card, and that of the fault flag would then wait a second time.
    fn mailbox(&mut self, bytes: usize) -> Option<usize> {
        if self.mailbox.is_none() {
            let pool = Arc::clone(&self.pool);
            self.mailbox = Ledger::new().allocate(pool, MAILBOX_BYTES, MemoryKind::Pinned).ok();
        }
        self.mailbox.as_ref().filter(|_| bytes <= MAILBOX_BYTES).map(Region::address)
    }

    /// The point after all that has been queued so far.
    pub fn mark(&mut self) -> Result<Event> {
        self.flush().and_then(|()| Event::record(&self.context))
    }

    /// Queues a copy of the flag for faults in the data: one u64, which is 0 unless one is pending.
    pub fn copy_fault_flag(&mut self, dst: &View) -> Result {
        self.copy_bytes(dst.address(), self.fault.address(), size_of::<u64>())
    }

    /// Reads a packed view for the library's own use. A fault in the data stays for the caller to hear of.
    pub fn peek(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        self.copy_bytes(bytes.as_mut_ptr() as usize, src.address(), bytes.len())?;
        self.context.synchronize()
    }

    pub(super) fn copy_bytes(&mut self, dst: usize, src: usize, bytes: usize) -> Result {
        self.flush()?;
        self.context.with(|driver| {
            if bytes == 0 || dst == src {
                Ok(())
            } else {
                driver.copy(dst, src, bytes, self.context.stream)
            }
        })
    }

    /// Gives `work` the view itself if it is packed, or else a temporary of its shape.
    fn through_packed(
        &mut self,
        view: &View,
        work: impl FnOnce(&mut Self, &View) -> Result,
    ) -> Result {
        if view.is_packed() {
            return work(self, view);
        }
        let temporary = self.allocate(view.bytes())?;
        work(self, &View::new(&temporary, 0, view.dtype(), Layout::packed(*view.shape()))?)?;
        self.flush()
    }

    fn move_unless_same(&mut self, src: &View, dst: &View) -> Result {
        if src == dst {
            Ok(())
        } else {
            self.cast(Checked::new(&Cast { src: *src, dst: *dst }, self.ledger.device)?)
        }
    }
}
