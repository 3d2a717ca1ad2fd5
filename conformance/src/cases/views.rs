use tensorferry_core::{DType, ErrorKind, KIB, MIB, Tensor, Tree, Variable};

use crate::Subject;
use crate::check::*;
use crate::raw::raw_bytes;

cases![
    a_view_takes_no_memory_and_outlives_its_tensor,
    a_view_is_read_at_any_byte_in_any_tier,
    a_kernel_reads_a_view_at_any_offset,
    a_kernel_reads_views_of_a_tensor_above_the_budget,
    donating_or_writing_never_changes_a_view,
    a_reshaped_tensor_is_donated_in_place,
    a_lease_and_a_tuple_point_into_the_tensor,
    a_view_of_unified_memory_is_seen_in_place,
    a_view_that_does_not_fit_is_refused,
];

async fn a_view_takes_no_memory_and_outlives_its_tensor(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let (tensor, bytes) = noisy(&device, 6 * KIB, 1).await?;
    let before = device.stats();
    let matrix = tensor.reshape([6, KIB])?.reinterpret(DType::F32)?;
    let rows = matrix.view_rows(1..5)?.view_rows(2..)?;
    ensure_eq!((rows.dtype(), rows.shape().dims()), (DType::F32, &[2, 256][..]));
    let nibbles = rows.reinterpret(DType::F4)?.shape().clone();
    ensure_eq!(nibbles.dims(), [2, 2048]);
    holds(&rows.view_rows(1..1)?, &[]).await?;
    drop((tensor, matrix));
    holds(&rows, &bytes[3072..5120]).await?;
    let after = device.stats();
    ensure_eq!((after.live, after.bytes_to_device), (before.live, before.bytes_to_device));
    drop(rows);
    ensure_eq!(device.stats().live, 0);
    Ok(())
}

async fn a_view_is_read_at_any_byte_in_any_tier(subject: &Subject) -> Verdict {
    let (device, other) = (subject.open().await?, subject.open().await?);
    let (tensor, bytes) = noisy(&device, 70_001, 1).await?;
    for range in [1..4, 3..70_001, 256..1001, 0..70_000] {
        let view = tensor.view_rows(range.clone())?;
        let expected = &bytes[range.start as usize..range.end as usize];
        for is_on_device in [true, false] {
            if is_on_device { view.prefetch() } else { view.evict() }.await?;
            ensure_eq!(tensor.is_on_device(), is_on_device);
            holds(&view, expected).await?;
            same_bytes(view.to_host().await?.as_bytes(), expected)?;
            same_bytes(device.download_many([&view, &view]).await?[1].as_bytes(), expected)?;
            holds(&view.copy_to(&other).await?, expected).await?;
            holds(&view.rows(1..).await?, &expected[1..]).await?;
            let mut copy = device.alloc(DType::U8, view.shape()).await?;
            copy.copy_from(&view).await?;
            same_bytes(&copy.to_vec().await?, expected)?;
            ensure!(view.debug_string(1).await?.ends_with(&format!("{:02x} ...", expected[0])));
            ensure_eq!(tensor.is_on_device(), is_on_device);
            same_bytes(&raw_bytes(&view).await?, expected)?;
        }
        same_bytes(view.swap_out().await?.as_bytes(), expected)?;
        ensure!(!tensor.is_on_device());
    }
    Ok(())
}

async fn a_kernel_reads_a_view_at_any_offset(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let (tensor, bytes) = noisy(&device, 8 * KIB, 1).await?;
    for start in [0, 1, 4, 6, 256, 4 * KIB] {
        let view = tensor.view_rows(start..start + 4 * KIB)?.reinterpret(DType::U32)?;
        let copy = slow_copy(subject, &view, &device.stream()).await?;
        holds(&copy, &bytes[start as usize..][..4096]).await?;
        tensor.evict().await?;
    }
    Ok(())
}

async fn a_kernel_reads_views_of_a_tensor_above_the_budget(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    // The smaller one fits, but not beside the kernel's output.
    for size in [6 * MIB, 4 * MIB] {
        let (tensor, bytes) = noisy(&device, size, 1).await?;
        let view = tensor.view_rows(MIB..2 * MIB)?.reinterpret(DType::U32)?;
        let expected = &bytes[MIB as usize..][..MIB as usize];
        holds(&slow_copy(subject, &view, &device.stream()).await?, expected).await?;
        same_bytes(&raw_bytes(&view).await?, expected)?;
        let lease = view.lease().await?;
        same_bytes(bytemuck::cast_slice(&lease.view::<u32>()?.to_vec().await?), expected)?;
        holds(&view.view_rows(1..)?, &expected[4..]).await?;
    }
    ensure!(device.stats().peak_reserved <= 4 * MIB, device.stats());
    Ok(())
}

