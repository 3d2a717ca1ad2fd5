//! Saving in shards.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tensorferry::{Checkpoint, CheckpointWriter, DType, ErrorKind, Format, MIB, Result};

use crate::samples::*;
use crate::support::assert_fails;

/// Four tensors of 100 bytes, each of which is `value`.
fn version(value: u8) -> Vec<Member> {
    let filled = |name| Member { bytes: vec![value; 100], ..member(name, DType::U8, &[100]) };
    ["a", "b", "c", "d"].map(filled).into()
}

fn writer(members: &[Member]) -> CheckpointWriter {
    CheckpointWriter::new()
        .entries(Checkpoint::from_bytes("in", safetensors(members)).unwrap().entries())
}

fn save(members: &[Member], path: &Path, max_shard_size: u64) -> Result<()> {
    writer(members).max_shard_size(max_shard_size).save(path).wait()
}

#[test]
fn shards_fill_in_order_and_the_index_lists_them() {
    let members = [("a", 60), ("b", 40), ("large", 500), ("c", 1)]
        .map(|(name, len)| member(name, DType::U8, &[len]));
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("new/folder");
    let path = folder.join("model.safetensors");
    writer(&members).metadata([("format", "pt")]).max_shard_size(100).save(&path).wait().unwrap();

    let [one, two, three] = [1, 2, 3].map(|it| format!("model-0000{it}-of-00003.safetensors"));
    assert_eq!(names_in(&folder), [&one, &two, &three, INDEX]);
    let index: Value = serde_json::from_slice(&fs::read(folder.join(INDEX)).unwrap()).unwrap();
    let map = json!({"a": one, "b": one, "large": two, "c": three});
    assert_eq!(index, json!({"metadata": {"total_size": 601}, "weight_map": map}));
    assert_eq!(Checkpoint::open(folder.join(three)).unwrap().metadata()["format"], "pt");
    assert_has(&Checkpoint::open(path).unwrap(), &members);

    save(&version(0), &folder.join("model.fp16.safetensors"), 200).unwrap();
    assert_has(
        &Checkpoint::open(folder.join("model.safetensors.index.fp16.json")).unwrap(),
        &version(0),
    );
}

#[test]
fn a_save_removes_what_is_left_of_the_earlier_set_and_no_other_file() {
    let old = safetensors(&version(9));
    let listed = json!({"a": "mine.safetensors", "b": "shared.safetensors", "c": "notes.txt", "d": "sub/x.safetensors", "e": "tower.safetensors"});
    let others: [(_, &[u8]); 6] = [
        ("tower.safetensors", &old),
        ("model-00007-of-00009.safetensors", &old),
        ("notes.txt", b"mine"),
        ("other.safetensors.index.json", &index(json!({"b": "shared.safetensors"}))),
        ("shared.safetensors", &old),
        ("sub/x.safetensors", &old),
    ];
    let folder = folder(
        &[
            &others[..],
            &[(INDEX, &index(listed)), ("mine.safetensors", &safetensors(&version(9)[..1]))],
        ]
        .concat(),
    );
    let path = folder.path().join("model.safetensors");
    for (value, (size, files)) in (0..).zip([(100, 5), (200, 3), (200, 3), (400, 1), (100, 5)]) {
        save(&version(value), &path, size).unwrap();
        assert_eq!(read_all(&Checkpoint::open(folder.path()).unwrap()).unwrap(), version(value));
        assert_eq!(names_in(folder.path()).len(), others.len() + files);
        assert!(
            others
                .iter()
                .all(|(name, bytes)| fs::read(folder.path().join(name)).unwrap() == *bytes)
        );
    }
    // Its own entries are a set's old bytes for as long as they are open.
    let own = Checkpoint::open(&path).unwrap();
    CheckpointWriter::new().entries(own.entries()).max_shard_size(100).save(&path).wait().unwrap();
    assert_eq!(read_all(&Checkpoint::open(&path).unwrap()).unwrap(), read_all(&own).unwrap());
}

