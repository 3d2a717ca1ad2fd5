//! Makes room on the device for the request whose turn it is. All of this runs as a task.

use std::sync::Arc;

use super::filling::fill;
use super::holds::Holds;
use super::lock::Mover;
use super::placement::{NoBlock, Placement};
use super::saving::finish_saves;
use super::turn::{Tier, Turn};
use crate::error::Result;
use crate::order::StreamId;
use crate::residency::{Evictor, Outcome, Progress, Request, Table, Topic, Wait};

/// Where free memory lies scattered, this fraction of the request is evicted first, and then twice
/// as much each time.
const FIRST_STEP: u64 = 8;

pub(super) struct Room<'a> {
    mover: &'a Arc<Mover>,
    evictor: Evictor,
    /// Nothing was left to evict, and since then all that was freed has reached the pool.
    is_settled: bool,
    _turn: Turn<'a>,
}

impl<'a> Room<'a> {
    pub async fn take_turn(mover: &'a Arc<Mover>) -> Self {
        let turn = Turn::take(mover, Tier::Device).await;
        Self { mover, evictor: Evictor::default(), is_settled: false, _turn: turn }
    }

    /// Holds with blocks, also for the kept buffers that were displaced. `None` if the request has to
    /// wait outside its turn, or nobody `is_waiting` for it any more.
    pub async fn obtain(
        &mut self,
        request: &mut Request,
        stream: StreamId,
        is_waiting: impl Fn() -> bool,
    ) -> Result<Option<Holds>> {
        let mut step = 0u64;
        while is_waiting() {
            self.mover.link.streams.check_alive()?;
            let attempt = |table: &mut Table, evictor: &mut Evictor| {
                let outcome = request.acquire(table, Some(evictor))?;
                let wait = if let Outcome::Wait(wait) = outcome { Some(wait) } else { None };
                Ok((outcome, wait))
            };
            let mut holds = match self.attempt(attempt).await? {
                Outcome::Ready(holds) => Holds::new(self.mover, holds),
                Outcome::Promised(_) => break,
                _ => continue,
            };
            let Err(NoBlock { size, refusal }) = Placement::new(&mut holds, stream).finish().await
            else {
                return Ok(Some(holds));
            };
            drop(holds);
            step = step.saturating_mul(2).max(size.div_ceil(FIRST_STEP));
            if !self.evict(|table, evictor| request.relieve(table, evictor, step)).await? {
                return Err(request.refuse(&self.mover.lock(), refusal));
            }
        }
        Ok(None)
    }

    /// Takes one step towards more room, with `evict`. After `false`, there is no further one.
    pub async fn evict(
        &mut self,
        evict: impl FnOnce(&mut Table, &mut Evictor) -> Result<Progress>,
    ) -> Result<bool> {
        let attempt = |table: &mut Table, evictor: &mut Evictor| {
            let progress = evict(table, evictor)?;
            Ok((progress, (progress == Progress::Pending).then_some(Wait::Change(Topic::Anything))))
        };
        let is_stuck = self.attempt(attempt).await? == Progress::Stuck;
        if std::mem::replace(&mut self.is_settled, is_stuck) && is_stuck {
            return Ok(false);
        }
        if is_stuck {
            // The last try is from an empty cache, and the driver may have more by now.
            let streams = &self.mover.link.streams;
            self.mover.frees_settled().await;
            while let Some(fence) = self.mover.with_pool(|pool| pool.trim(streams)) {
                streams.wait(fence).await;
            }
            self.mover.with_pool(|pool| pool.forget_refusal());
        }
        Ok(true)
    }

    /// Makes an attempt under the lock. If that says to wait, this waits for the evictions that it
    /// has begun, or else for what it names.
    async fn attempt<T>(
        &mut self,
        attempt: impl FnOnce(&mut Table, &mut Evictor) -> Result<(T, Option<Wait>)>,
    ) -> Result<T> {
        let (made, waiting, saves) = {
            let mut table = self.mover.lock();
            let (made, wait) = attempt(&mut table, &mut self.evictor)?;
            (made, wait.map(|wait| table.subscribe(wait)), table.unlock())
        };
        match waiting {
            Some(waiting) if saves.is_empty() => waiting.end(self.mover).await,
            Some(_) => {
                if let Err(error) = finish_saves(saves).await {
                    self.evictor.note_failure(error.context("could not evict a tensor"));
                }
            }
            None => {}
        }
        Ok(made)
    }

    /// Brings back the kept buffers that were displaced for a request that has not got them.
    pub async fn restore(mut self) {
        if self.evictor.displaced.is_empty() {
            return;
        }
        let upload = self.mover.link.streams.upload;
        let obtained = self.obtain(&mut Request::new([]), upload, || true).await;
        drop(self);
        bring_back(obtained).await;
    }
}

/// Fills the blocks of displaced buffers. Their failure is no fault of the request that moved them.
pub(super) async fn bring_back(obtained: Result<Option<Holds>>) {
    let filled = match obtained {
        Ok(Some(holds)) => fill(holds).await.map(drop),
        other => other.map(drop),
    };
    if let Err(error) = filled {
        log::warn!("tensors that are kept resident come back with their next use: {error}");
    }
}
