//! A device's statistics over time, in named phases.

use std::cell::{Ref, RefCell};

use tensorferry::{Device, Stats};
use web_time::Instant;

#[derive(Clone)]
pub struct Sample {
    pub seconds: f64,
    pub stats: Stats,
}

pub struct Phase {
    pub name: String,
    /// There is at least one. The next phase starts with the last.
    pub samples: Vec<Sample>,
    pub bytes_done: u64,
}

impl Phase {
    pub fn first(&self) -> Sample {
        self.samples[0].clone()
    }

    pub fn last(&self) -> Sample {
        self.samples[self.samples.len() - 1].clone()
    }
}

pub struct Timeline {
    /// What each phase has to go through.
    pub bytes: u64,
    device: Device,
    start: Instant,
    phases: RefCell<Vec<Phase>>,
}

impl Timeline {
    pub fn new(device: &Device, bytes: u64) -> Self {
        Self { bytes, device: device.clone(), start: Instant::now(), phases: RefCell::default() }
    }

    pub fn phases(&self) -> Ref<'_, Vec<Phase>> {
        self.phases.borrow()
    }

    pub fn begin(&self, name: &str) {
        let phase = Phase { name: name.into(), samples: vec![self.sample()], bytes_done: 0 };
        self.phases.borrow_mut().push(phase);
    }

    pub fn sample(&self) -> Sample {
        let sample =
            Sample { seconds: self.start.elapsed().as_secs_f64(), stats: self.device.stats() };
        self.change_phase(|phase| phase.samples.push(sample.clone()));
        sample
    }

    pub fn advance(&self, bytes: u64) {
        self.change_phase(|phase| phase.bytes_done += bytes);
    }

    fn change_phase(&self, change: impl FnOnce(&mut Phase)) {
        self.phases.borrow_mut().last_mut().map(change);
    }
}
