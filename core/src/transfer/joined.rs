//! Many small tensors as the source of one upload.

use std::ops::Range;

use super::room::Runs;
use super::source::{Input, ReadAt};
use crate::backend::Span;
use crate::error::Result;
use crate::memory::rounded;
use crate::units::MIB;

/// The members' bytes, each at the start of its rounded place.
pub(crate) struct Joined<'a> {
    /// Each with its size, and where its place ends.
    members: Vec<(Input<'a>, u64, u64)>,
    pub(super) runs: Runs,
}

impl<'a> Joined<'a> {
    pub fn with_capacity(members: usize) -> Self {
        Self { members: Vec::with_capacity(members), runs: Runs::default() }
    }

    /// How many of the tensors with these sizes travel together, from the first on. That bounds the
    /// time for which they have the table's lock, and keeps their lists in the cache.
    pub fn count(sizes: impl IntoIterator<Item = u64>) -> usize {
        let mut bytes = 0;
        let has_room = |size: &u64| {
            bytes += size;
            bytes - size < 64 * MIB
        };
        sizes.into_iter().take(4096).take_while(has_room).count()
    }

    /// Adds `size` bytes of `input`, for `block`.
    pub fn push(&mut self, input: Input<'a>, size: u64, block: &Span) {
        self.runs.push(block, rounded(size).min(block.size()));
        self.members.push((input, size, self.runs.len()));
    }

    pub fn len(&self) -> u64 {
        self.runs.len()
    }

    /// How many members lie wholly within the first `bytes`.
    pub fn whole(&self, bytes: u64) -> usize {
        self.members.partition_point(|&(.., end)| end <= bytes)
    }

    pub(super) fn bytes(&self, members: Range<usize>) -> u64 {
        self.members[members].iter().map(|&(_, size, _)| size).sum()
    }
}

impl ReadAt for Joined<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let first = self.whole(offset);
        let end = offset + buffer.len() as u64;
        let mut start = first.checked_sub(1).map_or(0, |before| self.members[before].2);
        for &(input, size, next) in &self.members[first..] {
            let from = start.max(offset);
            let to = end.min(start + size);
            if from < to {
                let part = &mut buffer[(from - offset) as usize..(to - offset) as usize];
                input.read_at(from - start, part)?;
            }
            start = next;
            if start >= end {
                break;
            }
        }
        Ok(())
    }
}
