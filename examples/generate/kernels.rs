//! The model's kernels. Each takes its tensors, then the number of elements to make, then the rest.

use tensorferry::cpu::Call;
use tensorferry::{Kernel, Result, bf16, cpu, cuda, wgpu};

pub const THREADS: u32 = 64;

pub struct Kernels {
    pub widen: Kernel,
    pub rms_norm: Kernel,
    pub matvec: Kernel,
    pub rotate: Kernel,
    pub append: Kernel,
    pub score: Kernel,
    pub attend: Kernel,
    pub gate: Kernel,
    pub add: Kernel,
}

impl Kernels {
    /// # Safety
    ///
    /// The scalars of every launch describe its tensors.
    pub unsafe fn new() -> Self {
        let kernel = |name, on_the_cpu: fn(&Call<'_>) -> Result<()>| {
            // SAFETY: the kernels stay within what their scalars describe.
            let on_cuda = unsafe { cuda::Source::c(include_str!("kernels.cu"), name, THREADS) };
            let on_wgpu = wgpu::Source::new(include_str!("kernels.wgsl"), name);
            Kernel::new(name).with(on_cuda).with(on_wgpu).with(cpu::Source::new(on_the_cpu))
        };
        Self {
            widen: kernel("widen", widen),
            rms_norm: kernel("rms_norm", rms_norm),
            matvec: kernel("matvec", matvec),
            rotate: kernel("rotate", rotate),
            append: kernel("append", append),
            score: kernel("score", score),
            attend: kernel("attend", attend),
            gate: kernel("gate", gate),
            add: kernel("add", add),
        }
    }
}

/// Sets each element of the output, which is argument `index`, from its position and its old value.
fn fill(call: &Call<'_>, index: usize, element: impl Fn(usize, f32) -> f32) -> Result<()> {
    call.output::<f32>(index)?
        .iter_mut()
        .enumerate()
        .for_each(|(i, value)| *value = element(i, *value));
    Ok(())
}

fn sizes<const N: usize>(call: &Call<'_>, first: usize) -> Result<[usize; N]> {
    let mut sizes = [0; N];
    for (size, index) in sizes.iter_mut().zip(first..) {
        *size = call.scalar::<u32>(index)? as usize;
    }
    Ok(sizes)
}

fn widened(weight: bf16) -> f32 {
    f32::from_bits(u32::from(weight.to_bits()) << 16)
}

fn widen(call: &Call<'_>) -> Result<()> {
    let weights = call.input(0)?;
    fill(call, 1, |i, _| widened(weights[i]))
}

fn rms_norm(call: &Call<'_>) -> Result<()> {
    let weights = call.input(0)?;
    let x = call.input::<f32>(1)?;
    let mean_square = x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32;
    let norm = (mean_square + call.scalar::<f32>(4)?).sqrt();
    fill(call, 2, |i, _| widened(weights[i]) * x[i] / norm)
}

fn matvec(call: &Call<'_>) -> Result<()> {
    let weights = call.input(0)?;
    let x = call.input::<f32>(1)?;
    fill(call, 2, |i, _| {
        weights[i * x.len()..].iter().zip(x).map(|(&weight, x)| widened(weight) * x).sum()
    })
}

fn rotate(call: &Call<'_>) -> Result<()> {
    let turns = call.input::<f32>(0)?;
    let x = call.input::<f32>(1)?;
    let half = turns.len() / 2;
    fill(call, 2, |i, _| {
        let other = if i % turns.len() < half { -x[i + half] } else { x[i - half] };
        x[i] * turns[2 * (i % half)] + other * turns[2 * (i % half) + 1]
    })
}

fn append(call: &Call<'_>) -> Result<()> {
    let [count, position] = sizes(call, 2)?;
    call.output::<f32>(1)?[position * count..][..count].copy_from_slice(call.input(0)?);
    Ok(())
}

fn score(call: &Call<'_>) -> Result<()> {
    let queries = call.input::<f32>(0)?;
    let keys = call.input::<f32>(1)?;
    let [head_size, group, cache_width, cache_length] = sizes(call, 4)?;
    fill(call, 2, |i, _| {
        let head = i / cache_length;
        let seen = i % cache_length;
        let key = &keys[seen * cache_width + head / group * head_size..][..head_size];
        let product: f32 =
            key.iter().zip(&queries[head * head_size..]).map(|(key, query)| key * query).sum();
        product / (head_size as f32).sqrt()
    })
}

fn attend(call: &Call<'_>) -> Result<()> {
    let scores = call.input::<f32>(0)?;
    let values = call.input::<f32>(1)?;
    let [head_size, group, cache_width, cache_length, position] = sizes(call, 4)?;
    fill(call, 2, |i, _| {
        let head = i / head_size;
        let column = i / head_size / group * head_size + i % head_size;
        let row = &scores[head * cache_length..][..=position];
        let highest = row.iter().copied().fold(f32::MIN, f32::max);
        let weights = row.iter().map(|score| (score - highest).exp());
        let values = values[column..].iter().step_by(cache_width);
        weights.clone().zip(values).map(|(weight, value)| weight * value).sum::<f32>()
            / weights.sum::<f32>()
    })
}

fn gate(call: &Call<'_>) -> Result<()> {
    let gates = call.input::<f32>(0)?;
    fill(call, 1, |i, x| x * gates[i] / (1.0 + (-gates[i]).exp()))
}

fn add(call: &Call<'_>) -> Result<()> {
    let addends = call.input::<f32>(0)?;
    fill(call, 1, |i, x| x + addends[i])
}
