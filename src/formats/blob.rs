//! The bytes of one file, on the disk or in memory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::file::StableFile;
use super::{io_failed, room};
use crate::{MaybeSend, MaybeSync, ReadAt, Result};

/// Its errors do not name the file. Those who open it, and its entries, add that.
#[derive(Clone)]
pub(super) struct Blob {
    pub name: Arc<str>,
    pub len: u64,
    pub bytes: Arc<dyn ReadAt>,
}

impl Blob {
    pub fn open(path: &Path) -> Result<Self> {
        let file = StableFile::open(path).map_err(io_failed)?;
        Ok(Self { name: path.to_string_lossy().into(), len: file.len(), bytes: Arc::new(file) })
    }

    pub fn in_memory(
        name: Arc<str>,
        bytes: impl AsRef<[u8]> + MaybeSend + MaybeSync + 'static,
    ) -> Self {
        Self { name, len: bytes.as_ref().len() as u64, bytes: Arc::new(InMemory(bytes)) }
    }

    /// As much of `range` as the file has.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let len = range.end.min(self.len).saturating_sub(range.start);
        self.read_at(range.start.min(self.len), room(&mut bytes, len)?)?;
        Ok(bytes)
    }

    /// What a tensor is called that has no name in the file.
    #[cfg(any(feature = "npy", feature = "tensorproto"))]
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
