//! The threads that requests run on, so that callers need no tokio runtime and may be inside one.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_lite::future::block_on;
use tensorferry_core::__private::Process;
use tokio::task::AbortHandle;
use tokio::task::coop::unconstrained;

use crate::formats::io_failed;
use crate::{Error, ErrorKind, Result};

/// A thread decrypts, or receives and writes, about a gigabyte a second.
const MAX_THREADS: usize = 16;

/// Its threads end with its last handle.
#[derive(Clone)]
pub(super) struct Runtime(Arc<Threads>);

struct Threads {
    /// `None` only while it is dropped.
    tokio: Option<tokio::runtime::Runtime>,
    process: Process,
}

impl Runtime {
    pub fn new() -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(cores.min(MAX_THREADS)).thread_name("ferry-net").enable_all();
        let tokio = Some(builder.build().map_err(io_failed)?);
        Ok(Self(Arc::new(Threads { tokio, process: Process::current() })))
    }

    /// Starts `work` now. Dropping the result stops it.
    pub fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F> {
        let tokio = self.0.tokio.as_ref().filter(|_| self.0.process.is_current());
        let task = tokio.map(|tokio| tokio.spawn(work));
        let stop = task.as_ref().map(|task| Stop(task.abort_handle(), self.clone()));
        async move {
            let (task, stop) = task.zip(stop).ok_or_else(inherited)?;
            // A caller that blocks a tokio thread would never be woken once its budget is spent.
            let mut task = pin!(unconstrained(task));
            let ended = poll_fn(|cx| match stop.1.0.process.is_current() {
                true => task.as_mut().poll(cx).map(Some),
                false => Poll::Ready(None),
            });
            let outcome = ended.await.ok_or_else(inherited)?;
            outcome.map_err(|error| Error::new(ErrorKind::Io, format!("a request's {error}")))?
        }
    }

    pub fn wait<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        block_on(self.run(work))
    }
}

fn inherited() -> Error {
    let message =
        "its connections belong to the process that this one was forked from: open it again here";
    Error::new(ErrorKind::Unavailable, message)
}

struct Stop(AbortHandle, Runtime);

impl Drop for Stop {
    fn drop(&mut self) {
        if self.1.0.process.is_current() {
            self.0.abort();
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        match self.tokio.take() {
            // Waiting for the threads would panic inside another runtime.
            Some(tokio) if self.process.is_current() => tokio.shutdown_background(),
            inherited => std::mem::forget(inherited),
        }
    }
}
