//! Tensors that users have already, and that a computation has yet to queue the writes for.

use std::sync::Arc;

use smallvec::SmallVec;

use super::table::EntryId;
use super::{Storage, Swap};
use crate::error::{Error, ErrorKind};

/// Everyone but its maker waits for these tensors until it is dropped. Unless it is kept, that
/// fails them.
pub(crate) struct Promise {
    swap: Arc<Swap>,
    ids: SmallVec<[EntryId; 4]>,
    failure: Option<Error>,
}

impl Promise {
    pub fn new<'a>(swap: &Arc<Swap>, tensors: impl IntoIterator<Item = &'a Storage>) -> Self {
        let mut ids: SmallVec<[_; 4]> = tensors.into_iter().map(|storage| storage.key.id).collect();
        ids.sort_unstable();
        ids.dedup();
        let mut table = swap.lock();
        ids.iter().for_each(|&id| table.update(id, |entry| entry.promised = true));
        table.promises += 1;
        let failure =
            Some(Error::new(ErrorKind::Backend, "the computation that writes this was cut short"));
        Self { swap: swap.clone(), ids, failure }
    }

    pub fn settle(mut self, failure: Option<Error>) {
        self.failure = failure;
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        let mut table = self.swap.lock();
        for &id in &self.ids {
            let stale = table.update(id, |entry| {
                entry.promised = false;
                entry.failure = Some(self.failure.clone()?);
                Some(entry.outdate())
            });
            table.deferred.garbage.extend(stale.into_iter().flatten());
        }
        table.promises -= 1;
        table.announce_release();
    }
}

impl Swap {
    /// Waits until no computation has steps left to queue.
    pub async fn promises_settled(self: &Arc<Self>) {
        self.wait_until(|table| table.promises == 0).await;
    }
}

impl Storage {
    /// Waits until all writes to this tensor are queued.
    pub async fn promise_settled(&self) {
        self.swap.wait_until(|table| !table[self.key.id].promised).await;
    }
}
