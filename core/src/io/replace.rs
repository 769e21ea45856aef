//! Writes a file so that, whatever happens, its path holds either the old content or all of the new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use super::file::failure;
use crate::base::{Result, ensure};
use crate::system::{open_folder, unnamed};

/// A link is replaced itself: in a model folder it leads to a file that other folders share.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result) -> Result {
    let mut draft = Draft::beside(path)?;
    write(&mut draft.file)?;
    draft.rename(path).map_err(failure)
}

/// For a file that the user named: through a link, it is the target that gets replaced.
pub fn target_of(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

/// Where the system allows it, it has no name until it is whole, so that even a process that is
/// killed leaves no half-written file.
struct Draft<'a> {
    folder: &'a Path,
    file: File,
    name: Option<TempPath>,
}

fn namer() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".pulsatrix-");
    builder
}

impl<'a> Draft<'a> {
    fn beside(path: &'a Path) -> Result<Self> {
        let existing = fs::metadata(path).ok();
        ensure!(existing.as_ref().is_none_or(fs::Metadata::is_file), Io, "not a regular file");
        let folder =
            path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let (file, name) = match unnamed::create(folder) {
            Some(file) => (file, None),
            None => {
                let named = namer().make_in(folder, |name| File::create_new(name));
                let (file, name) = named.map_err(failure)?.into_parts();
                (file, Some(name))
            }
        };
        if let Some(existing) = existing {
            file.set_permissions(existing.permissions()).map_err(failure)?;
        }
        Ok(Self { folder, file, name })
    }

    fn rename(self, path: &Path) -> io::Result<()> {
        let Self { folder, file, name } = self;
        file.sync_all()?;
        let mut name = match name {
            Some(name) => name,
            None => namer().make_in(folder, |name| unnamed::link(&file, name))?.into_temp_path(),
        };
        fs::rename(&name, path)?;
        name.disable_cleanup(true);
        // The new file is in place; some file systems cannot sync a folder, which takes nothing from that.
        drop(open_folder(folder).and_then(|folder| folder.sync_all()));
        Ok(())
    }
}
