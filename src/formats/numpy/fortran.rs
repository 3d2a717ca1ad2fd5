//! Gives an array in Fortran order row by row, in bounded memory.
//!
//! Each row is spread over the whole file. So one pass forwards gathers a slab of many rows, and
//! reads are transposed out of that.

use std::ops::Range;
use std::sync::Arc;

use futures_lite::future::yield_now;

use super::transpose::Slab;
use crate::backend::BoxFuture;
use crate::formats::content::{Buffered, Content, Cursor};
use crate::formats::room;
use crate::{DType, KIB, MIB, Result, Shape};

const LEAST_SLAB: u64 = 256 * MIB;
/// The slabs of a huge array grow, since each may cost a pass over the file.
const MOST_SLABS: u64 = 16;
const WINDOW: u64 = 256 * KIB;
/// Reading through a gap this small is cheaper than another call.
const SMALL_GAP: u64 = 4 * KIB;

pub(super) struct Fortran {
    content: Content,
    offset: u64,
    /// Without those that are 1.
    dims: Vec<u64>,
    width: u64,
    /// In elements.
    slab_limit: u64,
}

impl Fortran {
    /// `None` if both orders are the same for this shape.
    pub fn new(content: &Content, offset: u64, dtype: DType, shape: &Shape) -> Option<Self> {
        let dims: Vec<_> = shape.dims().iter().copied().filter(|&dim| dim != 1).collect();
        let count = shape.element_count();
        let width = dtype.bits() / 8;
        let slab_limit = (LEAST_SLAB / width).max(count / MOST_SLABS);
        let content = content.clone();
        (dims.len() > 1 && count > 0).then_some(Self { content, offset, dims, width, slab_limit })
    }
}

impl Buffered for Fortran {
    fn cursor(self: Arc<Self>, end: u64) -> Box<dyn Cursor> {
        let size = self.dims.iter().product::<u64>() * self.width;
        Box::new(Transposing {
            inner: self.content.cursor(self.offset + size),
            end: end / self.width,
            array: self,
            held: 0..0,
            slab: Slab::default(),
            gathered: Vec::new(),
        })
    }
}

struct Transposing {
    array: Arc<Fortran>,
    inner: Box<dyn Cursor>,
    end: u64,
    /// The row-major positions of `slab`.
    held: Range<u64>,
    slab: Slab,
    /// Its elements, as an array in Fortran order.
    gathered: Vec<u8>,
}

impl Transposing {
    async fn gather(&mut self, position: u64) -> Result<()> {
        let Fortran { offset, ref dims, width, slab_limit, .. } = *self.array;
        let slab = Slab::at(dims, position, slab_limit.min(self.end - position));
        let count = slab.dims[0];
        let runs = slab.len() / slab.dims[0];
        // From here on, in bytes.
        let [start, step, run_step] = [slab.start, slab.step, slab.run_step].map(|it| it * width);
        let run_len = (count - 1) * step + width;
        let slab_end = start + (runs - 1) * run_step + run_len;

        self.held = 0..0;
        let gathered = room(&mut self.gathered, slab.len() * width)?;
        let mut window = Vec::new();
        let mut seen = 0..0;
        for (run, mut left) in (0..).zip(gathered.chunks_mut((count * width) as usize)) {
            let mut at = start + run * run_step;
            let wanted_to = if run_step - run_len <= SMALL_GAP { slab_end } else { at + run_len };
            while !left.is_empty() {
                if at >= seen.end {
                    let len = if step <= SMALL_GAP { WINDOW.min(wanted_to - at) } else { width };
                    self.inner.read(offset + at, room(&mut window, len)?).await?;
                    seen = at..at + len;
                    yield_now().await;
                }
                let from = &window[(at - seen.start) as usize..(seen.end - seen.start) as usize];
                let copied = pick(from, step, width as usize, left);
                left = &mut left[copied * width as usize..];
                at += copied as u64 * step;
            }
        }
        (self.held, self.slab) = (position..position + slab.len(), slab);
        Ok(())
    }
}

