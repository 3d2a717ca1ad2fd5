//! When a tensor is packed.

use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use super::entry::{Backup, Entry, Motion};
use super::{Policy, Storage, Swap};
use crate::backend::Capabilities;
use crate::error::{Error, Result};
use crate::pack::{self, Scheme, TILE, UNIT};
use crate::transfer::Unpacked;
use crate::units::MIB;

/// A smaller tensor has too few tiles to fill the link, and crosses it raw in the time it takes to
/// measure it.
const LEAST_AUTO_SIZE: u64 = 4 * MIB;
/// The kernels reach about 0.9 of the link, so `Auto` asks for more than makes up for that.
const LEAST_AUTO_RATIO: f64 = 1.25;
/// A tensor is measured in full only if about this many of its tiles shrink enough.
const SAMPLED_TILES: u64 = 61;

/// Whether swapped tensors are compressed, losslessly, on devices with
/// [`Capabilities::packing`](crate::Capabilities::packing). Elsewhere they always travel raw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pack {
    /// Only where that is faster: tensors of 4 MiB or more that shrink by a fifth, on devices with
    /// [`Capabilities::fast_packing`](crate::Capabilities::fast_packing).
    #[default]
    Auto,
    /// Whatever shrinks at all.
    On,
    /// Never.
    Off,
}

impl Pack {
    /// What it comes to on a device.
    pub(crate) fn on(self, capabilities: &Capabilities) -> Self {
        let is_possible = capabilities.packing && capabilities.pinned_memory;
        if is_possible && (self == Self::On || capabilities.fast_packing) {
            self
        } else {
            Self::Off
        }
    }

    fn is_worth(self, raw: u64, packed: u64) -> bool {
        raw as f64 > packed as f64 * if self == Self::On { 1.0 } else { LEAST_AUTO_RATIO }
    }
}

impl FromStr for Pack {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => Err(Error::invalid(format!("{text:?} is not one of auto, on and off"))),
        }
    }
}

impl Policy {
    /// How to pack the tensor, if that is worth a try.
    pub(super) fn scheme_for(&self, entry: &Entry) -> Option<Scheme> {
        let least = match self.pack {
            Pack::Auto => LEAST_AUTO_SIZE,
            Pack::On => 8 * UNIT,
            Pack::Off => return None,
        };
        (entry.size >= least && !entry.is_fixed()).then(|| Scheme::of(entry.layout.dtype))
    }

    /// Whether a raw host copy has gone to the device often enough to be replaced by a packed one.
    pub(super) fn wants_repacking(&self, entry: &Entry) -> bool {
        let times = if self.pack == Pack::On { 1 } else { 2 };
        matches!(entry.host, Some(Backup::Raw(_)))
            && !entry.stays_raw
            && entry.served / times >= entry.size
            && self.scheme_for(entry).is_some()
    }
}

impl Swap {
    /// A packed copy, if the bytes shrink enough and there is pinned memory for it. The raw way is
    /// always left, so a failure is only logged.
    pub(super) async fn try_pack(
        self: &Arc<Self>,
        raw: Unpacked<'_>,
        scheme: Scheme,
    ) -> Option<Backup> {
        let packed = self.pack(raw, scheme).await;
        packed.inspect_err(|error| log::warn!("a tensor stays raw: {error}")).ok()?
    }

    async fn pack(self: &Arc<Self>, raw: Unpacked<'_>, scheme: Scheme) -> Result<Option<Backup>> {
        let (size, pack) = (raw.size(), self.policy.pack);
        // An odd stride does not keep meeting the same columns.
        let stride = (size / TILE / SAMPLED_TILES) | 1;
        let Some(mut measures) = self.link.measure(raw, scheme, stride).await? else {
            return Ok(None);
        };
        if stride > 1 {
            let units: u64 = measures.iter().copied().map(u64::from).sum();
            if !pack.is_worth(measures.len() as u64 * TILE, units * UNIT) {
                return Ok(None);
            }
            let Some(all) = self.link.measure(raw, scheme, 1).await? else { return Ok(None) };
            measures = all;
        }
        let Some(index) = pack::index(&measures) else { return Ok(None) };
        let packed_size = u64::from(index[measures.len()]) * UNIT;
        if !pack.is_worth(size, packed_size) {
            return Ok(None);
        }
        let block = match raw {
            Unpacked::OnDevice(_) => self.allocate_host_to_save(packed_size).await?.ok(),
            Unpacked::OnHost(_) => self.allocate_host(packed_size).await?.ok(),
        };
        let Some(block) = block.filter(|block| block.pinned) else {
            return Ok(None);
        };
        let packed = self.link.pack(raw, scheme, &index, block).await?;
        Ok(Some(Backup::Packed(Arc::new(packed))))
    }
}

impl Storage {
    /// Notes that `range` is about to go to the device. A tensor above the budget that does so again
    /// and again, in whole tiles, is packed by the host, since it is never on the device whole.
    pub(super) async fn pack_if_swept(&self, range: &Range<u64>) {
        let is_whole_tiles = range.start.is_multiple_of(TILE)
            && (range.end.is_multiple_of(TILE) || range.end == self.size);
        if !is_whole_tiles || self.can_be_on_device() {
            return;
        }
        let (swap, key) = (self.swap.clone(), self.key);
        let job = swap.lock().update(key.id, |entry| {
            let is_due = swap.policy.wants_repacking(entry) && entry.motion == Motion::Still;
            entry.served += range.end - range.start;
            entry.stays_raw |= is_due;
            let block = entry.host.as_ref()?.host_block().filter(|_| is_due)?;
            Some((block.clone(), swap.policy.scheme_for(entry)?))
        });
        let Some((raw, scheme)) = job else { return };
        let packing = self.swap.tasks.spawn(async move {
            let packed = swap.try_pack(Unpacked::OnHost(raw.bytes()), scheme).await;
            let mut table = swap.lock();
            if let Some(packed) =
                packed.filter(|_| table.get(key).is_some_and(|e| e.is_backed_by(&raw)))
            {
                table.store(key.id, packed);
            }
            Ok(())
        });
        drop(packing.await);
    }
}
