//! The row that shows how the time grows with the number of live tensors.

use tensorferry::{DType, KIB, PlatformId, Result, Tensor};

use super::row::{Row, sample, time};
use super::{Bench, ensure};

const GROWTH: u64 = 10;
const WORDS: usize = KIB as usize / 4;
const PASSES: usize = 3;

pub fn many_tensors(bench: &Bench) -> Result<Row> {
    // A wgpu submission takes some twenty times as long as the other backends' do.
    let is_slow = bench.device.id().platform() == PlatformId::WGPU;
    let few = bench.count(if is_slow { 1_000 } else { 10_000 }) as u64;
    let [ratio, many] = sample(3, || {
        let (few, many) = (life_of(bench, few)?, life_of(bench, GROWTH * few)?);
        Ok([many / few, many])
    })?;
    let work = format!(
        "{} tensors against {few}, half over the budget; {:.2} s",
        GROWTH * few,
        many.median()
    );
    Ok(Row { limit: Some(GROWTH as f64), ..Row::of_figures("x", &ratio, work) })
}

/// The seconds that it takes to load tensors, use each a few times in turn, read and drop them.
fn life_of(bench: &Bench, count: u64) -> Result<f64> {
    let device = bench.open(count * KIB / 2)?;
    let bytes = |number: u64| (number as u32).to_le_bytes().repeat(WORDS);
    time(|| {
        let load = |number| device.load(&bytes(number)[..], DType::U32, [WORDS]).wait();
        let tensors = (0..count).map(load).collect::<Result<Vec<Tensor>>>()?;
        for _ in 0..PASSES {
            tensors.iter().try_for_each(|tensor| tensor.lease().wait().map(drop))?;
        }
        tensors.into_iter().zip(0..).try_for_each(|(tensor, number)| {
            ensure(tensor.to_bytes().wait()? == bytes(number), "a tensor's bytes are wrong")
        })
    })
    .map(|taken| taken.seconds)
}
