//! Walks the fields of a protocol buffer without holding it, which `prost` cannot.

use std::ops::Range;

use crate::formats::{CUT_OFF, malformed, room};
use crate::{Error, KIB, ReadAt, Result};

const WINDOW: u64 = 64 * KIB;

pub(super) enum Value {
    Varint(u64),
    /// Where a number of 4 or 8 bytes lies.
    Fixed(Range<u64>),
    /// Where a string, a message or a packed list lies.
    Delimited(Range<u64>),
}

pub(super) struct Wire<'a> {
    message: &'a dyn ReadAt,
    len: u64,
    window: Vec<u8>,
    /// What the window has of the message.
    seen: Range<u64>,
}

impl<'a> Wire<'a> {
    pub fn new(message: &'a dyn ReadAt, len: u64) -> Self {
        Self { message, len, window: Vec::new(), seen: 0..0 }
    }

    /// Takes a field's number and value off the front of `left`, unless that is empty.
    pub fn field(&mut self, left: &mut Range<u64>) -> Result<Option<(u64, Value)>> {
        if left.is_empty() {
            return Ok(None);
        }
        let key = self.varint(left)?;
        let value = match (key >> 3, key & 7) {
            (1.., 0) => Value::Varint(self.varint(left)?),
            (1.., 1) => Value::Fixed(take(left, 8)?),
            (1.., 5) => Value::Fixed(take(left, 4)?),
            (1.., 2) => {
                let len = self.varint(left)?;
                Value::Delimited(take(left, len)?)
            }
            _ => return Err(not_a_protocol_buffer()),
        };
        Ok(Some((key >> 3, value)))
    }

    pub fn varint(&mut self, left: &mut Range<u64>) -> Result<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.bytes(take(left, 1)?)?[0];
            value |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(not_a_protocol_buffer())
    }

    /// The start of `range`, which is not empty: at least one byte.
    pub fn bytes(&mut self, range: Range<u64>) -> Result<&[u8]> {
        if !self.seen.contains(&range.start) {
            let len = WINDOW.min(self.len - range.start);
            self.message.read_at(range.start, room(&mut self.window, len)?)?;
            self.seen = range.start..range.start + len;
        }
        let [start, end] =
            [range.start, range.end.min(self.seen.end)].map(|at| at - self.seen.start);
        Ok(&self.window[start as usize..end as usize])
    }

    pub fn append(&mut self, mut range: Range<u64>, to: &mut Vec<u8>) -> Result<()> {
        while !range.is_empty() {
            let bytes = self.bytes(range.clone())?;
            to.extend_from_slice(bytes);
            range.start += bytes.len() as u64;
        }
        Ok(())
    }
}

fn take(left: &mut Range<u64>, len: u64) -> Result<Range<u64>> {
    if len > left.end - left.start {
        return Err(malformed(format_args!("{CUT_OFF}: the message ends inside a field")));
    }
    left.start += len;
    Ok(left.start - len..left.start)
}

fn not_a_protocol_buffer() -> Error {
    malformed("it is not a TensorProto, nor any other protocol buffer")
}
