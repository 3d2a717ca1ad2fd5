//! Reading safetensors files, good and bad.

mod support;

use std::fs;
use std::path::PathBuf;

use serde_json::json;
use support::{assert_fails, assert_holds, noise};
use tempfile::TempDir;
use tensorferry::{Checkpoint, DType, Device, ErrorKind, MIB, Options, PlatformId, Source};

fn cpu(budget: u64) -> Device {
    tensorferry::open(Options::new().device(PlatformId::CPU).budget(budget)).wait().unwrap()
}

fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

type Member = (&'static str, DType, Vec<u64>, Vec<u8>);

fn member(name: &'static str, dtype: DType, shape: &[u64]) -> Member {
    let size = shape.iter().product::<u64>() * dtype.bits() / 8;
    (name, dtype, shape.to_vec(), noise(size, size))
}

fn encode(members: &[Member], padding: usize) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, dtype, shape, bytes) in members {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype.name(), "shape": shape, "data_offsets": offsets});
        data.extend(bytes);
    }
    with_header(&format!("{header}{}", " ".repeat(padding)), &data)
}

fn file(bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

fn assert_loads(members: &[Member], padding: usize, budget: u64) {
    let (_folder, path) = file(&encode(members, padding));
    let tensors = Checkpoint::open(&path).unwrap().load(&cpu(budget)).wait().unwrap();
    fs::write(&path, "loading copied, so this does not matter").unwrap();
    assert_eq!(tensors.len(), members.len());
    for (name, dtype, shape, bytes) in members {
        assert_eq!((tensors[*name].dtype(), tensors[*name].shape().dims()), (*dtype, &shape[..]));
        assert_holds(&tensors[*name], bytes);
    }
}

#[test]
fn tensors_are_exact_at_any_alignment() {
    for padding in 0..8 {
        assert_loads(&[member("a", DType::U8, &[3]), member("b", DType::F32, &[5])], padding, MIB);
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
    assert_loads(&members, 0, MIB);
    assert_loads(&[], 0, MIB);
}

#[test]
fn a_checkpoint_and_its_tensors_may_exceed_the_budget() {
    let sizes = [("a", MIB / 2), ("b", 3 * MIB + 1), ("c", MIB), ("d", MIB - 1)];
    assert_loads(&sizes.map(|(name, size)| member(name, DType::U8, &[size])), 0, MIB);
}

#[test]
fn entries_keep_the_files_order_and_their_own_bytes() {
    let (_folder, path) =
        file(&encode(&[member("z", DType::U8, &[3]), member("a", DType::U8, &[4])], 0));
    let checkpoint = Checkpoint::open(path).unwrap();
    assert!(checkpoint.entries().iter().map(|entry| entry.name()).eq(["z", "a"]));
    assert!(checkpoint.get("b").is_none());
    assert_fails(
        checkpoint.get("z").unwrap().read_at(0, &mut [0; 4]),
        ErrorKind::OutOfBounds,
        &["3 bytes"],
    );
}

#[test]
fn a_bad_file_is_named_with_the_likely_cause() {
    let good = encode(&[member("a", DType::F32, &[5])], 0);
    let one = |fields: &str| {
        with_header(&format!(r#"{{"a":{{{fields},"data_offsets":[0,4]}}}}"#), &[0; 4])
    };
    let cases: [(Vec<u8>, &str); 14] = [
        (vec![], "empty"),
        (good[..5].into(), "cut off"),
        (good[..20].into(), "cut off"),
        (good[..good.len() - 1].into(), "cut off"),
        ([&good[..], b"x"].concat(), "after its last tensor"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n".into(), "Git LFS"),
        (b"\n<!DOCTYPE html><title>404</title>".into(), "HTML"),
        (b"PK\x03\x04 and so on, and on".into(), "PyTorch"),
        (b"just some words in a text file".into(), "not a safetensors file"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "limit"),
        (with_header("{nonsense", &[]), "header is invalid"),
        (one(r#""dtype":"F33","shape":[1]"#), "F33"),
        (one(r#""dtype":"F32","shape":[2]"#), "header is invalid"),
        (one(&format!(r#""dtype":"F32","shape":{:?}"#, [1; 65])), "rank 65"),
    ];
    for (bytes, cause) in cases {
        let (_folder, path) = file(&bytes);
        assert_fails(Checkpoint::open(path), ErrorKind::Format, &["model.safetensors", cause]);
    }
    let (folder, _) = file(&good);
    assert_fails(Checkpoint::open(folder.path().join("absent")), ErrorKind::Io, &["absent"]);
    assert_fails(Checkpoint::open(folder.path()), ErrorKind::Io, &["folder"]);
}

#[test]
fn a_file_that_changes_while_it_is_open_is_an_error() {
    let original = encode(&[member("a", DType::U8, &[MIB])], 0);
    let overwritten = [&original[..original.len() - 4], b"new!"].concat();
    for changed in [&original[..1000], &overwritten] {
        let (_folder, path) = file(&original);
        let checkpoint = Checkpoint::open(&path).unwrap();
        fs::write(&path, changed).unwrap();
        assert_fails(
            checkpoint.load(&cpu(MIB)).wait(),
            ErrorKind::Io,
            &["model.safetensors", "changed"],
        );
    }
}
