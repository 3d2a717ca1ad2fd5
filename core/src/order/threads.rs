//! Starts and ends the library's own threads.

use std::cell::Cell;
use std::thread::JoinHandle;

use crate::backend::is_in_user_code;
use crate::portable::MaybeSend;

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// `None` if the system has no thread to give.
pub(crate) fn spawn(
    role: &str,
    run: impl FnOnce() + MaybeSend + 'static,
) -> Option<JoinHandle<()>> {
    let builder = std::thread::Builder::new().name(format!("ferry-{role}"));
    let run = move || {
        IS_OURS.set(true);
        run();
    };
    #[cfg(not(target_family = "wasm"))]
    return builder.spawn(run).inspect_err(|e| log::warn!("no {role} thread: {e}")).ok();
    #[cfg(target_family = "wasm")]
    {
        let _ = (builder, run);
        None
    }
}

/// Runs work that one of our threads would, were it not for a simulated device.
pub(crate) fn as_ours<T>(work: impl FnOnce() -> T) -> T {
    let was_ours = IS_OURS.replace(true);
    let made = work();
    IS_OURS.set(was_ours);
    made
}

/// Whether this thread can wait for a device's background work, because it is no part of that.
pub(crate) fn is_outside() -> bool {
    !IS_OURS.get() && !is_in_user_code()
}

/// Waits for threads that were told to end. One of our own threads can come to drop a device, and
/// must not wait for itself or for those that wait for it: it lets them end unobserved.
pub(crate) fn join(threads: impl IntoIterator<Item = JoinHandle<()>>) {
    if is_outside() {
        // A thread that panicked has reported it already.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
