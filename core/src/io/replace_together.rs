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
        for name in old_files()? {
            let old = if_present(fs::metadata(folder.join(&name))).map_err(failure)?;
            names.extend(old.filter(fs::Metadata::is_file).map(|_| name));
        }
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
            if let (Some(old), true) = (if_present(old)?, new.try_exists()?) {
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
            let is_link = link_at(&present)?.is_some();
            match if_present(present.canonicalize())? {
                // A download cache has relative links, which would lead nowhere from another folder.
                Some(target) if is_link => symlink(target, kept)?,
                Some(_) => fs::hard_link(present, kept)?,
                None => {}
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
        let mut moves = Vec::new();
        for (from, to) in out.chain(back_in) {
            if from.try_exists()? {
                moves.push((from, to));
            }
        }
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
        if file.try_exists()? {
            fs::rename(file, place)
        } else {
            if_present(fs::remove_file(place)).map(drop)
        }
    }

    /// Replaces the links by the files that they lead to. This finishes a save that has switched, and
    /// undoes one that has not, also after its process was killed.
    fn settle(&self) -> io::Result<()> {
        let Some(staging) = if_present(self.path.symlink_metadata())? else { return Ok(()) };
        // A stranger's folder could have links here, through which other files would be moved.
        let current = if staging.is_dir() { link_at(&self.path.join(CURRENT))? } else { None };
        if let Some(side) =
            [OLD, NEW].into_iter().find(|side| current.as_deref() == Some(Path::new(side)))
            && if_present(self.path.join(side).symlink_metadata())?.is_some_and(|own| own.is_dir())
        {
            for name in names_in(self.folder)? {
                if link_at(&self.folder.join(&name))? == Some(link_target(&name)) {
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

/// The target, if the path is a link.
fn link_at(path: &Path) -> io::Result<Option<PathBuf>> {
    let link = if_present(path.symlink_metadata())?.filter(fs::Metadata::is_symlink);
    link.map(|_| fs::read_link(path)).transpose()
}

/// `None` if there is no such file. Any other failure must not pass for that, or a file would be lost.
fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
