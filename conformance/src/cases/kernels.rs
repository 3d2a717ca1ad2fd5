use tensorferry_core::{DType, ErrorKind, Kernel, MIB};

use crate::Subject;
use crate::check::*;

cases![
    a_kernel_takes_tensors_and_scalars_and_is_compiled_once,
    inputs_and_outputs_may_be_neighbours_or_repeat,
    a_burst_of_launches_keeps_its_order_and_its_scalars,
    empty_tensors_and_empty_grids_are_ordinary,
    evicted_inputs_come_back_together,
    a_compile_error_has_the_compilers_message,
    a_missing_source_is_named,
    a_writable_input_is_refused,
    a_wrong_argument_is_refused,
    a_launch_past_a_limit_works_or_names_it,
    a_download_waits_for_a_slow_kernel,
    an_input_outlives_its_handle_and_its_eviction,
    launches_that_run_ahead_are_held_back,
    order_between_streams_is_automatic,
];

async fn a_kernel_takes_tensors_and_scalars_and_is_compiled_once(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    let values: Vec<u32> = (0..100_003).collect();
    let count = values.len() as u32;
    let x = device.upload(&values, [count]).await?;
    let y = filled(&device, count, 5).await?;
    let before = device.stats();
    for a in [0u32, 3, u32::MAX] {
        let [z] = device
            .launch(axpy)
            .input(&x)
            .input(&y)
            .output(DType::U32, [count])
            .scalar(a)
            .scalar(count)
            .grid(40)
            .await?;
        let expected: Vec<_> = values.iter().map(|x| a.wrapping_mul(*x).wrapping_add(5)).collect();
        holds(&z, bytemuck::cast_slice(&expected)).await?;
    }
    ensure_eq!(
        (device.stats().compilations, device.stats().bytes_to_device),
        (1, before.bytes_to_device)
    );
    Ok(())
}

async fn inputs_and_outputs_may_be_neighbours_or_repeat(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    let x = filled(&device, 3, 2).await?;
    let y = filled(&device, 3, 7).await?;
    for (first, second, expected) in [(&x, &y, 27), (&x, &x, 22)] {
        let [z] = device
            .launch(axpy)
            .input(first)
            .input(second)
            .output(DType::U32, [3])
            .scalar(10u32)
            .scalar(3u32)
            .await?;
        all_are(&z, expected).await?;
    }
    all_are(&x, 2).await?;
    all_are(&y, 7).await
}

/// A backend may submit them together, but not past an upload into memory that they have read.
async fn a_burst_of_launches_keeps_its_order_and_its_scalars(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    let mut x = filled(&device, 64, 1).await?;
    let mut y = device.alloc(DType::U32, [64]).await?;
    let mut expected = 1u32;
    let mut added = 0u32;
    for step in 0..1000u32 {
        if step % 400 == 399 {
            added = step;
            y.write(&[added; 64]).await?;
        }
        let factor = 2 * step + 3;
        let launch = device.launch(axpy).input(&x).input(&y).output(DType::U32, [64]);
        [x] = launch.scalar(factor).scalar(64u32).await?;
        expected = expected.wrapping_mul(factor).wrapping_add(added);
    }
    ensure_eq!(x.to_vec::<u32>().await?, [expected; 64]);
    Ok(())
}

async fn empty_tensors_and_empty_grids_are_ordinary(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    for (dims, count, grid) in [(&[0u64][..], 0u32, 1), (&[2, 1, 1, 0], 0, 0), (&[], 1, 1)] {
        let x = device.upload(vec![4u32; count as usize], dims).await?;
        let [z] = device
            .launch(axpy)
            .input(&x)
            .input(&x)
            .output(DType::U32, dims)
            .scalar(2u32)
            .scalar(count)
            .grid(grid)
            .await?;
        ensure_eq!((z.shape().dims(), z.to_vec::<u32>().await?), (dims, vec![12; count as usize]));
    }
    Ok(device.sync_all().await?)
}

async fn evicted_inputs_come_back_together(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(12 * MIB).await?;
    let axpy = subject.kernel("axpy")?;
    let count = 1 << 20;
    let mut tensors = vec![
        filled(&device, count, 1).await?,
        filled(&device, count, 1).await?,
        filled(&device, count, 2).await?,
    ];
    let mut values = vec![1, 1, 2];
    for index in 0..8 {
        let launch = device
            .launch(axpy)
            .input(&tensors[index])
            .input(&tensors[index / 2 + 1])
            .output(DType::U32, [count]);
        tensors.extend(launch.scalar(3u32).scalar(count).grid(64).await?);
        values.push(3 * values[index] + values[index / 2 + 1]);
    }
    for (tensor, value) in tensors.iter().zip(values) {
        all_are(tensor, value).await?;
    }
    let too_much =
        device.launch(axpy).input(&tensors[0]).input(&tensors[1]).output(DType::U32, [count + 64]);
    refused(too_much.scalar(1u32).scalar(count).await, ErrorKind::NeverFits, &["axpy"])?;
    ensure!(device.stats().peak_reserved <= 12 * MIB, device.stats());
    Ok(())
}

