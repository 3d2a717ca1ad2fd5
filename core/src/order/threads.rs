//! Starts and ends the library's own threads.

use std::cell::Cell;
use std::thread::JoinHandle;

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

/// Waits for threads that were told to end. One of our own threads can come to drop a device, and
/// must not wait for itself or for those that wait for it: it lets them end unobserved.
pub(crate) fn join(threads: impl IntoIterator<Item = JoinHandle<()>>) {
    if !IS_OURS.get() {
        // A thread that panicked has reported it already.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
