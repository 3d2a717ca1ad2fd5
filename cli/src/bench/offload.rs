//! The row that loops over four times the budget, with a kernel on each tensor.

use tensorferry::{ByteSize, DType, Result, Tensor};

use super::raw::Way;
use super::row::{Row, sample_warm, seconds};
use super::swapping::Set;
use super::{Bench, data, ensure};

/// The words of its tensor that each kernel copies, after it has waited.
const SAMPLED_WORDS: u32 = 256;
/// The plain way is slow, so it does one in this many of a pass's steps.
const PLAIN_SHARE: u64 = 8;

pub fn offload_pass(bench: &Bench) -> Result<Row> {
    let total = 8 * bench.size;
    let budget = 2 * bench.size;
    let size = bench.tensor_size();
    let count = total / size;
    let bytes = data::random_bits(size);
    let raw = &bench.raw;
    let device = bench.open(budget)?;
    let roomy = bench.open(4 * size)?;
    let resident = roomy.upload_bytes(&bytes, DType::U32, [size / 4]).wait()?;
    let mut expected = bytes[..4 * SAMPLED_WORDS as usize].to_vec();
    let set = Set::load(&device, bytes, DType::U32, count)?;

    let transfers = || Ok(raw.pinned(&[Way::Up])? * (total - budget) as f64 / bench.size as f64);
    let [link] = sample_warm(3, || transfers().map(|seconds| [seconds]))?;
    let kernel = bench.kernel("slow_copy")?;
    let microseconds = (link.median() / count as f64 * 1e6) as u32;
    let step = |tensor: &Tensor| {
        let launch =
            tensor.device().launch(&kernel).input(tensor).output(DType::U32, [SAMPLED_WORDS]);
        launch.scalar(SAMPLED_WORDS).scalar(microseconds).grid(4).wait().map(|[sample]| sample)
    };
    let mut crossed = 0;
    let mut pass = || {
        let before = device.stats().bytes_to_device;
        let mut samples = Vec::new();
        let taken = seconds(|| {
            samples = set.tensors.iter().map(step).collect::<Result<_>>()?;
            device.sync_all().wait()
        })?;
        crossed = device.stats().bytes_to_device - before;
        for (number, sample) in samples.iter().enumerate() {
            expected[0] = number as u8;
            ensure(sample.to_bytes().wait()? == expected, "a kernel has read wrong bytes")?;
        }
        ensure(crossed >= total - budget, format!("only {crossed} bytes crossed the link"))
            .map(|()| taken)
    };
    // The order is learnt in the second pass, which is the warm-up.
    pass()?;
    let [ours, plain, kernels, transfers] = sample_warm(bench.rounds, || {
        let kernels = seconds(|| {
            (0..count).try_for_each(|_| step(&resident).map(drop))?;
            roomy.sync_all().wait()
        })?;
        let plain_step =
            |_| raw.plain_part(&[Way::Up], size).and_then(|_| step(&resident)?.ready().wait());
        let plain = seconds(|| (0..count / PLAIN_SHARE).try_for_each(plain_step))?;
        Ok([pass()?, plain * PLAIN_SHARE as f64, kernels, transfers()?])
    })?;
    set.verify()?;
    let kernels = kernels.median();
    let transfers = transfers.median();
    let [total_shown, budget, crossed] = [total, budget, crossed].map(ByteSize);
    let work = format!(
        "{total_shown} under {budget}, {crossed} on the link; kernels {kernels:.3} s, link {transfers:.3} s"
    );
    Ok(Row::of_rates(total, &ours, plain.median(), kernels.max(transfers), work))
}
