//! Compresses the GPU kernels' source, which would otherwise take a quarter of a megabyte more of the library.

use std::fs::{self, File};
use std::path::PathBuf;
use std::{env, io};

use flate2::Compression;
use flate2::write::GzEncoder;

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo names a folder"));
    for entry in fs::read_dir("kernels")? {
        let entry = entry?;
        let packed = File::create(folder.join(entry.file_name()))?;
        let mut encoder = GzEncoder::new(packed, Compression::best());
        io::copy(&mut File::open(entry.path())?, &mut encoder)?;
        encoder.finish()?;
    }
    Ok(())
}
