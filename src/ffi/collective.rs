use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use super::arguments::*;
use super::buffer::run_release;
use super::device::open_device;
use super::guard::{User, call_back, guard};
use super::handles::{self, Handle};
use super::model::open_model;
use super::{px_device, px_dtype, px_model, px_release_callback, px_status};
use crate::base::{Result, ensure};
use crate::device::{Collective, Device, Nccl, Transport};
use crate::gpu::driver::nccl::{UniqueId, unique_id};
use crate::memory::View;

/// Within this, the sums of a roll call are exact.
const MAX_RANKS: u32 = 1 << 20;
/// MPI counts in an int.
const MAX_BUCKET_BYTES: usize = 1 << 30;
const BUCKET_BYTES: usize = 16 << 20;

/// The connection between the ranks of a data-parallel job. pulsatrix_mpi.h creates one from an MPI
/// communicator. After one transfer has failed, every later transfer fails with PX_ERROR_STATE.
pub struct px_collective;

impl Handle for px_collective {
    type Object = Collective;
    const KIND: usize = 8;
}

/// Replaces the `count` f32 or f64 elements in the host memory `data` with their sums over all
/// ranks. The result must be bit-identical on every rank.
pub type px_all_reduce_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        data: *mut c_void,
        count: usize,
        dtype: px_dtype,
    ) -> px_status,
>;

/// Replaces the `bytes` bytes in the host memory `data` with those of rank 0.
pub type px_broadcast_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, data: *mut c_void, bytes: usize) -> px_status>;

/// The options of a new collective.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_collective_options {
    pub struct_size: usize,
    /// The rank of this process, which must be less than `rank_count`. Default: 0.
    pub rank: u32,
    /// The number of processes in the job. Default: 1.
    pub rank_count: u32,
    /// The maximum number of gradient bytes in one transfer, from 8 to 2^30. It must be the same on
    /// all ranks. Default: 16 MiB.
    pub bucket_bytes: usize,
    /// How long an NCCL transfer waits for the other ranks. Default: 600.
    pub timeout_seconds: f64,
}

growable!(px_collective_options: 32);

const DEFAULTS: px_collective_options = px_collective_options {
    struct_size: 0,
    rank: 0,
    rank_count: 1,
    bucket_bytes: BUCKET_BYTES,
    timeout_seconds: 600.0,
};

/// NCCL's `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_nccl_id {
    pub bytes: [u8; 128],
}

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_collective_options_init(
    options: *mut px_collective_options,
    size: usize,
) -> px_status {
    guard("px_collective_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Creates a collective from the callbacks `all_reduce` and `broadcast`, for models on any device.
/// The callbacks run on the thread that called the model, and must not use that model or its
/// optimizer. `release` may be NULL, and never runs if this call fails. Free the collective with
/// px_collective_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_collective_create(
    all_reduce: px_all_reduce_callback,
    broadcast: px_broadcast_callback,
    release: px_release_callback,
    user: *mut c_void,
    options: *const px_collective_options,
    out: Option<&mut MaybeUninit<*mut px_collective>>,
) -> px_status {
    guard("px_collective_create", || {
        // SAFETY: a struct, as documented.
        let options = unsafe { read_struct("options", options, DEFAULTS) }?;
        let (all_reduce, broadcast) =
            (required("all_reduce", all_reduce)?, required("broadcast", broadcast)?);
        let (place, user) = (options.place()?, User::new(user));
        produce("out", out, || {
            handles::insert_with(|| {
                let transport = Callbacks { all_reduce, broadcast, release, user };
                Collective::new(place, options.bucket_bytes, Box::new(transport))
            })
        })
    })
}

/// Generates the id of an NCCL job. One rank calls this function, and sends the id to the other
/// ranks. The call loads libnccl.so.2, and fails with PX_ERROR_UNAVAILABLE if that library is
/// missing.
#[unsafe(no_mangle)]
pub extern "C" fn px_nccl_unique_id(out: Option<&mut MaybeUninit<px_nccl_id>>) -> px_status {
    guard("px_nccl_unique_id", || {
        produce("out", out, || unique_id().map(|UniqueId(bytes)| px_nccl_id { bytes }))
    })
}

/// Creates an NCCL collective for models on the CUDA device `device`, so that their gradients stay
/// on the GPUs. Each rank needs its own GPU. The call returns once all ranks have made it. Free the
/// collective with px_collective_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_nccl_create(
    device: *mut px_device,
    id: Option<&px_nccl_id>,
    options: *const px_collective_options,
    out: Option<&mut MaybeUninit<*mut px_collective>>,
) -> px_status {
    guard("px_nccl_create", || {
        // SAFETY: a struct, as documented.
        let options = unsafe { read_struct("options", options, DEFAULTS) }?;
        let (device, id) = (open_device(device)?, UniqueId(required("id", id)?.bytes));
        let (place, seconds) = (options.place()?, options.timeout_seconds);
        ensure!(seconds > 0.0, Argument, "timeout_seconds is {seconds}, expected more than 0");
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        produce("out", out, || {
            let transport = Box::new(Nccl::join(device, id, place, timeout)?);
            handles::insert(Collective::new(place, options.bucket_bytes, transport))
        })
    })
}

