//! One buffer's states, and every transition between them.

use std::sync::Arc;

use super::hold::{Memory, Report};
use super::{Access, Backup, Effect, Effects, Fixed, Hold, Key, Pack, Purpose, Topic, Wait};
use crate::backend::Span;
use crate::error::{Error, Result};
use crate::memory::{Block, HostBlock, NodeId, Place};
use crate::order::{Fences, Work};
use crate::pack::Scheme;
use crate::policy::{Standing, Touch};
use crate::shape::Layout;

enum OnDevice {
    Absent,
    /// Its only copy, which is a backup, is being written in place. Everyone else waits.
    Rewriting,
    /// This many bytes are set aside. One hold has the block and fills it, and everyone else waits.
    Arriving(u64),
    Ready(Resident),
    /// One hold makes a backup. Readers go on, and writers wait.
    Leaving(Resident),
}

struct Resident {
    home: Home,
    /// Every queued read and write of the memory.
    uses: Fences,
    /// The last write, if the device did it.
    written: Option<Work>,
}

enum Home {
    Pool(Block),
    Fixed(Box<Fixed>),
}

impl Resident {
    fn span(&self) -> &Span {
        match &self.home {
            Home::Pool(block) => &block.span,
            Home::Fixed(fixed) => &fixed.span,
        }
    }
}

enum Contents {
    /// It was never written, so there is nothing to save.
    Zeros,
    /// Its last write may yet fail.
    Valid,
    /// A borrower may write it, and has yet to give it back.
    Lent,
    Failed(Error),
}

/// Where the user, or an eviction, wants a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    No,
    Yes,
    /// It has had to leave, and is kept again once it is back.
    Suspended,
}

/// What a buffer has only once it has been off the device. A program may have millions that never are.
#[derive(Default)]
struct Backups {
    /// Raw or packed.
    host: Option<Backup>,
    /// Spilled, or a source.
    cold: Option<Backup>,
    /// The bytes of this value that have gone to the device from either.
    served: u64,
}

pub(crate) struct Buffer {
    key: Key,
    layout: Layout,
    name: Option<Arc<str>>,
    on_device: OnDevice,
    contents: Contents,
    backups: Option<Box<Backups>>,
    holds: u32,
    leases: u32,
    keep: Keep,
    /// It gives up its block when the last hold ends.
    is_going: bool,
    /// The user's last word on it was to send it off the device, so no forecast brings it back.
    is_sent_away: bool,
    /// A computation has yet to queue a write to it.
    is_promised: bool,
    place: Place,
    is_dropped: bool,
    is_watched: bool,
    /// This value does not shrink, or the user shares its host copy.
    stays_raw: bool,
}

/// What others may ask.
impl Buffer {
    pub fn key(&self) -> Key {
        self.key
    }

