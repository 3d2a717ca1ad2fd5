//! One tile. `pack.cu`, `pack.wgsl` and `unpack.wgsl` are the same on a GPU, where each group has a thread.
//!
//! | bytes | hold |
//! |---|---|
//! | 12 | the most frequent exponents, by rank |
//! | 4 | 1 if zeros are masked, else 0 |
//! | 256 | the length of each group |
//! | the rest | the groups, one after another, then zeros |
//!
//! A group codes 128 raw bytes. A length of 0 means that all are zero, and one of 128 that they
//! stand there as they are, as does a last group of fewer bytes. Any other group is a string of bits:
//! the mask if there is one, with a 1 for each element that is not all zeros, and then each element
//! that the mask lets through. With exponents, that is the exponent's code and then the other bits.
//!
//! Ranks 0 to 2 are coded in two bits. A higher rank `r` is `r - 1` ones and a zero. Eleven ones are
//! followed by an exponent that has no rank.

use std::cmp::Reverse;

use super::bits::{BitReader, BitWriter};
use super::{Scheme, TILE, UNIT};

const GROUP: usize = 128;
const RANKS: usize = 12;
const LENGTHS_START: usize = 16;
const GROUPS_START: usize = LENGTHS_START + TILE as usize / GROUP;
/// The ranks and the mask are chosen from this many bytes of each group.
const SAMPLE: usize = 16;
/// A mask pays where more than one element in this many is zero.
const ELEMENTS_PER_ZERO: u32 = 8;
const ESCAPE: u32 = RANKS as u32 - 1;

/// The units that a tile packs into.
pub(crate) fn measure(scheme: Scheme, raw: &[u8]) -> u32 {
    let coder = Coder::fitted(scheme, raw);
    let groups: usize = raw.chunks(GROUP).map(|group| coder.length(group)).sum();
    (GROUPS_START + groups).div_ceil(UNIT as usize) as u32
}

/// `out` is as long as [`measure`] says.
pub(crate) fn pack(scheme: Scheme, raw: &[u8], out: &mut [u8]) {
    let coder = Coder::fitted(scheme, raw);
    out.fill(0);
    out[..RANKS].copy_from_slice(&coder.ranked);
    out[RANKS] = coder.masked.into();
    let mut start = GROUPS_START;
    for (number, group) in raw.chunks(GROUP).enumerate() {
        let length = coder.length(group);
        out[LENGTHS_START + number] = length as u8;
        match &mut out[start..][..length] {
            [] => {}
            place if length == group.len() => place.copy_from_slice(group),
            place => coder.encode(group, BitWriter::new(place)),
        }
        start += length;
    }
}

/// Fills `out` from `skip` on, of a tile that has `size` raw bytes.
pub(super) fn unpack(scheme: Scheme, tile: &[u8], size: usize, skip: usize, out: &mut [u8]) {
    let ranked = &tile[..RANKS];
    let masked = tile[RANKS] != 0;
    let mut start = GROUPS_START;
    let end = skip + out.len();
    for (&length, first) in tile[LENGTHS_START..].iter().zip((0..end).step_by(GROUP)) {
        let coded = &tile[start..][..length.into()];
        start += coded.len();
        if first + GROUP <= skip {
            continue;
        }
        let mut padded = [0; GROUP + 8];
        let mut group = [0; GROUP];
        if coded.len() == GROUP.min(size - first) {
            group[..coded.len()].copy_from_slice(coded);
        } else if !coded.is_empty() {
            padded[..coded.len()].copy_from_slice(coded);
            decode(scheme, ranked, masked, BitReader::new(&padded), &mut group);
        }
        let from = first.max(skip);
        let to = end.min(first + GROUP);
        out[from - skip..to - skip].copy_from_slice(&group[from - first..to - first]);
    }
}

impl Scheme {
    fn bits(self) -> u32 {
        if self.wide { 32 } else { 16 }
    }

    fn per_group(self) -> u32 {
        8 * GROUP as u32 / self.bits()
    }

    fn mantissa_bits(self) -> u32 {
        self.bits() - 9
    }

    fn exponent(self, element: u32) -> usize {
        (element >> self.mantissa_bits()) as usize & 0xff
    }

    fn each_element(self, bytes: &[u8], mut visit: impl FnMut(u32)) {
        match self.wide {
            true => bytes.as_chunks().0.iter().for_each(|&e| visit(u32::from_le_bytes(e))),
            false => bytes.as_chunks().0.iter().for_each(|&e| visit(u16::from_le_bytes(e).into())),
        }
    }
}

