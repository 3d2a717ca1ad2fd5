//! One tensor's copies, and who holds them.

use std::sync::Arc;

use web_time::Instant;

use super::fixed::Fixed;
use super::forecast::{Rank, Stamp};
use crate::backend::Span;
use crate::error::{Error, Result};
use crate::memory::{Block, HostBlock, Spilled};
use crate::order::{Fences, Work};
use crate::shape::Layout;
use crate::transfer::{Input, Packed, ReadAt};

/// A tensor's block on the device.
pub(super) struct Resident {
    pub memory: Memory,
    /// Every queued read and write of the block.
    pub uses: Fences,
    /// The last write, if the device did it.
    pub written: Option<Work>,
}

pub(super) enum Memory {
    Pooled(Block),
    Fixed(Fixed),
}

impl Resident {
    pub fn span(&self) -> &Span {
        match &self.memory {
            Memory::Pooled(Block { span, .. }) | Memory::Fixed(Fixed { span, .. }) => span,
        }
    }
}

/// A tensor's whole and current value, away from the device.
#[derive(Clone)]
pub(super) enum Backup {
    Raw(Arc<HostBlock>),
    Packed(Arc<Packed>),
    Spilled(Arc<Spilled>),
    /// What a tensor that was never written reads as.
    Zeros,
}

impl Backup {
    pub fn input(&self) -> Input<'_> {
        match self {
            Self::Raw(block) => Input::block(block),
            Self::Packed(packed) => Input::packed(packed),
            Self::Spilled(spilled) => Input::spilled(spilled),
            Self::Zeros => Input::source(&Zeros),
        }
    }

    pub fn host_block(&self) -> Option<&Arc<HostBlock>> {
        match self {
            Self::Raw(block) => Some(block),
            Self::Packed(packed) => Some(&packed.block),
            Self::Spilled(_) | Self::Zeros => None,
        }
    }

    /// Whether dropping it would free no memory.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Packed(packed) if Arc::strong_count(packed) > 1)
            || self.host_block().is_some_and(|block| Arc::strong_count(block) > 1)
    }
}

struct Zeros;

impl ReadAt for Zeros {
    fn read_at(&self, _: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(0);
        Ok(())
    }
}

/// Whether a copy is being made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Motion {
    Still,
    /// The block does not hold the value yet. Whoever fills it holds a pin, and everyone else waits.
    Arriving,
    /// A backup is being made. Whoever makes it holds a pin, and writers wait.
    Leaving,
    /// Its only copy, which is a backup, is being written in place. Everyone else waits.
    Rewriting,
}

/// Whether the user has asked to keep a tensor resident.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    No,
    Yes,
    /// Sleep has sent it away, and it is kept again once it is back.
    Suspended,
}

pub(super) struct Entry {
    /// Tells it from the earlier and later holders of its id.
    pub serial: u64,
    pub size: u64,
    pub layout: Layout,
    pub name: Option<Arc<str>>,
    pub resident: Option<Resident>,
    /// Raw or packed.
    pub host: Option<Backup>,
    pub disk: Option<Arc<Spilled>>,
    /// Never written: it reads as zeros, and there is nothing to save.
    pub blank: bool,
    /// Why the value is gone, once its block is.
    pub failure: Option<Error>,
    pub motion: Motion,
    /// Its host copy is being written to the disk.
    pub is_spilling: bool,
    /// Holds that end by themselves.
    pub pins: u32,
    /// Holds that the user ends.
    pub leases: u32,
    /// The history's newest position when the oldest of the leases began.
    pub leased_since: u64,
    pub keep: Keep,
    /// Give up the block as soon as the pins are gone.
    pub swapped_out: bool,
    /// The user's last word on it was to send it off the device, so no forecast brings it back.
    pub sent_away: bool,
    /// Brought in for a request that has yet to use it.
    pub spared_until: Option<Instant>,
    /// A computation has yet to queue a write to it.
    pub promised: bool,
    /// A borrower may write it, so even overwriting it is refused.
    pub is_lent: bool,
    /// Its block is to be a whole region.
    pub lives_alone: bool,
    /// How many regions were asked for on its behalf, and waited for, since it last got a block.
    pub requests: u32,
    /// Its `Storage` is dropped.
    pub abandoned: bool,

    /// The bytes of this value that have gone to the device from a backup.
    pub served: u64,
    /// This value does not shrink, or the user shares its host copy.
    pub stays_raw: bool,
    pub rank: Rank,
}