async fn donating_or_writing_never_changes_a_view(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let views: [fn(&Tensor) -> _; 2] = [|it| it.view_rows(64..), |it| it.reshape([2, 512])];
    for view_of in views {
        let mut tensor = filled(&device, 1024, 1).await?;
        let view = view_of(&tensor)?;
        tensor =
            tensor.try_into_mut().err().ok_or_else(|| failure("a viewed tensor is writable"))?;
        let mut donor = view_of(&tensor)?;
        add(subject, &mut donor, 10).await?;
        let variable = Variable::new(view_of(&tensor)?);
        let update = device.launch(subject.kernel("add")?).update(&variable);
        update.scalar(20u32).scalar(960u32).grid(4).await?;
        all_are(&tensor, 1).await?;
        add(subject, &mut tensor, 100).await?;
        let updated = variable.read().ok_or_else(|| failure("it has a value"))?;
        // A view of rows has 960 elements, and the other one has more than are updated.
        all_are(&updated.reshape([updated.byte_len() / 4])?.view_rows(..960)?, 21).await?;
        for (tensor, value) in [(&view, 1), (&donor, 11), (&tensor, 101)] {
            all_are(tensor, value).await?;
        }
    }
    Ok(())
}

async fn a_reshaped_tensor_is_donated_in_place(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let mut matrix = filled(&device, 1024, 1).await?.reshape([2, 512])?;
    device.launch(add).donate(&mut matrix).scalar(1u32).scalar(1024u32).grid(4).no_copy().await?;
    let mut writable =
        matrix.try_into_mut().map_err(|_| failure("the only view is not writable"))?;
    writable.write_bytes(0, &2u32.to_le_bytes()).await?;
    let mut row = writable.freeze().view_rows(1..)?;
    ensure_eq!(device.stats().live, row.allocated_size());
    let launch = device.launch(add).donate(&mut row).scalar(1u32).scalar(512u32).no_copy();
    refused(launch.await, ErrorKind::Shared, &["view"])?;
    all_are(&row, 2).await
}

async fn a_lease_and_a_tuple_point_into_the_tensor(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::Addresses)?;
    let tensor = filled(&device, 100, 1).await?;
    let view = tensor.view_rows(3..10)?;
    let lease = tensor.lease().await?;
    let expected = lease.view::<u32>()?.slice(3..10)?.address();
    ensure_eq!(view.lease().await?.view::<u32>()?.address(), expected);
    ensure_eq!(view.lend(&device.stream()).await?.address(), expected);
    let tuple = device.lay_out(&Tree::tuple([view])).await?;
    let entry = tuple.read_table().await?[0].map(|it| (it.address, it.size));
    ensure_eq!(entry, expected.map(|address| (address, 28)));
    Ok(())
}

async fn a_view_of_unified_memory_is_seen_in_place(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::UnifiedMemory)?;
    let mut tensor = device.alloc_unified(DType::U16, [4], 256).await?;
    tensor.on_host_mut::<u16>().await?.copy_from_slice(&[1, 2, 3, 4]);
    let tensor = tensor.freeze();
    ensure_eq!(tensor.view_rows(1..3)?.on_host::<u16>().await?.to_vec(), [2, 3]);
    let skewed = tensor.view_rows(1..3)?.reinterpret(DType::U32)?;
    refused(skewed.on_host::<u32>().await, ErrorKind::InvalidInput, &["aligned"]).map(drop)
}

async fn a_view_that_does_not_fit_is_refused(subject: &Subject) -> Verdict {
    use ErrorKind::{InvalidInput, OutOfBounds};
    let device = subject.open().await?;
    let tensor = device.zeros(DType::U8, [4, 3]).await?;
    refused(tensor.reshape([5, 2]), InvalidInput, &["12 elements", "[5, 2] has 10"])?;
    refused(tensor.reinterpret(DType::U16), InvalidInput, &["last dimension", "U16"])?;
    refused(tensor.view_rows(2..5), OutOfBounds, &["2..5"])?;
    let scalar = device.zeros(DType::U32, ()).await?;
    refused(scalar.reinterpret(DType::U8), InvalidInput, &["reshape"])?;
    let nibbles = tensor.reinterpret(DType::F4)?.reshape([8, 3])?;
    refused(nibbles.view_rows(1..), InvalidInput, &["split a byte"]).map(drop)
}
