use tensorferry_core::{DType, ErrorKind, MIB};

use crate::Subject;
use crate::check::*;
use crate::raw::copy_between;

cases![
    foreign_work_waits_for_the_tensors_writer,
    a_foreign_write_outlasts_its_loan_and_survives_eviction,
    a_foreign_read_outlasts_its_loan_and_its_tensor,
    a_loan_holds_its_tensor_and_names_a_stream_of_its_device,
];

async fn foreign_work_waits_for_the_tensors_writer(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let foreign = device.create_stream()?;
    for round in 1..5 {
        let source =
            slow_copy(subject, &filled(&device, 9999, round).await?, &device.stream()).await?;
        let mut target = device.alloc(DType::U32, [9999]).await?;
        copy_between(&source.lend(&foreign).await?, &target.lend_mut(&foreign).await?)?;
        all_are(&target.freeze(), round).await?;
    }
    Ok(())
}

async fn a_foreign_write_outlasts_its_loan_and_survives_eviction(subject: &Subject) -> Verdict {
    let (device, count) = (subject.open_with_budget(4 * MIB).await?, (MIB / 4) as u32);
    let foreign = device.create_stream()?;
    for round in 1..5 {
        let (source, small) = (filled(&device, count, round).await?, filled(&device, 4, 0).await?);
        let target = filled(&device, count, 0).await?;
        target.to_host().await?;
        let mut target = target.try_into_mut().map_err(|_| failure("it has one handle"))?;
        let (from, to) = (source.lend(&foreign).await?, target.lend_mut(&foreign).await?);
        slow_copy(subject, &small, &foreign).await?;
        copy_between(&from, &to)?;
        drop((from, to));
        target.evict().await?;
        let target = target.freeze();
        ensure!(!target.is_on_device());
        all_are(&target, round).await?;
    }
    Ok(())
}

async fn a_foreign_read_outlasts_its_loan_and_its_tensor(subject: &Subject) -> Verdict {
    let (device, count) = (subject.open_with_budget(4 * MIB).await?, (MIB / 4) as u32);
    let foreign = device.create_stream()?;
    for round in 1..5 {
        let (source, small) = (filled(&device, count, round).await?, filled(&device, 4, 0).await?);
        let mut target = device.alloc(DType::U32, [count]).await?;
        let (from, to) = (source.lend(&foreign).await?, target.lend_mut(&foreign).await?);
        slow_copy(subject, &small, &foreign).await?;
        copy_between(&from, &to)?;
        drop((from, to, source));
        filled(&device, count, u32::MAX).await?;
        filled(&device, 2 * count, u32::MAX).await?;
        all_are(&target.freeze(), round).await?;
    }
    Ok(())
}

async fn a_loan_holds_its_tensor_and_names_a_stream_of_its_device(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    let (tensor, bytes) = noisy(&device, 3 * MIB - 1, 1).await?;
    tensor.swap_out().await?;
    let loan = tensor.lend(&device.stream()).await?;
    ensure_eq!(loan.span().map(|span| span.size()), Some(3 * MIB));
    ensure_eq!(loan.address(), tensor.lease().await?.view::<u8>()?.address());
    refused(device.zeros(DType::U8, [2 * MIB]).await, ErrorKind::FullNow, &[])?;
    drop(loan);
    device.zeros(DType::U8, [4 * MIB]).await?;

    let elsewhere = subject.device().stream();
    refused(tensor.lend(&elsewhere).await, ErrorKind::InvalidInput, &["another open device"])?;
    let mut empty = device.alloc(DType::U8, [0]).await?;
    ensure!(empty.lend_mut(&device.stream()).await?.span().is_none());
    holds(&tensor, &bytes).await
}
