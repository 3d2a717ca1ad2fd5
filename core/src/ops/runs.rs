//! Moves long runs of a tensor, such as the blocks of a paged cache, straight between their places and
//! a block on the host. That needs no scratch memory, and the link is busy from the first run on.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::strided::{Elements, unless_refused};
use crate::backend::{Piece, Stream};
use crate::error::{Direction, Result};
use crate::memory::HostBlock;
use crate::mover;
use crate::order::{Operation, Work};
use crate::residency::Access;
use crate::strided::{End, StridedCopy};
use crate::trace::Label;
use crate::units::KIB;

/// Shorter runs cost more to list than to move.
const LEAST_RUN: u64 = 2 * KIB;
/// The backend gets so many at a time, and moves them while the next are listed.
const PIECES_AT_ONCE: usize = 400;

/// Moves the elements from or to their row-major order at `offset` in `host`, and returns the work that
/// does so. `None` if they, or the memory, do not suit that.
pub(super) async fn move_runs(
    elements: &Elements<'_>,
    host: &Arc<HostBlock>,
    offset: u64,
    direction: Direction,
) -> Result<Option<Work>> {
    let Elements { storage, end } = elements;
    let link = &storage.mover.link;
    let streams = &link.streams;
    let copy =
        StridedCopy::between(end, &End { offset, ..end.packed_as(end.dtype) }, storage.address());
    let size = copy.run_size().expect("nothing is cast");
    // A driver copies ordinary memory inside the call, behind all that is queued.
    let is_reachable =
        host.is_pinned_by(&link.host.pinning) || (streams.is_single() && !host.pinned);
    if !is_reachable
        || size < LEAST_RUN
        || copy.widths()[0] < Piece::ALIGNMENT
        || !storage.is_on_device()
    {
        return Ok(None);
    }
    let (stream, access, crossed) = match direction {
        Direction::HostToDevice => (streams.upload, Access::Update, &link.bytes_to_device),
        _ => (streams.download, Access::Read, &link.bytes_to_host),
    };
    let mut holds = loop {
        let Some(holds) = unless_refused(mover::acquire_one(storage, access, stream).await)? else {
            return Ok(None);
        };
        // The host does the waiting. On a copy stream, it would hold up every other transfer.
        let hold = &holds.items[0];
        let uses = hold.uses.iter().filter(|_| access != Access::Read);
        let mut earlier = uses.chain(hold.written.as_ref().map(Work::fence));
        let pending = earlier.find(|&fence| fence.stream != stream && !streams.query(fence));
        drop(earlier);
        let Some(fence) = pending else { break holds };
        drop(holds);
        streams.wait(fence).await;
    };
    let block = holds.items[0].block().clone();
    let piece = |[from, to]: [u64; 2]| Piece {
        device: block.part(from, size),
        host: host.span().part(to, size),
    };
    let at_once = if streams.is_single() { usize::MAX } else { PIECES_AT_ONCE };
    let queue = |stream: &mut dyn Stream| {
        let mut runs = copy.runs().peekable();
        while runs.peek().is_some() {
            let pieces: Vec<_> = runs.by_ref().take(at_once).map(piece).collect();
            // SAFETY: the block is held, and the operation keeps `host`. The caller has the only handle to
            // the one that is written.
            unsafe {
                if access == Access::Read {
                    stream.gather(&pieces)
                } else {
                    stream.scatter(&pieces)
                }
            }?;
        }
        Ok(())
    };
    let mut operation =
        Operation::copy(direction, None, Label::copy("rows", end.size())).keeping(host);
    operation.may_fail_midway = true;
    let work = holds.submit(stream, operation, queue);
    work.check()?;
    crossed.fetch_add(end.size(), Ordering::Relaxed);
    Ok(Some(work))
}