    pub fn size(&self) -> u64 {
        self.layout.size()
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(super) fn describe(&self) -> String {
        match &self.name {
            Some(name) => format!("{name:?} {}", self.layout),
            None => self.layout.to_string(),
        }
    }

    fn resident(&self) -> Option<&Resident> {
        match &self.on_device {
            OnDevice::Ready(resident) | OnDevice::Leaving(resident) => Some(resident),
            OnDevice::Absent | OnDevice::Rewriting | OnDevice::Arriving(_) => None,
        }
    }

    pub fn span(&self) -> Option<&Span> {
        self.resident().map(Resident::span)
    }

    pub fn uses(&self) -> Option<&Fences> {
        self.resident().map(|resident| &resident.uses)
    }

    pub fn last_write(&self) -> Option<&Work> {
        self.resident()?.written.as_ref()
    }

    pub fn is_on_device(&self) -> bool {
        !matches!(self.on_device, OnDevice::Absent | OnDevice::Rewriting)
    }

    pub(super) fn is_arriving(&self) -> bool {
        matches!(self.on_device, OnDevice::Arriving(_))
    }

    pub(super) fn is_leaving(&self) -> bool {
        matches!(self.on_device, OnDevice::Leaving(_))
    }

    /// Whether no copy of it is being made.
    pub fn is_still(&self) -> bool {
        matches!(self.on_device, OnDevice::Absent | OnDevice::Ready(_))
    }

    /// What it takes on the device.
    pub fn block_size(&self) -> u64 {
        match self.on_device {
            OnDevice::Arriving(bytes) => bytes,
            _ => self.span().map_or(0, Span::size),
        }
    }

    pub(super) fn fixed(&self) -> Option<&Fixed> {
        match &self.resident()?.home {
            Home::Fixed(fixed) => Some(fixed),
            Home::Pool(_) => None,
        }
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed().is_some()
    }

    pub fn shares_region(&self) -> bool {
        matches!(self.resident(), Some(Resident { home: Home::Pool(block), .. }) if !block.dedicated)
    }

    pub fn is_anchored(&self) -> bool {
        matches!(self.place, Place::At(_))
    }

    /// Whether it has a block that is not at an anchor.
    pub fn is_adrift(&self) -> bool {
        matches!(self.resident(), Some(Resident { home: Home::Pool(block), .. }) if !block.is_anchored)
    }

    /// Whether someone may have its address.
    pub fn has_lease(&self) -> bool {
        self.leases > 0
    }

    pub fn holds(&self) -> u32 {
        self.holds
    }

    /// Whether the user holds it on the device.
    pub fn is_leased(&self) -> bool {
        self.leases > 0 || (self.keep == Keep::Yes && self.is_on_device())
    }

    /// Whether the user holds it on the device, but nobody has its address.
    pub(super) fn is_only_kept(&self) -> bool {
        self.leases == 0 && self.is_leased() && !self.is_fixed()
    }

    pub fn is_to_be_kept(&self) -> bool {
        self.keep != Keep::No
    }

    /// Whether it could leave the device once no operation holds it.
    pub fn is_movable(&self) -> bool {
        self.is_on_device() && !self.is_leased() && !self.is_fixed()
    }

    pub(super) fn is_going(&self) -> bool {
        self.is_going
    }

    pub fn is_sent_away(&self) -> bool {
        self.is_sent_away
    }

    pub fn is_promised(&self) -> bool {
        self.is_promised
    }

    pub(super) fn is_dropped(&self) -> bool {
        self.is_dropped
    }

    pub fn is_valid(&self) -> bool {
        matches!(self.contents, Contents::Valid)
    }

    pub fn has_backup(&self) -> bool {
        self.backups.as_ref().is_some_and(|it| it.host.is_some() || it.cold.is_some())
    }

    pub fn host_copy(&self) -> Option<&Backup> {
        self.backups.as_ref()?.host.as_ref()
    }

    fn cold_backup(&self) -> Option<&Backup> {
        self.backups.as_ref()?.cold.as_ref()
    }

    pub(super) fn has_cold_backup(&self) -> bool {
        self.cold_backup().is_some()
    }

    /// The nearest backup.
    pub fn backup(&self) -> Option<Backup> {
        let zeros = matches!(self.contents, Contents::Zeros).then_some(Backup::Zeros);
        self.host_copy().or(self.cold_backup()).cloned().or(zeros)
    }

    /// The failure of the last write to the block, as far as it is known.
    pub fn check_block(&self) -> Result<()> {
        self.last_write().map_or(Ok(()), Work::check)
    }

    /// Why the value cannot be read, as far as that is known.
    pub fn check(&self) -> Result<()> {
        match &self.contents {
            Contents::Zeros => Ok(()),
            Contents::Valid if self.has_backup() => Ok(()),
            Contents::Valid => self.check_block(),
            Contents::Lent => Err(Error::invalid(
                "the tensor was lent for writing, and never came back: its loan was forgotten, or its stream is still being captured",
            )),
            Contents::Failed(failure) => Err(failure.clone()),
        }
    }

    /// Whether the block holds the only copy of a value.
    pub fn needs_saving(&self) -> bool {
        self.is_valid() && !self.has_backup() && self.check_block().is_ok()
    }

    /// How to pack it, if that is worth a try.
    fn scheme(&self, pack: Pack) -> Option<Scheme> {
        (pack.suits(self.size()) && !self.is_fixed()).then(|| Scheme::of(self.layout.dtype))
    }

    pub fn stays_raw(&self) -> bool {
        self.stays_raw
    }

    /// Whether a raw host copy has gone to the device often enough to be replaced by a packed one.
    pub(super) fn wants_repacking(&self, pack: Pack) -> bool {
        let Some(Backups { host: Some(Backup::Raw(_)), served, .. }) = self.backups.as_deref()
        else {
            return false;
        };
        !self.stays_raw && served / pack.raw_trips() >= self.size() && self.scheme(pack).is_some()
    }

    #[inline]
    pub(super) fn standing(&self, pack: Pack) -> Standing {
        match self.on_device {
            OnDevice::Absent if self.has_backup() && !self.is_sent_away => Standing::Fetchable,
            OnDevice::Absent | OnDevice::Rewriting => Standing::Absent,
            _ if self.is_fixed() => Standing::Absent,
            _ if self.holds > 0 => Standing::Busy,
            _ if self.is_leased() => Standing::Leased,
            _ if self.needs_saving() || self.wants_repacking(pack) => Standing::Dirty,
            _ => Standing::Clean,
        }
    }

    /// The change that a waiter for this buffer watches.
    pub fn change(&self) -> Wait {
        Wait::Change(Topic::Buffer(self.key.id))
    }

    /// What an access has to wait for, if anything. An error says that the value is gone.
    pub fn obstacle(&self, access: Access) -> Result<Option<Wait>> {
        let admits = self.is_still() || (self.is_leaving() && access == Access::Read);
        // Zeroing the block takes it over, so it must not be in a writer's hands.
        let is_zeroed = matches!(self.contents, Contents::Zeros) && access != Access::Overwrite;
        if !admits || (is_zeroed && self.holds > 0) {
            return Ok(Some(self.change()));
        }
        if access != Access::Overwrite || matches!(self.contents, Contents::Lent) {
            self.check()?;
        }
        // An update drops the backup, so the swap-in must be known to have worked.
        let swap_in = self.last_write().filter(|_| access == Access::Update && self.has_backup());
        Ok(swap_in.filter(|work| !work.has_ended()).map(|work| Wait::Fence(work.fence())))
    }
}

/// The transitions. They are made through [`Table::update`](super::Table::update).
impl Buffer {
    #[inline]
    pub(super) fn new(key: Key, layout: Layout) -> Self {
        Self {
            key,
            layout,
            name: None,
            on_device: OnDevice::Absent,
            contents: Contents::Zeros,
            backups: None,
            holds: 0,
            leases: 0,
            keep: Keep::No,
            is_going: false,
            is_sent_away: false,
            is_promised: false,
            place: Place::Anywhere,
            is_dropped: false,
            is_watched: false,
            stays_raw: false,
        }
    }

