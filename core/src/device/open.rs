use std::num::NonZero;
use std::sync::Arc;

use super::{Backend, Criterion, Device, GpuParts, Location};
use crate::base::log::{Level, log};
use crate::base::{Context as _, Lock, Named, Result, ensure, error, named_enum};
use crate::cpu::{Cpu, Simd, SimdLevel};
use crate::gpu::driver::Vendor;
use crate::gpu::{Context, Gpu, Pool};
use crate::memory::{Allocator, Borrowing, Heap, HostAllocator, Ledger, MemoryKind};

const MAX_THREADS: usize = 1024;
const THREADS_VARIABLE: &str = "PULSATRIX_NUM_THREADS";

named_enum! {
    pub enum DeviceKind { Cpu = "cpu", Cuda = "cuda", Hip = "hip", Metal = "metal", Vulkan = "vulkan" }
}

impl DeviceKind {
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    /// Whether it goes through wgpu, and so has only a few ops.
    pub fn is_portable(self) -> bool {
        matches!(self, Self::Metal | Self::Vulkan)
    }

    pub fn is_compiled(self) -> bool {
        let native = if cfg!(target_vendor = "apple") { Self::Metal } else { Self::Vulkan };
        !self.is_portable() || cfg!(feature = "metal") && self == native
    }

    /// `None` for the CPU, and an error for the kinds that are neither that nor a vendor's.
    pub fn vendor(self) -> Result<Option<Vendor>> {
        match self {
            Self::Cpu => Ok(None),
            Self::Cuda => Ok(Some(Vendor::Nvidia)),
            Self::Hip => Ok(Some(Vendor::Amd)),
            Self::Metal | Self::Vulkan => Err(error!(
                Unavailable,
                "this build has no {self} back end; the cargo feature `metal` adds metal on \
                 Apple systems and vulkan on others"
            )),
        }
    }
}

pub struct DeviceOptions {
    pub threads: Option<usize>,
    pub simd: Option<SimdLevel>,
    /// Its memory need not be zeroed.
    pub allocator: Option<Arc<dyn Allocator>>,
    pub stream: Option<usize>,
    pub vendor_blas: bool,
}

impl Device {
    pub fn open(name: &str, options: &DeviceOptions) -> Result<Self> {
        if let Some(location) = Location::parse(name)? {
            return Self::open_at(location, options).within(location);
        }
        ensure!(
            options.stream.is_none(),
            Argument,
            "adopting a stream needs an explicit device name, not auto"
        );
        let gpus = Location::ranked(Criterion::Compute, options.vendor_blas)
            .into_iter()
            .filter(|&location| location != Location::CPU);
        for location in gpus {
            match Self::open_at(location, options) {
                Ok(device) => return Ok(device),
                Err(error) => {
                    log(Level::Warning, format_args!("auto passes over {location}: {error}"))
                }
            }
        }
        Self::open_at(Location::CPU, options)
    }

    fn open_at(location: Location, options: &DeviceOptions) -> Result<Self> {
        location.require_usable(options.vendor_blas)?;
        let threads = options.threads.map_or_else(default_threads, Ok)?;
        ensure!(
            threads <= MAX_THREADS,
            Argument,
            "threads is {threads}, expected at most {MAX_THREADS}"
        );
        let (simd, ledger) = (options.simd.map_or(Ok(Simd::best()), Simd::new)?, Ledger::new());
        let cpu = |ledger: Arc<Ledger>| {
            let backend = Box::new(Cpu::new(simd, threads, &ledger));
            Self {
                cpu: Some((threads, simd.chosen_level())),
                ..Self::assemble(Location::CPU, ledger, backend, Arc::new(HostAllocator), options)
            }
        };
        let host_for =
            |ledger: &Ledger| Self { memory_kind: MemoryKind::Host, ..cpu(ledger.companion()) };
        #[cfg(feature = "metal")]
        if let Some(adapter) = location.adapter()? {
            let host = host_for(&ledger);
            return Self::open_adapter(location, adapter, ledger, host, options);
        }
        let Some(vendor) = location.kind.vendor()? else {
            ensure!(options.stream.is_none(), Argument, "the CPU has no stream to adopt");
            log(
                Level::Info,
                format_args!("opened cpu: {threads} threads, {}", simd.chosen_level()),
            );
            return Ok(cpu(ledger));
        };

        let context = Arc::new(Context::open(vendor, location.index, options.stream)?);
        let pool = Arc::new(Pool::new(Arc::clone(&context)));
        let backend = Box::new(Gpu::new(&context, &pool, &ledger, options.vendor_blas)?);
        let gpu = Some(GpuParts { context, pool: Arc::clone(&pool) });
        let host = Some(Arc::new(host_for(&ledger)));
        log(Level::Info, format_args!("opened {location}: {}", location.properties()?.name));
        Ok(Self { gpu, host, ..Self::assemble(location, ledger, backend, pool, options) })
    }

    pub(super) fn assemble(
        location: Location,
        ledger: Arc<Ledger>,
        backend: Box<dyn Backend>,
        heap: Arc<dyn Heap>,
        options: &DeviceOptions,
    ) -> Self {
        let allocator: Arc<dyn Allocator> = match options.allocator.clone() {
            Some(lender) => Arc::new(Borrowing { lender, heap: Arc::clone(&heap) }),
            None => Arc::clone(&heap) as _,
        };
        Self {
            location,
            queue: Lock::new("device", super::queue::Queue::new(backend)),
            ledger,
            heap,
            allocator,
            cpu: None,
            gpu: None,
            host: None,
            memory_kind: MemoryKind::Device,
            late_faults: 0.into(),
        }
    }
}

pub fn default_threads() -> Result<usize> {
    let Some(text) = std::env::var_os(THREADS_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS));
    };
    let threads = text.to_str().and_then(|text| text.trim().parse().ok());
    threads.filter(|threads| (1..=MAX_THREADS).contains(threads)).ok_or_else(|| {
        error!(Argument, "{THREADS_VARIABLE} is {text:?}, expected 1 to {MAX_THREADS}")
    })
}
