use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::base::{Error, Result, ensure, error};
use crate::device::Device;
use crate::memory::View;

const PIECE_BYTES: usize = 256 << 10;

pub fn failure(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => error!(Format, "the file is truncated"),
        ErrorKind::InvalidData | ErrorKind::InvalidInput if error.raw_os_error().is_none() => {
            error!(Format, "the file is damaged: {error}")
        }
        _ => error!(Io, "{error}"),
    }
}

pub struct Input {
    pub file: File,
    pub len: u64,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        ensure!(fs::metadata(path).map_err(failure)?.is_file(), Io, "not a regular file");
        let file = File::open(path).map_err(failure)?;
        Ok(Self { len: file.metadata().map_err(failure)?.len(), file })
    }

    /// The first few bytes, which stay unread.
    pub fn peek(&mut self) -> Result<Vec<u8>> {
        let mut start = Vec::new();
        (&self.file)
            .take(9)
            .read_to_end(&mut start)
            .and_then(|_| self.file.rewind())
            .map_err(failure)?;
        Ok(start)
    }
}

/// Visits a packed tensor in pieces, each with a host buffer of its size.
pub fn for_pieces(tensor: &View, mut visit: impl FnMut(&View, &mut [u8]) -> Result) -> Result {
    let (count, size) = (tensor.count(), tensor.dtype().size());
    let (flat, mut buffer) =
        (tensor.reshaped([count].into()), vec![0; tensor.bytes().min(PIECE_BYTES)]);
    (0..count).step_by(PIECE_BYTES / size).try_for_each(|start| {
        let piece = flat.slice(start..count.min(start + PIECE_BYTES / size));
        visit(&piece, &mut buffer[..piece.bytes()])
    })
}

pub fn write_tensor(device: &Device, tensor: &View, out: &mut dyn Write) -> Result {
    for_pieces(tensor, |piece, bytes| {
        device.read(piece, bytes).and_then(|()| out.write_all(bytes).map_err(failure))
    })
}

/// Whatever happens, the path holds either its old content or all of the new.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result) -> Result {
    // Through a link, the file that it leads to is replaced.
    let path = &fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let existing = fs::metadata(path).ok();
    ensure!(existing.as_ref().is_none_or(fs::Metadata::is_file), Io, "not a regular file");
    let folder =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut draft = tempfile::Builder::new()
        .prefix(".pulsatrix-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
        .map_err(failure)?;
    if let Some(existing) = existing {
        draft.as_file().set_permissions(existing.permissions()).map_err(failure)?;
    }
    write(draft.as_file_mut())?;
    draft.as_file().sync_all().map_err(failure)?;
    draft.persist(path).map_err(|refusal| failure(refusal.error))?;
    // The new file is in place; some file systems cannot sync a folder, which takes nothing from that.
    drop(File::open(folder).and_then(|folder| folder.sync_all()));
    Ok(())
}
