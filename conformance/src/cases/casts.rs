use tensorferry_core::{DType, Device, ErrorKind, HostSlice, MIB, Result, Selection};

use crate::Subject;
use crate::check::*;
use crate::naive::{Array, BYTE_FLOATS, Float, WIDE_FLOATS};

cases![
    every_8_and_16_bit_pattern_is_cast_right,
    ties_and_their_neighbours_round_to_nearest_even,
    the_narrower_form_crosses_the_link,
    what_cannot_be_cast_is_refused,
];

/// Casts on the device, on the way up and down, and on the host alone.
async fn is_cast_right(
    device: &Device,
    from: DType,
    elements: Vec<u128>,
    targets: &[DType],
) -> Verdict {
    let array = Array { dtype: from, dims: vec![elements.len() as u64], elements };
    let bytes = array.bytes();
    let host = HostSlice::from_bytes(&bytes, from, &array.dims)?;
    let tensor = host.select().to_device(device).await?;
    for &to in targets {
        let expected = array.cast(to).bytes();
        for source in [host.select(), tensor.select()] {
            let cast = source.cast(to)?;
            let moved = cast.clone().to_device(device).await?;
            for actual in [moved.to_bytes().await?, cast.to_bytes().await?] {
                blaming(format_args!("{from} to {to}"), same_bytes(&actual, &expected))?;
            }
        }
    }
    Ok(())
}

async fn every_8_and_16_bit_pattern_is_cast_right(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for from in BYTE_FLOATS.into_iter().chain([DType::F16, DType::BF16]) {
        is_cast_right(&device, from, (0..1 << from.bits()).collect(), &WIDE_FLOATS).await?;
    }
    Ok(())
}

/// Rounding an `f64` to an `f32` first would turn a tie's neighbours into the tie.
async fn ties_and_their_neighbours_round_to_nearest_even(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let mut random = fastrand::Rng::with_seed(1);
    for to in [DType::F16, DType::BF16, DType::F32] {
        let float = Float::of(to);
        let last = float.infinity() - 1;
        let below: Vec<_> = match to {
            DType::F32 => {
                (0..30_000).map(|n| random.u64(..last) >> (n % 32)).chain([last]).collect()
            }
            _ => (0..=last).collect(),
        };
        let tie = |&bits: &u64| float.magnitude(bits).midpoint(float.magnitude(bits + 1));
        let ties: Vec<_> =
            below.iter().map(tie).map(|it| if random.bool() { it } else { -it }).collect();
        for from in [DType::F64, DType::F32] {
            let bits = |tie: f64| match from {
                DType::F64 => tie.to_bits(),
                _ => (tie as f32).to_bits().into(),
            };
            let infinity = Float::of(from).infinity();
            let around = ties.iter().map(|&tie| bits(tie)).chain([1, infinity]);
            let around = around.flat_map(|bits| [bits.saturating_sub(1), bits, bits + 1]);
            let mut elements = Array::random(from, &[10_001], &mut random).elements;
            elements.extend(around.map(u128::from));
            is_cast_right(&device, from, elements, &[to, DType::F64]).await?;
        }
    }
    Ok(())
}

async fn the_narrower_form_crosses_the_link(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::StridedCopies)?;
    let count = MIB + 3;
    for [from, to] in
        [[DType::F32, DType::BF16], [DType::F16, DType::F32], [DType::F8E4M3, DType::F64]]
    {
        let narrow = count * from.bits().min(to.bits()) / 8;
        let bytes = noise(count * from.bits() / 8, 1);
        let host = HostSlice::from_bytes(&bytes, from, [count])?;
        let tensor = host.select().to_device(&device).await?;
        let [up, down] = [host.select().cast(to)?, tensor.select().cast(to)?];
        ensure_eq!(crossing(&device, up.to_device(&device)).await?.1, [narrow, 0]);
        ensure_eq!(crossing(&device, down.clone().to_bytes()).await?.1, [0, narrow]);
        ensure_eq!(crossing(&device, down.clone().to_host(&device)).await?.1, [0, narrow]);
        ensure_eq!(crossing(&device, down.clone().to_device(&device)).await?.1, [0, 0]);
        tensor.swap_out().await?;
        ensure_eq!(crossing(&device, down.to_device(&device)).await?.1, [narrow, 0]);
    }
    Ok(())
}

async fn what_cannot_be_cast_is_refused(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let of =
        async |dtype| -> Result<Selection<'_>> { Ok(device.zeros(dtype, [4]).await?.select()) };
    refused(of(DType::I32).await?.cast(DType::F32), ErrorKind::Unsupported, &["I32 to F32"])?;
    refused(
        of(DType::F32).await?.cast(DType::F8E4M3),
        ErrorKind::Unsupported,
        &["F32 to F8_E4M3"],
    )?;
    let rounded = of(DType::F32).await?.cast(DType::BF16)?;
    refused(rounded.cast(DType::F32), ErrorKind::InvalidInput, &["rounded already"])?;
    ensure_eq!(of(DType::I32).await?.cast(DType::I32)?.to_vec::<i32>().await?, [0; 4]);
    let exact = of(DType::F16).await?.cast(DType::F32)?;
    ensure_eq!(exact.cast(DType::F64)?.to_vec::<f64>().await?, [0.0; 4]);
    Ok(())
}
