//! The record of the card's allocations, and of the parts of them that are in use.

use std::collections::BTreeMap;
use std::ops::Range;

use tensorferry_core::ByteSize;
use tensorferry_core::backend::MemoryKind;

use super::accesses::overlap;

/// Ranges that do not overlap, as their ends by their starts.
#[derive(Default)]
pub(super) struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    /// `false` if it overlaps one.
    pub fn insert(&mut self, range: &Range<u64>) -> bool {
        let last = self.0.range(..range.end).next_back();
        let is_free = last.is_none_or(|(_, &end)| end <= range.start);
        is_free && self.0.insert(range.start, range.end).is_none()
    }

    /// `false` if it is not one of them.
    pub fn remove(&mut self, range: &Range<u64>) -> bool {
        self.0.get(&range.start) == Some(&range.end) && self.0.remove(&range.start).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.0.iter().map(|(&start, &end)| start..end)
    }

    /// The first part of `range` that none of them covers.
    fn gap_in(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let mut start = range.start;
        while let Some((_, &end)) =
            self.0.range(..=start).next_back().filter(|last| *last.1 > start)
        {
            start = end;
            if start >= range.end {
                return None;
            }
        }
        let next = self.0.range(start..).next().map_or(range.end, |(&next, _)| next);
        Some(start..next.min(range.end))
    }
}

pub(super) struct Allocation {
    number: u64,
    kind: String,
    pub addresses: Range<u64>,
    /// The pages with memory behind them, if it is a range of addresses.
    pub mapped: Option<Ranges>,
    /// The blocks that tensors have, once a pool has cut it up.
    pub blocks: Option<Ranges>,
    /// The latest parts that were freed, each with the number of the last operation before that.
    pub freed: Vec<(Range<u64>, u64)>,
}

impl Allocation {
    const FREES_KEPT: usize = 64;

    pub fn note_freed(&mut self, addresses: Range<u64>, after_operation: u64) {
        if self.freed.len() == Self::FREES_KEPT {
            self.freed.remove(0);
        }
        self.freed.push((addresses, after_operation));
    }

    /// How `addresses` came to be free.
    pub fn fate_of(&self, addresses: &Range<u64>) -> String {
        match self.freed.iter().rev().find(|(freed, _)| overlap(freed, addresses).is_some()) {
            Some((_, operation)) => format!("were freed after operation {operation}"),
            None => "are not allocated".into(),
        }
    }
}

pub(super) struct Heap {
    pub capacity: u64,
    pub in_use: u64,
    made: u64,
    allocations: BTreeMap<u64, Allocation>,
}

impl Heap {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, in_use: 0, made: 0, allocations: BTreeMap::new() }
    }

    pub fn add(&mut self, kind: Option<MemoryKind>, addresses: Range<u64>, mapped: Option<Ranges>) {
        self.made += 1;
        let kind = kind.map_or("host".into(), |kind| kind.to_string());
        let number = self.made;
        let start = addresses.start;
        let freed = Vec::new();
        self.allocations
            .insert(start, Allocation { number, kind, addresses, mapped, blocks: None, freed });
    }

    pub fn remove(&mut self, start: u64) -> Option<Allocation> {
        self.allocations.remove(&start)
    }

    fn find(&self, address: u64) -> Option<&Allocation> {
        let (_, allocation) = self.allocations.range(..=address).next_back()?;
        allocation.addresses.contains(&address).then_some(allocation)
    }

    /// For an address in a region that is alive.
    pub fn at(&mut self, address: u64) -> &mut Allocation {
        let found = self.allocations.range_mut(..=address).next_back();
        found.expect("a region's allocation is recorded until it is dropped").1
    }

    /// Describes the first of `addresses` that no tensor has, or that have no memory.
    pub fn freed_part(&self, addresses: &Range<u64>) -> Option<String> {
        let allocation = self.find(addresses.start)?;
        let mut in_use = allocation.blocks.iter().chain(&allocation.mapped);
        let gap = in_use.find_map(|ranges| ranges.gap_in(addresses))?;
        Some(format!("{}, which {}", self.describe(&gap), allocation.fate_of(&gap)))
    }

    /// Names bytes without their addresses, which differ from run to run.
    pub fn describe(&self, addresses: &Range<u64>) -> String {
        let size = addresses.end - addresses.start;
        let Some(Allocation { number, kind, addresses: whole, .. }) = self.find(addresses.start)
        else {
            return format!("{size} bytes of foreign memory");
        };
        let start = addresses.start - whole.start;
        format!("bytes {start}..{} of {kind} allocation {number}", start + size)
    }

    pub fn describe_all(&self) -> Vec<String> {
        let mut all: Vec<_> = self.allocations.values().collect();
        all.sort_by_key(|allocation| allocation.number);
        let describe = |Allocation { number, kind, addresses, blocks, .. }: &Allocation| {
            let tensors = blocks.as_ref().map_or(0, |blocks| blocks.iter().count());
            let size = ByteSize(addresses.end - addresses.start);
            format!("{kind} allocation {number} ({size}, tensors in it: {tensors})")
        };
        all.into_iter().map(describe).collect()
    }
}
