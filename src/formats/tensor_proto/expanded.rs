//! A tensor's bytes, from the values that a message gives.

use std::ops::Range;

use super::schema::width;
use crate::{DType, ReadAt, Result, Shape};

/// How many 4-bit values are packed at a time.
const NIBBLES: usize = 1 << 15;

/// The little-endian elements that a message spells out.
pub(super) enum Given {
    InMessage(Range<u64>),
    Decoded(Vec<u8>),
    /// This many bytes, which the shape has no room for.
    TooMany(u64),
}

impl Given {
    pub fn len(&self) -> u64 {
        match self {
            Self::InMessage(range) => range.end - range.start,
            Self::Decoded(bytes) => bytes.len() as u64,
            Self::TooMany(len) => *len,
        }
    }
}

/// The given elements, and then the last of them over and over.
pub(super) struct Expanded<S> {
    message: S,
    given: Given,
    last: Vec<u8>,
    /// How many values there are, if they have 4 bits. The message gives each a byte.
    nibbles: Option<u64>,
}

impl<S: ReadAt> Expanded<S> {
    /// `given` is whole elements, and no more than the shape has.
    pub fn new(message: S, given: Given, dtype: DType, shape: &Shape) -> Result<Self> {
        let nibbles = (dtype == DType::F4).then(|| shape.element_count());
        let mut last = vec![0; width(dtype) as usize];
        let expanded = Self { message, given, last: last.clone(), nibbles };
        if let Some(offset) = expanded.given.len().checked_sub(width(dtype)) {
            expanded.read_elements(offset, &mut last)?;
        }
        Ok(Self { last, ..expanded })
    }

    fn read_elements(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let len = self.given.len().saturating_sub(offset).min(buffer.len() as u64);
        let (given, repeated) = buffer.split_at_mut(len as usize);
        match &self.given {
            Given::InMessage(range) if len > 0 => {
                self.message.read_at(range.start + offset, given)?
            }
            Given::Decoded(bytes) if len > 0 => bytes.read_at(offset, given)?,
            _ => {}
        }
        let phase = ((offset + len) % self.last.len() as u64) as usize;
        let pattern = self.last.iter().cycle().skip(phase);
        repeated.iter_mut().zip(pattern).for_each(|(byte, value)| *byte = *value);
        Ok(())
    }
}

impl<S: ReadAt> ReadAt for Expanded<S> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let Some(count) = self.nibbles else { return self.read_elements(offset, buffer) };
        for (first, packed) in (2 * offset..).step_by(NIBBLES).zip(buffer.chunks_mut(NIBBLES / 2)) {
            // The spare bits after an odd count stay zero, so equal tensors have equal bytes.
            let mut values = vec![0; 2 * packed.len()];
            let len = count.saturating_sub(first).min(values.len() as u64);
            self.read_elements(first, &mut values[..len as usize])?;
            for (byte, [low, high]) in packed.iter_mut().zip(values.as_chunks().0) {
                *byte = low & 0xF | high << 4;
            }
        }
        Ok(())
    }
}
