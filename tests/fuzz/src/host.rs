//! A device with little memory, so that a large shape is refused and not computed, and a folder.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use pulsatrix::*;

use crate::calls::{Owned, Tensor, accepted, defaults, made};

const BUDGET_BYTES: usize = 4 << 20;

/// By address.
static BLOCKS: Mutex<BTreeMap<usize, Layout>> = Mutex::new(BTreeMap::new());

unsafe extern "C" fn allocate(
    _: *mut c_void,
    _: px_memory_kind,
    bytes: usize,
    alignment: usize,
    out: *mut *mut c_void,
) -> px_status {
    let mut blocks = BLOCKS.lock().unwrap();
    if bytes > BUDGET_BYTES.saturating_sub(blocks.values().map(Layout::size).sum()) {
        return PX_ERROR_OUT_OF_MEMORY;
    }
    let layout = Layout::from_size_align(bytes.max(1), alignment).unwrap();
    // SAFETY: the layout is not empty, and the library lends `out`.
    unsafe {
        let block = alloc(layout);
        blocks.insert(block.addr(), layout);
        out.write(block.cast());
    }
    PX_OK
}

unsafe extern "C" fn deallocate(_: *mut c_void, _: px_memory_kind, data: *mut c_void, _: usize) {
    let layout = BLOCKS.lock().unwrap().remove(&data.addr()).expect("a block is freed once");
    // SAFETY: `allocate` made it so.
    unsafe { dealloc(data.cast(), layout) };
}

pub struct Host {
    pub device: *mut px_device,
    folder: PathBuf,
}

/// `work` may end early, and must leave no memory of the device in use.
pub fn run(work: impl FnOnce(&Host) -> Option<()>) {
    let options = px_device_options {
        threads: 1,
        allocate: Some(allocate),
        deallocate: Some(deallocate),
        ..defaults(px_device_options_init)
    };
    // SAFETY: a string and a struct.
    let device = made(|out| unsafe { px_device_open(c"cpu".as_ptr(), &options, out) }).unwrap();
    let device = Owned(device, px_device_free);
    let folder = std::env::temp_dir().join(format!("pulsatrix-fuzz-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    work(&Host { device: device.0, folder });
    drop(device);
    assert!(BLOCKS.lock().unwrap().is_empty(), "memory has leaked");
}

impl Host {
    pub fn path(&self, name: &str) -> CString {
        CString::new(self.folder.join(name).into_os_string().into_encoded_bytes()).unwrap()
    }

    pub fn write(&self, name: &str, content: &[u8]) -> CString {
        fs::write(self.folder.join(name), content).unwrap();
        self.path(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.join(name)).unwrap()
    }

    pub fn tensor(&self, dtype: px_dtype, shape: &[i64]) -> Option<Tensor> {
        let rank = shape.len() as u32;
        // SAFETY: the shape has so many extents.
        made(|out| unsafe { px_tensor_alloc(self.device, dtype, rank, shape.as_ptr(), out) })
            .map(Tensor)
    }

    /// Its dtype, shape and elements.
    pub fn as_npy(&self, tensor: &Tensor) -> Option<Vec<u8>> {
        // SAFETY: a string.
        accepted(unsafe { px_tensor_save(Some(&tensor.0), self.path("saved.npy").as_ptr()) })?;
        Some(self.read("saved.npy"))
    }
}
