use tensorferry_core::{DType, ErrorKind, KIB, MIB, Options, crc32c};

use crate::Subject;
use crate::check::*;

cases![
    swap_out_frees_the_device_and_swap_in_fills_it,
    callbacks_get_the_result_or_the_error,
    a_host_tensor_outlives_its_device,
    tensors_over_the_budget_are_evicted_and_come_back,
    nothing_moves_while_everything_fits,
    an_unchanged_tensor_goes_to_the_host_once,
    a_written_tensor_drops_its_stale_host_copy,
    a_lease_keeps_its_tensor_on_the_device,
    loading_evicts_nothing,
    a_tensor_above_the_budget_serves_its_rows,
    a_tensor_above_the_budget_is_written_without_touching_its_sharers,
];

async fn swap_out_frees_the_device_and_swap_in_fills_it(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for len in [1, 4099, 9 * MIB + 2] {
        let (tensor, bytes) = noisy(&device, len, len).await?;
        let before = device.stats();
        let host = tensor.swap_out().await?;
        same_bytes(host.as_bytes(), &bytes)?;
        ensure!(!tensor.is_on_device() && device.stats().live == 0, device.stats());
        let back = device.swap_in(&host).await?;
        ensure!(back.is_on_device());
        let after = device.stats();
        ensure_eq!(after.bytes_to_host - before.bytes_to_host, len);
        ensure_eq!(after.bytes_to_device - before.bytes_to_device, len);
        drop(host);
        holds(&back, &bytes).await?;
        holds(&tensor, &bytes).await?;
    }
    Ok(())
}

async fn callbacks_get_the_result_or_the_error(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 12 * MIB, 1).await?;
    let host = called_back(tensor.swap_out()).await??;
    same_bytes(host.as_bytes(), &bytes)?;
    let lease = called_back(device.swap_in(&host)).await??.lease().await?;
    refused(called_back(device.swap_in(&host)).await?, ErrorKind::FullNow, &[])?;
    holds(lease.tensor(), &bytes).await
}

async fn a_host_tensor_outlives_its_device(subject: &Subject) -> Verdict {
    let (tensor, bytes) = noisy(&subject.open().await?, 5 * MIB + 1, 1).await?;
    let host = tensor.swap_out().await?;
    drop(tensor);
    same_bytes(host.as_bytes(), &bytes)?;
    holds(&subject.open().await?.swap_in(&host).await?, &bytes).await
}

async fn tensors_over_the_budget_are_evicted_and_come_back(subject: &Subject) -> Verdict {
    for options in [Options::new(), Options::new().pinned_budget(0)] {
        let device = subject.open_with(options.budget(32 * MIB)).await?;
        let mut tensors = Vec::new();
        let sizes = [300, 70 * KIB, MIB + 1, 3 * MIB, 13 * MIB + 5, 500 * KIB];
        for (len, seed) in sizes.into_iter().cycle().zip(0..24) {
            tensors.push(noisy(&device, len, seed).await?);
        }
        for (tensor, bytes) in tensors.iter().chain(tensors.iter().rev()) {
            holds(tensor, bytes).await?;
        }
        let stats = device.stats();
        ensure!(stats.evictions > 0 && stats.peak_reserved <= 32 * MIB, stats);
    }
    Ok(())
}

async fn nothing_moves_while_everything_fits(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(32 * MIB).await?;
    require(&device, Need::Checksum)?;
    let tensors = many_noisy(&device, 8, 4 * MIB).await?;
    for (tensor, bytes) in tensors.iter().cycle().take(16) {
        ensure_eq!(tensor.checksum().await?, crc32c(bytes));
    }
    let stats = device.stats();
    ensure_eq!((stats.bytes_to_device, stats.bytes_to_host, stats.evictions), (32 * MIB, 0, 0));
    Ok(())
}

