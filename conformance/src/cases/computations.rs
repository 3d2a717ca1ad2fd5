use tensorferry_core::{
    Computation, DType, ErrorKind, LaunchArgument, MIB, Options, Parameter, Tree, Variable,
};

use crate::Subject;
use crate::check::*;

cases![
    results_are_outputs_constants_donors_and_updates,
    a_computation_may_exceed_the_budget,
    many_runs_give_what_one_does_wherever_the_tensors_are,
    a_step_that_cannot_run_stops_the_earlier_ones_too,
    mistakes_in_a_signature_are_refused,
];

async fn results_are_outputs_constants_donors_and_updates(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    let add = subject.kernel("add")?;
    let mut builder = Computation::builder();
    let x = builder.input();
    let donor = builder.donated();
    let variable = builder.variable();
    let factor = builder.scalar();
    let constant = builder.constant(&filled(&device, 4, 100).await?);
    let old = builder.value_of(variable);
    let mut step = builder.step(axpy, 1);
    let sum = step.input(x).input(old).output(DType::U32, [2, 2]);
    step.scalar_parameter(factor).scalar(4u32);
    builder.step(add, 1).update(sum).scalar(1u32).scalar(4u32);
    builder.step(axpy, 1).input(sum).input(constant).update(donor).scalar(1u32).scalar(4u32);
    builder.assign(variable, sum);
    let computation =
        builder.build(Tree::Tuple(vec![sum.into(), Tree::tuple([constant, donor, old])]))?;
    ensure_eq!(
        computation.parameters(),
        [Parameter::Input, Parameter::Donated, Parameter::Variable, Parameter::Scalar]
    );

    let x = filled(&device, 4, 2).await?;
    let mut donor = filled(&device, 4, 0).await?;
    let variable = Variable::new(filled(&device, 4, 5).await?);
    for (factor, old, sum) in [(3u32, 5, 12), (10, 12, 33)] {
        let context = device
            .run(&computation)
            .input(&x)
            .donate(&mut donor)
            .variable(&variable)
            .scalar(factor)
            .no_copy();
        ensure!(matches!(
            context.arguments(),
            [LaunchArgument::Input(_), _, _, LaunchArgument::Scalar(_)]
        ));
        let results = context.await?;
        for (tensor, expected) in
            results.leaves().collect::<Vec<_>>().into_iter().zip([sum, 100, sum + 100, old])
        {
            all_are(tensor, expected).await?;
        }
        all_are(&donor, sum + 100).await?;
        ensure_eq!(variable.read().map(|value| value.shape().dims().to_vec()), Some(vec![2, 2]));
    }
    // The input, the donor, the constant and the variable: nothing was copied, and nothing is left over.
    ensure_eq!(device.stats().requested, 4 * 16);
    Ok(())
}

/// The first step writes in place, so the run is committed while later steps wait for memory.
async fn a_computation_may_exceed_the_budget(subject: &Subject) -> Verdict {
    let axpy = subject.kernel("axpy")?;
    let add = subject.kernel("add")?;
    let count = (MIB / 4) as u32;
    for options in [Options::new(), Options::new().pinned_budget(0)] {
        let device = subject.open_with(options.budget(4 * MIB)).await?;
        let mut builder = Computation::builder();
        let counter = builder.variable();
        let last = builder.donated();
        let mut sum = builder.value_of(counter);
        builder.step(add, 16).update(sum).scalar(1u32).scalar(count);
        for weight in 1..=8 {
            let weight = builder.constant(&filled(&device, count, weight).await?);
            let mut step = builder.step(axpy, 16);
            sum = step.input(weight).input(sum).output(DType::U32, [count]);
            step.scalar(1u32).scalar(count);
        }
        builder.step(axpy, 16).input(sum).input(sum).update(last).scalar(1u32).scalar(count);
        let computation = builder.build(sum)?;

        let counter = Variable::new(filled(&device, count, 0).await?);
        let mut last = filled(&device, count, 0).await?;
        let mut sums = Vec::new();
        for _ in 0..4 {
            sums.push(
                device.run(&computation).variable(&counter).donate(&mut last).no_copy().await?,
            );
        }
        all_are(&last, 80).await?;
        for (sum, expected) in sums.iter().zip(37..) {
            all_are(sum.leaf(&[])?, expected).await?;
        }
        device.sync_all().await?;
        ensure!(device.stats().peak_reserved <= 4 * MIB, device.stats());
    }
    Ok(())
}

