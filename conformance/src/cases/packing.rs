//! Packed swapping. A read of an evicted tensor expands it on the host, and a checksum on the
//! device, so `holds` checks each backend's codec against the reference.

use tensorferry_core::{DType, Device, KIB, MIB, Options, Pack, Tensor, bf16, crc32c};

use crate::Subject;
use crate::check::*;

cases![
    every_bit_pattern_survives,
    any_size_and_dtype_survives,
    a_large_tensor_survives_wherever_it_does_not_shrink,
    weights_and_sparse_activations_cross_the_link_smaller,
    what_does_not_shrink_travels_raw,
    an_unchanged_tensor_is_packed_once,
    a_tensor_above_the_budget_is_packed_too,
    a_packed_tensor_can_be_written_and_shared,
    #[cfg(not(target_family = "wasm"))]
    a_packed_tensor_can_be_spilled,
    #[cfg(not(target_family = "wasm"))]
    with_a_spill_file_nothing_is_refused_for_room,
    auto_packs_only_where_the_device_says_it_is_faster,
    auto_spreads_repacking_over_passes_and_pins_little_for_it,
];

async fn open(subject: &Subject, options: Options) -> Verdict<Device> {
    let device = subject.open_with(options.pack(Pack::On)).await?;
    require(&device, Need::Packing)?;
    Ok(device)
}

fn normal(seed: u64) -> impl Iterator<Item = f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(move || (0..4).map(|_| random.f32() - 0.5).sum::<f32>() * 0.03)
}

fn weights(len: u64, seed: u64) -> Vec<u8> {
    normal(seed).flat_map(|value| bf16::from_f32(value).to_le_bytes()).take(len as usize).collect()
}

fn relu_outputs(len: u64, seed: u64) -> Vec<u8> {
    let relu = |value: f32| if value > 0.0 { value } else { 0.0 };
    normal(seed).flat_map(|value| relu(value).to_le_bytes()).take(len as usize).collect()
}

async fn upload(device: &Device, bytes: &[u8], dtype: DType) -> Verdict<Tensor> {
    Ok(device.upload_bytes(bytes, dtype, [bytes.len() as u64 * 8 / dtype.bits()]).await?)
}

/// Swaps the bytes out and in, checks them on both sides, and says how many times fewer crossed.
async fn round_trip(device: &Device, bytes: &[u8], dtype: DType) -> Verdict<f64> {
    let tensor = upload(device, bytes, dtype).await?;
    let before = device.stats();
    tensor.evict().await?;
    same_bytes(&tensor.to_bytes().await?, bytes)?;
    // The block that comes next must not hold the right bytes already.
    upload(device, &vec![0xa5; bytes.len()], dtype).await?.ready().await?;
    let between = device.stats();
    tensor.prefetch().await?;
    let down = between.bytes_to_host - before.bytes_to_host;
    let up = device.stats().bytes_to_device - between.bytes_to_device;
    holds(&tensor, bytes).await?;
    Ok(bytes.len() as f64 / down.max(up) as f64)
}

async fn every_bit_pattern_survives(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new()).await?;
    // Each pattern, NaNs and negative zero among them, lies among values that make its group shrink.
    for filler in [0x3f80u16, 0] {
        let spread = |pattern| std::iter::repeat_n(filler, 8).chain([pattern]);
        let halves: Vec<u8> = (0..=u16::MAX).flat_map(spread).flat_map(u16::to_le_bytes).collect();
        ensure!(round_trip(&device, &halves, DType::BF16).await? > 1.3, filler);
        let widened =
            |half: u16| (u32::from(half) << 16 | u32::from(half.rotate_left(5))).to_le_bytes();
        let words: Vec<u8> = (0..=u16::MAX).flat_map(spread).flat_map(widened).collect();
        ensure!(round_trip(&device, &words, DType::F32).await? > 1.1, filler);
    }
    Ok(())
}

async fn any_size_and_dtype_survives(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new()).await?;
    for len in [4, 4 * KIB + 4, 32 * KIB - 4, 32 * KIB, 32 * KIB + 128, 9 * MIB + 100] {
        // Stretches that are all zeros, sparse, dense and random, of lengths that split groups.
        let parts =
            [vec![0; 1001], relu_outputs(40_003, len), weights(50_000, len), noise(777, len)];
        let bytes: Vec<u8> = parts.concat().into_iter().cycle().take(len as usize).collect();
        for dtype in [DType::BF16, DType::F32, DType::F16, DType::I32] {
            let ratio = round_trip(&device, &bytes, dtype).await?;
            ensure!(len == 4 || ratio > 1.0, len, dtype, ratio);
        }
        round_trip(&device, &bytes[1..], DType::U8).await?;
    }
    Ok(())
}

