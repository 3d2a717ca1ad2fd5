//! No pool at all: each block is an allocation of its own, so a memory checker sees its edges.

use std::sync::Arc;

use super::request::{Answer, Request};
use super::{Backing, Block, NoRoom, Pending};
use crate::backend::{Allocator, Region, Span};
use crate::order::{Fence, Fences};

pub(super) struct Unpooled {
    allocator: Arc<dyn Allocator>,
    request: Request,
    /// What `grow` made for the `take` that follows it, and what came back while a request was open.
    /// An operation that waits for its last block gives back its others, and must find them again.
    fresh: Vec<Span>,
    /// Freed blocks that queued work still uses.
    waiting: Vec<(Span, Fences)>,
    reserved: u64,
}

impl Unpooled {
    /// The built-in kernels read 16 bytes at a time.
    const ROUNDING: u64 = 16;

    pub fn new(allocator: Arc<dyn Allocator>) -> Self {
        let request = Request::default();
        Self { allocator, request, fresh: Vec::new(), waiting: Vec::new(), reserved: 0 }
    }

    fn add(&mut self, region: &Region, size: u64) {
        self.fresh.push(region.span().into_part(0, size));
        self.reserved += size;
    }
}

impl Backing for Unpooled {
    fn take(&mut self, size: u64) -> Option<(Block, Fences)> {
        let span = self.fresh.swap_remove(self.fresh.iter().position(|span| span.size() == size)?);
        Some((
            Block { span, node: super::NodeId::MIN, dedicated: true, is_anchored: false },
            Fences::default(),
        ))
    }

    fn give(&mut self, block: Block, uses: Fences) {
        if uses.is_empty() && self.request.is_open() {
            self.fresh.push(block.span);
        } else if uses.is_empty() || self.allocator.tolerates_early_free() {
            self.reserved -= block.span.size();
        } else {
            self.waiting.push((block.span, uses));
        }
    }

    fn grow(&mut self, size: u64, limit: u64, pending: Pending<'_>) -> Result<(), NoRoom> {
        match self.request.answer()? {
            Some(Answer::Granted(region)) if region.size() == size => {
                self.add(&region, size);
                return Ok(());
            }
            Some(Answer::Refused { size: refused, error }) if refused <= size => {
                return Err(NoRoom::refused(error, self.trim(pending)));
            }
            _ => {}
        }
        let held_up = self.trim(pending);
        if size > limit.saturating_sub(self.reserved) {
            return Err(held_up.map_or(NoRoom::Full, NoRoom::Until));
        }
        match self.request.make(&*self.allocator, size) {
            Err(NoRoom::Refused(error)) => Err(NoRoom::refused(error, held_up)),
            region => region.map(|region| self.add(&region, size)),
        }
    }

    fn collect(&mut self, pending: Pending<'_>) {
        let ended = self.waiting.extract_if(.., |(_, uses)| pending(uses).is_none());
        self.reserved -= ended.map(|(span, _)| span.size()).sum::<u64>();
    }

    fn trim(&mut self, pending: Pending<'_>) -> Option<Fence> {
        self.request.withdraw();
        self.reserved -= self.fresh.drain(..).map(|span| span.size()).sum::<u64>();
        self.collect(pending);
        self.waiting
            .first()
            .and_then(|(_, uses)| uses.iter().next().map(|any| pending(uses).unwrap_or(any)))
    }

    fn reserved(&self) -> u64 {
        self.reserved + self.request.size()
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
