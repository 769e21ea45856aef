//! Metal and Vulkan as devices.

use std::any::Any;
use std::sync::Arc;

use super::backend::{Backend, Repertoire, SomeKernels};
use super::{Device, DeviceKind, DeviceOptions, Location, Properties};
use crate::base::log::{Level, log};
use crate::base::{Result, ensure};
use crate::memory::{Ledger, View};
use crate::metal::{Adapter, Metal};
use crate::ops::Checked;
use crate::ops::elementwise::Cast;

impl DeviceKind {
    /// `None` unless wgpu serves this kind here.
    pub(super) fn adapters(self) -> Result<Option<&'static [Adapter]>> {
        (self.is_portable() && self.is_compiled()).then(Adapter::all).transpose()
    }
}

impl Location {
    pub(super) fn adapter(self) -> Result<Option<&'static Adapter>> {
        Ok(self.kind.adapters()?.and_then(|all| all.get(self.index)))
    }
}

impl Properties {
    pub(super) fn of(adapter: &Adapter) -> Self {
        Self {
            name: adapter.name(),
            total_memory: adapter.total_memory(),
            threads_per_block: adapter.threads_per_block(),
            ..Default::default()
        }
    }
}

impl Device {
    pub(super) fn open_adapter(
        location: Location,
        adapter: &'static Adapter,
        ledger: Arc<Ledger>,
        host: Self,
        options: &DeviceOptions,
    ) -> Result<Self> {
        let is_plain = options.stream.is_none() && options.allocator.is_none();
        ensure!(
            is_plain,
            Unsupported,
            "this device does not support a caller's stream or allocator"
        );
        let backend = Box::new(Metal::open(adapter, &ledger)?);
        let (heap, host) = (backend.buffers(), Some(Arc::new(host)));
        log(Level::Info, format_args!("opened {location}: {}", adapter.name()));
        Ok(Self { host, ..Self::assemble(location, ledger, backend, heap, options) })
    }
}

impl SomeKernels for Metal {
    fn launch(&mut self, op: &dyn Any) -> Result {
        Metal::launch(self, op)
    }
}

impl Backend for Metal {
    fn repertoire(&mut self) -> Repertoire<'_> {
        Repertoire::Partial(self)
    }

    fn upload(&mut self, bytes: &[u8], dst: &View) -> Result {
        self.copy_in(bytes, dst)
    }

    fn download(&mut self, src: &View, bytes: &mut [u8]) -> Result {
        self.copy_out(src, bytes)
    }

    fn transfer(&mut self, op: Checked<Cast>) -> Result {
        self.cast(&op)
    }

    fn synchronize(&mut self) -> Result {
        self.wait()
    }
}
