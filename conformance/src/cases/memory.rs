use tensorferry_core::{DType, ErrorKind, KIB, MIB, Options};

use crate::Subject;
use crate::check::*;

cases![
    statistics_count_what_happened,
    trim_returns_everything,
    freed_memory_is_reused,
    small_tensors_do_not_pin_a_large_region,
    scattered_tensors_never_fail_a_request,
    full_now_differs_from_never_fits,
    memory_waiting_to_be_freed_holds_requests_back,
    staging_stays_within_its_budget,
    pinned_memory_is_not_rounded_to_a_power_of_two,
    ordinary_memory_stands_in_for_pinned,
];

async fn statistics_count_what_happened(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let rounded = if device.capabilities().pooling { 1024 } else { 1008 };
    let small = noisy(&device, 1001, 1).await?.0;
    let large = noisy(&device, 3 * MIB, 2).await?.0;
    ensure_eq!((small.byte_len(), small.allocated_size()), (1001, rounded));
    ensure!(!small.allocator_name().is_empty());
    small.to_bytes().await?;
    let stats = device.stats();
    ensure_eq!(stats.budget, Some(64 * MIB));
    ensure_eq!((stats.requested, stats.live), (3 * MIB + 1001, large.allocated_size() + rounded));
    ensure!(stats.live <= stats.reserved && stats.reserved <= stats.peak_reserved, stats);
    ensure_eq!((stats.bytes_to_device, stats.bytes_to_host), (3 * MIB + 1001, 1001));
    drop((small, large));
    let after = device.stats();
    ensure_eq!((after.requested, after.live, after.peak_reserved), (0, 0, stats.peak_reserved));
    Ok(())
}

async fn trim_returns_everything(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(512 * MIB).await?;
    let mut tensors = Vec::new();
    for _ in 0..8 {
        tensors.push(device.zeros(DType::U8, [32 * MIB]).await?);
    }
    let (kept, bytes) = noisy(&device, MIB, 1).await?;
    tensors[0].swap_out().await?;
    drop(tensors);
    device.trim().await?;
    ensure!(device.stats().reserved <= 32 * MIB, device.stats());
    holds(&kept, &bytes).await?;
    drop(kept);
    device.trim().await?;
    let stats = device.stats();
    ensure_eq!([stats.reserved, stats.host_pinned, stats.host_ordinary, stats.staging], [0; 4]);
    Ok(())
}

async fn freed_memory_is_reused(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::Pooling)?;
    for len in [100, MIB, 20 * MIB] {
        device.zeros(DType::U8, [len]).await?;
        let reserved = device.stats().reserved;
        for _ in 0..20 {
            device.zeros(DType::U8, [len]).await?;
        }
        ensure_eq!(device.stats().reserved, reserved);
    }
    Ok(())
}

async fn small_tensors_do_not_pin_a_large_region(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    device.zeros(DType::U8, [48 * MIB]).await?;
    let mut leases = Vec::new();
    for _ in 0..8 {
        leases.push(device.zeros(DType::U8, [MIB]).await?.lease().await?);
    }
    device.zeros(DType::U8, [48 * MIB]).await?;
    ensure!(device.stats().peak_reserved <= 64 * MIB, device.stats());
    Ok(())
}

async fn scattered_tensors_never_fail_a_request(subject: &Subject) -> Verdict {
    for budget in [4 * MIB, 32 * MIB] {
        let device = subject.open_with_budget(budget).await?;
        let tensors = many_noisy(&device, 128, budget / 128).await?;
        let kept: Vec<_> = tensors.into_iter().step_by(4).collect();
        drop(device.zeros(DType::U8, [budget / 2]).await?);
        drop(device.zeros(DType::U8, [budget]).await?);
        for (tensor, bytes) in &kept {
            holds(tensor, bytes).await?;
        }
        ensure!(device.stats().peak_reserved <= budget, device.stats());
    }
    Ok(())
}

async fn full_now_differs_from_never_fits(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let lease = device.zeros(DType::U8, [12 * MIB]).await?.lease().await?;
    let error = refused(
        device.alloc(DType::U8, [8 * MIB]).await,
        ErrorKind::FullNow,
        &["8 MiB", "12 MiB"],
    )?;
    let figures =
        error.shortage().map(|shortage| (shortage.requested, shortage.capacity, shortage.leased));
    ensure_eq!(figures, Some((8 * MIB, 16 * MIB, 12 * MIB)));
    refused(
        device.alloc(DType::U8, [32 * MIB]).await,
        ErrorKind::NeverFits,
        &["32 MiB", "16 MiB"],
    )?;
    ensure!(lease.tensor().is_on_device());
    drop(lease);
    device.alloc(DType::U8, [8 * MIB]).await?;
    Ok(())
}

async fn memory_waiting_to_be_freed_holds_requests_back(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(8 * MIB).await?;
    let sources = [noise(2 * MIB, 1), noise(2 * MIB, 2), noise(2 * MIB, 3)];
    let mut rows = Vec::new();
    for source in sources.iter().cycle().take(200) {
        let copy = device.upload(source, [source.len()]).await?.copy().await?.freeze();
        rows.push((copy.rows(2 * MIB - 64..).await?, &source[source.len() - 64..]));
    }
    for (tensor, expected) in rows {
        same_bytes(&tensor.to_bytes().await?, expected)?;
    }
    ensure!(device.stats().peak_reserved <= 8 * MIB, device.stats());
    Ok(())
}

async fn staging_stays_within_its_budget(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().budget(64 * MIB).staging_budget(8 * MIB)).await?;
    let bytes = noise(MIB, 1);
    for _ in 0..1000 {
        device.upload(&bytes, [MIB]).await?;
    }
    let stats = device.stats();
    ensure!(stats.staging <= 8 * MIB && stats.host_live == 0, stats);
    Ok(())
}

async fn pinned_memory_is_not_rounded_to_a_power_of_two(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let host = device.zeros(DType::U8, [33 * MIB]).await?.swap_out().await?;
    let stats = device.stats();
    ensure!((33 * MIB..=35 * MIB).contains(&(stats.host_pinned + stats.host_ordinary)), stats);
    ensure_eq!(host.is_pinned(), device.capabilities().pinned_memory);
    drop(host);
    device.trim().await?;
    ensure_eq!(device.stats().host_pinned + device.stats().host_ordinary, 0);
    Ok(())
}

async fn ordinary_memory_stands_in_for_pinned(subject: &Subject) -> Verdict {
    for pinned_budget in [0, 512 * KIB] {
        let device = subject.open_with(Options::new().pinned_budget(pinned_budget)).await?;
        let (tensor, bytes) = noisy(&device, 16 * MIB + 1, 1).await?;
        holds(&tensor, &bytes).await?;
        let host = tensor.swap_out().await?;
        ensure!(!host.is_pinned());
        holds(&device.swap_in(&host).await?, &bytes).await?;
        let stats = device.stats();
        ensure_eq!(
            (stats.host_pinned, stats.pin_fallbacks > 0),
            (0, device.capabilities().pinned_memory)
        );
    }
    Ok(())
}
