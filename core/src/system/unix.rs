//! Linux and macOS.

use std::ffi::{CStr, OsStr, c_void};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
pub use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use libloading::Library;
use libloading::os::unix;

const HUGE_PAGE: usize = 2 << 20;
const LARGEST_PAGE: usize = 64 << 10;
/// AMD's first-level cache cannot hold two lines that lie a multiple of 256 MiB apart. A step of Adam on
/// vectors at such distances took two to four times as long, so blocks from this size on are shifted.
const STAGGERED_BYTES: usize = 32 << 20;

/// The path that a C string names, if it can be one.
pub fn path_of(bytes: &[u8]) -> Option<&Path> {
    Some(Path::new(OsStr::from_bytes(bytes)))
}

/// Several threads may read one file at once.
pub fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// For locking it and syncing it.
pub fn open_folder(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Recent kernels of Linux align a mapping to huge pages if its size is a multiple of them.
fn mapped_size(bytes: usize) -> usize {
    if bytes >= HUGE_PAGE { bytes.next_multiple_of(HUGE_PAGE) } else { bytes }
}

/// Returns the address of new pages of zeros, or 0.
pub fn map_zeros(bytes: usize) -> usize {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let (size, spare) = (mapped_size(bytes), if bytes >= STAGGERED_BYTES { HUGE_PAGE } else { 0 });
    // SAFETY: an anonymous mapping at an address of the system's choice disturbs nothing.
    let mut block = unsafe { libc::mmap(std::ptr::null_mut(), size + spare, access, flags, -1, 0) };
    if block == libc::MAP_FAILED {
        return 0;
    }
    if spare > 0 {
        let skipped = (1 + (block as usize >> 28) % 16) * LARGEST_PAGE;
        // SAFETY: both ends belong to the new mapping, and lie outside the block that is returned.
        unsafe {
            libc::munmap(block, skipped);
            block = block.byte_add(skipped);
            libc::munmap(block.byte_add(size), spare - skipped);
        }
    }
    #[cfg(target_os = "linux")]
    if bytes >= HUGE_PAGE {
        // SAFETY: the range was just mapped. This is advice, so a refusal does not matter.
        unsafe { libc::madvise(block, bytes, libc::MADV_HUGEPAGE) };
    }
    block as usize
}

/// # Safety
/// [`map_zeros`] gave this address for this size, and nothing uses the pages any more.
pub unsafe fn unmap(address: usize, bytes: usize) {
    // SAFETY: the caller vouches for the mapping.
    unsafe { libc::munmap(address as *mut _, mapped_size(bytes)) };
}

/// Has the system start reading a part of a mapped file, and does not wait for it.
pub fn will_need(addresses: Range<usize>) {
    // SAFETY: it only asks for a constant.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    // The system heeds no more at once than it would read ahead, which may be just this much.
    const STEP: usize = 128 << 10;
    for start in (addresses.start / page * page..addresses.end).step_by(STEP) {
        let bytes = STEP.min(addresses.end - start);
        // SAFETY: this is advice, which changes no content, and whose refusal does not matter.
        unsafe { libc::madvise(start as *mut _, bytes, libc::MADV_WILLNEED) };
    }
}

/// Keeps the library's code in memory for its idle threads, and registers what to call before a fork,
/// after it in the parent, and after it in the child.
pub fn settle_in([before, in_parent, in_child]: [extern "C" fn(); 3]) {
    // SAFETY: the handlers do not unwind, and the library is never unmapped: it is linked so on Linux,
    // and macOS unloads none that has thread-local variables.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Loads a shared library, or with `must_be_loaded` only finds one that the process has.
///
/// # Safety
/// Loading runs the library's initializers.
pub unsafe fn open_library(path: &Path, must_be_loaded: bool) -> Option<Library> {
    let flags = unix::RTLD_LAZY | if must_be_loaded { libc::RTLD_NOLOAD } else { 0 };
    // SAFETY: the caller vouches for the library.
    unsafe { unix::Library::open(Some(path), flags) }.ok().map(Library::from)
}

/// The folder of the shared library that has the function.
pub(crate) fn folder_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: the struct is plain data, which dladdr fills. The name lasts while the library is loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(function, &raw mut info) != 0 && !info.dli_fname.is_null();
        is_found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    path_of(name.to_bytes())?.parent().map(Path::to_owned)
}