/// CUDA expands a large tensor in place, unless its end takes more room packed than raw. wgpu takes it in pieces.
async fn a_large_tensor_survives_wherever_it_does_not_shrink(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new()).await?;
    let dense = weights(MIB + 36, 1).repeat(24);
    let sparse = relu_outputs(MIB, 2);
    let random = noise(MIB, 3);
    for (parts, dtype) in [
        ([&random, &dense, &sparse], DType::BF16),
        ([&sparse, &dense, &random], DType::BF16),
        ([&dense, &random, &sparse.repeat(4)], DType::F32),
    ] {
        let bytes = parts.map(|part| &part[..]).concat();
        ensure!(round_trip(&device, &bytes, dtype).await? > 1.0, dtype);
    }
    Ok(())
}

async fn weights_and_sparse_activations_cross_the_link_smaller(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new()).await?;
    for (bytes, dtype, least) in [
        (weights(2 * MIB, 1), DType::BF16, 1.45),
        (relu_outputs(2 * MIB, 2), DType::F32, 2.1),
        (relu_outputs(2 * MIB, 3), DType::U32, 1.8),
    ] {
        let ratio = round_trip(&device, &bytes, dtype).await?;
        ensure!(ratio >= least, dtype, ratio);
    }
    Ok(())
}

async fn what_does_not_shrink_travels_raw(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new()).await?;
    for len in [MIB, 8 * MIB] {
        ensure_eq!(round_trip(&device, &noise(len, 1), DType::BF16).await?, 1.0);
    }
    // Only a device with one queue packs into ordinary memory.
    let unpinned = open(subject, Options::new().pinned_budget(0)).await?;
    let is_raw = round_trip(&unpinned, &weights(MIB, 1), DType::BF16).await? == 1.0;
    ensure_eq!(is_raw, device.capabilities().separate_streams);
    Ok(())
}

/// The bytes that checksumming all tensors moves to the device, and to the host.
async fn pass(device: &Device, tensors: &[(Tensor, Vec<u8>)]) -> Verdict<(u64, u64)> {
    let before = device.stats();
    for (tensor, bytes) in tensors {
        ensure_eq!(tensor.checksum().await?, crc32c(bytes));
    }
    let after = device.stats();
    Ok((after.bytes_to_device - before.bytes_to_device, after.bytes_to_host - before.bytes_to_host))
}

async fn load_weights(device: &Device, count: u64, len: u64) -> Verdict<Vec<(Tensor, Vec<u8>)>> {
    let mut tensors = Vec::new();
    for bytes in (0..count).map(|seed| weights(len, seed)) {
        tensors.push((device.load(&bytes[..], DType::BF16, [len / 2]).await?, bytes));
    }
    Ok(tensors)
}

async fn an_unchanged_tensor_is_packed_once(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new().budget(2 * MIB).prefetch(false)).await?;
    let tensors = load_weights(&device, 6, 2 * MIB).await?;
    for number in 1..=4 {
        let (up, down) = pass(&device, &tensors).await?;
        ensure!(number < 3 || (up * 145 <= 12 * MIB * 100 && down == 0), number, up, down);
    }
    let stats = device.stats();
    ensure!(
        stats.host_live * 140 <= 12 * MIB * 100 && stats.bytes_to_host * 145 <= 12 * MIB * 100,
        stats
    );
    ensure!(stats.peak_reserved <= 2 * MIB, stats);
    Ok(())
}

async fn a_tensor_above_the_budget_is_packed_too(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new().budget(2 * MIB)).await?;
    let tensors = load_weights(&device, 1, 5 * MIB + 6).await?;
    pass(&device, &tensors).await?;
    let ((up, down), (tensor, bytes)) = (pass(&device, &tensors).await?, &tensors[0]);
    ensure!(up * 145 <= tensor.byte_len() * 100 && down == 0, up, down);
    for (start, end) in [(3, 9), (16_384, 32_768), (16_384, 40_001), (2_500_001, 2_621_443)] {
        holds(&tensor.rows(start..end).await?, &bytes[2 * start as usize..2 * end as usize])
            .await?;
    }
    holds(tensor, bytes).await
}

