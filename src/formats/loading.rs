//! From entries to tensors.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_lite::future::yield_now;

use tensorferry_core::__private::{
    reserve, reserve_if_free, staging_budget, write_part, write_widened,
};

use super::Entry;
use super::blob::Blob;
use super::content::{Content, PIECE, Reach, read_new};
use super::progress::Meter;
use super::read_ahead::read_ahead;
use crate::{Device, Error, ErrorKind, KIB, ReadAt, Result, Tensor, TensorMut};

/// Remote entries of up to this size load faster in groups than one by one.
pub(super) const TINY: u64 = 256 * KIB;

pub(super) async fn load(
    device: &Device,
    entries: &[Entry],
    meter: &mut Meter<'_>,
) -> Result<Vec<Tensor>> {
    #[cfg(all(feature = "object-store", not(target_family = "wasm")))]
    let mut tensors = super::network::streaming::load_leading(device, entries, meter).await?;
    #[cfg(not(all(feature = "object-store", not(target_family = "wasm"))))]
    let mut tensors = Vec::new();
    tensors.extend(load_in_order(device, &entries[tensors.len()..], meter).await?);
    tensors.iter().zip(entries).for_each(|(tensor, entry)| tensor.set_name(&entry.name));
    Ok(tensors)
}

/// Loads small neighbours as a group, and each large one by itself.
async fn load_in_order(
    device: &Device,
    entries: &[Entry],
    meter: &mut Meter<'_>,
) -> Result<Vec<Tensor>> {
    let entries = &*read_ahead(entries, staging_budget(device));
    let mut tensors = Vec::with_capacity(entries.len());
    let mut buffer = Vec::new();
    for group in groups(entries) {
        let widened = load_widened(device, &group[0], &mut buffer, meter).await;
        let widened = widened.map_err(|error| group[0].blame(error))?;
        match group {
            _ if widened.is_some() => tensors.extend(widened),
            [entry] if goes_in_pieces(entry) => {
                let loaded = load_in_pieces(device, entry, &mut buffer, meter).await;
                tensors.push(loaded.map_err(|error| entry.blame(error))?);
            }
            _ => tensors.extend(load_group(device, group, meter).await?),
        }
        if tensors.len() < entries.len() {
            yield_now().await;
        }
    }
    Ok(tensors)
}

/// A range reader's entry is loaded, since a device's threads cannot wait for it.
pub(super) async fn attach(device: &Device, entries: &[Entry]) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(entries.len());
    let decoder = Default::default();
    for run in entries.chunk_by(|a, b| a.is_a_source() == b.is_a_source()) {
        if !run[0].is_a_source() {
            let total = run.iter().map(Entry::byte_len).sum();
            tensors.extend(load(device, run, &mut Meter::new(total, |_| {})).await?);
            continue;
        }
        for entry in run {
            let tensor = device.attach(entry.decoded_by(&decoder), entry.dtype, &entry.shape)?;
            tensor.set_name(&entry.name);
            tensors.push(tensor);
        }
    }
    Ok(tensors)
}

/// A remote entry's pieces are at hand, so only a tiny one gains by being copied into a group.
fn goes_in_pieces(entry: &Entry) -> bool {
    match entry.content.reach() {
        Reach::Local => matches!(entry.content, Content::Buffered(_)) && entry.byte_len() > PIECE,
        _ => entry.byte_len() > TINY,
    }
}

/// Each is one entry, or has at most a piece of bytes and none that is widened.
fn groups(mut entries: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    std::iter::from_fn(move || {
        let mut size = 0;
        let fitting = entries.iter().take_while(|entry| {
            size += entry.byte_len();
            size <= PIECE && !goes_in_pieces(entry) && entry.before_widening().is_none()
        });
        let count = fitting.count().max(1);
        entries.split_off(..count)
    })
}

/// Sends an entry that is cast up in its narrow form, if the device has room for it.
async fn load_widened(
    device: &Device,
    entry: &Entry,
    buffer: &mut Vec<u8>,
    meter: &mut Meter<'_>,
) -> Result<Option<Tensor>> {
    let narrow = entry.before_widening().filter(|_| device.capabilities().strided_copies);
    let Some(narrow) = narrow else { return Ok(None) };
    let Some(mut tensor) = reserve_if_free(device, entry.dtype, &entry.shape).await else {
        return Ok(None);
    };
    if let Content::Direct(source) = &narrow.content {
        let all = 0..entry.shape.element_count();
        write_widened(&mut tensor, all, &**source, narrow.offset, narrow.dtype).await?;
        meter.advance(entry.byte_len());
        return Ok(Some(tensor.freeze()));
    }
    let mut pieces = narrow.content.pieces(narrow.range());
    let mut done = 0;
    while let Some(piece) = pieces.next(buffer).await? {
        let count = piece.len() as u64 * 8 / narrow.dtype.bits();
        write_widened(&mut tensor, done..done + count, &piece, 0, narrow.dtype).await?;
        done += count;
        meter.advance(count * entry.dtype.bits() / 8);
    }
    Ok(Some(tensor.freeze()))
}

