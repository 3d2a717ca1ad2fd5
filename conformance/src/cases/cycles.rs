//! Loops over more than the budget, by the bytes that they move.

use tensorferry_core::{DType, Device, MIB, Options, Pack, Tensor, crc32c};

use crate::Subject;
use crate::check::*;

cases![
    a_cycle_moves_little_more_than_its_excess,
    a_cycle_of_kernels_with_outputs_does_too,
    a_forward_and_backward_cycle_is_learnt,
    a_declared_order_needs_no_learning,
    the_next_tensor_is_prefetched_unless_that_is_off,
    with_no_cycle_the_least_recently_used_leaves,
    written_tensors_keep_their_values_through_a_cycle,
    #[cfg(not(target_family = "wasm"))]
    threads_with_cycles_of_their_own_all_finish,
];

const COUNT: u64 = 64;
const SIZE: u64 = 4 * MIB;

async fn open(subject: &Subject, budget: u64) -> Verdict<Device> {
    Ok(subject.open_with(Options::new().budget(budget).pack(Pack::Off)).await?)
}

/// Tensors whose words are all their number.
async fn numbered(
    device: &Device,
    count: u64,
    size: u64,
    are_loaded: bool,
) -> Verdict<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for number in 0..count as u32 {
        let bytes = number.to_le_bytes().repeat(size as usize / 4);
        let shape = [size / 4];
        tensors.push(match are_loaded {
            true => device.load(&bytes[..], DType::U32, shape).await?,
            false => device.upload_bytes(&bytes, DType::U32, shape).await?,
        });
    }
    Ok(tensors)
}

/// The bytes that one lease on each tensor in turn moves to the device, and to the host.
async fn pass<'a>(
    order: impl IntoIterator<Item = &'a Tensor>,
    device: &Device,
) -> Verdict<(u64, u64)> {
    let before = device.stats();
    for tensor in order.into_iter().collect::<Vec<_>>() {
        tensor.lease().await?.tensor().ready().await?;
    }
    // Nobody else waits for the write-backs that this pass has caused, and the next would count them.
    device.sync_all().await?;
    let after = device.stats();
    Ok((after.bytes_to_device - before.bytes_to_device, after.bytes_to_host - before.bytes_to_host))
}

fn allowed(budget: u64) -> u64 {
    (COUNT * SIZE - budget) * 105 / 100 + 4 * SIZE
}

async fn all_hold_their_numbers(tensors: &[Tensor], plus: u32) -> Verdict {
    for (tensor, number) in tensors.iter().zip(plus..) {
        let expected = number.to_le_bytes().repeat(tensor.byte_len() as usize / 4);
        ensure_eq!(tensor.checksum().await?, crc32c(&expected));
    }
    Ok(())
}

async fn a_cycle_moves_little_more_than_its_excess(subject: &Subject) -> Verdict {
    for (budget, are_loaded, is_shuffled) in [
        (128, false, false),
        (128, true, false),
        (224, false, true),
        (224, true, false),
        (224, true, true),
    ] {
        let (budget, device) = (budget * MIB, open(subject, budget * MIB).await?);
        let tensors = numbered(&device, COUNT, SIZE, are_loaded).await?;
        let mut order: Vec<_> = tensors.iter().collect();
        if is_shuffled {
            fastrand::Rng::with_seed(1).shuffle(&mut order);
        }
        for number in 1..=6 {
            let (up, down) = pass(order.iter().copied(), &device).await?;
            ensure!(
                number < 3 || (up <= allowed(budget) && down == 0),
                budget,
                are_loaded,
                is_shuffled,
                number,
                up,
                down
            );
        }
        all_hold_their_numbers(&tensors, 0).await?;
        ensure!(device.stats().peak_reserved <= budget, device.stats());
    }
    Ok(())
}

async fn a_cycle_of_kernels_with_outputs_does_too(subject: &Subject) -> Verdict {
    let device = open(subject, 128 * MIB).await?;
    let axpy = subject.kernel("axpy")?;
    let weights = numbered(&device, COUNT, SIZE, false).await?;
    for number in 1..=5 {
        let before = device.stats();
        let mut sum = device.zeros(DType::U32, [1024]).await?;
        for weight in &weights {
            let launch = device.launch(axpy).input(weight).input(&sum).output(DType::U32, [1024]);
            [sum] = launch.scalar(1u32).scalar(1024u32).grid(4).await?;
        }
        sum.ready().await?;
        let after = device.stats();
        let up = after.bytes_to_device - before.bytes_to_device;
        let down = after.bytes_to_host - before.bytes_to_host;
        ensure!(number < 3 || (up <= allowed(128 * MIB) && down == 0), number, up, down);
        all_are(&sum, (0..COUNT as u32).sum()).await?;
    }
    Ok(())
}

