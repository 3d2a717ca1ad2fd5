//! Runs the work that goes on while the user does not poll: swaps, evictions and callbacks.

use std::collections::VecDeque;
use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::JoinHandle;

use async_task::Runnable;
use futures_lite::FutureExt;
use parking_lot::{Condvar, Mutex};

use super::{Completion, threads};
use crate::backend::simulation::{Background, Scheduler};
use crate::backend::wake;
use crate::error::{Result, panic_error};
use crate::portable::MaybeSend;

/// A device's two executors. Callbacks have their own, so one that blocks holds up no transfer.
#[derive(Clone)]
pub(crate) struct Tasks(Arc<Executors>);

struct Executors {
    transfers: Arc<Executor>,
    callbacks: Arc<Executor>,
    scheduler: Option<Arc<dyn Scheduler>>,
}

impl Tasks {
    pub(super) fn scheduler(&self) -> Option<&dyn Scheduler> {
        self.0.scheduler.as_deref()
    }

    /// Starts `future` now. It runs to its end, whatever becomes of the handle.
    pub fn spawn<T: MaybeSend + 'static>(
        &self,
        future: impl Future<Output = Result<T>> + MaybeSend + 'static,
    ) -> Task<Result<T>> {
        self.0.transfers.spawn(catching("a background transfer", future))
    }

    /// Runs `future` to its end, and then `callback` with its result.
    pub fn spawn_then<T: MaybeSend + 'static>(
        &self,
        future: impl Future<Output = Result<T>> + MaybeSend + 'static,
        callback: impl FnOnce(Result<T>) + MaybeSend + 'static,
    ) {
        // As a completion, waiting for it advances a simulated device.
        let task = Completion::on(self, self.spawn(future));
        // A panic in the callback is the user's, and the panic hook has reported it.
        self.0.callbacks.spawn(catching("a callback", async move {
            callback(task.await);
            Ok(())
        }));
    }

    /// Drops a value of the user's once `future` has ended. Its destructor may block, so that is not
    /// left to a thread that transfers need, or that closing waits for.
    pub fn drop_after(
        &self,
        future: impl Future<Output = ()> + MaybeSend + 'static,
        value: impl MaybeSend + 'static,
    ) {
        if self.scheduler().is_some() {
            return drop(self.spawn(async move {
                future.await;
                drop(value);
                Ok(())
            }));
        }
        let waiting = async move {
            future.await;
            Ok(())
        };
        self.spawn_then(waiting, move |_| drop(value));
    }
}

/// Turns a panic into an error that names `who`.
pub(crate) async fn catching<T>(who: &str, future: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = AssertUnwindSafe(future).catch_unwind().await;
    outcome.unwrap_or_else(|panic| Err(panic_error(who, &*panic)))
}

/// On drop, lets every task finish and ends the threads.
pub(crate) struct TasksOwner(pub Tasks);

impl TasksOwner {
    /// With a scheduler, transfers have no threads.
    pub fn new(scheduler: Option<Arc<dyn Scheduler>>) -> Self {
        // Two, so that one direction's staged copy does not hold up the other's.
        let transfers = Executor::new("task", 2, scheduler.clone());
        let callbacks = Executor::new("callback", 1, None);
        Self(Tasks(Arc::new(Executors { transfers, callbacks, scheduler })))
    }
}

impl Drop for TasksOwner {
    fn drop(&mut self) {
        let transfers = &self.0.0.transfers;
        threads::join(transfers.close());
        if let Some(scheduler) = self.0.scheduler().filter(|_| threads::is_outside()) {
            while transfers.state.lock().unfinished > 0 {
                scheduler.step();
            }
        }
        // A callback may wait for the very thread that closes the device, so it is not waited for.
        let callbacks = &self.0.0.callbacks;
        let threads = callbacks.close();
        if callbacks.state.lock().unfinished == 0 {
            threads::join(threads);
        }
    }
}

/// The result of a spawned future.
pub(crate) struct Task<T>(Option<async_task::Task<T>>);

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let waker = Waker::from(Arc::new(Guarded(cx.waker().clone())));
        self.0.as_mut().map_or(Poll::Pending, |task| task.poll(&mut Context::from_waker(&waker)))
    }
}

/// async-task aborts the process if a waker panics.
struct Guarded(Waker);

impl Wake for Guarded {
    fn wake(self: Arc<Self>) {
        wake(self.0.clone());
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some(task) = self.0.take() {
            task.detach();
        }
    }
}

struct Executor {
    role: &'static str,
    max_threads: usize,
    scheduler: Option<Arc<dyn Scheduler>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    runnable: VecDeque<Runnable>,
    unfinished: usize,
    running_threads: usize,
    idle_threads: usize,
    handles: Vec<JoinHandle<()>>,
    closed: bool,
}

impl Executor {
    fn new(
        role: &'static str,
        max_threads: usize,
        scheduler: Option<Arc<dyn Scheduler>>,
    ) -> Arc<Self> {
        let (state, changed) = (Mutex::default(), Condvar::new());
        Arc::new(Self { role, max_threads, scheduler, state, changed })
    }

    fn spawn<T: MaybeSend + 'static>(
        self: &Arc<Self>,
        future: impl Future<Output = T> + MaybeSend + 'static,
    ) -> Task<T> {
        self.state.lock().unfinished += 1;
        let (counter, executor) = (self.clone(), self.clone());
        let counted = async move {
            let output = future.await;
            counter.state.lock().unfinished -= 1;
            output
        };
        let schedule = move |runnable| executor.schedule(runnable);
        #[cfg(not(target_family = "wasm"))]
        let (runnable, task) = async_task::spawn(counted, schedule);
        #[cfg(target_family = "wasm")]
        let (runnable, task) = async_task::spawn_local(counted, schedule);
        runnable.schedule();
        Task(Some(task))
    }

    fn schedule(self: &Arc<Self>, runnable: Runnable) {
        if let Some(scheduler) = &self.scheduler {
            return scheduler
                .defer(Background(Box::new(|| _ = threads::as_ours(|| runnable.run()))));
        }
        let mut state = self.state.lock();
        state.runnable.push_back(runnable);
        if state.runnable.len() > state.idle_threads && state.running_threads < self.max_threads {
            let executor = self.clone();
            if let Some(thread) = threads::spawn(self.role, move || executor.run()) {
                state.running_threads += 1;
                state.handles.push(thread);
            }
        }
        if state.running_threads > 0 {
            self.changed.notify_one();
        } else if let Some(runnable) = state.runnable.pop_back() {
            drop(state);
            run_without_a_thread(runnable);
        }
    }

    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(runnable) = state.runnable.pop_front() {
                parking_lot::MutexGuard::unlocked(&mut state, || runnable.run());
            } else if state.closed && state.unfinished == 0 {
                state.running_threads -= 1;
                self.changed.notify_all();
                return;
            } else {
                state.idle_threads += 1;
                self.changed.wait(&mut state);
                state.idle_threads -= 1;
            }
        }
    }

    /// Tells the threads to end once no task is left.
    fn close(&self) -> Vec<JoinHandle<()>> {
        let mut state = self.state.lock();
        state.closed = true;
        self.changed.notify_all();
        std::mem::take(&mut state.handles)
    }
}

fn run_without_a_thread(runnable: Runnable) {
    #[cfg(target_family = "wasm")]
    wasm_bindgen_futures::spawn_local(async move {
        runnable.run();
    });
    #[cfg(not(target_family = "wasm"))]
    runnable.run();
}
