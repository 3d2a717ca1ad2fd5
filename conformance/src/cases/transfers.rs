use tensorferry_core::{Complex, DType, ErrorKind, KIB, MIB, Options, Shape, bf16};

use crate::Subject;
use crate::check::*;

cases![
    every_dtype_survives,
    scalars_and_empty_shapes_are_ordinary,
    rank_and_size_are_limited,
    every_short_length_is_exact,
    lengths_around_chunk_edges_are_exact,
    odd_sizes_leave_neighbours_alone,
    bytes_are_read_and_written_at_any_offset,
    every_kind_of_host_memory_serves,
    typed_access_checks_the_dtype,
    a_wrong_length_is_refused_with_both_sizes,
    new_tensors_read_as_zeros,
    only_a_sole_handle_becomes_mutable,
    thousands_of_small_uploads_are_exact,
    the_first_bytes_and_typed_views_are_shown,
];

async fn every_dtype_survives(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for (&dtype, seed) in DType::ALL.iter().zip(0..) {
        for shape in [[2, 4], [3, 1], [5, 7]] {
            let bytes = noise((shape[0] * shape[1] * dtype.bits()).div_ceil(8), seed);
            let tensor = device.upload_bytes(&bytes, dtype, shape).await?;
            ensure_eq!((tensor.dtype(), tensor.shape().dims()), (dtype, &shape[..]));
            ensure_eq!(tensor.byte_len(), bytes.len() as u64);
            holds(&tensor, &bytes).await?;
        }
    }
    Ok(())
}

async fn scalars_and_empty_shapes_are_ordinary(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for (dims, values) in [(&[][..], &[2.5f32][..]), (&[0u64], &[]), (&[2, 1, 1, 0], &[])] {
        let bytes = bytemuck::cast_slice(values);
        let tensor = device.upload(values, dims).await?;
        holds(&tensor, bytes).await?;
        holds(&tensor.copy().await?.freeze(), bytes).await?;
        holds(tensor.lease().await?.tensor(), bytes).await?;
        let back = device.swap_in(&tensor.swap_out().await?).await?;
        ensure_eq!(back.shape().dims(), dims);
        holds(&back, bytes).await?;
        holds(&device.zeros(DType::F32, dims).await?, &vec![0; bytes.len()]).await?;
    }
    Ok(())
}

async fn rank_and_size_are_limited(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    holds(&device.upload([7u8], [1; Shape::MAX_RANK]).await?, &[7]).await?;
    refused(
        device.upload([7u8], [1; Shape::MAX_RANK + 1]).await,
        ErrorKind::InvalidInput,
        &["65", "64"],
    )?;
    refused(device.zeros(DType::U8, [u64::MAX, 2]).await, ErrorKind::InvalidInput, &["overflows"])?;
    refused(device.zeros(DType::U8, [-1]).await, ErrorKind::InvalidInput, &["negative"])?;
    Ok(())
}

async fn every_short_length_is_exact(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for len in (0..70).chain(253..260) {
        let (tensor, bytes) = noisy(&device, len, len).await?;
        holds(&tensor, &bytes).await?;
    }
    Ok(())
}

async fn lengths_around_chunk_edges_are_exact(subject: &Subject) -> Verdict {
    let options = [
        Options::new(),
        Options::new().copy_threads(1).staging_budget(64 * KIB),
        Options::new().copy_threads(5).staging_budget(MIB),
    ];
    for options in options {
        let device = subject.open_with(options).await?;
        for len in [64 * KIB, 512 * KIB, MIB, 4 * MIB]
            .into_iter()
            .flat_map(|edge| [edge - 1, edge, edge + 1])
        {
            let (tensor, bytes) = noisy(&device, len, len).await?;
            holds(&tensor, &bytes).await?;
        }
    }
    Ok(())
}

async fn odd_sizes_leave_neighbours_alone(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let mut neighbours = Vec::new();
    let mut odd = Vec::new();
    for (dtype, count) in [(DType::U8, 25), (DType::F16, 3), (DType::Bool, 1), (DType::U8, 255)] {
        neighbours.push(noisy(&device, 256, count).await?);
        odd.push(device.alloc(dtype, [count]).await?);
    }
    neighbours.push(noisy(&device, 256, 0).await?);
    for mut tensor in odd {
        let bytes = noise(tensor.byte_len(), 9);
        tensor.write_bytes(0, &bytes).await?;
        holds(&tensor.freeze(), &bytes).await?;
    }
    for (tensor, bytes) in &neighbours {
        holds(tensor, bytes).await?;
    }
    Ok(())
}

async fn bytes_are_read_and_written_at_any_offset(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let size = 2 * MIB + 3;
    let (tensor, mut model) = noisy(&device, size, 1).await?;
    let mut tensor = tensor.try_into_mut().map_err(|_| failure("it has one handle"))?;
    for offset in [0, 1, 2, 3, 4, 8, 16, 255, MIB + 1, size - 2] {
        for len in [0, 1, 2, 3, 4, 5, 9, MIB + 2].map(|len: u64| len.min(size - offset)) {
            let patch = noise(len, offset + len);
            let range = offset as usize..(offset + len) as usize;
            tensor.write_bytes(offset, &patch).await?;
            model[range.clone()].copy_from_slice(&patch);
            let around = range.start.saturating_sub(5)..model.len().min(range.end + 5);
            let mut read = vec![0; around.len()];
            tensor.read_bytes(around.start as u64, &mut read).await?;
            same_bytes(&read, &model[around])?;
        }
    }
    holds(&tensor.freeze(), &model).await
}

