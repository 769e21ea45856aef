//! NCCL's communicator.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;

use super::cuda::is_idle;
use super::loader::{fetch, function_table, open};
use super::{Handle, WHOLE_CARD};
use crate::base::{Dtype, Result, ensure, error};
use crate::memory::View;

const SUM: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;
const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
const FLOAT64: c_int = 8;
/// A transfer that has taken this long is waited for asleep.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(100);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

function_table!(Nccl {
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> c_int;
    ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    ncclCommAbort(Handle) -> c_int;
    ncclCommDestroy(Handle) -> c_int;
    ncclRedOpCreatePreMulSum(*mut c_int, *mut c_void, c_int, c_int, Handle) -> c_int;
    ncclRedOpDestroy(c_int, Handle) -> c_int;
    ncclAllReduce(usize, usize, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclBroadcast(usize, usize, usize, c_int, c_int, Handle, Handle) -> c_int;
});

macro_rules! call {
    ($nccl:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: its arguments are live places, device memory of that size, or NCCL's own handles.
        $nccl.check(stringify!($function), unsafe { ($nccl.$function)($($argument),*) })
    };
}

impl Nccl {
    fn get() -> Result<&'static Self> {
        static NCCL: OnceCell<Nccl> = OnceCell::new();
        NCCL.get_or_try_init(|| {
            let library = open(&["libnccl.so.2", "libnccl.so"].map(String::from)).ok_or_else(|| {
                error!(
                    Unavailable,
                    "libnccl.so.2 was not found: install NCCL 2.11 or later, such as PyPI's nvidia-nccl-cu12, where the loader finds it"
                )
            })?;
            Self::load(library)
        })
    }

    fn check(&self, call: &str, code: c_int) -> Result {
        ensure!(code == 0, Backend, "{call} failed with {code} ({})", {
            // SAFETY: it gives a static string for any code.
            unsafe { CStr::from_ptr((self.ncclGetErrorString)(code)) }.to_string_lossy()
        });
        Ok(())
    }
}

pub fn unique_id() -> Result<UniqueId> {
    let nccl = Nccl::get()?;
    fetch!(out => call!(nccl, ncclGetUniqueId(out)))
}

/// Every method needs the stream's context to be current. Any of NCCL's calls may allocate.
pub struct Communicator {
    nccl: &'static Nccl,
    handle: Handle,
}

impl Communicator {
    /// Returns when all ranks have come.
    pub fn join(id: UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        let (nccl, _no_capture) = (Nccl::get()?, WHOLE_CARD.read());
        fetch!(out => call!(nccl, ncclCommInitRank(out, ranks as c_int, id, rank as c_int)))
            .map(|handle| Self { nccl, handle })
    }

    /// Of f32 or f64, each rank's times its weight. All ranks must scale, or none.
    pub fn sum(&self, data: &View, weight: Option<f64>, stream: Handle) -> Result {
        let (&Self { nccl, handle }, _no_capture) = (self, WHOLE_CARD.read());
        let (address, count, is_wide) = (data.address(), data.count(), data.dtype() == Dtype::F64);
        let code = if is_wide { FLOAT64 } else { FLOAT32 };
        let sum =
            |op| call!(nccl, ncclAllReduce(address, address, count, code, op, handle, stream));
        let Some(mut wide) = weight else { return sum(SUM) };
        let mut narrow = wide as f32;
        let scalar = if is_wide { (&raw mut wide).cast() } else { (&raw mut narrow).cast() };
        let op = fetch!(out => call!(nccl, ncclRedOpCreatePreMulSum(out, scalar, code, SCALAR_ON_HOST, handle)))?;
        sum(op).and(call!(nccl, ncclRedOpDestroy(op, handle)))
    }

    pub fn broadcast(&self, data: &View, stream: Handle) -> Result {
        let (&Self { nccl, handle }, _no_capture) = (self, WHOLE_CARD.read());
        call!(
            nccl,
            ncclBroadcast(data.address(), data.address(), data.bytes(), UINT8, 0, handle, stream)
        )
    }

    /// A synchronization would wait forever for a rank that has died.
    pub fn wait(&self, stream: Handle, timeout: Duration) -> Result {
        let started = Instant::now();
        loop {
            let is_done = is_idle(stream)?;
            let code = fetch!(out => call!(self.nccl, ncclCommGetAsyncError(self.handle, out)))?;
            self.nccl.check("an NCCL transfer", code)?;
            match started.elapsed() {
                _ if is_done => return Ok(()),
                waited if waited >= timeout => {
                    return Err(error!(Backend, "the other ranks did not answer in {timeout:?}"));
                }
                waited if waited < SPIN => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
        }
    }

    /// Also ends the transfers that are under way.
    pub fn abort(self) -> Result {
        call!(self.nccl, ncclCommAbort(self.handle))
    }

    pub fn destroy(self) -> Result {
        call!(self.nccl, ncclCommDestroy(self.handle))
    }
}
