//! Random programs under tight budgets, compared with a plain model of each tensor's bytes.
//!
//! They allocate, transfer, launch, donate, lend, swap, attach, wait in callbacks, drop and cancel.
//! The suite runs a few, and a backend can run more, or have a property-testing library generate and
//! shrink them.

mod actions;
mod launches;
mod model;
mod selections;
mod step;

use std::ops::AddAssign;
use std::sync::atomic::{AtomicU32, Ordering};

use fastrand::Rng;
pub use step::Step;
use tensorferry_core::backend::HAS_THREADS;
use tensorferry_core::{Device, Error, ErrorKind, KIB, MIB, Options, Pack, Result, Variable};

use self::model::Model;
use self::step::SLOTS;
use crate::Subject;
use crate::check::{Stop, Verdict, add, all_are, ensure, ensure_eq, filled, slow_copy};

/// The device's budget moves within this.
const BUDGETS: std::ops::RangeInclusive<u64> = MIB..=3 * MIB;
const COUNTER_WORDS: u32 = 5000;

/// Which faults the device has been set up to have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Faults {
    /// Only a lack of room may refuse a step.
    #[default]
    None,
    /// One call may be refused. What a successful step has made stays readable.
    Refusal,
    /// One operation may fail after it was queued. What has been read once stays readable.
    LateFailure,
    /// The device may be lost. Any bytes that are still read are right.
    Loss,
    /// The spill file may be unable to grow. That refuses a step, as a lack of room does.
    FullDisk,
}

/// What became of the operations that a program's steps made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// They succeeded.
    pub done: u64,
    /// They found no room.
    pub refused: u64,
    /// They were dropped unfinished.
    pub cancelled: u64,
    /// They met an expected fault.
    pub failed: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.done += other.done;
        self.refused += other.refused;
        self.cancelled += other.cancelled;
        self.failed += other.failed;
    }
}

/// Steps for one or more threads, which share a device and one variable.
#[derive(Clone, Debug)]
pub struct Program {
    seed: u64,
    threads: Vec<Vec<Step>>,
    faults: Faults,
}

/// What a program's threads share.
struct Stage<'a> {
    subject: &'a Subject,
    device: &'a Device,
    faults: Faults,
    /// Whether it may use threads. A program on one thread can be replayed, and must stay so.
    has_threads: bool,
    /// Threads add to all of its elements, and to `count`.
    counter: Option<Variable>,
    count: AtomicU32,
}

impl Program {
    /// A program with these steps for each thread. `seed` picks the device's options.
    pub fn new(seed: u64, threads: Vec<Vec<Step>>) -> Self {
        Self { seed, threads, faults: Faults::None }
    }

    /// A program of `steps` random steps on each of `threads` threads.
    pub fn random(seed: u64, threads: usize, steps: usize) -> Self {
        let mut random = Rng::with_seed(!seed);
        let mut thread = |_| (0..steps).map(|_| Step::from_seed(random.u64(..))).collect();
        Self::new(seed, (0..threads).map(&mut thread).collect())
    }

    /// Says which errors to accept.
    #[must_use]
    pub fn faults(mut self, faults: Faults) -> Self {
        self.faults = faults;
        self
    }

    /// Opens the subject anew, with tight budgets and the options that the seed picks.
    pub async fn open(&self, subject: &Subject) -> Result<Device> {
        let mut random = Rng::with_seed(self.seed);
        let mut options = Options::new()
            .budget(random.u64(BUDGETS))
            .staging_budget([64 * KIB, 512 * KIB, 8 * MIB][random.usize(..3)])
            .pack(if random.bool() { Pack::On } else { Pack::Off })
            .prefetch(random.u8(..4) > 0)
            .pooling(random.u8(..8) > 0);
        if random.u8(..8) == 0 {
            options = options.pinned_budget(0);
        }
        if HAS_THREADS && random.bool() {
            options = options.host_budget(random.u64(..3 * MIB)).spill_dir(std::env::temp_dir());
        } else if random.u8(..3) == 0 {
            options = options.host_budget(random.u64(MIB..8 * MIB));
        }
        subject.open_with(options).await
    }

