//! Checks on the paths that results go to, made before any work is done.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// In lower case, and empty if there is none.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Refuses an output whose folder is missing, or that is an input or a file in an input's folder.
pub fn check_output<'a>(
    output: &Path,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let (shown, folder) = (output.display(), folder_of(output));
    ensure!(folder.is_dir(), "cannot write {shown}: there is no folder {}", folder.display());
    for input in inputs {
        let is_output = |path: &Path| same_file::is_same_file(path, output).unwrap_or(false);
        let mut files = fs::read_dir(input).into_iter().flatten().flatten().map(|own| own.path());
        let is_same =
            is_output(input) || files.any(|path| is_model_file(&path) && is_output(&path));
        ensure!(!is_same, "writing {shown} would overwrite an input; choose another name");
    }
    Ok(())
}

fn is_model_file(path: &Path) -> bool {
    ["safetensors", "json", "txt"].contains(&&*extension(path))
}

/// Whether there is a file, or a folder that is not empty.
pub fn is_taken(path: &Path) -> bool {
    fs::read_dir(path).map_or_else(|_| path.exists(), |mut entries| entries.next().is_some())
}

pub fn check_unused(output: &Path, force: bool) -> Result<()> {
    ensure!(force || !is_taken(output), "{} exists; --force replaces it", output.display());
    Ok(())
}

/// Where a training run that was meant for this path is saved after Ctrl-C.
pub fn interrupted_path(output: &Path) -> PathBuf {
    output.components().as_path().with_added_extension("interrupted.safetensors")
}
