//! Waits without the GIL, and answers signals meanwhile.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tensorferry::Completion;

use crate::capsule;
use crate::errors::OrRaise;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// If a signal's handler raises, the completion is dropped, which is always sound.
pub fn wait<T: Send>(py: Python<'_>, mut completion: Completion<'_, T>) -> PyResult<T> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        let polled = py.detach(|| {
            let deadline = Instant::now() + SIGNAL_INTERVAL;
            loop {
                let polled = Pin::new(&mut completion).poll(&mut Context::from_waker(&waker));
                match deadline.checked_duration_since(Instant::now()) {
                    Some(left) if polled.is_pending() => thread::park_timeout(left),
                    _ => return polled,
                }
            }
        });
        capsule::release_imports(py);
        match polled {
            Poll::Ready(result) => return result.or_raise(),
            Poll::Pending => py.check_signals()?,
        }
    }
}

/// The same for work that blocks, as a download does. After a signal, it is left to end by itself.
pub fn wait_for_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> tensorferry::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (alive, mut ended) = mpsc::channel::<()>();
    let worker = thread::Builder::new().spawn(move || {
        let _alive = alive;
        work()
    })?;
    loop {
        let ended = &mut ended;
        if py.detach(move || ended.recv_timeout(SIGNAL_INTERVAL)) != Err(RecvTimeoutError::Timeout)
        {
            return worker.join().unwrap_or_else(|panic| resume_unwind(panic)).or_raise();
        }
        py.check_signals()?;
    }
}