    /// Runs it on a device of its own. An error names the first step that differs from the model.
    pub async fn run(&self, subject: &Subject) -> Result<Tally> {
        match self.open(subject).await {
            Ok(device) => self.run_on(subject, &device).await,
            Err(error) if self.faults.explains(&error) => {
                Ok(Tally { failed: 1, ..Tally::default() })
            }
            Err(error) => Err(error),
        }
    }

    /// Runs it on a device that [`open`](Self::open) gave, and checks that it leaves nothing there.
    pub async fn run_on(&self, subject: &Subject, device: &Device) -> Result<Tally> {
        let checked = async {
            let tally = self.perform(subject, device).await?;
            if self.faults != Faults::Loss {
                // The one fault may be yet to come.
                match check_usable(subject, device).await {
                    Err(_) if self.faults != Faults::None => check_usable(subject, device).await?,
                    usable => usable?,
                }
            }
            check_empty(device).await.map(|()| tally)
        };
        checked.await.map_err(|stop| {
            let why = match stop {
                Stop::Failed(why) => why,
                Stop::Unsupported(lack) => lack.into(),
            };
            Error::new(ErrorKind::Backend, format!("program {}: {why}", self.seed))
        })
    }

    async fn perform(&self, subject: &Subject, device: &Device) -> Verdict<Tally> {
        let faults = self.faults;
        let counter = faults.accept(filled(device, COUNTER_WORDS, 0).await)?.map(Variable::new);
        let has_threads = HAS_THREADS && self.threads.len() > 1;
        let stage =
            Stage { subject, device, faults, has_threads, counter, count: AtomicU32::new(0) };
        let mut tally = Tally::default();
        #[cfg(not(target_family = "wasm"))]
        if self.threads.len() > 1 {
            let shared = std::sync::Mutex::new(&mut tally);
            crate::check::on_threads(self.threads.len() as u64, |thread| {
                let own = pollster::block_on(Model::run(&stage, &self.threads[thread as usize]))?;
                **shared.lock().map_err(crate::check::failure)? += own;
                Ok(())
            })?;
        }
        for steps in self.threads.iter().filter(|_| !has_threads) {
            tally += Model::run(&stage, steps).await?;
        }
        if let Some(counter) = stage.counter.as_ref().and_then(Variable::read)
            && let Some(values) = faults.accept(counter.to_vec::<u32>().await)?
        {
            let count = stage.count.load(Ordering::Relaxed);
            ensure_eq!(values.iter().find(|&&value| value != count), None::<&u32>);
        }
        Ok(tally)
    }
}

impl Faults {
    fn explains(self, error: &Error) -> bool {
        match error.kind() {
            _ if error.to_string().contains("panicked") => false,
            ErrorKind::Backend | ErrorKind::OutOfMemory => {
                matches!(self, Self::Refusal | Self::LateFailure)
            }
            ErrorKind::Io => {
                self == Self::FullDisk && error.to_string().contains("could not write")
            }
            kind => kind == ErrorKind::DeviceLost && self == Self::Loss,
        }
    }

    /// `None` for an error that was to be expected.
    #[track_caller]
    fn accept<T>(self, outcome: Result<T>) -> Verdict<Option<T>> {
        match outcome {
            Err(error) if self.explains(&error) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }
}

/// No fault may outlast its operation.
async fn check_usable(subject: &Subject, device: &Device) -> Verdict {
    let mut x = slow_copy(subject, &filled(device, 100, 1).await?, &device.stream()).await?;
    add(subject, &mut x, 2).await?;
    let launch =
        device.launch(subject.kernel("axpy")?).input(&x).input(&x).output(x.dtype(), [100]);
    let [sums] = launch.scalar(2u32).scalar(100u32).await?;
    all_are(&sums, 9).await
}

async fn check_empty(device: &Device) -> Verdict {
    let left = || {
        let stats = device.stats();
        [stats.live, stats.leased, stats.host_live, stats.spilled]
    };
    // Moves that were under way end by themselves. Failures were seen where they mattered.
    for _ in 0..20_000 {
        drop(device.sync_all().await);
        if left() == [0; 4] {
            break;
        } else if HAS_THREADS {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
    ensure!(left() == [0; 4], device.stats());
    ensure!(device.stats().peak_reserved <= *BUDGETS.end(), device.stats());
    Ok(())
}