async fn a_forward_and_backward_cycle_is_learnt(subject: &Subject) -> Verdict {
    let device = open(subject, 16 * MIB).await?;
    let tensors = numbered(&device, 32, MIB, false).await?;
    for number in 1..=5 {
        let prefetches = device.stats().prefetches;
        let (up, down) = pass(tensors.iter().chain(tensors.iter().rev()), &device).await?;
        // Each way misses the 16 that do not fit, and the buffer's.
        ensure!(number < 3 || (up <= 2 * 20 * MIB && down == 0), number, up, down);
        ensure!(number < 3 || device.stats().prefetches - prefetches >= 30, number, device.stats());
    }
    all_hold_their_numbers(&tensors, 0).await
}

async fn a_declared_order_needs_no_learning(subject: &Subject) -> Verdict {
    let device = open(subject, 56 * MIB).await?;
    let tensors = numbered(&device, 64, MIB, false).await?;
    device.declare_order(&tensors)?;
    // Undeclared, the first pass would move all 64.
    let (up, _) = pass(&tensors, &device).await?;
    ensure!(up <= 24 * MIB, up);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..4 {
        let some: Vec<_> = tensors.iter().filter(|_| random.u8(..4) > 0).collect();
        let (up, _) = pass(some, &device).await?;
        ensure!(up <= 13 * MIB, up);
    }
    let stranger = filled(&subject.open().await?, 1, 0).await?;
    refused(
        device.declare_order([&tensors[0], &stranger]),
        tensorferry_core::ErrorKind::InvalidInput,
        &["tensor 1", "another"],
    )?;
    all_hold_their_numbers(&tensors, 0).await
}

async fn the_next_tensor_is_prefetched_unless_that_is_off(subject: &Subject) -> Verdict {
    for prefetch in [true, false] {
        let device = subject.open_with(Options::new().budget(8 * MIB).prefetch(prefetch)).await?;
        let tensors = numbered(&device, 16, MIB, false).await?;
        let mut missed = 0;
        for (tensor, step) in tensors.iter().cycle().zip(0..64) {
            missed += u32::from(step >= 48 && !tensor.is_on_device());
            tensor.lease().await?.tensor().ready().await?;
        }
        ensure_eq!(
            (missed, device.stats().prefetches > 0),
            (if prefetch { 0 } else { 9 }, prefetch)
        );
    }
    Ok(())
}

async fn with_no_cycle_the_least_recently_used_leaves(subject: &Subject) -> Verdict {
    let device = open(subject, 8 * MIB).await?;
    let tensors = numbered(&device, 40, MIB, false).await?;
    let mut recent = Vec::from_iter(32..40);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let next = random.usize(..tensors.len());
        drop(tensors[next].lease().await?);
        recent.retain(|&index| index != next);
        recent.push(next);
        let recent = &recent[recent.len() - 8..];
        ensure!(recent.iter().all(|&index| tensors[index].is_on_device()), recent);
    }
    Ok(())
}

async fn written_tensors_keep_their_values_through_a_cycle(subject: &Subject) -> Verdict {
    let device = open(subject, 12 * MIB).await?;
    let mut tensors = numbered(&device, 24, MIB, false).await?;
    let mut down = Vec::new();
    for _ in 0..6 {
        for tensor in &mut tensors {
            add(subject, tensor, 1).await?;
        }
        down.push(device.stats().bytes_to_host);
    }
    // A pass writes back the 12 that do not fit and the buffer's 3, whose last may come late.
    ensure!(down[5] - down[2] <= (3 * 15 + 3) * MIB, down);
    all_hold_their_numbers(&tensors, 6).await
}

#[cfg(not(target_family = "wasm"))]
async fn threads_with_cycles_of_their_own_all_finish(subject: &Subject) -> Verdict {
    let device = open(subject, 2 * MIB).await?;
    on_threads(3, |_| {
        futures_lite::future::block_on(async {
            let mut tensors = numbered(&device, 12, MIB / 8, false).await?;
            for _ in 0..10 {
                for tensor in &mut tensors {
                    add(subject, tensor, 1).await?;
                }
            }
            all_hold_their_numbers(&tensors, 10).await
        })
    })
}
