//! Orders work that others queue on a tensor's memory.

use super::pins::{Pinned, Pins};
use super::{Access, Held, Storage};
use crate::backend::Span;
use crate::error::Result;
use crate::order::{Operation, StreamId};
use crate::trace::Label;

impl Storage {
    /// Holds the tensor on the device, and `stream` back until it may access it. An empty tensor
    /// has no span.
    pub async fn begin_loan(
        &self,
        access: Access,
        stream: StreamId,
    ) -> Result<(Held, Option<Span>)> {
        let mut pins = self.swap.acquire(&[(self, access)], stream).await?;
        pins.submit(stream, Operation::new(Label::copy("lend", self.size)), |_| Ok(())).check()?;
        Ok((pins.hold(self), pins.items.first().map(Pinned::padded)))
    }

    /// Counts all that is queued on `stream` as an access. The tensor is still held.
    pub fn end_loan(&self, access: Access, stream: StreamId) {
        if self.size == 0 {
            return;
        }
        let (id, mut table) = (self.key.id, self.swap.lock());
        let now = table.stamp();
        let pinned = table.update(id, |entry| {
            entry.pins += 1;
            Pinned::for_use(id, entry, access, false, now)
        });
        drop(table);
        let mut pins = Pins::new(&self.swap, vec![pinned]);
        let operation = || Operation::new(Label::copy("return", self.size));
        // An operation whose input has failed gets no fence, and the borrower's work needs one anyway.
        let fence = self.swap.link.streams.submit(stream, operation(), |_| Ok(())).fence();
        pins.items[0].uses.add(fence);
        if access != Access::Read {
            pins.submit(stream, operation(), |_| Ok(()));
        }
    }
}
