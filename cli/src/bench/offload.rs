//! The rows that loop over four times the budget, with a kernel on each tensor.

use tensorferry::backend::Span;
use tensorferry::{
    ByteSize, ComputeStream, DType, Device, DeviceKind, Kernel, Readable, Result, Tensor, TensorMut,
};

use super::kernels::{WORDS, churn, churned};
use super::raw::{Way, copy_into, pinned_copy};
use super::row::{Row, Time, sample_warm, time, timed};
use super::swapping::Set;
use super::{Bench, data, ensure};

const TENSORS: u64 = 8 * Bench::TENSORS;
/// So many fit the budget.
const ROOM: u64 = 2 * Bench::TENSORS;
/// The plain way is slow, so it does one in this many of a pass's steps.
const PLAIN_SHARE: u64 = 8;
/// Busy kernels take this many times as long as the link does for what exceeds the budget.
const BUSY: f64 = 1.25;

/// What is done to each tensor.
struct Step {
    kernel: Kernel,
    scalars: Vec<u32>,
    grid: u32,
    /// How often it churns the tensor's first words, of which its output is made.
    rounds: u32,
}

impl Step {
    fn run(&self, device: &Device, tensor: &impl Readable) -> Result<Tensor> {
        let launch = device.launch(&self.kernel).input(tensor).output(DType::U32, [WORDS]);
        let launch = self.scalars.iter().fold(launch, |launch, &scalar| launch.scalar(scalar));
        launch.grid(self.grid).wait().map(|[output]| output)
    }

    /// The time of `count` steps on one tensor.
    fn alone(&self, tensor: &Tensor, count: u64) -> Result<Time> {
        time(|| {
            (0..count).try_for_each(|_| self.run(tensor.device(), tensor).map(drop))?;
            tensor.device().sync_all().wait()
        })
    }
}

/// Its kernels wait on one multiprocessor, for as long as the transfers take. Its tensors do not shrink.
pub fn offload_pass(bench: &Bench) -> Result<Row> {
    passes(bench, data::random_bits(bench.tensor_size()), DType::U32, |_, seconds| {
        let scalars = vec![WORDS, (seconds * 1e6) as u32];
        Ok(Step { kernel: bench.kernel("slow_copy")?, scalars, grid: 1, rounds: 0 })
    })
}

/// Its kernels fill the card and outlast the transfers. Its tensors are weights, which can be packed.
pub fn offload_busy(bench: &Bench) -> Result<Row> {
    // On the largest cards, that is 15 waves of blocks.
    let grid = if bench.device.info().kind() == DeviceKind::Software { 1 } else { 16_384 };
    let kernel = churn();
    let step = |rounds| Step { kernel: kernel.clone(), scalars: vec![rounds], grid, rounds };
    passes(bench, bench.weights()?.0, DType::BF16, |resident, seconds| {
        let mut rounds = 64;
        for _ in 0..4 {
            let [taken] = sample_warm(1, || Ok([step(rounds).alone(resident, 8)?.seconds / 8.0]))?;
            // Mesa's software adapters end a longer loop early.
            rounds = (f64::from(rounds) * BUSY * seconds / taken.median()).clamp(1.0, 6e4) as u32;
        }
        Ok(step(rounds))
    })
}

