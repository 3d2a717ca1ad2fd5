//! A card can hang on much managed memory, so these hold under 8 MiB of it between them.

use tensorferry_core::{Advice, DType, ErrorKind, KIB, MIB, Side};

use crate::Subject;
use crate::check::*;

cases![
    it_is_there_or_reported_missing,
    the_host_fills_a_kernel_runs_and_the_host_reads_with_no_copy,
    alignment_is_honoured,
    it_counts_against_the_budget,
];

async fn it_is_there_or_reported_missing(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    match device.alloc_unified(DType::U32, [0], 1).await {
        made if device.capabilities().unified_memory => {
            ensure!(made?.on_host_mut::<u32>().await?.is_empty())
        }
        refusal => drop(refused(refusal, ErrorKind::Unsupported, &["unified"])?),
    }
    refused(
        filled(&device, 1, 1).await?.on_host::<u32>().await,
        ErrorKind::InvalidInput,
        &["not in unified"],
    )?;
    Ok(())
}

async fn the_host_fills_a_kernel_runs_and_the_host_reads_with_no_copy(
    subject: &Subject,
) -> Verdict {
    let device = subject.open().await?;
    let slow = subject.kernel("slow_copy")?;
    let count = 100_000u32;
    require(&device, Need::UnifiedMemory)?;
    let mut x = device.alloc_unified(DType::U32, [count], 4).await?;
    let mut y = device.alloc_unified(DType::U32, [count], 4).await?;
    ensure!(x.on_host_mut::<u32>().await?.iter().all(|&value| value == 0));
    let advice = [
        Advice::Prefetch(Side::Device),
        Advice::Prefetch(Side::Host),
        Advice::Prefer(Side::Device),
        Advice::ReadMostly,
    ];
    for (advice, round) in advice.into_iter().zip(1u32..) {
        x.on_host_mut().await?.fill(round);
        x.advise(advice).await?;
        let input = x.freeze();
        device
            .launch(slow)
            .input(&input)
            .write(&mut y)
            .scalar(count)
            .scalar(3000u32)
            .grid(8)
            .await?;
        x = input.try_into_mut().map_err(|_| failure("it has one handle"))?;
        // Odd rounds show that a writer waits for readers, and even ones that a reader waits for writers.
        if round % 2 == 1 {
            x.on_host_mut().await?.fill(0u32);
        }
        let output = y.freeze();
        ensure!(output.on_host::<u32>().await?.iter().all(|&value| value == round), round);
        y = output.try_into_mut().map_err(|_| failure("it has one handle"))?;
    }
    ensure_eq!((device.stats().bytes_to_device, device.stats().bytes_to_host), (0, 0));

    // A host copy must not outlive a write in place.
    let output = y.freeze();
    output.swap_out().await?;
    let mut y = output.try_into_mut().map_err(|_| failure("it has one handle"))?;
    y.on_host_mut().await?.fill(9u32);
    holds(&y.freeze(), bytemuck::cast_slice(&vec![9u32; count as usize])).await
}

async fn alignment_is_honoured(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::UnifiedMemory)?;
    let mut kept = Vec::new();
    for alignment in [1, 256, 4 * KIB, 64 * KIB, 2 * MIB] {
        let mut tensor = device.alloc_unified(DType::U8, [1001], alignment).await?;
        ensure_eq!(tensor.on_host_mut::<u8>().await?.as_ptr().addr() as u64 % alignment, 0);
        kept.push(tensor);
    }
    refused(device.alloc_unified(DType::U8, [1], 48).await, ErrorKind::InvalidInput, &["48"])?;
    Ok(())
}

async fn it_counts_against_the_budget(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    require(&device, Need::UnifiedMemory)?;
    let (pooled, bytes) = noisy(&device, 3 * MIB, 1).await?;
    let unified = device.alloc_unified(DType::U32, [MIB / 2], 1).await?.freeze();
    ensure_eq!((pooled.is_on_device(), device.stats().unified), (false, 2 * MIB));
    refused(pooled.lease().await, ErrorKind::FullNow, &[])?;
    refused(device.alloc_unified(DType::U8, [3 * MIB], 1).await, ErrorKind::FullNow, &[])?;
    refused(device.alloc_unified(DType::U8, [5 * MIB], 1).await, ErrorKind::NeverFits, &[])?;
    slow_copy(subject, &unified, &device.stream()).await?;
    drop(unified);
    holds(&pooled, &bytes).await?;
    ensure!(device.stats().unified == 0 && device.stats().peak_reserved <= 4 * MIB, device.stats());
    Ok(())
}
