use tensorferry_core::backend::MemoryKind;
use tensorferry_core::{DType, ErrorKind, MIB};

use crate::Subject;
use crate::check::*;
use crate::raw::copy_between;

cases![
    foreign_work_waits_for_the_tensors_writer,
    a_foreign_write_outlasts_its_loan_and_survives_eviction,
    a_foreign_read_outlasts_its_loan_and_its_tensor,
    a_lent_tensor_has_a_region_of_its_own_where_the_device_says_so,
    a_tensor_that_is_given_away_is_freed_with_its_loan,
    memory_is_adopted_behind_the_work_that_writes_it,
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
    let device = subject.open_with_budget(4 * MIB).await?;
    let count = (MIB / 4) as u32;
    let foreign = device.create_stream()?;
    for round in 1..5 {
        let source = filled(&device, count, round).await?;
        let small = filled(&device, 4, 0).await?;
        let target = filled(&device, count, 0).await?;
        target.to_host().await?;
        let mut target = target.try_into_mut().map_err(|_| failure("it has one handle"))?;
        let from = source.lend(&foreign).await?;
        let to = target.lend_mut(&foreign).await?;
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
    let device = subject.open_with_budget(4 * MIB).await?;
    let count = (MIB / 4) as u32;
    let foreign = device.create_stream()?;
    for round in 1..5 {
        let source = filled(&device, count, round).await?;
        let small = filled(&device, 4, 0).await?;
        let mut target = device.alloc(DType::U32, [count]).await?;
        let from = source.lend(&foreign).await?;
        let to = target.lend_mut(&foreign).await?;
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

async fn a_lent_tensor_has_a_region_of_its_own_where_the_device_says_so(
    subject: &Subject,
) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let mut tensors = many_noisy(&device, 6, 1001).await?;
    tensors[1].0.swap_out().await?;
    let _lease = tensors[2].0.lease().await?;
    tensors.push((tensors[3].0.view_rows(256..)?, tensors[3].1[256..].to_vec()));
    for _ in 0..2 {
        for (tensor, bytes) in &tensors {
            let loan = tensor.lend(&device.stream()).await?;
            let is_alone = loan
                .span()
                .is_some_and(|span| span.offset() == 0 && span.region().size() < 64 * 1024);
            ensure!(is_alone || !device.capabilities().lends_whole_regions, loan.span());
            holds(tensor, bytes).await?;
        }
        device.sleep().await?;
    }
    Ok(())
}

async fn a_tensor_that_is_given_away_is_freed_with_its_loan(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let tensor = device.alloc(DType::BF16, [3, 5]).await?;
    let loan = tensor.into_loan(&device.create_stream()?).await?;
    loan.ready().await?;
    ensure_eq!(
        (loan.dtype(), loan.shape().dims(), loan.byte_len()),
        (DType::BF16, &[3, 5][..], 30)
    );
    ensure!(loan.is_writable() && device.stats().leased > 0, device.stats());
    drop(loan);
    ensure_eq!(device.stats().live, 0);
    Ok(())
}

async fn memory_is_adopted_behind_the_work_that_writes_it(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let allocator =
        subject.registry.allocator(device.id(), MemoryKind::Device, device.executor())?;
    let foreign = match device.capabilities().separate_streams {
        // SAFETY: it is a stream of this device's executor.
        true => unsafe { device.adopt_stream(device.executor().create_stream()?) }?,
        false => device.stream(),
    };
    let source = filled(&device, 1024, 7).await?;
    let region = allocator.allocate(allocator.granularity().max(4096))?;
    slow_copy(subject, &source, &foreign).await?;
    let loan = source.lend(&foreign).await?;
    let src = loan.span().ok_or(failure("it has bytes"))?;
    let dst = region.span().part(0, 4096);
    // SAFETY: the loan holds the source, and nobody else has the region until it is adopted.
    let adopted = unsafe {
        foreign.with_raw(|raw| raw.copy_on_device(src, &dst))?;
        foreign.adopt(region, DType::U32, [1024])?
    };
    drop((loan, foreign));
    // This takes the place of the adopted stream, whose work is still queued.
    all_are(&slow_copy(subject, &adopted, &device.create_stream()?).await?, 7).await
}
