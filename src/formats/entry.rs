use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use tensorferry_core::__private::{completion_on, rows_of};

use super::content::Content;
use super::loading;
use super::progress::Meter;
use crate::{
    Completion, DType, Device, Error, ErrorKind, MaybeSend, Result, Shape, Tensor, crc32c,
    crc32c_combine,
};

/// One tensor of a [`Checkpoint`](crate::Checkpoint), which is still in its file.
#[derive(Clone)]
pub struct Entry {
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    /// What errors call the file.
    pub(super) file: Arc<str>,
    pub(super) content: Content,
    /// Where in the content its bytes start.
    pub(super) offset: u64,
}

impl Entry {
    /// The tensor's name in the file. A file that holds one unnamed tensor gives it the file's stem.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The size in bytes, once it is loaded.
    pub fn byte_len(&self) -> u64 {
        self.shape.byte_len_as(self.dtype)
    }

    /// An entry for a range of the outermost dimension, as [`Tensor::rows`] cuts it.
    ///
    /// Of safetensors, and of an `.npy` file in C order, loading it reads only those bytes.
    pub fn rows(&self, rows: impl RangeBounds<u64>) -> Result<Self> {
        let (shape, bytes) =
            rows_of(self.dtype, &self.shape, rows).map_err(|error| self.blame(error))?;
        Ok(Self { shape, offset: self.offset + bytes.start, ..self.clone() })
    }

    /// Copies this tensor, as [`Device::load`] does, and gives it its [name](Tensor::set_name).
    pub fn load(&self, device: &Device) -> Completion<'static, Tensor> {
        let entries = [self.clone()];
        let device = device.clone();
        completion_on(&device.clone(), async move {
            let mut meter = Meter::new(entries[0].byte_len(), |_| {});
            Ok(loading::load(&device, &entries, &mut meter).await?.swap_remove(0))
        })
    }

    /// Fills `target` with the little-endian, row-major bytes from `offset` on, with no device.
    ///
    /// Each call inflates a deflated member from its start, so ask for much at once.
    pub fn read_bytes<'a>(&'a self, offset: u64, mut target: &'a mut [u8]) -> Completion<'a, ()> {
        Completion::new(async move {
            let len = target.len() as u64;
            let size = self.byte_len();
            let width = self.dtype.bits().div_ceil(8);
            let end = offset.checked_add(len).filter(|&end| end <= size).ok_or_else(|| {
                let cause = format!("{len} bytes at offset {offset} do not fit in {size} bytes");
                self.blame(Error::new(ErrorKind::OutOfBounds, cause))
            })?;
            let mut unwanted = (offset % width) as usize;
            let elements = offset - offset % width..end.next_multiple_of(width);
            self.for_each_piece(elements, |piece| {
                let piece = &piece[std::mem::take(&mut unwanted)..];
                let len = piece.len().min(target.len());
                let (filled, rest) = std::mem::take(&mut target).split_at_mut(len);
                filled.copy_from_slice(&piece[..len]);
                target = rest;
            })
            .await
        })
    }

    /// Computes on the host, from the file, what [`Tensor::checksum`] gives for the loaded tensor.
    pub fn checksum(&self) -> Completion<'static, u32> {
        let entry = self.clone();
        Completion::new(async move {
            let mut crc = 0;
            let extend =
                |piece: &[u8]| crc = crc32c_combine(crc, crc32c(piece), piece.len() as u64);
            entry.for_each_piece(0..entry.byte_len(), extend).await?;
            Ok(crc)
        })
    }

    async fn for_each_piece(
        &self,
        range: Range<u64>,
        mut take: impl FnMut(&[u8]) + MaybeSend,
    ) -> Result<()> {
        let mut pieces = self.content.pieces(self.offset + range.start..self.offset + range.end);
        let mut buffer = Vec::new();
        while let Some(piece) = pieces.next(&mut buffer).await.map_err(|error| self.blame(error))? {
            take(piece);
        }
        Ok(())
    }

    /// Where its bytes lie in the content.
    pub(super) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.byte_len()
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("{}: tensor {:?}", self.file, self.name))
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry({:?}, {}{})", self.name, self.dtype, self.shape)
    }
}
