//! A request for a region, which a browser's driver answers only later.

use std::sync::Arc;
use std::task::Poll;

use super::NoRoom;
use crate::backend::{Allocator, Event, Region, Signal};
use crate::error::Error;

/// Holds a region back from its pool until the driver has confirmed it. A tensor that was put there
/// sooner could be lost, when an eviction would have made room.
#[derive(Default)]
pub(super) struct Request(Option<(Region, Arc<Signal>)>);

/// How a request ended that had to be waited for.
pub(super) enum Answer {
    Granted(Region),
    Refused { size: u64, error: Error },
}

impl Request {
    /// Asks for `size` bytes. No earlier request may be open.
    pub fn make(&mut self, allocator: &dyn Allocator, size: u64) -> Result<Region, NoRoom> {
        let region = allocator.allocate(size).map_err(NoRoom::Refused)?;
        let Some(verdict) = region.verdict().cloned() else { return Ok(region) };
        self.0 = Some((region, verdict.clone()));
        Err(NoRoom::Unconfirmed(verdict))
    }

    /// Closes the open request, if there is one. It fails while the driver has not answered.
    pub fn answer(&mut self) -> Result<Option<Answer>, NoRoom> {
        let Some((region, verdict)) = self.0.take() else { return Ok(None) };
        match verdict.status() {
            Poll::Ready(Ok(())) => Ok(Some(Answer::Granted(region))),
            Poll::Ready(Err(error)) => Ok(Some(Answer::Refused { size: region.size(), error })),
            Poll::Pending => {
                self.0 = Some((region, verdict.clone()));
                Err(NoRoom::Unconfirmed(verdict))
            }
        }
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// What the open request takes of the budget.
    pub fn size(&self) -> u64 {
        self.0.as_ref().map_or(0, |(region, _)| region.size())
    }

    pub fn withdraw(&mut self) {
        self.0 = None;
    }
}