    pub fn set_name(&mut self, name: Arc<str>) {
        self.name = Some(name);
    }

    /// `Absent` to `Ready`, for a new buffer, with a block that holds its value if `is_written`.
    #[inline]
    pub(super) fn house(
        &mut self,
        block: Block,
        uses: Fences,
        written: Option<Work>,
        is_written: bool,
    ) {
        self.on_device = OnDevice::Ready(Resident { home: Home::Pool(block), uses, written });
        self.contents = if is_written { Contents::Valid } else { Contents::Zeros };
    }

    /// The same, with memory that holds its value, and that it never leaves.
    pub fn fix(&mut self, fixed: Fixed) {
        let home = Home::Fixed(fixed.into());
        self.on_device = OnDevice::Ready(Resident { home, uses: Fences::default(), written: None });
        self.contents = Contents::Valid;
    }

    /// Holds it for an access that has no [obstacle](Self::obstacle). If it is `Absent`, it is
    /// `Arriving` from now on, in `rounded` bytes. So is one whose block has yet to be zeroed.
    pub(super) fn hold(&mut self, access: Access, rounded: u64, holds: &mut Vec<Hold>) {
        self.is_sent_away = false;
        self.resume_keeping();
        let needs_value = access != Access::Overwrite;
        let is_zeros = matches!(self.contents, Contents::Zeros);
        // It is made where it stays, since copying one shows in the time of a launch.
        holds.push(self.new_hold(access));
        let hold = holds.last_mut().expect("it was just added");
        if self.resident().is_none() || (is_zeros && needs_value) {
            self.begin_arrival(hold, rounded);
        }
        hold.written.take_if(|_| !needs_value);
        hold.touch = (!self.is_leased() && !self.is_fixed()).then_some(match access {
            _ if is_zeros => Touch::Create,
            Access::Overwrite => Touch::Create,
            Access::Update => Touch::Update,
            Access::Read => Touch::Read,
        });
    }