async fn an_unchanged_tensor_goes_to_the_host_once(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let tensors = many_noisy(&device, 6, 4 * MIB).await?;
    for (tensor, _) in tensors.iter().cycle().take(60) {
        drop(tensor.lease().await?);
    }
    let stats = device.stats();
    ensure!(stats.bytes_to_host <= 24 * MIB && stats.bytes_to_device > 24 * MIB, stats);
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    Ok(())
}

async fn a_written_tensor_drops_its_stale_host_copy(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    let (mut tensor, mut model) = noisy(&device, 3 * MIB, 1).await?;
    for (round, on_device) in [(1, true), (2, false), (3, true)] {
        device.zeros(DType::U8, [4 * MIB]).await?;
        if on_device {
            drop(tensor.lease().await?);
        }
        let mut writable = tensor.try_into_mut().map_err(|_| failure("it has one handle"))?;
        let patch = noise(MIB, round);
        writable.write_bytes(round, &patch).await?;
        model[round as usize..][..patch.len()].copy_from_slice(&patch);
        tensor = writable.freeze();
        device.zeros(DType::U8, [4 * MIB]).await?;
        holds(&tensor, &model).await?;
    }
    Ok(())
}

async fn a_lease_keeps_its_tensor_on_the_device(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 4 * MIB, 1).await?;
    let lease = tensor.lease().await?;
    let _others = many_noisy(&device, 8, 4 * MIB).await?;
    same_bytes(tensor.swap_out().await?.as_bytes(), &bytes)?;
    ensure!(tensor.is_on_device());
    ensure_eq!(device.stats().leased, tensor.allocated_size());
    drop(lease);
    device.zeros(DType::U8, [16 * MIB]).await?;
    ensure!(!tensor.is_on_device());
    holds(&tensor, &bytes).await
}

async fn loading_evicts_nothing(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(8 * MIB).await?;
    let mut tensors = Vec::new();
    for seed in 0..6 {
        let bytes = noise(4 * MIB, seed);
        tensors.push((device.load(&bytes[..], DType::U8, [4 * MIB]).await?, bytes));
    }
    let stats = device.stats();
    ensure_eq!((stats.bytes_to_device, stats.bytes_to_host, stats.evictions), (8 * MIB, 0, 0));
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    refused(device.load(&[0u8; 3][..], DType::U8, [4]).await, ErrorKind::OutOfBounds, &["4", "3"])?;
    Ok(())
}

async fn a_tensor_above_the_budget_serves_its_rows(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    let count = 10_001;
    let width = 1023;
    let bytes = noise(count * width, 1);
    for tensor in [
        device.upload(&bytes, [count, width]).await?,
        device.load(&bytes[..], DType::U8, [count, width]).await?,
    ] {
        holds(&tensor, &bytes).await?;
        for (start, end) in [(0, 1), (4000, 7000), (9999, count)] {
            let before = device.stats().bytes_to_device;
            let rows = tensor.rows(start..end).await?;
            ensure!(rows.is_on_device());
            ensure_eq!(device.stats().bytes_to_device - before, rows.byte_len());
            holds(&rows, &bytes[(start * width) as usize..(end * width) as usize]).await?;
        }
        holds(&tensor.rows(1..).await?, &bytes[width as usize..]).await?;
        refused(tensor.lease().await, ErrorKind::NeverFits, &["4 MiB"])?;
    }
    ensure!(device.stats().peak_reserved <= 4 * MIB, device.stats());
    Ok(())
}

async fn a_tensor_above_the_budget_is_written_without_touching_its_sharers(
    subject: &Subject,
) -> Verdict {
    let device = subject.open_with_budget(MIB).await?;
    let (tensor, mut model) = noisy(&device, 3 * MIB, 1).await?;
    let host = tensor.to_host().await?;
    let original = model.clone();
    let mut tensor = tensor.try_into_mut().map_err(|_| failure("it has one handle"))?;
    tensor.write_bytes(5, b"changed").await?;
    model[5..12].copy_from_slice(b"changed");
    same_bytes(host.as_bytes(), &original)?;
    holds(&tensor.freeze(), &model).await
}
