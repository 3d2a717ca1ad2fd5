//! Goes through a header whose length shows only at its end.

use super::blob::Blob;
use super::{CUT_OFF, malformed, unsupported};
use crate::{ByteSize, KIB, MIB, Result};

pub(super) const MAX_HEADER: u64 = 256 * MIB;
const FIRST_WINDOW: u64 = 64 * KIB;

pub(super) struct Scanner<'a> {
    blob: &'a Blob,
    window: Vec<u8>,
    /// Where the window starts in the file.
    start: u64,
    /// How much of it has been taken.
    taken: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(blob: &'a Blob) -> Self {
        Self { blob, window: Vec::new(), start: 0, taken: 0 }
    }

    pub fn position(&self) -> u64 {
        self.start + self.taken as u64
    }

    pub fn take(&mut self, len: u64) -> Result<&[u8]> {
        if len > (self.window.len() - self.taken) as u64 {
            self.expect(len)?;
            let start = self.position();
            // The window doubles, so that a remote header takes few requests.
            let end = MAX_HEADER.min(start + len.max(start).max(FIRST_WINDOW));
            self.window = self.blob.read(start..end)?;
            self.start = start;
            self.taken = 0;
        }
        let from = self.taken;
        self.taken += len as usize;
        Ok(&self.window[from..self.taken])
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("it took as many"))
    }

    /// Fails unless the header can have `len` more bytes.
    pub fn expect(&self, len: u64) -> Result<()> {
        let end = self.position().saturating_add(len);
        let has = self.blob.len;
        if end > has {
            Err(malformed(format_args!(
                "{CUT_OFF}, or damaged: it has {has} bytes, and its header needs at least {end}"
            )))
        } else if end > MAX_HEADER {
            let limit = ByteSize(MAX_HEADER);
            Err(unsupported(format_args!("its header is above the limit of {limit}")))
        } else {
            Ok(())
        }
    }
}
