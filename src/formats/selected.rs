//! Content that is sliced, permuted, cast or concatenated from other content, in bounded memory.

use std::ops::Range;
use std::sync::Arc;

use futures_lite::future::yield_now;
use tensorferry_core::__private::Plan;

use super::content::{Buffered, Content, Cursor, PIECE, Reach};
use super::room;
use crate::backend::{BoxFuture, StridedCopy};
use crate::{KIB, MIB, ReadAt, Result};

const LEAST_SLAB: u64 = 256 * MIB;
/// The slabs of a huge array grow, since each may cost a pass over the file.
const MOST_SLABS: u64 = 16;
const WINDOW: u64 = MIB;
/// Fetching a gap this small is cheaper than another request.
const REMOTE_GAP: u64 = 256 * KIB;

/// A plan, and its sources. Each of those starts at an offset in its content.
#[derive(Clone)]
pub(super) struct Selected {
    pub plan: Plan,
    pub sources: Vec<(Content, u64)>,
}

impl Selected {
    /// Content that has its bytes, and where they start there.
    pub fn content(&self) -> (Content, u64) {
        let plan = self.plan.in_whole_bytes();
        if let Some((source, start)) = plan.as_range() {
            let (content, offset) = &self.sources[source];
            return (content.clone(), offset + start);
        }
        let is_direct = |(content, _): &(Content, u64)| matches!(content, Content::Direct(_));
        let is_direct = self.sources.iter().all(is_direct) && !plan.is_scattered();
        let whole = Arc::new(Self { plan, sources: self.sources.clone() });
        (if is_direct { Content::Direct(whole) } else { Content::Buffered(whole) }, 0)
    }
}

impl ReadAt for Selected {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.plan.read_at(offset, buffer, |source, copy, dst| match &self.sources[source] {
            (Content::Direct(source), start) => {
                copy.run_from(|at, window| source.read_at(start + at, window), dst)
            }
            (Content::Buffered(_), _) => unreachable!("then it is buffered too"),
        })
    }
}

impl Buffered for Selected {
    fn cursor(self: Arc<Self>, end: u64) -> Box<dyn Cursor> {
        let cursors = self.sources.iter().map(|(content, _)| content.cursor(u64::MAX)).collect();
        let size = self.plan.shape().byte_len_as(self.plan.dtype());
        // Going back in what is inflated means starting anew.
        let is_decoded = |it: &Content| !it.is_seekable() && it.reach() == Reach::Local;
        let goes_back = self.plan.sources_out_of_order().any(|it| is_decoded(&self.sources[it].0));
        let slab_size =
            (goes_back || self.plan.is_scattered()).then_some(LEAST_SLAB.max(size / MOST_SLABS));
        let reader = Reader { selected: self, cursors, window: Vec::new() };
        Box::new(Selecting { reader, end: end.min(size), slab_size, held: 0..0, slab: Vec::new() })
    }

    fn reach(&self) -> Reach {
        self.sources.iter().map(|(content, _)| content.reach()).max().unwrap_or(Reach::Local)
    }

    fn is_seekable(&self) -> bool {
        self.sources.iter().all(|(content, _)| content.is_seekable()) && !self.plan.is_scattered()
    }
}

/// Each row of a transposition is spread over the whole file. So one pass forwards gathers a slab of
/// many rows, and reads are served from that.
struct Selecting {
    reader: Reader,
    end: u64,
    slab_size: Option<u64>,
    /// The bytes that `slab` has.
    held: Range<u64>,
    slab: Vec<u8>,
}

impl Cursor for Selecting {
    fn read<'a>(&'a mut self, mut at: u64, mut buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let Some(slab_size) = self.slab_size else { return self.reader.fill(at, buffer).await };
            while !buffer.is_empty() {
                if !self.held.contains(&at) {
                    self.held = 0..0;
                    let len = self.reader.selected.plan.first_slab(at..self.end, slab_size);
                    self.reader.fill(at, room(&mut self.slab, len)?).await?;
                    self.held = at..at + len;
                }
                let len = (self.held.end - at).min(buffer.len() as u64) as usize;
                let filled = buffer.split_off_mut(..len).expect("it has as many");
                filled.copy_from_slice(&self.slab[(at - self.held.start) as usize..][..len]);
                at += len as u64;
            }
            Ok(())
        })
    }

    fn verify(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            for cursor in &mut self.reader.cursors {
                cursor.verify().await?;
            }
            Ok(())
        })
    }
}

struct Reader {
    selected: Arc<Selected>,
    cursors: Vec<Box<dyn Cursor>>,
    window: Vec<u8>,
}

impl Reader {
    async fn fill(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let Selected { plan, sources } = &*self.selected;
        for (source, copy) in plan.copies(offset..offset + buffer.len() as u64) {
            let (content, start) = &sources[source];
            let cursor = &mut self.cursors[source];
            let windows = match content.reach() {
                Reach::Local => copy.windows(0, StridedCopy::SMALL_GAP, WINDOW),
                _ => copy.windows(0, REMOTE_GAP, (buffer.len() as u64).clamp(WINDOW, PIECE)),
            };
            for (range, copy) in windows {
                if let Some(run) = copy.as_run() {
                    cursor.read(start + range.start, &mut buffer[run]).await?;
                } else {
                    let window = room(&mut self.window, range.end - range.start)?;
                    cursor.read(start + range.start, window).await?;
                    copy.run_on_host(window, buffer);
                }
                yield_now().await;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use proptest::prelude::*;

    use super::*;
    use crate::formats::blob::Blob;
    use crate::{DType, Shape};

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
            1 => (200..700u64, 2..40u64, 1..8u64).prop_map(|(a, b, c)| vec![a, b, c]).prop_shuffle(),
        ]
    }

    proptest! {
        #[test]
        fn any_range_in_fortran_order_is_right_with_any_slab_and_piece(
            dims in dims(),
            dtype in prop::sample::select(vec![DType::U8, DType::F16, DType::F32, DType::F64, DType::C128]),
            [slab, piece, from, to] in [0.0..1.0f64, 0.0..1.0, 0.0..1.0, 0.0..1.0],
            seed: u64,
        ) {
            let stored = Shape::new(&dims.iter().copied().rev().collect::<Vec<_>>()).unwrap();
            let width = dtype.bits() / 8;
            let share = |share: f64| (share * (stored.element_count() + 1) as f64) as u64 * width;
            let mut file = vec![0; 3 + stored.byte_len_as(dtype) as usize];
            fastrand::Rng::with_seed(seed).fill(&mut file);
            let expected = by_definition(&dims, width as usize, &file[3..]);

            let content = Content::Direct(Blob::in_memory("".into(), file).bytes);
            let axes: Vec<_> = (0..dims.len()).rev().collect();
            let plan = Plan::new(dtype, &stored).permute(&axes).unwrap();
            let cursors = vec![content.cursor(u64::MAX)];
            let selected = Arc::new(Selected { plan, sources: vec![(content, 3)] });
            let reader = Reader { selected, cursors, window: Vec::new() };
            let start = share(from.min(to));
            let end = share(from.max(to));
            let slab_size = Some(width + share(slab.powi(4)));
            let mut cursor = Selecting { reader, end, slab_size, held: 0..0, slab: Vec::new() };
            let mut actual = vec![0; (end - start) as usize];
            let piece = (width + share(piece.powi(4))) as usize;
            for (offset, buffer) in (start..).step_by(piece).zip(actual.chunks_mut(piece)) {
                block_on(cursor.read(offset, buffer)).unwrap();
            }
            prop_assert!(actual == expected[start as usize..end as usize]);
        }
    }
}
