//! Tensors in memory that is not the pool's, foreign or unified. They are never evicted.

use std::sync::Arc;

use super::entry::{Memory, Resident};
use super::placement::Obstacle;
use super::saving::Departure;
use super::table::Table;
use super::{Access, Storage, Swap};
use crate::backend::{Advice, Span};
use crate::error::{ErrorKind, Result};
use crate::order::{Fences, Operation, threads};
use crate::shape::Layout;
use crate::trace::Label;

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
    charge: Option<Charge>,
}

impl Fixed {
    pub fn is_charged(&self) -> bool {
        self.charge.is_some()
    }
}

impl Swap {
    /// Sets `bytes` of the budget aside, and evicts what stands in the way.
    pub async fn charge(self: &Arc<Self>, bytes: u64) -> Result<Charge> {
        self.find_room(|table, victims| table.try_charge(bytes, victims)).await?;
        Ok(Charge { swap: self.clone(), bytes })
    }

    /// Drops fixed memory once the device has left it. That runs the user's deleter.
    pub(super) fn retire(self: &Arc<Self>, fixed: Fixed, uses: Fences) {
        let is_idle = self.link.streams.first_pending(&uses).is_none();
        let swap = self.clone();
        let ended = async move {
            while let Some(fence) = swap.link.streams.first_pending(&uses) {
                swap.link.streams.wait(fence).await;
            }
        };
        if !fixed.is_charged() {
            if !(is_idle && threads::is_outside()) {
                self.tasks.drop_after(ended, fixed);
            }
            return;
        }
        let swap = self.clone();
        let end = move || {
            drop(fixed);
            let mut table = swap.lock();
            table.retiring -= 1;
            table.announce_release();
        };
        if is_idle {
            return end();
        }
        self.tasks.spawn(async move {
            ended.await;
            end();
            Ok(())
        });
    }
}

impl Table {
    fn try_charge(
        &mut self,
        bytes: u64,
        victims: &mut Vec<Departure>,
    ) -> Result<Result<(), Obstacle>> {
        let budget = self.pool.budget();
        if bytes > budget {
            let cause = "this can never fit the device's budget";
            return Err(self.short_of(ErrorKind::NeverFits, cause, bytes, budget));
        }
        let left = (budget - bytes).checked_sub(self.pool.charged);
        let obstacle = match left.filter(|&left| left >= self.totals.leased) {
            Some(left) => self.shrink_to(left, "unified memory", victims).err().flatten(),
            None => self.passing_obstacle(),
        };
        if self.pool.try_charge(bytes) {
            return Ok(Ok(()));
        }
        let cause = "the device is full now, until leases end";
        obstacle.map(Err).ok_or_else(|| self.short_of(ErrorKind::FullNow, cause, bytes, budget))
    }
}

impl Storage {
    /// `span` covers the tensor's bytes and their padding, and holds the value already.
    pub fn fixed(swap: &Arc<Swap>, layout: &Layout, span: Span, charge: Option<Charge>) -> Self {
        let (storage, memory) = (Self::blank(swap, layout), Memory::Fixed(Fixed { span, charge }));
        let resident = Resident { memory, uses: Fences::default(), written: None };
        swap.lock().update(storage.key.id, |entry| {
            (entry.resident, entry.blank) = (Some(resident), false)
        });
        storage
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
        pins.submit(stream, Operation::new(Label::copy("advise", self.size)), |stream| unsafe {
            stream.advise(&span, advice)
        })
        .check()
    }
}
