//! What runs next, as the seed has it.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tensorferry_core::__private::{Background, Scheduler};
use tensorferry_core::backend::{Allocator, Event, Instant, Signal};

use super::accesses::Operation;
use super::allocator::{Poison, StrictAllocator};
use super::latest::Latest;
use super::order::StreamId;
use super::world::{World, lost};
use crate::jobs::Job;

/// The simulated time that one step takes.
const STEP: Duration = Duration::from_micros(100);
/// A stream that nobody waits for falls no further behind than this.
const MAX_BACKLOG: usize = 48;
/// So many polls of background work run at once, as on a real device. So work that blocks them all
/// hangs here too.
const TASK_THREADS: u32 = 2;
/// A transfer's brief wait is in vain about once in this many steps, so that it pauses anywhere.
const STEPS_PER_PAUSE: u32 = 64;

/// Operations, with what they wait for and the event that follows them.
#[derive(Default)]
pub(super) struct Submission {
    pub waits: Vec<Arc<Signal>>,
    jobs: Vec<(Arc<Operation>, Box<dyn Job>)>,
    /// Freed memory that these operations still use.
    pub poisons: Vec<Arc<Poison>>,
    pub done: Arc<Signal>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// The submission that the next signal ends.
    pub open: Submission,
    signalled: VecDeque<Submission>,
    /// While some thread runs a submission, the poisons that came since it began.
    running: Option<Vec<Arc<Poison>>>,
    /// How many submissions have begun, which is the number of the next.
    begun: u64,
    /// The number of the submission that last accesses each byte.
    accessed: Latest,
    /// How likely it is to be picked. Some streams are far slower than others.
    pace: u32,
    losses: u64,
}

impl Queue {
    pub fn push(&mut self, operation: Arc<Operation>, job: Box<dyn Job>) {
        if self.running.is_none() && self.signalled.is_empty() && self.open.jobs.is_empty() {
            self.accessed = Latest::default();
        }
        let number = self.begun + self.signalled.len() as u64;
        operation.accesses.iter().for_each(|access| self.accessed.mark(&access.addresses, number));
        self.open.jobs.push((operation, job));
    }

    /// The poisons of the last submission that accesses `addresses`, unless it has ended.
    fn poisons_of_last_user(&mut self, addresses: &Range<u64>) -> Option<&mut Vec<Arc<Poison>>> {
        let number = self.accessed.within(addresses)?;
        let Some(index) = number.checked_sub(self.begun) else {
            return self.running.as_mut().filter(|_| number + 1 == self.begun);
        };
        Some(&mut self.signalled.get_mut(index as usize).unwrap_or(&mut self.open).poisons)
    }
}

pub(super) struct Schedule {
    random: fastrand::Rng,
    /// Out of 16, how likely work is to go on while nobody waits for it.
    eagerness: u8,
    queues: BTreeMap<StreamId, Queue>,
    streams_made: u64,
    background: Vec<Background>,
    /// How many threads are running something.
    pub running: u32,
    /// How many of those run background work.
    polling: u32,
    start: Instant,
    steps: u32,
    digest: DefaultHasher,
}

