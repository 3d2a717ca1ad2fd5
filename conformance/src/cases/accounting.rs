use tensorferry_core::backend::ALIGNMENT;
use tensorferry_core::{DType, ErrorKind, KIB, MIB};

use crate::Subject;
use crate::check::*;

cases![
    statistics_are_exact_after_every_step,
    freed_neighbours_coalesce_fully,
    running_out_leaves_no_trace,
    live_tensors_are_aligned_and_never_overlap,
    a_device_describes_itself,
];

async fn statistics_are_exact_after_every_step(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(256 * MIB).await?;
    let rounding = if device.capabilities().pooling { ALIGNMENT } else { 16 };
    let mut random = fastrand::Rng::with_seed(1);
    let mut live = Vec::new();
    let mut peak = 0;
    for _ in 0..600 {
        if live.len() > random.usize(..40) {
            live.swap_remove(random.usize(..live.len()));
        } else {
            let largest = 1 << random.u32(..20);
            let tensor = device.alloc(DType::U8, [random.u64(..largest)]).await?.freeze();
            ensure_eq!(tensor.allocated_size(), tensor.byte_len().next_multiple_of(rounding));
            let lease = if random.u8(..4) == 0 { Some(tensor.lease().await?) } else { None };
            live.push((tensor, lease));
        }
        let stats = device.stats();
        let all = || live.iter().map(|(tensor, _)| tensor);
        let leased = live.iter().flat_map(|(_, lease)| lease).map(|lease| lease.tensor());
        ensure_eq!(stats.requested, all().map(|tensor| tensor.byte_len()).sum::<u64>());
        ensure_eq!(stats.live, all().map(|tensor| tensor.allocated_size()).sum::<u64>());
        ensure_eq!(stats.leased, leased.map(|tensor| tensor.allocated_size()).sum::<u64>());
        peak = stats.reserved.max(peak);
        ensure!(stats.live <= stats.reserved && stats.peak_reserved == peak, stats, peak);
    }
    Ok(())
}

async fn freed_neighbours_coalesce_fully(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    require(&device, Need::Pooling)?;
    let mut reserved = None;
    for size in [KIB, 256, 64 * KIB, 4 * KIB, 64 * KIB] {
        let mut tensors = Vec::new();
        for _ in 0..4 * MIB / size {
            tensors.push(device.alloc(DType::U8, [size]).await?);
        }
        ensure_eq!(device.stats().reserved, *reserved.get_or_insert(device.stats().reserved));
        fastrand::Rng::with_seed(size).shuffle(&mut tensors);
    }
    Ok(())
}

async fn running_out_leaves_no_trace(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(8 * MIB).await?;
    for size in [MIB, 2 * MIB, 64 * KIB, MIB] {
        let mut leases = Vec::new();
        for (tensor, bytes) in many_noisy(&device, 8 * MIB / size, size).await? {
            leases.push((tensor.lease().await?, bytes));
        }
        let full = device.stats();
        refused(device.alloc(DType::U8, [1]).await, ErrorKind::FullNow, &[])?;
        refused(device.alloc(DType::U8, [9 * MIB]).await, ErrorKind::NeverFits, &[])?;
        ensure_eq!([device.stats().live, device.stats().leased, full.leased], [8 * MIB; 3]);
        leases.pop();
        leases
            .push((device.zeros(DType::U8, [size]).await?.lease().await?, vec![0; size as usize]));
        for (lease, bytes) in &leases {
            holds(lease.tensor(), bytes).await?;
        }
    }
    let stats = device.stats();
    ensure_eq!((stats.live, stats.leased, stats.peak_reserved), (0, 0, 8 * MIB));
    Ok(())
}

async fn live_tensors_are_aligned_and_never_overlap(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let mut tensors = Vec::new();
    for (len, seed) in [1, 300, 70 * KIB, 2 * MIB + 1].into_iter().cycle().zip(0..40) {
        tensors.push(noisy(&device, len, seed).await?);
    }
    for (tensor, bytes) in &tensors {
        let loan = tensor.lend(&device.stream()).await?;
        ensure!(loan.span().is_some_and(|span| span.address().is_multiple_of(ALIGNMENT)));
        holds(tensor, bytes).await?;
    }
    Ok(())
}

async fn a_device_describes_itself(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let survey = subject.registry.devices().await?;
    ensure!(survey.devices().contains(device.info()) && !device.info().name().is_empty());
    ensure!(device.passed_over().is_empty() && device != *subject.device());
    ensure_eq!(device.memory().is_some(), device.stats().budget.is_some());
    if let Some(memory) = device.memory() {
        ensure!(0 < memory.free && memory.free <= memory.total, memory);
    }
    Ok(())
}
