//! Replaces several files of a folder at once. Whenever the process is killed, any reader finds either
//! all of the old files or all of the new ones.
//!
//! One rename cannot do that, and the folder itself must stay, with the user's other files. So the new
//! files are written into a staging folder, beside links to the old ones. Each name in the folder then
//! becomes a symbolic link through `current`, which at first leads to the old files. Renaming a link
//! over `current` switches all names at once. Last, the real files take the links' places.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::file::failure;
use crate::base::log::{Level, log};
use crate::base::{Context, Result, ensure};
use crate::system::{open_folder, symlink};

const STAGING: &str = ".pulsatrix-saving";
const OLD: &str = "old";
const NEW: &str = "new";
const CURRENT: &str = "current";

/// `write` saves the new files into the folder that it is given. `key` is the one without which the
/// files cannot be loaded. `old_files` names the files to be replaced or, if there is no new one, removed.
pub fn replace_together(
    folder: &Path,
    key: &str,
    write: impl FnOnce(&Path) -> Result,
    old_files: impl FnOnce() -> Result<Vec<OsString>>,
) -> Result {
    let replace = || {
        fs::create_dir_all(folder).map_err(failure)?;
        // Two saves take turns, where the file system has locks.
        let lock = open_folder(folder).map_err(failure)?;
        drop(lock.lock());
        let staging = Staging { folder, path: folder.join(STAGING) };
        staging.settle().and_then(|()| staging.create()).map_err(failure)?;
        write(&staging.path.join(NEW))?;
        let mut names = BTreeSet::from_iter(names_in(&staging.path.join(NEW)).map_err(failure)?);
        for name in &names {
            ensure!(!folder.join(name).is_dir(), Io, "{name:?} is not a regular file");
        }
        names.extend(old_files()?.into_iter().filter(|name| folder.join(name).is_file()));
        staging.switch(&names, key).map_err(failure)?;
        // The save has succeeded, and dropping the staging folder tries again.
        if let Err(cause) = staging.settle() {
            log(Level::Warning, format_args!("cannot tidy {}: {cause}", staging.path.display()));
        }
        Ok(())
    };
    replace().within(folder.display())
}

pub fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(folder)?.map(|entry| entry.map(|entry| entry.file_name())).collect()
}

struct Staging<'a> {
    folder: &'a Path,
    path: PathBuf,
}

impl Staging<'_> {
    fn create(&self) -> io::Result<()> {
        [OLD, NEW].into_iter().try_for_each(|side| fs::create_dir_all(self.path.join(side)))
    }

    fn switch(&self, names: &BTreeSet<OsString>, key: &str) -> io::Result<()> {
        for name in names {
            let (old, new) = (fs::metadata(self.folder.join(name)), self.path.join(NEW).join(name));
            if let (Ok(old), true) = (old, new.exists()) {
                fs::set_permissions(new, old.permissions())?;
            }
        }
        if self.link_old_files(names).is_err() {
            return self.switch_without_links(names, key);
        }
        for name in names {
            self.put_link(&link_target(name), &self.folder.join(name))?;
        }
        self.sync();
        self.put_link(Path::new(NEW), &self.path.join(CURRENT)).map(|()| self.sync())
    }

    fn link_old_files(&self, names: &BTreeSet<OsString>) -> io::Result<()> {
        for name in names {
            let (present, kept) = (self.folder.join(name), self.path.join(OLD).join(name));
            match present.canonicalize() {
                // A download cache has relative links, which would lead nowhere from another folder.
                Ok(target) if present.is_symlink() => symlink(target, kept)?,
                Ok(_) => fs::hard_link(present, kept)?,
                Err(_) => {}
            }
        }
        symlink(OLD, self.path.join(CURRENT))
    }

    /// On a file system without links, the folder cannot be loaded from the first rename to the last.
    /// If one fails, those before it are undone.
    fn switch_without_links(&self, names: &BTreeSet<OsString>, key: &str) -> io::Result<()> {
        let (aside, new) = (self.path.join("aside"), self.path.join(NEW));
        fs::create_dir(&aside)?;
        let others = names.iter().map(Path::new).filter(|name| *name != Path::new(key));
        let in_order = others.chain([Path::new(key)]);
        let out = in_order.clone().rev().map(|name| (self.folder.join(name), aside.join(name)));
        let back_in = in_order.map(|name| (new.join(name), self.folder.join(name)));
        let moves: Vec<_> = out.chain(back_in).filter(|(from, _)| from.exists()).collect();
        for (done, (from, to)) in moves.iter().enumerate() {
            fs::rename(from, to).inspect_err(|_| {
                moves[..done].iter().rev().for_each(|(from, to)| drop(fs::rename(to, from)));
            })?;
        }
        Ok(())
    }

    fn put_link(&self, target: &Path, place: &Path) -> io::Result<()> {
        let link = self.path.join("link");
        symlink(target, &link).and_then(|()| fs::rename(link, place))
    }

    /// Gives a name its file from that side of the staging folder, or removes it if there is none.
    fn move_in(&self, side: &str, name: &Path) -> io::Result<()> {
        let (file, place) = (self.path.join(side).join(name), self.folder.join(name));
        if file.exists() { fs::rename(file, place) } else { remove_if_present(&place) }
    }

    /// Replaces the links by the files that they lead to. This finishes a save that has switched, and
    /// undoes one that has not, also after its process was killed.
    fn settle(&self) -> io::Result<()> {
        if self.path.symlink_metadata().is_err() {
            return Ok(());
        }
        // A stranger's folder could have links here, through which other files would be moved.
        let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|own| own.is_dir());
        let current = fs::read_link(self.path.join(CURRENT)).unwrap_or_default();
        let is_current =
            |side: &&str| current == Path::new(side) && is_folder(&self.path.join(side));
        if let Some(side) =
            [OLD, NEW].into_iter().find(is_current).filter(|_| is_folder(&self.path))
        {
            for name in names_in(self.folder)? {
                if fs::read_link(self.folder.join(&name)).is_ok_and(|own| own == link_target(&name))
                {
                    self.move_in(side, Path::new(&name))?;
                }
            }
            self.sync();
        }
        fs::remove_dir_all(&self.path)
    }

    /// Some file systems cannot sync a folder, which does not make the save fail.
    fn sync(&self) {
        for folder in [&self.path.join(OLD), &self.path, self.folder] {
            drop(open_folder(folder).and_then(|folder| folder.sync_all()));
        }
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        drop(self.settle());
    }
}

fn link_target(name: &OsString) -> PathBuf {
    Path::new(STAGING).join(CURRENT).join(name)
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