/// Copies elements that are `step` bytes apart, as many as both sides have, and counts them.
fn pick(from: &[u8], step: u64, width: usize, to: &mut [u8]) -> usize {
    if step == width as u64 {
        let len = from.len().min(to.len());
        to[..len].copy_from_slice(&from[..len]);
        return len / width;
    }
    let pairs = to.chunks_mut(width).zip(from.chunks(step.min(WINDOW) as usize));
    pairs.fold(0, |count, (to, from)| {
        to.copy_from_slice(&from[..width]);
        count + 1
    })
}

impl Cursor for Transposing {
    fn read<'a>(&'a mut self, offset: u64, mut buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let width = self.array.width;
            let mut position = offset / width;
            while !buffer.is_empty() {
                if !self.held.contains(&position) {
                    self.gather(position).await?;
                }
                let most = buffer.len() as u64 / width;
                let part = Slab::at(&self.slab.dims, position - self.held.start, most);
                let (filled, rest) = buffer.split_at_mut((part.len() * width) as usize);
                part.copy(&self.gathered, filled, width as usize);
                (buffer, position) = (rest, position + part.len());
            }
            Ok(())
        })
    }

    fn verify(&mut self) -> BoxFuture<'_, Result<()>> {
        self.inner.verify()
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use proptest::prelude::*;

    use super::*;
    use crate::formats::blob::Blob;

    fn by_definition(dims: &[u64], width: usize, fortran: &[u8]) -> Vec<u8> {
        let element = |position: u64| {
            let last_first = |(left, at), &dim| (left / dim, at * dim + left % dim);
            let (_, at): (u64, u64) = dims.iter().rev().fold((position, 0), last_first);
            &fortran[at as usize * width..][..width]
        };
        (0..dims.iter().product()).flat_map(element).copied().collect()
    }

    fn dims() -> impl Strategy<Value = Vec<u64>> {
        prop_oneof![
            4 => prop::collection::vec(2..7u64, 2..6),
            // Gaps that are read through and that are not, in more than one window.
            1 => (200..700u64, 2..40u64, 1..4u64).prop_map(|(a, b, c)| vec![a, b, c]).prop_shuffle(),
        ]
    }

    proptest! {
        #[test]
        fn any_range_is_right_with_any_slab_and_piece(
            dims in dims(),
            dtype in prop::sample::select(vec![DType::U8, DType::F16, DType::F32, DType::F64, DType::C128]),
            [slab, piece, from, to] in [0.0..1.0f64, 0.0..1.0, 0.0..1.0, 0.0..1.0],
            seed: u64,
        ) {
            let shape = Shape::new(&dims).unwrap();
            let width = dtype.bits() / 8;
            let share = |share: f64| (share * (shape.element_count() + 1) as f64) as u64;
            let mut file = vec![0; 3 + shape.byte_len_as(dtype) as usize];
            fastrand::Rng::with_seed(seed).fill(&mut file);
            let expected = by_definition(&dims, width as usize, &file[3..]);

            let content = Content::Direct(Blob::in_memory("".into(), file).bytes);
            let array = Fortran::new(&content, 3, dtype, &shape).unwrap();
            let array = Arc::new(Fortran { slab_limit: 1 + share(slab.powi(4)), ..array });
            let start = share(from.min(to)) * width;
            let end = share(from.max(to)) * width;
            let mut cursor = array.cursor(end);
            let mut actual = vec![0; (end - start) as usize];
            let piece = ((1 + share(piece.powi(4))) * width) as usize;
            for (offset, buffer) in (start..).step_by(piece).zip(actual.chunks_mut(piece)) {
                block_on(cursor.read(offset, buffer)).unwrap();
            }
            prop_assert!(actual == expected[start as usize..end as usize]);
        }
    }
}
