//! Orders of use that are no loop, by the bytes that they move. The policy's own tests have many more.

use fastrand::Rng;
use tensorferry_core::{DType, Device, KIB, Options, Tensor};

use crate::Subject;
use crate::check::*;

cases![
    experts_move_little_more_than_under_lru_or_lfu,
    a_few_fixed_tensors_among_random_ones_cause_no_storm,
    two_models_in_random_turns_move_no_more,
    adam_moves_little_more_than_it_must,
];

const SIZE: u64 = 64 * KIB;
const ROOM: usize = 64;

async fn open(subject: &Subject, count: usize) -> Verdict<(Device, Vec<Tensor>)> {
    let device = subject.open_with(Options::new().budget(ROOM as u64 * SIZE)).await?;
    let mut tensors = Vec::new();
    for number in 0..count as u32 {
        let bytes = number.to_le_bytes().repeat(SIZE as usize / 4);
        tensors.push(device.load(&bytes[..], DType::U32, [SIZE / 4]).await?);
    }
    Ok((device, tensors))
}

/// The misses of a cache that starts with the first tensors, and evicts by recency or by frequency.
fn misses(uses: &[usize], count: usize, by_frequency: bool) -> u64 {
    let mut resident = Vec::from_iter(0..ROOM);
    let mut counts = vec![0; count];
    let mut misses = 0;
    for &tensor in uses {
        let hit = resident.iter().position(|&other| other == tensor);
        let victim = || (0..ROOM).min_by_key(|&at| counts[resident[at]] * u64::from(by_frequency));
        misses += u64::from(hit.is_none());
        resident.remove(hit.or_else(victim).unwrap_or(0));
        resident.push(tensor);
        counts[tensor] += 1;
    }
    misses
}

async fn moves_little(subject: &Subject, count: usize, uses: &[usize]) -> Verdict {
    let (device, tensors) = open(subject, count).await?;
    let before = device.stats();
    for &index in uses {
        tensors[index].lease().await?.tensor().ready().await?;
    }
    let after = device.stats();
    let moved = (after.bytes_to_device - before.bytes_to_device) / SIZE;
    let better = misses(uses, count, false).min(misses(uses, count, true));
    ensure!(moved * 100 <= better * 115, moved, better, after);
    ensure!(after.wasted_prefetches <= after.prefetches, after);
    for (tensor, number) in tensors.iter().zip(0..) {
        all_are(tensor, number).await?;
    }
    Ok(())
}

/// Each layer uses its `shared` tensors, and then `chosen` of its 32 experts, drawn by Zipf's law.
fn experts(
    layers: usize,
    shared: usize,
    chosen: usize,
    exponent: f64,
    tokens: usize,
) -> Vec<usize> {
    let mut random = Rng::with_seed(1);
    let weight = |rank: usize| (rank as f64 + 1.0).powf(-exponent);
    let total: f64 = (0..32).map(weight).sum();
    let mut uses = Vec::new();
    for first in (0..layers).cycle().take(layers * tokens).map(|layer| layer * (shared + 32)) {
        uses.extend(first..first + shared);
        for _ in 0..chosen {
            let mut lot = random.f64() * total;
            let rank = (0..31).take_while(|&rank| {
                lot -= weight(rank);
                lot > 0.0
            });
            uses.push(first + shared + rank.count());
        }
    }
    uses
}

async fn experts_move_little_more_than_under_lru_or_lfu(subject: &Subject) -> Verdict {
    moves_little(subject, 8 * 36, &experts(8, 4, 2, 1.0, 150)).await?;
    moves_little(subject, 8 * 32, &experts(8, 0, 2, 1.6, 300)).await
}

async fn a_few_fixed_tensors_among_random_ones_cause_no_storm(subject: &Subject) -> Verdict {
    moves_little(subject, 4 * 36, &experts(4, 4, 1, 0.0, 200)).await
}

async fn two_models_in_random_turns_move_no_more(subject: &Subject) -> Verdict {
    let mut random = Rng::with_seed(1);
    let request = |_| if random.bool() { 0..48 } else { 48..96 };
    moves_little(subject, 96, &(0..80).flat_map(request).collect::<Vec<_>>()).await
}

async fn adam_moves_little_more_than_it_must(subject: &Subject) -> Verdict {
    const LAYERS: usize = 3 * ROOM / 4;
    const STEPS: u64 = 12;
    let (device, mut tensors) = open(subject, 4 * LAYERS).await?;
    let moved = || device.stats().bytes_to_device + device.stats().bytes_to_host;
    let (layers, _) = tensors.as_chunks_mut::<4>();
    let mut before = 0;
    for step in 0..4 + STEPS {
        before = if step == 4 { moved() } else { before };
        for [weight, ..] in layers.iter() {
            drop(weight.lease().await?);
        }
        for [weight, gradient, ..] in layers.iter_mut().rev() {
            drop(weight.lease().await?);
            add(subject, gradient, 1).await?;
        }
        for [weight, gradient, first, second] in layers.iter_mut() {
            drop(gradient.lease().await?);
            for written in [first, second, weight] {
                add(subject, written, 1).await?;
            }
        }
    }
    // Every tensor is written in each step, so each that does not fit goes out and back at least once.
    let least = 2 * (4 * LAYERS - ROOM) as u64 * SIZE * STEPS;
    let moved = moved() - before;
    ensure!(moved * 10 <= least * 12, moved, least, moved as f64 / least as f64);
    for (tensor, number) in tensors.iter().zip(4 + STEPS as u32..) {
        all_are(tensor, number).await?;
    }
    Ok(())
}
