use std::future::IntoFuture;

use futures_lite::future::poll_once;
use tensorferry_core::{DType, ErrorKind, MIB};

use crate::Subject;
use crate::check::*;

cases![
    a_sole_holder_is_updated_in_place,
    a_shared_donor_is_copied_or_refused,
    a_donor_may_also_be_an_input,
    queued_work_is_no_holder,
    a_refused_or_dropped_launch_changes_nothing,
    a_mutable_tensor_is_written_in_place,
];

async fn a_sole_holder_is_updated_in_place(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(12 * MIB).await?;
    let add = subject.kernel("add")?;
    let count = (2 * MIB) as u32;
    let mut x = filled(&device, count, 0).await?;
    for _ in 0..100 {
        device.launch(add).donate(&mut x).scalar(1u32).scalar(count).grid(64).await?;
    }
    let stats = device.stats();
    ensure_eq!((stats.evictions, stats.bytes_to_host, stats.bytes_to_device), (0, 0, 8 * MIB));
    all_are(&x, 100).await
}

async fn a_shared_donor_is_copied_or_refused(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let mut x = filled(&device, 100, 1).await?;
    let clone = x.clone();
    let host = x.swap_out().await?;
    refused(
        device.launch(add).donate(&mut x).scalar(1u32).scalar(100u32).no_copy().await,
        ErrorKind::Shared,
        &["argument 0"],
    )?;
    device.launch(add).donate(&mut x).scalar(1u32).scalar(100u32).await?;
    all_are(&x, 2).await?;
    all_are(&clone, 1).await?;

    let mut sole = clone;
    device.launch(add).donate(&mut sole).scalar(5u32).scalar(100u32).no_copy().await?;
    all_are(&sole, 6).await?;
    ensure_eq!(host.as_slice::<u32>()?, [1; 100]);
    Ok(())
}

async fn a_donor_may_also_be_an_input(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    let mut x = filled(&device, 100, 3).await?;
    let same = x.clone();
    device
        .launch(axpy)
        .input(&same)
        .input(&same)
        .donate(&mut x)
        .scalar(2u32)
        .scalar(100u32)
        .await?;
    all_are(&x, 9).await?;
    all_are(&same, 3).await
}

async fn queued_work_is_no_holder(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let mut x = filled(&device, 1000, 1).await?;
    let copy = slow_copy(subject, &x, &device.create_stream()?).await?;
    device.launch(add).donate(&mut x).scalar(1u32).scalar(1000u32).no_copy().await?;
    all_are(&x, 2).await?;
    all_are(&copy, 1).await
}

async fn a_refused_or_dropped_launch_changes_nothing(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    let add = subject.kernel("add")?;
    let count = (3 * MIB / 4) as u32;
    let mut x = filled(&device, count, 1).await?;
    let lease = filled(&device, count, 0).await?.lease().await?;
    refused(
        device.launch(add).donate(&mut x).scalar(1u32).scalar(count).await,
        ErrorKind::FullNow,
        &["add"],
    )?;
    let _in_the_way = lease.tensor().clone();
    drop(lease);
    let mut launch =
        device.launch(add).donate(&mut x).scalar(1u32).scalar(count).grid(64).into_future();
    let was_queued = poll_once(&mut launch).await.transpose()?.is_some();
    drop(launch);
    device.sync_all().await?;
    all_are(&x, 1 + u32::from(was_queued)).await
}

async fn a_mutable_tensor_is_written_in_place(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let mut x = device.alloc(DType::U32, [4]).await?;
    device.launch(add).write(&mut x).scalar(7u32).scalar(3u32).await?;
    x.write_bytes(0, &[1]).await?;
    device.launch(add).write(&mut x).scalar(1u32).scalar(4u32).await?;
    ensure_eq!(x.to_vec::<u32>().await?, [2, 8, 8, 1]);

    // A kernel reads it between two writes.
    let launch = device.launch(subject.kernel("slow_copy")?).input(&x).output(DType::U32, [4]);
    let [copy] = launch.scalar(4u32).scalar(3000u32).await?;
    x.write(&[0u32; 4]).await?;
    ensure_eq!(copy.to_vec::<u32>().await?, [2, 8, 8, 1]);
    ensure!(x.freeze().try_into_mut().is_ok());
    Ok(())
}
