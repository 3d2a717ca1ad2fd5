//! Tensors in memory that is not the pool's, foreign or unified. They are never evicted.

use std::sync::Arc;

use super::pins::Pinned;
use super::placement::Obstacle;
use super::table::{Entry, Memory, Resident, Table};
use super::{Access, Storage, Swap};
use crate::backend::{Advice, Span};
use crate::error::{Error, ErrorKind, Result, Shortage};
use crate::order::{Fences, Operation};

/// A part of the budget that is set aside for memory outside the pool, until this is dropped.
pub(crate) struct Charge {
    swap: Arc<Swap>,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut table = self.swap.lock();
        table.pool.charged -= self.bytes;
        table.announce_release();
    }
}

pub(super) struct Fixed {
    pub span: Span,
    /// After the span, so that the budget is given back once the memory is.
    _charge: Option<Charge>,
}

impl Swap {
    /// Sets `bytes` of the budget aside, and evicts what stands in the way.
    pub async fn charge(self: &Arc<Self>, bytes: u64) -> Result<Charge> {
        loop {
            let mut victims = Vec::new();
            let attempt = self.lock().try_charge(bytes, &mut victims);
            let evictions = self.start_evictions(victims);
            match attempt? {
                Ok(()) => return Ok(Charge { swap: self.clone(), bytes }),
                Err(obstacle) => self.overcome(obstacle, evictions).await?,
            }
        }
    }

    /// Drops fixed memory once the device has left it. That runs the user's deleter.
    pub(super) fn retire(self: &Arc<Self>, fixed: Fixed, uses: Fences) {
        let (swap, is_idle) = (self.clone(), self.link.streams.first_pending(&uses).is_none());
        let end = move |swap: &Arc<Swap>| {
            drop(fixed);
            let mut table = swap.lock();
            table.retiring -= 1;
            table.announce_release();
        };
        if is_idle {
            return end(self);
        }
        self.tasks.spawn(async move {
            while let Some(fence) = swap.link.streams.first_pending(&uses) {
                swap.link.streams.wait(fence).await;
            }
            end(&swap);
            Ok(())
        });
    }
}

impl Table {
    fn try_charge(
        &mut self,
        bytes: u64,
        victims: &mut Vec<Pinned>,
    ) -> Result<Result<(), Obstacle>> {
        if bytes > (self.pool.budget - self.pool.charged).saturating_sub(self.totals.leased) {
            return self.wait_or_refuse(bytes, None);
        }
        while !self.pool.try_charge(bytes) {
            let held_up = self.pool.trim(&self.streams);
            if self.pool.try_charge(bytes) {
                break;
            }
            match self.oldest().filter(|_| held_up.is_none() && self.totals.leaving < bytes) {
                Some(oldest) => self.evict(oldest, victims),
                None => return self.wait_or_refuse(bytes, held_up.map(Obstacle::Fence)),
            }
        }
        Ok(Ok(()))
    }

    fn wait_or_refuse(
        &self,
        bytes: u64,
        obstacle: Option<Obstacle>,
    ) -> Result<Result<(), Obstacle>> {
        let shortage = Shortage { requested: bytes, capacity: self.pool.budget, ..self.shortage() };
        if bytes > shortage.capacity {
            return Err(Error::short_of(
                ErrorKind::NeverFits,
                "this can never fit the device's budget",
                shortage,
            ));
        }
        let passing =
            (self.totals.pins > 0 || self.retiring > 0).then_some(Obstacle::Pins(self.epoch));
        let full = || {
            Error::short_of(
                ErrorKind::FullNow,
                "the device is full now, until leases end",
                shortage,
            )
        };
        obstacle.or(passing).map(Err).ok_or_else(full)
    }
}

impl Storage {
    /// `span` covers `size` bytes and their padding, and holds the value already.
    pub fn fixed(swap: &Arc<Swap>, size: u64, span: Span, charge: Option<Charge>) -> Self {
        let memory = Memory::Fixed(Fixed { span, _charge: charge });
        let resident = Resident { memory, uses: Fences::default(), written: None };
        Self { swap: swap.clone(), size, id: swap.lock().insert(Entry::fixed(size, resident)) }
    }

    /// Waits until the device has left the memory, and returns it. The caller keeps writers away,
    /// and with `Access::Update` everyone else too.
    pub async fn settle(&self, access: Access) -> Result<Option<Span>> {
        let streams = &self.swap.link.streams;
        loop {
            let mut pins = self.swap.acquire(&[(self, access)], streams.compute).await?;
            let Some(item) = pins.items.first_mut() else { return Ok(None) };
            let written =
                item.written.iter().map(|work| work.fence()).find(|&fence| !streams.query(fence));
            let used = || streams.first_pending(&item.uses).filter(|_| access != Access::Read);
            if let Some(fence) = written.or_else(used) {
                drop(pins);
                streams.wait(fence).await;
                continue;
            }
            item.written.iter().try_for_each(|work| work.check())?;
            if access != Access::Read {
                item.record_write(None);
            }
            return Ok(Some(item.block.part(0, self.size)));
        }
    }

    pub async fn advise(&self, advice: Advice) -> Result<()> {
        let stream = self.swap.link.streams.compute;
        let mut pins = self.swap.acquire(&[(self, Access::Read)], stream).await?;
        let Some(span) = pins.block(self).cloned() else { return Ok(()) };
        // SAFETY: the caller has checked that the block is unified, and it is pinned.
        pins.submit(stream, Operation::default(), |stream| unsafe { stream.advise(&span, advice) })
            .check()
    }
}
