use proptest::prelude::*;
use tensorferry::{Checkpoint, DType, ErrorKind, Result};

use crate::samples::*;
use crate::support::assert_fails;

const CODES: [(&str, DType); 14] = [
    ("b1", DType::Bool),
    ("u1", DType::U8),
    ("i1", DType::I8),
    ("u2", DType::U16),
    ("i2", DType::I16),
    ("u4", DType::U32),
    ("i4", DType::I32),
    ("u8", DType::U64),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::C64),
    ("c16", DType::C128),
];

fn open(bytes: Vec<u8>) -> Result<Checkpoint> {
    Checkpoint::from_bytes("folder/a.npy", bytes)
}

fn encode(array: &Member, code: &str, is_fortran: bool, is_big: bool) -> Vec<u8> {
    let mut data = if is_fortran { in_fortran_order(array) } else { array.bytes.clone() };
    if is_big {
        let number = array.dtype.bits() as usize / if code.starts_with('c') { 16 } else { 8 };
        data.chunks_mut(number).for_each(<[u8]>::reverse);
    }
    npy(&format!("{}{code}", if is_big { '>' } else { '<' }), is_fortran, &array.shape, &data)
}

#[test]
fn fortran_order_and_big_endian_give_the_plain_tensor() {
    let expected: Vec<_> = (1..=6u16).flat_map(u16::to_le_bytes).collect();
    let checkpoint =
        open(npy(">u2", true, &[2, 3], &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6])).unwrap();
    assert_has(&checkpoint, &[Member { bytes: expected, ..member("a", DType::U16, &[2, 3]) }]);
}

#[test]
fn an_array_of_several_pieces_is_rearranged_too() {
    let array = member("a", DType::F64, &[701, 3, 1033]);
    let bytes = encode(&array, "f8", true, true);
    for bytes in [zip(&[("a.npy", &bytes)], true), bytes] {
        assert_has(&open(bytes).unwrap(), std::slice::from_ref(&array));
    }
}

#[test]
fn every_version_and_old_styles_of_header_are_read() {
    let array = member("a", DType::I16, &[2, 3]);
    let long =
        format!("{{'descr':'<i2','fortran_order':False,'shape':(2,3)}}{}\n", " ".repeat(70_000));
    for (version, dict) in [
        (1, "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }  \n"),
        (1, "{\"shape\": (2, 3), \"fortran_order\": False, u'descr': u'=i2'}"),
        (2, &long),
        (3, "{'descr': 'i2', 'fortran_order': False, 'shape': (2, 3)}\n"),
    ] {
        let checkpoint = open(npy_with(version, dict, &array.bytes)).unwrap();
        assert_eq!(read_all(&checkpoint).unwrap(), std::slice::from_ref(&array));
    }
}

#[test]
fn what_is_no_numeric_array_is_refused_with_the_reason() {
    let record = "{'descr': [('é', '<i4'), ('b', [('c', '<f4', (2,))])], 'fortran_order': False, 'shape': ()}";
    let cases = [
        (npy("|O", false, &[1], b"cos\nsystem\n(S'exit 1'\ntR."), "never evaluated"),
        (npy("<U2", false, &[1], &[0; 8]), "strings"),
        (npy("<M8[ns]", false, &[1], &[0; 8]), "dates"),
        (npy("<V2", false, &[1], &[0; 2]), "bfloat16"),
        (npy("<f16", false, &[1], &[0; 16]), "long doubles"),
        (npy_with(3, record, &[0; 12]), "records"),
    ];
    for (bytes, reason) in cases {
        assert_fails(open(bytes), ErrorKind::Unsupported, &["a.npy", "no numeric array", reason]);
    }
}

#[test]
fn arrays_saved_after_the_first_are_listed_as_skipped() {
    let checkpoint =
        open([npy("|u1", false, &[1], &[7]), npy("|u1", false, &[1], &[8])].concat()).unwrap();
    assert_eq!(read_all(&checkpoint).unwrap()[0].bytes, [7]);
    assert_eq!(skipped(&checkpoint), ["a (rest)"]);
}

#[test]
fn a_bad_header_is_named_with_the_cause() {
    let with = |rest: &str| npy_with(2, &format!("{{'descr': '<f4', {rest}}}"), &[0; 4]);
    let cases = [
        (b"\x93NUMPY\x02\0\xff\xff\xff\xff".to_vec(), "limit is 1048576"),
        (with("'fortran_order': False"), "lacks 'shape'"),
        (with("'fortran_order': 0, 'shape': ()"), "no bool"),
        (with("'fortran_order': False, 'shape': (1)"), "no tuple"),
        (with("'fortran_order': False, 'shape': (-1,)"), "negative"),
        (with("'fortran_order': False, 'shape': (), 'descr': '<i4'"), "twice"),
        (with("'fortran_order': False, 'shape': __import__('os')"), "no plain Python literal"),
        (with(&format!("'shape': {}", "[".repeat(500_000))), "deeper than 64"),
        (npy("<f4", false, &[1; 65], &[0; 4]), "rank 65"),
        (npy("<f4", false, &[1 << 40, 1 << 40], &[]), "overflows"),
        (npy("<f4", true, &[1 << 20, 1 << 20], &[]), "cut off"),
    ];
    for (bytes, cause) in cases {
        assert_fails(open(bytes), ErrorKind::Format, &["folder/a.npy", cause]);
    }
    assert_fails(open(npy_with(4, "{}", &[])), ErrorKind::Unsupported, &["version 4.0"]);
}

proptest! {
    #[test]
    fn any_array_gives_the_same_bytes_and_rows_however_it_is_stored(
        (code, dtype) in prop::sample::select(&CODES[..]),
        shape in prop::collection::vec(0..6u64, 0..5),
        [is_fortran, is_big]: [bool; 2],
        deflate: Option<bool>,
        [from, to]: [prop::sample::Index; 2],
    ) {
        let array = member("a", dtype, &shape);
        let bytes = encode(&array, code, is_fortran, is_big);
        let checkpoint = open(deflate.map(|deflate| zip(&[("a.npy", &bytes)], deflate)).unwrap_or(bytes));
        let entry = checkpoint.unwrap().entries()[0].clone();
        let within = |len: usize| {
            let from = from.index(len + 1);
            let to = to.index(len + 1);
            from.min(to)..from.max(to)
        };
        let range = within(array.bytes.len());
        let mut part = vec![0; range.len()];
        entry.read_bytes(range.start as u64, &mut part).wait().unwrap();
        prop_assert_eq!(&part, &array.bytes[range]);
        if let Some(&count @ 1..) = shape.first() {
            let range = within(count as usize);
            let range = range.start as u64..range.end as u64;
            prop_assert_eq!(read(&entry.rows(range.clone()).unwrap()).unwrap(), rows(&array, range));
        }
        prop_assert_eq!(read(&entry).unwrap(), array);
    }
}
