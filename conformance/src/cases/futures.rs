use futures_lite::future::{poll_once, zip};
use tensorferry_core::{DType, Device, Error, ErrorKind, KIB, MIB, Options, ReadAt, Result};

use crate::Subject;
use crate::check::*;

cases![
    abandoned_transfers_block_nothing,
    a_paused_download_survives_eviction_and_rivals,
    a_paused_upload_survives_eviction,
    two_requests_for_the_whole_budget_both_finish,
    a_failing_source_leaves_nothing_behind,
    #[cfg(not(target_family = "wasm"))]
    threads_share_a_tight_budget_and_one_staging_slot,
];

/// With one small slot a transfer has many chunks, so a poll usually ends before it does.
async fn cramped(subject: &Subject, budget: u64) -> Result<Device> {
    subject.open_with(Options::new().budget(budget).staging_budget(64 * KIB).copy_threads(1)).await
}

async fn abandoned_transfers_block_nothing(subject: &Subject) -> Verdict {
    let device = cramped(subject, 64 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 48 * MIB, 1).await?;
    let mut download = tensor.to_bytes();
    poll_once(&mut download).await.transpose()?;
    drop(download);
    let mut upload = device.upload(&bytes, [bytes.len()]);
    poll_once(&mut upload).await.transpose()?;
    drop(upload);
    drop(tensor.swap_out());
    device.zeros(DType::U8, [64 * MIB]).await?;
    holds(&tensor, &bytes).await
}

async fn a_paused_download_survives_eviction_and_rivals(subject: &Subject) -> Verdict {
    let device = cramped(subject, 64 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 48 * MIB, 1).await?;
    tensor.ready().await?;
    let mut download = tensor.to_bytes();
    let mut polls = 0;
    let downloaded = loop {
        if let Some(downloaded) = poll_once(&mut download).await {
            break downloaded?;
        }
        polls += 1;
        let (rival, rival_bytes) = noisy(&device, MIB, polls).await?;
        same_bytes(&rival.to_bytes().await?, &rival_bytes)?;
        if polls == 2 {
            device.zeros(DType::U8, [64 * MIB]).await?;
        }
    };
    same_bytes(&downloaded, &bytes)
}

async fn a_paused_upload_survives_eviction(subject: &Subject) -> Verdict {
    let device = cramped(subject, 64 * MIB).await?;
    let bytes = noise(48 * MIB + 1, 1);
    let mut upload = device.upload(&bytes, [bytes.len()]);
    let tensor = loop {
        match poll_once(&mut upload).await {
            Some(tensor) => break tensor?,
            None => device.zeros(DType::U8, [64 * MIB]).await?.ready().await?,
        }
    };
    holds(&tensor, &bytes).await
}

async fn two_requests_for_the_whole_budget_both_finish(subject: &Subject) -> Verdict {
    for options in [Options::new(), Options::new().pinned_budget(0)] {
        let device = subject.open_with(options.budget(8 * MIB)).await?;
        let tensors = many_noisy(&device, 2, 8 * MIB).await?;
        for _ in 0..4 {
            let (first, second) =
                zip(holds(&tensors[0].0, &tensors[0].1), holds(&tensors[1].0, &tensors[1].1)).await;
            first.and(second)?;
        }
    }
    Ok(())
}

struct FailsAfter(u64);

impl ReadAt for FailsAfter {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(1);
        if offset < self.0 { Ok(()) } else { Err(Error::new(ErrorKind::Io, "the disk is gone")) }
    }
}

async fn a_failing_source_leaves_nothing_behind(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    for len in [16 * MIB, 32 * MIB] {
        refused(
            device.load(FailsAfter(5 * MIB), DType::U8, [len]).await,
            ErrorKind::Io,
            &["the disk is gone"],
        )?;
        ensure_eq!((device.stats().live, device.stats().host_live), (0, 0));
    }
    holds(&device.zeros(DType::U8, [16 * MIB]).await?, &vec![0; 16 * MIB as usize]).await
}

#[cfg(not(target_family = "wasm"))]
async fn threads_share_a_tight_budget_and_one_staging_slot(subject: &Subject) -> Verdict {
    let device = cramped(subject, 16 * MIB).await?;
    let cycle = async |thread: u64| {
        let mut tensors = Vec::new();
        for index in 0..8 {
            tensors.push(noisy(&device, 2 * MIB, 8 * thread + index).await?);
            let (tensor, bytes) = &tensors[index as usize];
            same_bytes(&tensor.to_bytes().await?, bytes)?;
        }
        for (tensor, bytes) in tensors.iter().cycle().take(16) {
            holds(tensor, bytes).await?;
        }
        Ok(())
    };
    on_threads(4, |thread| pollster::block_on(cycle(thread)))?;
    ensure!(device.stats().peak_reserved <= 16 * MIB, device.stats());
    Ok(())
}
