//! One thread's tensors, each with the bytes that it must have.

use std::future::IntoFuture;
use std::ops::Range;

use fastrand::Rng;
use futures_lite::future::poll_once;
use tensorferry_core::{
    Completion, ComputeStream, DType, Device, ErrorKind, HostTensor, KIB, Lease, Result, Tensor,
    TensorMut,
};

use super::step::SLOTS;
use super::{Faults, Stage, Step, Tally};
use crate::check::{Verdict, blaming, failure, same_bytes};

#[derive(Clone)]
pub(super) struct Item {
    pub tensor: Tensor,
    pub bytes: Vec<u8>,
    /// Whether it is known to hold a value. Otherwise the work that writes it may yet fail.
    pub is_sure: bool,
}

/// Makes the operations of one step, and counts what becomes of them.
pub(super) struct Attempts {
    faults: Faults,
    cancelled_after: Option<u8>,
    tally: Tally,
}

impl Attempts {
    /// `None` if it was cancelled, or refused for an acceptable reason.
    pub async fn make<'a, T>(
        &mut self,
        operation: impl IntoFuture<IntoFuture = Completion<'a, T>>,
    ) -> Verdict<Option<T>> {
        let mut completion = operation.into_future();
        let Some(polls) = self.cancelled_after else { return self.judge(completion.await) };
        for _ in 0..polls {
            if let Some(outcome) = poll_once(&mut completion).await {
                return self.judge(outcome);
            }
        }
        self.tally.cancelled += 1;
        Ok(None)
    }

    pub fn judge<T>(&mut self, outcome: Result<T>) -> Verdict<Option<T>> {
        match &outcome {
            Ok(_) => self.tally.done += 1,
            Err(error) if matches!(error.kind(), ErrorKind::FullNow | ErrorKind::NeverFits) => {
                self.tally.refused += 1;
            }
            Err(error) if self.faults.explains(error) => self.tally.failed += 1,
            Err(error) => return Err(failure(format!("{error:?}"))),
        }
        Ok(outcome.ok())
    }
}

pub(super) struct Model<'a> {
    pub stage: &'a Stage<'a>,
    pub attempts: Attempts,
    pub random: Rng,
    pub slots: [Option<Item>; SLOTS],
    pub leases: [Option<Lease>; 2],
    pub host: Option<(HostTensor, Vec<u8>)>,
    pub streams: Vec<ComputeStream>,
    pub twin: Option<Device>,
}

impl<'a> Model<'a> {
    pub async fn run(stage: &'a Stage<'a>, steps: &[Step]) -> Verdict<Tally> {
        let device = stage.device;
        let faults = stage.faults;
        let second_stream = faults.accept(device.create_stream())?;
        let mut model = Self {
            stage,
            attempts: Attempts { faults, cancelled_after: None, tally: Tally::default() },
            random: Rng::with_seed(0),
            slots: Default::default(),
            leases: Default::default(),
            host: None,
            streams: [device.stream()].into_iter().chain(second_stream).collect(),
            twin: None,
        };
        for (index, step) in steps.iter().enumerate() {
            model.random.seed(step.seed);
            model.attempts.cancelled_after = step.cancelled_after;
            let verdict = Box::pin(model.perform(step)).await;
            blaming(format_args!("step {index}, {step:?}"), verdict)?;
        }
        for slot in 0..SLOTS {
            let verdict = model.verify(slot, 0..0).await;
            blaming(format_args!("slot {slot}, at the end"), verdict)?;
        }
        Ok(model.attempts.tally)
    }

    /// Compares a slot with its tensor, except within `unspecified`, which it learns. A tensor that
    /// has failed is dropped, if it may have.
    pub async fn verify(&mut self, slot: usize, unspecified: Range<usize>) -> Verdict {
        let Some(item) = &mut self.slots[slot] else { return Ok(()) };
        let faults = self.stage.faults;
        let read = match item.tensor.to_bytes().await {
            // The one fault may have hit this very read.
            Err(error) if faults.explains(&error) => item.tensor.to_bytes().await,
            read => read,
        };
        match read {
            Ok(bytes) => {
                item.bytes[unspecified.clone()].copy_from_slice(&bytes[unspecified]);
                item.is_sure = true;
                same_bytes(&bytes, &item.bytes)
            }
            Err(error) if item.is_sure && faults != Faults::Loss => {
                Err(failure(format!("{:?} is lost: {error:?}", item.tensor)))
            }
            failed => self.attempts.judge(failed).map(|_| self.slots[slot] = None),
        }
    }

    /// Whether a tensor that a step has just written is sure, if all that it read is.
    pub fn is_sure(&self, inputs_are_sure: bool) -> bool {
        inputs_are_sure && self.stage.faults != Faults::LateFailure
    }

    pub fn put(&mut self, slot: usize, tensor: Option<Tensor>, bytes: Vec<u8>, from_sure: bool) {
        if let Some(tensor) = tensor {
            self.slots[slot] = Some(Item { tensor, bytes, is_sure: self.is_sure(from_sure) });
        }
    }

    /// Takes a slot's tensor out to write it, as a copy if it has other handles.
    pub async fn take_writable(
        &mut self,
        slot: usize,
    ) -> Verdict<Option<(TensorMut, Vec<u8>, bool)>> {
        let Some(Item { tensor, bytes, is_sure }) = self.slots[slot].take() else {
            return Ok(None);
        };
        let tensor = match tensor.try_into_mut() {
            Ok(sole) => return Ok(Some((sole, bytes, is_sure))),
            Err(shared) => shared,
        };
        match self.attempts.make(tensor.copy()).await? {
            Some(copy) => return Ok(Some((copy, bytes, self.is_sure(is_sure)))),
            None => self.slots[slot] = Some(Item { tensor, bytes, is_sure }),
        }
        Ok(None)
    }

    /// Mostly words, for kernels. A few are larger than the budget, and half of them would pack.
    pub fn random_value(&mut self, largest: Option<u64>) -> (DType, u64, Vec<u8>) {
        let dtype =
            [DType::U8, DType::BF16, DType::U32, DType::U32, DType::U32][self.random.usize(..5)];
        let largest = largest.unwrap_or(match self.random.u8(..40) {
            0 => 2000 * KIB,
            1 => 8,
            2..10 => 4 * KIB,
            _ => 400 * KIB,
        });
        let width = dtype.bits() / 8;
        let count = self.random.u64(..largest) / width;
        (dtype, count, self.random_bytes((count * width) as usize))
    }

    pub fn random_bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let filled = if self.random.bool() { len } else { len / 3 };
        self.random.fill(&mut bytes[..filled]);
        bytes
    }

    pub fn random_range(&mut self, len: usize) -> Range<usize> {
        if self.random.u8(..4) == 0 {
            return 0..len;
        }
        let start = self.random.usize(..=len);
        start..self.random.usize(start..=len)
    }

    pub fn random_stream(&mut self) -> ComputeStream {
        self.streams[self.random.usize(..self.streams.len())].clone()
    }
}
