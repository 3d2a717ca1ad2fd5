//! A tensor's bytes, wherever they are, and reading and writing them from the host.

use std::sync::Arc;

use super::table::{Entry, EntryId, Motion};
use super::{Access, Swap};
use crate::backend::COPY_ALIGNMENT;
use crate::error::Result;
use crate::memory::HostBlock;
use crate::transfer::{DownloadProgress, Input, Target, UploadProgress};

/// The owner of an entry in the table. Callers have checked every range against `size`, and
/// one that writes has the only handle to the tensor.
pub(crate) struct Storage {
    pub swap: Arc<Swap>,
    pub size: u64,
    pub(super) id: EntryId,
}

impl Storage {
    /// Storage that takes no memory until it is used.
    pub fn blank(swap: &Arc<Swap>, size: u64) -> Self {
        Self { swap: swap.clone(), size, id: swap.lock().insert(Entry::new(size, None)) }
    }

    pub fn from_host(swap: &Arc<Swap>, host: Arc<HostBlock>) -> Self {
        Self {
            swap: swap.clone(),
            size: host.size,
            id: swap.lock().insert(Entry::new(host.size, Some(host))),
        }
    }

    /// Storage to be written in full: on the device if that evicts nothing, otherwise on the host.
    pub fn where_there_is_room(swap: &Arc<Swap>, size: u64) -> Result<Self> {
        let storage = Self::blank(swap, size);
        if size == 0 || swap.lock().place_if_room(storage.id, swap.link.streams.upload) {
            return Ok(storage);
        }
        Ok(Self::from_host(swap, swap.link.host.allocate(size)?))
    }

    pub fn is_on_device(&self) -> bool {
        self.size == 0 || self.swap.lock()[self.id].resident.is_some()
    }

    pub fn can_be_on_device(&self) -> bool {
        self.size <= self.swap.largest_resident || self.is_on_device()
    }

    pub fn allocated_size(&self) -> u64 {
        let table = self.swap.lock();
        Some(table[self.id].block_size())
            .filter(|&size| size > 0)
            .unwrap_or(table.pool.rounded(self.size))
    }

    pub fn host_copy(&self) -> Option<Arc<HostBlock>> {
        self.swap.lock()[self.id].host.clone()
    }

    /// Waits for the last write, and says how it went.
    pub async fn ready(&self) -> Result<()> {
        self.promise_settled().await;
        let written = self.swap.lock()[self.id].resident.as_ref().and_then(|r| r.written.clone());
        if let Some(written) = written {
            self.swap.link.streams.wait(written.fence()).await;
        }
        self.swap.lock()[self.id].check()
    }

    /// Fills `target` from `offset` on. A host copy serves if there is one.
    pub async fn read(&self, offset: u64, target: Target<'_>) -> Result<()> {
        let link = &self.swap.link;
        self.promise_settled().await;
        let mut progress = DownloadProgress::default();
        while progress.done() < target.len() {
            if let Some(host) = self.host_copy() {
                let done = std::mem::take(&mut progress).done();
                return link.copy_all_on_host(Input::block(&host).skip(offset), target, done).await;
            }
            let mut pins =
                match self.swap.acquire(&[(self, Access::Read)], link.streams.download).await {
                    // It was evicted just now, and finds no room to come back.
                    Err(_) if self.host_copy().is_some() => continue,
                    pins => pins?,
                };
            let item = &mut pins.items[0];
            let batch =
                link.download(&item.block, offset, item.written.as_ref(), target, &mut progress);
            item.uses.merge(&progress.reads);
            drop(pins);
            batch?;
            if progress.done() < target.len() {
                link.pause(progress.stall).await;
            }
        }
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
            if let Some(host) = self.host_copy_to_write() {
                // SAFETY: this reference and the entry's are the only ones, and the sole writer keeps it so.
                let bytes = unsafe { &mut host.bytes_mut()[offset as usize..][..len as usize] };
                link.copy_on_host(input, Target::new(bytes), &mut progress.done)?;
                (access, progress.stall) = (Access::Update, None);
            } else if !self.can_be_on_device() {
                Box::pin(self.make_own_host_copy()).await?;
                continue;
            } else {
                let mut pins = self.swap.acquire(&[(self, access)], link.streams.upload).await?;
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

    /// The host copy, if it is the only copy and nobody shares it.
    fn host_copy_to_write(&self) -> Option<Arc<HostBlock>> {
        let mut table = self.swap.lock();
        let entry = &table[self.id];
        if entry.host.is_none() || entry.resident.is_some() || entry.motion != Motion::Still {
            return None;
        }
        table.update(self.id, |entry| {
            let host = entry.host.as_mut()?;
            Arc::get_mut(host).is_some().then(|| host.clone())
        })
    }

    async fn make_own_host_copy(&self) -> Result<()> {
        let link = &self.swap.link;
        let own = link.host.allocate(self.size)?;
        if let Some(shared) = self.host_copy() {
            // SAFETY: the block is new, and not shared yet.
            let target = Target::new(unsafe { own.bytes_mut() });
            link.copy_all_on_host(Input::block(&shared), target, 0).await?;
        }
        let mut table = self.swap.lock();
        let shared = table.update(self.id, |entry| {
            entry.blank = false;
            entry.host.replace(own)
        });
        table.garbage.extend(shared);
        Ok(())
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let mut table = self.swap.lock();
        table.update(self.id, |entry| entry.abandoned = true);
        table.announce_release();
    }
}
