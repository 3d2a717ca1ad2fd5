use tensorferry_core::{DType, ErrorKind, MIB};

use crate::Subject;
use crate::check::*;

cases![
    a_copy_stays_on_the_device_and_is_independent,
    rows_start_at_any_byte,
    rows_are_written_at_any_byte,
    rows_may_not_split_a_byte_or_leave_the_tensor,
    tensors_that_do_not_fit_together_are_copied,
    a_tensor_above_the_binding_limit_works,
];

async fn a_copy_stays_on_the_device_and_is_independent(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for len in [1, 4096, 5 * MIB + 1] {
        let ((first, first_bytes), (second, second_bytes)) =
            (noisy(&device, len, 1).await?, noisy(&device, len, 2).await?);
        let before = device.stats();
        let kept = first.copy().await?;
        let mut overwritten = first.copy().await?;
        overwritten.copy_from(&second).await?;
        let after = device.stats();
        ensure_eq!(
            (after.bytes_to_device, after.bytes_to_host),
            (before.bytes_to_device, before.bytes_to_host)
        );
        holds(&first, &first_bytes).await?;
        drop(first);
        holds(&kept.freeze(), &first_bytes).await?;
        holds(&overwritten.freeze(), &second_bytes).await?;
    }
    Ok(())
}

async fn rows_start_at_any_byte(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for width in [1, 3, 4, 6, 257, 70_001] {
        let bytes = noise(7 * width, width);
        let tensor = device.upload(&bytes, [7, width]).await?;
        for from_host in [false, true] {
            if from_host {
                tensor.swap_out().await?;
            }
            for (start, end) in [(0, 7), (1, 2), (2, 5), (3, 7), (4, 4), (7, 7)] {
                let rows = tensor.rows(start..end).await?;
                ensure_eq!(rows.shape().dims(), [end - start, width]);
                holds(&rows, &bytes[(start * width) as usize..(end * width) as usize]).await?;
            }
        }
    }
    Ok(())
}

async fn rows_are_written_at_any_byte(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for width in [1, 3, 4, 6, 70_001] {
        let mut model = noise(7 * width, width);
        let mut tensor = device.upload(&model, [7, width]).await?.copy().await?;
        for (first, count) in [(0, 1), (1, 1), (2, 3), (3, 4), (7, 0)] {
            let patch = noise(count * width, first);
            tensor.copy_rows_from(first, &device.upload(&patch, [count, width]).await?).await?;
            model[(first * width) as usize..][..patch.len()].copy_from_slice(&patch);
            same_bytes(&tensor.to_vec().await?, &model)?;
        }
        let other = device.zeros(DType::U8, [1, width + 1]).await?;
        refused(tensor.copy_rows_from(0, &other).await, ErrorKind::InvalidInput, &["rows"])?;
    }
    Ok(())
}

async fn rows_may_not_split_a_byte_or_leave_the_tensor(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let bytes = noise(8, 1);
    let tensor = device.upload_bytes(&bytes, DType::F4, [5, 3]).await?;
    holds(&tensor.rows(2..4).await?, &bytes[3..6]).await?;
    holds(&tensor.rows(4..).await?, &bytes[6..]).await?;
    refused(tensor.rows(1..4).await, ErrorKind::InvalidInput, &["split a byte"])?;
    refused(tensor.rows(..3).await, ErrorKind::InvalidInput, &["split a byte"])?;
    refused(tensor.rows(2..=5).await, ErrorKind::OutOfBounds, &["2..6", "[5, 3]"])?;
    refused(device.upload([1u8], ()).await?.rows(..).await, ErrorKind::InvalidInput, &["scalar"])?;
    Ok(())
}

async fn tensors_that_do_not_fit_together_are_copied(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(8 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 6 * MIB, 1).await?;
    holds(&tensor.copy().await?.freeze(), &bytes).await?;
    holds(&tensor, &bytes).await?;
    holds(&tensor.rows(MIB..).await?, &bytes[MIB as usize..]).await?;
    ensure!(device.stats().peak_reserved <= 8 * MIB, device.stats());
    Ok(())
}

/// 128 MiB is the largest binding that WebGPU promises.
async fn a_tensor_above_the_binding_limit_works(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(320 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 130 * MIB + 7, 1).await?;
    holds(&tensor, &bytes).await?;
    same_bytes(&tensor.rows(1..).await?.to_bytes().await?, &bytes[1..])
}
