//! An operation's buffers, which it gets all together or not at all.

use smallvec::SmallVec;

use super::refusal::refuse;
use super::{Access, Evictor, Hold, Key, Progress, Table, Topic, Wait};
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Operation,
    /// It is the computation that has promised the buffers, so it does not wait for that.
    Promiser,
    /// It leaves out the buffers that are gone, that were sent away since, or that have no value.
    Hint,
}

#[derive(Clone)]
pub(crate) struct Request {
    /// Sorted, with no key twice.
    needs: SmallVec<[(Key, Access); 4]>,
    kind: Kind,
    /// Its work can be done on the host, if others keep taking the room.
    pub can_give_way: bool,
}

/// What an attempt has come to.
pub(crate) enum Outcome {
    /// In the order of their keys, and without the empty buffers.
    Ready(Vec<Hold>),
    Wait(Wait),
    /// The same, but not in the request's turn, since the computation that it waits for may need one.
    Promised(Wait),
    /// Ask again, with an evictor, in the request's turn.
    NeedsTurn,
    Again,
}

impl Request {
    /// Tensors that share a buffer may name it twice.
    pub fn new(needs: impl IntoIterator<Item = (Key, Access)>) -> Self {
        let mut needs: SmallVec<[_; 4]> = needs.into_iter().collect();
        needs.sort_unstable_by_key(|&(key, _)| key);
        needs.dedup_by(|(key, access), (earlier, merged)| {
            if key == earlier && access != merged {
                *merged = Access::Update;
            }
            key == earlier
        });
        Self { needs, kind: Kind::Operation, can_give_way: false }
    }

    pub fn for_promiser(self) -> Self {
        Self { kind: Kind::Promiser, ..self }
    }

    pub fn hint(keys: impl IntoIterator<Item = Key>) -> Self {
        Self { kind: Kind::Hint, ..Self::new(keys.into_iter().map(|key| (key, Access::Read))) }
    }

    pub fn contains(&self, key: Key) -> bool {
        self.needs.binary_search_by_key(&key, |&(key, _)| key).is_ok()
    }

    /// Whether the values that it needs are on the device, and nothing will have to leave that.
    pub fn is_settled(&self, table: &Table, unused: u64) -> bool {
        let is_there = |&(key, access): &(Key, Access)| {
            access == Access::Overwrite || table[key].size() == 0 || table[key].is_on_device()
        };
        table.excess() <= unused && self.needs.iter().all(is_there)
    }

    /// Holds all of the buffers, or none. Only with an `evictor` does it make room, and then it also
    /// holds what that has displaced.
    pub fn acquire(&mut self, table: &mut Table, evictor: Option<&mut Evictor>) -> Result<Outcome> {
        if self.kind == Kind::Hint {
            let is_wanted =
                |key| table.get(key).is_some_and(|it| it.is_valid() && !it.is_sent_away());
            self.needs.retain(|(key, _)| is_wanted(*key));
        }
        let with_displaced;
        let mut request = &*self;
        if let Some(evictor) = evictor.as_ref().filter(|evictor| !evictor.displaced.is_empty()) {
            let is_extra = |key: &&Key| {
                !self.contains(**key) && table.get(**key).is_some_and(|it| it.check().is_ok())
            };
            let extra = evictor.displaced.iter().filter(is_extra).map(|&key| (key, Access::Read));
            with_displaced = Self::new(self.needs.iter().copied().chain(extra)).for_promiser();
            request = &with_displaced;
        }
        request.attempt(table, evictor)
    }

    fn attempt(&self, table: &mut Table, evictor: Option<&mut Evictor>) -> Result<Outcome> {
        let mut wanted = 0u64;
        for &(key, access) in &self.needs {
            let buffer = table.get(key).ok_or_else(|| Error::invalid("the tensor is gone"))?;
            if buffer.is_promised() && self.kind == Kind::Operation {
                return Ok(Outcome::Promised(buffer.change()));
            } else if buffer.size() == 0 {
                continue;
            } else if let Some(wait) = buffer.obstacle(access)? {
                return Ok(Outcome::Wait(wait));
            }
            // A swap-in that failed is simply made again.
            if buffer.has_backup() && buffer.holds() == 0 && buffer.check_block().is_err() {
                table.update(key, |buffer, _| buffer.give_up_block());
            }
            if !table[key].is_on_device() {
                wanted = wanted.saturating_add(table.limits().rounded(table[key].size()));
            }
        }
        match if wanted > 0 { self.check_possible(table) } else { Ok(()) } {
            // Unified memory that is on its way out may be what stands in the way.
            Err(refusal) if refusal.kind() == ErrorKind::FullNow && table.is_retiring() => {
                return Ok(Outcome::Wait(Wait::Change(Topic::Anything)));
            }
            checked => checked?,
        }
        match evictor {
            None if wanted > table.spare() || table.is_draining => return Ok(Outcome::NeedsTurn),
            Some(evictor) if wanted > table.free() => {
                match evictor.evict(table, wanted - table.free(), &self.keys(), None)? {
                    Progress::Freed if wanted > table.free() => return Ok(Outcome::Again),
                    Progress::Pending => return Ok(Outcome::Wait(Wait::Change(Topic::Anything))),
                    // The budget has room, and the driver may have more than when it last refused.
                    Progress::Freed | Progress::Stuck => {}
                }
            }
            _ => {}
        }
        let mut holds = Vec::with_capacity(self.needs.len());
        for &(key, access) in &self.needs {
            if table[key].size() > 0 {
                table.add_hold(key, access, &mut holds);
            }
        }
        Ok(Outcome::Ready(holds))
    }

    /// Makes `bytes` more room, since the pool had no block although the budget has room.
    pub fn relieve(
        &self,
        table: &mut Table,
        evictor: &mut Evictor,
        bytes: u64,
    ) -> Result<Progress> {
        let mut own = self.keys();
        own.retain(|key| table.get(*key).is_some());
        match evictor.evict(table, bytes, &own, None)? {
            Progress::Stuck => evictor.compact(table, &own),
            progress => Ok(progress),
        }
    }

    /// Refuses buffers that have failed, or that no eviction could make room for.
    pub fn check(&self, table: &Table) -> Result<()> {
        let mut buffers = self.needs.iter().map(|&(key, _)| &table[key]);
        buffers.try_for_each(|buffer| if buffer.size() > 0 { buffer.check() } else { Ok(()) })?;
        self.check_possible(table)
    }

    fn check_possible(&self, table: &Table) -> Result<()> {
        let limits = table.limits();
        let mut wanted = 0u64;
        for buffer in self.needs.iter().map(|&(key, _)| &table[key]) {
            if !buffer.is_fixed() && !buffer.is_leased() {
                let is_too_large = buffer.size() > limits.largest_block;
                wanted = wanted.saturating_add(limits.rounded(buffer.size()));
                if is_too_large || wanted > limits.capacity.saturating_sub(table.totals().leased) {
                    return Err(self.refuse(table, None));
                }
            }
        }
        Ok(())
    }

    /// Why the buffers cannot be on the device. `refusal` is the driver's.
    pub fn refuse(&self, table: &Table, refusal: Option<Error>) -> Error {
        refuse(table, self.keys().into_iter().filter(|&key| table.get(key).is_some()), refusal)
    }

    fn keys(&self) -> SmallVec<[Key; 4]> {
        self.needs.iter().map(|&(key, _)| key).collect()
    }
}
