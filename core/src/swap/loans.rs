//! Orders work that others queue on a tensor's memory.

use super::pins::{Pinned, Pins};
use super::placement::Obstacle;
use super::{Access, Held, Storage};
use crate::backend::Span;
use crate::error::{Error, Result};
use crate::order::{Operation, StreamId, Work};
use crate::trace::Label;

/// A tensor that is held on the device for a borrower.
pub(crate) struct Lent {
    _held: Held,
    pub access: Access,
    /// An empty tensor has none.
    pub span: Option<Span>,
    /// The point in the borrower's stream from which it may access the tensor.
    pub begun: Work,
}

impl Storage {
    pub async fn begin_loan(&self, access: Access, stream: StreamId) -> Result<Lent> {
        if self.swap.capabilities.lends_whole_regions {
            self.promise_settled().await;
            self.move_to_own_region().await?;
        }
        let mut pins = self.swap.acquire(&[(self, access)], stream).await?;
        let begun = pins.submit(stream, Operation::new(Label::copy("lend", self.size)), |_| Ok(()));
        begun.check()?;
        let (_held, span) = (pins.hold(self), pins.items.first().map(Pinned::padded));
        drop(pins);
        if access != Access::Read && span.is_some() {
            // Nothing else would order later uses behind the work of a loan that is forgotten.
            let unreturned = Error::invalid("the tensor was lent for writing, and never came back");
            self.swap.lock().update(self.key.id, |entry| {
                (entry.failure, entry.is_lent) = (Some(unreturned), true)
            });
        }
        Ok(Lent { _held, access, span, begun })
    }

    /// Counts all that is queued on `stream` as an access, which fails if any of `raw_work` does. The
    /// tensor is held or fixed, and the stream has waited for its earlier uses.
    pub fn count_as_access(&self, access: Access, stream: StreamId, raw_work: Vec<Work>) {
        if self.size == 0 {
            return;
        }
        let (id, mut table) = (self.key.id, self.swap.lock());
        let now = table.stamp();
        let pinned = table.update(id, |entry| {
            entry.pins += 1;
            entry.is_lent &= access == Access::Read;
            Pinned::for_use(id, entry, access, false, now)
        });
        drop(table);
        let mut pins = Pins::new(&self.swap, vec![pinned]);
        let (streams, item) = (&self.swap.link.streams, &mut pins.items[0]);
        let operation = || Operation::new(Label::copy("foreign work", self.size));
        // An operation whose input has failed gets no fence, and the foreign work needs one anyway.
        let ended = streams.submit(stream, operation(), |_| Ok(()));
        item.uses.add(ended.fence());
        if access != Access::Read {
            let inputs = item.written.take().into_iter().chain(raw_work).chain([ended]).collect();
            let verdict = streams.submit(stream, Operation { inputs, ..operation() }, |_| Ok(()));
            item.record_write(Some(verdict));
        }
    }

    /// From now on the tensor shares its region with no other. If it does, it is copied out, and
    /// changes blocks with the copy once nobody has either pinned.
    async fn move_to_own_region(&self) -> Result<()> {
        let id = self.key.id;
        self.swap.lock().update(id, |entry| entry.lives_alone = true);
        while self.swap.lock()[id].shares_region() {
            let layout = self.swap.lock()[id].layout.clone();
            let copy = Self::blank(&self.swap, &layout);
            self.swap.lock().update(copy.key.id, |entry| entry.lives_alone = true);
            copy.copy_on_device(0, self, 0, self.size).await?;
            let exchange = self.swap.persist(|table, _| {
                let other = copy.key.id;
                if table[id].pins + table[other].pins > 0 {
                    return Ok(Err(Obstacle::Pins(table.epoch)));
                }
                if table[id].shares_region() && table[other].resident.is_some() {
                    let own = table.update(other, |entry| entry.resident.take());
                    let shared =
                        table.update(id, |entry| std::mem::replace(&mut entry.resident, own));
                    table.update(other, |entry| entry.resident = shared);
                }
                Ok(Ok(()))
            });
            exchange.await?;
        }
        Ok(())
    }
}
