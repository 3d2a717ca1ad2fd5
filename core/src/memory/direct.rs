//! No pool at all: each block is an allocation of its own, so a memory checker sees its edges.

use std::sync::Arc;

use super::{Backing, Block, NoRoom, Pending};
use crate::backend::{Allocator, Span};
use crate::order::{Fence, Fences};

pub(super) struct Unpooled {
    allocator: Arc<dyn Allocator>,
    /// What `grow` made for the `take` that follows it.
    fresh: Option<Span>,
    /// Freed blocks that queued work still uses.
    waiting: Vec<(Span, Fences)>,
    reserved: u64,
}

impl Unpooled {
    /// The built-in kernels read 16 bytes at a time.
    const ROUNDING: u64 = 16;

    pub fn new(allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator, fresh: None, waiting: Vec::new(), reserved: 0 }
    }
}

impl Backing for Unpooled {
    fn take(&mut self, _size: u64) -> Option<(Block, Fences)> {
        self.fresh.take().map(|span| (Block { span, node: 0, dedicated: true }, Fences::default()))
    }

    fn give(&mut self, block: Block, uses: Fences) {
        if uses.is_empty() || self.allocator.tolerates_early_free() {
            self.reserved -= block.span.size();
        } else {
            self.waiting.push((block.span, uses));
        }
    }

    fn grow(&mut self, size: u64, limit: u64, pending: Pending<'_>) -> Result<(), NoRoom> {
        let held_up = self.trim(pending);
        if size > limit.saturating_sub(self.reserved) {
            return Err(held_up.map_or(NoRoom::Full, NoRoom::Until));
        }
        let region = self.allocator.allocate(size);
        let region =
            region.map_err(|error| held_up.map_or(NoRoom::Refused(error), NoRoom::Until))?;
        self.fresh = Some(region.span().into_part(0, size));
        self.reserved += size;
        Ok(())
    }

    fn trim(&mut self, pending: Pending<'_>) -> Option<Fence> {
        let ended = self.waiting.extract_if(.., |(_, uses)| pending(uses).is_none());
        self.reserved -= ended.map(|(span, _)| span.size()).sum::<u64>();
        self.waiting
            .first()
            .and_then(|(_, uses)| uses.iter().next().map(|any| pending(uses).unwrap_or(any)))
    }

    fn reserved(&self) -> u64 {
        self.reserved
    }

    fn unit(&self) -> u64 {
        Self::ROUNDING
    }

    fn rounding(&self) -> u64 {
        Self::ROUNDING
    }

    fn caches(&self) -> bool {
        false
    }
}
