//! A file that is fetched in ranges.

use std::ops::Range;
use std::sync::Arc;

use super::blob::Blob;
use super::content::{Buffered, Cursor, PIECE};
use super::{reserve, sniff};
use crate::backend::BoxFuture;
use crate::{Error, ErrorKind, MaybeSend, MaybeSync, Result};

/// A file whose bytes have to be waited for: HTTP range requests, a browser's `File`, an object
/// store. See [`Checkpoint::from_range_reader`](crate::Checkpoint::from_range_reader).
///
/// The file must not change meanwhile. Over HTTP, send `If-Match`.
pub trait RangeReader: MaybeSend + MaybeSync + 'static {
    /// The size of the file in bytes. It is asked for once.
    fn size(&self) -> impl Future<Output = Result<u64>> + MaybeSend;

    /// The bytes of `range`, which lies inside the file, is not empty, and has at most 16 MiB.
    /// Any other number of bytes fails the load.
    fn read(&self, range: Range<u64>) -> impl Future<Output = Result<Vec<u8>>> + MaybeSend;
}

pub(super) struct Remote<R> {
    pub name: Arc<str>,
    pub len: u64,
    /// The first bytes, which tell the format.
    pub head: Vec<u8>,
    reader: R,
}

impl<R: RangeReader> Remote<R> {
    pub async fn open(name: &str, reader: R) -> Result<Arc<Self>> {
        let len = reader.size().await?;
        let mut remote = Self { name: name.into(), len, head: Vec::new(), reader };
        remote.head = remote.fetch(0..len.min(sniff::HEAD)).await?;
        Ok(Arc::new(remote))
    }

    pub async fn fetch(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        reserve(&mut bytes, range.end - range.start)?;
        for start in range.clone().step_by(PIECE as usize) {
            bytes.extend(self.request(start..range.end.min(start + PIECE)).await?);
        }
        Ok(bytes)
    }

    pub async fn fetch_whole(&self) -> Result<Blob> {
        Ok(Blob::in_memory(self.name.clone(), self.fetch(0..self.len).await?))
    }

    async fn request(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let bytes = self.reader.read(range.clone()).await?;
        let cause = match bytes.len() as u64 {
            len if len == range.end - range.start => return Ok(bytes),
            len if len == self.len => "the server likely ignores ranges",
            _ => "the answer is likely cut off, or an error page",
        };
        let message =
            format!("the reader gave {} bytes for the range {range:?}: {cause}", bytes.len());
        Err(Error::new(ErrorKind::Io, message))
    }
}

impl<R: RangeReader> Buffered for Remote<R> {
    fn cursor(self: Arc<Self>, _end: u64) -> Box<dyn Cursor> {
        Box::new(self)
    }

    fn is_remote(&self) -> bool {
        true
    }
}

impl<R: RangeReader> Cursor for Arc<Remote<R>> {
    fn read<'a>(&'a mut self, offset: u64, buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if !buffer.is_empty() {
                let bytes = self.request(offset..offset + buffer.len() as u64).await?;
                buffer.copy_from_slice(&bytes);
            }
            Ok(())
        })
    }
}
