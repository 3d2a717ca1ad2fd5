//! A file that gives the bytes it had when it was opened, or an error.
//!
//! It is read, not mapped: a mapped file that is cut short kills the process with a signal.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tensorferry_core::__private::read_exact_at;

use super::io_failed;
use crate::backend::HAS_THREADS;
use crate::{ReadAt, Result};

/// Kernels stamp files by a coarse clock, so a write within one tick of the last leaves no trace.
const CLOCK_TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { len: metadata.len(), modified: metadata.modified().ok() }
    }
}

pub(super) struct StableFile {
    file: File,
    stamp: Stamp,
}

impl StableFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Checked first, because opening a pipe would block.
        check_is_file(&path.metadata()?)?;
        let file = File::open(path)?;
        let stamp = Stamp::from(file.metadata()?);
        if let Some(age) =
            stamp.modified.filter(|_| HAS_THREADS).and_then(|time| time.elapsed().ok())
        {
            std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        }
        Ok(Self { file, stamp })
    }

    pub fn len(&self) -> u64 {
        self.stamp.len
    }
}

impl ReadAt for StableFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = read_exact_at(&self.file, offset, buffer);
        // A write changes the stamp before the bytes, so checking afterwards misses none.
        let outcome = match self.file.metadata().map(Stamp::from) {
            Ok(stamp) if stamp != self.stamp => {
                Err(io::Error::other("the file changed after it was opened"))
            }
            stamp => stamp.and(read),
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
