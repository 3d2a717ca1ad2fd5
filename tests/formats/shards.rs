//! Sharded sets, by their index.

use std::fs;

use serde_json::json;
use tempfile::TempDir;
use tensorferry::{Checkpoint, DType, ErrorKind};

use crate::samples::*;
use crate::support::assert_fails;

fn sharded() -> (TempDir, [Member; 3]) {
    let members = ["b", "c", "a"].map(|name| member(name, DType::F32, &[5]));
    let folder = folder(&[
        (INDEX, &index(json!({"a": SECOND, "b": FIRST, "c": FIRST}))),
        (FIRST, &safetensors(&members[..2])),
        (SECOND, &safetensors(&members[2..])),
    ]);
    (folder, members)
}

#[test]
fn the_index_decides_whatever_lies_beside_it() {
    let (folder, members) = sharded();
    let stray = safetensors(&[member("a", DType::U8, &[1]), member("z", DType::U8, &[1])]);
    for name in ["old.safetensors", "consolidated.safetensors", "pytorch_model.bin.index.json"] {
        fs::write(folder.path().join(name), &stray).unwrap();
    }
    for path in
        [folder.path(), &folder.path().join(INDEX), &folder.path().join("model.safetensors")]
    {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert_eq!(read_all(&checkpoint).unwrap(), members);
        assert_eq!((&*checkpoint.metadata()["format"], skipped(&checkpoint).len()), ("pt", 0));
        assert_has(&checkpoint, &members);
    }
}

#[test]
fn a_missing_or_bad_shard_is_named_when_the_set_is_opened() {
    let (folder, members) = sharded();
    let second = folder.path().join(SECOND);
    let whole = safetensors(&members[2..]);
    let cases: [(&[u8], _); 3] = [
        (&whole[..whole.len() - 1], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (&index(json!({"a": SECOND})), "not a safetensors file"),
    ];
    for (bytes, cause) in cases {
        fs::write(&second, bytes).unwrap();
        assert_fails(Checkpoint::open(folder.path()), ErrorKind::Format, &[INDEX, SECOND, cause]);
    }
    fs::remove_file(second).unwrap();
    assert_fails(
        Checkpoint::open(folder.path()),
        ErrorKind::Io,
        &[INDEX, SECOND, "missing", "1 of 2"],
    );
}

#[test]
fn what_the_index_and_its_shards_disagree_on_is_settled_or_listed() {
    let [old, new, b, extra] = [("a", 1), ("a", 2), ("b", 3), ("extra", 4)]
        .map(|(name, len)| member(name, DType::U8, &[len]));
    let folder = folder(&[
        (INDEX, &[b"\xef\xbb\xbf", &index(json!({"a": SECOND, "b": FIRST}))[..]].concat()),
        (FIRST, &safetensors_with(&[old, b.clone(), extra], json!({"rank": "0", "x": "1"}), 0)),
        (SECOND, &safetensors_with(std::slice::from_ref(&new), json!({"rank": "1", "y": "2"}), 0)),
    ]);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_has(&checkpoint, &[b, new]);
    assert_eq!(skipped(&checkpoint), ["a", "extra", "__metadata__.rank"]);
    assert_eq!(json!(checkpoint.metadata()), json!({"x": "1", "y": "2"}));
}

#[test]
fn a_shard_is_a_relative_path_that_does_not_go_up() {
    let members = [member("a", DType::U8, &[1])];
    let outer = folder(&[("secret", &safetensors(&members))]);
    let inner = outer.path().join("inner");
    let absolute = outer.path().join("secret");
    fs::create_dir_all(inner.join("sub")).unwrap();
    let open = |shard: &str| {
        fs::write(inner.join(INDEX), index(json!({"a": shard}))).unwrap();
        Checkpoint::open(&inner)
    };
    let absolute = absolute.to_str().unwrap();
    for shard in
        ["../secret", "sub/../../secret", r"..\secret", "%2E%2e/secret", "C:secret", "", absolute]
    {
        assert_fails(open(shard), ErrorKind::Format, &[INDEX, "relative path without `..`"]);
    }
    fs::copy(absolute, inner.join("sub/v1..2")).unwrap();
    assert_has(&open("./sub/v1..2").unwrap(), &members);
}

#[cfg(unix)]
#[test]
fn a_snapshot_of_links_to_blobs_opens_as_in_the_hugging_face_cache() {
    let ((blobs, members), snapshot) = (sharded(), folder(&[]));
    for (hash, name) in [INDEX, FIRST, SECOND].into_iter().enumerate() {
        let blob = blobs.path().join(hash.to_string());
        fs::rename(blobs.path().join(name), &blob).unwrap();
        std::os::unix::fs::symlink(blob, snapshot.path().join(name)).unwrap();
    }
    assert_has(&Checkpoint::open(snapshot.path()).unwrap(), &members);
    assert_has(&Checkpoint::open(snapshot.path().join(INDEX)).unwrap(), &members);
}

#[test]
fn a_bad_index_is_named() {
    let open = |json: &[u8]| Checkpoint::open(folder(&[(INDEX, json)]).path());
    let twice = open(br#"{"weight_map": {"a": "x", "a": "y"}}"#);
    assert_fails(twice, ErrorKind::Format, &["\"a\" is ambiguous"]);
    assert_fails(open(br#"{"weight_map": {"a": "#), ErrorKind::Format, &[INDEX, "cut off"]);
    let alone = Checkpoint::from_bytes(INDEX, index(json!({"a": FIRST})));
    assert_fails(alone, ErrorKind::InvalidInput, &["from_index"]);
}

#[test]
fn a_tensor_that_its_shard_lacks_fails_only_what_needs_it() {
    let (folder, members) = sharded();
    let map = json!({"a": SECOND, "b": FIRST, "c": FIRST, "extra": SECOND});
    fs::write(folder.path().join(INDEX), index(map)).unwrap();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_has(&checkpoint.select(["a", "b", "c"]).unwrap(), &members);
    let words = ["\"extra\"", SECOND];
    assert_fails(checkpoint.load(&cpu(1 << 20)).wait(), ErrorKind::Format, &words);
    assert_fails(checkpoint.attach(&cpu(1 << 20)).wait(), ErrorKind::Format, &words);
    assert_fails(checkpoint.select(["a", "extra"]), ErrorKind::Format, &words);
    assert!(checkpoint.warnings()[0].contains("\"extra\""));
    assert_fails(checkpoint.check_complete(), ErrorKind::Format, &words);
    let again = checkpoint.with_entries(checkpoint.entries().to_vec()).unwrap();
    assert_fails(again.load(&cpu(1 << 20)).wait(), ErrorKind::Format, &words);
    let entry = checkpoint.entry("a").unwrap();
    let attached = entry.attach(&cpu(1 << 20)).wait().unwrap();
    assert!(!attached.is_on_device());
    assert_eq!(attached.checksum().wait().unwrap(), entry.checksum().wait().unwrap());
}
