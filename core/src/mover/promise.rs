//! Work that others can count on to end by itself.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::lock::Mover;
use super::storage::Storage;
use crate::error::{Error, ErrorKind};
use crate::order::{Commitment, Completion};
use crate::portable::MaybeSend;
use crate::residency::{Key, Table, Topic, Wait};

/// Tensors that users have already, and that a computation has yet to queue the writes for. Everyone
/// but its maker waits for them until this is dropped. Unless it is settled, that fails them.
pub(crate) struct Promise {
    mover: Arc<Mover>,
    keys: SmallVec<[Key; 4]>,
    failure: Option<Error>,
}

impl Promise {
    pub fn new<'a>(mover: &Arc<Mover>, tensors: impl IntoIterator<Item = &'a Storage>) -> Self {
        let mut keys: SmallVec<[_; 4]> = tensors.into_iter().map(|storage| storage.key).collect();
        keys.sort_unstable();
        keys.dedup();
        let mut table = mover.lock();
        keys.iter().for_each(|&key| table.update(key, |buffer, _| buffer.promise()));
        table.count_promise(true);
        let failure =
            Error::new(ErrorKind::Backend, "the computation that writes this was cut short");
        Self { mover: mover.clone(), keys, failure: Some(failure) }
    }

    pub fn settle(mut self, failure: Option<Error>) {
        self.failure = failure;
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        let mut table = self.mover.lock();
        for &key in &self.keys {
            table.update(key, |buffer, effects| {
                buffer.settle_promise(self.failure.clone(), effects)
            });
        }
        table.count_promise(false);
    }
}

/// An operation, such as a save, that lets go of tensors as it runs. While it is sure to go on, a
/// request that finds the host full waits.
struct Releaser(Mutex<(Vec<Arc<Mover>>, bool)>);

impl Commitment for Releaser {
    fn set_running(&self, is_running: bool) -> bool {
        let (movers, was_running) = &mut *self.0.lock();
        if *was_running != is_running {
            movers.iter().for_each(|mover| mover.lock().count_releaser(is_running));
        }
        std::mem::replace(was_running, is_running)
    }
}

/// Makes `operation` a releaser on these devices until it ends.
pub(crate) fn releasing<'a, T: MaybeSend + 'a>(
    movers: Vec<Arc<Mover>>,
    operation: Completion<'a, T>,
) -> Completion<'a, T> {
    let releaser = Arc::new(Releaser(Mutex::new((movers, false))));
    let running = scopeguard::guard(releaser.clone(), |releaser| {
        releaser.set_running(false);
        let movers = std::mem::take(&mut releaser.0.lock().0);
        drop(movers);
    });
    Completion::new(async move {
        let _running = running;
        operation.await
    })
    .with(Some(releaser))
}

/// Waits until no computation has steps left to queue.
pub(crate) async fn promises_settled(mover: &Arc<Mover>) {
    wait_while(mover, Topic::Promises, Table::has_promises).await;
}

/// Waits for the write-backs that the policy has begun, which nobody else does.
pub(crate) async fn write_backs_settled(mover: &Arc<Mover>) {
    wait_while(mover, Topic::Anything, Table::is_writing_back).await;
}

async fn wait_while(mover: &Arc<Mover>, topic: Topic, holds: fn(&Table) -> bool) {
    mover.persist(|table| if holds(table) { Err(Wait::Change(topic)) } else { Ok(()) }).await;
}
