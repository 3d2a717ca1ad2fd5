//! One run of a computation, from its arguments to its commit.
//!
//! Up to the *deciding step*, a run writes only tensors that nobody else has, so it can be refused,
//! dropped or started over. That step is the first to write a user's tensor in place, or else the
//! last. It is queued and committed within one poll. The steps after it can no longer be called
//! off: their tensors are promised, and if they have to wait, a task queues them.
//! A [`Replay`] queues all steps as one, which decides.

use futures_lite::future::poll_once;

use super::binding::{bind, check_signature, mutable_places, variable_places, variables};
use super::computation::{Operand, Origin};
use super::replay::Replay;
use super::steps::{Content, Steps};
use super::variable::Locked;
use super::{LaunchArgument, LaunchContext, Variable};
use crate::error::{Error, ErrorKind, Result};
use crate::mover::{self, Holds, Promise};
use crate::order::yield_now;
use crate::shape::Tree;
use crate::tensor::Tensor;

/// A donor's or a variable's own handle, and the run's.
const SOLE_HANDLES: usize = 2;

/// A tensor that the run replaces.
struct Donation {
    place: usize,
    argument: usize,
    in_place: bool,
}

pub(super) async fn run(mut context: LaunchContext<'_>) -> Result<Tree<Tensor>> {
    check_signature(&context)?;
    loop {
        if let Some(results) = attempt(&mut context).await? {
            return Ok(results);
        }
        yield_now().await;
    }
}

/// `None` if another thread got to a variable first.
async fn attempt(context: &mut LaunchContext<'_>) -> Result<Option<Tree<Tensor>>> {
    let mut programs = Vec::new();
    for step in &context.computation.0.steps {
        programs.push(step.kernel.program(&context.device).await?);
    }
    let (mut steps, watched) = bind(context, programs)?;
    steps.check()?;
    for place in 0..steps.contents.len() {
        if let (Some(tensor), Origin::Parameter(_) | Origin::Constant(_)) =
            (steps.tensor(place), origin(&steps, place))
        {
            tensor.0.storage().promise_settled().await?;
        }
    }
    let donations = take_donations(context, &mut steps).await?;
    copy_views(&mut steps).await?;
    let is_in_place = |operand: &Operand| matches!(*operand, Operand::Update(place) if donations.iter().any(|d| d.in_place && d.place == place));
    let first_in_place =
        (0..steps.count()).find(|&index| steps.step(index).operands.iter().any(is_in_place));
    let mut deciding = None;
    let mut rest = steps.count()..steps.count();
    if let Some(replay) = Replay::prepare(&steps).await {
        deciding = Some(Deciding::All(replay));
    } else if let Some(index) = first_in_place.or(steps.count().checked_sub(1)) {
        steps.queue(0..index).await?;
        deciding = Some(Deciding::Step(index, steps.acquire(index).await?));
        rest.start = index + 1;
        steps.check_memory(rest.clone())?;
    }
    let Commit::Done(promise) = commit(context, &steps, &watched, &donations, deciding)? else {
        return Ok(None);
    };
    let results = steps.computation.0.results.map(|&place| kept(&steps, place));
    if let Some(promise) = promise {
        let tasks = steps.device().mover().tasks.clone();
        steps.release(rest.start - 1);
        let mut finishing = Box::pin(async move {
            let outcome = steps.queue(rest).await;
            // Whoever waits for the promise must find the run's handles gone.
            let stream = steps.stream.clone();
            drop(steps);
            let streams = &stream.device().mover().link.streams;
            promise.settle(outcome.err().inspect(|error| streams.report(stream.id(), error)));
            Ok(())
        });
        if poll_once(&mut finishing).await.is_none() {
            tasks.spawn(finishing);
        }
    }
    Ok(Some(results))
}

fn origin(steps: &Steps, place: usize) -> &Origin {
    &steps.computation.0.places[place].origin
}

fn kept(steps: &Steps, place: usize) -> Tensor {
    steps.tensor(place).expect("what outlives the steps is a tensor, and is not released").clone()
}