async fn a_packed_tensor_can_be_written_and_shared(subject: &Subject) -> Verdict {
    let device = open(subject, Options::new()).await?;
    let mut model = weights(MIB, 1);
    let mut tensor = upload(&device, &model, DType::BF16).await?.copy().await?;
    tensor.evict().await?;
    tensor.write_bytes(3, b"written").await?;
    model[3..10].copy_from_slice(b"written");
    let tensor = tensor.freeze();
    tensor.evict().await?;
    ensure!(device.stats().host_live < MIB * 3 / 4, device.stats());
    holds(&tensor.copy_to(&subject.open().await?).await?, &model).await?;
    holds(&tensor.copy().await?.freeze(), &model).await?;
    same_bytes(tensor.to_host().await?.as_bytes(), &model)?;
    holds(&tensor, &model).await
}

#[cfg(not(target_family = "wasm"))]
async fn a_packed_tensor_can_be_spilled(subject: &Subject) -> Verdict {
    let device = open(subject, super::tiers::spilling(2 * MIB, 4 * MIB)).await?;
    let tensors = load_weights(&device, 12, MIB).await?;
    for _ in 0..3 {
        pass(&device, &tensors).await?;
    }
    device.set_host_budget(0).await?;
    pass(&device, &tensors).await?;
    ensure!(
        device.stats().peak_host <= 4 * MIB && device.stats().spilled >= 10 * MIB,
        device.stats()
    );
    Ok(())
}

/// Random programs accept any refusal. Here nothing is leased or shared, so none is ever due.
#[cfg(not(target_family = "wasm"))]
async fn with_a_spill_file_nothing_is_refused_for_room(subject: &Subject) -> Verdict {
    const SIZE: u64 = 128 * KIB;
    let options = super::tiers::spilling(3 * SIZE, 6 * SIZE).pack(Pack::On);
    let device = subject.open_with(options).await?;
    let mut tensors = load_weights(&device, 8, SIZE).await?;
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        device.set_host_budget(random.u64(2..12) * SIZE).await?;
        device.set_budget(random.u64(1..6) * SIZE).await?;
        for _ in 0..random.u8(1..4) {
            pass(&device, &tensors).await?;
        }
        // Each of these meets the moves that the loop has left under way.
        let index = random.usize(..tensors.len());
        let (tensor, bytes) = &mut tensors[index];
        match random.u8(..6) {
            0 => same_bytes(tensor.to_host().await?.as_bytes(), bytes)?,
            1 => {
                *bytes = weights(SIZE, round);
                *tensor = upload(&device, bytes, DType::BF16).await?;
            }
            2 => drop(tensor.evict()),
            3 => drop(tensor.prefetch()),
            4 => device.set_budget(SIZE).await?,
            _ => {}
        }
        device.set_host_budget(random.u64(..2) * SIZE).await?;
    }
    pass(&device, &tensors).await.map(drop)
}

async fn auto_packs_only_where_the_device_says_it_is_faster(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let large = round_trip(&device, &weights(4 * MIB, 1), DType::BF16).await?;
    ensure_eq!(large > 1.0, device.capabilities().fast_packing);
    ensure_eq!(round_trip(&device, &weights(64 * KIB, 1), DType::BF16).await?, 1.0);
    let off = subject.open_with(Options::new().pack(Pack::Off)).await?;
    ensure_eq!(round_trip(&off, &weights(4 * MIB, 1), DType::BF16).await?, 1.0);
    Ok(())
}

async fn auto_spreads_repacking_over_passes_and_pins_little_for_it(subject: &Subject) -> Verdict {
    const SIZE: u64 = 6 * MIB;
    let device = subject.open_with(Options::new().budget(SIZE).prefetch(false)).await?;
    require(&device, Need::FastPacking)?;
    let tensors = load_weights(&device, 6, SIZE).await?;
    let mut up = 0;
    for number in 1..=7 {
        let down;
        (up, down) = pass(&device, &tensors).await?;
        ensure!(down <= 2 * SIZE, number, down);
    }
    ensure!(up * 145 <= 6 * SIZE * 100, up);
    ensure!(device.stats().peak_host <= 7 * SIZE, device.stats());
    Ok(())
}
