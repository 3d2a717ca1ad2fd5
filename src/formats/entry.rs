use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use futures_lite::future::block_on;
use tensorferry_core::__private::{
    ForkSafeMutex, Plan, completion_on, completion_without_device, reshaped, rows_of,
    staging_budget,
};

use super::content::{Content, Reach};
use super::decoder::Decoder;
use super::encoding::Encoding;
use super::progress::Meter;
use super::read_ahead::read_ahead;
use super::selected::Selected;
use super::{loading, unsupported};
use crate::{
    Completion, DType, Device, Error, ErrorKind, IntoShape, MaybeSend, ReadAt, Result, Shape,
    Tensor, TensorMut, crc32c, crc32c_combine,
};

/// One tensor of a [`Checkpoint`](crate::Checkpoint), which is still in its file.
///
/// It takes the steps of a [`Selection`](crate::Selection), each of which gives another entry and
/// reads nothing. Such an entry is loaded, attached and saved as any other, and only its own bytes
/// cross the link.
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
    pub(super) encoding: Option<&'static Encoding>,
    /// Entries with the very same one are one tensor.
    pub(super) tie: Option<Arc<str>>,
    /// What the content is made from, so that further steps join the ones that it has.
    selected: Option<Arc<Selected>>,
    /// Tells its bytes from the others that its decoder holds.
    pub(super) id: u64,
    decoder: OnceLock<Arc<ForkSafeMutex<Decoder>>>,
}

impl Entry {
    pub(super) fn new(
        name: String,
        dtype: DType,
        shape: Shape,
        file: Arc<str>,
        content: Content,
        offset: u64,
    ) -> Self {
        static ENTRIES: AtomicU64 = AtomicU64::new(0);
        let id = ENTRIES.fetch_add(1, Ordering::Relaxed);
        Self {
            name,
            dtype,
            shape,
            file,
            content,
            offset,
            encoding: None,
            tie: None,
            selected: None,
            id,
            decoder: OnceLock::new(),
        }
    }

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

    /// The quantisation of a GGUF tensor, such as `Q4_K`. Such an entry is `U8`, and its last
    /// dimension counts bytes. A step that breaks up its blocks leaves plain bytes.
    pub fn encoding(&self) -> Option<&str> {
        self.encoding.map(|encoding| encoding.name)
    }

    /// The dimensions in elements: the [shape](Self::shape), unless it has an [encoding](Self::encoding).
    pub fn logical_shape(&self) -> Shape {
        self.encoding.and_then(|it| it.decoded(&self.shape)).unwrap_or_else(|| self.shape.clone())
    }

    /// If PyTorch saved this tensor under several names, the first of them in its checkpoint. That loads such
    /// entries as one tensor. A step gives an entry that is tied to none.
    pub fn tie(&self) -> Option<&str> {
        self.tie.as_deref()
    }

    /// Names each tie after the first of these entries that has it, so that no two have one name.
    pub(super) fn name_ties(entries: &mut [Self]) {
        // It keeps the old ones, whose addresses would otherwise be used again.
        let mut ties = HashMap::new();
        for entry in entries {
            let Some(old) = entry.tie.take() else { continue };
            let (_, new) =
                ties.entry(old.as_ptr()).or_insert((old, Arc::<str>::from(&*entry.name)));
            entry.tie = Some(new.clone());
        }
    }

    /// One entry for each tensor, and the place among those of each given one.
    pub(crate) fn distinct(entries: &[Self]) -> (Cow<'_, [Self]>, Vec<usize>) {
        if entries.iter().all(|entry| entry.tie.is_none()) {
            return (entries.into(), (0..entries.len()).collect());
        }
        let mut distinct = Vec::new();
        let mut ties = HashMap::new();
        let mut place_of = |entry: &Self| {
            let next = distinct.len();
            let place =
                entry.tie.as_ref().map_or(next, |tie| *ties.entry(tie.as_ptr()).or_insert(next));
            distinct.extend((place == next).then(|| entry.clone()));
            place
        };
        let places = entries.iter().map(&mut place_of).collect();
        (distinct.into(), places)
    }

    /// An entry for a range of the outermost dimension, as [`Tensor::rows`] cuts it.
    ///
    /// Unless it is compressed or transposed in its file, loading it reads only those bytes.
    pub fn rows(&self, rows: impl RangeBounds<u64>) -> Result<Self> {
        let rows = (rows.start_bound().cloned(), rows.end_bound().cloned());
        rows_of(self.dtype, &self.shape, rows).map_err(|error| self.blame(error))?;
        self.slice(0, rows)
    }

