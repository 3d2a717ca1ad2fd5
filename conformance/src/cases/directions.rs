//! Errors can cancel in a round trip, so each direction is checked against something else.

use tensorferry_core::{DType, Device, KIB, MIB};

use crate::Subject;
use crate::check::*;
use crate::raw::{raw_bytes, set_raw_bytes};

cases![
    an_upload_leaves_exactly_its_bytes_on_the_device,
    a_download_gives_exactly_the_bytes_on_the_device,
    a_download_gives_what_kernels_alone_have_written,
    a_kernel_sees_what_was_uploaded,
    ranges_start_at_any_alignment_on_both_sides,
];

const LENGTHS: [u64; 9] = [0, 1, 3, 4, 17, 255, 4 * KIB + 1, 600 * KIB + 2, 5 * MIB + 3];
/// Aligned to exactly 1, 4, 8 and 16.
pub(super) const OFFSETS: [u64; 4] = [33, 36, 40, 48];

/// Uploads `len` bytes that start `skew` bytes into their buffer, by each way that there is.
pub(super) async fn check_upload(device: &Device, len: u64, skew: u64) -> Verdict {
    let buffer = noise(skew + len, len);
    let bytes = &buffer[skew as usize..];
    same_bytes(&raw_bytes(&device.upload(bytes, [len]).await?).await?, bytes)?;
    let pinned = device.swap_in(&device.host_tensor(bytes, [len]).await?).await?;
    same_bytes(&raw_bytes(&pinned).await?, bytes)?;
    for tensor in device.load_many([(bytes, DType::U8, [len]), (bytes, DType::U8, [len])]).await? {
        same_bytes(&raw_bytes(&tensor).await?, bytes)?;
    }
    Ok(())
}

/// Downloads `len` bytes to `skew` bytes into a buffer, and by each other way that there is.
pub(super) async fn check_download(device: &Device, len: u64, skew: u64) -> Verdict {
    let bytes = noise(len, !len);
    let mut tensors = Vec::new();
    for _ in 0..3 {
        let mut tensor = device.alloc(DType::U8, [len]).await?;
        set_raw_bytes(&mut tensor, &bytes).await?;
        tensors.push(tensor.freeze());
    }
    let mut buffer = noise(skew + len + 16, 1);
    let range = skew as usize..(skew + len) as usize;
    let mut expected = buffer.clone();
    expected[range.clone()].copy_from_slice(&bytes);
    tensors[0].read_bytes(0, &mut buffer[range]).await?;
    same_bytes(&buffer, &expected)?;
    same_bytes(tensors[0].to_host().await?.as_bytes(), &bytes)?;
    for host in device.download_many(&tensors[1..]).await? {
        same_bytes(host.as_bytes(), &bytes)?;
    }
    Ok(())
}

/// Writes and reads `len` bytes at `offset` within a tensor.
pub(super) async fn check_range(device: &Device, len: u64, offset: u64) -> Verdict {
    let size = offset + len + 21;
    let range = offset as usize..(offset + len) as usize;
    let mut tensor = device.alloc(DType::U8, [size]).await?;
    let mut model = noise(size, offset);
    set_raw_bytes(&mut tensor, &model).await?;
    let mut read = vec![0; range.len()];
    tensor.read_bytes(offset, &mut read).await?;
    same_bytes(&read, &model[range.clone()])?;
    let patch = noise(len, len);
    tensor.write_bytes(offset, &patch).await?;
    model[range].copy_from_slice(&patch);
    same_bytes(&raw_bytes(&tensor.freeze()).await?, &model)
}

async fn an_upload_leaves_exactly_its_bytes_on_the_device(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for len in LENGTHS {
        check_upload(&device, len, 0).await?;
    }
    Ok(())
}

async fn a_download_gives_exactly_the_bytes_on_the_device(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for len in LENGTHS {
        check_download(&device, len, 0).await?;
    }
    Ok(())
}

/// Each step adds an amount to the first elements, so no two neighbouring bytes are alike.
const STEPS: [(u32, u32); 4] =
    [(0x0102_0304, 70_001), (0x1020_4080, 50_000), (0x0a0b_0c0d, 257), (0x5566_7788, 1)];

fn staircase() -> Vec<u32> {
    let sum_at = |index| STEPS.iter().filter(move |step| index < step.1).map(|step| step.0).sum();
    (0..STEPS[0].1).map(sum_at).collect()
}

async fn a_download_gives_what_kernels_alone_have_written(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let mut x = device.zeros(DType::U32, [STEPS[0].1]).await?;
    for (amount, count) in STEPS {
        device.launch(add).donate(&mut x).scalar(amount).scalar(count).grid(16).await?;
    }
    same_bytes(&x.to_bytes().await?, bytemuck::cast_slice(&staircase()))?;
    ensure_eq!(device.stats().bytes_to_device, 0);
    Ok(())
}

/// Kernels take the uploaded values away again, and zeros come down right in any order.
async fn a_kernel_sees_what_was_uploaded(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let mut x = device.upload(staircase(), [STEPS[0].1]).await?;
    for (amount, count) in STEPS {
        device
            .launch(add)
            .donate(&mut x)
            .scalar(amount.wrapping_neg())
            .scalar(count)
            .grid(16)
            .await?;
    }
    all_are(&x, 0).await
}

async fn ranges_start_at_any_alignment_on_both_sides(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for (offset, len) in OFFSETS.into_iter().flat_map(|at| [1, 6, 64, MIB + 5].map(|len| (at, len)))
    {
        check_upload(&device, len, offset).await?;
        check_download(&device, len, offset).await?;
        check_range(&device, len, offset).await?;
    }
    Ok(())
}
