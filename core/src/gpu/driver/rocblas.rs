//! rocBLAS aborts the process at its first product on a card for which it has no kernels. So this
//! looks for them first, in the places where rocBLAS would.

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use crate::system::folder_of;

/// `function` is any function of rocBLAS, and `architecture` is such as `gfx90a:sramecc+:xnack-`.
pub fn has_kernels(function: *const c_void, architecture: &str) -> bool {
    let processor = architecture.split(':').next().unwrap_or(architecture);
    let folders = match std::env::var_os("ROCBLAS_TENSILE_LIBPATH") {
        Some(folder) => vec![folder.into()],
        None => folder_of(function).map(kernel_folders).unwrap_or_default(),
    };
    // Newer versions have a folder for each processor, and older ones have it in their files' names.
    let is_for_card = |path: PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.split(['_', '-', '.']).any(|part| part == processor)
    };
    folders.iter().flat_map(|folder| entries(folder)).any(is_for_card)
}

fn kernel_folders(home: PathBuf) -> Vec<PathBuf> {
    let usual = ["rocblas/library", "library", "../rocblas/library"].map(|place| home.join(place));
    // Debian puts the version in between.
    entries(&home.join("rocblas")).map(|version| version.join("library")).chain(usual).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
