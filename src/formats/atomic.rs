//! A file that takes its name only when it is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use super::file::{are_descriptors_scarce, check_is_file};
use super::outgoing::SINK_BUFFER;

const WRITEBACK_STEP: usize = 16 << 20;

/// Dropped before it is [committed](Finished::commit), it leaves nothing behind.
pub(super) struct AtomicFile {
    file: BufWriter<File>,
    /// What has been written since the disk was last told to start.
    unflushed: usize,
    /// `None` while the file has no name at all, so that not even a kill leaves anything.
    temporary: Option<TempPath>,
    target: PathBuf,
    /// What its temporary name starts with.
    stem: PathBuf,
}

/// A file that is on the disk, and has yet to take its name.
pub(super) struct Finished {
    place: Place,
    target: PathBuf,
    stem: PathBuf,
}

enum Place {
    Unnamed(File),
    Named(TempPath),
}

impl AtomicFile {
    pub fn create(target: &Path) -> io::Result<Self> {
        Self::create_part(target, target, 0, None)
    }

    /// One of the files that saving `save` makes beside it. A new one gets these `permissions`.
    /// Temporary names sort by `number`, since a set's entries follow the names of its shards.
    pub fn create_part(
        target: &Path,
        save: &Path,
        number: usize,
        permissions: Option<Permissions>,
    ) -> io::Result<Self> {
        let target = std::path::absolute(target)?;
        let stem = stem(&std::path::absolute(save)?, number);
        let permissions = permissions_of(&target)?.or(permissions);
        let (file, temporary) = match unnamed::create(folder_of(&target)) {
            Some(file) => (file, None),
            None => create_named(&stem).map(|(file, path)| (file, Some(path)))?,
        };
        // Before the first byte, so that nobody reads the new who could not read the old.
        if let Some(permissions) = permissions {
            file.set_permissions(permissions)?;
        }
        Ok(Self {
            file: BufWriter::with_capacity(SINK_BUFFER, file),
            unflushed: 0,
            temporary,
            target,
            stem,
        })
    }

    pub fn finish(self) -> io::Result<Finished> {
        let Self { file, temporary, target, stem, .. } = self;
        let file = file.into_inner()?;
        // Otherwise a power cut could leave the new name on bytes that never reached the disk.
        file.sync_all()?;
        let place = match temporary {
            Some(path) => Place::Named(path),
            None if are_descriptors_scarce(&file) => Place::Named(name(&file, &stem)?),
            None => Place::Unnamed(file),
        };
        Ok(Finished { place, target, stem })
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.unflushed += written;
        if self.unflushed >= WRITEBACK_STEP {
            self.unflushed = 0;
            start_writeback(self.file.get_ref());
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Has the disk work while further bytes are copied, where it would otherwise wait for the sync.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn start_writeback(file: &File) {
    #[cfg(target_os = "linux")]
    // SAFETY: it takes no pointer. It is a hint, and the sync reports any failure.
    unsafe {
        libc::sync_file_range(
            std::os::fd::AsRawFd::as_raw_fd(file),
            0,
            0,
            libc::SYNC_FILE_RANGE_WRITE,
        );
    }
}

impl Finished {
    /// Gives it a hidden name beside its target.
    pub fn named(self) -> io::Result<TempPath> {
        match self.place {
            Place::Unnamed(file) => name(&file, &self.stem),
            Place::Named(path) => Ok(path),
        }
    }

    pub fn commit(self) -> io::Result<()> {
        let target = self.target.clone();
        let mut temporary = self.named()?;
        replace(&temporary, &target)?;
        temporary.disable_cleanup(true);
        sync_folder(folder_of(&target));
        Ok(())
    }
}

/// Puts a file in the place of `target`. It keeps its own name too, where files can have two.
pub(super) fn link_or_rename(file: &Path, target: &Path, save: &Path) -> io::Result<()> {
    match beside(&stem(save, 0), |link| fs::hard_link(file, link)) {
        Ok(((), link)) => replace(&link, target),
        Err(_) => replace(file, target),
    }
}

/// The old files or the new ones are whole either way, and not every system can sync a folder.
pub(super) fn sync_folder(folder: &Path) {
    drop(File::open(folder).and_then(|folder| folder.sync_all()));
}

/// Removes the temporary files of this save, and of earlier ones of the same path that were killed.
pub(super) fn sweep(save: &Path) {
    let prefix = prefix(save);
    for file in fs::read_dir(folder_of(save)).into_iter().flatten().flatten() {
        if file
            .file_name()
            .to_str()
            .is_some_and(|it| it.starts_with(&prefix) && it.ends_with(".part"))
        {
            // Windows refuses while a reader has it open, and the save has succeeded even so.
            drop(fs::remove_file(file.path()));
        }
    }
}

fn prefix(save: &Path) -> String {
    let name = save.file_name().unwrap_or_default();
    format!(".tensorferry-{:08x}-", crate::crc32c(name.as_encoded_bytes()))
}

fn stem(save: &Path, number: usize) -> PathBuf {
    save.with_file_name(format!("{}{number:05}-", prefix(save)))
}

fn name(file: &File, stem: &Path) -> io::Result<TempPath> {
    Ok(beside(stem, |path| unnamed::link(file, path))?.1)
}

fn replace(new: &Path, target: &Path) -> io::Result<()> {
    match fs::rename(new, target) {
        // Windows replaces an open file only on NTFS. Elsewhere it still lets one be renamed.
        Err(error) if cfg!(windows) && error.kind() == io::ErrorKind::PermissionDenied => {
            let mut old = beside(&stem(target, 0), |aside| fs::rename(target, aside))?.1;
            fs::rename(new, target).inspect_err(|_| {
                old.disable_cleanup(true);
                drop(fs::rename(&old, target));
            })
        }
        renamed => renamed,
    }
}

/// Those of the file that will be replaced. Only a file or a symbolic link may be.
pub(super) fn permissions_of(target: &Path) -> io::Result<Option<Permissions>> {
    match fs::metadata(target) {
        Ok(old) => check_is_file(&old).map(|()| Some(old.permissions())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn folder_of(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

fn create_named(stem: &Path) -> io::Result<(File, TempPath)> {
    beside(stem, |path| File::create_new(path))
}

/// Makes something under an unused name that starts with `stem`.
fn beside<T>(stem: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, TempPath)> {
    let prefix = stem.file_name().unwrap_or_default();
    let made = Builder::new().prefix(prefix).suffix(".part").make_in(folder_of(stem), make);
    Ok(made?.into_parts())
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    use super::{File, Path, PathBuf, io};

    /// `None` if the file system has no such files, or there is no `/proc` to name one through.
    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, Mode::from(0o666)).ok()?);
        in_proc(&file).exists().then_some(file)
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(linkat(CWD, in_proc(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn in_proc(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::{File, Path, io};

    pub fn create(_folder: &Path) -> Option<File> {
        None
    }

    pub fn link(_file: &File, _path: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_temporary_file_goes_when_it_is_dropped_or_committed() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("target");
        fs::write(&target, "old").unwrap();
        for (commits, expected) in [(false, "old"), (true, "new")] {
            let (file, path) = create_named(&target).unwrap();
            let mut atomic = AtomicFile {
                file: BufWriter::new(file),
                unflushed: 0,
                temporary: Some(path),
                target: target.clone(),
                stem: target.clone(),
            };
            atomic.write_all(b"new").unwrap();
            if commits {
                atomic.finish().unwrap().commit().unwrap()
            } else {
                drop(atomic)
            }
            assert_eq!(fs::read_to_string(&target).unwrap(), expected);
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