    /// The same entry under another name, such as a part of a tensor that is split.
    pub fn with_name(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// As [`Tensor::reshape`].
    pub fn reshape(&self, shape: impl IntoShape) -> Result<Self> {
        let shape = reshaped(self.dtype, &self.shape, shape).map_err(|error| self.blame(error))?;
        match self.before_widening() {
            _ if shape == self.shape => Ok(self.clone()),
            // The cast stays the last step, so the narrow form still crosses the link.
            Some(narrow) => narrow.reshape(shape)?.cast(self.dtype),
            None => {
                Ok(Self { shape, selected: None, tie: None, ..self.clone() }
                    .encoded_as(self.encoding))
            }
        }
    }

    /// As [`Selection::slice`](crate::Selection::slice).
    pub fn slice(&self, axis: usize, range: impl RangeBounds<u64>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.wrapping_add(1),
            Bound::Unbounded => 0,
        };
        let starts_a_block = self.encoding.is_some_and(|it| start.is_multiple_of(it.block_bytes));
        self.step(!self.is_last(axis) || starts_a_block, |plan| plan.slice(axis, range))
    }

    /// As [`Selection::step_by`](crate::Selection::step_by).
    pub fn step_by(&self, axis: usize, step: i64) -> Result<Self> {
        self.step(!self.is_last(axis) || step == 1, |plan| plan.step_by(axis, step))
    }

