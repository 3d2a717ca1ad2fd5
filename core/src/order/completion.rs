use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::{Tasks, TasksOwner};
use crate::error::{Error, Result};
use crate::portable::{BoxFuture, MaybeSend};

/// An operation that may have to wait. Await it on any executor, block on it with
/// [`wait`](Self::wait), or hand it a callback with [`on_done`](Self::on_done).
///
/// Swaps, hints, changes of budget and copies between devices start at once, and finish even if their
/// completion is dropped. Everything else starts when it is first polled, and stops when it is
/// dropped. Dropping or forgetting a completion is
/// always sound: memory that it borrows for `'a` is only touched during a poll.
#[must_use = "await it, or call `wait` or `on_done`"]
pub struct Completion<'a, T> {
    future: Option<BoxFuture<'a, Result<T>>>,
    tasks: Tasks,
}

impl<'a, T> Completion<'a, T> {
    /// Wraps a future, so that an operation built from others has `wait` and `on_done` too.
    pub fn new(future: impl Future<Output = Result<T>> + MaybeSend + 'a) -> Self {
        // With their owner gone, these executors have threads only while they have tasks.
        Self::on(&TasksOwner::new().0, future)
    }

    pub(crate) fn on(
        tasks: &Tasks,
        future: impl Future<Output = Result<T>> + MaybeSend + 'a,
    ) -> Self {
        Self { future: Some(Box::pin(future)), tasks: tasks.clone() }
    }

    /// Changes the result, if there is one.
    pub fn map<U>(self, change: impl FnOnce(T) -> U + MaybeSend + 'a) -> Completion<'a, U>
    where
        T: 'a,
    {
        Completion::on(&self.tasks.clone(), async move { self.await.map(change) })
    }

    /// Names the operation. The label stands in front of its error, and in the log at debug level.
    pub fn label(self, label: impl Into<String>) -> Self
    where
        T: MaybeSend + 'a,
    {
        let label = label.into();
        Self::on(&self.tasks.clone(), async move {
            log::debug!("{label}: waiting");
            let outcome = self.await.map_err(|error| error.context(&label));
            match &outcome {
                Ok(_) => log::debug!("{label}: done"),
                Err(error) => log::debug!("{error}"),
            }
            outcome
        })
    }

    /// Blocks this thread until the result is there. A browser cannot block, so it lacks this.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(self) -> Result<T> {
        pollster::block_on(self)
    }
}

impl<T: MaybeSend + 'static> Completion<'static, T> {
    /// Lets the operation run in the background, and calls `callback` exactly once with its result.
    ///
    /// A device's callbacks run one at a time, on a thread of their own. They may call back into
    /// the library, and may block.
    pub fn on_done(self, callback: impl FnOnce(Result<T>) + MaybeSend + 'static) {
        self.tasks.clone().spawn_then(self, callback);
    }
}

impl<T> Future for Completion<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let Some(future) = &mut self.future else {
            return Poll::Ready(Err(Error::invalid("this completion has ended already")));
        };
        let result = ready!(future.as_mut().poll(cx));
        self.future = None;
        Poll::Ready(result)
    }
}

impl<T> fmt::Debug for Completion<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
