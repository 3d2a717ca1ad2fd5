//! Turns big-endian numbers around.

use std::sync::Arc;

use crate::backend::BoxFuture;
use crate::formats::content::{Buffered, Content, Cursor, Reach};
use crate::{DType, Result};

/// `content` in little-endian order.
pub(super) fn swapped(content: Content, dtype: DType) -> Content {
    match dtype.bits() {
        ..=8 => content,
        _ => Content::Buffered(Arc::new(BigEndian { content, dtype })),
    }
}

struct BigEndian {
    content: Content,
    dtype: DType,
}

impl Buffered for BigEndian {
    fn cursor(self: Arc<Self>, end: u64) -> Box<dyn Cursor> {
        // The two halves of a complex number keep their places.
        let numbers = if matches!(self.dtype, DType::C64 | DType::C128) { 2 } else { 1 };
        Box::new(Swapping { inner: self.content.cursor(end), bits: self.dtype.bits() / numbers })
    }

    fn reach(&self) -> Reach {
        self.content.reach()
    }

    fn identity(&self) -> String {
        self.content.identity()
    }

    fn is_seekable(&self) -> bool {
        self.content.is_seekable()
    }
}

struct Swapping {
    inner: Box<dyn Cursor>,
    bits: u64,
}

impl Cursor for Swapping {
    fn read<'a>(&'a mut self, offset: u64, buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            self.inner.read(offset, buffer).await?;
            match self.bits {
                16 => swap(buffer, |bytes| u16::from_be_bytes(bytes).to_le_bytes()),
                32 => swap(buffer, |bytes| u32::from_be_bytes(bytes).to_le_bytes()),
                _ => swap(buffer, |bytes| u64::from_be_bytes(bytes).to_le_bytes()),
            }
            Ok(())
        })
    }

    fn verify(&mut self) -> BoxFuture<'_, Result<()>> {
        self.inner.verify()
    }
}

fn swap<const WIDTH: usize>(bytes: &mut [u8], turn: impl Fn([u8; WIDTH]) -> [u8; WIDTH]) {
    bytes.as_chunks_mut().0.iter_mut().for_each(|number| *number = turn(*number));
}
