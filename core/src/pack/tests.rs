use proptest::prelude::*;

use super::*;

fn packed(scheme: Scheme, raw: &[u8]) -> Vec<u8> {
    let tiles = || raw.chunks(TILE as usize);
    let index = index(&tiles().map(|tile| measure_tile(scheme, tile)).collect::<Vec<_>>()).unwrap();
    let mut packed = bytemuck::cast_slice(&index).to_vec();
    packed.resize(*index.last().unwrap() as usize * UNIT as usize, 0xaa);
    for (tile, number) in tiles().zip(0..) {
        let place = place_of_tile(&packed, number);
        pack_tile(scheme, tile, &mut packed[place]);
    }
    packed
}

/// Checks the round trip, and says how many times smaller the bytes got.
fn ratio(dtype: DType, raw: &[u8]) -> f64 {
    let scheme = Scheme::of(dtype);
    let mut back = vec![0x55; raw.len()];
    let packed = packed(scheme, raw);
    unpack(scheme, &packed, raw.len() as u64, 0, &mut back);
    assert!(back == raw);
    raw.len() as f64 / packed.len() as f64
}

fn normal(count: usize) -> impl Iterator<Item = f32> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| (0..12).map(|_| random.f32() - 0.5).sum::<f32>() * 0.02)
}

#[test]
fn every_bf16_pattern_survives_in_a_coded_group() {
    for filler in [0x3f80u16, 0] {
        // Each pattern is among others that pack well, so that its group is not left raw.
        let spread: Vec<u16> = (0..=u16::MAX)
            .flat_map(|pattern| std::iter::repeat_n(filler, 8).chain([pattern]))
            .collect();
        assert!(ratio(DType::BF16, bytemuck::cast_slice(&spread)) > 1.3);
    }
}

#[test]
fn weights_and_sparse_activations_shrink() {
    let weights: Vec<_> = normal(1 << 18).map(half::bf16::from_f32).collect();
    assert!(ratio(DType::BF16, bytemuck::cast_slice(&weights)) > 1.45);
    let relu: Vec<_> = normal(1 << 18).map(|value| value.max(0.0)).collect();
    assert!(ratio(DType::F32, bytemuck::cast_slice(&relu)) > 2.1);
    assert!(ratio(DType::I32, bytemuck::cast_slice(&relu)) > 1.8);
    assert!(ratio(DType::U8, &[0; 1 << 18]) > 50.0);
}

#[test]
fn an_index_that_would_overflow_is_refused() {
    assert_eq!(index(&[u32::MAX - 1]), Some(vec![1, u32::MAX]));
    assert_eq!(index(&[u32::MAX - 1, 1]), None);
}

proptest! {
    #[test]
    fn any_range_of_any_bytes_comes_back(
        (wide, has_exponents, seed) in any::<(bool, bool, u64)>(),
        size in 1..3 * TILE,
        zero_share in 0.0..1.2f32,
        varying_bits in prop_oneof![Just(u32::MAX), Just(0x81ff_81ff), any::<u32>()],
    ) {
        let scheme = Scheme { wide, has_exponents };
        let mut random = fastrand::Rng::with_seed(seed);
        let mut word = || if random.f32() < zero_share { 0 } else { random.u32(..) & varying_bits };
        let words: Vec<u32> = (0..size.div_ceil(4)).map(|_| word()).collect();
        let raw = &bytemuck::cast_slice::<_, u8>(&words)[..size as usize];
        let packed = packed(scheme, raw);
        let start = random.usize(..raw.len());
        for range in [0..raw.len(), start..random.usize(start..=raw.len())] {
            let mut back = vec![0x55; range.len()];
            unpack(scheme, &packed, size, range.start as u64, &mut back);
            prop_assert!(back == raw[range]);
        }
    }
}
