use futures_lite::future::zip;
use tensorferry_core::{DType, ErrorKind, MIB};

use crate::Subject;
use crate::check::*;

cases![
    a_tensor_is_copied_to_another_device,
    a_copy_waits_for_the_kernel_that_writes_its_source,
    copies_in_opposite_directions_both_finish,
    a_label_shows_in_the_error,
];

async fn a_tensor_is_copied_to_another_device(subject: &Subject) -> Verdict {
    let first = subject.open().await?;
    let second = subject.open_with_budget(40 * MIB).await?;
    for len in [0, 3, 33 * MIB + 1, 41 * MIB] {
        let (tensor, bytes) = noisy(&first, len, len).await?;
        let copy = tensor.copy_to(&second).await?;
        ensure!(copy.device() == &second && copy.is_on_device() == (len <= 40 * MIB));
        holds(&copy, &bytes).await?;
        let mut target = first.alloc(DType::U8, [len]).await?;
        target.copy_from(&copy).await?;
        holds(&target.freeze(), &bytes).await?;
    }
    let (tensor, bytes) = noisy(&first, MIB, 1).await?;
    tensor.swap_out().await?;
    holds(&tensor.copy_to(&second).await?, &bytes).await?;
    holds(&tensor.copy_to(&first).await?, &bytes).await
}

async fn a_copy_waits_for_the_kernel_that_writes_its_source(subject: &Subject) -> Verdict {
    let first = subject.open().await?;
    let second = subject.open().await?;
    for round in 1..4 {
        let written =
            slow_copy(subject, &filled(&first, 100_000, round).await?, &first.stream()).await?;
        let copying = written.copy_to(&second);
        drop(written);
        filled(&first, 100_000, 0).await?;
        all_are(&called_back(copying).await??, round).await?;
    }
    Ok(())
}

async fn copies_in_opposite_directions_both_finish(subject: &Subject) -> Verdict {
    let first = subject.open_with_budget(2 * MIB).await?;
    let second = subject.open_with_budget(2 * MIB).await?;
    for round in 0..10 {
        let there = noisy(&first, 2 * MIB, round).await?;
        let back = noisy(&second, 2 * MIB, round + 100).await?;
        let (there_copy, back_copy) = zip(there.0.copy_to(&second), back.0.copy_to(&first)).await;
        holds(&there_copy?, &there.1).await?;
        holds(&back_copy?, &back.1).await?;
    }
    Ok(())
}

async fn a_label_shows_in_the_error(subject: &Subject) -> Verdict {
    let first = subject.open().await?;
    let second = subject.open_with_budget(MIB).await?;
    let _lease = second.zeros(DType::U8, [MIB]).await?.lease().await?;
    let (tensor, bytes) = noisy(&first, MIB, 1).await?;
    let route = format!("from {} to {}", first.id(), second.id());
    refused(
        tensor.copy_to(&second).label("layer 7 to the twin").await,
        ErrorKind::FullNow,
        &["layer 7 to the twin", &route],
    )?;
    holds(&tensor, &bytes).await
}
