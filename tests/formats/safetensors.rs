use std::fs;

use proptest::prelude::*;
use serde_json::json;
use tensorferry::{Checkpoint, DType, ErrorKind, MIB};

use crate::samples::*;
use crate::support::{assert_fails, assert_holds};

fn assert_loads(members: &[Member], padding: usize) {
    let (_folder, path) =
        file("model.safetensors", &safetensors_with(members, json!(null), padding));
    assert_has(&Checkpoint::open(path).unwrap(), members);
}

#[test]
fn tensors_are_exact_at_any_alignment() {
    for padding in 0..8 {
        assert_loads(&[member("a", DType::U8, &[3]), member("b", DType::F32, &[5])], padding);
    }
}

#[test]
fn every_dtype_and_empty_shapes_load() {
    let in_the_format = DType::ALL.iter().filter(|&&dtype| dtype != DType::C128);
    let mut members: Vec<_> =
        in_the_format.map(|&dtype| member(dtype.name(), dtype, &[2, 4])).collect();
    members.extend(
        [("scalar", &[][..]), ("empty", &[0]), ("hollow", &[2, 1, 1, 0])]
            .map(|(name, shape)| member(name, DType::F32, shape)),
    );
    assert_loads(&members, 0);
    assert_loads(&[], 0);
}

#[test]
fn a_checkpoint_and_its_tensors_may_exceed_the_budget() {
    let sizes = [("a", MIB / 2), ("b", 3 * MIB + 1), ("c", MIB), ("d", MIB - 1)];
    assert_loads(&sizes.map(|(name, size)| member(name, DType::U8, &[size])), 0);
}

#[test]
fn entries_keep_the_files_order_and_their_own_bytes() {
    let members = [member("z", DType::U8, &[3]), member("a", DType::U8, &[4])];
    let checkpoint = Checkpoint::from_bytes("model", safetensors(&members)).unwrap();
    assert_eq!(read_all(&checkpoint).unwrap(), members);
    assert_eq!(checkpoint.metadata()["format"], "pt");
    let past_its_end = checkpoint.entries()[0].read_bytes(0, &mut [0; 4]).wait();
    assert_fails(past_its_end, ErrorKind::OutOfBounds, &["model", "\"z\"", "3 bytes"]);
}

#[test]
fn a_bad_header_is_named_with_the_cause() {
    let good = safetensors(&[member("a", DType::F32, &[5])]);
    let one = |fields: &str| {
        with_header(&format!(r#"{{"a":{{{fields},"data_offsets":[0,4]}}}}"#), &[0; 4])
    };
    let two = |name: &str, start: usize| {
        let at =
            |start: usize| json!({"dtype": "U8", "shape": [4], "data_offsets": [start, start + 4]});
        with_header(&format!(r#"{{"a":{},"{name}":{}}}"#, at(0), at(start)), &vec![0; start + 4])
    };
    let cases = [
        ([&good[..], b"x"].concat(), "after its last tensor"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "limit is 100000000"),
        ([&100_000_001u64.to_le_bytes()[..], b"{}"].concat(), "limit is 100000000"),
        (with_header("{nonsense", &[]), "header is invalid"),
        (one(r#""dtype":"F33","shape":[1]"#), "F33"),
        (one(r#""dtype":"F32","shape":[2]"#), "F32[2] takes 8 bytes"),
        (one(r#""dtype":"F4","shape":[7]"#), "inside a byte"),
        (one(r#""dtype":"F32","shape":[-1]"#), "-1"),
        (one(r#""dtype":"F32","shape":[4294967296,4294967296]"#), "overflows"),
        (one(r#""dtype":"F32""#), "missing field `shape`"),
        (one(&format!(r#""dtype":"F32","shape":{:?}"#, [1; 70])), "rank 70"),
        (two("a", 4), "\"a\" is ambiguous"),
        (two("b", 2), "overlap"),
        (two("b", 6), "belong to no tensor"),
        (with_header(r#"{"__metadata__":{"k":"1","k":"2"}}"#, &[]), "\"k\" is ambiguous"),
        (with_header(r#"{"__metadata__":{"k":1}}"#, &[]), "expected a string"),
    ];
    for (bytes, cause) in cases {
        let outcome = Checkpoint::from_bytes("model.safetensors", bytes);
        assert_fails(outcome, ErrorKind::Format, &["model.safetensors", cause]);
    }
}

#[test]
fn a_file_that_changes_while_it_is_open_is_an_error_and_loaded_tensors_stay() {
    let members = [member("a", DType::U8, &[MIB])];
    let array = npy("|u1", false, &[MIB], &members[0].bytes);
    for original in [safetensors(&members), zip(&[("a.npy", &array)], true), array] {
        let overwritten = [&original[..original.len() - 4], b"new!"].concat();
        for changed in [&original[..1000], &overwritten] {
            let (_folder, path) = file("a.weights", &original);
            let checkpoint = Checkpoint::open(&path).unwrap();
            let device = cpu(4 * MIB);
            let before = checkpoint.load(&device).wait().unwrap();
            fs::write(&path, changed).unwrap();
            assert_fails(checkpoint.load(&device).wait(), ErrorKind::Io, &["a.weights", "changed"]);
            assert_holds(&before["a"], &members[0].bytes);
        }
    }
}

proptest! {
    /// Headers that are right but for a slip, to find one that only one of the two accepts.
    #[test]
    fn the_reference_crate_reads_the_same_or_refuses_too(
        tensors in prop::collection::vec(
            (prop::sample::select(DType::ALL), prop::collection::vec(0..5u64, 0..4)),
            0..5,
        ),
        slips in prop::collection::vec((any::<prop::sample::Index>(), b'0'..=b'9'), 0..2),
    ) {
        let named = |(number, (dtype, shape)): (usize, &(DType, Vec<u64>))| {
            member(&"x".repeat(number), *dtype, shape)
        };
        let mut bytes = safetensors(&tensors.iter().enumerate().map(named).collect::<Vec<_>>());
        let digits: Vec<_> = (8..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
        for (which, digit) in slips.into_iter().filter(|_| !digits.is_empty()) {
            bytes[*which.get(&digits)] = digit;
        }
        let ours = Checkpoint::from_bytes("model", bytes.clone());
        let theirs = ::safetensors::SafeTensors::deserialize(&bytes);
        prop_assert_eq!(ours.is_ok(), theirs.is_ok(), "{:?} and {:?}", ours, theirs.err());
        if let (Ok(ours), Ok(theirs)) = (ours, theirs) {
            prop_assert_eq!(ours.entries().len(), theirs.len());
            for Member { name, dtype, shape, bytes } in read_all(&ours).unwrap() {
                let view = theirs.tensor(&name).unwrap();
                prop_assert_eq!((view.dtype().to_string(), view.data()), (dtype.to_string(), &bytes[..]));
                prop_assert!(view.shape().iter().map(|&dim| dim as u64).eq(shape));
            }
        }
    }
}
