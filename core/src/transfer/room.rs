//! Where an upload's bytes go.

use std::ops::Range;

use crate::backend::{Piece, Span};

#[derive(Clone, Copy)]
pub(crate) enum Room<'a> {
    /// It starts aligned, and may be written up to the next aligned length.
    Whole(&'a Span),
    Scattered(&'a Runs),
}

/// Blocks that take an upload's bytes one after another. Neighbours are joined.
#[derive(Default)]
pub(crate) struct Runs(Vec<(u64, Span)>);

impl Runs {
    pub fn len(&self) -> u64 {
        self.0.last().map_or(0, |(start, span)| start + span.size())
    }

    /// Adds the first `size` bytes of `block`.
    pub fn push(&mut self, block: &Span, size: u64) {
        let start = self.len();
        match self.0.last_mut() {
            Some((_, last)) if last.is_followed_by(block) => last.lengthen(size),
            _ => self.0.push((start, block.part(0, size))),
        }
    }
}

impl Room<'_> {
    /// The spans that take `range`, each with where it starts in the upload.
    pub(super) fn parts(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Span)> + '_ {
        let (whole, runs) = match *self {
            Self::Whole(span) => (Some((0, span)), [].as_slice()),
            Self::Scattered(Runs(runs)) => (
                None,
                &runs[runs.partition_point(|(start, span)| start + span.size() <= range.start)..],
            ),
        };
        let all = whole.into_iter().chain(runs.iter().map(|(start, span)| (*start, span)));
        all.take_while(move |&(start, _)| start < range.end).map(move |(start, span)| {
            let from = start.max(range.start);
            let to = range.end.min(start + span.size());
            (from, span.part(from - start, to - from))
        })
    }

    /// The copies that bring `host`, which holds the upload's bytes from `start` on, into place.
    pub(super) fn pieces(&self, host: &Span, start: u64) -> Vec<Piece> {
        let piece = |(at, device): (u64, Span)| Piece {
            host: host.part(at - start, device.size()),
            device,
        };
        self.parts(start..start + host.size()).map(piece).collect()
    }

    pub(super) fn is_on_host(&self) -> bool {
        self.parts(0..u64::MAX).all(|(_, span)| span.host_pointer().is_some())
    }
}
