//! TensorProto messages, written out byte by byte.

use proptest::prelude::*;
use prost::Message;
use tensorferry::tensor_proto::{decode, encode, encode_dead};
use tensorferry::{Checkpoint, DType, Device, ErrorKind, MIB};

use crate::samples::{self, Member, assert_has, read_all};
use crate::support::{assert_fails, assert_holds, noise};

fn cpu() -> Device {
    samples::cpu(MIB)
}

/// The dtype I32, and the shape `[5]`.
const FIVE_INTS: &[u8] = &[0x08, 3, 0x12, 4, 0x12, 2, 0x08, 5];

#[test]
fn too_few_values_repeat_the_last_and_none_are_zeros() {
    let ints = |values: &[u8]| {
        decode(&cpu(), &[FIVE_INTS, values].concat()).wait()?.to_vec::<i32>().wait()
    };
    assert_eq!(ints(&[0x3a, 2, 1, 2]).unwrap(), [1, 2, 2, 2, 2]);
    assert_eq!(ints(&[]).unwrap(), [0; 5]);
    assert_fails(ints(&[0x3a, 6, 1, 2, 3, 4, 5, 6]), ErrorKind::Format, &["20 bytes", "24 bytes"]);
    assert_fails(ints(&[0x22, 4, 1, 0, 0, 0]), ErrorKind::Format, &["20 bytes", "4 bytes"]);
}

#[test]
fn repeated_4_bit_values_leave_the_spare_bits_zero() {
    let message = [0x08, 33, 0x12, 4, 0x12, 2, 0x08, 5, 0x92, 0x01, 1, 0x0d];
    assert_holds(&decode(&cpu(), &message).wait().unwrap(), &[0xdd, 0xdd, 0x0d]);
}

#[test]
fn a_dead_tensor_gives_its_dtype_and_shape_and_copies_nothing() {
    let device = cpu();
    assert_eq!(encode_dead(&device.upload([7i32; 5], [5]).wait().unwrap()).unwrap(), FIVE_INTS);
    assert_eq!(device.stats().bytes_to_host, 0);
}

#[test]
fn every_dtype_comes_back_or_is_refused_by_name() {
    let device = cpu();
    for &dtype in DType::ALL {
        for rows in [0, 3] {
            let bytes = noise(rows * dtype.bits() / 2, 1);
            let message =
                encode(&device.upload_bytes(&bytes, dtype, [rows, 4]).wait().unwrap()).wait();
            if matches!(dtype, DType::F6E2M3 | DType::F6E3M2 | DType::F8E8M0) {
                assert_fails(message, ErrorKind::Unsupported, &[dtype.name()]);
                continue;
            }
            let back = decode(&device, &message.unwrap()).wait().unwrap();
            assert_eq!((back.dtype(), back.shape().dims()), (dtype, &[rows, 4][..]));
            assert_holds(&back, &bytes);
        }
    }
}

#[test]
fn a_bad_message_is_refused_with_the_cause() {
    let terabyte = [0x08, 4, 0x12, 9, 0x12, 7, 0x08, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20];
    let cases: [(&[u8], _, _); 5] = [
        (&[], ErrorKind::Format, "no dtype"),
        (&FIVE_INTS[..7], ErrorKind::Format, "cut off"),
        (&[0x08, 7], ErrorKind::Unsupported, "strings"),
        (&[0x08, 1, 0x12, 2, 0x18, 1], ErrorKind::Format, "rank is unknown"),
        (&terabyte, ErrorKind::Unsupported, "2 GiB"),
    ];
    for (message, kind, cause) in cases {
        assert_fails(decode(&cpu(), message).wait(), kind, &["TensorProto", cause]);
    }
}

#[test]
fn a_file_names_its_tensor_after_its_stem_and_a_string_is_no_tensor() {
    let checkpoint = Checkpoint::from_bytes("in/x.y.pb", [FIVE_INTS, &[0x38, 1, 0x38, 2]].concat());
    let bytes = [1i32, 2, 2, 2, 2].iter().flat_map(|value| value.to_le_bytes()).collect();
    assert_has(
        &checkpoint.unwrap(),
        &[Member { name: "x.y".into(), dtype: DType::I32, shape: vec![5], bytes }],
    );
    let text = Checkpoint::from_bytes("text.pb", b"\x08\x07\x12\x00\x42\x02hi");
    assert_fails(text, ErrorKind::Unsupported, &["text.pb", "no numeric array", "strings"]);
}