/// Frees a collective's handle. The collective itself stays alive until no model uses it.
#[unsafe(no_mangle)]
pub extern "C" fn px_collective_free(collective: *mut px_collective) -> px_status {
    guard("px_collective_free", || handles::free("collective", collective))
}

/// Makes the model one replica in a data-parallel job, and replaces its parameters with those of
/// rank 0. If `collective` is NULL, the model trains alone again. Its clones and checkpoints also
/// train alone.
///
/// All ranks must make this call, and must then run the same fits, training steps, and calls of
/// px_model_loss_and_gradient and px_model_backward. Each rank passes its own rows, and may pass
/// none. Every rank gets the loss and the gradient over the rows of all ranks. If one rank has an
/// error in its data or its shapes, the other ranks fail with PX_ERROR_STATE. No update is applied
/// after any error.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_set_collective(
    model: *mut px_model,
    collective: *mut px_collective,
) -> px_status {
    guard("px_model_set_collective", || {
        let own = (!collective.is_null()).then(|| handles::get("collective", collective));
        open_model(model)?.set_collective(own.transpose()?)
    })
}

impl px_collective_options {
    /// The rank, and how many there are.
    fn place(&self) -> Result<(usize, usize)> {
        let Self { rank, rank_count, bucket_bytes, .. } = *self;
        ensure!(
            rank < rank_count && rank_count <= MAX_RANKS,
            Argument,
            "rank is {rank} and rank_count is {rank_count}, expected rank < rank_count <= {MAX_RANKS}"
        );
        ensure!(
            (8..=MAX_BUCKET_BYTES).contains(&bucket_bytes),
            Argument,
            "bucket_bytes is {bucket_bytes}, expected 8 to {MAX_BUCKET_BYTES}"
        );
        Ok((rank as usize, rank_count as usize))
    }
}

struct Callbacks {
    all_reduce: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, px_dtype) -> px_status,
    broadcast: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> px_status,
    release: px_release_callback,
    user: User,
}

impl Transport for Callbacks {
    fn device(&self) -> Option<&Arc<Device>> {
        None
    }

    fn sum(&mut self, data: &View) -> Result {
        let (first, dtype) = (data.address() as *mut c_void, data.dtype() as px_dtype);
        // SAFETY: the host gave this function for these arguments.
        call_back("all_reduce", || unsafe {
            (self.all_reduce)(self.user.pointer(), first, data.count(), dtype)
        })
    }

    fn sum_numbers(&mut self, numbers: &mut [f64]) -> Result {
        // SAFETY: the host gave this function for these arguments.
        call_back("all_reduce", || unsafe {
            (self.all_reduce)(
                self.user.pointer(),
                numbers.as_mut_ptr().cast(),
                numbers.len(),
                super::PX_DTYPE_F64,
            )
        })
    }

    fn broadcast(&mut self, data: &View) -> Result {
        // SAFETY: the host gave this function for these arguments.
        call_back("broadcast", || unsafe {
            (self.broadcast)(self.user.pointer(), data.address() as *mut c_void, data.bytes())
        })
    }

    fn wait(&mut self) -> Result {
        Ok(())
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        run_release(self.release, self.user);
    }
}
