//! Casts between floats on the host. The backends' kernels give the same bits.
//!
//! Every value passes through an `f32`. That holds all narrower ones exactly. An `f64` on its way to
//! 16 bits is rounded to odd, which keeps the second rounding from going the wrong way.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::error::{Error, ErrorKind, Result};
use crate::shape::DType::{
    self, BF16, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, F16, F32, F64,
};

const SIGN: u32 = 1 << 31;
const NAN: u32 = 0x7fc0_0000;
const BATCH: usize = 256;

pub(super) fn check(from: DType, to: DType) -> Result<()> {
    let is_target = |dtype| matches!(dtype, F64 | F32 | F16 | BF16);
    if is_target(to) && (is_target(from) || table_of(from).is_some()) {
        return Ok(());
    }
    let message = format!(
        "there is no cast from {from} to {to}: casts go to F64, F32, F16 and BF16, from these and the 8-bit floats"
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// Whether a cast changes no value.
pub(super) fn is_exact(from: DType, to: DType) -> bool {
    from == to || (from.bits() < to.bits() && (from, to) != (F8E8M0, F16))
}

/// The two slices have as many elements, of dtypes that have passed [`check`].
pub(super) fn cast([from, to]: [DType; 2], src: &[u8], dst: &mut [u8]) {
    let [from_width, to_width] = [from, to].map(|dtype| dtype.bits() as usize / 8);
    let mut values = [0.0; BATCH];
    for (src, dst) in src.chunks(BATCH * from_width).zip(dst.chunks_mut(BATCH * to_width)) {
        let values = &mut values[..src.len() / from_width];
        decode(from, to, src, values);
        values.iter_mut().for_each(|value| *value = quiet(*value));
        encode(to, values, dst);
    }
}

fn decode(from: DType, to: DType, src: &[u8], values: &mut [f32]) {
    fn each<const WIDTH: usize>(
        src: &[u8],
        values: &mut [f32],
        decode: impl Fn([u8; WIDTH]) -> f32,
    ) {
        values.iter_mut().zip(src.as_chunks().0).for_each(|(value, &bytes)| *value = decode(bytes));
    }
    match (from, table_of(from)) {
        (_, Some(table)) => each(src, values, |[byte]| f32::from_bits(table[usize::from(byte)])),
        (F64, _) if to == F32 => each(src, values, |bytes| narrowed(f64::from_le_bytes(bytes))),
        (F64, _) => each(src, values, |bytes| rounded_to_odd(f64::from_le_bytes(bytes))),
        (F32, _) => each(src, values, f32::from_le_bytes),
        (BF16, _) => {
            each(src, values, |it| f32::from_bits(u32::from(u16::from_le_bytes(it)) << 16))
        }
        _ => {
            let halves = &mut [f16::ZERO; BATCH][..values.len()];
            bytemuck::cast_slice_mut(halves).copy_from_slice(src);
            halves.convert_to_f32_slice(values);
        }
    }
}

fn encode(to: DType, values: &[f32], dst: &mut [u8]) {
    fn each<const WIDTH: usize>(
        values: &[f32],
        dst: &mut [u8],
        encode: impl Fn(f32) -> [u8; WIDTH],
    ) {
        dst.as_chunks_mut()
            .0
            .iter_mut()
            .zip(values)
            .for_each(|(bytes, &value)| *bytes = encode(value));
    }
    match to {
        F64 => each(values, dst, |value| widened(value).to_le_bytes()),
        F32 => each(values, dst, f32::to_le_bytes),
        BF16 => each(values, dst, |value| {
            let bits = value.to_bits();
            (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes()
        }),
        _ => {
            let halves = &mut [f16::ZERO; BATCH][..values.len()];
            halves.convert_from_f32_slice(values);
            dst.copy_from_slice(bytemuck::cast_slice(halves));
        }
    }
}

/// Hardware differs in what it keeps of a NaN, so only its sign is kept.
fn quiet(value: f32) -> f32 {
    if value.is_nan() { f32::from_bits(value.to_bits() & SIGN | NAN) } else { value }
}

// `as` may give any NaN.
fn narrowed(value: f64) -> f32 {
    (value as f32).copysign(f32::from_bits((value.to_bits() >> 32) as u32 & SIGN))
}

fn widened(value: f32) -> f64 {
    let nan = f64::from_bits(u64::from(value.to_bits() & SIGN) << 32 | 0x7ff8 << 48);
    if value.is_nan() { nan } else { value.into() }
}

fn rounded_to_odd(value: f64) -> f32 {
    let nearest = narrowed(value);
    let [exact, rounded] = [value, nearest.into()].map(f64::abs);
    let towards_zero = nearest.to_bits() - u32::from(rounded > exact);
    f32::from_bits(towards_zero | u32::from(rounded != exact))
}

/// The bits of each 8-bit float as an `f32`.
fn table_of(dtype: DType) -> Option<&'static [u32; 256]> {
    Some(match dtype {
        F8E4M3 => const { &table(F8E4M3, 3, 7) },
        F8E5M2 => const { &table(F8E5M2, 2, 15) },
        F8E4M3Fnuz => const { &table(F8E4M3Fnuz, 3, 8) },
        F8E5M2Fnuz => const { &table(F8E5M2Fnuz, 2, 16) },
        F8E8M0 => const { &table(F8E8M0, 0, 127) },
        _ => return None,
    })
}

const fn table(dtype: DType, mantissa_bits: u32, bias: u32) -> [u32; 256] {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        let sign = byte >> 7 << 31;
        let magnitude = byte & 0x7f;
        table[byte as usize] = match (dtype, byte, magnitude) {
            (F8E8M0, 0, _) => 1 << 22,
            (F8E8M0, 0xff, _) => NAN,
            (F8E8M0, ..) => byte << 23,
            (F8E4M3Fnuz | F8E5M2Fnuz, 0x80, _) | (F8E4M3, _, 0x7f) | (F8E5M2, _, 0x7d..) => {
                sign | NAN
            }
            (F8E5M2, _, 0x7c) => sign | f32::INFINITY.to_bits(),
            _ if magnitude >> mantissa_bits == 0 => {
                let least = f32::from_bits((128 - bias - mantissa_bits) << 23);
                sign | (magnitude as f32 * least).to_bits()
            }
            _ => sign | ((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23)),
        };
        byte += 1;
    }
    table
}
