//! What only unified memory can do.

use crate::backend::{Advice, Span};
use crate::error::Result;
use crate::mover::{self, Storage};
use crate::order::{Operation, Work};
use crate::residency::Access;
use crate::trace::Label;

/// Waits until the device has left the memory, and returns it. The caller keeps writers away, and
/// with `Access::Update` everyone else too.
pub(crate) async fn settle(storage: &Storage, access: Access) -> Result<Option<Span>> {
    let streams = &storage.mover.link.streams;
    loop {
        let mut holds = mover::acquire_one(storage, access, streams.compute).await?;
        let Some(hold) = holds.items.first_mut() else { return Ok(None) };
        let written = hold.written.iter().map(Work::fence).find(|&fence| !streams.query(fence));
        let used = || streams.first_pending(&hold.uses).filter(|_| access != Access::Read);
        if let Some(fence) = written.or_else(used) {
            drop(holds);
            streams.wait(fence).await;
            continue;
        }
        hold.written.iter().try_for_each(Work::check)?;
        if access != Access::Read {
            hold.record_write(None);
        }
        return Ok(Some(hold.block().part(0, storage.size)));
    }
}

pub(crate) async fn advise(storage: &Storage, advice: Advice) -> Result<()> {
    let stream = storage.mover.link.streams.compute;
    let mut holds = mover::acquire_one(storage, Access::Read, stream).await?;
    let Some(span) = holds.block(storage.key).cloned() else { return Ok(()) };
    let operation = Operation::new(Label::copy("advise", storage.size));
    // SAFETY: the caller has checked that the block is unified, and it is held.
    holds.submit(stream, operation, |stream| unsafe { stream.advise(&span, advice) }).check()
}
