//! Moves that the user asks for.

use tensorferry_core::{DType, ErrorKind, MIB, Tensor};

use crate::Subject;
use crate::check::*;

cases![
    evict_and_prefetch_move_a_tensor_only_where_needed,
    of_two_requests_that_are_not_awaited_the_later_holds,
    many_tensors_leave_and_arrive_together,
    a_tensor_that_was_never_written_leaves_too,
    a_hint_is_no_handle_and_loses_no_write,
    a_kept_tensor_stays_and_can_be_donated,
    sleep_returns_all_memory_and_wake_brings_the_tensors_back,
    a_sleeping_device_keeps_its_leases_and_still_works,
    a_refusal_names_the_largest_holders,
];

async fn evict_and_prefetch_move_a_tensor_only_where_needed(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    let (tensor, bytes) = noisy(&device, MIB + 1, 1).await?;
    for _ in 0..2 {
        tensor.evict().await?;
        tensor.evict().await?;
        ensure!(!tensor.is_on_device());
        tensor.prefetch().await?;
        tensor.prefetch().await?;
        ensure!(tensor.is_on_device());
    }
    let stats = device.stats();
    ensure_eq!(
        (stats.bytes_to_device, stats.bytes_to_host),
        (3 * tensor.byte_len(), tensor.byte_len())
    );
    let lease = tensor.lease().await?;
    tensor.evict().await?;
    ensure!(lease.tensor().is_on_device());
    let (large, _) = noisy(&device, 5 * MIB, 2).await?;
    refused(large.prefetch().await, ErrorKind::NeverFits, &["5 MiB"])?;
    let (empty, _) = noisy(&device, 0, 3).await?;
    empty.evict().await.and(empty.prefetch().await).and(empty.keep_resident().await)?;
    holds(&tensor, &bytes).await
}

async fn of_two_requests_that_are_not_awaited_the_later_holds(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(8 * MIB).await?;
    let mut tensor = None;
    for _ in 0..20 {
        let tensor = tensor.insert(filled(&device, MIB as u32, 1).await?);
        for (first, second, is_on_device) in [
            (Tensor::evict as fn(&_) -> _, Tensor::prefetch as fn(&_) -> _, true),
            (Tensor::prefetch, Tensor::evict, false),
        ] {
            let first = first(tensor);
            let second = second(tensor);
            second.await.and(first.await)?;
            ensure_eq!(tensor.is_on_device(), is_on_device);
        }
        add(subject, tensor, 1).await?;
        let sleep = device.sleep();
        let wake = device.wake();
        wake.await.and(sleep.await)?;
        ensure!(tensor.is_on_device());
        let lower = device.set_budget(MIB);
        let higher = device.set_budget(8 * MIB);
        higher.await.and(lower.await)?;
        ensure_eq!(device.stats().budget, Some(8 * MIB));
        all_are(tensor, 2).await?;
    }
    Ok(())
}

async fn many_tensors_leave_and_arrive_together(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let mut tensors = many_noisy(&device, 300, 10_001).await?;
    tensors.extend([noisy(&device, 0, 1).await?, noisy(&device, 5 * MIB, 2).await?]);
    let all = || tensors.iter().map(|(tensor, _)| tensor);
    let lease = tensors[7].0.lease().await?;
    device.evict_many(all().chain(all())).await?;
    ensure_eq!(all().filter(|tensor| tensor.byte_len() > 0 && tensor.is_on_device()).count(), 1);
    drop(lease);

    let others = many_noisy(&device, 15, MIB).await?;
    let before = device.stats().bytes_to_device;
    device.prefetch_many(all().chain(all())).await?;
    ensure!(all().all(Tensor::is_on_device));
    let moved = device.stats().bytes_to_device - before;
    ensure!(moved <= 300 * 10_004 + 5 * MIB, moved);

    let too_many = all().chain(others.iter().map(|(tensor, _)| tensor));
    refused(device.prefetch_many(too_many).await, ErrorKind::NeverFits, &["budget"])?;
    let stranger = filled(&subject.open().await?, 1, 0).await?;
    refused(
        device.evict_many([&tensors[0].0, &stranger]).await,
        ErrorKind::InvalidInput,
        &["tensor 1"],
    )?;
    ensure!(all().all(Tensor::is_on_device));
    for (tensor, bytes) in tensors.iter().chain(&others) {
        holds(tensor, bytes).await?;
    }
    Ok(())
}

