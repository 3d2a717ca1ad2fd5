//! Gets an operation's buffers onto the device, and holds them there.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_lite::future::poll_once;
use parking_lot::Mutex;

use super::filling::fill;
use super::holds::Holds;
use super::lock::{Mover, Waiting};
use super::placement::Placement;
use super::room::Room;
use super::storage::Storage;
use crate::backend::Signal;
use crate::backend::signal::outcome_of;
use crate::error::Result;
use crate::order::{StreamId, catching, yield_now};
use crate::residency::{Access, Occasion, Outcome, Request};

/// How long a task keeps what it has brought in for the request that wanted it, at first.
const GRACE: Duration = Duration::from_millis(5);

pub(crate) fn request(tensors: &[(&Storage, Access)]) -> Request {
    Request::new(tensors.iter().map(|&(storage, access)| (storage.key, access)))
}

/// Refuses what `acquire` would refuse at once.
pub(crate) fn check_acquirable(mover: &Arc<Mover>, request: &Request) -> Result<()> {
    request.check(&mover.lock())
}

/// Gets all of the request's buffers onto the device and holds them there, for work on `stream`.
/// Unless the caller is a task, it must drop the holds before it waits for anything.
pub(crate) async fn acquire(
    mover: &Arc<Mover>,
    mut request: Request,
    stream: StreamId,
) -> Result<Holds> {
    let mut grace = GRACE;
    let mut holds = loop {
        let placed = match attempt(mover, &mut request, stream)? {
            Attempt::Placed(holds) if holds.items.iter().all(|it| it.fill.is_none()) => {
                break holds;
            }
            Attempt::Placed(holds) => Some(holds),
            Attempt::NeedsTurn => None,
            // Boxed, since every future that holds this one is copied whole.
            Attempt::Wait(waiting) => {
                Box::pin(waiting.end(mover)).await;
                continue;
            }
        };
        if let Some(holds) = Box::pin(bring_in(mover, &request, stream, placed, grace)).await? {
            break holds;
        }
        // This executor is slow to wake.
        grace = grace.saturating_mul(2);
    };
    holds.occasion = Occasion::Use;
    Ok(holds)
}

pub(crate) fn acquire_one(
    storage: &Storage,
    access: Access,
    stream: StreamId,
) -> impl Future<Output = Result<Holds>> {
    acquire(&storage.mover, request(&[(storage, access)]), stream)
}

enum Attempt {
    Placed(Holds),
    Wait(Waiting),
    NeedsTurn,
}

/// The usual case, in which there is room.
fn attempt(mover: &Arc<Mover>, request: &mut Request, stream: StreamId) -> Result<Attempt> {
    mover.link.streams.check_alive()?;
    let mut table = mover.lock();
    let mut holds = match request.acquire(&mut table, None)? {
        Outcome::Ready(holds) => Holds::new(mover, holds),
        Outcome::Wait(wait) | Outcome::Promised(wait) => {
            return Ok(Attempt::Wait(table.subscribe(wait)));
        }
        Outcome::NeedsTurn | Outcome::Again => return Ok(Attempt::NeedsTurn),
    };
    drop(table);
    let is_placed = Placement::new(&mut holds, stream).advance().is_ok();
    Ok(if is_placed { Attempt::Placed(holds) } else { Attempt::NeedsTurn })
}

/// Where a task leaves the holds for a request.
#[derive(Default)]
struct Offer {
    holds: Mutex<Option<Holds>>,
    made: Signal,
}

/// If this has to wait, a task takes it over, since the caller may never be polled again. For the
/// same reason, that task lets go of the holds after `grace`, and this then returns `None`.
async fn bring_in(
    mover: &Arc<Mover>,
    request: &Request,
    stream: StreamId,
    placed: Option<Holds>,
    grace: Duration,
) -> Result<Option<Holds>> {
    let presence = Arc::new(());
    let caller = Arc::downgrade(&presence);
    let mut work = Box::pin(serve(mover.clone(), request.clone(), stream, placed, caller.clone()));
    if let Some(outcome) = poll_once(&mut work).await {
        return outcome;
    }
    let offer = Arc::new(Offer::default());
    let made = offer.clone();
    let clock = mover.link.streams.clock.clone();
    mover.tasks.spawn(async move {
        let outcome = catching("a background transfer", work).await;
        made.made.finish(outcome.map(|holds| *made.holds.lock() = holds));
        let deadline = clock.now() + grace;
        while caller.strong_count() > 0 && clock.now() < deadline {
            std::thread::yield_now();
            yield_now().await;
        }
        let unclaimed = made.holds.lock().take();
        drop(unclaimed);
        Ok(())
    });
    outcome_of(&offer.made).await?;
    Ok(offer.holds.lock().take())
}

async fn serve(
    mover: Arc<Mover>,
    mut request: Request,
    stream: StreamId,
    placed: Option<Holds>,
    caller: Weak<()>,
) -> Result<Option<Holds>> {
    let holds = match placed {
        Some(holds) => holds,
        None => {
            let mut room = Room::take_turn(&mover).await;
            match room.obtain(&mut request, stream, || caller.strong_count() > 0).await {
                Ok(Some(holds)) => holds,
                other => {
                    room.restore().await;
                    return other;
                }
            }
        }
    };
    let mut holds = fill(holds).await?;
    let displaced = holds.items.extract_if(.., |hold| !request.contains(hold.key)).collect();
    drop(Holds::new(&mover, displaced));
    Ok(Some(holds))
}
