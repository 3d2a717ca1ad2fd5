use tensorferry_core::{DType, ErrorKind, Tensor, Variable};

use crate::Subject;
use crate::check::*;

cases![
    a_snapshot_keeps_its_values_and_marks_the_absent,
    a_variable_keeps_its_dtype_and_not_its_shape,
    a_variable_is_updated_in_place_unless_a_snapshot_shares_it,
    #[cfg(not(target_family = "wasm"))]
    threads_update_overlapping_sets_and_lose_nothing,
];

fn value(variable: &Variable) -> Verdict<Tensor> {
    variable.read().ok_or_else(|| failure("the variable has no value"))
}

async fn a_snapshot_keeps_its_values_and_marks_the_absent(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let set = Variable::new(filled(&device, 3, 1).await?);
    let unset = Variable::uninit(&device, DType::U32);
    let before = device.stats();
    let snapshot = Variable::snapshot(&[&set, &unset, &set]);
    ensure_eq!(device.stats().live, before.live);
    let other = filled(&device, 5, 2).await?;
    Variable::assign_all([(&set, other.clone()), (&unset, other.clone())])?;
    let [Some(first), None, Some(_)] = &snapshot[..] else {
        return Err(failure(format!("{snapshot:?}")));
    };
    ensure_eq!(first.to_vec::<u32>().await?, [1; 3]);
    ensure_eq!(value(&unset)?.to_vec::<u32>().await?, [2; 5]);
    Ok(())
}

async fn a_variable_keeps_its_dtype_and_not_its_shape(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    let x = filled(&device, 8, 2).await?;
    let variable = Variable::uninit(&device, DType::U32);
    let reading = device.launch(axpy).read(&variable).input(&x).output(DType::U32, [8]);
    refused(reading.scalar(1u32).scalar(8u32).await, ErrorKind::InvalidInput, &["uninitialised"])?;
    device
        .launch(axpy)
        .input(&x)
        .input(&x)
        .assign(&variable, [8])
        .scalar(1u32)
        .scalar(8u32)
        .await?;
    device
        .launch(axpy)
        .read(&variable)
        .input(&x)
        .assign(&variable, [2, 3])
        .scalar(2u32)
        .scalar(6u32)
        .await?;
    let other = Variable::uninit(&device, DType::U32);
    let floats = device.zeros(DType::F32, [1]).await?;
    refused(
        Variable::assign_all([(&other, x.clone()), (&variable, floats.clone())]),
        ErrorKind::DTypeMismatch,
        &["F32"],
    )?;
    ensure!(other.read().is_none());
    ensure_eq!(value(&variable)?.shape().dims().to_vec(), [2, 3]);
    all_are(&value(&variable)?, 10).await
}

async fn a_variable_is_updated_in_place_unless_a_snapshot_shares_it(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let variable = Variable::new(filled(&device, 10, 0).await?);
    let increment = || device.launch(add).update(&variable).scalar(1u32).scalar(10u32);
    increment().no_copy().await?;
    let snapshot = value(&variable)?;
    refused(increment().no_copy().await, ErrorKind::Shared, &[])?;
    increment().await?;
    increment().no_copy().await?;
    all_are(&snapshot, 1).await?;
    all_are(&value(&variable)?, 3).await
}

/// Each run adds 1 to one variable and takes 1 from the next, so a consistent snapshot sums to 0.
#[cfg(not(target_family = "wasm"))]
async fn threads_update_overlapping_sets_and_lose_nothing(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let mut builder = tensorferry_core::Computation::builder();
    for amount in [1, u32::MAX] {
        let variable = builder.variable();
        let value = builder.value_of(variable);
        builder.step(add, 1).update(value).scalar(amount).scalar(1u32);
    }
    let transfer = builder.build(tensorferry_core::Tree::Tuple(Vec::new()))?;
    let variables = [0, 1, 2].map(|_| device.zeros(DType::U32, [1]).wait().map(Variable::new));
    let variables = variables.into_iter().collect::<Result<Vec<_>, _>>()?;
    let read_all = || -> Verdict<Vec<u32>> {
        let snapshot = Variable::snapshot(&variables.iter().collect::<Vec<_>>());
        snapshot.iter().flatten().map(|value| Ok(value.to_vec::<u32>().wait()?[0])).collect()
    };
    on_threads(3, |thread| {
        let stream = device.create_stream()?;
        let thread = thread as usize;
        for round in 0..100 * (thread + 1) {
            device
                .run(&transfer)
                .variable(&variables[thread])
                .variable(&variables[(thread + 1) % 3])
                .on(&stream)
                .wait()?;
            if round % 10 == 0 {
                ensure_eq!(read_all()?.into_iter().fold(0, u32::wrapping_add), 0);
            }
        }
        Ok(())
    })?;
    ensure_eq!(read_all()?, [200u32.wrapping_neg(), 100, 100]);
    Ok(())
}
