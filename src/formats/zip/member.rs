//! One file in a ZIP archive, stored or deflated, checked against its CRC-32.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use flate2::Crc;
use flate2::bufread::DeflateDecoder;
use futures_lite::future::yield_now;
use rawzip::{RangeReader, ReaderAt};
use tensorferry_core::__private::ForkSafeMutex;

use crate::backend::BoxFuture;
use crate::formats::blob::Blob;
use crate::formats::content::{Buffered, Cursor};
use crate::formats::{malformed, room, unsupported};
use crate::{ByteSize, Error, GIB, KIB, MIB, ReadAt, Result};

pub const MAX_INFLATED: u64 = 64 * GIB;
/// Deflate spends at least two bits on 258 bytes.
const MAX_RATIO: u64 = 1032;
/// What is inflated in one poll.
const STEP: u64 = MIB;
const READ_AHEAD: u64 = 64 * KIB;

type Inflater = DeflateDecoder<BufReader<RangeReader<Blob>>>;

pub(in crate::formats) struct Member {
    pub archive: Blob,
    /// Where it lies in the archive.
    pub range: Range<u64>,
    pub is_deflated: bool,
    /// Once it is inflated.
    pub size: u64,
    pub crc: u32,
    /// The archive cannot change, so one check holds for every later read.
    pub is_verified: AtomicBool,
    /// Where the last reader stopped. Many tensors can be views of one member, one after another.
    pub paused: ForkSafeMutex<Option<(u64, Inflater)>>,
}

impl Member {
    pub fn check_size(&self) -> Result<()> {
        let size = self.size;
        let stored = self.range.end - self.range.start;
        let is_possible = if self.is_deflated {
            size <= stored.saturating_mul(MAX_RATIO)
        } else {
            size == stored
        };
        if self.is_deflated && size > MAX_INFLATED {
            let limit = ByteSize(MAX_INFLATED);
            Err(unsupported(format_args!(
                "it would expand to {size} bytes, and the limit is {limit}"
            )))
        } else if !is_possible {
            Err(malformed(format_args!(
                "the archive is damaged: {stored} bytes cannot expand to {size}"
            )))
        } else {
            Ok(())
        }
    }
}

impl Buffered for Member {
    fn identity(&self) -> String {
        self.crc.to_string()
    }

    fn cursor(self: Arc<Self>, _end: u64) -> Box<dyn Cursor> {
        Box::new(Reading::new(self))
    }

    fn is_seekable(&self) -> bool {
        !self.is_deflated
    }
}

/// Goes through a member from its start.
pub(in crate::formats) struct Reading {
    member: Arc<Member>,
    inflater: Option<Inflater>,
    position: u64,
    crc: Crc,
    skipped: Vec<u8>,
    /// Then the inflater is anywhere.
    has_failed: bool,
}

impl Reading {
    pub fn new(member: Arc<Member>) -> Self {
        let inflater = member.is_deflated.then(|| {
            let deflated = RangeReader::new(member.archive.clone(), member.range.clone());
            let capacity = deflated.remaining().min(READ_AHEAD) as usize;
            DeflateDecoder::new(BufReader::with_capacity(capacity, deflated))
        });
        Self {
            member,
            inflater,
            position: 0,
            crc: Crc::new(),
            skipped: Vec::new(),
            has_failed: false,
        }
    }

    /// Fills `buffer` with the next bytes, which are within the member's size.
    pub fn take(&mut self, buffer: &mut [u8]) -> Result<()> {
        match &mut self.inflater {
            Some(inflater) => inflater
                .read_exact(buffer)
                .inspect_err(|_| self.has_failed = true)
                .map_err(unreadable)?,
            None => self.read_stored(self.position, buffer)?,
        }
        self.crc.update(buffer);
        self.position += buffer.len() as u64;
        Ok(())
    }

    fn read_stored(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        ReadAt::read_at(&self.member.archive, self.member.range.start + offset, buffer)
    }

    async fn skip_to(&mut self, offset: u64) -> Result<()> {
        let mut skipped = std::mem::take(&mut self.skipped);
        while self.position < offset {
            self.take(room(&mut skipped, STEP.min(offset - self.position))?)?;
            yield_now().await;
        }
        self.skipped = skipped;
        Ok(())
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        // The next reader has no CRC-32 of what came before, so that must be checked already.
        let is_verified = self.member.is_verified.load(Ordering::Relaxed);
        // An inflater takes 100 KB, which is not worth keeping for a short way.
        let is_midway = (STEP..self.member.size).contains(&self.position) && !self.has_failed;
        if let Some(inflater) = self.inflater.take().filter(|_| is_verified && is_midway) {
            *self.member.paused.lock() = Some((self.position, inflater));
        }
    }
}

impl Cursor for Reading {
    fn read<'a>(&'a mut self, offset: u64, buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if offset < self.position {
                self.verify().await?;
                *self = Self::new(self.member.clone());
            }
            if self.inflater.is_none() && self.member.is_verified.load(Ordering::Relaxed) {
                return self.read_stored(offset, buffer);
            }
            let is_nearer = |(at, _): &mut (u64, _)| (self.position + 1..=offset).contains(at);
            if let Some((position, inflater)) = self.member.paused.lock().take_if(is_nearer) {
                self.position = position;
                self.inflater = Some(inflater);
            }
            self.skip_to(offset).await?;
            for step in buffer.chunks_mut(STEP as usize) {
                self.take(step)?;
                yield_now().await;
            }
            Ok(())
        })
    }

    fn verify(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if self.member.is_verified.load(Ordering::Relaxed) {
                return Ok(());
            }
            self.skip_to(self.member.size).await?;
            let actual = self.crc.sum();
            let expected = self.member.crc;
            if actual != expected {
                return Err(malformed(format_args!(
                    "the archive is damaged: the CRC-32 is {actual:08x}, and should be {expected:08x}"
                )));
            }
            self.member.is_verified.store(true, Ordering::Relaxed);
            Ok(())
        })
    }
}

impl ReaderAt for Blob {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.len.saturating_sub(offset).min(buffer.len() as u64) as usize;
        ReadAt::read_at(self, offset.min(self.len), &mut buffer[..len])
            .map_err(io::Error::other)?;
        Ok(len)
    }
}

/// An error of the file itself comes back as it was.
pub(super) fn unreadable(error: io::Error) -> Error {
    error
        .downcast()
        .unwrap_or_else(|error| malformed(format_args!("the archive is damaged: {error}")))
}
