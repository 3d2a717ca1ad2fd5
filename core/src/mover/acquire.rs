//! Gets an operation's buffers onto the device, and holds them there.

use std::sync::{Arc, Weak};

use super::filling::fill;
use super::handover::Handover;
use super::holds::Holds;
use super::lock::{Mover, Waiting};
use super::placement::Placement;
use super::room::{Room, bring_back};
use super::storage::Storage;
use crate::error::Result;
use crate::order::StreamId;
use crate::residency::{Access, Occasion, Outcome, Request};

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
    let mut handover = Handover::default();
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
        let work = |caller| serve(mover.clone(), request.clone(), stream, placed, caller);
        if let Some(holds) = Box::pin(handover.run(mover, work)).await? {
            break holds;
        } else if request.can_give_way && handover.is_outbid() {
            break Holds::new(mover, Vec::new());
        }
    };
    holds.occasion = Occasion::Use;
    Ok(holds)
}

/// The same, but only if that moves nothing and waits for nothing. `unused` bytes of buffers will stay blank.
pub(crate) fn acquire_in_place(
    mover: &Arc<Mover>,
    mut request: Request,
    stream: StreamId,
    unused: u64,
) -> Option<Holds> {
    if !request.is_settled(&mover.lock(), unused) {
        return None;
    }
    let Attempt::Placed(mut holds) = attempt(mover, &mut request, stream).ok()? else {
        return None;
    };
    holds.items.iter().all(|hold| hold.fill.is_none()).then(|| {
        holds.occasion = Occasion::Use;
        holds
    })
}

pub(crate) fn acquire_one(
    storage: &Storage,
    access: Access,
    stream: StreamId,
) -> impl Future<Output = Result<Holds>> {
    acquire(&storage.mover, request(&[(storage, access)]), stream)
}

/// The same for a write from the host. It holds nothing if others keep taking the room.
pub(crate) fn acquire_for_upload(
    storage: &Storage,
    access: Access,
) -> impl Future<Output = Result<Holds>> {
    let mut request = request(&[(storage, access)]);
    request.can_give_way = true;
    acquire(&storage.mover, request, storage.mover.link.streams.upload)
}

enum Attempt {
    Placed(Holds),
    Wait(Waiting),
    NeedsTurn,
}

/// The usual case, in which there is room.
fn attempt(mover: &Arc<Mover>, request: &mut Request, stream: StreamId) -> Result<Attempt> {
    mover.link.streams.catch_up();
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

async fn serve(
    mover: Arc<Mover>,
    mut request: Request,
    stream: StreamId,
    placed: Option<Holds>,
    caller: Weak<()>,
) -> Result<Option<Holds>> {
    let mut holds = match placed {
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
    let displaced = holds.items.extract_if(.., |hold| !request.contains(hold.key)).collect();
    bring_back(Ok(Some(Holds::new(&mover, displaced)))).await;
    fill(holds).await.map(Some)
}
