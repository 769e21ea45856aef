//! Devices and their profiles.

use std::path::Path;

use super::*;

handle!(Device, px_device, px_device_free);
handle!(Profile, px_profile, px_profile_free);

pub struct Properties {
    pub id: String,
    pub name: String,
    pub memory: u64,
    pub threads: u32,
    pub simd: px_simd_level,
}

impl From<px_device_properties> for Properties {
    fn from(own: px_device_properties) -> Self {
        // SAFETY: the library ends both texts within their arrays.
        let (id, name) = unsafe { (string(own.id.as_ptr()), string(own.name.as_ptr())) };
        Self { id, name, memory: own.total_memory, threads: own.threads, simd: own.simd }
    }
}

pub fn simd_name(level: px_simd_level) -> &'static str {
    match level {
        PX_SIMD_AVX2 => "AVX2",
        PX_SIMD_AVX512 => "AVX-512",
        PX_SIMD_AMX => "AVX-512 and AMX",
        PX_SIMD_NEON => "NEON",
        _ => "portable code",
    }
}

pub struct Backend {
    pub name: String,
    pub devices: Vec<Properties>,
    /// Why it does not load.
    pub reason: Option<String>,
}

/// Those that are in this build.
pub fn backends() -> Result<Vec<Backend>> {
    let mut found = Vec::new();
    for kind in PX_DEVICE_CPU..=PX_DEVICE_VULKAN {
        let mut info = blank!(px_backend_properties);
        call!(px_backend_info(kind, &mut info))?;
        let describe = |index| {
            let mut own = blank!(px_device_properties);
            call!(px_device_info(kind, index, &mut own)).map(|()| own.into())
        };
        let devices = (0..produce!(px_device_count(kind))?).map(describe).collect::<Result<_>>()?;
        // SAFETY: the name is static, and the reason ends within its array.
        let (name, reason) =
            unsafe { (string(px_device_kind_name(kind)), string(info.reason.as_ptr())) };
        if info.compiled == 1 {
            found.push(Backend { name, devices, reason: (info.loads == 0).then_some(reason) });
        }
    }
    Ok(found)
}

impl Device {
    pub fn open(name: &str, threads: Option<u32>) -> Result<Self> {
        let options = px_device_options {
            threads: threads.unwrap_or(0),
            ..defaults(px_device_options_init)?
        };
        produce!(px_device_open(c_string(name)?.as_ptr(), &options)).map(Self)
    }

    pub fn describe(&self) -> Result<Properties> {
        let mut own = blank!(px_device_properties);
        call!(px_device_describe(self.0, &mut own)).map(|()| own.into())
    }

    pub fn synchronize(&self) -> Result<()> {
        check(px_device_synchronize(self.0))
    }

    pub fn peak_bytes(&self) -> Result<u64> {
        let mut own = blank!(px_memory_stats);
        call!(px_device_memory_stats(self.0, &mut own)).map(|()| own.peak_bytes)
    }

    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        check(px_profile_start(self.0))?;
        work()?;
        produce!(px_profile_stop(self.0)).map(Profile)
    }
}

impl Profile {
    pub fn text(&self) -> Result<String> {
        let text = produce!(px_profile_text(self.0))?;
        // SAFETY: the text lasts as long as the profile.
        Ok(unsafe { string(text) })
    }

    pub fn rows(&self) -> Result<Vec<serde_json::Value>> {
        let describe = |index| {
            let mut row = blank!(px_profile_row);
            call!(px_profile_describe_row(self.0, index, &mut row))?;
            // SAFETY: the texts last as long as the profile.
            let (op, operands) = unsafe { (string(row.op), string(row.operands)) };
            Ok(serde_json::json!({
                "op": op, "operands": operands, "calls": row.calls, "seconds": row.seconds, "flops": row.flops
            }))
        };
        (0..produce!(px_profile_row_count(self.0))?).map(describe).collect()
    }

    pub fn write_trace(&self, path: &Path) -> Result<()> {
        call!(px_profile_write_trace(self.0, c_string(path)?.as_ptr()))
    }
}
