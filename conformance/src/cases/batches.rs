//! Many tensors in one call.

use tensorferry_core::{DType, Device, ErrorKind, HostSlice, KIB, MIB, Options, Tensor};

use crate::Subject;
use crate::check::*;

cases![
    any_mix_of_sizes_is_exact_in_a_fragmented_pool,
    a_batch_keeps_to_the_budgets,
    a_batch_waits_for_the_kernels_that_it_depends_on,
    a_source_that_fails_fails_its_batch_and_leaves_nothing,
    large_loads_fill_the_tiers_in_order_or_leave_nothing,
];

/// Mostly small, with some that are empty or go by themselves.
fn parts(count: u64, seed: u64) -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut part = |index| match random.u8(..100) {
        0 => Vec::new(),
        1 => noise(random.u64(..600 * KIB), index),
        2..30 => noise(4 * KIB, index),
        _ => noise(random.u64(1..9000), index),
    };
    (0..count).map(|index| part(seed * count + index)).collect()
}

async fn upload(device: &Device, parts: &[Vec<u8>]) -> Verdict<Vec<Tensor>> {
    let slices: Result<Vec<_>, _> =
        parts.iter().map(|part| HostSlice::new(part, [part.len()])).collect();
    Ok(device.upload_many(&slices?).await?)
}

async fn all_hold(device: &Device, tensors: &[Tensor], parts: &[Vec<u8>]) -> Verdict {
    ensure_eq!(tensors.len(), parts.len());
    // Singly too, since errors can cancel in a round trip.
    for (tensor, part) in tensors.iter().zip(parts).step_by(7) {
        holds(tensor, part).await?;
    }
    let hosts = device.download_many(tensors).await?;
    hosts.iter().zip(parts).try_for_each(|(host, part)| same_bytes(host.as_bytes(), part))
}

async fn any_mix_of_sizes_is_exact_in_a_fragmented_pool(subject: &Subject) -> Verdict {
    for options in
        [Options::new(), Options::new().pinned_budget(0), Options::new().staging_budget(64 * KIB)]
    {
        let device = subject.open_with(options).await?;
        let first = parts(900, 1);
        let second = parts(700, 2);
        let neighbours: Vec<_> = upload(&device, &first).await?.into_iter().step_by(2).collect();
        device.sync_all().await?;
        let before = device.stats().bytes_to_device;
        let tensors = upload(&device, &second).await?;
        ensure_eq!(
            device.stats().bytes_to_device - before,
            tensors.iter().map(Tensor::byte_len).sum::<u64>()
        );
        all_hold(&device, &tensors, &second).await?;
        all_hold(&device, &neighbours, &first.into_iter().step_by(2).collect::<Vec<_>>()).await?;
    }
    Ok(())
}

async fn a_batch_keeps_to_the_budgets(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(MIB).await?;
    let parts = parts(500, 3);
    let loaded =
        device.load_many(parts.iter().map(|part| (&part[..], DType::U8, [part.len()]))).await?;
    ensure_eq!(device.stats().evictions, 0);
    all_hold(&device, &upload(&device, &parts).await?, &parts).await?;
    all_hold(&device, &loaded, &parts).await?;
    ensure!(device.stats().peak_reserved <= MIB, device.stats());

    let device = subject.open_with(Options::new().host_budget(256 * KIB)).await?;
    let tensors = upload(&device, &vec![noise(4 * KIB, 1); 200]).await?;
    refused(
        device.download_many(&tensors).await.map(drop),
        ErrorKind::FullNow,
        &["host's budget"],
    )?;
    Ok(())
}

async fn a_batch_waits_for_the_kernels_that_it_depends_on(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(MIB).await?;
    let other = subject.open().await?;
    for round in 0..10 {
        let sources =
            [filled(&device, 60_000, round).await?, filled(&device, 60_000, round + 1).await?];
        let mut copies = vec![filled(&other, 1, round + 1).await?];
        for source in &sources {
            copies.push(slow_copy(subject, source, &device.stream()).await?);
        }
        // These take the blocks that the kernels still read.
        drop(sources);
        let _next = upload(&device, &vec![vec![0xff; 60_000]; 8]).await?;
        copies.push(copies[1].clone());
        for (host, value) in device.download_many(&copies).await?.iter().zip([1, 0, 1, 0]) {
            ensure!(host.as_slice::<u32>()?.iter().all(|&found| found == round + value), round);
        }
    }
    Ok(())
}

async fn a_source_that_fails_fails_its_batch_and_leaves_nothing(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let bytes = noise(4 * KIB, 1);
    let sources =
        (0..1000).map(|index| (&bytes[usize::from(index == 900)..], DType::U8, [4 * KIB]));
    refused(device.load_many(sources).await.map(drop), ErrorKind::OutOfBounds, &["4095"])?;
    ensure_eq!(device.stats().live, 0);
    ensure!(device.upload_many([]).await?.is_empty() && device.download_many([]).await?.is_empty());
    Ok(())
}

async fn large_loads_fill_the_tiers_in_order_or_leave_nothing(subject: &Subject) -> Verdict {
    const SIZE: u64 = 6 * MIB;
    let device = subject.open_with(Options::new().budget(2 * SIZE).host_budget(3 * SIZE)).await?;
    let all: Vec<_> = (0..6).map(|seed| noise(SIZE, seed)).collect();
    let all: Vec<_> = all.iter().map(Vec::as_slice).collect();
    let load = async |sources: &[&[u8]]| {
        device.load_many(sources.iter().map(|&it| (it, DType::U8, [SIZE]))).await
    };
    refused(load(&all).await, ErrorKind::FullNow, &["host's budget"])?;
    for short in [0, 2] {
        let mut sources = all[..5].to_vec();
        sources[short] = &all[short][1..];
        refused(load(&sources).await, ErrorKind::OutOfBounds, &["source"])?;
        ensure_eq!((device.stats().live, device.stats().host_live), (0, 0));
    }
    for (number, tensor) in load(&all[..5]).await?.iter().enumerate() {
        ensure_eq!(tensor.is_on_device(), number < 2);
        same_bytes(&tensor.to_bytes().await?, all[number])?;
    }
    Ok(())
}
