//! What hardware there is, and which of it can be opened.

use std::fs;

use super::DeviceKind;
use super::open::default_threads;
use crate::base::{Named, Result, ensure, error, named_enum};
use crate::cpu::{Simd, SimdLevel};
use crate::gpu::driver::{Attribute, COMPUTE_MODE_PROHIBITED};
use crate::gpu::{Context, Pool};

named_enum! {
    pub enum Criterion { Compute = "compute", Bandwidth = "bandwidth" }
}

/// A piece of hardware, whether or not it is open.
#[derive(Clone, Copy, PartialEq)]
pub struct Location {
    pub kind: DeviceKind,
    pub index: usize,
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if *self == Self::CPU {
            write!(f, "cpu")
        } else {
            write!(f, "{}:{}", self.kind, self.index)
        }
    }
}

#[derive(Default)]
pub struct Properties {
    pub name: String,
    pub uuid: String,
    pub total_memory: usize,
    pub threads_per_block: u32,
    pub capability: (u32, u32),
    pub threads: usize,
    pub simd: Option<SimdLevel>,
}

impl DeviceKind {
    /// Of the driver and the runtime, if everything that the back end needs loads.
    pub fn versions(self) -> Result<(u32, u32)> {
        #[cfg(feature = "metal")]
        if self.adapters()?.is_some() {
            return Ok((0, 0));
        }
        let Some(vendor) = self.vendor()? else { return Ok((0, 0)) };
        let versions = vendor.driver()?.versions()?;
        vendor.compiler()?;
        vendor.require_blas().map(|()| versions)
    }

    /// 0 where there is no driver.
    pub fn count(self) -> usize {
        self.try_count().unwrap_or(0)
    }

    fn try_count(self) -> Result<usize> {
        #[cfg(feature = "metal")]
        if let Some(adapters) = self.adapters()? {
            return Ok(adapters.len());
        }
        self.vendor()?.map_or(Ok(1), |vendor| vendor.driver()?.count())
    }
}

impl Location {
    pub const CPU: Self = Self { kind: DeviceKind::Cpu, index: 0 };

    /// `None` stands for `auto`.
    pub fn parse(name: &str) -> Result<Option<Self>> {
        if name.eq_ignore_ascii_case("auto") {
            return Ok(None);
        }
        let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
        let kind = DeviceKind::parse(kind).ok_or_else(|| {
            error!(
                Argument,
                "the device name is {name:?}, expected cpu, auto, or cuda, hip, metal or vulkan \
             with an optional :N"
            )
        })?;
        let index = index.parse().map_err(|_| {
            error!(Argument, "the index in {name:?} is not a whole number of at least 0")
        })?;
        Ok(Some(Self { kind, index }))
    }

    fn all(is_wanted: fn(&&DeviceKind) -> bool) -> impl Iterator<Item = Self> {
        DeviceKind::ALL
            .iter()
            .filter(is_wanted)
            .flat_map(|&kind| (0..kind.count()).map(move |index| Self { kind, index }))
    }