#[test]
fn a_save_never_replaces_the_shards_of_another_set() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = ["ckpt.100", "ckpt.200"].map(|name| folder.path().join(name));
    let save = |value, path| {
        writer(&version(value)).max_shard_size(200).save_as(path, Format::Safetensors).wait()
    };
    save(1, &first).and_then(|()| save(2, &second)).unwrap();
    let shared = index(json!({"a": "ckpt.100-00001-of-00002.safetensors"}));
    fs::write(folder.path().join("tuned.index.json"), shared).unwrap();
    assert_fails(save(3, &first), ErrorKind::InvalidInput, &["tuned.index.json"]);
    assert_eq!(read_all(&Checkpoint::open(first).unwrap()).unwrap(), version(1));
}

#[cfg(unix)]
#[test]
fn shards_are_as_private_as_the_file_that_they_replace() {
    use std::os::unix::fs::PermissionsExt;
    let (folder, path) = file("model.safetensors", b"old");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    save(&version(1), &path, 200).unwrap();
    let mode =
        |name: &String| folder.path().join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(names_in(folder.path()).iter().map(mode).collect::<Vec<_>>(), [0o600; 3]);
}

#[test]
fn a_save_that_fails_leaves_the_old_set_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    save(&version(1), &path, 200).unwrap();
    fs::create_dir(folder.path().join("model-00004-of-00004.safetensors")).unwrap();
    let before = names_in(folder.path());

    assert_fails(save(&version(2), &path, 100), ErrorKind::Io, &["00004-of-00004", "a folder"]);
    assert_fails(save(&version(2), &path, 0), ErrorKind::InvalidInput, &["0"]);
    assert_fails(
        save(&version(2), &path.with_extension("npz"), 9),
        ErrorKind::Unsupported,
        &["no shards"],
    );
    let sink = writer(&version(2)).max_shard_size(9).write_to(Vec::new(), Format::Safetensors);
    assert_fails(sink.wait(), ErrorKind::InvalidInput, &["one file"]);
    let (_input, cut) = file("last.safetensors", &safetensors(&[member("e", DType::U8, &[1])]));
    let last = Checkpoint::open(&cut).unwrap();
    fs::write(&cut, b"").unwrap();
    let failing = writer(&version(2)).entries(last.entries()).max_shard_size(201).save(&path);
    assert_fails(failing.wait(), ErrorKind::Io, &["changed"]);

    assert_eq!(names_in(folder.path()), before);
    assert_eq!(read_all(&Checkpoint::open(&path).unwrap()).unwrap(), version(1));
}

#[test]
fn a_set_that_is_opened_during_saves_is_never_a_mixture() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    save(&version(0), &path, 100).unwrap();
    let is_done = AtomicBool::new(false);
    let read = || Checkpoint::open(folder.path()).and_then(|checkpoint| read_all(&checkpoint));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let saved = (1..=30).try_for_each(|value| save(&version(value), &path, 100));
            is_done.store(true, Ordering::Relaxed);
            saved.unwrap();
        });
        while !is_done.load(Ordering::Relaxed) {
            if let Ok(members) = read() {
                assert_eq!(members, version(members[0].bytes[0]));
            }
        }
    });
    assert_eq!(read().unwrap(), version(30));
}

#[test]
fn a_mutable_tensor_is_saved_and_stays_writable() {
    let device = cpu(MIB);
    let fixed = device.upload([7u8; 4], [4]).wait().unwrap();
    let mut weight = device.alloc(DType::U8, [4]).wait().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    for step in 1..3 {
        weight.write(&[step; 4]).wait().unwrap();
        let writer = CheckpointWriter::new().tensors([("fixed", &fixed)]).max_shard_size(4);
        writer.mutable_tensors([("weight", &weight)]).save(&path).wait().unwrap();
        let saved = read_all(&Checkpoint::open(&path).unwrap()).unwrap();
        assert_eq!(saved.iter().map(|it| &it.bytes[..]).collect::<Vec<_>>(), [[7; 4], [step; 4]]);
    }
}
