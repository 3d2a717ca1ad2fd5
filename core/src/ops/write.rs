//! Writes a tensor from the host.

use std::ops::Range;
use std::sync::Arc;

use super::read::read;
use crate::backend::COPY_ALIGNMENT;
use crate::error::Result;
use crate::memory::HostBlock;
use crate::mover::{self, Storage};
use crate::residency::{Access, Backup, Occasion, Purpose};
use crate::transfer::{Input, Link, ReadAt, Target, UploadProgress};

/// Fills blank storage, in the nearest tier that has room for it without an eviction.
pub(crate) async fn load(storage: &Storage, input: Input<'_>) -> Result<()> {
    match storage.size == 0 || mover::place_if_free(storage).await {
        true => write(storage, 0, storage.size, input).await,
        false => store_off_device(storage, input).await,
    }
}

/// Puts blank storage in the tier that `load` would choose, to be written there in pieces.
pub(crate) async fn reserve(storage: &Storage) -> Result<()> {
    match storage.size == 0 || mover::place_if_free(storage).await {
        true => Ok(()),
        false => store_off_device(storage, Backup::Zeros.input()).await,
    }
}

async fn store_off_device(storage: &Storage, input: Input<'_>) -> Result<()> {
    let mover = &storage.mover;
    let host = match mover::try_allocate_host(mover, storage.size) {
        None if mover.spill.is_none() => Some(mover::allocate_host(mover, storage.size).await??),
        host => host,
    };
    store(storage, host, input).await
}

/// Makes `input` the value, in `host` or else on the disk.
async fn store(storage: &Storage, host: Option<Arc<HostBlock>>, input: Input<'_>) -> Result<()> {
    let backup = match host {
        None => mover::write_to_disk(&storage.mover, storage.size, input).await?,
        Some(host) => {
            // SAFETY: the block is new, and not shared yet.
            let target = Target::new(unsafe { host.bytes_mut() });
            storage.mover.link.copy_all_on_host(input, target, 0).await?;
            Backup::Raw(host)
        }
    };
    storage.replace_value(backup).await;
    Ok(())
}

/// Writes `len` bytes of `input` at `offset`. It returns when the last of them is queued.
pub(crate) async fn write(
    storage: &Storage,
    offset: u64,
    len: u64,
    input: Input<'_>,
) -> Result<()> {
    storage.promise_settled().await?;
    let end = offset + len;
    let first = offset.next_multiple_of(COPY_ALIGNMENT).min(end);
    // The tensor's own end is padded, so the last word there can be written whole.
    let last = if end == storage.size { end } else { (end - end % COPY_ALIGNMENT).max(first) };
    write_aligned(storage, first, last - first, input.skip(first - offset)).await?;
    for edge in [offset..first, last..end].into_iter().filter(|edge| !edge.is_empty()) {
        let input = input.skip(edge.start - offset);
        Box::pin(write_within_word(storage, edge, input)).await?;
    }
    Ok(())
}

async fn write_within_word(storage: &Storage, range: Range<u64>, input: Input<'_>) -> Result<()> {
    let start = range.start - range.start % COPY_ALIGNMENT;
    let mut word = [0; COPY_ALIGNMENT as usize];
    let word = &mut word[..(storage.size - start).min(COPY_ALIGNMENT) as usize];
    read(storage, start, Target::new(word)).await?;
    input.read_at(0, &mut word[(range.start - start) as usize..(range.end - start) as usize])?;
    write_aligned(storage, start, word.len() as u64, Input::slice(word)).await
}

async fn write_aligned(storage: &Storage, offset: u64, len: u64, input: Input<'_>) -> Result<()> {
    let link = &storage.mover.link;
    let mut access = if len == storage.size { Access::Overwrite } else { Access::Update };
    let mut progress = UploadProgress::default();
    let mut is_outbid = false;
    while progress.done < len {
        let range = offset..offset + len;
        if let Some(batch) =
            storage.rewrite(|it| rewrite(link, it, range, input, &mut progress.done))
        {
            batch?;
            access = Access::Update;
            progress.stall = None;
        } else if !storage.can_be_on_device() || (is_outbid && !storage.is_on_device()) {
            return Box::pin(write_anew(storage, offset..offset + len, input)).await;
        } else {
            let mut holds = match mover::acquire_for_upload(storage, access).await {
                // The budget was lowered just now.
                Err(error) if error.shortage().is_some_and(|it| it.requested > it.capacity) => {
                    continue;
                }
                holds => holds?,
            };
            holds.occasion = Occasion::Upload;
            let Some(hold) = holds.items.first_mut() else {
                is_outbid = true;
                continue;
            };
            let room = hold.block().part(offset, len.next_multiple_of(COPY_ALIGNMENT));
            progress.written = hold.written.clone();
            let batch = link.upload(input, &room, len, &hold.uses, &mut progress);
            hold.uses.merge(&progress.writes);
            if progress.touched {
                hold.record_write(progress.written.take());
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

/// Writes one batch of `input` to `range` of a backup that nothing else touches, from `*done` on.
fn rewrite(
    link: &Link,
    backup: &Backup,
    range: Range<u64>,
    input: Input<'_>,
    done: &mut u64,
) -> Result<()> {
    match backup {
        Backup::Raw(host) => {
            // SAFETY: this reference and the buffer's are the only ones, and nobody gets another.
            let bytes = unsafe { &mut host.bytes_mut()[range.start as usize..range.end as usize] };
            link.copy_on_host(input, Target::new(bytes), done)
        }
        Backup::Spilled(spilled) => {
            let start = range.start + *done;
            *done += spilled.patch(start, range.end - start, |new| input.read_at(*done, new))?;
            Ok(())
        }
        _ => unreachable!("no other backup is written in place"),
    }
}

/// Gives a tensor that gets no place on the device a new backup, with `range` replaced.
async fn write_anew(storage: &Storage, range: Range<u64>, new: Input<'_>) -> Result<()> {
    let host = match mover::allocate_host(&storage.mover, storage.size).await? {
        Err(_) if storage.mover.spill.is_some() => None,
        host => Some(host?),
    };
    let old = match range == (0..storage.size) {
        true => Backup::Zeros,
        false => mover::backup(storage, Purpose::Backup).await?,
    };
    store(storage, host, Input::source(&Patched { old: old.input(), new, range })).await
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
        let start = place(self.range.start);
        let end = place(self.range.end);
        self.old.read_at(offset, &mut buffer[..start])?;
        if start < end {
            self.new.read_at(offset + start as u64 - self.range.start, &mut buffer[start..end])?;
        }
        self.old.read_at(offset + end as u64, &mut buffer[end..])
    }
}
