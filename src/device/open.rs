use std::num::NonZero;
use std::sync::Arc;

use super::Device;
use crate::base::log::{Level, log};
use crate::base::{Named, Result, Turn, ensure, error, named_enum};
use crate::cpu::{Cpu, Simd, SimdLevel};
use crate::memory::{Allocator, HostAllocator, Ledger};

const MAX_THREADS: usize = 1024;
const THREADS_VARIABLE: &str = "PULSATRIX_NUM_THREADS";

named_enum! {
    pub enum DeviceKind { Cpu = "cpu", Cuda = "cuda", Hip = "hip" }
}

#[derive(Default)]
pub struct DeviceOptions {
    pub threads: Option<usize>,
    pub simd: Option<SimdLevel>,
    pub allocator: Option<Arc<dyn Allocator>>,
}

impl Device {
    pub fn open(name: &str, options: DeviceOptions) -> Result<Self> {
        match parse_name(name)? {
            None | Some((DeviceKind::Cpu, 0)) => Self::open_cpu(options),
            Some((DeviceKind::Cpu, index)) => {
                Err(error!(Unavailable, "the CPU has index 0, not {index}"))
            }
            Some((kind, _)) => Err(error!(Unavailable, "this build has no {kind} back end")),
        }
    }

    fn open_cpu(options: DeviceOptions) -> Result<Self> {
        let threads = options.threads.map_or_else(default_threads, Ok)?;
        ensure!(
            threads <= MAX_THREADS,
            Argument,
            "threads is {threads}, expected at most {MAX_THREADS}"
        );
        let simd = options.simd.map_or(Ok(Simd::best()), Simd::new)?;
        log(Level::Info, format_args!("opened cpu: {threads} threads, {}", simd.level()));
        let ledger = Ledger::new();
        Ok(Self {
            kind: DeviceKind::Cpu,
            queue: Turn::new("device", Box::new(Cpu::new(simd, threads, &ledger))),
            allocator: options.allocator.unwrap_or_else(|| Arc::new(HostAllocator)),
            ledger,
        })
    }
}

/// `None` stands for `auto`.
fn parse_name(name: &str) -> Result<Option<(DeviceKind, usize)>> {
    if name.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
    let kind = DeviceKind::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(kind));
    let kind = kind.ok_or_else(|| {
        error!(Argument, "the device name is {name:?}, expected cpu, cuda:N, hip:N or auto")
    })?;
    let index = index.parse().map_err(|_| {
        error!(Argument, "the index in {name:?} is not a whole number of at least 0")
    })?;
    Ok(Some((*kind, index)))
}

fn default_threads() -> Result<usize> {
    let Some(text) = std::env::var_os(THREADS_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS));
    };
    let threads = text.to_str().and_then(|text| text.trim().parse().ok());
    threads.filter(|threads| (1..=MAX_THREADS).contains(threads)).ok_or_else(|| {
        error!(Argument, "{THREADS_VARIABLE} is {text:?}, expected 1 to {MAX_THREADS}")
    })
}
