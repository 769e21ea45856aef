//! One GPU's context and stream, shared by the queue and by all memory that it allocated.

use once_cell::sync::OnceCell;

use super::driver::{Driver, Handle, Vendor, WHOLE_CARD};
use crate::base::{ErrorKind, Result, ensure, error};

/// Both vendors reserve these handles; 0 is the default stream too.
const LEGACY_STREAM: Handle = 1;
const PER_THREAD_STREAM: Handle = 2;

pub struct Context {
    pub vendor: Vendor,
    pub index: usize,
    pub stream: Handle,
    driver: &'static dyn Driver,
    handle: Handle,
    /// The host's stream and its context stay the host's.
    adopted: bool,
    owns_stream: bool,
    lost: OnceCell<String>,
}

impl Context {
    /// The index is that of a device which the driver has.
    pub fn open(vendor: Vendor, index: usize, adopted: Option<Handle>) -> Result<Self> {
        let mut context = Self::without_stream(vendor, index, adopted)?;
        if adopted.is_none() {
            context.stream = context.with(|driver| driver.create_stream())?;
            context.owns_stream = true;
        }
        let actual = context.with(|driver| driver.current_index())?;
        ensure!(
            actual == index,
            WrongDevice,
            "the stream belongs to device {actual}, not to {index}"
        );
        Ok(context)
    }

    fn without_stream(vendor: Vendor, index: usize, adopted: Option<Handle>) -> Result<Self> {
        let driver = vendor.driver()?;
        ensure!(
            adopted != Some(PER_THREAD_STREAM),
            Unsupported,
            "the per-thread stream cannot be adopted, because any thread may use a device"
        );
        // The default stream is in every context, so it gets the device's shared one.
        let own_context = adopted.filter(|&stream| stream > LEGACY_STREAM);
        let handle = own_context.map_or_else(
            || driver.retain_context(index),
            |stream| driver.context_of_stream(stream),
        )?;
        Ok(Self {
            vendor,
            index,
            stream: adopted.unwrap_or(0),
            driver,
            handle,
            adopted: own_context.is_some(),
            owns_stream: false,
            lost: OnceCell::new(),
        })
    }

    /// Makes the context current for `work`, and then leaves the thread as it found it.
    pub fn with<R>(&self, work: impl FnOnce(&dyn Driver) -> Result<R>) -> Result<R> {
        if let Some(cause) = self.lost.get() {
            return Err(error!(DeviceLost, "the device was lost when {cause}"));
        }
        self.even_if_lost(work).inspect_err(|error| {
            if error.kind() == ErrorKind::DeviceLost {
                self.lost.get_or_init(|| error.to_string());
            }
        })
    }

    /// For giving things back, where nobody could act on a failure.
    pub fn clean_up(&self, work: impl FnOnce(&dyn Driver) -> Result) {
        let _no_capture = WHOLE_CARD.read();
        let _ = self.even_if_lost(work);
    }

    pub fn synchronize(&self) -> Result {
        self.with(|driver| driver.synchronize(self.stream))
    }

    fn even_if_lost<R>(&self, work: impl FnOnce(&dyn Driver) -> Result<R>) -> Result<R> {
        let previous = self.driver.enter(self.handle)?;
        let result = work(self.driver);
        let left = self.driver.leave(previous);
        result.and_then(|result| left.map(|()| result))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.owns_stream {
            self.clean_up(|driver| driver.destroy_stream(self.stream));
        }
        if !self.adopted {
            let _ = self.driver.release_context(self.index);
        }
    }
}
