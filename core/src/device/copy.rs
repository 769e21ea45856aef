//! Copies between any two devices. Where a GPU is one of two, they go through packed host memory.

use super::Device;
use crate::base::{Dtype, Result};
use crate::memory::{View, with_host_bytes, with_host_bytes_mut};
use crate::ops::elementwise::Cast;
use crate::ops::{Checked, Operand, bind, expect_shape};

impl Device {
    /// Copies and casts from any device to this one, in order on both queues.
    pub fn copy_from(&self, source: &Self, src: &View, dst: &View) -> Result {
        if source.id() == self.id() {
            let op = Cast { src: *src, dst: *dst };
            let checked = Checked::new(&op, self.id())?;
            return self.queue.take(|backend| backend.transfer(checked));
        }
        bind(&[Operand::input("src", src)], source.id())?;
        bind(&[Operand::output("dst", dst)], self.id())?;
        expect_shape("dst", dst, src.shape())?;
        let same_dtype = src.dtype() == dst.dtype();
        match (&source.host, &self.host) {
            (None, None) => {
                let op = Cast { src: src.lent_to(self.id()), dst: *dst };
                let checked = Checked::new(&op, self.id())?;
                self.queue.take_both(&source.queue, |backend, _| backend.transfer(checked))
            }
            (None, Some(_)) if src.is_packed() && same_dtype => {
                source.queue.hold(|| with_host_bytes(src, |bytes| self.write(dst, bytes)))
            }
            (Some(_), None) if dst.is_packed() && same_dtype => {
                self.queue.hold(|| with_host_bytes_mut(dst, |bytes| source.read(src, bytes)))
            }
            (None, Some(host)) if self.kind().is_portable() => {
                self.copy_through((host, dst.dtype()), source, src, dst)
            }
            (None, Some(_)) if src.is_packed() => {
                self.copy_through((self, src.dtype()), source, src, dst)
            }
            (Some(host), _) | (_, Some(host)) => {
                self.copy_through((host, src.dtype()), source, src, dst)
            }
        }
    }

    /// In two steps, through a packed tensor on that device and of that dtype.
    fn copy_through(
        &self,
        (middle, dtype): (&Self, Dtype),
        source: &Self,
        src: &View,
        dst: &View,
    ) -> Result {
        let staged = middle.tensor(dtype, *src.shape())?;
        middle.copy_from(source, src, &staged)?;
        self.copy_from(middle, &staged, dst)
    }
}