    fn begin_arrival(&mut self, hold: &mut Hold, rounded: u64) {
        match std::mem::replace(&mut self.on_device, OnDevice::Absent) {
            OnDevice::Absent => {
                self.on_device = OnDevice::Arriving(rounded);
                hold.memory = Memory::Wanted(rounded);
                hold.fill = self.backup().filter(|_| hold.access != Access::Overwrite);
            }
            OnDevice::Ready(Resident { home: Home::Pool(block), .. }) => {
                self.on_device = OnDevice::Arriving(block.span.size());
                hold.memory = Memory::Owned(block);
                hold.fill = Some(Backup::Zeros);
            }
            resident => self.on_device = resident,
        }
    }

    /// Holds a block that has the value, for a download. That is no use, so it calls off no eviction.
    pub fn hold_for_download(&mut self) -> Hold {
        self.new_hold(Access::Read)
    }

    /// `Ready` to `Leaving`.
    #[inline]
    pub(super) fn depart(&mut self, purpose: Purpose, pack: Pack) -> Hold {
        let mut hold = self.new_hold(Access::Read);
        hold.departure = Some(purpose);
        hold.scheme = self.scheme(pack).filter(|_| purpose != Purpose::HostCopy);
        self.stays_raw |= purpose == Purpose::HostCopy;
        self.on_device = match std::mem::replace(&mut self.on_device, OnDevice::Absent) {
            OnDevice::Ready(resident) => OnDevice::Leaving(resident),
            _ => unreachable!("only a buffer that is ready departs"),
        };
        self.is_going |= purpose.leaves();
        hold
    }

    #[inline(always)]
    fn new_hold(&mut self, access: Access) -> Hold {
        self.holds += 1;
        Hold {
            key: self.key,
            access,
            size: self.size(),
            fill: None,
            scheme: None,
            uses: self.uses().cloned().unwrap_or_default(),
            written: self.last_write().cloned(),
            memory: self.span().cloned().map_or(Memory::Wanted(0), Memory::Shared),
            report: Report::Unchanged,
            departure: None,
            place: self.place,
            touch: None,
        }
    }

    /// Ends a hold. `Arriving` becomes `Ready`, or `Absent` again if the block has not got a value.
    /// `Leaving` becomes `Ready`.
    pub(super) fn release(&mut self, hold: &mut Hold, effects: &mut Effects) {
        let report = std::mem::replace(&mut hold.report, Report::Unchanged);
        let departure = hold.departure;
        self.holds -= 1;
        discard(hold.fill.take(), effects);
        match std::mem::replace(&mut hold.memory, Memory::Wanted(0)) {
            Memory::Wanted(_) => return self.on_device = OnDevice::Absent,
            Memory::Owned(block) if matches!(report, Report::Unchanged) && self.is_valid() => {
                self.on_device = OnDevice::Absent;
                return effects.push(Effect::Free(block, std::mem::take(&mut hold.uses)));
            }
            Memory::Owned(block) => {
                let home = Home::Pool(block);
                self.on_device =
                    OnDevice::Ready(Resident { home, uses: Fences::default(), written: None });
            }
            Memory::Shared(_) if departure.is_some() => {
                self.on_device = match std::mem::replace(&mut self.on_device, OnDevice::Absent) {
                    OnDevice::Leaving(resident) => OnDevice::Ready(resident),
                    unchanged => unchanged,
                };
            }
            Memory::Shared(_) => {}
        }
        if let OnDevice::Ready(resident) | OnDevice::Leaving(resident) = &mut self.on_device {
            resident.uses.merge(&hold.uses);
            if matches!(report, Report::Filled(_) | Report::Written) {
                resident.written = hold.written.take();
            }
        }
        match report {
            Report::Unchanged => self.is_going &= departure.is_none() || !self.needs_saving(),
            Report::Filled(host_copy) => {
                match self.contents {
                    Contents::Zeros => self.contents = Contents::Valid,
                    _ => self.note_served(self.size()),
                }
                host_copy.into_iter().for_each(|copy| self.store(copy, effects));
            }
            Report::Written => {
                self.outdate(Contents::Valid, effects);
                self.is_going = false;
            }
            Report::Saved { backup, stays_raw } => {
                self.stays_raw |= stays_raw && !matches!(backup, Some(Backup::Packed(_)));
                backup.into_iter().for_each(|backup| self.store(backup, effects));
            }
        }
    }

