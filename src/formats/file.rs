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
    /// Without one, each read opens the path again.
    file: Option<File>,
    path: PathBuf,
    opened: Metadata,
    #[cfg(unix)]
    status: status::Watch,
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
        Ok(Self {
            #[cfg(unix)]
            status: status::Watch::new(&opened),
            file: Some(file),
            path: std::path::absolute(path)?,
            opened,
        })
    }

    pub fn closed_if_scarce(mut self) -> Self {
        self.file.take_if(|file| are_descriptors_scarce(file));
        self
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|now| self.is_same(&now))
    }

    fn is_same(&self, now: &Metadata) -> bool {
        #[cfg(unix)]
        if status::identity(now) != status::identity(&self.opened) {
            return false;
        }
        now.len() == self.opened.len() && now.modified().ok() == self.opened.modified().ok()
    }

    fn has_changed(&self, file: &File) -> io::Result<bool> {
        let now = file.metadata()?;
        #[cfg(unix)]
        if self.status.shows_write(file, &self.path, &now)? {
            return Ok(true);
        }
        Ok(!self.is_same(&now))
    }

    fn read(&self, file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let read = read_exact_at(file, offset, buffer);
        // A write changes the times before the bytes, so checking afterwards misses none.
        if self.has_changed(file)? { Err(changed()) } else { read }
    }

    pub fn len(&self) -> u64 {
        self.opened.len()
    }
}

impl ReadAt for StableFile {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = match &self.file {
            Some(file) => self.read(file, offset, buffer),
            None if !self.is_in_place() => Err(changed()),
            None => File::open(&self.path).and_then(|file| self.read(&file, offset, buffer)),
        };
        read.map_err(io_failed)
    }
}

fn changed() -> io::Error {
    io::Error::other("the file changed after it was opened")
}

/// Whether the process had used half of its descriptors when it got this one, the lowest free one.
#[cfg(unix)]
pub(super) fn are_descriptors_scarce(newest: &File) -> bool {
    use std::os::fd::AsRawFd;

    use rustix::process::{Resource, getrlimit};
    getrlimit(Resource::Nofile).current.is_some_and(|limit| newest.as_raw_fd() as u64 >= limit / 2)
}

#[cfg(not(unix))]
pub(super) fn are_descriptors_scarce(_newest: &File) -> bool {
    false
}

pub(super) fn check_is_file(metadata: &Metadata) -> io::Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    let what = if metadata.is_dir() { "a folder" } else { "a pipe or a device" };
    Err(io::Error::other(format!("it is {what}, not a file")))
}

/// A writer can put the modification time back, as `cp -p` does, but not the status time. That also
/// moves when the file is renamed, replaced, linked or given other rights, which changes no byte.
#[cfg(unix)]
mod status {
    use std::fs::{File, Metadata};
    use std::io;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;

    use tensorferry_core::__private::ForkSafeMutex;

    type Time = (i64, i64);
    /// Whether it has its first name, and its links, mode, owner and group.
    type Status = (bool, u64, u32, u32, u32);

    pub struct Watch {
        opened: (Time, Status),
        changes: ForkSafeMutex<Changes>,
    }

    #[derive(Default)]
    struct Changes {
        /// The latest status that was accepted.
        latest: Option<(Time, Status)>,
        is_written: bool,
    }

    pub fn identity(file: &Metadata) -> u64 {
        file.ino()
    }

    fn time(file: &Metadata) -> Time {
        (file.ctime(), file.ctime_nsec())
    }

    fn status(file: &Metadata, is_named: bool) -> Status {
        (is_named, file.nlink(), file.mode(), file.uid(), file.gid())
    }

    impl Watch {
        pub fn new(opened: &Metadata) -> Self {
            Self { opened: (time(opened), status(opened, true)), changes: Default::default() }
        }

        /// Whether the status time has moved with nothing else to explain it.
        pub fn shows_write(&self, file: &File, path: &Path, now: &Metadata) -> io::Result<bool> {
            let mut changes = self.changes.lock();
            let (then, old) = changes.latest.unwrap_or(self.opened);
            if !changes.is_written && then != time(now) {
                // Another thread may have accepted a later status than `now`.
                let now = file.metadata()?;
                let is_named =
                    path.metadata().is_ok_and(|named| identity(&named) == identity(&now));
                let new = status(&now, is_named);
                changes.is_written = time(&now) != then && new == old;
                changes.latest = Some((time(&now), new));
            }
            Ok(changes.is_written)
        }
    }
}
