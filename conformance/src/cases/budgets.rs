//! Budgets that change while the device is open.

use tensorferry_core::__private::write_part;
use tensorferry_core::{DType, ErrorKind, MIB, Options};

use crate::Subject;
use crate::check::*;

cases![
    the_budget_goes_down_and_up,
    a_budget_below_the_leases_is_refused,
    a_tensor_that_no_longer_fits_stays_usable,
    a_host_budget_below_what_must_stay_is_refused,
    #[cfg(not(target_family = "wasm"))]
    a_lower_host_budget_spills,
];

async fn the_budget_goes_down_and_up(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let tensors = many_noisy(&device, 20, 2 * MIB + 1).await?;
    for budget in [36 * MIB, 7 * MIB, 128 * MIB, 33 * MIB] {
        device.set_budget(budget).await?;
        ensure_eq!(device.stats().budget, Some(budget));
        for (tensor, bytes) in tensors.iter().cycle().take(40) {
            drop(tensor.lease().await?);
            ensure!(device.stats().reserved <= budget, device.stats());
            holds(tensor, bytes).await?;
        }
        ensure!(budget < 64 * MIB || tensors.iter().all(|(tensor, _)| tensor.is_on_device()));
    }
    refused(device.set_budget(0).await, ErrorKind::InvalidInput, &["0 bytes"])?;
    Ok(())
}

async fn a_budget_below_the_leases_is_refused(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(64 * MIB).await?;
    let tensors = many_noisy(&device, 4, 8 * MIB).await?;
    let lease = tensors[1].0.lease().await?;
    refused(device.set_budget(4 * MIB).await, ErrorKind::FullNow, &["8 MiB leased"])?;
    ensure_eq!((device.stats().budget, device.stats().evictions), (Some(64 * MIB), 0));
    device.set_budget(16 * MIB).await?;
    ensure!(device.stats().reserved <= 16 * MIB && lease.tensor().is_on_device(), device.stats());
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    Ok(())
}

async fn a_tensor_that_no_longer_fits_stays_usable(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(32 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 9 * MIB, 1).await?;
    let mut unwritten = device.alloc(DType::U8, [9 * MIB]).await?;
    let mut model = vec![0; bytes.len()];
    device.set_budget(4 * MIB).await?;
    holds(&tensor, &bytes).await?;
    same_bytes(&unwritten.to_vec::<u8>().await?, &model)?;
    unwritten.write_bytes(5, b"written").await?;
    model[5..12].copy_from_slice(b"written");
    refused(tensor.lease().await, ErrorKind::NeverFits, &["4 MiB"])?;
    device.set_budget(32 * MIB).await?;
    holds(unwritten.freeze().lease().await?.tensor(), &model).await?;

    let mut replaced = device.alloc(DType::U8, [9 * MIB]).await?;
    for (budget, source) in [(32 * MIB, &bytes), (4 * MIB, &model)] {
        device.set_budget(budget).await?;
        write_part(&mut replaced, 0, 9 * MIB, &&source[..]).await?;
        same_bytes(&replaced.to_vec::<u8>().await?, source)?;
    }
    let short = write_part(&mut replaced, 0, 9 * MIB, &&bytes[1..]).await;
    refused(short, ErrorKind::OutOfBounds, &["source"])?;
    Ok(())
}

async fn a_host_budget_below_what_must_stay_is_refused(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().budget(4 * MIB).host_budget(64 * MIB)).await?;
    let tensors = many_noisy(&device, 6, 2 * MIB).await?;
    refused(device.set_host_budget(4 * MIB).await, ErrorKind::FullNow, &["4 MiB", "8 MiB"])?;
    ensure_eq!(device.stats().host_budget, Some(64 * MIB));
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    Ok(())
}

#[cfg(not(target_family = "wasm"))]
async fn a_lower_host_budget_spills(subject: &Subject) -> Verdict {
    let device = subject.open_with(super::tiers::spilling(4 * MIB, 64 * MIB)).await?;
    let tensors = many_noisy(&device, 12, 2 * MIB).await?;
    ensure_eq!(device.stats().spilled, 0);
    device.set_host_budget(6 * MIB).await?;
    let stats = device.stats();
    ensure!(stats.host_pinned + stats.host_ordinary <= 6 * MIB && stats.spilled >= 14 * MIB, stats);
    // With room again, a tensor is read from the disk only once more.
    device.set_host_budget(64 * MIB).await?;
    for (tensor, bytes) in tensors.iter().cycle().take(48) {
        holds(tensor.lease().await?.tensor(), bytes).await?;
    }
    ensure!(device.stats().bytes_from_disk <= stats.spilled, device.stats());
    Ok(())
}
