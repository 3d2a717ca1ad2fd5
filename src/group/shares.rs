//! Gives all ranks the bytes of which each has a share.
//!
//! The tensors are thought of as lying end to end. Each round gathers the next block of every share in
//! one call, however many ranks and tensors there are, and the following block is read meanwhile.

use std::collections::BTreeMap;
use std::ops::Range;

use tensorferry_core::__private::{as_bytes, completion_on, copy_bytes, write_part};

use super::Message;
use super::agreement::{PIECE_ALIGNMENT, Peers, aligned_down};
use super::channel::Channel;
use super::message::Description;
use super::relay::place;
use crate::{Checkpoint, DType, Entry, MIB, ReadAt, Result, Tensor, TensorMut};

/// Nothing overlaps the reading of the first block, nor the sending of the last.
const LARGEST_BLOCK: u64 = 64 * MIB;

/// Where each tensor lies.
struct FlatLayout(Vec<Range<u64>>);

/// What a range of a layout has of one tensor.
struct Part {
    tensor: usize,
    bytes: Range<u64>,
    /// Where in the range.
    at: u64,
}

impl FlatLayout {
    fn of(sizes: impl Iterator<Item = u64>) -> Self {
        let place = |next: &mut u64, size: u64| {
            let start = std::mem::replace(next, (*next + size).next_multiple_of(PIECE_ALIGNMENT));
            Some(start..start + size)
        };
        Self(sizes.scan(0, place).collect())
    }

    /// Where this tensor starts, or else the last one ends.
    fn start_of(&self, tensor: usize) -> u64 {
        self.0[..tensor].last().map_or(0, |before| before.end.next_multiple_of(PIECE_ALIGNMENT))
    }

    fn parts(&self, range: Range<u64>) -> impl Iterator<Item = Part> {
        let first = self.0.partition_point(|place| place.end <= range.start);
        let places =
            (first..).zip(&self.0[first..]).take_while(move |(_, it)| it.start < range.end);
        let part = move |(tensor, place): (usize, &Range<u64>)| {
            let start = place.start.max(range.start);
            let bytes = start - place.start..place.end.min(range.end) - place.start;
            Part { tensor, bytes, at: start - range.start }
        };
        places.map(part).filter(|part| !part.bytes.is_empty())
    }
}

impl Channel {
    pub fn all_gather(&self, own: Message) -> Result<Vec<Message>> {
        let terms =
            self.begin(Peers::All, "an all_gather", own.describe(self.device()).map(Some))?;
        let blank = |it: Option<Description>| it.unwrap_or_default().blank(self.device());
        let all = terms.descriptions.into_iter().map(blank).collect::<Result<Vec<_>>>();
        let mut all = all.map_err(|error| self.fail(error))?;
        let rank = self.rank as usize;
        all[rank] = own;

        let with_rank =
            all.iter().enumerate().flat_map(|(of, it)| it.live().map(move |it| (of, it)));
        let tensors: Vec<_> = with_rank.collect();
        let layout = FlatLayout::of(tensors.iter().map(|(_, tensor)| tensor.byte_len()));
        let start = |rank| layout.start_of(tensors.partition_point(|&(of, _)| of < rank));
        let shares: Vec<_> = (0..all.len()).map(|rank| start(rank)..start(rank + 1)).collect();
        let targets = tensors.iter().map(|&(of, like)| {
            (of != rank).then(|| self.reserve(like.dtype(), like.shape())).transpose()
        });
        let fill = |range, block: &mut TensorMut| {
            layout.parts(range).try_for_each(|part| {
                let bytes = as_bytes(tensors[part.tensor].1)?.view_rows(part.bytes)?;
                copy_bytes(&bytes, block, part.at).wait()
            })
        };
        let mut taken =
            self.share(&layout, &shares, terms.piece, targets.collect(), fill)?.into_iter();
        let whole = |(of, it): (_, Message)| if of == rank { it } else { it.with_live(&mut taken) };
        Ok(all.into_iter().enumerate().map(whole).collect())
    }

    pub fn load(&self, checkpoint: &Checkpoint) -> Result<BTreeMap<String, Tensor>> {
        let fingerprint =
            checkpoint.check_complete().and_then(|()| checkpoint.fingerprint().wait());
        let (entries, places) = Entry::distinct(checkpoint.entries());
        let call = format!(
            "a load of {} tensors with the fingerprint {:08x}",
            entries.len(),
            fingerprint.clone().unwrap_or(0)
        );
        let terms = self.begin(Peers::All, &call, fingerprint.map(|_| None))?;

        let layout = FlatLayout::of(entries.iter().map(Entry::byte_len));
        let total = layout.start_of(entries.len());
        let each = total.div_ceil(self.size.into()).next_multiple_of(PIECE_ALIGNMENT);
        let start = |rank: u32| total.min(u64::from(rank) * each);
        let shares: Vec<_> = (0..self.size).map(|rank| start(rank)..start(rank + 1)).collect();
        let share = shares[self.rank as usize].clone();
        let own =
            layout.parts(share.clone()).map(|part| bytes_of(&entries[part.tensor], part.bytes));
        let own = own.collect::<Result<Vec<_>>>();
        let own = own.map(|own| Share::new(Entry::read_ahead(&own, self.device())));
        let fill = |range: Range<u64>, block: &mut TensorMut| {
            let own = own.as_ref().map_err(Clone::clone)?;
            own.write(range.start - share.start..range.end - share.start, block)
        };
        let targets = entries.iter().map(|entry| {
            let target = self.reserve(entry.dtype(), entry.shape())?;
            target.set_name(entry.name());
            Ok(Some(target))
        });
        let tensors = self.share(&layout, &shares, terms.piece, targets.collect(), fill)?;
        Ok(checkpoint.by_name(&tensors, &places))
    }