/// Decides for each updated argument whether it is written in place, and copies the others.
async fn take_donations(context: &LaunchContext<'_>, steps: &mut Steps) -> Result<Vec<Donation>> {
    let mut donations = Vec::new();
    for (index, place) in context.computation.0.places.iter().enumerate() {
        let (Origin::Parameter(argument), true) = (&place.origin, place.is_updated) else {
            continue;
        };
        let Some(tensor) = steps.tensor(index) else { continue };
        let is_mutable = matches!(context.arguments[*argument], LaunchArgument::Mutable(_));
        if tensor.handles() > SOLE_HANDLES {
            // An earlier run that has steps left holds handles too, and those do not count.
            mover::promises_settled(steps.device().mover()).await;
        }
        let in_place = is_mutable || tensor.handles() == SOLE_HANDLES;
        if !in_place && context.no_copy {
            let message = format!(
                "argument {argument}, {tensor:?}, has other handles or is a view of rows, so donating it needs a copy"
            );
            return Err(Error::new(ErrorKind::Shared, message));
        }
        donations.push(Donation { place: index, argument: *argument, in_place });
    }
    for donation in donations.iter().filter(|donation| !donation.in_place) {
        let copy = kept(steps, donation.place).copy().await?.freeze();
        steps.contents[donation.place] = Content::Tensor(copy);
    }
    Ok(donations)
}

/// Replaces the views that kernels cannot read where they lie with copies: those that are not aligned,
/// and all if a step has no room for the tensors that they are parts of.
async fn copy_views(steps: &mut Steps) -> Result<()> {
    let is_part = |steps: &Steps, place| steps.tensor(place).is_some_and(|it| it.0.is_part());
    let places = 0..steps.contents.len();
    let lacks_room = places.clone().any(|place| is_part(steps, place))
        && steps.check_memory(0..steps.count()).is_err_and(|error| error.is_refusal());
    for place in places {
        let is_misaligned = steps.tensor(place).is_some_and(|tensor| !tensor.is_aligned());
        if is_misaligned || (lacks_room && is_part(steps, place)) {
            steps.contents[place] = Content::Tensor(kept(steps, place).copy().await?.freeze());
        }
    }
    Ok(())
}

enum Deciding {
    Step(usize, Holds),
    All(Replay),
}

enum Commit {
    /// It holds the promise for the steps that are left, if any are.
    Done(Option<Promise>),
    VariablesChanged,
}

/// Queues the deciding step and publishes the run's updates, with its variables locked.
fn commit(
    context: &mut LaunchContext<'_>,
    steps: &Steps,
    watched: &[(Variable, u64)],
    donations: &[Donation],
    mut deciding: Option<Deciding>,
) -> Result<Commit> {
    let mut locked = Locked::new(variables(context));
    // Another thread may have taken a snapshot since, or queued a read of one.
    let is_still_sole = |donation: &Donation| {
        let is_variable =
            matches!(context.arguments[donation.argument], LaunchArgument::Variable(_));
        !(is_variable && donation.in_place)
            || steps.tensor(donation.place).is_some_and(|t| t.handles() == SOLE_HANDLES)
    };
    let is_current =
        watched.iter().all(|(variable, version)| locked.state(variable).version == *version);
    if !is_current || !donations.iter().all(is_still_sole) {
        return Ok(Commit::VariablesChanged);
    }
    if let Some(Deciding::Step(_, holds) | Deciding::All(Replay { holds, .. })) = &mut deciding
        && !watched.is_empty()
        && !holds.refresh()
    {
        return Ok(Commit::VariablesChanged);
    }
    let mut promise = None;
    if let Some(Deciding::All(replay)) = deciding {
        replay.submit(steps)?;
    } else if let Some(Deciding::Step(index, holds)) = deciding {
        steps.submit(index, holds)?;
        // The owner of a `TensorMut` may write it next, so later steps that only read it count too.
        let mutable =
            mutable_places(context).filter_map(|place| Some(steps.tensor(place)?.0.storage()));
        promise = (index + 1 < steps.count()).then(|| {
            Promise::new(steps.device().mover(), steps.written_from(index + 1).chain(mutable))
        });
    }
    for (index, variable) in variable_places(context) {
        let place = &steps.computation.0.places[index];
        if let Some(value) = place.assigned.or(place.is_updated.then_some(index)) {
            locked.assign(variable, kept(steps, value));
        }
    }
    drop(locked);
    for donation in donations {
        if let LaunchArgument::Donated(donor) = &mut context.arguments[donation.argument] {
            **donor = kept(steps, donation.place);
        }
    }
    Ok(Commit::Done(promise))
}
