//! Copies between two devices.

use std::ops::Range;
use std::sync::Arc;

use super::pins::Pins;
use super::{Access, Storage};
use crate::backend::Executor;
use crate::error::{Direction, ErrorKind, Result};
use crate::order::Operation;
use crate::trace::Label;
use crate::transfer::{Input, Target};
use crate::units::MIB;

const PIECE: u64 = 32 * MIB;

impl Storage {
    /// Downloads each piece into this device's pinned memory while the one before is uploaded.
    pub(super) async fn copy_through_host(
        &self,
        offset: u64,
        source: &Self,
        range: Range<u64>,
    ) -> Result<()> {
        for start in range.clone().step_by(PIECE as usize) {
            let piece = self.swap.link.host.allocate_in_passing(PIECE.min(range.end - start))?;
            // SAFETY: the block is new, and not shared yet.
            source.read(start, Target::new(unsafe { piece.bytes_mut() })).await?;
            if start > range.start {
                self.ready().await?;
            }
            self.write(offset + (start - range.start), piece.size, Input::block(&piece)).await?;
        }
        Ok(())
    }

    /// Copies all of `source`, whose device this one reaches as `peer`. This must run as a task.
    pub async fn copy_from_peer(&self, source: &Self, peer: &Arc<dyn Executor>) -> Result<()> {
        if source.size > 0 && source.is_on_device() && self.can_be_on_device() {
            match self.copy_directly(source, peer).await {
                // A backup outlives its device.
                Err(error)
                    if error.kind() == ErrorKind::DeviceLost && source.backup().is_some() => {}
                outcome => return outcome,
            }
        }
        self.copy_from(0, source, 0..source.size).await
    }

    /// The two devices share no fences, so the source stays pinned until the copy has ended.
    async fn copy_directly(&self, source: &Self, peer: &Arc<dyn Executor>) -> Result<()> {
        let streams = &self.swap.link.streams;
        let pin_source = async || -> Result<Pins> {
            let streams = &source.swap.link.streams;
            let pins = source.swap.acquire(&[(source, Access::Read)], streams.download).await?;
            if let Some(written) = pins.items[0].written.clone() {
                streams.finish(&written).await?;
            }
            Ok(pins)
        };
        let pin_target =
            async || self.swap.acquire(&[(self, Access::Overwrite)], streams.upload).await;
        // One order for all, or two copies in opposite directions could wait for each other's room.
        let (from, mut to) = if source.swap.serial < self.swap.serial {
            (pin_source().await?, pin_target().await?)
        } else {
            let to = pin_target().await?;
            (pin_source().await?, to)
        };
        while let Some(fence) = streams.first_pending(&to.items[0].uses) {
            streams.wait(fence).await;
        }
        let (src, dst) = (from.items[0].padded(), to.items[0].padded());
        let operation =
            Operation::copy(Direction::DeviceToDevice, None, Label::copy("from peer", self.size));
        // SAFETY: both blocks are pinned and settled, the source until the copy has ended.
        let work = to.submit(streams.upload, operation, |stream| unsafe {
            stream.copy_from_peer(&**peer, &src, &dst)
        });
        drop(to);
        streams.finish(&work).await
    }
}
