//! Finding vendor libraries and their functions.

use std::path::{Path, PathBuf};

use libloading::Library;
use parking_lot::Mutex;

use crate::base::{Result, error};
use crate::system::open_library;

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Libraries are looked for there too, after the loader's own search.
pub fn add_folder(folder: PathBuf) {
    let mut folders = FOLDERS.lock();
    if !folders.contains(&folder) {
        folders.push(folder);
    }
}

/// The first that the host has loaded, whose streams and memory only that copy knows, or else the
/// first that loads. It stays loaded for good.
pub fn open(names: &[String]) -> Option<&'static Library> {
    let folders = FOLDERS.lock().clone();
    let places = |name: &String| {
        let name = PathBuf::from(name);
        [Path::new("")]
            .into_iter()
            .chain(folders.iter().map(PathBuf::as_path))
            .map(move |folder| folder.join(&name))
    };
    let first = |must_be_loaded| {
        // SAFETY: loading runs the library's initializers, as linking it would.
        names
            .iter()
            .flat_map(places)
            .find_map(|path| unsafe { open_library(&path, must_be_loaded) })
    };
    Some(Box::leak(Box::new(first(true).or_else(|| first(false))?)))
}

/// Tries the loader's own search, and then ROCm's folder, which it often does not know.
pub fn open_rocm(stem: &str, versions: &[u32], advice: &str) -> Result<&'static Library> {
    let root = std::env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".to_owned());
    let names = || {
        [format!("lib{stem}.so")]
            .into_iter()
            .chain(versions.iter().map(|version| format!("lib{stem}.so.{version}")))
    };
    open(&names().chain(names().map(|name| format!("{root}/lib/{name}"))).collect::<Vec<_>>())
        .ok_or_else(|| error!(Unavailable, "lib{stem}.so was not found: {advice}"))
}

pub fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    /// It is compiled once, and not for each type of function.
    #[inline(never)]
    fn address(library: &Library, name: &str) -> Result<*const ()> {
        // SAFETY: any symbol is an address.
        let found = unsafe { library.get::<*const ()>(name) };
        found.map(|address| *address).map_err(|_| {
            error!(Unavailable, "the installed library lacks {name}: install a newer one")
        })
    }
    const { assert!(size_of::<F>() == size_of::<*const ()>()) };
    // SAFETY: the tables give each name the type that the vendor's header does.
    address(library, name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// Declares a struct of a library's functions, and `load`, which fills it.
macro_rules! function_table {
    ($table:ident { $($name:ident($($argument:ty),*) -> $result:ty;)+ }) => {
        #[allow(non_snake_case)]
        struct $table { $($name: unsafe extern "C" fn($($argument),*) -> $result),+ }

        impl $table {
            #[cfg_attr(feature = "hip-sys", allow(dead_code))]
            fn load(library: &'static libloading::Library) -> $crate::base::Result<Self> {
                Ok(Self { $($name: $crate::gpu::driver::loader::symbol(library, stringify!($name))?),+ })
            }
        }
    };
}
pub(super) use function_table;

/// [`function_table`] for functions that return a status, with their arguments checked against the
/// declarations in the `sys` module of `cudarc`. Those return Rust enums, for which the unknown
/// status of a newer library would be undefined behaviour, so they are never called.
macro_rules! status_table {
    ($table:ident { $($name:ident($($argument:ty),*);)+ } $(unchecked { $($other:tt)+ })?) => {
        $crate::gpu::driver::loader::function_table!($table {
            $($name($($argument),*) -> u32;)+ $($($other)+)?
        });
        const _: () = { $(let _: unsafe fn($($argument),*) -> _ = sys::$name;)+ };
    };
}
pub(super) use status_table;

/// Calls a C function that has one result, and returns that.
macro_rules! fetch {
    ($out:ident => $call:expr) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        let $out = value.as_mut_ptr();
        // SAFETY: results are numbers and pointers, for which zeros are valid too.
        $call.map(|()| unsafe { value.assume_init() })
    }};
}
pub(super) use fetch;