    /// By its exact UUID, or else the first with `text` in its name.
    pub fn find(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), Argument, "the text is empty");
        let known: Vec<_> = Self::all(|_| true)
            .filter_map(|location| Some((location, location.properties().ok()?)))
            .collect();
        let by_uuid = known.iter().find(|(_, properties)| properties.uuid == text);
        let found =
            by_uuid.or_else(|| known.iter().find(|(_, properties)| properties.name.contains(text)));
        found
            .map(|&(location, _)| location)
            .ok_or_else(|| error!(NotFound, "no device has {text:?} as its UUID or in its name"))
    }

    /// The usable GPUs that have all ops from the best, the first on a tie, and last the CPU.
    pub fn ranked(criterion: Criterion, vendor_blas: bool) -> Vec<Self> {
        let mut usable: Vec<_> = Self::all(|kind| !kind.is_portable())
            .filter(|location| location.require_usable(vendor_blas).is_ok())
            .collect();
        usable.sort_by_cached_key(|location| {
            std::cmp::Reverse(location.score(criterion).unwrap_or(0))
        });
        usable
    }

    /// Everything that can be told without making a context.
    pub fn require_usable(self, vendor_blas: bool) -> Result {
        self.require_present()?;
        let Ok(Some(vendor)) = self.kind.vendor() else { return Ok(()) };
        let prohibited = self.attribute(Attribute::ComputeMode)? == COMPUTE_MODE_PROHIBITED;
        ensure!(
            !prohibited,
            Unavailable,
            "its compute mode is prohibited, which its administrator can change"
        );
        vendor.compiler()?;
        let blas = if vendor_blas { vendor.require_blas() } else { Ok(()) };
        blas.map_err(|error| error.advising("or open it with PX_OPEN_OWN_GEMM, which is slower"))
    }

    pub fn properties(self) -> Result<Properties> {
        self.require_present()?;
        #[cfg(feature = "metal")]
        if let Some(adapter) = self.adapter()? {
            return Ok(Properties::of(adapter));
        }
        let Some(vendor) = self.kind.vendor()? else {
            return Ok(Properties {
                name: system_value("/proc/cpuinfo", "model name")
                    .unwrap_or_else(|| std::env::consts::ARCH.to_owned()),
                total_memory: host_memory("MemTotal"),
                threads: default_threads().unwrap_or(0),
                simd: Some(Simd::best().chosen_level()),
                ..Default::default()
            });
        };
        let driver = vendor.driver()?;
        let digits = format!("{:032x}", u128::from_be_bytes(driver.uuid(self.index)?));
        Ok(Properties {
            name: driver.name(self.index)?,
            uuid: [
                "GPU",
                &digits[..8],
                &digits[8..12],
                &digits[12..16],
                &digits[16..20],
                &digits[20..],
            ]
            .join("-"),
            total_memory: driver.total_memory(self.index)?,
            threads_per_block: self.attribute(Attribute::ThreadsPerBlock)?,
            capability: (self.attribute(Attribute::Major)?, self.attribute(Attribute::Minor)?),
            ..Default::default()
        })
    }

    /// A GPU tells this only to a context, so one is made for the moment.
    pub fn free_memory(self) -> Result<usize> {
        #[cfg(feature = "metal")]
        if let Some(adapter) = self.adapter()? {
            return Ok(adapter.free_memory());
        }
        match self.kind.vendor()? {
            Some(vendor) => {
                Pool::new(Context::open(vendor, self.index, None)?.into()).free_memory()
            }
            None => Ok(host_memory("MemAvailable")),
        }
    }

    fn require_present(self) -> Result {
        let count = self.kind.try_count()?;
        ensure!(
            self.index < count,
            Unavailable,
            "the index is {}, but the number of {} devices is {count}",
            self.index,
            self.kind
        );
        Ok(())
    }

    fn attribute(self, attribute: Attribute) -> Result<u32> {
        self.kind
            .vendor()?
            .map_or(Ok(0), |vendor| vendor.driver()?.attribute(self.index, attribute))
    }

    /// In proportion to the peak of f32 arithmetic, or of memory traffic.
    fn score(self, criterion: Criterion) -> Result<u64> {
        let value = |attribute| self.attribute(attribute).map(u64::from);
        let lanes = if self.kind == DeviceKind::Cuda
            && (value(Attribute::Major)?, value(Attribute::Minor)?) > (8, 0)
        {
            128
        } else {
            64
        };
        let peak = match criterion {
            Criterion::Compute => {
                value(Attribute::Multiprocessors)? * lanes * value(Attribute::ClockKhz)?
            }
            Criterion::Bandwidth => {
                value(Attribute::MemoryBusBits)? * value(Attribute::MemoryClockKhz)?
            }
        };
        Ok(peak + u64::from(self != Self::CPU))
    }
}

fn system_value(file: &str, key: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(name, _)| name.trim() == key)
        .map(|(_, value)| value.trim().to_owned())
}

/// 0 on a system that does not say.
fn host_memory(key: &str) -> usize {
    system_value("/proc/meminfo", key)
        .and_then(|value| value.strip_suffix(" kB")?.parse::<usize>().ok())
        .map_or(0, |kilobytes| kilobytes << 10)
}
