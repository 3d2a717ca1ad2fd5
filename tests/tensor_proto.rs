//! TensorProto messages, written out byte by byte.

mod support;

use support::{assert_fails, assert_holds, noise};
use tensorferry::tensor_proto::{decode, encode, encode_dead};
use tensorferry::{DType, Device, ErrorKind, Options};

fn cpu() -> Device {
    tensorferry::open(Options::new().device("cpu")).wait().unwrap()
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
        (&FIVE_INTS[..7], ErrorKind::Format, "decode"),
        (&[0x08, 7], ErrorKind::Unsupported, "strings"),
        (&[0x08, 1, 0x12, 2, 0x18, 1], ErrorKind::Format, "rank is unknown"),
        (&terabyte, ErrorKind::Unsupported, "2 GiB"),
    ];
    for (message, kind, cause) in cases {
        assert_fails(decode(&cpu(), message).wait(), kind, &["TensorProto", cause]);
    }
}
