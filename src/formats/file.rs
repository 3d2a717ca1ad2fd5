//! A file that gives the bytes it had when it was opened, or an error.
//!
//! It is read, not mapped: a mapped file that is cut short kills the process with a signal.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tensorferry_core::__private::read_exact_at;

use super::io_failed;
use crate::backend::HAS_THREADS;
use crate::{ReadAt, Result};

/// Kernels stamp files by a coarse clock, so a write within one tick of the last leaves no trace.
const CLOCK_TICK: Duration = Duration::from_millis(20);

pub(super) struct StableFile {
    file: File,
    #[cfg_attr(not(unix), allow(dead_code, reason = "only Unix tells a change of status"))]
    path: PathBuf,
    opened: Metadata,
}

impl StableFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Checked first, because opening a pipe would block.
        check_is_file(&path.metadata()?)?;
        let file = File::open(path)?;
        let opened = file.metadata()?;
        let modified = opened.modified().ok().filter(|_| HAS_THREADS);
        if let Some(age) = modified.and_then(|time| time.elapsed().ok()) {
            std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        }
        Ok(Self { file, path: std::path::absolute(path)?, opened })
    }

    fn has_changed(&self, now: &Metadata) -> bool {
        now.len() != self.opened.len()
            || now.modified().ok() != self.opened.modified().ok()
            || self.has_hidden_write(now)
    }

    /// A writer can put the modification time back, as `cp -p` does, but not the status time. That also
    /// moves when the file is renamed, replaced, linked or given other rights, which changes no byte.
    #[cfg(unix)]
    fn has_hidden_write(&self, now: &Metadata) -> bool {
        use std::os::unix::fs::MetadataExt;
        let time = |it: &Metadata| (it.ctime(), it.ctime_nsec());
        let status = |it: &Metadata| (it.ino(), it.nlink(), it.mode(), it.uid(), it.gid());
        time(now) != time(&self.opened)
            && self.path.metadata().is_ok_and(|named| status(&named) == status(&self.opened))
    }

    #[cfg(not(unix))]
    fn has_hidden_write(&self, _now: &Metadata) -> bool {
        false
    }

    pub fn len(&self) -> u64 {
        self.opened.len()
    }
}

impl ReadAt for StableFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = read_exact_at(&self.file, offset, buffer);
        // A write changes the times before the bytes, so checking afterwards misses none.
        let outcome = match self.file.metadata() {
            Ok(now) if self.has_changed(&now) => {
                Err(io::Error::other("the file changed after it was opened"))
            }
            now => now.and(read),
        };
        outcome.map_err(io_failed)
    }
}

pub(super) fn check_is_file(metadata: &Metadata) -> io::Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    let what = if metadata.is_dir() { "a folder" } else { "a pipe or a device" };
    Err(io::Error::other(format!("it is {what}, not a file")))
}
