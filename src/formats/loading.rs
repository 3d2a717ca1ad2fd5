//! From entries to tensors.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_lite::future::yield_now;

use tensorferry_core::__private::reserve;

use super::blob::Blob;
use super::content::{Content, PIECE};
use super::progress::Meter;
use super::{Entry, room};
use crate::{Device, ReadAt, Result, Tensor};

/// Loads the entries in order: small neighbours as a group, and each large one by itself.
pub(super) async fn load(
    device: &Device,
    entries: &[Entry],
    meter: &mut Meter<'_>,
) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(entries.len());
    let mut buffer = Vec::new();
    for group in groups(entries) {
        match group {
            [entry @ Entry { content: Content::Buffered(_), .. }] if entry.byte_len() > PIECE => {
                let loaded = load_in_pieces(device, entry, &mut buffer, meter).await;
                tensors.push(loaded.map_err(|error| entry.blame(error))?);
            }
            _ => tensors.extend(load_group(device, group, meter).await?),
        }
        if tensors.len() < entries.len() {
            yield_now().await;
        }
    }
    tensors.iter().zip(entries).for_each(|(tensor, entry)| tensor.set_name(&entry.name));
    Ok(tensors)
}

/// Each is one entry, or has at most a piece of bytes.
fn groups(mut entries: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    std::iter::from_fn(move || {
        let mut size = 0;
        let fitting = entries.iter().take_while(|entry| {
            size += entry.byte_len();
            size <= PIECE
        });
        let count = fitting.count().max(1);
        entries.split_off(..count)
    })
}

async fn load_in_pieces(
    device: &Device,
    entry: &Entry,
    buffer: &mut Vec<u8>,
    meter: &mut Meter<'_>,
) -> Result<Tensor> {
    let mut tensor = reserve(device, entry.dtype, &entry.shape).await?;
    let mut pieces = entry.content.pieces(entry.range());
    let mut offset = 0;
    while let Some(piece) = pieces.next(buffer).await? {
        tensor.write_bytes(offset, piece).await?;
        offset += piece.len() as u64;
        meter.advance(piece.len() as u64);
    }
    Ok(tensor.freeze())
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

/// Neighbours in a remote file are one request.
fn are_read_together(first: &Entry, second: &Entry) -> bool {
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
    let mut cursor = first.content.cursor(end);
    let mut bytes = Vec::new();
    cursor.read(first.offset, room(&mut bytes, end - first.offset)?).await?;
    cursor.verify().await?;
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
