//! A range of an object, which is read as it arrives.

use std::ops::Range;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;

use super::object::{Object, explain_read, wrong_length};
use crate::{ReadAt, Result};

pub(super) struct Body {
    object: Object,
    left: Range<u64>,
    answer: Option<BoxStream<'static, object_store::Result<Bytes>>>,
    at_hand: Bytes,
}

/// Bytes in the client's own buffers, each with its end. Joining them would be one more copy.
pub(super) struct Received(Vec<(u64, Bytes)>);

impl Body {
    /// It asks for nothing until it is read.
    pub fn new(object: Object, range: Range<u64>) -> Self {
        Self { object, left: range, answer: None, at_hand: Bytes::new() }
    }

    /// The next `len` bytes. None may be trusted before the last of the range have come.
    ///
    /// Each call has attempts of its own, so a long answer may break off often, as long as it gets on.
    pub async fn read(&mut self, len: u64) -> Result<Received> {
        let mut attempts = self.object.attempts();
        let mut parts = Vec::new();
        let mut had = 0;
        loop {
            let part = self.at_hand.split_to(self.at_hand.len().min((len - had) as usize));
            had += part.len() as u64;
            self.left.start += part.len() as u64;
            parts.push((had, part));
            let is_at_end = self.left.is_empty();
            if is_at_end && !self.at_hand.is_empty() {
                return Err(wrong_length());
            } else if !is_at_end && had == len {
                return Ok(Received(parts));
            }
            let answer = match &mut self.answer {
                Some(answer) => answer,
                None => {
                    attempts -= 1;
                    let answer = self.object.request(Some(self.left.clone())).await?;
                    self.answer.insert(answer.into_stream())
                }
            };
            match answer.try_next().await {
                Ok(Some(next)) => self.at_hand = next,
                Ok(None) if is_at_end => return Ok(Received(parts)),
                Ok(None) => return Err(wrong_length()),
                Err(_) if attempts > 0 && !is_at_end => self.answer = None,
                Err(error) => return Err(explain_read(error)),
            }
        }
    }
}

impl ReadAt for Received {
    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let mut parts = self.0[self.0.partition_point(|&(end, _)| end <= offset)..].iter();
        while !buffer.is_empty() {
            let (end, part) = parts.next().expect("a write reads no more than its length");
            let rest = &part[part.len() - (end - offset) as usize..];
            let (filled, others) = buffer.split_at_mut(rest.len().min(buffer.len()));
            filled.copy_from_slice(&rest[..filled.len()]);
            (offset, buffer) = (*end, others);
        }
        Ok(())
    }
}
