//! The steps that run kernels.

use std::sync::atomic::Ordering;

use tensorferry_core::{Computation, DType, Tensor, Variable};

use super::model::{Item, Model};
use super::step::Action;
use super::{COUNTER_WORDS, SLOTS};
use crate::check::{Verdict, ensure};

const GRID: u32 = 8;
const SLOW_MICROSECONDS: u32 = 150;

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> + '_ {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}

fn bytes_of(words: impl Iterator<Item = u32>) -> Vec<u8> {
    bytemuck::cast_slice(&words.collect::<Vec<_>>()).to_vec()
}

fn plus(bytes: &[u8], amount: u32) -> Vec<u8> {
    bytes_of(words(bytes).map(|word| word.wrapping_add(amount)))
}

impl Model<'_> {
    /// The first slot from `slot` on that kernels can take.
    fn slot_of_words(&self, slot: usize) -> Option<usize> {
        let has_words = |item: &Item| item.tensor.dtype() == DType::U32;
        (slot..slot + SLOTS)
            .map(|at| at % SLOTS)
            .find(|&at| self.slots[at].as_ref().is_some_and(has_words))
    }

    pub(super) async fn launch(&mut self, action: Action, slot: usize, other: usize) -> Verdict {
        let Some((first, second)) = self.slot_of_words(other).zip(self.slot_of_words(slot)) else {
            return Ok(());
        };
        let subject = self.stage.subject;
        let device = self.stage.device;
        let stream = self.random_stream();
        let amount = self.random.u32(..);
        if matches!(action, Action::Donate | Action::Compute) {
            return self.donate(action, first, slot).await;
        }
        let (Some(x), Some(y)) = (&self.slots[first], &self.slots[second]) else { return Ok(()) };
        let (launch, bytes) = if action == Action::SlowLaunch {
            let count = x.bytes.len() as u32 / 4;
            let launch = device.launch(subject.kernel("slow_copy")?).input(&x.tensor);
            (
                launch.output(DType::U32, [count]).scalar(count).scalar(SLOW_MICROSECONDS),
                x.bytes.clone(),
            )
        } else {
            let count = x.bytes.len().min(y.bytes.len()) as u32 / 4;
            let launch = device.launch(subject.kernel("axpy")?).input(&x.tensor).input(&y.tensor);
            let pairs = words(&x.bytes).zip(words(&y.bytes));
            let sums = pairs.map(|(x, y)| amount.wrapping_mul(x).wrapping_add(y));
            (launch.output(DType::U32, [count]).scalar(amount).scalar(count), bytes_of(sums))
        };
        let from_sure = x.is_sure && y.is_sure;
        let made = self.attempts.make(launch.grid(GRID).on(&stream)).await?;
        self.put(slot, made.map(|[output]| output), bytes, from_sure);
        Ok(())
    }

    async fn donate(&mut self, action: Action, donor: usize, slot: usize) -> Verdict {
        let subject = self.stage.subject;
        let device = self.stage.device;
        let stream = self.random_stream();
        let amount = self.random.u32(..);
        let add = subject.kernel("add")?;
        let slow_copy = subject.kernel("slow_copy")?;
        let stays_sure = self.is_sure(action == Action::Donate);
        let Some(item) = &mut self.slots[donor] else { return Ok(()) };
        let count = item.bytes.len() as u32 / 4;
        let made: Option<Option<Tensor>> = if action == Action::Donate {
            let launch = device.launch(add).donate(&mut item.tensor).scalar(amount).scalar(count);
            self.attempts.make(launch.grid(GRID).on(&stream)).await?.map(|[]| None)
        } else {
            // The steps after the first are queued once the run has committed.
            let mut builder = Computation::builder();
            let x = builder.donated();
            builder.step(add, GRID).update(x).scalar(amount).scalar(count);
            let mut step = builder.step(slow_copy, GRID);
            let copy = step.input(x).output(DType::U32, [count]);
            step.scalar(count).scalar(SLOW_MICROSECONDS);
            builder.step(add, GRID).update(copy).scalar(1u32).scalar(count);
            let run = device.run(&builder.build(copy)?).donate(&mut item.tensor).on(&stream);
            self.attempts.make(run).await?.map(|results| results.leaves().next().cloned())
        };
        let Some(result) = made else { return Ok(()) };
        (item.bytes, item.is_sure) = (plus(&item.bytes, amount), item.is_sure && stays_sure);
        let bytes = plus(&item.bytes, 1);
        self.put(slot, result, bytes, false);
        Ok(())
    }

    /// Adds to the variable that all threads share, or checks that no update of it shows in part.
    pub(super) async fn count(&mut self) -> Verdict {
        let stage = self.stage;
        let stream = self.random_stream();
        let amount = self.random.u32(..);
        let Some(counter) = &stage.counter else { return Ok(()) };
        if self.random.u8(..3) > 0 {
            let launch = stage.device.launch(stage.subject.kernel("add")?).update(counter);
            let launch = launch.scalar(amount).scalar(COUNTER_WORDS).grid(GRID).on(&stream);
            if self.attempts.make(launch).await?.is_some() {
                stage.count.fetch_add(amount, Ordering::Relaxed);
            }
        } else if let Some(snapshot) = Variable::read(counter) {
            let values = self.attempts.make(snapshot.to_vec::<u32>()).await?.unwrap_or_default();
            ensure!(values.windows(2).all(|pair| pair[0] == pair[1]));
        }
        Ok(())
    }
}
