use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;

use once_cell::sync::OnceCell;

use super::hip::current_architecture;
use super::loader::{fetch, function_table, open_rocm};
use super::{Compiler, Handle, terminated_text};
use crate::base::{Result, error};

function_table!(Hiprtc {
    hiprtcVersion(*mut c_int, *mut c_int) -> c_int;
    hiprtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
    hiprtcCompileProgram(Handle, c_int, *const *const c_char) -> c_int;
    hiprtcDestroyProgram(*mut Handle) -> c_int;
    hiprtcGetProgramLogSize(Handle, *mut usize) -> c_int;
    hiprtcGetProgramLog(Handle, *mut u8) -> c_int;
    hiprtcGetCodeSize(Handle, *mut usize) -> c_int;
    hiprtcGetCode(Handle, *mut u8) -> c_int;
});

macro_rules! call {
    ($table:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are live, and as large as the library was told.
        match unsafe { ($table.$function)($($argument),*) } {
            0 => Ok(()),
            code => Err(error!(Backend, "{} failed with {code}", stringify!($function))),
        }
    };
}

pub fn compiler() -> Result<&'static dyn Compiler> {
    static COMPILER: OnceCell<Hiprtc> = OnceCell::new();
    Ok(COMPILER.get_or_try_init(|| {
        Hiprtc::load(open_rocm("hiprtc", &[7, 6, 5], "install hipRTC, from ROCm's HIP runtime")?)
    })?)
}

impl Compiler for Hiprtc {
    fn version(&self) -> Result<(i32, i32)> {
        let mut minor = 0;
        fetch!(out => call!(self.hiprtcVersion(out, &raw mut minor))).map(|major| (major, minor))
    }

    /// The capability tells neither the model nor features such as XNACK, so the device is asked.
    /// hipRTC 5 and 6 can ask it too, but only through the runtime's unversioned name.
    fn target_option(&self, _: (u32, u32)) -> Result<Option<String>> {
        current_architecture().map(|name| Some(format!("--offload-arch={name}")))
    }

    fn compile(&self, source: &CStr, options: &[&CStr]) -> Result<Vec<u8>> {
        let mut program = fetch!(out => call!(self.hiprtcCreateProgram(out, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())))?;
        let options: Vec<_> = options.iter().copied().map(CStr::as_ptr).collect();
        let image = match call!(self.hiprtcCompileProgram(
            program,
            options.len() as c_int,
            options.as_ptr()
        )) {
            Ok(()) => fetch!(out => call!(self.hiprtcGetCodeSize(program, out))).and_then(|size| {
                let mut image = vec![0; size];
                call!(self.hiprtcGetCode(program, image.as_mut_ptr())).map(|()| image)
            }),
            Err(error) => {
                let mut log = vec![
                    0;
                    fetch!(out => call!(self.hiprtcGetProgramLogSize(program, out)))
                        .unwrap_or(0)
                        + 1
                ];
                let told = call!(self.hiprtcGetProgramLog(program, log.as_mut_ptr()));
                Err(error.advising(told.map(|()| terminated_text(&log)).unwrap_or_default()))
            }
        };
        call!(self.hiprtcDestroyProgram(&raw mut program)).and(image)
    }
}
