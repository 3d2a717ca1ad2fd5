//! The job: load a checkpoint, and check every tensor on the device, again and again.

use std::mem::replace;

use tensorferry::{Checkpoint, Device, Error, ErrorKind, Progress, Result};

use crate::timeline::Timeline;

pub async fn verify(
    checkpoint: &Checkpoint,
    device: &Device,
    passes: u32,
    timeline: &Timeline,
) -> Result<()> {
    // From the file by itself, so that no fault on the way to the device can cancel out.
    timeline.begin("read file");
    let mut expected = Vec::new();
    for entry in checkpoint.entries() {
        expected.push(entry.checksum().await?);
        timeline.advance(entry.byte_len());
    }

    timeline.begin("load");
    let mut loaded = 0;
    let report = |now: Progress| timeline.advance(now.done - replace(&mut loaded, now.done));
    let tensors = checkpoint.load_with_progress(device, report).await?;
    device.sync_all().await?;

    for pass in 1..=passes {
        timeline.begin(&format!("pass {pass}"));
        for (entry, &expected) in checkpoint.entries().iter().zip(&expected) {
            if tensors[entry.name()].checksum().await? != expected {
                let message = format!("tensor {:?} differs from the file", entry.name());
                return Err(Error::new(ErrorKind::Io, message));
            }
            timeline.advance(entry.byte_len());
        }
    }
    // While the tensors are still there.
    timeline.sample();
    Ok(())
}