async fn every_kind_of_host_memory_serves(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let values: Vec<f32> = (0..1_500_000).map(|index| index as f32).collect();
    let shape = [values.len()];
    let bytes = bytemuck::cast_slice::<_, u8>(&values);
    let tensors = [
        device.upload(&values, shape).await?,
        called_back(device.upload(values.clone(), shape)).await??,
        device.load(bytes, DType::F32, shape).await?,
        device.swap_in(&device.host_tensor(&values, shape).await?).await?,
    ];
    for tensor in tensors {
        holds(&tensor, bytes).await?;
        let mut target = vec![0.0f32; values.len()];
        tensor.read_into(&mut target).await?;
        ensure!(target == values);
        ensure!(tensor.to_vec::<f32>().await? == values);
        ensure!(tensor.to_host().await?.as_slice::<f32>()? == values);
        ensure!(tensor.is_on_device());
    }
    Ok(())
}

async fn typed_access_checks_the_dtype(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let values = [1.0, -2.0].map(bf16::from_f32);
    let tensor = device.upload(values, [2]).await?;
    ensure_eq!(tensor.to_vec::<bf16>().await?, values);
    let kind = ErrorKind::DTypeMismatch;
    refused(tensor.to_vec::<u16>().await, kind, &["BF16", "U16"])?;
    refused(tensor.read_into(&mut [0u32]).await, kind, &["BF16", "U32"])?;
    refused(tensor.to_host().await?.as_slice::<f32>(), kind, &["BF16", "F32"])?;
    refused(tensor.copy().await?.write(&[0i16; 2]).await, kind, &["BF16", "I16"])?;
    ensure_eq!(device.upload([Complex { re: 1.0f64, im: 2.0 }], [1]).await?.dtype(), DType::C128);
    Ok(())
}

async fn a_wrong_length_is_refused_with_both_sizes(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let (tensor, bytes) = noisy(&device, 100, 1).await?;
    let kind = ErrorKind::OutOfBounds;
    let sizes = &["100 bytes", "120 bytes"];
    refused(device.upload([0u8; 120], [100]).await, kind, sizes)?;
    refused(tensor.read_bytes(0, &mut [0; 120]).await, kind, sizes)?;
    refused(tensor.read_into(&mut [0u8; 120]).await, kind, sizes)?;
    refused(tensor.read_bytes(u64::MAX, &mut [0; 1]).await, kind, &[])?;
    let mut target = tensor.copy().await?;
    refused(target.write_bytes(0, &[0; 120]).await, kind, sizes)?;
    refused(target.write_bytes(99, &[0; 2]).await, kind, &["offset 99"])?;
    refused(target.copy_from(&noisy(&device, 120, 2).await?.0).await, kind, sizes)?;
    holds(&target.freeze(), &bytes).await
}

async fn new_tensors_read_as_zeros(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for len in [1, 1001, 3 * MIB + 2] {
        let mut expected = vec![0; len as usize];
        noisy(&device, len, 1).await?.0.ready().await?;
        holds(&device.zeros(DType::U8, [len]).await?, &expected).await?;
        noisy(&device, len, 2).await?.0.ready().await?;
        let mut tensor = device.alloc(DType::U8, [len]).await?;
        tensor.write_bytes(len / 2, &[9]).await?;
        expected[len as usize / 2] = 9;
        holds(&tensor.freeze(), &expected).await?;
    }
    Ok(())
}

async fn only_a_sole_handle_becomes_mutable(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let tensor = device.upload([1u8, 2, 3], [3]).await?;
    ensure!(tensor.clone().try_into_mut().is_err());
    let host = tensor.to_host().await?;
    let mut tensor = tensor.try_into_mut().map_err(|_| failure("it has one handle"))?;
    tensor.write(&[4u8, 5, 6]).await?;
    same_bytes(host.as_bytes(), &[1, 2, 3])?;
    holds(&tensor.freeze(), &[4, 5, 6]).await
}

async fn thousands_of_small_uploads_are_exact(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().staging_budget(256 * KIB)).await?;
    for (tensor, bytes) in many_noisy(&device, 2000, 1021).await? {
        same_bytes(&tensor.to_bytes().await?, &bytes)?;
    }
    Ok(())
}

async fn the_first_bytes_and_typed_views_are_shown(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let tensor = device.upload([0x0201u16, 0xff03, 7], [3]).await?;
    ensure_eq!(tensor.debug_string(3).await?, format!("U16[3] on {}: 01 02 03 ...", device.id()));
    ensure_eq!(device.stats().bytes_to_host, 3);
    let lease = tensor.lease().await?;
    let whole = lease.view::<u16>()?;
    let tail = lease.view::<u16>()?.slice(1..3)?;
    ensure_eq!((tail.len(), tail.to_vec().await?), (2, vec![0xff03, 7]));
    ensure_eq!(whole.address().is_some(), device.capabilities().addresses);
    ensure_eq!(tail.address(), whole.address().map(|address| address + 2));
    refused(whole.slice(2..4), ErrorKind::OutOfBounds, &["2..4"])?;
    refused(lease.view::<f32>(), ErrorKind::DTypeMismatch, &[])?;
    ensure_eq!(tensor.to_host().await?.debug_string(99), "U16[3] on the host: 01 02 03 ff 07 00");
    Ok(())
}