/// A device may replay it as a graph. No run waits for the one before, and each has other arguments.
async fn many_runs_give_what_one_does_wherever_the_tensors_are(subject: &Subject) -> Verdict {
    const COUNT: u32 = 3000;
    let device = subject.open().await?;
    let axpy = subject.kernel("axpy")?;
    let add = subject.kernel("add")?;
    let mut builder = Computation::builder();
    let x = builder.input();
    let donor = builder.donated();
    let total = builder.variable();
    let factor = builder.scalar();
    let total = builder.value_of(total);
    builder.step(add, 8).update(total).scalar_parameter(factor).scalar(COUNT);
    let mut terms = [x, total];
    for _ in 0..12 {
        let mut step = builder.step(axpy, 8);
        let next = step.input(terms[0]).input(terms[1]).output(DType::U32, [COUNT]);
        step.scalar_parameter(factor).scalar(COUNT);
        builder.step(add, 8).update(next).scalar(1u32).scalar(COUNT);
        terms = [terms[1], next];
    }
    builder.step(axpy, 8).input(terms[0]).input(x).update(donor).scalar(1u32).scalar(COUNT);
    let computation = builder.build(terms[1])?;

    let streams = [device.stream(), device.create_stream()?];
    let total = Variable::new(filled(&device, COUNT, 0).await?);
    let mut donor = filled(&device, COUNT, 0).await?;
    let mut expected_total = 0;
    let mut kept = Vec::new();
    for run in 1..40u32 {
        let x = filled(&device, COUNT, 7 * run).await?;
        if run % 7 == 0 {
            x.evict().await?;
        }
        let context = device.run(&computation).input(&x).donate(&mut donor).variable(&total);
        let result = context.scalar(run).on(&streams[run as usize / 3 % 2]).await?;
        expected_total += run;
        let next = |[a, b]: [u32; 2], _| [b, a.wrapping_mul(run).wrapping_add(b).wrapping_add(1)];
        let [before, last] = (0..12).fold([7 * run, expected_total], next);
        kept.push((result.leaf(&[])?.clone(), last));
        if run % 5 == 0 {
            kept.push((donor.clone(), before.wrapping_add(7 * run)));
            kept.extend(total.read().map(|snapshot| (snapshot, expected_total)));
        }
    }
    for (tensor, expected) in kept {
        all_are(&tensor, expected).await?;
    }
    ensure_eq!(device.stats().requested, 2 * 4 * u64::from(COUNT));
    Ok(())
}

async fn a_step_that_cannot_run_stops_the_earlier_ones_too(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    let add = subject.kernel("add")?;
    let _lease = device.zeros(DType::U8, [2 * MIB]).await?.lease().await?;
    let mut x = filled(&device, 4, 1).await?;
    for (size, kind) in [(3 * MIB, ErrorKind::FullNow), (5 * MIB, ErrorKind::NeverFits)] {
        let mut builder = Computation::builder();
        let donor = builder.donated();
        builder.step(add, 1).update(donor).scalar(1u32).scalar(4u32);
        let mut step = builder.step(add, 1);
        let large = step.output(DType::U32, [size / 4]);
        step.scalar(1u32).scalar(0u32);
        refused(device.run(&builder.build(large)?).donate(&mut x).await, kind, &[])?;
    }
    all_are(&x, 1).await
}

async fn mistakes_in_a_signature_are_refused(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let invalid = ErrorKind::InvalidInput;
    let mut builder = Computation::builder();
    let input = builder.input();
    builder.step(add, 1).update(input);
    refused(builder.build(input), invalid, &["may not write an input"])?;
    refused(Computation::builder().build(input), invalid, &["another computation"])?;
    let mut builder = Computation::builder();
    let donor = builder.donated();
    builder.step(add, 1).input(donor).update(donor);
    refused(builder.build(donor), invalid, &["also another of its arguments"])?;

    let mut builder = Computation::builder();
    let input = builder.input();
    let first = builder.variable();
    let second = builder.variable();
    builder.assign(first, input);
    builder.assign(second, input);
    let assign = builder.build(input)?;
    let mut builder = Computation::builder();
    let donor = builder.donated();
    let mut unique = device.alloc(DType::U32, [1]).await?;
    refused(device.run(&builder.build(donor)?).write(&mut unique).await, invalid, &["TensorMut"])?;
    let x = filled(&device, 4, 1).await?;
    let floats = Variable::uninit(&device, DType::F32);
    let words = Variable::uninit(&device, DType::U32);
    refused(device.run(&assign).input(&x).await, invalid, &["takes 3", "has 1"])?;
    refused(
        device.run(&assign).scalar(1u32).variable(&words).variable(&floats).await,
        invalid,
        &["argument 0", "Input"],
    )?;
    refused(
        device.run(&assign).input(&x).variable(&words).variable(&words).await,
        invalid,
        &["two parameters"],
    )?;
    refused(
        device.run(&assign).input(&x).variable(&words).variable(&floats).await,
        ErrorKind::DTypeMismatch,
        &["F32"],
    )?;
    ensure!(words.read().is_none());
    Ok(())
}
