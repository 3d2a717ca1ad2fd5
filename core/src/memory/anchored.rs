//! Memory for tensors that keep their address while they are off the device.
//!
//! Each has an *anchor*: a range of addresses that stays its own. Pages are mapped behind it while it is
//! on the device. Neighbours share the pages at their ends, so together they waste none. Those below a page
//! lie apart from the others, or each could need a whole page while its neighbours are away.

use std::collections::BTreeMap;
use std::ops::Range;

use slab::Slab;

use super::free_list::{id_of, key};
use super::{Block, FreeList, NodeId, Pending, rounded};
use crate::backend::{AddressSpace, Allocator, Region};
use crate::error::{Error, ErrorKind, Result};
use crate::order::{Fence, Fences};
use crate::units::{ByteSize, GIB};

/// The addresses for large anchors, and as many for small ones. Anchors last while their tensors are on
/// the disk too, so no budget bounds them.
const ADDRESSES: u64 = 1024 * GIB;

pub(super) struct Anchored {
    space: Box<dyn AddressSpace>,
    region: Region,
    page_size: u64,
    /// The addresses of large anchors, and those of small ones.
    ranges: [FreeList; 2],
    anchors: Slab<Anchor>,
    /// The mapped pages, by number.
    pages: BTreeMap<u64, Page>,
    idle_pages: usize,
}

struct Anchor {
    range: usize,
    node: NodeId,
    /// Its block is yet to be given back, although its tensor may have let go of that.
    is_taken: bool,
    /// It goes with that block.
    is_removed: bool,
}

#[derive(Default)]
struct Page {
    blocks: u32,
    /// The work that may still use the blocks that have left it.
    uses: Fences,
}

impl Anchored {
    pub fn new(allocator: &dyn Allocator) -> Result<Self> {
        let space = allocator.reserve(2 * ADDRESSES)?;
        let range = || {
            let mut range = FreeList::default();
            let whole = range.add_region(0, ADDRESSES);
            range.give(whole, Fences::default());
            range
        };
        Ok(Self {
            region: space.region(),
            space,
            page_size: allocator.page_size().expect("an allocator that reserves has pages"),
            ranges: [range(), range()],
            anchors: Slab::new(),
            pages: BTreeMap::new(),
            idle_pages: 0,
        })
    }

    /// Refuses one whose pages would exceed `budget`.
    pub fn add_anchor(&mut self, size: u64, budget: u64) -> Result<NodeId> {
        let refusal = |why: String| {
            let message = format!("{} cannot keep an address: {why}", ByteSize(size));
            Error::new(ErrorKind::NeverFits, message)
        };
        let size = rounded(size);
        let range = usize::from(size < self.page_size);
        let (node, _) = self.ranges[range]
            .take(size)
            .ok_or_else(|| refusal(format!("the limit is {} in all", ByteSize(ADDRESSES))))?;
        let anchor = Anchor { range, node, is_taken: false, is_removed: false };
        let pages = self.pages_under(self.offset(&anchor), size);
        let mapped = (pages.end - pages.start) * self.page_size;
        if mapped > budget {
            self.ranges[range].give(node, Fences::default());
            let [mapped, budget] = [mapped, budget].map(ByteSize);
            return Err(refusal(format!("its pages would take {mapped} of a budget of {budget}")));
        }
        Ok(id_of(self.anchors.insert(anchor)))
    }

    pub fn remove_anchor(&mut self, anchor: NodeId) {
        if self.is_taken(anchor) {
            self.anchors[key(anchor)].is_removed = true;
        } else {
            let Anchor { range, node, .. } = self.anchors.remove(key(anchor));
            self.ranges[range].give(node, Fences::default());
        }
    }

    /// Until its last block is back, nobody knows what work still uses its pages.
    pub fn is_taken(&self, anchor: NodeId) -> bool {
        self.anchors[key(anchor)].is_taken
    }

    pub fn reserved(&self) -> u64 {
        self.pages.len() as u64 * self.page_size
    }

    /// The bytes that [`take`](Self::take) would map.
    pub fn unmapped(&self, anchor: NodeId) -> u64 {
        let anchor = &self.anchors[key(anchor)];
        let size = self.ranges[anchor.range][anchor.node].size;
        let pages = self.pages_under(self.offset(anchor), size);
        (pages.end - pages.start - self.pages.range(pages).count() as u64) * self.page_size
    }

    /// The anchor's block, with the earlier uses of its pages. After a failure, the new ones are idle.
    pub fn take(&mut self, anchor: NodeId, size: u64) -> Result<(Block, Fences)> {
        let offset = self.offset(&self.anchors[key(anchor)]);
        for number in self.pages_under(offset, size) {
            if !self.pages.contains_key(&number) {
                self.space.map(number * self.page_size, self.page_size)?;
                self.pages.insert(number, Page::default());
                self.idle_pages += 1;
            }
        }
        let mut uses = Fences::default();
        for (_, page) in self.pages.range_mut(self.pages_under(offset, size)) {
            self.idle_pages -= usize::from(page.blocks == 0);
            page.blocks += 1;
            uses.merge(&page.uses);
        }
        self.anchors[key(anchor)].is_taken = true;
        let span = self.region.span().into_part(offset, size);
        Ok((Block { span, node: anchor, dedicated: true, is_anchored: true }, uses))
    }

    pub fn give(&mut self, block: &Block, uses: &Fences) {
        let pages = self.pages_under(block.span.offset(), block.span.size());
        for (_, page) in self.pages.range_mut(pages) {
            page.blocks -= 1;
            self.idle_pages += usize::from(page.blocks == 0);
            page.uses.merge(uses);
        }
        let anchor = &mut self.anchors[key(block.node)];
        anchor.is_taken = false;
        if anchor.is_removed {
            self.remove_anchor(block.node);
        }
    }

    pub fn has_idle_pages(&self) -> bool {
        self.idle_pages > 0
    }

    /// Unmaps the pages that no block lies in, and names what holds up the rest of those.
    pub fn trim(&mut self, pending: Pending<'_>) -> Option<Fence> {
        let mut held_up = None;
        if self.has_idle_pages() {
            self.pages.retain(|&number, page| {
                if page.blocks > 0 {
                    return true;
                } else if let Some(fence) = pending(&page.uses) {
                    held_up = held_up.or(Some(fence));
                    return true;
                }
                // SAFETY: `take` mapped it, no block lies in it, and its last uses have ended.
                unsafe { self.space.unmap(number * self.page_size, self.page_size) };
                self.idle_pages -= 1;
                false
            });
        }
        held_up
    }

    fn offset(&self, anchor: &Anchor) -> u64 {
        anchor.range as u64 * ADDRESSES + self.ranges[anchor.range][anchor.node].offset
    }

    fn pages_under(&self, offset: u64, size: u64) -> Range<u64> {
        offset / self.page_size..(offset + size).div_ceil(self.page_size)
    }
}
