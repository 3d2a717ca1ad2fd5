//! How a tensor's little-endian, row-major bytes are had.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use futures_lite::future::yield_now;

use super::room;
use crate::backend::BoxFuture;
use crate::{MIB, MaybeSend, MaybeSync, ReadAt, Result};

/// What passes through a buffer at once. It is whole elements of every dtype that is decoded.
pub(super) const PIECE: u64 = 16 * MIB;

#[derive(Clone)]
pub(super) enum Content {
    /// Any thread reads any range, so it goes straight into staging.
    Direct(Arc<dyn ReadAt>),
    /// It is fetched, inflated or rearranged, so it goes through a buffer.
    Buffered(Arc<dyn Buffered>),
}

/// What a read waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    /// The processor and the disk.
    Local,
    /// A network, on threads of the library's, so that any thread may block on it.
    Store,
    /// The user's `RangeReader`, which may need the caller's executor.
    Reader,
}

pub(super) trait Buffered: Any + MaybeSend + MaybeSync {
    /// A cursor that is asked for nothing past `end`, which may lie past the content.
    fn cursor(self: Arc<Self>, end: u64) -> Box<dyn Cursor>;

    fn reach(&self) -> Reach {
        Reach::Local
    }

    /// Whether it fetches ahead of its reader, so that nothing else should.
    fn reads_ahead(&self) -> bool {
        false
    }

    /// The bytes of `range`, which are whole elements, beside any other reads.
    fn fetch(self: Arc<Self>, range: Range<u64>) -> BoxFuture<'static, Result<Vec<u8>>> {
        Box::pin(read_new(self.cursor(range.end), range))
    }

    /// The most memory that fetching so many bytes takes: them, a window of the source, and its answer.
    fn cost_of_fetching(&self, len: u64) -> u64 {
        3 * len
    }

    /// What is known without reading that tells it from other content, the same in every process.
    fn identity(&self) -> String {
        String::new()
    }

    /// Whether a cursor gets to any offset at no cost, once the content is verified.
    fn is_seekable(&self) -> bool {
        false
    }
}

pub(super) trait Cursor: MaybeSend {
    /// Fills `buffer`, with whole elements. Going backwards may be slow.
    fn read<'a>(&'a mut self, offset: u64, buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>>;

    /// The first bytes of `range`, which are whole elements. They are in `buffer`, unless it has them at hand.
    fn first_of<'a>(
        &'a mut self,
        range: Range<u64>,
        buffer: &'a mut Vec<u8>,
    ) -> BoxFuture<'a, Result<&'a [u8]>> {
        Box::pin(async move {
            let piece = room(buffer, (range.end - range.start).min(PIECE))?;
            self.read(range.start, piece).await?;
            Ok(&*piece)
        })
    }

    /// Checks what was read, where the file has a checksum. Until then no byte may be trusted.
    fn verify(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

impl Content {
    pub fn cursor(&self, end: u64) -> Box<dyn Cursor> {
        match self {
            Self::Direct(source) => Box::new(source.clone()),
            Self::Buffered(content) => content.clone().cursor(end),
        }
    }

    pub fn reach(&self) -> Reach {
        match self {
            Self::Direct(_) => Reach::Local,
            Self::Buffered(content) => content.reach(),
        }
    }

    pub fn identity(&self) -> String {
        match self {
            Self::Direct(_) => String::new(),
            Self::Buffered(content) => content.identity(),
        }
    }

    pub fn is_seekable(&self) -> bool {
        match self {
            Self::Direct(_) => true,
            Self::Buffered(content) => content.is_seekable(),
        }
    }

    pub fn pieces(&self, range: Range<u64>) -> Pieces {
        Pieces { cursor: self.cursor(range.end), left: range }
    }
}

pub(super) async fn read_new(mut cursor: Box<dyn Cursor>, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    cursor.read(range.start, room(&mut bytes, range.end - range.start)?).await?;
    cursor.verify().await?;
    Ok(bytes)
}

impl Cursor for Arc<dyn ReadAt> {
    fn read<'a>(&'a mut self, offset: u64, buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { self.read_at(offset, buffer) })
    }
}

/// A range of content, from its start to its end.
pub(super) struct Pieces {
    cursor: Box<dyn Cursor>,
    left: Range<u64>,
}

impl Pieces {
    /// The next piece, or `None` once all of them are verified.
    pub async fn next<'a>(&'a mut self, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        if self.left.is_empty() {
            return self.cursor.verify().await.map(|()| None);
        }
        let piece = self.cursor.first_of(self.left.clone(), buffer).await?;
        self.left.start += piece.len() as u64;
        yield_now().await;
        Ok(Some(piece))
    }
}