    /// Counts as a hold, or stops doing so, while room is made for the rest of its request.
    pub(super) fn shield(&mut self, is_shielded: bool) {
        self.holds = if is_shielded { self.holds + 1 } else { self.holds - 1 };
    }

    /// `Ready` to `Absent` once nobody holds it, if that loses nothing and no lease needs the block.
    pub fn give_up_block(&mut self) {
        self.is_going = self.is_movable() && !self.needs_saving();
    }

    /// Does what the last transition has made due, and says whether nothing is left of the buffer.
    #[inline(always)]
    pub(super) fn settle(&mut self, effects: &mut Effects) -> bool {
        if std::mem::take(&mut self.is_watched) {
            effects.push(Effect::Wake(Topic::Buffer(self.key.id)));
        }
        if self.holds > 0 || self.is_leased() || !(self.is_going || self.is_dropped) {
            return false;
        }
        self.is_going = false;
        if self.is_dropped || !self.needs_saving() {
            self.vacate(effects);
        }
        let is_gone = self.is_dropped && !self.is_promised;
        if is_gone {
            self.outdate(Contents::Zeros, effects);
            if let Place::At(anchor) = self.place {
                effects.push(Effect::RemoveAnchor(anchor));
            }
            // No key has this serial.
            self.key.serial = 0;
        }
        is_gone
    }

    #[inline(always)]
    fn vacate(&mut self, effects: &mut Effects) {
        if !self.is_dropped
            && let Err(failure) = self.check()
        {
            self.contents = Contents::Failed(failure);
        }
        if let OnDevice::Ready(Resident { home, uses, .. }) =
            std::mem::replace(&mut self.on_device, OnDevice::Absent)
        {
            effects.push(match home {
                Home::Pool(block) => Effect::Free(block, uses),
                Home::Fixed(fixed) => Effect::Retire(*fixed, uses),
            });
        }
    }

    /// Takes a backup of the present value in, unless the value has failed since it was made.
    pub fn store(&mut self, backup: Backup, effects: &mut Effects) {
        let replaced = match self.contents {
            // A block that has yet to be zeroed would pass for the value.
            Contents::Zeros if self.is_on_device() => Some(backup),
            Contents::Lent | Contents::Failed(_) => Some(backup),
            Contents::Zeros | Contents::Valid => {
                self.contents = Contents::Valid;
                let Backups { host, cold, .. } = &mut **self.backups.get_or_insert_default();
                if backup.is_cold() { cold } else { host }.replace(backup)
            }
        };
        discard(replaced, effects);
    }

    /// The same, for a raw copy that the user has too.
    pub fn share(&mut self, block: Arc<HostBlock>, effects: &mut Effects) {
        self.keep_raw();
        self.store(Backup::Raw(block), effects);
    }

    pub fn keep_raw(&mut self) {
        self.stays_raw = true;
    }

    /// Lets `backup` stand in for the host copy in `block`, if that is still the buffer's.
    pub fn replace_host_copy(
        &mut self,
        block: &Arc<HostBlock>,
        backup: Backup,
        effects: &mut Effects,
    ) {
        let own = self.host_copy().and_then(Backup::host_block);
        if own.is_some_and(|own| Arc::ptr_eq(own, block)) {
            self.drop_host_copy(effects);
            self.store(backup, effects);
        } else {
            effects.push(Effect::Discard(backup));
        }
    }

    pub(super) fn drop_host_copy(&mut self, effects: &mut Effects) {
        discard(self.backups.as_mut().and_then(|it| it.host.take()), effects);
    }

    /// Gives a buffer that nobody holds a new value, off the device.
    pub fn replace_value(&mut self, backup: Backup, effects: &mut Effects) {
        self.vacate(effects);
        self.outdate(Contents::Valid, effects);
        self.store(backup, effects);
    }

    #[inline]
    fn outdate(&mut self, contents: Contents, effects: &mut Effects) {
        self.contents = contents;
        self.stays_raw = false;
        if let Some(backups) = self.backups.take() {
            discard(backups.host, effects);
            discard(backups.cold, effects);
        }
    }

    fn note_served(&mut self, bytes: u64) {
        self.backups.iter_mut().for_each(|backups| backups.served += bytes);
    }

