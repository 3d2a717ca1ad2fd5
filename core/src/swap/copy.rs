//! Copies between tensors, by the shortest way that their places allow.

use std::ops::Range;
use std::sync::Arc;

use super::saving::Purpose;
use super::{Access, Storage};
use crate::error::{Direction, ErrorKind, Result};
use crate::order::Operation;
use crate::trace::Label;

impl Storage {
    /// Copies `range` of `source` to `offset`. It returns when the copy is queued.
    pub async fn copy_from(&self, offset: u64, source: &Self, range: Range<u64>) -> Result<()> {
        let len = range.end - range.start;
        if len == 0 {
            return Ok(());
        }
        source.promise_settled().await;
        if !Arc::ptr_eq(&self.swap, &source.swap) {
            if source.backup_to_read().is_none() {
                return self.copy_through_host(offset, source, range).await;
            }
        } else if source.is_on_device() {
            match self.copy_on_device(offset, source, range.start, len).await {
                // One after the other they may still fit, unless the source has to stay.
                Err(error) if matches!(error.kind(), ErrorKind::NeverFits | ErrorKind::FullNow) => {
                    if self.can_be_on_device() && self.swap.lock()[source.key.id].is_leased() {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
        source.pack_if_swept(&range).await;
        let backup = source.saved(Purpose::Backup).await?;
        self.write(offset, len, backup.input().skip(range.start)).await
    }

    pub(super) async fn copy_on_device(
        &self,
        offset: u64,
        source: &Self,
        start: u64,
        len: u64,
    ) -> Result<()> {
        let stream = self.swap.link.streams.compute;
        let access = if len == self.size { Access::Overwrite } else { Access::Update };
        let mut pins = self.swap.acquire(&[(source, Access::Read), (self, access)], stream).await?;
        let part = |storage, start| pins.block(storage).map(|block| block.part(start, len));
        let Some((src, dst)) = part(source, start).zip(part(self, offset)) else { return Ok(()) };
        let operation =
            Operation::copy(Direction::DeviceToDevice, None, Label::copy("on device", len));
        // SAFETY: both blocks are pinned, and this has the only handle to the one that it writes.
        pins.submit(stream, operation, |stream| unsafe { stream.copy_on_device(&src, &dst) })
            .check()
    }
}
