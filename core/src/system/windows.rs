//! Windows. `unix.rs` documents the functions.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::ptr::null;

use libloading::Library;
use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_BACKUP_SEMANTICS;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

/// Paths are UTF-8, whatever the code page.
pub fn path_of(bytes: &[u8]) -> Option<&Path> {
    str::from_utf8(bytes).ok().map(Path::new)
}

pub fn read_exact_at(file: &File, mut bytes: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.seek_read(bytes, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (bytes, offset) = (&mut bytes[count..], offset + count as u64),
        }
    }
    Ok(())
}

pub fn open_folder(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)
}

/// Making one takes a privilege that most users lack.
pub fn symlink(_: impl AsRef<Path>, _: impl AsRef<Path>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn map_zeros(bytes: usize) -> usize {
    // SAFETY: new pages at an address of the system's choice disturb nothing.
    unsafe { VirtualAlloc(null(), bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) as usize }
}

/// # Safety
/// [`map_zeros`] gave this address, and nothing uses the pages any more.
pub unsafe fn unmap(address: usize, _: usize) {
    // SAFETY: the caller vouches for the pages.
    unsafe { VirtualFree(address as *mut _, 0, MEM_RELEASE) };
}

pub fn will_need(_: Range<usize>) {}

/// Windows has no fork.
pub fn settle_in([own_function, ..]: [extern "C" fn(); 3]) {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: with these flags the name is an address within this library.
    unsafe { GetModuleHandleExW(flags, own_function as *const u16, &mut std::ptr::null_mut()) };
}

/// The GPU back ends know their vendors' libraries only by the names that they have on Linux.
///
/// # Safety
/// Nothing is loaded, so it has no condition here.
pub unsafe fn open_library(_: &Path, _: bool) -> Option<Library> {
    None
}

pub(crate) fn folder_of(_: *const c_void) -> Option<PathBuf> {
    None
}
