use std::sync::Arc;

use super::Packed;
use crate::backend::run_user_code;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{HostBlock, Spilled};
use crate::portable::{MaybeSend, MaybeSync};

/// Bytes that can be read at any offset, such as a part of a file.
///
/// [`Device::load`](crate::Device::load) reads it from several threads at once, straight into
/// pinned memory. The load holds memory of the device meanwhile, so a [`Completion`](crate::Completion)
/// that the source waits for fails.
pub trait ReadAt: MaybeSend + MaybeSync {
    /// Fills all of `buffer` with the bytes from `offset` on.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
}

impl ReadAt for [u8] {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let rest = usize::try_from(offset).ok().and_then(|offset| self.get(offset..));
        let bytes = rest.and_then(|rest| rest.get(..buffer.len())).ok_or_else(|| {
            let wanted = offset.saturating_add(buffer.len() as u64);
            let has = self.len();
            Error::new(
                ErrorKind::OutOfBounds,
                format!("{wanted} bytes are needed of a source with {has}"),
            )
        })?;
        buffer.copy_from_slice(bytes);
        Ok(())
    }
}

impl<S: ReadAt + ?Sized> ReadAt for &S {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        (**self).read_at(offset, buffer)
    }
}

/// A source that is put together from long runs of bytes in memory.
pub(crate) trait LongRuns: ReadAt {
    /// As `read_at`, with stores that go past the cache.
    fn stream_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
}

/// Where an upload's bytes come from.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub origin: Origin<'a>,
    /// Where in the origin they start.
    pub start: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Slice(&'a [u8]),
    Block(&'a Arc<HostBlock>),
    Packed(&'a Packed),
    Spilled(&'a Spilled),
    Source(&'a dyn ReadAt),
    Runs(&'a dyn LongRuns),
}

impl<'a> Input<'a> {
    pub fn slice(bytes: &'a [u8]) -> Self {
        Self { origin: Origin::Slice(bytes), start: 0 }
    }

    pub fn block(block: &'a Arc<HostBlock>) -> Self {
        Self { origin: Origin::Block(block), start: 0 }
    }

    pub fn packed(packed: &'a Packed) -> Self {
        Self { origin: Origin::Packed(packed), start: 0 }
    }

    pub fn spilled(spilled: &'a Spilled) -> Self {
        Self { origin: Origin::Spilled(spilled), start: 0 }
    }

    pub fn source(source: &'a dyn ReadAt) -> Self {
        Self { origin: Origin::Source(source), start: 0 }
    }

    pub fn runs(runs: &'a dyn LongRuns) -> Self {
        Self { origin: Origin::Runs(runs), start: 0 }
    }

    pub fn skip(self, bytes: u64) -> Self {
        Self { start: self.start + bytes, ..self }
    }

    /// The block and the offset there, if it is in one.
    pub fn in_block(&self) -> Option<(&'a Arc<HostBlock>, u64)> {
        let Origin::Block(block) = self.origin else { return None };
        Some((block, self.start))
    }

    pub fn in_memory(&self) -> Option<&'a [u8]> {
        match self.origin {
            Origin::Slice(bytes) => bytes.get(self.start as usize..),
            Origin::Block(block) => block.bytes().get(self.start as usize..),
            Origin::Packed(_) | Origin::Spilled(_) | Origin::Source(_) | Origin::Runs(_) => None,
        }
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let offset = self.start + offset;
        match self.origin {
            Origin::Slice(bytes) => bytes.read_at(offset, buffer),
            Origin::Block(block) => block.bytes().read_at(offset, buffer),
            Origin::Packed(packed) => {
                packed.read_at(offset, buffer);
                Ok(())
            }
            Origin::Spilled(spilled) => spilled.read_at(offset, buffer),
            Origin::Runs(runs) => runs.read_at(offset, buffer),
            Origin::Source(source) => {
                run_user_code("the source", || source.read_at(offset, buffer))
            }
        }
    }
}