enum Next {
    Stream(StreamId, Submission, bool),
    Background(Background),
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            eagerness: random.u8(1..14),
            random,
            queues: BTreeMap::new(),
            streams_made: 0,
            background: Vec::new(),
            running: 0,
            polling: 0,
            start: Instant::now(),
            steps: 0,
            digest: DefaultHasher::new(),
        }
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub fn add_stream(&mut self, losses: u64) -> StreamId {
        let queue = Queue { pace: 1 << self.random.u8(..5), losses, ..Queue::default() };
        self.streams_made += 1;
        self.queues.insert(self.streams_made - 1, queue);
        self.streams_made - 1
    }

    pub fn remove_stream(&mut self, stream: StreamId) -> Option<Queue> {
        self.queues.remove(&stream)
    }

    pub fn queue(&mut self, stream: StreamId) -> &mut Queue {
        self.queues.get_mut(&stream).expect("a stream has a queue until it is dropped")
    }

    pub fn signal(&mut self, stream: StreamId) -> Arc<Signal> {
        let queue = self.queue(stream);
        let submission = std::mem::take(&mut queue.open);
        let done = submission.done.clone();
        queue.signalled.push_back(submission);
        done
    }

    /// Has each stream hold `poison` for as long as it is yet to access `addresses`.
    pub fn delay(&mut self, addresses: &Range<u64>, poison: &Arc<Poison>) {
        for queue in self.queues.values_mut() {
            if let Some(poisons) = queue.poisons_of_last_user(addresses) {
                poisons.push(poison.clone());
            }
        }
    }

    fn wants_to_go_on(&mut self) -> bool {
        self.random.u8(..16) < self.eagerness
            || self.queues.values().any(|queue| queue.signalled.len() > MAX_BACKLOG)
    }

    fn pick(&mut self, losses: u64, with_background: bool) -> Option<Next> {
        let is_ready = |queue: &Queue| {
            let is_free = |next: &Submission| {
                queue.losses != losses || next.waits.iter().all(|event| event.status().is_ready())
            };
            queue.running.is_none() && queue.signalled.front().is_some_and(is_free)
        };
        let ready = || self.queues.iter().filter(|(_, queue)| is_ready(queue));
        let with_background = with_background && self.polling < TASK_THREADS;
        let for_background = if with_background { 4 * self.background.len() as u32 } else { 0 };
        let total = for_background + ready().map(|(_, queue)| queue.pace).sum::<u32>();
        let mut lot = (total > 0).then(|| self.random.u32(..total))?;
        let stream = ready().find_map(|(&stream, queue)| {
            let is_drawn = lot < queue.pace;
            lot = lot.saturating_sub(queue.pace);
            is_drawn.then_some(stream)
        });
        self.running += 1;
        self.steps = self.steps.saturating_add(1);
        stream.hash(&mut self.digest);
        let Some(stream) = stream else {
            self.polling += 1;
            return Some(Next::Background(self.background.swap_remove(lot as usize / 4)));
        };
        let queue = self.queues.get_mut(&stream)?;
        let submission = queue.signalled.pop_front()?;
        for (operation, _) in &submission.jobs {
            log::trace!("running {operation}");
            (operation.number, &operation.what).hash(&mut self.digest);
        }
        queue.begun += 1;
        queue.running = Some(Vec::new());
        Some(Next::Stream(stream, submission, queue.losses != losses))
    }
}

impl World {
    /// Runs one submission or one poll of background work, and says whether there was any.
    fn run_one(&self, with_background: bool) -> bool {
        let mut state = self.lock();
        let losses = state.losses;
        let Some(next) = state.schedule.pick(losses, with_background) else { return false };
        drop(state);
        match next {
            Next::Background(work) => {
                work.run();
                self.lock().schedule.polling -= 1;
            }
            Next::Stream(stream, submission, is_lost) => self.run(stream, submission, is_lost),
        }
        self.lock().schedule.running -= 1;
        true
    }

    fn run(&self, stream: StreamId, submission: Submission, is_lost: bool) {
        let Submission { jobs, poisons, done, .. } = submission;
        let mut outcome = if is_lost { Err(lost()) } else { Ok(()) };
        for (_, job) in jobs {
            outcome = outcome.and_then(|()| job());
        }
        drop(poisons);
        // Nothing that comes later may start before the last poison is written.
        loop {
            let mut state = self.lock();
            let queue = state.schedule.queue(stream);
            let late = queue.running.as_mut().map(std::mem::take);
            if late.as_ref().is_none_or(Vec::is_empty) {
                queue.running = None;
                break;
            }
            drop(state);
            drop(late);
        }
        done.finish(outcome);
    }

    pub fn run_until_idle(&self) {
        while self.run_one(true) {}
    }

    pub fn run_streams_until(&self, event: &Signal) {
        while event.status().is_pending() {
            if !self.run_one(false) {
                wait_for_others();
            }
        }
    }
}

/// What is waited for is in another thread's hands, or behind a gate.
fn wait_for_others() {
    std::thread::sleep(Duration::from_micros(20));
}

impl Scheduler for World {
    fn defer(&self, work: Background) {
        self.lock().schedule.background.push(work);
    }

    fn drift(&self) {
        let wants_to_go_on = || self.lock().schedule.wants_to_go_on();
        let mut left = 4 * MAX_BACKLOG;
        while left > 0 && wants_to_go_on() && self.run_one(true) {
            left -= 1;
        }
    }

    fn step(&self) {
        if !self.run_one(true) {
            let mut state = self.lock();
            state.schedule.steps = state.schedule.steps.saturating_add(1);
            drop(state);
            wait_for_others();
        }
    }

    fn hurry(&self, event: &Arc<dyn Event>) {
        let goes_on = || self.lock().schedule.random.u32(..STEPS_PER_PAUSE) > 0;
        while event.status().is_pending() && goes_on() && self.run_one(false) {}
    }

    fn ordinary_memory(self: Arc<Self>) -> Arc<dyn Allocator> {
        Arc::new(StrictAllocator { world: self, kind: None, losses: 0 })
    }

    fn now(&self) -> Instant {
        let schedule = &self.lock().schedule;
        schedule.start + STEP * schedule.steps
    }
}