    /// As [`Selection::permute`](crate::Selection::permute).
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        self.step(axes.last().is_some_and(|&axis| self.is_last(axis)), |plan| plan.permute(axes))
    }

    /// As [`Selection::gather_rows`](crate::Selection::gather_rows).
    pub fn gather_rows<I: Copy + TryInto<u64> + fmt::Debug>(&self, indices: &[I]) -> Result<Self> {
        self.step(!self.is_last(0), |plan| plan.gather_rows(indices))
    }

    /// As [`Selection::cast`](crate::Selection::cast).
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        match dtype == self.dtype {
            true => Ok(self.clone()),
            false => self.step(false, |plan| plan.cast(dtype)),
        }
    }

    /// As [`Selection::concat`](crate::Selection::concat), under a new name. The parts may be of
    /// different files.
    pub fn concat<'a>(
        name: impl Into<String>,
        axis: usize,
        parts: impl IntoIterator<Item = &'a Self>,
    ) -> Result<Self> {
        let name = name.into();
        let parts: Vec<_> = parts.into_iter().collect();
        let (plans, sources): (_, Vec<_>) =
            parts.iter().map(|part| part.selected()).map(|it| (it.plan, it.sources)).unzip();
        let plan =
            Plan::concat(axis, plans).map_err(|it| it.context(format_args!("tensor {name:?}")))?;
        let encoding =
            parts[0].encoding.filter(|&it| parts.iter().all(|part| part.encoding == Some(it)));
        let whole = parts[0].with(Selected { plan, sources: sources.concat() });
        Ok(Self { name, ..whole }.encoded_as(encoding))
    }

    /// The elements that lie `strides` apart in its content, from its first on.
    #[cfg(feature = "pytorch")]
    pub(super) fn strided(self, strides: &[i64]) -> Self {
        let plan = tensorferry_core::__private::strided_plan(self.dtype, &self.shape, strides);
        match plan.as_range() {
            Some(_) => self,
            None => {
                self.with(Selected { plan, sources: vec![(self.content.clone(), self.offset)] })
            }
        }
    }

    fn is_last(&self, axis: usize) -> bool {
        Some(axis) == self.shape.rank().checked_sub(1)
    }

    fn encoded_as(self, encoding: Option<&'static Encoding>) -> Self {
        Self { encoding: encoding.filter(|it| it.decoded(&self.shape).is_some()), ..self }
    }

    pub(super) fn decoded_by(&self, decoder: &Arc<ForkSafeMutex<Decoder>>) -> Self {
        Self { decoder: decoder.clone().into(), ..self.clone() }
    }

    /// The same tensor, whose elements are in `content` from `offset` on, as `dtype`. That is its own,
    /// or what it is [widened](Self::before_widening) from.
    pub(super) fn moved_to(&self, content: Content, offset: u64, dtype: DType) -> Self {
        let moved = Self { dtype, content, offset, selected: None, ..self.clone() };
        Self { tie: self.tie.clone(), ..moved.cast(self.dtype).expect("it was cast so before") }
    }

    pub(super) fn selected(&self) -> Selected {
        self.selected.as_deref().cloned().unwrap_or_else(|| Selected {
            plan: Plan::new(self.dtype, &self.shape),
            sources: vec![(self.content.clone(), self.offset)],
        })
    }

    fn step(&self, keeps_blocks: bool, step: impl FnOnce(Plan) -> Result<Plan>) -> Result<Self> {
        let Selected { plan, sources } = self.selected();
        let plan = step(plan).map_err(|error| self.blame(error))?;
        Ok(self.with(Selected { plan, sources }).encoded_as(self.encoding.filter(|_| keeps_blocks)))
    }

    fn with(&self, selected: Selected) -> Self {
        let (content, offset) = selected.content();
        let (dtype, shape) = (selected.plan.dtype(), selected.plan.shape().clone());
        let new = Self::new(self.name.clone(), dtype, shape, self.file.clone(), content, offset);
        Self { selected: Some(Arc::new(selected)), ..new }
    }

    /// The same elements before their cast, if that widens them.
    pub(super) fn before_widening(&self) -> Option<Self> {
        let Selected { plan, sources } = self.selected.as_deref()?;
        Some(self.with(Selected { plan: plan.before_widening()?, sources: sources.clone() }))
    }

    /// The same entries, for code that reads all of them one by one, in this order. Remote ones are then
    /// fetched ahead of it within the staging budget of `device`, as a checkpoint's load fetches them.
    pub fn read_ahead(entries: &[Self], device: &Device) -> Vec<Self> {
        read_ahead(entries, staging_budget(device)).into()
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

    /// Makes a tensor that is read on its first use, as [`Checkpoint::attach`](crate::Checkpoint::attach) does.
    pub fn attach(&self, device: &Device) -> Completion<'static, Tensor> {
        let entries = [self.clone()];
        let device = device.clone();
        completion_on(&device.clone(), async move {
            Ok(loading::attach(&device, &entries).await?.swap_remove(0))
        })
    }

    /// Writes its bytes to the start of `target`, which may be of any dtype, or memory that is not the
    /// library's.
    pub fn load_into<'a>(&'a self, target: &'a mut TensorMut) -> Completion<'a, ()> {
        completion_on(&target.device().clone(), loading::load_into(self, target))
    }

    /// Fills `target` with the little-endian, row-major bytes from `offset` on, with no device.
    ///
    /// Each call inflates a deflated member from its start, so ask for much at once.
    pub fn read_bytes<'a>(&'a self, offset: u64, target: &'a mut [u8]) -> Completion<'a, ()> {
        self.completion(self.fill(offset, target))
    }

    async fn fill(&self, offset: u64, mut target: &mut [u8]) -> Result<()> {
        let width = self.dtype.bits().div_ceil(8);
        let end = self.checked_end(offset, target.len() as u64)?;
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
    }

    /// Computes on the host, from the file, what [`Tensor::checksum`] gives for the loaded tensor.
    pub fn checksum(&self) -> Completion<'static, u32> {
        let entry = self.clone();
        self.completion(async move {
            let mut crc = 0;
            let extend =
                |piece: &[u8]| crc = crc32c_combine(crc, crc32c(piece), piece.len() as u64);
            entry.for_each_piece(0..entry.byte_len(), extend).await?;
            Ok(crc)
        })
    }

    /// A source may wait for it, unless it waits for the user's reader in turn.
    fn completion<'a, T>(
        &self,
        future: impl Future<Output = Result<T>> + MaybeSend + 'a,
    ) -> Completion<'a, T> {
        match self.is_a_source() {
            true => completion_without_device(future),
            false => Completion::new(future),
        }
    }

    /// Whether it serves as a [`ReadAt`].
    pub(crate) fn is_a_source(&self) -> bool {
        self.content.reach() != Reach::Reader
    }

    fn checked_end(&self, offset: u64, len: u64) -> Result<u64> {
        let size = self.byte_len();
        offset.checked_add(len).filter(|&end| end <= size).ok_or_else(|| {
            let cause = format!("{len} bytes at offset {offset} do not fit in {size} bytes");
            self.blame(Error::new(ErrorKind::OutOfBounds, cause))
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

/// The bytes that [`read_bytes`](Entry::read_bytes) gives. Reads that follow one another inflate a
/// deflated member only once. The file of a [`RangeReader`](crate::RangeReader) is refused, since this cannot wait.
impl ReadAt for Entry {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.checked_end(offset, buffer.len() as u64)?;
        let decoder = || self.decoder.get_or_init(Arc::default).lock();
        let read = match &self.content {
            Content::Direct(source) => source.read_at(self.offset + offset, buffer),
            _ if !self.is_a_source() => {
                Err(unsupported("it is fetched in ranges, which a source cannot wait for: load it"))
            }
            content if content.is_seekable() => {
                // The lock has one thread check the file for all.
                let alone = decoder();
                block_on(content.cursor(0).verify()).map_err(|error| self.blame(error))?;
                drop(alone);
                return block_on(self.fill(offset, buffer));
            }
            Content::Buffered(_) => decoder().read(self, offset, buffer),
        };
        read.map_err(|error| self.blame(error))
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry({:?}, {}{})", self.name, self.dtype, self.shape)
    }
}
