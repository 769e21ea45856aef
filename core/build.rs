use std::path::Path;
use std::{env, fs};

/// Deflates the GPU's source files: each name and each text, with a NUL after it.
fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let mut files = fs::read_dir("kernels")?.collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| file.path().extension().is_some_and(|kind| kind == "cu" || kind == "cuh"));
    files.sort_by_key(fs::DirEntry::file_name);
    let mut all = Vec::new();
    for file in files {
        for part in [file.file_name().into_encoded_bytes(), fs::read(file.path())?] {
            all.extend(part.into_iter().chain([0]));
        }
    }
    let packed = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("kernels.deflate");
    fs::write(packed, miniz_oxide::deflate::compress_to_vec(&all, 9))
}