    /// `Absent` to `Rewriting`, if nobody shares its raw host copy, or its spilled one if
    /// `is_too_large` for the device. That is its only backup from now on.
    pub fn begin_rewrite(&mut self, is_too_large: bool, effects: &mut Effects) -> Option<Backup> {
        let Backups { host, cold, .. } = self.backups.as_deref_mut()?;
        let is_sole = match (&mut *host, &mut *cold) {
            (Some(Backup::Raw(block)), _) => Arc::get_mut(block).is_some(),
            (None, Some(Backup::Spilled(spilled))) => {
                is_too_large && Arc::get_mut(spilled).is_some()
            }
            _ => false,
        };
        if !is_sole || !matches!(self.on_device, OnDevice::Absent) {
            return None;
        }
        let backup = host.take().or_else(|| cold.take())?;
        self.outdate(Contents::Valid, effects);
        self.store(backup.clone(), effects);
        self.on_device = OnDevice::Rewriting;
        Some(backup)
    }

    /// `Rewriting` to `Absent`.
    pub fn end_rewrite(&mut self) {
        self.on_device = OnDevice::Absent;
    }

    /// Notes that `bytes` of a buffer that is too large for the device go there. Returns its raw
    /// copy, once, if that should now be packed.
    pub fn serve_part(&mut self, bytes: u64, pack: Pack) -> Option<(Arc<HostBlock>, Scheme)> {
        let is_due = self.wants_repacking(pack) && self.is_still();
        self.note_served(bytes);
        self.stays_raw |= is_due;
        let block = self.host_copy()?.host_block().filter(|_| is_due)?;
        Some((block.clone(), self.scheme(pack)?))
    }

    pub fn lease(&mut self) {
        self.leases += 1;
        self.is_going = false;
        self.resume_keeping();
    }

    pub fn end_lease(&mut self) {
        self.leases -= 1;
    }

    pub fn set_kept(&mut self, is_kept: bool) {
        self.keep = if is_kept { Keep::Yes } else { Keep::No };
        self.is_going &= !is_kept;
    }

    /// Lets a kept buffer leave until it is next held.
    pub(super) fn suspend_keeping(&mut self) {
        if self.keep == Keep::Yes {
            self.keep = Keep::Suspended;
        }
    }

    /// One that is going leaves all the same, since a request may count on its room.
    fn resume_keeping(&mut self) {
        if self.keep == Keep::Suspended && !self.is_going {
            self.keep = Keep::Yes;
        }
    }

    /// Notes a hint as it is given, so that of two whose tasks race, the later one holds.
    pub fn send_away(&mut self, is_away: bool) {
        self.is_sent_away = is_away;
        self.is_going &= is_away;
    }

    /// Takes back what sleep has done, but for the eviction.
    pub fn rouse(&mut self) {
        self.send_away(false);
        if self.is_on_device() {
            self.resume_keeping();
        }
    }

    /// Sends it away even if it is kept, and says whether it can leave.
    pub fn fall_asleep(&mut self) -> bool {
        let can_leave = self.is_movable() || self.is_only_kept();
        if can_leave {
            self.suspend_keeping();
            self.is_sent_away = true;
        }
        can_leave
    }

    /// Until a write through the loan is recorded, nothing would order later uses behind its work.
    pub fn lend_for_writing(&mut self, effects: &mut Effects) {
        self.outdate(Contents::Lent, effects);
    }

    pub fn promise(&mut self) {
        self.is_promised = true;
    }

    pub fn settle_promise(&mut self, failure: Option<Error>, effects: &mut Effects) {
        self.is_promised = false;
        failure.into_iter().for_each(|failure| self.outdate(Contents::Failed(failure), effects));
    }

    pub fn live_alone(&mut self) {
        self.place = Place::Alone;
    }

    /// Its next block, and each after that, lies at `anchor`.
    pub fn anchor(&mut self, anchor: NodeId) {
        self.place = Place::At(anchor);
    }

    /// Changes places on the device with a buffer that has the same value. Nobody holds either.
    pub(super) fn exchange_blocks(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.on_device, &mut other.on_device);
    }

    pub(super) fn watch(&mut self) {
        self.is_watched = true;
    }

    /// Its last handle is gone.
    #[inline]
    pub fn abandon(&mut self) {
        self.is_dropped = true;
        self.keep = Keep::No;
    }
}

#[inline]
fn discard(backup: Option<Backup>, effects: &mut Effects) {
    if let Some(backup) = backup {
        effects.push(Effect::Discard(backup));
    }
}
