//! The user's code that runs in the middle of a device's work.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use crate::error::{Error, Result, panic_error};

thread_local! {
    static RUNNING: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Runs code of the user's that holds up a stream or a transfer, such as a kernel on the host.
///
/// A panic becomes an error that names `who`. A [`Completion`](crate::Completion) that the code
/// waits for fails, since it could be waiting for the very work that is held up.
pub fn run_user_code<T>(who: &'static str, code: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = RUNNING.replace(Some(who));
    let outcome = catch_unwind(AssertUnwindSafe(code));
    RUNNING.set(outer);
    outcome.unwrap_or_else(|panic| Err(panic_error(who, &*panic)))
}

pub(crate) fn is_in_user_code() -> bool {
    RUNNING.get().is_some()
}

pub(crate) fn check_may_wait() -> Result<()> {
    RUNNING.get().map_or(Ok(()), |who| {
        Err(Error::invalid(format!("{who} holds up a device's work, so it cannot wait for any")))
    })
}

/// A waker that panics has been reported by the panic hook, and must not keep others from waking.
pub(crate) fn wake(waker: Waker) {
    drop(catch_unwind(AssertUnwindSafe(|| waker.wake())));
}
