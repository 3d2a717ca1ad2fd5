//! The row that runs a mixture of experts, whose order of use has favourites but no cycle.

use std::collections::{BTreeSet, VecDeque};

use tensorferry::{ByteSize, DType, Device, Kernel, Readable, Result, Tensor, TensorMut, crc32c};

use super::raw::{Way, copy_into, pinned_copy};
use super::row::{Row, Samples, sample_warm, timed};
use super::{Bench, ensure};

/// The tensors that the device has room for.
const SLOTS: usize = 64;
const LAYERS: usize = 8;
/// A layer's tensors that each token uses.
const SHARED: usize = 4;
/// A layer's other tensors, of which each token uses two.
const EXPERTS: usize = 32;
const TENSORS: usize = LAYERS * (SHARED + EXPERTS);
const TOKENS_PER_ROUND: usize = 20;
/// The words of its tensor that each kernel mixes into a hash, as `hash * FACTOR + word`.
const SAMPLED_WORDS: u32 = 256;
const FACTOR: u32 = 31;

pub fn swap_experts(bench: &Bench) -> Result<Row> {
    let size = bench.size / SLOTS as u64;
    // Overlapping parts of the same random bytes, so that the baseline has less memory to pin.
    let offset = |number: usize| number as u64 * size / 8;
    let bytes = |number| &bench.bytes[offset(number) as usize..][..size as usize];
    // The half is for the hashes.
    let device = bench.open(bench.size + size / 2)?;
    let load = |number| device.load(bytes(number), DType::U32, [size / 4]).wait();
    let tensors = (0..TENSORS).map(load).collect::<Result<Vec<_>>>()?;

    let roomy = bench.open(2 * bench.size)?;
    let kernel = bench.kernel("axpy")?;
    let pinned = pinned_copy(&roomy, &bench.bytes[..(offset(TENSORS) + size) as usize])?;
    let copies = roomy.create_stream()?;
    let empty_slot = |_| Ok((None, roomy.alloc(DType::U32, [size / 4]).wait()?));
    // The least recently used comes first.
    let mut slots: VecDeque<(_, TensorMut)> = (0..SLOTS).map(empty_slot).collect::<Result<_>>()?;

    let uses = uses((bench.rounds + 1) * bench.count(TOKENS_PER_ROUND));
    let misses = optimal_misses(&uses);
    let per_round = uses.len() / (bench.rounds + 1);
    let mut rounds = uses.chunks(per_round).zip(misses.chunks(per_round));
    let mut moved = [const { Vec::new() }; 3];
    let [ours, lru, link] = sample_warm(bench.rounds, || {
        let (uses, misses) = rounds.next().expect("each round has its tokens, the warm-up too");
        let mut expected = vec![0u32; SAMPLED_WORDS as usize];
        for &number in uses {
            for (hash, word) in expected.iter_mut().zip(bytes(number).as_chunks().0) {
                *hash = hash.wrapping_mul(FACTOR).wrapping_add(u32::from_le_bytes(*word));
            }
        }
        let run = |device: &Device, step: &mut dyn FnMut(Tensor, &usize) -> Result<Tensor>| {
            let zeros = device.zeros(DType::U32, [SAMPLED_WORDS]).wait()?;
            let (hash, taken) =
                timed(|| uses.iter().try_fold(zeros, step)?.to_vec::<u32>().wait())?;
            ensure(hash == expected, "a kernel has read wrong bytes").map(|()| taken)
        };

        let before = Way::Up.bytes(&device);
        let ours = run(&device, &mut |hash, &number| mix(&kernel, &hash, &tensors[number]))?;
        // Prefetches that are still under way would slow the baseline down.
        device.sync_all().wait()?;
        let by_ours = Way::Up.bytes(&device) - before;

        let mut by_lru = 0;
        let lru = run(&roomy, &mut |hash, &number| {
            let hit = slots.iter().position(|(held, _)| *held == Some(number));
            let (_, mut slot) = slots.remove(hit.unwrap_or(0)).expect("there are slots");
            if hit.is_none() {
                // SAFETY: the source is kept unchanged until the device has been synced.
                unsafe { copy_into(&mut slot, &pinned.part(offset(number), size), &copies) }?;
                by_lru += size;
            }
            let hash = mix(&kernel, &hash, &slot);
            slots.push_back((Some(number), slot));
            hash
        });
        // Also after an error, since queued copies read `pinned`.
        roomy.sync_all().wait()?;

        // Rounds differ, so each time is scaled to an optimum of `bench.size` bytes.
        let optimum = misses.iter().filter(|&&is_miss| is_miss).count() as u64 * size;
        let scale = bench.size as f64 / optimum as f64;
        moved.iter_mut().zip([by_ours, by_lru, optimum]).for_each(|(all, it)| all.push(it));
        let link = bench.raw.pinned(&[Way::Up])?;
        Ok([ours * scale, lru? * scale, link])
    })?;
    for (number, tensor) in tensors.iter().enumerate() {
        ensure(tensor.checksum().wait()? == crc32c(bytes(number)), "a tensor's bytes are wrong")?;
    }
    let [by_ours, by_lru, optimum] =
        moved.map(|bytes| ByteSize(Samples::new(bytes[1..].to_vec()).median()));
    let work = format!(
        "{} tokens, with {by_ours} on the link; LRU {by_lru}, Belady {optimum}",
        bench.count(TOKENS_PER_ROUND)
    );
    Ok(Row::of_rates(bench.size, &ours, lru.median(), link.median(), work))
}

fn mix(kernel: &Kernel, hash: &Tensor, tensor: &impl Readable) -> Result<Tensor> {
    let launch = hash.device().launch(kernel).input(hash).input(tensor);
    let launch = launch.output(DType::U32, [SAMPLED_WORDS]).scalar(FACTOR).scalar(SAMPLED_WORDS);
    launch.grid(4).wait().map(|[hash]| hash)
}

/// The numbers of the tensors that the tokens use, in order.
fn uses(tokens: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(1);
    // Zipf(1), by rejection.
    let mut draws = std::iter::repeat_with(|| {
        random.choice(0..EXPERTS).filter(|&rank| random.usize(..=rank) == 0)
    })
    .flatten();
    let mut uses = Vec::new();
    for layer in (0..LAYERS).cycle().take(tokens * LAYERS) {
        let first = draws.next();
        let experts = first.into_iter().chain(draws.find(|&rank| Some(rank) != first));
        let in_layer = (0..SHARED).chain(experts.map(|rank| SHARED + rank));
        uses.extend(in_layer.map(|index| layer * (SHARED + EXPERTS) + index));
    }
    uses
}

/// Whether each use is a miss for Belady's policy, which evicts the tensor that is needed latest.
fn optimal_misses(uses: &[usize]) -> Vec<bool> {
    // The place of each resident tensor's next use, or one past the end that no other has.
    let mut due = BTreeSet::new();
    let is_miss = |(now, number): (usize, &usize)| {
        let is_miss = !due.remove(&now);
        if due.len() == SLOTS {
            due.pop_last();
        }
        let later = uses[now + 1..].iter().position(|next| next == number);
        due.insert(now + 1 + later.unwrap_or(uses.len()));
        is_miss
    };
    uses.iter().enumerate().map(is_miss).collect()
}