async fn a_tensor_that_was_never_written_leaves_too(subject: &Subject) -> Verdict {
    let tensor = subject.open().await?.alloc(DType::U8, [MIB]).await?.freeze();
    same_bytes(tensor.swap_out().await?.as_bytes(), &vec![0; MIB as usize])?;
    ensure!(!tensor.is_on_device());
    Ok(())
}

async fn a_hint_is_no_handle_and_loses_no_write(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let (mut tensor, mut model) = noisy(&device, MIB, 1).await?;
    let mut random = fastrand::Rng::with_seed(1);
    // A hint holds the buffer until it ends, and hints do not end in order.
    let mut hints = Vec::new();
    for round in 0..200 {
        hints.push(if random.bool() { tensor.evict() } else { tensor.prefetch() });
        let mut writable =
            tensor.try_into_mut().map_err(|_| failure("a hint counts as a handle"))?;
        let patch = noise(random.u64(1..MIB / 2), round);
        let offset = random.usize(..MIB as usize / 2);
        writable.write_bytes(offset as u64, &patch).await?;
        model[offset..][..patch.len()].copy_from_slice(&patch);
        tensor = writable.freeze();
        if round % 10 == 0 {
            holds(&tensor, &model).await?;
        }
    }
    holds(&tensor, &model).await?;
    hints.extend([tensor.evict(), tensor.prefetch()]);
    drop(tensor);
    for hint in hints {
        hint.await?;
    }
    ensure_eq!(device.stats().live, 0);
    Ok(())
}

async fn a_kept_tensor_stays_and_can_be_donated(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(8 * MIB).await?;
    let mut kept = filled(&device, MIB as u32, 1).await?;
    kept.keep_resident().await?;
    add(subject, &mut kept, 1).await?;
    many_noisy(&device, 6, 2 * MIB).await?;
    kept.evict().await?;
    ensure!(kept.is_on_device() && device.stats().leased == 4 * MIB, device.stats());
    refused(device.zeros(DType::U8, [6 * MIB]).await, ErrorKind::FullNow, &[])?;
    kept.allow_eviction();
    device.zeros(DType::U8, [6 * MIB]).await?;
    all_are(&kept, 2).await?;
    kept.keep_resident().await?;
    drop(kept);
    ensure_eq!(device.stats().live, 0);
    Ok(())
}

async fn sleep_returns_all_memory_and_wake_brings_the_tensors_back(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let tensors = many_noisy(&device, 9, 3 * MIB + 1).await?;
    let mut written = filled(&device, 99, 1).await?;
    tensors[0].0.keep_resident().await?;
    tensors[1].0.evict().await?;
    for round in 1..=2 {
        add(subject, &mut written, 1).await?;
        device.sleep().await?;
        device.sleep().await?;
        let stats = device.stats();
        ensure_eq!((stats.reserved, stats.staging, stats.leased), (0, 0, 0));
        device.wake().await?;
        let away: Vec<_> = (0..9).filter(|&index| !tensors[index].0.is_on_device()).collect();
        ensure_eq!((away, device.stats().leased), (vec![1], tensors[0].0.allocated_size()));
        all_are(&written, 1 + round).await?;
    }
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    Ok(())
}

async fn a_sleeping_device_keeps_its_leases_and_still_works(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let tensors = many_noisy(&device, 8, 4 * MIB).await?;
    let lease = tensors[3].0.lease().await?;
    device.sleep().await?;
    let stats = device.stats();
    ensure!(
        stats.live == 4 * MIB && stats.reserved <= 6 * MIB && lease.tensor().is_on_device(),
        stats
    );
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    Ok(device.wake().await?)
}

async fn a_refusal_names_the_largest_holders(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let small = filled(&device, MIB as u32 / 2, 0).await?;
    let large = filled(&device, 2 * MIB as u32, 0).await?;
    large.set_name("embedding");
    let _lease = large.lease().await?;
    let words = [
        "12 MiB requested",
        "8 MiB leased",
        "10 MiB live",
        "cached",
        r#""embedding" U32[2097152] (8 MiB, leased)"#,
    ];
    let error = refused(device.zeros(DType::U8, [12 * MIB]).await, ErrorKind::FullNow, &words)?;
    let holders: Vec<_> =
        error.holders().iter().map(|holder| (holder.bytes, holder.leased)).collect();
    ensure_eq!(holders, [(8 * MIB, true), (small.byte_len(), false)]);
    Ok(())
}
