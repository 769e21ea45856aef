//! Compiled kernels on disk. A file is named by the hash of what it was made from, and begins with
//! the hash of its image, so a stale or damaged one is never loaded.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::base::log::{Level, log};

/// Without a folder nothing is cached.
pub struct Entry(Option<PathBuf>);

fn folder() -> Option<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from);
    let usual = || {
        variable("XDG_CACHE_HOME")
            .filter(|path| path.is_absolute())
            .or_else(|| Some(variable("HOME")?.join(".cache")))
    };
    variable("PULSATRIX_CACHE_DIR")
        .or_else(|| Some(usual()?.join("pulsatrix")))
        .filter(|path| !path.as_os_str().is_empty())
}

impl Entry {
    pub fn new(key: &[&str]) -> Self {
        Self(
            folder()
                .map(|folder| folder.join(format!("{:x}.kernels", Sha256::digest(key.join("\0"))))),
        )
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let mut hash = fs::read(self.0.as_ref()?).ok().filter(|content| content.len() > 32)?;
        let image = hash.split_off(32);
        (Sha256::digest(&image)[..] == hash).then_some(image)
    }

    /// A cache that cannot be written only costs time.
    pub fn write(&self, image: &[u8]) {
        let Some((path, folder)) = self.0.as_ref().and_then(|path| Some((path, path.parent()?)))
        else {
            return;
        };
        let write = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(&Sha256::digest(image))?;
            draft.write_all(image)?;
            draft.persist(path).map(drop).map_err(|refusal| refusal.error)
        };
        if let Err(error) = write() {
            log(
                Level::Warning,
                format_args!("cannot cache kernels in {}: {error}", folder.display()),
            );
        }
    }
}
