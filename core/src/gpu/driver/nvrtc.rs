use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;

use cudarc::nvrtc::sys::{self, nvrtcProgram};
use once_cell::sync::OnceCell;

use super::cuda::{open_toolkit_library, require_driver_for};
use super::loader::{fetch, open, status_table};
use super::{Compiler, terminated_text};
use crate::base::{Result, ensure, error};
use crate::system::folder_of;

/// The suffix allows the instructions that only Hopper has, and more static shared memory.
const HOPPER_TARGET: &str = "--gpu-architecture=sm_90a";

status_table!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcGetPTXSize(nvrtcProgram, *mut usize);
    nvrtcGetPTX(nvrtcProgram, *mut c_char);
});

macro_rules! call {
    ($nvrtc:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live, and as large as it was told.
        match unsafe { ($nvrtc.$function)($($argument),*) } {
            0 => Ok(()),
            code => Err(error!(Backend, "{} failed with {code}", stringify!($function))),
        }
    };
}

/// Reads an output whose size another function tells.
macro_rules! output {
    ($nvrtc:ident, $program:expr, $size:ident, $content:ident) => {
        fetch!(out => call!($nvrtc.$size($program, out))).and_then(|size: usize| {
            let mut bytes = vec![0u8; size];
            if size == 0 { Ok(bytes) } else { call!($nvrtc.$content($program, bytes.as_mut_ptr().cast())).map(|()| bytes) }
        })
    };
}

pub fn compiler() -> Result<&'static dyn Compiler> {
    static COMPILER: OnceCell<Nvrtc> = OnceCell::new();
    let load = || {
        let advice = "install NVRTC 12 or 13, from the CUDA toolkit or PyPI's nvidia-cuda-nvrtc, where the loader finds it";
        let nvrtc = Nvrtc::load(open_toolkit_library("nvrtc", advice)?)?;
        let (major, minor) = nvrtc.version()?;
        // NVRTC asks the loader for this by name, and some builds do not look beside themselves.
        let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
        let beside = folder_of(nvrtc.nvrtcVersion as _).map(|folder| folder.join(builtins));
        open(beside.and_then(|path| path.into_os_string().into_string().ok()).as_slice());
        require_driver_for("NVRTC", major as u32).map(|()| nvrtc)
    };
    Ok(COMPILER.get_or_try_init(load)?)
}

impl Compiler for Nvrtc {
    fn version(&self) -> Result<(i32, i32)> {
        let mut minor = 0;
        fetch!(out => call!(self.nvrtcVersion(out, &raw mut minor))).map(|major| (major, minor))
    }

    /// Machine code if the compiler knows the card; otherwise PTX, which the driver translates.
    fn target_option(&self, (major, minor): (u32, u32)) -> Result<Option<String>> {
        let count: c_int = fetch!(out => call!(self.nvrtcGetNumSupportedArchs(out)))?;
        let (wanted, mut known) = ((10 * major + minor) as c_int, vec![0; count as usize]);
        call!(self.nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
        let nearest = known.into_iter().filter(|&known| known <= wanted).max();
        ensure!(
            nearest.is_some(),
            Unavailable,
            "this NVRTC no longer supports compute capability {major}.{minor}: install NVRTC 12"
        );
        // NVRTC 12.1 limits static shared memory to 48 KiB even there, and 12.4 to 164 KiB.
        let has_hopper_target = self.version()? >= (12, 4);
        Ok(nearest.map(|nearest| match nearest {
            _ if nearest != wanted => format!("--gpu-architecture=compute_{nearest}"),
            90 if has_hopper_target => HOPPER_TARGET.to_owned(),
            _ => format!("--gpu-architecture=sm_{nearest}"),
        }))
    }

    fn compile(&self, source: &CStr, options: &[&CStr]) -> Result<Vec<u8>> {
        let mut program: nvrtcProgram = fetch!(out => call!(self.nvrtcCreateProgram(out, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())))?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let image = match call!(self.nvrtcCompileProgram(
            program,
            options.len() as c_int,
            options.as_ptr()
        )) {
            Ok(()) => match output!(self, program, nvrtcGetCUBINSize, nvrtcGetCUBIN) {
                Ok(cubin) if cubin.is_empty() => {
                    output!(self, program, nvrtcGetPTXSize, nvrtcGetPTX)
                }
                cubin => cubin,
            },
            Err(error) => Err(error.advising(terminated_text(
                &output!(self, program, nvrtcGetProgramLogSize, nvrtcGetProgramLog)
                    .unwrap_or_default(),
            ))),
        };
        call!(self.nvrtcDestroyProgram(&raw mut program)).and(image)
    }
}