struct Coder {
    scheme: Scheme,
    masked: bool,
    ranked: [u8; RANKS],
    /// Each exponent's code, and the number of its bits.
    codes: [(u32, u32); 256],
}

impl Coder {
    fn fitted(scheme: Scheme, raw: &[u8]) -> Self {
        let mut counts = [0u32; 256];
        let mut zeros = 0;
        let mut sampled = 0;
        for group in raw.chunks_exact(GROUP) {
            scheme.each_element(&group[..SAMPLE], |element| {
                sampled += 1;
                *if element == 0 { &mut zeros } else { &mut counts[scheme.exponent(element)] } += 1;
            });
        }
        let masked = zeros * ELEMENTS_PER_ZERO > sampled;
        counts[0] += if masked { 0 } else { zeros };
        let mut seen: Vec<u8> = (0..=u8::MAX).filter(|&e| counts[usize::from(e)] > 0).collect();
        seen.sort_by_key(|&exponent| Reverse(counts[usize::from(exponent)]));

        let escaped = |exponent| ((exponent as u32) << ESCAPE | low_bits(ESCAPE), ESCAPE + 8);
        let mut ranked = [0; RANKS];
        let mut codes = std::array::from_fn(escaped);
        for (exponent, rank) in seen.into_iter().zip(0..RANKS as u32) {
            ranked[rank as usize] = exponent;
            codes[usize::from(exponent)] =
                if rank < 3 { (rank, 2) } else { (low_bits(rank - 1), rank) };
        }
        Self { scheme, masked, ranked, codes }
    }

    fn length(&self, group: &[u8]) -> usize {
        if group.len() < GROUP {
            return group.len();
        }
        let scheme = self.scheme;
        let mut set = 0;
        let mut bits = if self.masked { scheme.per_group() } else { 0 };
        scheme.each_element(group, |element| {
            set |= element;
            let cost = match scheme.has_exponents {
                true => self.codes[scheme.exponent(element)].1 + scheme.bits() - 8,
                false => scheme.bits(),
            };
            bits += cost * u32::from(element != 0 || !self.masked);
        });
        if set == 0 { 0 } else { GROUP.min(bits.div_ceil(8) as usize) }
    }

    fn encode(&self, group: &[u8], mut out: BitWriter<'_>) {
        let scheme = self.scheme;
        let mantissa_bits = self.scheme.mantissa_bits();
        if self.masked {
            scheme.each_element(group, |element| out.put((element != 0).into(), 1));
        }
        scheme.each_element(group, |element| {
            if self.masked && element == 0 {
            } else if scheme.has_exponents {
                let (code, count) = self.codes[scheme.exponent(element)];
                let sign = element >> (scheme.bits() - 1);
                out.put(code, count);
                out.put(
                    sign << mantissa_bits | element & low_bits(mantissa_bits),
                    mantissa_bits + 1,
                );
            } else {
                out.put(element, scheme.bits());
            }
        });
        out.finish();
    }
}

fn decode(scheme: Scheme, ranked: &[u8], masked: bool, mut bits: BitReader<'_>, out: &mut [u8]) {
    let mut mask = u64::MAX >> (64 - scheme.per_group());
    if masked {
        mask = bits.take(32).into();
        mask |= if scheme.wide { 0 } else { u64::from(bits.take(32)) << 32 };
    }
    let mantissa_bits = scheme.mantissa_bits();
    while mask != 0 {
        let element = if scheme.has_exponents {
            let exponent = match bits.peek().trailing_ones() {
                ..2 => ranked[bits.take(2) as usize].into(),
                ESCAPE.. => bits.take(ESCAPE + 8) >> ESCAPE,
                ones => {
                    bits.take(ones + 1);
                    ranked[ones as usize + 1].into()
                }
            };
            let rest = bits.take(mantissa_bits + 1);
            let sign = rest >> mantissa_bits;
            (sign << 8 | exponent) << mantissa_bits | rest & low_bits(mantissa_bits)
        } else {
            bits.take(scheme.bits())
        };
        let place = mask.trailing_zeros() as usize;
        match scheme.wide {
            true => out[4 * place..][..4].copy_from_slice(&element.to_le_bytes()),
            false => out[2 * place..][..2].copy_from_slice(&(element as u16).to_le_bytes()),
        }
        mask &= mask - 1;
    }
}

fn low_bits(count: u32) -> u32 {
    (1 << count) - 1
}
