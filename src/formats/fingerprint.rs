//! Tells checkpoints apart without reading them.

use super::Entry;
use super::content::Reach;
use super::remote::concurrently;
use super::selected::Selected;
use crate::backend::BoxFuture;
use crate::{Result, crc32c};

/// A fine-tune may change one tensor alone. Each remote sample is a request, though.
const LOCAL_SAMPLES: usize = 4096;
const REMOTE_SAMPLES: usize = 8;
const SAMPLE: u64 = 256;

/// `version` is what a store calls the files.
pub(super) async fn fingerprint(entries: &[Entry], version: &str) -> Result<u32> {
    let cheap = entries.iter().filter(|it| it.content.is_seekable() && it.byte_len() > 0);
    let cheap: Vec<_> = cheap.collect();
    let is_local = cheap.iter().all(|entry| entry.content.reach() == Reach::Local);
    let most = if is_local { LOCAL_SAMPLES } else { REMOTE_SAMPLES };
    let mut samples: Vec<BoxFuture<'_, _>> = Vec::new();
    for entry in cheap.iter().step_by(cheap.len().div_ceil(most).max(1)) {
        samples.push(Box::pin(async move {
            let mut bytes = vec![0; SAMPLE.min(entry.byte_len()) as usize];
            entry.read_bytes((entry.byte_len() - bytes.len() as u64) / 2, &mut bytes).await?;
            Ok(bytes)
        }));
    }
    let mut all = concurrently(samples, REMOTE_SAMPLES).await?.concat();
    all.extend(version.as_bytes());
    for entry in entries {
        let Selected { plan, sources } = entry.selected();
        let sources: Vec<_> =
            sources.iter().map(|(content, at)| (content.identity(), at)).collect();
        all.extend(format!("{entry:?}{:?}{plan:?}{sources:?}", entry.tie()).as_bytes());
    }
    Ok(crc32c(&all))
}
