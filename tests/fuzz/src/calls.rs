//! The C ABI's statuses, results and handles, in Rust's manner.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use pulsatrix::*;

fn last_error() -> String {
    // SAFETY: it is a terminated string.
    unsafe { CStr::from_ptr(px_last_error()) }.to_string_lossy().into_owned()
}

/// For a call that may refuse what it is given.
#[track_caller]
pub fn accepted(status: px_status) -> Option<()> {
    assert_ne!(status, PX_ERROR_INTERNAL, "{}", last_error());
    (status == PX_OK).then_some(())
}

/// For a call that may only lack memory.
#[track_caller]
pub fn required(status: px_status) -> Option<()> {
    assert!(matches!(status, PX_OK | PX_ERROR_OUT_OF_MEMORY), "{}", last_error());
    accepted(status)
}

#[track_caller]
pub fn made<T>(call: impl FnOnce(Option<&mut MaybeUninit<T>>) -> px_status) -> Option<T> {
    let mut out = MaybeUninit::uninit();
    // SAFETY: a call that succeeds writes its result.
    accepted(call(Some(&mut out))).map(|()| unsafe { out.assume_init() })
}

pub fn defaults<S>(init: unsafe extern "C" fn(*mut S, usize) -> px_status) -> S {
    // SAFETY: the struct has that size.
    made(|out| unsafe { init(out.unwrap().as_mut_ptr(), size_of::<S>()) }).unwrap()
}

/// A struct of results, which begins with its size.
pub fn summary<H, S>(call: unsafe extern "C" fn(*mut H, *mut S) -> px_status, of: *mut H) -> S {
    let fill = |out: *mut S| {
        // SAFETY: it has that size, and room for its first field.
        unsafe {
            out.cast::<usize>().write(size_of::<S>());
            call(of, out)
        }
    };
    made(|out| fill(out.unwrap().as_mut_ptr())).unwrap()
}

/// A handle, and the function that frees it.
pub struct Owned<H>(pub *mut H, pub extern "C" fn(*mut H) -> px_status);

impl<H> Drop for Owned<H> {
    fn drop(&mut self) {
        required(self.1(self.0));
    }
}

/// Owns its buffer. A slice of them is an array of `px_tensor`.
#[repr(transparent)]
pub struct Tensor(pub px_tensor);

impl Drop for Tensor {
    fn drop(&mut self) {
        required(px_buffer_free(self.0.buffer));
    }
}

pub fn first(tensors: &[Tensor]) -> *const px_tensor {
    tensors.as_ptr().cast()
}
