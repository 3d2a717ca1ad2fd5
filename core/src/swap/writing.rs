//! Writes a tensor from the host, in whichever tier it is.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use futures_lite::future::or;

use super::entry::{Backup, Motion};
use super::placement::Obstacle;
use super::saving::Purpose;
use super::{Access, Pins, Storage};
use crate::backend::COPY_ALIGNMENT;
use crate::error::Result;
use crate::memory::SpillFile;
use crate::transfer::{Input, ReadAt, Target, UploadProgress};

/// A backup that is the only copy, and that nothing else touches until this is dropped.
struct Rewrite<'a> {
    storage: &'a Storage,
    backup: Backup,
}

impl Rewrite<'_> {
    /// Writes one batch of `len` bytes of `input` at `offset`, from `*done` on.
    fn advance(self, offset: u64, len: u64, input: Input<'_>, done: &mut u64) -> Result<()> {
        match &self.backup {
            Backup::Raw(host) => {
                // SAFETY: this reference and the entry's are the only ones, and the rewrite keeps it so.
                let bytes = unsafe { &mut host.bytes_mut()[offset as usize..][..len as usize] };
                self.storage.swap.link.copy_on_host(input, Target::new(bytes), done)
            }
            Backup::Spilled(spilled) => {
                *done +=
                    spilled.patch(offset + *done, len - *done, |new| input.read_at(*done, new))?;
                Ok(())
            }
            Backup::Packed(_) | Backup::Zeros => unreachable!("these are not written in place"),
        }
    }
}

impl Drop for Rewrite<'_> {
    fn drop(&mut self) {
        self.backup = Backup::Zeros;
        let mut table = self.storage.swap.lock();
        table.update(self.storage.key.id, |entry| entry.motion = Motion::Still);
        table.announce_release();
    }
}

/// An old value with `range` replaced.
struct Patched<'a> {
    old: Input<'a>,
    new: Input<'a>,
    range: Range<u64>,
}

impl ReadAt for Patched<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let place = |at: u64| at.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let (start, end) = (place(self.range.start), place(self.range.end));
        self.old.read_at(offset, &mut buffer[..start])?;
        if start < end {
            self.new.read_at(offset + start as u64 - self.range.start, &mut buffer[start..end])?;
        }
        self.old.read_at(offset + end as u64, &mut buffer[end..])
    }
}

impl Storage {
    /// Fills blank storage, in the nearest tier that has room for it without an eviction.
    pub async fn load(&self, input: Input<'_>) -> Result<()> {
        match self.place_on_device().await? {
            true => self.write(0, self.size, input).await,
            false => self.store_off_device(input).await,
        }
    }

    /// Puts blank storage in the tier that `load` would choose, to be written there in pieces.
    pub async fn reserve(&self) -> Result<()> {
        match self.place_on_device().await? {
            true => Ok(()),
            false => self.store_off_device(Backup::Zeros.input()).await,
        }
    }

    async fn place_on_device(&self) -> Result<bool> {
        if self.size == 0 {
            return Ok(true);
        }
        self.swap.lock().history.observe_load(self.key.id);
        self.swap.persist(|table, _| Ok(table.place_loaded(self.key.id))).await
    }

    async fn store_off_device(&self, input: Input<'_>) -> Result<()> {
        let (swap, id, size) = (&self.swap, self.key.id, self.size);
        let host = match (swap.try_allocate_host(size), &swap.spill) {
            (Ok(Some(host)), _) => host,
            (_, Some(file)) => return self.rewrite_on_disk(file, 0..size, input).await,
            (_, None) => swap.allocate_host(size).await??,
        };
        // SAFETY: the block is new, and not shared yet.
        swap.link.copy_all_on_host(input, Target::new(unsafe { host.bytes_mut() }), 0).await?;
        swap.lock().store(id, Backup::Raw(host));
        Ok(())
    }

    /// Writes `len` bytes of `input` at `offset`. It returns when the last of them is queued.
    pub async fn write(&self, offset: u64, len: u64, input: Input<'_>) -> Result<()> {
        self.promise_settled().await;
        let end = offset + len;
        let first = offset.next_multiple_of(COPY_ALIGNMENT).min(end);
        // The tensor's own end is padded, so the last word there can be written whole.
        let last = if end == self.size { end } else { (end - end % COPY_ALIGNMENT).max(first) };
        self.write_aligned(first, last - first, input.skip(first - offset)).await?;
        for edge in [offset..first, last..end].into_iter().filter(|edge| !edge.is_empty()) {
            Box::pin(self.write_within_word(edge.start, edge.end, input.skip(edge.start - offset)))
                .await?;
        }
        Ok(())
    }

    async fn write_within_word(&self, start: u64, end: u64, input: Input<'_>) -> Result<()> {
        let word_start = start - start % COPY_ALIGNMENT;
        let mut word = [0; COPY_ALIGNMENT as usize];
        let word = &mut word[..(self.size - word_start).min(COPY_ALIGNMENT) as usize];
        self.read(word_start, Target::new(word)).await?;
        input.read_at(0, &mut word[(start - word_start) as usize..(end - word_start) as usize])?;
        self.write_aligned(word_start, word.len() as u64, Input::slice(word)).await
    }

