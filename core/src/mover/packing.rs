//! Makes packed copies.

use std::ops::Range;
use std::sync::Arc;

use super::host::{Claimant, allocate_in_task};
use super::lock::Mover;
use super::storage::Storage;
use crate::backend::Routine;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::HostBlock;
use crate::pack::{self, Scheme, TILE, UNIT};
use crate::residency::{Backup, Pack};
use crate::transfer::Unpacked;

/// A tensor is measured in full only if about this many of its tiles shrink enough.
const SAMPLED_TILES: u64 = 61;

/// Whether packing is wanted for the memory that it saves, and not only for speed.
fn saves_host_memory(mover: &Arc<Mover>) -> bool {
    let room = mover.link.host.pinned_limit();
    mover.pack == Pack::On || mover.lock().bytes() > room
}

/// Whether a written tensor that leaves now should be packed.
pub(super) fn pays_to_pack(mover: &Arc<Mover>) -> bool {
    let is_link_bound = mover.lock().gauge.is_link_bound();
    is_link_bound || saves_host_memory(mover)
}

/// A packed copy, if the bytes shrink enough and the codec gets memory for it. The raw way is
/// always left, so a failure is only logged.
pub(super) async fn try_pack(
    mover: &Arc<Mover>,
    raw: Unpacked<'_>,
    scheme: Scheme,
    claimant: Claimant,
    replaces_raw_copy: bool,
) -> Option<Backup> {
    let packed = pack(mover, raw, scheme, claimant, replaces_raw_copy).await;
    packed.inspect_err(|error| log::warn!("a tensor stays raw: {error}")).ok()?
}

async fn pack(
    mover: &Arc<Mover>,
    raw: Unpacked<'_>,
    scheme: Scheme,
    claimant: Claimant,
    replaces_raw_copy: bool,
) -> Result<Option<Backup>> {
    let link = &mover.link;
    let preparation = || link.streams.preparation(link.streams.compute, Routine::Codec);
    // Not on the threads that compile kernels: users' closures run there, and an eviction must not wait for those.
    preparation().into_iter().for_each(|prepare| prepare());
    if preparation().is_some() {
        return Err(Error::new(ErrorKind::Backend, "the device could not set up its codec"));
    }
    // An odd stride does not keep meeting the same columns.
    let stride = (raw.size() / TILE / SAMPLED_TILES) | 1;
    let Some(mut measures) = link.measure(raw, scheme, stride).await? else { return Ok(None) };
    if stride > 1 {
        let units: u64 = measures.iter().copied().map(u64::from).sum();
        if !mover.pack.is_worth(measures.len() as u64 * TILE, units * UNIT) {
            return Ok(None);
        }
        let Some(all) = link.measure(raw, scheme, 1).await? else { return Ok(None) };
        measures = all;
    }
    let Some(index) = pack::index(&measures) else { return Ok(None) };
    let packed_size = u64::from(index[measures.len()]) * UNIT;
    if !mover.pack.is_worth(raw.size(), packed_size) {
        return Ok(None);
    }
    // Pinning takes many times as long as packing. So the raw copy that one repacking leaves serves the next.
    let reuses = replaces_raw_copy && !saves_host_memory(mover);
    let block = match reuses.then(|| link.host.take_cached(packed_size, raw.size())).flatten() {
        None => allocate_in_task(mover, packed_size, claimant).await?.ok(),
        cached => cached,
    };
    // Ordinary memory gains no speed.
    let suits = |it: &Arc<HostBlock>| link.suits_codec(it) && (it.pinned || mover.pack == Pack::On);
    let Some(block) = block.filter(suits) else { return Ok(None) };
    Ok(Some(Backup::Packed(Arc::new(link.pack(raw, scheme, &index, block).await?))))
}

/// Notes that `range` is about to go to the device. A tensor above the budget that does so again
/// and again, in whole tiles, is packed by the host, since it is never on the device whole.
pub(crate) async fn pack_if_swept(storage: &Storage, range: &Range<u64>) {
    let is_whole_tiles = range.start.is_multiple_of(TILE)
        && (range.end.is_multiple_of(TILE) || range.end == storage.size);
    if !is_whole_tiles || storage.can_be_on_device() {
        return;
    }
    let mover = storage.mover.clone();
    let key = storage.key;
    let due = storage.update(|buffer, _| buffer.serve_part(range.end - range.start, mover.pack));
    let Some((raw, scheme)) = due else { return };
    let packing = storage.mover.tasks.spawn(async move {
        let packed = try_pack(&mover, Unpacked::OnHost(raw.bytes()), scheme, Claimant::User, false);
        let Some(packed) = packed.await else { return Ok(()) };
        let mut table = mover.lock();
        if table.get(key).is_some() {
            table.update(key, |buffer, effects| buffer.replace_host_copy(&raw, packed, effects));
        }
        Ok(())
    });
    drop(packing.await);
}
