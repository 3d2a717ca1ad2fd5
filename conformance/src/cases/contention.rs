//! Requests that compete for room or for the device's threads, and must all come to an end.

use tensorferry_core::{DType, ErrorKind, KIB, MIB, Options, Pack, crc32c};

use crate::Subject;
use crate::check::*;

cases![
    a_lower_budget_that_the_host_cannot_take_is_refused,
    a_value_is_kept_from_within_raw_work,
    thousands_of_waiting_uploads_all_finish,
    kept_tensors_move_aside_for_a_large_one,
    a_download_calls_off_no_eviction,
    #[cfg(not(target_family = "wasm"))]
    closures_in_operations_may_wait,
    #[cfg(not(target_family = "wasm"))]
    a_refused_budget_has_no_effect_on_others,
    #[cfg(not(target_family = "wasm"))]
    a_large_request_is_served_in_its_turn,
    #[cfg(not(target_family = "wasm"))]
    downloads_do_not_keep_a_request_waiting,
    #[cfg(not(target_family = "wasm"))]
    kept_tensors_move_aside_while_they_are_read,
];

async fn a_lower_budget_that_the_host_cannot_take_is_refused(subject: &Subject) -> Verdict {
    let options = Options::new().budget(16 * MIB).host_budget(16 * MIB).pack(Pack::Off);
    let device = subject.open_with(options).await?;
    let mut tensors = Vec::new();
    while let Ok(tensor) = noisy(&device, 2 * MIB, tensors.len() as u64).await {
        tensors.push(tensor);
    }
    ensure_eq!(tensors.len(), 16);
    for _ in 0..3 {
        for (tensor, bytes) in tensors.iter().filter(|(tensor, _)| tensor.is_on_device()) {
            ensure_eq!(tensor.checksum().await?, crc32c(bytes));
        }
    }
    refused(device.set_budget(4 * MIB).await, ErrorKind::FullNow, &["host"])?;
    ensure_eq!(device.stats().budget, Some(16 * MIB));
    for (tensor, bytes) in &tensors {
        same_bytes(&tensor.to_bytes().await?, bytes)?;
    }
    Ok(())
}

async fn a_value_is_kept_from_within_raw_work(subject: &Subject) -> Verdict {
    let stream = subject.open().await?.stream();
    let (kept, dropped) = async_channel::bounded::<()>(1);
    stream.with_raw(|_| {
        stream.keep_until_done(kept);
        Ok(())
    })?;
    stream.sync().await?;
    // A simulated device advances only while one of its completions is polled.
    while !dropped.is_closed() {
        stream.device().sync_all().await?;
        futures_lite::future::yield_now().await;
    }
    Ok(())
}

async fn thousands_of_waiting_uploads_all_finish(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(MIB).await?;
    let (sender, receiver) = async_channel::unbounded();
    for number in 0..2000u32 {
        let sender = sender.clone();
        let done = move |tensor| drop(sender.try_send((number, tensor)));
        device.upload(vec![number; 4096], [4096]).on_done(done);
    }
    let mut tensors = Vec::new();
    for _ in 0..2000 {
        tensors.push(receiver.recv().await.map_err(failure)?);
    }
    for (number, tensor) in tensors {
        all_are(&tensor?, number).await?;
    }
    Ok(())
}

async fn kept_tensors_move_aside_for_a_large_one(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let tensors = many_noisy(&device, 1000, 64 * KIB).await?;
    for (tensor, _) in tensors.iter().step_by(25) {
        tensor.keep_resident().await?;
    }
    let large = device.alloc(DType::U8, [16 * MIB]).await?;
    for (tensor, bytes) in tensors.iter().step_by(25) {
        ensure!(tensor.is_on_device());
        holds(tensor, bytes).await?;
    }
    ensure!(
        large.freeze().is_on_device() && device.stats().leased == 40 * 64 * KIB,
        device.stats()
    );
    Ok(())
}

async fn a_download_calls_off_no_eviction(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for seed in 0..10 {
        let (tensor, bytes) = noisy(&device, MIB, seed).await?;
        let evicted = tensor.evict();
        same_bytes(&tensor.to_bytes().await?, &bytes)?;
        evicted.await?;
        ensure!(!tensor.is_on_device());
    }
    Ok(())
}

