//! A file that is fetched in ranges.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures_lite::future::block_on;
use futures_util::{StreamExt, TryStreamExt, stream};
use tensorferry_core::__private::ForkSafeMutex;

use super::Listing;
use super::blob::Blob;
use super::content::{Buffered, Content, Cursor, PIECE, Reach, read_new};
use crate::backend::BoxFuture;
use crate::{Error, ErrorKind, KIB, MIB, MaybeSend, MaybeSync, ReadAt, Result};

/// How many requests are in flight at most.
pub(super) const MAX_REQUESTS: usize = 64;
/// A read that was not foreseen is cut into requests of this size, a piece's worth at a time.
const REQUEST: usize = 2 * MIB as usize;
/// Parts of a header that lie this close are one request.
const GAP: u64 = 64 * KIB;

/// A file whose bytes have to be waited for: HTTP range requests, a browser's `File`, an object
/// store. See [`Checkpoint::from_range_reader`](crate::Checkpoint::from_range_reader).
///
/// Many reads run at once, and one whose bytes are no longer needed is dropped. The file must not
/// change meanwhile. Over HTTP, send `If-Match`.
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
    let len = reader.size().await?;
    let file: Arc<dyn Buffered> = Arc::new(Remote { len, reader, reach: Reach::Reader });
    let fetched = Arc::new(Fetched { file, parts: Default::default(), missed: Default::default() });
    loop {
        let listing = list(&fetched.blob(name.into(), len));
        if !fetched.fetch_missed().await? {
            return listing;
        }
    }
}

/// A file whose `reader` needs no executor, so that a read of its header waits for what it lacks.
/// `head` is its first bytes.
#[allow(dead_code, reason = "a build may have no store")]
pub(super) fn blocking(
    name: Arc<str>,
    len: u64,
    head: Arc<Vec<u8>>,
    reader: impl RangeReader,
) -> Blob {
    let file = Arc::new(Remote { len, reader, reach: Reach::Store });
    let parts = ForkSafeMutex::new([(0, head)].into());
    Arc::new(Fetched { file, parts, missed: Default::default() }).blob(name, len)
}

/// The reader of `content`, if that is a file's bytes as they are.
#[allow(dead_code, reason = "a build may have no store")]
pub(super) fn reader_of<R: RangeReader>(content: &Content) -> Option<&R> {
    let Content::Buffered(content) = content else { return None };
    (&**content as &dyn Any).downcast_ref::<Remote<R>>().map(|remote| &remote.reader)
}

/// Runs the futures, up to `most` at a time, until one fails. The results are in their order.
pub(super) async fn concurrently<T>(
    futures: Vec<BoxFuture<'_, Result<T>>>,
    most: usize,
) -> Result<Vec<T>> {
    stream::iter(futures).buffered(most).try_collect().await
}

/// What has been fetched of a file so far.
pub(super) struct Fetched {
    file: Arc<dyn Buffered>,
    /// By their starts. None lies within another.
    parts: ForkSafeMutex<BTreeMap<u64, Arc<Vec<u8>>>>,
    missed: ForkSafeMutex<Vec<Range<u64>>>,
}

impl Fetched {
    fn blob(self: &Arc<Self>, name: Arc<str>, len: u64) -> Blob {
        Blob { name, len, bytes: self.clone(), local: None, remote: Some(self.clone()) }
    }

    pub fn content(&self) -> Content {
        Content::Buffered(self.file.clone())
    }

    /// Fetches those of these that it lacks. If it cannot wait for them, it notes them and fails.
    pub fn require(&self, ranges: impl Iterator<Item = Range<u64>>) -> Result<()> {
        let lacking: Vec<_> = ranges.filter(|range| self.get(range).is_none()).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        self.missed.lock().extend(lacking);
        match self.file.reach() {
            Reach::Store => block_on(self.fetch_missed()).map(drop),
            _ => Err(Error::new(ErrorKind::Io, "these bytes have yet to be fetched")),
        }
    }

    /// The part that has all of `range`, and where it has it.
    fn get(&self, range: &Range<u64>) -> Option<(Arc<Vec<u8>>, usize)> {
        if range.is_empty() {
            return Some(Default::default());
        }
        let parts = self.parts.lock();
        let (start, part) = parts.range(..=range.start).next_back()?;
        (range.end - start <= part.len() as u64)
            .then(|| (part.clone(), (range.start - start) as usize))
    }

    /// Whether there were any.
    async fn fetch_missed(&self) -> Result<bool> {
        let missed = self.take_missed();
        let fetching = missed.iter().map(|range| self.file.clone().fetch(range.clone())).collect();
        let fetched = concurrently(fetching, MAX_REQUESTS).await?;
        let mut parts = self.parts.lock();
        for (range, bytes) in missed.iter().zip(fetched) {
            let is_covered =
                |start: &u64, old: &mut Arc<Vec<u8>>| start + old.len() as u64 <= range.end;
            parts.extract_if(range.clone(), is_covered).for_each(drop);
            parts.insert(range.start, Arc::new(bytes));
        }
        Ok(!missed.is_empty())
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
        let (part, start) = self.get(&range).expect("it has them");
        buffer.copy_from_slice(&part[start..][..buffer.len()]);
        Ok(())
    }
}

struct Remote<R> {
    len: u64,
    reader: R,
    reach: Reach,
}

impl<R: RangeReader> Remote<R> {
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

    fn reach(&self) -> Reach {
        self.reach
    }

    fn is_seekable(&self) -> bool {
        true
    }

    fn fetch(self: Arc<Self>, range: Range<u64>) -> BoxFuture<'static, Result<Vec<u8>>> {
        match range.end - range.start {
            1..=PIECE => Box::pin(async move { self.request(range).await }),
            _ => Box::pin(read_new(Box::new(self), range)),
        }
    }

    fn cost_of_fetching(&self, len: u64) -> u64 {
        len
    }
}

impl<R: RangeReader> Cursor for Arc<Remote<R>> {
    fn read<'a>(&'a mut self, offset: u64, buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        let remote = &**self;
        let fill = |(start, part): (u64, &'a mut [u8])| -> BoxFuture<'a, _> {
            Box::pin(async move {
                part.copy_from_slice(&remote.request(start..start + part.len() as u64).await?);
                Ok(())
            })
        };
        let requests =
            (offset..).step_by(REQUEST).zip(buffer.chunks_mut(REQUEST)).map(fill).collect();
        Box::pin(async { concurrently(requests, PIECE as usize / REQUEST).await.map(drop) })
    }
}