async fn a_compile_error_has_the_compilers_message(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::Compiler)?;
    let broken = subject.kernel("broken")?;
    refused(device.launch(broken).await, ErrorKind::Compile, &["broken", "no_such_name"])?;
    all_are(&filled(&device, 4, 1).await?, 1).await
}

async fn a_missing_source_is_named(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    refused(
        device.launch(&Kernel::new("bare")).await,
        ErrorKind::Unsupported,
        &["bare", "no source", device.id().platform().name()],
    )?;
    Ok(())
}

/// Only text says for sure which arguments a kernel writes.
async fn a_writable_input_is_refused(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::Compiler)?;
    let add = subject.kernel("add_from_source")?;
    let mut x = filled(&device, 4, 1).await?;
    device.launch(add).donate(&mut x).scalar(1u32).scalar(4u32).await?;
    let launched = device.launch(add).input(&x).scalar(1u32).scalar(4u32).await;
    refused(
        launched.and(device.sync_all().await),
        ErrorKind::InvalidInput,
        &["input", "writable"],
    )?;
    all_are(&x, 2).await
}

/// A kernel that declares nothing is found out only when it runs, so either the launch fails, or the sync.
async fn a_wrong_argument_is_refused(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    for launch in [
        device.launch(add).output(DType::U32, [4]).scalar(1u32),
        device.launch(add).output(DType::U32, [4]).scalar(1u64).scalar(4u32),
    ] {
        ensure!(launch.await.and(device.sync_all().await).is_err());
    }
    let elsewhere = filled(&subject.open().await?, 4, 1).await?;
    refused(
        device.launch(add).input(&elsewhere).await,
        ErrorKind::InvalidInput,
        &["another open device"],
    )?;
    device.sync_all().await?;
    all_are(&filled(&device, 4, 1).await?, 1).await
}

async fn a_launch_past_a_limit_works_or_names_it(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(256 * MIB).await?;
    let add = subject.kernel("add")?;
    for (size, grid) in [(4, [70_000, 1]), (4, [1, 70_000]), (129 * MIB, [1, 1])] {
        let mut x = device.zeros(DType::U32, [size / 4]).await?;
        match device.launch(add).donate(&mut x).scalar(1u32).scalar(0u32).grid(grid).await {
            Ok([]) => x.ready().await?,
            refusal => drop(refused(refusal, ErrorKind::InvalidInput, &["limit"])?),
        }
        all_are(&x.rows(..1).await?, 0).await?;
    }
    Ok(())
}

async fn a_download_waits_for_a_slow_kernel(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for seed in 0..4 {
        let bytes = noise(MIB, seed);
        let source = device.upload_bytes(&bytes, DType::U32, [MIB / 4]).await?;
        same_bytes(
            &slow_copy(subject, &source, &device.stream()).await?.to_bytes().await?,
            &bytes,
        )?;
        same_bytes(
            slow_copy(subject, &source, &device.stream()).await?.swap_out().await?.as_bytes(),
            &bytes,
        )?;
    }
    Ok(())
}

async fn an_input_outlives_its_handle_and_its_eviction(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(MIB).await?;
    let count = (MIB / 8) as u32;
    for round in 0..200 {
        let source = filled(&device, count, round).await?;
        source.to_host().await?;
        let copy = slow_copy(subject, &source, &device.stream()).await?.lease().await?;
        let _evicted = (round % 2 == 0).then_some(source);
        filled(&device, count, u32::MAX).await?;
        all_are(copy.tensor(), round).await?;
    }
    Ok(())
}

async fn launches_that_run_ahead_are_held_back(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(32 * MIB).await?;
    let slow = subject.kernel("slow_copy")?;
    let mut values = vec![0u32; 2 << 20];
    let mut firsts = Vec::new();
    for round in 0..200 {
        values[0] = round;
        let large = device.upload(&values, [values.len()]).await?;
        let launch = device.launch(slow).input(&large).output(DType::U32, [1]);
        firsts.extend(launch.scalar(1u32).scalar(3000u32).await?);
    }
    for (first, round) in firsts.iter().zip(0..) {
        all_are(first, round).await?;
    }
    ensure!(device.stats().peak_reserved <= 32 * MIB, device.stats());
    Ok(())
}

async fn order_between_streams_is_automatic(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let count = 50_000u32;
    let streams = [device.stream(), device.create_stream()?, device.create_stream()?];
    let mut x = filled(&device, count, 0).await?;
    let mut copies = Vec::new();
    for round in 0..9 {
        // A write behind a slow read on one stream, then a read behind a slow write on another.
        copies.push(slow_copy(subject, &x, &streams[round % 3]).await?);
        device
            .launch(add)
            .donate(&mut x)
            .scalar(1u32)
            .scalar(count)
            .grid(8)
            .no_copy()
            .on(&streams[(round + 1) % 3])
            .await?;
        x = slow_copy(subject, &x, &streams[(round + 2) % 3]).await?;
    }
    streams[1].sync().await?;
    all_are(&x, 9).await?;
    for (copy, round) in copies.iter().zip(0..) {
        all_are(copy, round).await?;
    }
    for _ in 0..100 {
        device.create_stream()?;
    }
    Ok(device.sync_all().await?)
}