    async fn write_aligned(&self, offset: u64, len: u64, input: Input<'_>) -> Result<()> {
        let link = &self.swap.link;
        let mut access = if len == self.size { Access::Overwrite } else { Access::Update };
        let mut progress = UploadProgress::default();
        while progress.done < len {
            if let Some(rewrite) = self.begin_rewrite() {
                rewrite.advance(offset, len, input, &mut progress.done)?;
                (access, progress.stall) = (Access::Update, None);
            } else if !self.can_be_on_device() {
                return Box::pin(self.write_anew(offset..offset + len, input)).await;
            } else {
                let Some(acquired) = self.acquire_unless_outbid(access).await else {
                    return Box::pin(self.write_anew(offset..offset + len, input)).await;
                };
                let mut pins = match acquired {
                    // The budget was lowered just now.
                    Err(error)
                        if error
                            .shortage()
                            .is_some_and(|short| short.requested > short.capacity) =>
                    {
                        continue;
                    }
                    pins => pins?,
                };
                pins.is_use = false;
                let item = &mut pins.items[0];
                let room = item.block.part(offset, len.next_multiple_of(COPY_ALIGNMENT));
                progress.written = item.written.clone();
                let batch = link.upload(input, &room, len, &item.uses, &mut progress);
                item.uses.merge(&progress.writes);
                if progress.touched {
                    item.record_write(progress.written.take());
                    access = Access::Update;
                }
                batch?;
            }
            if progress.done < len {
                link.pause(progress.stall).await;
            }
        }
        Ok(())
    }

    async fn acquire_unless_outbid(&self, access: Access) -> Option<Result<Pins>> {
        let (swap, needs) = (&self.swap, [(self, access)]);
        let acquiring = async { Some(swap.acquire(&needs, swap.link.streams.upload).await) };
        // Only a poll of `acquiring` changes this, so it needs no waker.
        let outbid = poll_fn(|_| match swap.lock()[self.key.id].is_outbid() {
            true => Poll::Ready(None),
            false => Poll::Pending,
        });
        or(acquiring, outbid).await
    }

    /// `None` unless the tensor is off the device, with a backup that nobody shares: a raw one on the
    /// host, or one on the disk that is too large for the device.
    fn begin_rewrite(&self) -> Option<Rewrite<'_>> {
        let mut table = self.swap.lock();
        let (entry, is_too_large) = (&table[self.key.id], self.size > table.pool.largest_block());
        if !entry.has_backup() || entry.resident.is_some() || entry.motion != Motion::Still {
            return None;
        }
        let (backup, outdated) = table.update(self.key.id, |entry| {
            let is_sole = match (&mut entry.host, &mut entry.disk) {
                (Some(Backup::Raw(host)), _) => Arc::get_mut(host).is_some(),
                (None, Some(spilled)) => is_too_large && Arc::get_mut(spilled).is_some(),
                _ => false,
            };
            let mut nearest_first = is_sole.then(|| entry.outdate())?;
            let backup = nearest_first.next()?;
            entry.store(backup.clone());
            entry.motion = Motion::Rewriting;
            Some((backup, nearest_first))
        })?;
        table.deferred.garbage.extend(outdated);
        Some(Rewrite { storage: self, backup })
    }

    /// Gives a tensor that gets no place on the device a new backup, with `range` replaced.
    async fn write_anew(&self, range: Range<u64>, new: Input<'_>) -> Result<()> {
        let host = match (self.swap.allocate_host(self.size).await?, &self.swap.spill) {
            (Err(_), Some(file)) => return self.rewrite_on_disk(file, range, new).await,
            (host, _) => host?,
        };
        let old = self.old_value(&range).await?;
        let patched = Patched { old: old.input(), new, range };
        // SAFETY: the block is new, and not shared yet.
        let target = Target::new(unsafe { host.bytes_mut() });
        self.swap.link.copy_all_on_host(Input::source(&patched), target, 0).await?;
        self.replace_value(Backup::Raw(host)).await
    }

    async fn rewrite_on_disk(
        &self,
        file: &Arc<SpillFile>,
        range: Range<u64>,
        new: Input<'_>,
    ) -> Result<()> {
        let old = self.old_value(&range).await?;
        let patched = Patched { old: old.input(), new, range };
        let spilled = self.swap.write_to_disk(file, self.size, Input::source(&patched)).await?;
        self.replace_value(Backup::Spilled(Arc::new(spilled))).await
    }

    async fn old_value(&self, replaced: &Range<u64>) -> Result<Backup> {
        if *replaced == (0..self.size) {
            return Ok(Backup::Zeros);
        }
        self.saved(Purpose::Backup).await
    }

    async fn replace_value(&self, backup: Backup) -> Result<()> {
        let id = self.key.id;
        self.swap
            .persist(|table, _| {
                // With a higher budget, the old value may have been prefetched meanwhile.
                if table[id].pins > 0 {
                    return Ok(Err(Obstacle::Pins(table.epoch)));
                }
                table.vacate(id);
                let outdated = table.update(id, |entry| {
                    entry.failure = None;
                    entry.outdate()
                });
                table.deferred.garbage.extend(outdated);
                table.store(id, backup.clone());
                Ok(Ok(()))
            })
            .await
    }
}
