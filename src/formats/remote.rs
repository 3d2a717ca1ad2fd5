//! A file that is fetched in ranges.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tensorferry_core::__private::ForkSafeMutex;

use super::blob::Blob;
use super::content::{Buffered, Content, Cursor, PIECE};
use super::{Listing, reserve};
use crate::backend::BoxFuture;
use crate::{Error, ErrorKind, KIB, MaybeSend, MaybeSync, ReadAt, Result};

/// Parts of a header that lie this close are one request.
const GAP: u64 = 64 * KIB;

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

/// Runs `list`, which cannot wait, on what has been fetched. If that read anything else, this fetches
/// it and starts again. Readers ask for much at once, so there are few rounds.
pub(super) async fn list(
    name: &str,
    reader: impl RangeReader,
    list: fn(&Blob) -> Result<Listing>,
) -> Result<Listing> {
    let remote = Arc::new(Remote { len: reader.size().await?, reader });
    let mut parts = Parts::new();
    loop {
        let file = remote.clone();
        let fetched = Arc::new(Fetched { file, parts: parts.clone(), missed: Default::default() });
        let bytes = fetched.clone();
        let blob = Blob {
            name: name.into(),
            len: remote.len,
            bytes,
            local: None,
            remote: Some(fetched.clone()),
        };
        let listing = list(&blob);
        let missed = fetched.take_missed();
        if missed.is_empty() {
            return listing;
        }
        for range in missed {
            let bytes = remote.fetch(range.clone()).await?;
            let is_covered =
                |start: &u64, old: &mut Arc<Vec<u8>>| start + old.len() as u64 <= range.end;
            parts.extract_if(range.clone(), is_covered).for_each(drop);
            parts.insert(range.start, Arc::new(bytes));
        }
    }
}

/// By their starts. None lies within another.
type Parts = BTreeMap<u64, Arc<Vec<u8>>>;

/// What has been fetched of a file so far.
pub(super) struct Fetched {
    file: Arc<dyn Buffered>,
    parts: Parts,
    missed: ForkSafeMutex<Vec<Range<u64>>>,
}

impl Fetched {
    pub fn content(&self) -> Content {
        Content::Buffered(self.file.clone())
    }

    /// Fails unless it has all of these, and notes those that it lacks.
    pub fn require(&self, ranges: impl Iterator<Item = Range<u64>>) -> Result<()> {
        let lacking: Vec<_> = ranges.filter(|range| self.get(range).is_none()).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        self.missed.lock().extend(lacking);
        Err(Error::new(ErrorKind::Io, "these bytes have yet to be fetched"))
    }

    fn get(&self, range: &Range<u64>) -> Option<&[u8]> {
        if range.is_empty() {
            return Some(&[]);
        }
        let (start, part) = self.parts.range(..=range.start).next_back()?;
        part.get(
            usize::try_from(range.start - start).ok()?..usize::try_from(range.end - start).ok()?,
        )
    }

    fn take_missed(&self) -> Vec<Range<u64>> {
        let mut missed = std::mem::take(&mut *self.missed.lock());
        missed.sort_by_key(|range| range.start);
        missed.dedup_by(|next, joined| {
            let is_close = next.start <= joined.end.saturating_add(GAP);
            if is_close {
                joined.end = joined.end.max(next.end);
            }
            is_close
        });
        missed
    }
}

impl ReadAt for Fetched {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let range = offset..offset + buffer.len() as u64;
        self.require([range.clone()].into_iter())?;
        buffer.copy_from_slice(self.get(&range).expect("it has them"));
        Ok(())
    }
}

struct Remote<R> {
    len: u64,
    reader: R,
}

impl<R: RangeReader> Remote<R> {
    async fn fetch(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        reserve(&mut bytes, range.end - range.start)?;
        for start in range.clone().step_by(PIECE as usize) {
            bytes.extend(self.request(start..range.end.min(start + PIECE)).await?);
        }
        Ok(bytes)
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