pub(super) async fn load_into(entry: &Entry, target: &mut TensorMut) -> Result<()> {
    let size = entry.byte_len();
    if size > target.byte_len() {
        let message = format!("its {size} bytes do not fit in {target:?}");
        return Err(entry.blame(Error::new(ErrorKind::OutOfBounds, message)));
    } else if entry.content.reach() == Reach::Local {
        return write_part(target, 0, size, entry).await;
    }
    let entry = &read_ahead(std::slice::from_ref(entry), staging_budget(target.device()))[0];
    let written = write_pieces(entry, target, &mut Vec::new(), &mut Meter::new(size, |_| {})).await;
    written.map_err(|error| entry.blame(error))
}

async fn load_in_pieces(
    device: &Device,
    entry: &Entry,
    buffer: &mut Vec<u8>,
    meter: &mut Meter<'_>,
) -> Result<Tensor> {
    let mut tensor = reserve(device, entry.dtype, &entry.shape).await?;
    write_pieces(entry, &mut tensor, buffer, meter).await.map(|()| tensor.freeze())
}

async fn write_pieces(
    entry: &Entry,
    tensor: &mut TensorMut,
    buffer: &mut Vec<u8>,
    meter: &mut Meter<'_>,
) -> Result<()> {
    let mut pieces = entry.content.pieces(entry.range());
    let mut offset = 0;
    while let Some(piece) = pieces.next(buffer).await? {
        tensor.write_bytes(offset, piece).await?;
        offset += piece.len() as u64;
        meter.advance(piece.len() as u64);
    }
    Ok(())
}

async fn load_group(
    device: &Device,
    group: &[Entry],
    meter: &mut Meter<'_>,
) -> Result<Vec<Tensor>> {
    let read = &AtomicU64::new(0);
    let mut parts = Vec::with_capacity(group.len());
    for run in group.chunk_by(are_read_together) {
        let (source, start) = source_of(run).await.map_err(|error| run[0].blame(error))?;
        parts.extend(run.iter().map(|entry| {
            let part = Part { entry, source: source.clone(), offset: entry.offset - start, read };
            (part, entry.dtype, &entry.shape)
        }));
    }
    let size = group.iter().map(Entry::byte_len).sum::<u64>();
    let mut told = 0;
    let mut loading = device.load_many(parts);
    // Between polls no copy is running, so the callback may do as it likes.
    let tensors = poll_fn(|cx| {
        let polled = Pin::new(&mut loading).poll(cx);
        // A batch that was cut short reads some bytes twice.
        let done = read.load(Ordering::Relaxed).min(size);
        meter.advance(done - std::mem::replace(&mut told, done));
        polled
    });
    tensors.await
}

/// Neighbours in one content are one read.
pub(super) fn are_read_together(first: &Entry, second: &Entry) -> bool {
    let (Content::Buffered(a), Content::Buffered(b)) = (&first.content, &second.content) else {
        return false;
    };
    Arc::ptr_eq(a, b) && first.range().end == second.offset
}

/// A source that has the run's bytes, and where in their content that source starts.
async fn source_of(run: &[Entry]) -> Result<(Arc<dyn ReadAt>, u64)> {
    let first = &run[0];
    if let Content::Direct(source) = &first.content {
        return Ok((source.clone(), 0));
    }
    let end = run[run.len() - 1].range().end;
    let bytes = read_new(first.content.cursor(end), first.offset..end).await?;
    Ok((Blob::in_memory(first.file.clone(), bytes).bytes, first.offset))
}

/// One entry's bytes in a source.
struct Part<'a> {
    entry: &'a Entry,
    source: Arc<dyn ReadAt>,
    offset: u64,
    read: &'a AtomicU64,
}

impl ReadAt for Part<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.source
            .read_at(self.offset + offset, buffer)
            .map_err(|error| self.entry.blame(error))?;
        self.read.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        Ok(())
    }
}