/// `step` gets a resident tensor, and each step's share of the link's seconds.
fn passes(
    bench: &Bench,
    mut bytes: Vec<u8>,
    dtype: DType,
    step: impl FnOnce(&Tensor, f64) -> Result<Step>,
) -> Result<Row> {
    let size = bench.tensor_size();
    let [total, budget] = [TENSORS * size, ROOM * size];
    let device = bench.open(budget)?;
    let roomy = bench.open(6 * size)?;
    let resident = roomy.upload_bytes(&bytes, DType::U32, [size / 4]).wait()?;
    let mut expert = Expert::new(&roomy, &bytes)?;
    let set = Set::load(&device, bytes.clone(), dtype, TENSORS)?;

    let transfers = || bench.link_time(Way::Up, total - budget);
    let [link] = sample_warm(3, || Ok([transfers()?.seconds]))?;
    let step = step(&resident, link.median() / TENSORS as f64)?;
    let of_resident = vec![churned(&bytes, step.rounds); TENSORS as usize];
    let numbered = |number| {
        bytes[0] = number as u8;
        churned(&bytes, step.rounds)
    };
    let of_set: Vec<_> = (0..TENSORS).map(numbered).collect();

    let mut crossed = 0;
    let mut pass = || {
        let before = Way::Up.bytes(&device);
        let steps = || set.tensors.iter().map(|tensor| step.run(&device, tensor)).collect();
        let taken = checked(&device, &of_set, steps)?;
        crossed = Way::Up.bytes(&device) - before;
        let least = (total - budget) / if dtype == DType::BF16 { 2 } else { 1 };
        ensure(crossed >= least, format!("only {crossed} bytes crossed the link")).map(|()| taken)
    };
    let first = [pass()?, pass()?, pass()?].map(|taken| format!("{:.3}", taken.seconds));
    let [ours, plain, by_expert, kernels, transfers] = sample_warm(bench.rounds, || {
        let plain_step = |_| {
            bench.raw.plain_part(&[Way::Up], size)?;
            step.run(&roomy, &resident)?.ready().wait()
        };
        let plain = time(|| (0..TENSORS / PLAIN_SHARE).try_for_each(plain_step))?;
        let by_expert = checked(&roomy, &of_resident, || expert.pass(&step, &resident))?;
        let kernels = step.alone(&resident, TENSORS)?;
        Ok([pass()?, plain * PLAIN_SHARE as f64, by_expert, kernels, transfers()?])
    })?;
    set.verify()?;
    let [kernels, transfers] = [kernels.median(), transfers.median()];
    let work = format!(
        "{} under {}, {} on the link; kernels {:.3} s, link {:.3} s, first passes {} s",
        ByteSize(total),
        ByteSize(budget),
        ByteSize(crossed),
        kernels.seconds,
        transfers.seconds,
        first.join(" "),
    );
    let limit = if kernels > transfers { kernels } else { transfers };
    let row = Row::of_rates(total, &ours, plain.median(), limit, work);
    Ok(Row { expert: Some(by_expert.median().rate(total)), ..row })
}

/// Times `steps` until their outputs are written.
fn checked(
    device: &Device,
    expected: &[Vec<u8>],
    steps: impl FnOnce() -> Result<Vec<Tensor>>,
) -> Result<Time> {
    let (outputs, taken) = timed(|| {
        let outputs = steps();
        // Also after an error, since queued copies read the expert's memory.
        device.sync_all().wait().and(outputs)
    })?;
    let outputs = device.download_many(&outputs).wait()?;
    let is_right = outputs.iter().map(|output| output.as_bytes()).eq(expected);
    ensure(is_right, "a kernel has read wrong bytes").map(|()| taken)
}

/// Keeps as many tensors as the budget has room for, evenly spread. The others come from pinned memory,
/// through two buffers, on a stream of their own.
struct Expert {
    pinned: Span,
    copies: ComputeStream,
    buffers: [TensorMut; 2],
}

impl Expert {
    fn new(device: &Device, bytes: &[u8]) -> Result<Self> {
        let buffer = || device.alloc(DType::U32, [bytes.len() / 4]).wait();
        let pinned = pinned_copy(device, bytes)?;
        Ok(Self { pinned, copies: device.create_stream()?, buffers: [buffer()?, buffer()?] })
    }

    fn pass(&mut self, step: &Step, resident: &Tensor) -> Result<Vec<Tensor>> {
        let device = resident.device();
        let kept_before = |number: u64| number * (ROOM - 2) / TENSORS;
        let run = |number| {
            if kept_before(number + 1) > kept_before(number) {
                return step.run(device, resident);
            }
            self.buffers.reverse();
            // SAFETY: the pinned memory stays unchanged until the device has been synced.
            unsafe { copy_into(&mut self.buffers[0], &self.pinned, &self.copies) }?;
            step.run(device, &self.buffers[0])
        };
        (0..TENSORS).map(run).collect()
    }
}
