//! The host's budget, and the disk behind it.

use tensorferry_core::{DType, ErrorKind, MIB, Options};

use crate::Subject;
use crate::check::*;

cases![
    a_full_host_is_an_error_that_loses_nothing,
    copies_of_resident_tensors_make_way_on_the_host,
    with_the_host_full_a_saved_tensor_leaves_first,
    #[cfg(not(target_family = "wasm"))]
    what_kernels_write_goes_through_all_tiers,
    #[cfg(not(target_family = "wasm"))]
    an_unchanged_tensor_goes_to_the_disk_once,
    #[cfg(not(target_family = "wasm"))]
    a_tensor_above_both_budgets_lives_on_the_disk,
    #[cfg(not(target_family = "wasm"))]
    host_tensors_stay_while_other_copies_are_spilled,
];

#[cfg(not(target_family = "wasm"))]
pub(super) fn spilling(budget: u64, host_budget: u64) -> Options {
    Options::new().budget(budget).host_budget(host_budget).spill_dir(std::env::temp_dir())
}

async fn a_full_host_is_an_error_that_loses_nothing(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().budget(4 * MIB).host_budget(4 * MIB)).await?;
    let mut tensors = many_noisy(&device, 4, 2 * MIB).await?;
    let words = ["host's budget", "no spill folder", "4 MiB"];
    refused(noisy(&device, 2 * MIB, 1).await.map(drop), ErrorKind::FullNow, &words)?;
    refused(device.load(&noise(MIB, 1)[..], DType::U8, [MIB]).await, ErrorKind::FullNow, &words)?;
    refused(noisy(&device, 5 * MIB, 1).await.map(drop), ErrorKind::NeverFits, &words)?;
    for (tensor, bytes) in &tensors {
        same_bytes(&tensor.to_bytes().await?, bytes)?;
    }
    tensors.remove(0);
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    ensure!(
        device.stats().peak_host <= 4 * MIB && device.stats().bytes_to_disk == 0,
        device.stats()
    );
    Ok(())
}

async fn with_the_host_full_a_saved_tensor_leaves_first(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().budget(4 * MIB).host_budget(2 * MIB)).await?;
    let (oldest, bytes) = noisy(&device, 2 * MIB, 1).await?;
    let host = device.host_tensor(&bytes, [2 * MIB]).await?;
    let saved = device.swap_in(&host).await?;
    let _newest = noisy(&device, 2 * MIB, 2).await?;
    ensure!(oldest.is_on_device() && !saved.is_on_device());
    Ok(())
}

async fn copies_of_resident_tensors_make_way_on_the_host(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().budget(16 * MIB).host_budget(10 * MIB)).await?;
    let tensors = many_noisy(&device, 12, 2 * MIB).await?;
    for (tensor, bytes) in tensors.iter().cycle().take(72) {
        holds(tensor, bytes).await?;
    }
    ensure!(device.stats().peak_host <= 10 * MIB, device.stats());
    Ok(())
}

#[cfg(not(target_family = "wasm"))]
async fn what_kernels_write_goes_through_all_tiers(subject: &Subject) -> Verdict {
    // The second pins nothing, and the third has no host tier at all.
    for options in [
        spilling(4 * MIB, 12 * MIB),
        spilling(4 * MIB, 12 * MIB).pinned_budget(0),
        spilling(4 * MIB, 0),
    ] {
        let device = subject.open_with(options).await?;
        let mut tensors = Vec::new();
        for number in 0..36 {
            tensors.push(
                filled(&device, [70_001, 262_144, 400_003][number as usize % 3], number).await?,
            );
        }
        for _ in 0..3 {
            for tensor in &mut tensors {
                add(subject, tensor, 100).await?;
            }
        }
        ensure!(device.stats().spilled >= 16 * MIB, device.stats());
        for (tensor, number) in tensors.iter().zip(300u32..) {
            holds(tensor, &number.to_le_bytes().repeat(tensor.byte_len() as usize / 4)).await?;
        }
        let stats = device.stats();
        ensure!(
            Some(stats.peak_host) <= stats.host_budget && stats.peak_reserved <= 4 * MIB,
            stats
        );
    }
    Ok(())
}

#[cfg(not(target_family = "wasm"))]
async fn an_unchanged_tensor_goes_to_the_disk_once(subject: &Subject) -> Verdict {
    let device = subject.open_with(spilling(8 * MIB, 8 * MIB)).await?;
    let tensors = many_noisy(&device, 16, 2 * MIB).await?;
    for (tensor, bytes) in tensors.iter().cycle().take(96) {
        holds(tensor, bytes).await?;
    }
    let stats = device.stats();
    ensure!((16 * MIB..=32 * MIB).contains(&stats.bytes_to_disk), stats);
    ensure!(stats.bytes_from_disk > stats.bytes_to_disk, stats);
    Ok(())
}

#[cfg(not(target_family = "wasm"))]
async fn a_tensor_above_both_budgets_lives_on_the_disk(subject: &Subject) -> Verdict {
    let device = subject.open_with(spilling(2 * MIB, 2 * MIB)).await?;
    let count = 9001;
    let width = 1023;
    let bytes = noise(count * width, 1);
    for tensor in [
        device.upload(&bytes, [count, width]).await?,
        device.load(&bytes[..], DType::U8, [count, width]).await?,
    ] {
        holds(&tensor, &bytes).await?;
        holds(&tensor.rows(4000..4100).await?, &bytes[4000 * 1023..4100 * 1023]).await?;
        refused(tensor.to_host().await, ErrorKind::NeverFits, &["host's budget"])?;
        let mut tensor = tensor.copy().await?;
        let mut model = bytes.clone();
        let patch = noise(100_001, 2);
        let offset = 4 * MIB as usize - 7;
        let before = device.stats().bytes_to_disk;
        tensor.write_bytes(offset as u64, &patch).await?;
        ensure!(device.stats().bytes_to_disk - before < MIB, before, device.stats());
        model[offset..][..patch.len()].copy_from_slice(&patch);
        holds(&tensor.freeze(), &model).await?;
    }
    ensure!(device.stats().spilled == 0 && device.stats().peak_host <= 2 * MIB, device.stats());
    Ok(())
}

#[cfg(not(target_family = "wasm"))]
async fn host_tensors_stay_while_other_copies_are_spilled(subject: &Subject) -> Verdict {
    let device = subject.open_with(spilling(2 * MIB, 4 * MIB)).await?;
    let tensors = many_noisy(&device, 6, 2 * MIB).await?;
    let hosts = [tensors[0].0.to_host().await?, tensors[5].0.swap_out().await?];
    refused(tensors[1].0.to_host().await, ErrorKind::FullNow, &["host tensors"])?;
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    same_bytes(hosts[0].as_bytes(), &tensors[0].1)?;
    same_bytes(hosts[1].as_bytes(), &tensors[5].1)?;
    drop(hosts);
    same_bytes(tensors[1].0.to_host().await?.as_bytes(), &tensors[1].1)
}
