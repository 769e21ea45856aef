//! Writes a file so that, whatever happens, its path holds either the old content or all of the new.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use super::file::failure;
use crate::base::{Result, ensure};

const MODE: u32 = 0o666;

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
                let named = namer().permissions(Permissions::from_mode(MODE)).tempfile_in(folder);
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
        drop(File::open(folder).and_then(|folder| folder.sync_all()));
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    use rustix::fs::{AtFlags, CWD, linkat};

    use super::{File, MODE, Path, fs, io};

    /// Without privileges, a file can only get its name through this.
    fn alias(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    pub fn create(folder: &Path) -> Option<File> {
        let file =
            File::options().write(true).mode(MODE).custom_flags(libc::O_TMPFILE).open(folder);
        file.ok().filter(|file| fs::metadata(alias(file)).is_ok())
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(linkat(CWD, alias(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::{File, Path, io};

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
