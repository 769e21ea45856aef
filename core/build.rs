//! Copies the GPU kernels' source without its comments and indentation, which would otherwise take
//! 100 KB of the library. Every line keeps its number, for the compilers' messages.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo names a folder"));
    for entry in fs::read_dir("kernels")? {
        let entry = entry?;
        let source = fs::read_to_string(entry.path())?;
        fs::write(
            folder.join(entry.file_name()),
            source.lines().map(shortened).collect::<String>(),
        )?;
    }
    Ok(())
}

fn shortened(line: &str) -> String {
    match line.trim() {
        comment if comment.starts_with("//") => "\n".to_owned(),
        code => match code.strip_suffix('\\') {
            Some(continued) => format!("{} \\\n", continued.trim_end()),
            None => format!("{code}\n"),
        },
    }
}
