//! The device under test. PULSATRIX_TEST_DEVICE names it, and PULSATRIX_TEST_SMALL=1 leaves out
//! the large cases.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pulsatrix::*;

use super::{defaults, note_skipped, ok, produced, refused};

/// A device with a BLAS handle, and a seeded source of test data.
pub struct Device {
    pub handle: *mut px_device,
    pub blas: *mut px_blas,
    label: String,
    seed: AtomicU64,
}

// SAFETY: any thread may use any handle.
unsafe impl Sync for Device {}

pub fn device_name() -> CString {
    let name = std::env::var("PULSATRIX_TEST_DEVICE").unwrap_or_else(|_| "cpu".into());
    CString::new(name).expect("a variable holds no NUL")
}

pub fn is_cpu() -> bool {
    device_name().to_bytes().to_ascii_lowercase().starts_with(b"cpu")
}

/// Whether to leave out large cases; says so if it is.
pub fn skips_large() -> bool {
    let skips = std::env::var("PULSATRIX_TEST_SMALL").is_ok_and(|value| value == "1");
    if skips {
        note_skipped(&format!(
            "large cases of {}",
            std::thread::current().name().unwrap_or("a test")
        ));
    }
    skips
}

pub fn default_options() -> px_device_options {
    defaults(px_device_options_init)
}

/// The status of an attempt to open a device, which is freed again.
pub fn open_status(name: &CStr, options: &px_device_options) -> px_status {
    let mut handle = MaybeUninit::new(std::ptr::null_mut());
    // SAFETY: a string and a struct; the handle is NULL or was written.
    unsafe {
        let status = px_device_open(name.as_ptr(), options, Some(&mut handle));
        assert_eq!(handle.assume_init().is_null(), status != PX_OK);
        ok(px_device_free(handle.assume_init()));
        status
    }
}

/// Each level that the processor runs, or just the default on another kind of device.
pub fn simd_levels() -> &'static [px_simd_level] {
    static LEVELS: OnceLock<Vec<px_simd_level>> = OnceLock::new();
    let opens = |(simd, name): (px_simd_level, &str)| {
        let status = open_status(c"cpu", &px_device_options { simd, ..default_options() });
        if status != PX_OK {
            refused(status, PX_ERROR_UNSUPPORTED, &[]);
            note_skipped(&format!("the SIMD level {name}, which this processor lacks"));
        }
        (status == PX_OK).then_some(simd)
    };
    LEVELS.get_or_init(|| match is_cpu() {
        true => [
            (PX_SIMD_AVX2, "AVX2"),
            (PX_SIMD_AVX512, "AVX-512"),
            (PX_SIMD_AMX, "AMX"),
            (PX_SIMD_NEON, "NEON"),
        ]
        .into_iter()
        .filter_map(opens)
        .chain([PX_SIMD_PORTABLE])
        .collect(),
        false => vec![PX_SIMD_AUTO],
    })
}

/// The device under test, at each of its SIMD levels.
pub fn devices() -> impl Iterator<Item = Device> {
    simd_levels().iter().map(|&simd| Device::at(simd, 2))
}

impl Device {
    /// The device under test, with the default options.
    pub fn open() -> Self {
        Self::at(PX_SIMD_AUTO, 0)
    }

    pub fn at(simd: px_simd_level, threads: u32) -> Self {
        Self::with(&device_name(), &px_device_options { simd, threads, ..default_options() })
    }

    /// For tests that touch a buffer's memory themselves.
    pub fn cpu() -> Self {
        Self::with(c"cpu", &default_options())
    }

    pub fn with(name: &CStr, options: &px_device_options) -> Self {
        // SAFETY: a string and a struct.
        let handle = produced(|out| unsafe { px_device_open(name.as_ptr(), options, out) });
        // SAFETY: options may be NULL.
        let blas = produced(|out| unsafe { px_blas_create(handle, std::ptr::null(), out) });
        let label = format!("{name:?}, SIMD level {}, {} threads", options.simd, options.threads);
        Self { handle, blas, label, seed: AtomicU64::new(0) }
    }

    pub fn memory_stats(&self) -> px_memory_stats {
        let mut stats = px_memory_stats {
            struct_size: size_of::<px_memory_stats>(),
            bytes_in_use: 0,
            peak_bytes: 0,
            allocations: 0,
            releases: 0,
        };
        // SAFETY: the struct has its size set.
        ok(unsafe { px_device_memory_stats(self.handle, &mut stats) });
        stats
    }

    /// A fault in the data may come from the call or from the next synchronization, but only once.
    #[track_caller]
    pub fn expect_data_fault(&self, status: px_status, words: &[&str]) {
        let status = if status == PX_OK { px_device_synchronize(self.handle) } else { status };
        refused(status, PX_ERROR_DATA, words);
        ok(px_device_synchronize(self.handle));
    }

    /// SplitMix64. Every device gives the same sequence.
    pub fn random_word(&self) -> u64 {
        split_mix(self.seed.fetch_add(GOLDEN_GAMMA, Relaxed))
    }

    pub fn random_reals(&self, count: usize, least: f64, most: f64) -> Vec<f64> {
        let fraction = || (self.random_word() >> 11) as f64 / (1u64 << 53) as f64;
        (0..count).map(|_| least + (most - least) * fraction()).collect()
    }
}

const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

pub fn split_mix(state: u64) -> u64 {
    let word = state.wrapping_add(GOLDEN_GAMMA);
    let word = (word ^ word >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let word = (word ^ word >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    word ^ word >> 31
}

impl Drop for Device {
    fn drop(&mut self) {
        let statuses = [px_blas_free(self.blas), px_device_free(self.handle)];
        match std::thread::panicking() {
            true => eprintln!("on {}", self.label),
            false => statuses.into_iter().for_each(ok),
        }
    }
}