#[test]
fn other_protocol_buffers_are_not_taken_for_a_tensor_of_zeros() {
    let cases: [&[u8]; 5] = [
        // A SavedModel, a GraphDef, an ONNX tensor, an ONNX model, and floats where integers belong.
        b"\x08\x01\x12\x07\x12\x05\x0a\x03\x0a\x01x",
        b"\x0a\x08\x0a\x01x\x12\x03Add",
        b"\x08\x01\x10\x01\x4a\x04\x00\x00\x80\x3f",
        b"\x08\x09\x3a\x03\x12\x01g\x42\x02\x10\x11",
        b"\x08\x03\x12\x00\x2a\x04\x00\x00\x80\x3f",
    ];
    for message in cases {
        let outcome = Checkpoint::from_bytes("saved.pb", message);
        assert_fails(outcome, ErrorKind::Format, &["saved.pb", "not one TensorFlow tensor"]);
    }
}

/// The typed fields as `prost` writes them, packed.
#[derive(Message)]
struct Packed {
    #[prost(float, repeated, tag = "5")]
    floats: Vec<f32>,
    #[prost(int32, repeated, tag = "7")]
    ints: Vec<i32>,
    #[prost(int64, repeated, tag = "10")]
    int64s: Vec<i64>,
    #[prost(bool, repeated, tag = "11")]
    bools: Vec<bool>,
    #[prost(double, repeated, tag = "12")]
    complex128: Vec<f64>,
}

/// And one by one, which a reader has to take too.
#[derive(Message)]
struct Unpacked {
    #[prost(float, repeated, packed = "false", tag = "5")]
    floats: Vec<f32>,
    #[prost(int32, repeated, packed = "false", tag = "7")]
    ints: Vec<i32>,
    #[prost(int64, repeated, packed = "false", tag = "10")]
    int64s: Vec<i64>,
    #[prost(bool, repeated, packed = "false", tag = "11")]
    bools: Vec<bool>,
    #[prost(double, repeated, packed = "false", tag = "12")]
    complex128: Vec<f64>,
}

/// The fields for `seeds`, and the bytes of each element.
fn typed(dtype: DType, seeds: &[i64], is_packed: bool) -> (Vec<u8>, Vec<Vec<u8>>) {
    let mut all = Packed::default();
    let mut add = |seed: i64| match dtype {
        DType::F32 => all.floats.push_mut(seed as f32).to_le_bytes().into(),
        DType::I8 => all.ints.push_mut((seed as i8).into()).to_le_bytes()[..1].into(),
        DType::I64 => all.int64s.push_mut(seed).to_le_bytes().into(),
        DType::Bool => vec![u8::from(*all.bools.push_mut(seed < 0))],
        _ => [seed as f64, 0.5].map(|part| all.complex128.push_mut(part).to_le_bytes()).concat(),
    };
    let elements = seeds.iter().map(|&seed| add(seed)).collect();
    let packed = all.encode_to_vec();
    (
        if is_packed { packed } else { Unpacked::decode(&packed[..]).unwrap().encode_to_vec() },
        elements,
    )
}

proptest! {
    #[test]
    fn typed_values_count_however_they_are_split_and_ordered(
        (number, dtype) in prop::sample::select(
            &[(1, DType::F32), (6, DType::I8), (9, DType::I64), (10, DType::Bool), (18, DType::C128)][..],
        ),
        lists in prop::collection::vec((prop::collection::vec(any::<i64>(), 0..6), any::<bool>()), 0..4),
        count in 0..20u8,
        place: prop::sample::Index,
    ) {
        let (mut fields, elements): (Vec<_>, Vec<_>) =
            lists.iter().map(|(seeds, is_packed)| typed(dtype, seeds, *is_packed)).unzip();
        fields.insert(place.index(fields.len() + 1), vec![0x12, 4, 0x12, 2, 0x08, count, 0x08, number]);
        let outcome = Checkpoint::from_bytes("a.pb", fields.concat());
        let mut elements = elements.concat();
        if elements.len() > count.into() {
            assert_fails(outcome, ErrorKind::Format, &["its values have"]);
        } else {
            let last = elements.last().cloned().unwrap_or(vec![0; dtype.bits() as usize / 8]);
            elements.resize(count.into(), last);
            prop_assert_eq!(&read_all(&outcome.unwrap()).unwrap()[0].bytes, &elements.concat());
        }
    }
}

#[test]
fn values_that_cross_the_readers_window_are_exact() {
    let seeds: Vec<_> =
        (0..1 << 14).map(|index: i64| index.wrapping_mul(0x1234_5678_9ABC_DEF1)).collect();
    for (number, dtype, is_packed) in [(9, DType::I64, true), (18, DType::C128, false)] {
        let (values, elements) = typed(dtype, &seeds, is_packed);
        let message =
            [&[0x08, number, 0x12, 6, 0x12, 4, 0x08, 0x80, 0x80, 1], &values[..]].concat();
        assert_holds(&decode(&cpu(), &message).wait().unwrap(), &elements.concat());
    }
}

#[test]
fn a_tensor_above_the_limit_is_pointed_to_safetensors() {
    let huge = cpu().attach(&[0u8; 0][..], DType::U8, [3u64 << 30]).unwrap();
    assert_fails(encode(&huge).wait(), ErrorKind::Unsupported, &["2 GiB", "safetensors has none"]);
}
