//! Owned handles and `Result`s over the C ABI.
//! Callers fill the numbers in structs of options, and leave their pointers to the functions here.

mod device;
mod explaining;
mod model;
mod table;
mod tensor;
mod text;
mod training;

use std::ffi::{CStr, CString, OsStr, c_char};
use std::fmt;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use pulsatrix::*;

pub use self::device::{Device, backends, simd_name};
pub use self::explaining::{Explainer, Page};
pub use self::model::{Model, Port};
pub use self::table::{Column, Selection, Table};
pub use self::tensor::{Tensor, dtype_name, is_float};
pub use self::text::{Message, State, Tokenizer, load_text};
pub use self::training::{Examples, Optimizer, optimizer_options};

#[derive(Debug)]
pub struct Failure {
    status: px_status,
    message: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

fn check(status: px_status) -> Result<()> {
    if status == PX_OK {
        return Ok(());
    }
    // SAFETY: the message lasts until this thread's next error.
    let message = unsafe { string(px_last_error()) };
    // The function's name means nothing to the command's user.
    let cause = message.split_once(": ").filter(|(function, _)| function.starts_with("px_"));
    Err(Failure { status, message: cause.map_or(&*message, |(_, cause)| cause).into() }.into())
}

/// Turns one kind of failure into `None`.
pub fn unless<T>(status: px_status, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.downcast_ref().is_some_and(|own: &Failure| own.status == status) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Calls a function that takes pointers, and checks its status.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: each pointer is to a local or a borrow that outlives the call, and comes with its own length.
        $crate::library::check(unsafe { $function($($argument),*) })
    };
}

/// Gives the value that a function writes to its last argument.
macro_rules! produce {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut out = std::mem::MaybeUninit::uninit();
        // SAFETY: as in `call`. A function that succeeds has written its result.
        unsafe { $crate::library::check($function($($argument,)* Some(&mut out))).map(|()| out.assume_init()) }
    }};
}

/// A struct of results that has only its size set.
macro_rules! blank {
    ($type:ident) => {
        // SAFETY: the ABI's structs are numbers and pointers, for which zeros are valid.
        $type { struct_size: size_of::<$type>(), ..unsafe { std::mem::zeroed() } }
    };
}

/// Declares an owner of a handle.
macro_rules! handle {
    ($name:ident, $type:ident, $free:ident) => {
        pub struct $name(pub(super) *mut $type);

        impl Drop for $name {
            fn drop(&mut self) {
                $free(self.0);
            }
        }
    };
}

use {blank, call, handle, produce};

/// Fills a struct of options, given its function such as `px_fit_options_init`.
pub fn defaults<T>(init: unsafe extern "C" fn(*mut T, usize) -> px_status) -> Result<T> {
    let mut options = MaybeUninit::zeroed();
    // SAFETY: the size is that of the struct, all of which the function writes.
    unsafe { check(init(options.as_mut_ptr(), size_of::<T>())).map(|()| options.assume_init()) }
}

/// # Safety
/// The pointer is to a text with a terminating 0.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller vouches for the text.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_encoded_bytes()).ok().context("a text holds a NUL character")
}

/// An array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new(texts: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Self> {
        let owned: Vec<_> = texts.into_iter().map(c_string).collect::<Result<_>>()?;
        Ok(Self { pointers: owned.iter().map(|own| own.as_ptr()).collect(), _owned: owned })
    }

    fn as_ptr(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }

    /// For an argument that may be NULL.
    fn first_or_null(&self) -> *const c_char {
        self.pointers.first().copied().unwrap_or_default()
    }
}

/// Calls a function once for the length of its result, and again for the result.
fn sized<T: Clone + Default>(fill: impl Fn(*mut T, usize) -> Result<usize>) -> Result<Vec<T>> {
    let mut out = vec![T::default(); fill(null_mut(), 0)? + 1];
    let length = fill(out.as_mut_ptr(), out.len())?;
    out.truncate(length);
    Ok(out)
}

fn sized_text(fill: impl Fn(*mut c_char, usize) -> Result<usize>) -> Result<String> {
    Ok(String::from_utf8(sized(|text: *mut u8, capacity| fill(text.cast(), capacity))?)?)
}
