//! `convert`, and what `inspect` and `stream` make of each kind of file.

mod support;

use std::fs;

use serde_json::{Value, json};
use support::{assert_fails, report, run};
use tempfile::TempDir;

struct Folder(TempDir);

impl Folder {
    /// With `model.safetensors`, which has the `U8` tensors `digits` and `zeros`.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("model.safetensors", "zeros");
        folder
    }

    fn write(&self, file: &str, second_name: &str) {
        let header = json!({
            "__metadata__": {"format": "pt"},
            "digits": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]},
            second_name: {"dtype": "U8", "shape": [1000, 1000], "data_offsets": [9, 1_000_009]},
        });
        let header = header.to_string();
        let len = (header.len() as u64).to_le_bytes();
        let parts = [&len, header.as_bytes(), b"123456789", &vec![0; 1_000_000]];
        fs::write(self.path(file), parts.concat()).unwrap();
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn count(&self) -> usize {
        fs::read_dir(self.0.path()).unwrap().count()
    }
}

fn inspect(path: &str) -> Value {
    report(&["inspect", path, "--device", "cpu"], &[])
}

fn warnings(arguments: &[&str]) -> String {
    let output = run(arguments, &[]);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_tensor_keeps_its_checksum_through_every_format() {
    let folder = Folder::new();
    let mut from = folder.path("");
    for name in ["all.NPZ", "digits.pb", "digits.npy", "last.safetensors"] {
        let to = folder.path(name);
        let converted = report(&["convert", &from, &to, "--tensor", "digits"], &[]);
        assert_eq!([&converted["tensors"], &converted["bytes"]], [1, 9]);
        let digits = json!({"name": "digits", "dtype": "U8", "shape": [9], "crc32c": "e3069283"});
        assert_eq!(inspect(&to)["tensors"], json!([digits]));
        assert_eq!(report(&["stream", &to, "--device", "cpu"], &[])["verified"], true);
        from = to;
    }
}

#[test]
fn an_attached_file_is_read_on_use_and_never_spilled() {
    let folder = Folder::new();
    let [model, spill] = ["model.safetensors", ""].map(|name| folder.path(name));
    let budgets = ["--budget", "512KiB", "--host-budget", "256KiB", "--spill-dir", &spill];
    let stream = |flags: &[&str]| {
        report(&[&["stream", &model, "--device", "cpu"], &budgets[..], flags].concat(), &[])
    };
    let attached = stream(&["--attach"]);
    assert_eq!(attached["verified"], true);
    assert_eq!([&attached["load"]["bytes_to_device"], &attached["spilled_bytes"]], [0, 0]);
    assert_eq!(stream(&[])["spilled_bytes"], 1_000_000);
}

#[test]
fn metadata_is_kept_or_its_loss_is_told() {
    let folder = Folder::new();
    let [model, copy, archive] =
        ["model.safetensors", "b.safetensors", "b.npz"].map(|it| folder.path(it));
    // No progress bar either, since this is no terminal.
    assert_eq!(warnings(&["convert", &model, &copy]), "");
    assert_eq!(tensorferry::Checkpoint::open(&copy).unwrap().metadata()["format"], "pt");

    let convert = ["convert", &copy, &archive, "--compress"];
    assert!(warnings(&convert).contains("no metadata, so it lacks [\"format\"]"));
    assert_eq!(report(&convert, &[])["dropped_metadata"], json!(["format"]));
    assert!(fs::metadata(&archive).unwrap().len() < 5000);
    assert_eq!(inspect(&archive), inspect(&model));
}

#[test]
fn every_command_tells_what_it_skips_with_the_name_escaped() {
    let folder = Folder::new();
    let name = "a\u{1b}[2J\u{9b}\u{202e}";
    let [index, out] = ["set.index.json", "out.safetensors"].map(|it| folder.path(it));
    folder.write("shard", name);
    fs::write(&index, r#"{"weight_map": {"digits": "shard"}}"#).unwrap();
    for command in [&["inspect", &index][..], &["stream", &index], &["convert", &index, &out]] {
        let command = [command, &["--device", "cpu"]].concat();
        let skipped = json!({"name": name, "reason": "it is in \"shard\", but not in the index"});
        assert_eq!(report(&command, &[])["skipped"], json!([skipped]));
        for flags in [&[][..], &["--json"]] {
            let output = run(&[&command, flags].concat(), &[]);
            let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(shown.contains("not in the index") && shown.contains("[2J"), "{shown}");
            assert!(!shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{shown}");
        }
    }
}

#[test]
fn rows_are_chosen_on_the_command_line() {
    let folder = Folder::new();
    let [model, out] = ["model.safetensors", "out.npy"].map(|it| folder.path(it));
    for (rows, expected) in [("2..5", "345"), ("7..", "89"), ("..1", "1")] {
        report(&["convert", &model, &out, "--tensor", "digits", "--rows", rows], &[]);
        assert_eq!(fs::read(&out).unwrap()[128..], *expected.as_bytes());
    }
    let part = ["stream", &model, "--device", "cpu", "--tensor", "zeros", "--rows", "1..3"];
    assert_eq!(report(&part, &[])["load"]["bytes_to_device"], 2000);
    assert_fails(&["inspect", &model, "--tensor", "digits", "--rows", "5..10"], &[], 1, &["5..10"]);
    assert_fails(&["inspect", &model, "--tensor", "digits", "--rows", "5"], &[], 2, &["0..128"]);
    assert_fails(&["inspect", &model, "--rows", "0..1"], &[], 2, &["--tensor"]);
    assert_fails(
        &["inspect", &model, "--tensor", "digit"],
        &[],
        1,
        &[&model, "no tensor \"digit\""],
    );
}

#[test]
fn a_conversion_that_cannot_be_done_writes_nothing() {
    let folder = Folder::new();
    let [model, npy, gguf] = ["model.safetensors", "out.npy", "out.gguf"].map(|it| folder.path(it));
    assert_fails(&["convert", &model, &npy], &[], 1, &[&npy, "exactly one tensor"]);
    assert_fails(&["convert", &model, &gguf], &[], 2, &[&gguf, ".safetensors"]);
    assert_fails(&["convert", &model, &npy, "--compress"], &[], 2, &[".npz"]);
    assert_fails(&["convert", &gguf, &npy], &[], 1, &[&gguf]);
    assert_eq!(folder.count(), 1);
}

/// A limit on the size of files stops it half way: by a signal, or with that ignored, by an error.
#[cfg(target_os = "linux")]
#[test]
fn a_kill_or_a_full_disk_leaves_the_old_file_whole() {
    let folder = Folder::new();
    let [model, out] = ["model.safetensors", "out.npz"].map(|it| folder.path(it));
    fs::write(&out, "old").unwrap();
    for (trap, status) in [("", None), ("trap '' XFSZ;", Some(1))] {
        let script =
            format!("{trap} ulimit -c 0; ulimit -f 200; exec \"$0\" convert \"$1\" \"$2\"");
        let arguments = ["-c", &script, env!("CARGO_BIN_EXE_tensorferry"), &model, &out];
        let output = std::process::Command::new("sh").args(arguments).output().unwrap();
        assert_eq!(output.status.code(), status, "{output:?}");
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains(&out), status.is_some());
        assert_eq!((fs::read(&out).unwrap(), folder.count()), (b"old".into(), 2));
    }
}

#[test]
fn a_slice_is_taken_in_numpys_notation() {
    let folder = Folder::new();
    let [model, out] = ["model.safetensors", "out.npy"].map(|name| folder.path(name));
    for (slice, digits) in [("2:8:3", "36"), ("-3:", "789"), ("::-4", "951"), ("[..., 4]", "5")] {
        report(&["convert", &model, &out, "--tensor", "digits", "--slice", slice], &[]);
        assert!(fs::read(&out).unwrap().ends_with(format!("\n{digits}").as_bytes()), "{slice}");
    }
    let zeros =
        |command| [command, model.as_str(), "--device", "cpu", "--tensor", "zeros", "--slice"];
    let listed = report(&[&zeros("inspect")[..], &["1:,3:30:4"]].concat(), &[]);
    assert_eq!(listed["tensors"][0]["shape"], json!([999, 7]));
    let streamed = report(&[&zeros("stream")[..], &[":,128:256", "--attach"]].concat(), &[]);
    assert_eq!([&streamed["verified"], &streamed["bytes"]], [&json!(true), &json!(128_000)]);
    for (slice, status, words) in [
        ("::0", 2, "cannot be zero"),
        ("0..4", 2, "START:STOP:STEP"),
        ("[0,2]", 2, "a list of rows"),
        ("...,...", 2, "only one"),
        (":,:1001", 1, "1001 is out of range for axis 1"),
        ("-1001", 1, "-1001 is out of range for axis 0"),
        (":,:,:", 1, "the slice has 3 dimensions"),
    ] {
        assert_fails(&[&zeros("inspect")[..], &[slice]].concat(), &[], status, &[words]);
    }
}

#[test]
fn convert_casts_the_floating_tensors_and_leaves_the_others() {
    let folder = Folder::new();
    let [model, out] = ["mixed.safetensors", "out.safetensors"].map(|name| folder.path(name));
    let header = json!({
        "ids": {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]},
        "weight": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        "packed": {"dtype": "F4", "shape": [2], "data_offsets": [8, 9]},
    });
    let header = header.to_string();
    let value = 1.012f32.to_le_bytes();
    let parts = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &value, &value, &[7]];
    fs::write(&model, parts.concat()).unwrap();
    assert!(
        warnings(&["convert", &model, &out, "--dtype", "bf16"]).contains("\"packed\" stays F4")
    );
    let listed = inspect(&out);
    let dtypes = listed["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["dtype"]);
    assert_eq!(dtypes.collect::<Vec<_>>(), ["I32", "BF16", "F4"]);
    assert!(fs::read(&out).unwrap().ends_with(&[&value[..], &[0x82, 0x3f, 7]].concat()));
    assert_fails(&["convert", &model, &out, "--dtype", "I8"], &[], 2, &["F16 or BF16"]);
}

#[test]
fn a_quantised_tensor_shows_its_encoding_and_keeps_it_through_convert() {
    let folder = Folder::new();
    let [model, out] = ["q.gguf", "q.safetensors"].map(|name| folder.path(name));
    let numbers = |all: &[u64]| all.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
    let tensor =
        [&numbers(&[1]), &b"w\x02\0\0\0"[..], &numbers(&[256, 2]), &[12, 0, 0, 0]].concat();
    let mut file = [&b"GGUF\x03\0\0\0"[..], &numbers(&[1, 0]), &tensor, &numbers(&[0])].concat();
    file.resize(96 + 288, 7);
    fs::write(&model, file).unwrap();

    let listed = &inspect(&model)["tensors"][0];
    let fields = ["dtype", "shape", "encoding", "logical_shape"].map(|field| &listed[field]);
    assert_eq!(json!(fields), json!(["U8", [2, 144], "Q4_K", [2, 256]]));
    let text = run(&["inspect", &model, "--device", "cpu"], &[]).stdout;
    assert!(String::from_utf8(text).unwrap().contains("Q4_K [2, 256]"));
    assert!(warnings(&["convert", &model, &out]).contains("not decoded"));
    assert_eq!(inspect(&out)["tensors"][0]["crc32c"], listed["crc32c"]);
    assert_eq!(tensorferry::Checkpoint::open(out).unwrap().metadata()["encoding.w"], "Q4_K");
}

#[test]
fn convert_writes_shards_and_no_command_passes_over_a_missing_tensor() {
    let folder = Folder::new();
    let [model, set, out] =
        ["model.safetensors", "set", "set/model.safetensors"].map(|it| folder.path(it));
    report(&["convert", &model, &out, "--max-shard-size", "1MB"], &[]);
    assert_eq!(fs::read_dir(&set).unwrap().count(), 3);
    assert_eq!(inspect(&set), inspect(&model));
    assert!(warnings(&["convert", &model, &out]).contains("older set"));
    assert!(
        warnings(&["inspect", &set, "--device", "cpu"]).contains("model.safetensors.index.json")
    );
    assert_fails(
        &["convert", &model, "a.npz", "--max-shard-size", "1MB"],
        &[],
        2,
        &[".safetensors"],
    );

    let index = folder.path("extra.index.json");
    let map = json!({"digits": "model.safetensors", "extra": "model.safetensors"});
    fs::write(&index, json!({"weight_map": map}).to_string()).unwrap();
    assert_fails(&["convert", &index, &out], &[], 1, &["\"extra\""]);
    assert_fails(&["stream", &index, "--device", "cpu"], &[], 1, &["\"extra\""]);
    let listed = run(&["inspect", &index, "--device", "cpu"], &[]);
    assert!(
        listed.status.code() == Some(1)
            && String::from_utf8(listed.stdout).unwrap().contains("digits")
    );
    report(&["convert", &index, &out, "--tensor", "digits"], &[]);
}

#[test]
#[cfg(unix)]
fn a_kill_at_any_moment_of_a_sharded_save_leaves_the_old_set_or_the_new() {
    use std::process::{Command, Stdio};
    let folder = Folder::new();
    let out = folder.path("set/model.safetensors");
    let version = |value: u8| {
        let tensor = |at: usize| json!({"dtype": "U8", "shape": [1], "data_offsets": [at, at + 1]});
        let header = Value::from_iter((0..24).map(|at| (at.to_string(), tensor(at)))).to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[value; 24]].concat()
    };
    let inputs = [0, 1].map(|value| folder.path(&format!("{value}.safetensors")));
    let start = |value: usize| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorferry"));
        command.args(["convert", &inputs[value], &out, "--max-shard-size", "1"]);
        command.stdout(Stdio::null()).spawn().unwrap()
    };
    let saved = || {
        let set = tensorferry::Checkpoint::open(&out).unwrap();
        let checksums = set.entries().iter().map(|entry| entry.checksum().wait().unwrap());
        let checksums: Vec<_> = checksums.collect();
        assert_eq!(checksums, [checksums[0]; 24]);
        usize::from(checksums[0] == tensorferry::crc32c(&[1]))
    };
    (0..2).for_each(|value| fs::write(&inputs[value], version(value as u8)).unwrap());
    let began = std::time::Instant::now();
    assert!(start(0).wait().unwrap().success());
    let whole = began.elapsed();
    for step in 0..60 {
        let mut child = start(1 - saved());
        std::thread::sleep(whole * step / 40);
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let next = 1 - saved();
    assert!(start(next).wait().unwrap().success());
    assert_eq!((saved(), fs::read_dir(folder.path("set")).unwrap().count()), (next, 25));
}
