//! Tells an operation whether others can count on it to run to its end.
//!
//! A future that is awaited may never be polled again. One that is given to `wait` or `on_done` is
//! sure to go on, except while a closure of the user's inside it waits for something else.

use std::cell::RefCell;
use std::sync::Arc;

use crate::portable::{MaybeSend, MaybeSync};

pub(crate) trait Commitment: MaybeSend + MaybeSync {
    /// Returns what it was before.
    fn set_running(&self, is_running: bool) -> bool;
}

thread_local! {
    static POLLED: RefCell<Option<Arc<dyn Commitment>>> = const { RefCell::new(None) };
}

/// Runs a `poll` of the operation that has this commitment.
pub(super) fn polling<T>(commitment: &Option<Arc<dyn Commitment>>, poll: impl FnOnce() -> T) -> T {
    let Some(commitment) = commitment else { return poll() };
    let _outer = scopeguard::guard(POLLED.replace(Some(commitment.clone())), |it| POLLED.set(it));
    poll()
}

/// Runs `wait`. If that is inside the poll of an operation, nobody counts on this one meanwhile.
#[cfg(not(target_family = "wasm"))]
pub(super) fn suspending<T>(wait: impl FnOnce() -> T) -> T {
    let polled = POLLED.try_with(|polled| polled.borrow().clone());
    let Ok(Some(polled)) = polled else { return wait() };
    let _resume = scopeguard::guard(polled.set_running(false), |was| _ = polled.set_running(was));
    wait()
}