impl Entry {
    pub fn blank(layout: Layout, now: Stamp) -> Self {
        Self {
            serial: now.count,
            size: layout.size(),
            layout,
            name: None,
            resident: None,
            host: None,
            disk: None,
            blank: true,
            failure: None,
            motion: Motion::Still,
            is_spilling: false,
            pins: 0,
            leases: 0,
            leased_since: 0,
            keep: Keep::No,
            swapped_out: false,
            sent_away: false,
            spared_until: None,
            promised: false,
            is_lent: false,
            lives_alone: false,
            requests: 0,
            abandoned: false,
            served: 0,
            stays_raw: false,
            rank: Rank { touched: now, ..Rank::default() },
        }
    }

    pub fn describe(&self) -> String {
        match &self.name {
            Some(name) => format!("{name:?} {}", self.layout),
            None => self.layout.to_string(),
        }
    }

    pub fn is_fixed(&self) -> bool {
        matches!(self.resident, Some(Resident { memory: Memory::Fixed(_), .. }))
    }

    pub fn shares_region(&self) -> bool {
        matches!(&self.resident, Some(Resident { memory: Memory::Pooled(block), .. }) if !block.dedicated)
    }

    pub fn is_evictable(&self) -> bool {
        self.resident.is_some() && !self.is_held() && !self.is_fixed()
    }

    pub fn block_size(&self) -> u64 {
        self.resident.as_ref().map_or(0, |resident| resident.span().size())
    }

    /// Whether others keep taking the memory that it waits for, as they can while its writer is not
    /// polled. It is then written on the host.
    pub fn is_outbid(&self) -> bool {
        self.requests > 8
    }

    /// Whether the user holds it on the device.
    pub fn is_leased(&self) -> bool {
        self.leases > 0 || (self.keep == Keep::Yes && self.resident.is_some())
    }

    pub fn is_held(&self) -> bool {
        self.pins > 0 || self.is_leased()
    }

    pub fn has_backup(&self) -> bool {
        self.host.is_some() || self.disk.is_some()
    }

    /// The nearest backup.
    pub fn backup(&self) -> Option<Backup> {
        let is_zeros = self.blank && self.failure.is_none();
        (self.host.clone())
            .or_else(|| self.disk.clone().map(Backup::Spilled))
            .or(is_zeros.then_some(Backup::Zeros))
    }

    /// Takes a backup of the present value in, and returns the one that it replaces.
    pub fn store(&mut self, backup: Backup) -> Option<Backup> {
        self.blank = matches!(backup, Backup::Zeros);
        match backup {
            Backup::Raw(_) | Backup::Packed(_) => self.host.replace(backup),
            Backup::Spilled(spilled) => self.disk.replace(spilled).map(Backup::Spilled),
            Backup::Zeros => None,
        }
    }

    /// The same, for a copy of the block, whose computation may have failed while it was made.
    pub fn store_unless_failed(&mut self, backup: Backup) -> Option<Backup> {
        if self.failure.is_some() { Some(backup) } else { self.store(backup) }
    }

    /// Forgets all that was so of the old value, and returns its backups.
    pub fn outdate(&mut self) -> impl Iterator<Item = Backup> + use<> {
        (self.served, self.stays_raw) = (0, false);
        self.host.take().into_iter().chain(self.disk.take().map(Backup::Spilled))
    }

    /// Whether its host copy is still the one in `block`.
    pub fn is_backed_by(&self, block: &Arc<HostBlock>) -> bool {
        self.host.as_ref().and_then(Backup::host_block).is_some_and(|own| Arc::ptr_eq(own, block))
    }

    pub fn last_write(&self) -> Option<&Work> {
        self.resident.as_ref()?.written.as_ref()
    }

    /// The failure of the last write to the block, as far as it is known.
    pub fn check_block(&self) -> Result<()> {
        self.last_write().map_or(Ok(()), Work::check)
    }

    /// Why the value cannot be read, as far as that is known.
    pub fn check(&self) -> Result<()> {
        match &self.failure {
            _ if self.has_backup() => Ok(()),
            Some(failure) => Err(failure.clone()),
            None => self.check_block(),
        }
    }

    /// Lets the block go once the pins have, if a backup stands in for it and no lease needs it.
    pub fn give_up_block(&mut self) {
        self.swapped_out =
            self.has_backup() && self.resident.is_some() && !self.is_leased() && !self.is_fixed();
    }

    /// Whether the block holds the only copy of a value.
    pub fn needs_saving(&self) -> bool {
        !self.has_backup() && !self.blank && self.check().is_ok()
    }
}