    /// Fills the targets. `fill` writes a range of this rank's share to the start of a block.
    fn share(
        &self,
        layout: &FlatLayout,
        shares: &[Range<u64>],
        piece: u64,
        targets: Result<Vec<Option<TensorMut>>>,
        fill: impl Fn(Range<u64>, &mut TensorMut) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let longest = shares.iter().map(|share| share.end - share.start).max().unwrap_or(0);
        let block = aligned_down((piece / u64::from(self.size)).min(LARGEST_BLOCK).min(longest));
        let of_round = |share: &Range<u64>, round: u64| {
            let start = share.end.min(share.start + round * block);
            start..share.end.min(start + block)
        };
        let read = |round| {
            let mut own = self.device().alloc(DType::U8, [block]).wait()?;
            fill(of_round(&shares[self.rank as usize], round), &mut own)?;
            let own = own.freeze();
            own.ready().wait().map(|()| own)
        };
        let mut buffer = Vec::new();
        let mut step = targets.and_then(|targets| Ok((targets, read(0)?)));
        for round in 0..longest.div_ceil(block) {
            let (mut targets, own) = self.confirm(Peers::All, step)?;
            let all = self.gather(Peers::All, &own).map_err(|error| self.fail(error))?;
            drop(own);
            step = read(round + 1).and_then(|next| {
                for (start, share) in (0..).step_by(block as usize).zip(shares) {
                    for Part { tensor, bytes, at } in layout.parts(of_round(share, round)) {
                        let Some(target) = &mut targets[tensor] else { continue };
                        let arrived = start + at..start + at + (bytes.end - bytes.start);
                        place(&all.view_rows(arrived)?, target, bytes.start, &mut buffer)?;
                    }
                }
                Ok((targets, next))
            });
        }
        let (targets, _) = self.confirm(Peers::All, step)?;
        Ok(targets.into_iter().flatten().map(TensorMut::freeze).collect())
    }
}

/// An entry for these bytes of another, which are whole elements.
fn bytes_of(entry: &Entry, bytes: Range<u64>) -> Result<Entry> {
    if bytes == (0..entry.byte_len()) {
        return Ok(entry.clone());
    }
    let count = entry.shape().element_count();
    let element = |byte: u64| count.min(byte * 8 / entry.dtype().bits());
    entry.reshape([count])?.slice(0, element(bytes.start)..element(bytes.end))
}

/// What this rank reads of a checkpoint, laid end to end.
struct Share {
    entries: Vec<Entry>,
    layout: FlatLayout,
}

impl Share {
    fn new(entries: Vec<Entry>) -> Self {
        Self { layout: FlatLayout::of(entries.iter().map(Entry::byte_len)), entries }
    }

    fn write(&self, range: Range<u64>, block: &mut TensorMut) -> Result<()> {
        if self.entries.iter().all(Entry::is_a_source) {
            let source = Block { share: self, start: range.start };
            let len = if range.is_empty() { 0 } else { block.byte_len() };
            return completion_on(&block.device().clone(), write_part(block, 0, len, &source))
                .wait();
        }
        let mut bytes = Vec::new();
        for part in self.layout.parts(range) {
            bytes.resize((part.bytes.end - part.bytes.start) as usize, 0);
            self.entries[part.tensor].read_bytes(part.bytes.start, &mut bytes).wait()?;
            block.write_bytes(part.at, &bytes).wait()?;
        }
        Ok(())
    }
}

/// A share from `start` on, with zeros between its entries and after them.
struct Block<'a> {
    share: &'a Share,
    start: u64,
}

impl ReadAt for Block<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let start = self.start + offset;
        let mut filled = 0;
        for Part { tensor, bytes, at } in
            self.share.layout.parts(start..start + buffer.len() as u64)
        {
            buffer[filled..at as usize].fill(0);
            filled = (at + bytes.end - bytes.start) as usize;
            self.share.entries[tensor].read_at(bytes.start, &mut buffer[at as usize..filled])?;
        }
        buffer[filled..].fill(0);
        Ok(())
    }
}
