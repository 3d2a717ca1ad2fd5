use std::time::Duration;

use tensorferry_core::backend::HAS_THREADS;
use tensorferry_core::{Kernel, Result};

use crate::{Call, Source};

type Body = fn(&Call<'_>) -> Result<()>;

/// The kernels that the conformance suite asks for.
pub fn test_kernels() -> Vec<Kernel> {
    let bodies: [(&str, Body); 4] =
        [("axpy", axpy), ("add", add), ("slow_copy", slow_copy), ("sum_tuple", sum_tuple)];
    bodies.map(|(name, body)| Kernel::new(name).with(Source::new(body))).into()
}

fn axpy(call: &Call<'_>) -> Result<()> {
    let x = call.input::<u32>(0)?;
    let y = call.input::<u32>(1)?;
    let out = call.output::<u32>(2)?;
    let a = call.scalar::<u32>(3)?;
    let count = call.scalar::<u32>(4)?;
    (0..count as usize)
        .for_each(|index| out[index] = a.wrapping_mul(x[index]).wrapping_add(y[index]));
    Ok(())
}

fn add(call: &Call<'_>) -> Result<()> {
    let values = call.output::<u32>(0)?;
    let amount = call.scalar::<u32>(1)?;
    let count = call.scalar::<u32>(2)?;
    values[..count as usize].iter_mut().for_each(|value| *value = value.wrapping_add(amount));
    Ok(())
}

fn slow_copy(call: &Call<'_>) -> Result<()> {
    if HAS_THREADS {
        std::thread::sleep(Duration::from_micros(call.scalar::<u32>(3)?.into()));
    }
    let count = call.scalar::<u32>(2)? as usize;
    call.output::<u32>(1)?[..count].copy_from_slice(&call.input(0)?[..count]);
    Ok(())
}

fn sum_tuple(call: &Call<'_>) -> Result<()> {
    let tuple = call.tuple(0)?;
    let first = |path: &[usize]| tuple.leaf::<u32>(path).map_or(0, |values| values[0]);
    let holes = tuple.table().iter().filter(|&&address| address == 0).count() as u32;
    call.output::<u32>(1)?.copy_from_slice(&[first(&[0]) + first(&[1, 0]) + first(&[1, 1]), holes]);
    Ok(())
}