#[cfg(not(target_family = "wasm"))]
async fn closures_in_operations_may_wait(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let tensors = many_noisy(&device, 6, MIB).await?;
    // All of them are inside their closures before any goes on.
    let (arrival, arrivals) = async_channel::unbounded::<()>();
    let (sender, receiver) = async_channel::unbounded();
    for (index, (tensor, _)) in tensors.iter().enumerate() {
        let tensor = tensor.clone();
        let arrival = arrival.clone();
        let arrivals = arrivals.clone();
        let swap_out = move |()| {
            drop(arrival);
            tensorferry_core::Completion::new(async move { Ok(arrivals.recv().await) })
                .wait()
                .map(drop)?;
            tensor.swap_out().wait()
        };
        let sender = sender.clone();
        device.sync_all().map(swap_out).on_done(move |host| drop(sender.try_send((index, host))));
    }
    drop(arrival);
    for _ in &tensors {
        let (index, host) = receiver.recv().await.map_err(failure)?;
        same_bytes(host??.as_bytes(), &tensors[index].1)?;
    }
    Ok(())
}

/// Runs `work` while `count` other threads repeat `step`.
#[cfg(not(target_family = "wasm"))]
fn beside(
    count: u64,
    step: impl Fn() -> Verdict + Sync,
    work: impl Fn() -> Verdict + Sync,
) -> Verdict {
    use std::sync::atomic::{AtomicBool, Ordering};
    let is_done = AtomicBool::new(false);
    on_threads(count + 1, |thread| {
        if thread == 0 {
            let outcome = work();
            is_done.store(true, Ordering::Relaxed);
            return outcome;
        }
        while !is_done.load(Ordering::Relaxed) {
            step()?;
        }
        Ok(())
    })
}

#[cfg(not(target_family = "wasm"))]
async fn a_refused_budget_has_no_effect_on_others(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let _lease = noisy(&device, 12 * MIB, 1).await?.0.lease().await?;
    let lower = || refused(device.set_budget(8 * MIB).wait(), ErrorKind::FullNow, &[]).map(drop);
    let allocate = |_| device.alloc(DType::U8, [16 * MIB]).wait().map(drop);
    beside(1, lower, || Ok((0..300).try_for_each(allocate)?))
}

/// The others go on until it is served, so a request that waits for a gap hangs.
#[cfg(not(target_family = "wasm"))]
async fn a_large_request_is_served_in_its_turn(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let bytes = noise(MIB, 1);
    let upload = || Ok(device.upload(&bytes, [MIB]).wait()?.ready().wait()?);
    let allocate = |mib: u64| device.alloc(DType::U8, [mib * MIB]).wait().map(drop);
    beside(4, upload, || Ok((56..=64).chain(56..=64).try_for_each(allocate)?))
}

/// As above, the downloads go on until it is served.
#[cfg(not(target_family = "wasm"))]
async fn downloads_do_not_keep_a_request_waiting(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(32 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 20 * MIB, 1).await?;
    let downloads = std::sync::atomic::AtomicU32::new(0);
    let count = |more| downloads.fetch_add(more, std::sync::atomic::Ordering::Relaxed);
    let download = || {
        count(1);
        same_bytes(&tensor.to_bytes().wait()?, &bytes)
    };
    beside(6, download, || {
        while count(0) < 6 {
            std::thread::yield_now();
        }
        Ok(device.alloc(DType::U8, [20 * MIB]).wait().map(drop)?)
    })
}

#[cfg(not(target_family = "wasm"))]
async fn kept_tensors_move_aside_while_they_are_read(subject: &Subject) -> Verdict {
    for _ in 0..3 {
        let device = subject.open_with_budget(16 * MIB).await?;
        let tensors = many_noisy(&device, 250, 64 * KIB).await?;
        let kept = || tensors.iter().step_by(10);
        for (tensor, _) in kept() {
            tensor.keep_resident().await?;
        }
        let read = || {
            kept().try_for_each(|(tensor, bytes)| {
                ensure_eq!(tensor.checksum().wait()?, crc32c(bytes));
                same_bytes(&tensor.to_bytes().wait()?, bytes)
            })
        };
        beside(1, read, || Ok(device.alloc(DType::U8, [8 * MIB]).wait().map(drop)?))?;
    }
    Ok(())
}
