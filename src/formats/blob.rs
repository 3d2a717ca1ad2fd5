//! The bytes of one file: on the disk, in memory, or as far as they have been fetched.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::content::Content;
use super::file::StableFile;
use super::remote::Fetched;
use super::{io_failed, room};
use crate::{MaybeSend, MaybeSync, ReadAt, Result};

/// Its errors do not name the file. Those who open it, and its entries, add that.
#[derive(Clone)]
pub(super) struct Blob {
    pub name: Arc<str>,
    pub len: u64,
    pub bytes: Arc<dyn ReadAt>,
    /// What `bytes` is, if it is on the disk.
    pub local: Option<Arc<StableFile>>,
    /// What `bytes` is, if it is remote. Then that serves for headers alone.
    pub remote: Option<Arc<Fetched>>,
}

impl Blob {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::of_file(path, StableFile::open(path).map_err(io_failed)?))
    }

    /// One file of a set, which may have more of them than the process has descriptors.
    pub fn open_shard(path: &Path) -> Result<Self> {
        Ok(Self::of_file(path, StableFile::open(path).map_err(io_failed)?.closed_if_scarce()))
    }

    fn of_file(path: &Path, file: StableFile) -> Self {
        let name = path.to_string_lossy().into();
        let file = Arc::new(file);
        Self { name, len: file.len(), bytes: file.clone(), local: Some(file), remote: None }
    }

    pub fn in_memory(
        name: Arc<str>,
        bytes: impl AsRef<[u8]> + MaybeSend + MaybeSync + 'static,
    ) -> Self {
        let len = bytes.as_ref().len() as u64;
        Self { name, len, bytes: Arc::new(InMemory(bytes)), local: None, remote: None }
    }

    /// Whether its path, if it has one, still leads to it.
    pub fn is_in_place(&self) -> bool {
        self.local.as_ref().is_none_or(|file| file.is_in_place())
    }

    /// As much of `range` as the file has.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let len = range.end.min(self.len).saturating_sub(range.start);
        self.read_at(range.start.min(self.len), room(&mut bytes, len)?)?;
        Ok(bytes)
    }

    /// Announces reads, so that a remote file's are fetched together.
    pub fn will_read(&self, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<()> {
        let within = |range: Range<u64>| range.start.min(self.len)..range.end.min(self.len);
        self.remote.as_ref().map_or(Ok(()), |it| it.require(ranges.into_iter().map(within)))
    }

    /// The same file with all of its bytes at hand, for a reader that cannot wait for them.
    pub fn whole(&self) -> Result<Self> {
        self.will_read(Some(0..self.len))?;
        Ok(Self { remote: None, ..self.clone() })
    }

    /// Where the bytes of its tensors come from.
    pub fn content(&self) -> Content {
        self.remote.as_ref().map_or_else(|| Content::Direct(self.bytes.clone()), |it| it.content())
    }

    /// What a tensor is called that has no name in the file.
    pub fn stem(&self) -> String {
        Path::new(&*self.name).file_stem().unwrap_or_default().to_string_lossy().into()
    }
}

impl ReadAt for Blob {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.bytes.read_at(offset, buffer)
    }
}

struct InMemory<B>(B);

impl<B: AsRef<[u8]> + MaybeSend + MaybeSync> ReadAt for InMemory<B> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0.as_ref().read_at(offset, buffer)
    }
}
