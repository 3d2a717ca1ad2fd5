//! Checkpoints on a web server. The command line's tests have S3, the hub, and what needs a setting.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;
use tensorferry::{Checkpoint, CheckpointWriter, DType, ErrorKind, MIB, Options};

use crate::recognition::in_every_format;
use crate::samples::*;
use crate::support::server::{Answer, Server};
use crate::support::{assert_fails, assert_holds};

/// Under the first, a load reads in order. Under the second, it writes long answers as they arrive.
const BUDGETS: [u64; 2] = [MIB, 64 * MIB];

fn large() -> [Member; 2] {
    [member("a", DType::F32, &[1000, 2000]), member("b", DType::U8, &[3 * MIB + 1])]
}

fn serving_large() -> (Server, String) {
    let server = Server::with(&[("a.safetensors", &safetensors(&large()))]);
    let url = server.url("a.safetensors");
    (server, url)
}

#[test]
fn every_format_opens_and_a_signed_url_is_sent_as_it_is_spelled() {
    let (tensor, files) = in_every_format();
    for (_, bytes) in files {
        let server = Server::with(&[("x%2Fy%2b/a.bin", &bytes)]);
        let checkpoint = Checkpoint::open(server.url("x%2Fy%2b/a.bin?sig=a/b%3D")).unwrap();
        assert_has(&checkpoint, std::slice::from_ref(&tensor));
        for request in server.requests() {
            assert_eq!((&*request.method, &*request.target), ("GET", "/x%2Fy%2b/a.bin?sig=a/b%3D"));
        }
    }
}

#[test]
fn a_set_opens_by_its_index_its_name_and_its_folder() {
    let [a, b] = large();
    let server = Server::with(&[
        (&format!("m/{INDEX}"), &index(json!({"a": FIRST, "b": SECOND}))),
        (&format!("m/{FIRST}"), &safetensors(&[a])),
        (&format!("m/{SECOND}"), &safetensors(&[b])),
        ("m/config.json", br#"{"model_type": "llama"}"#),
    ]);
    for path in [&*format!("m/{INDEX}"), "m/model.safetensors", "m", "m/"] {
        assert_has(&Checkpoint::open(server.url(&format!("{path}?key=1"))).unwrap(), &large());
    }
    assert!(server.requests().iter().all(|request| request.target.ends_with("?key=1")));

    // A file that cannot be asked for is not taken for one that is not there.
    server.spoil(|request, answer| {
        if request.target.contains("config") {
            *answer = Answer::of(400, "");
        }
    });
    assert_fails(Checkpoint::open(server.url("m/")), ErrorKind::Io, &["config.json", "400"]);
}

#[test]
fn attaching_reads_nothing_until_a_tensor_is_used() {
    let (server, url) = serving_large();
    let checkpoint = Checkpoint::open(url).unwrap();
    assert_eq!(server.requests().len(), 1);
    let tensors = checkpoint.attach(&cpu(16 * MIB)).wait().unwrap();
    drop(checkpoint);
    assert!(server.requests().is_empty());
    assert_holds(&tensors["b"], &large()[1].bytes);
    let read: usize = server.requests().into_iter().map(|it| it.range.unwrap().len()).sum();
    assert_eq!(read, large()[1].bytes.len());
}

#[test]
fn a_load_asks_for_each_chosen_byte_once_and_in_few_requests_if_all_fit() {
    let sizes = [0, 1, 3 * MIB + 1, 7, 0, 20 * MIB + 2, 4096, MIB, 513 << 10, 0];
    let named = |(number, &size)| member(&format!("t{number:03}"), DType::U8, &[size]);
    let members: Vec<_> =
        sizes.iter().chain(&[999; 50]).chain(&[0]).enumerate().map(named).collect();
    let server = Server::with(&[("a", &safetensors(&members))]);
    let whole = Checkpoint::open(server.url("a")).unwrap();
    for (budget, left_out) in [(64 * MIB, ""), (64 * MIB, "t007"), (8 * MIB, ""), (MIB, "")] {
        let chosen = whole.entries().iter().filter(|it| it.name() != left_out);
        let checkpoint = whole.with_entries(chosen.cloned()).unwrap();
        let options = Options::new().device("cpu").budget(budget).staging_budget(budget);
        let device = tensorferry::open(options).wait().unwrap();
        server.requests();
        let mut done = Vec::new();
        let tensors =
            checkpoint.load_with_progress(&device, |it| done.push(it.done)).wait().unwrap();
        for member in members.iter().filter(|it| it.name != left_out) {
            assert_holds(&tensors[&member.name], &member.bytes);
        }
        assert!(done.is_sorted() && done.last() == Some(&checkpoint.byte_len()), "{done:?}");
        let lengths: Vec<_> =
            server.requests().into_iter().map(|it| it.range.unwrap().len()).collect();
        assert_eq!(lengths.iter().sum::<usize>() as u64, checkpoint.byte_len());
        assert!(budget < 64 * MIB || (8..=17).contains(&lengths.len()), "{lengths:?}");
    }
}

#[test]
fn a_load_past_the_budgets_sends_no_byte_twice() {
    let members: Vec<_> =
        (0..16).map(|it| member(&format!("t{it}"), DType::U8, &[2 * MIB])).collect();
    let server = Server::with(&[("a", &safetensors(&members))]);
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new().device("cpu").budget(6 * MIB).host_budget(8 * MIB);
    let device = tensorferry::open(options.spill_dir(folder.path())).wait().unwrap();
    let tensors = Checkpoint::open(server.url("a")).unwrap().load(&device).wait().unwrap();
    let stats = device.stats();
    assert!(stats.spilled > 0 && stats.bytes_from_disk == 0, "{stats:?}");
    assert!(stats.bytes_to_device <= 32 * MIB, "{stats:?}");
    members.iter().for_each(|it| assert_holds(&tensors[&it.name], &it.bytes));
}

#[test]
fn a_load_that_fails_has_let_go_of_its_tensors() {
    let (server, url) = serving_large();
    let checkpoint = Checkpoint::open(url).unwrap();
    server.spoil(|request, answer| match request.range.as_ref().unwrap().end > 11_000_000 {
        true => *answer = Answer::of(403, ""),
        false => (answer.cut, answer.stalls) = (Some(600_000), true),
    });
    let device = cpu(64 * MIB);
    for _ in 0..20 {
        assert_fails(checkpoint.load(&device).wait(), ErrorKind::Io, &["403"]);
        assert_eq!(device.stats().requested, 0);
    }
}

#[test]
fn a_long_answer_may_break_off_often_if_it_gets_on() {
    let members = [member("a", DType::U8, &[8 * MIB])];
    let server = Server::with(&[("a", &safetensors(&members))]);
    let checkpoint = |cut| {
        server.spoil(|_, answer| answer.headers.retain(|name, _| *name != "etag"));
        let checkpoint = Checkpoint::open(server.url("a")).unwrap();
        server.spoil(move |_, answer| {
            answer.headers.remove("etag");
            answer.cut = Some(cut);
        });
        checkpoint
    };
    // It is written 4 KiB at a time.
    let options = Options::new().device("cpu").staging_budget(64 << 10);
    let device = tensorferry::open(options).wait().unwrap();
    assert_holds(&checkpoint(50_000).load(&device).wait().unwrap()["a"], &members[0].bytes);
    assert_fails(checkpoint(500).load(&device).wait(), ErrorKind::Io, &["tensor \"a\""]);
}

#[test]
fn an_answer_that_is_not_the_range_that_it_names_is_an_error() {
    for change in [-1, 1, 1 << 20] {
        let (server, url) = serving_large();
        let checkpoint = Checkpoint::open(url).unwrap();
        server.spoil(move |_, it| it.body.resize(it.body.len().saturating_add_signed(change), 0));
        for budget in BUDGETS {
            assert_fails(checkpoint.load(&cpu(budget)).wait(), ErrorKind::Io, &["not as long"]);
        }
    }
}

#[test]
fn a_caller_may_be_inside_a_runtime() {
    let (_server, url) = serving_large();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        // More waits than tokio lets a task have before it must yield.
        for _ in 0..140 {
            Checkpoint::open(&url).unwrap();
        }
        let tensors = Checkpoint::open(&url).unwrap().load(&cpu(8 * MIB)).await.unwrap();
        CheckpointWriter::new().tensors(&tensors).save(&url).await.unwrap();
    });
    assert_has(&Checkpoint::open(url).unwrap(), &large());
}

#[cfg(unix)]
#[test]
fn a_forked_child_is_told_to_open_it_again() {
    let (_server, url) = serving_large();
    crate::support::in_child(Checkpoint::open(&url).unwrap(), |checkpoint| {
        assert_fails(read(&checkpoint.entries()[0]), ErrorKind::Unavailable, &["open it again"]);
    });
}

#[test]
fn a_busy_server_and_a_cut_connection_are_tried_again() {
    for (has_tags, budget) in
        [true, false].into_iter().flat_map(|it| BUDGETS.map(|budget| (it, budget)))
    {
        let (server, url) = serving_large();
        let seen = std::sync::Mutex::new(std::collections::BTreeMap::new());
        server.spoil(move |request, answer| {
            answer.headers.retain(|name, _| has_tags || *name != "etag");
            let mut seen = seen.lock().unwrap();
            let count = seen.entry(request.range.clone().unwrap().end).or_insert(0);
            *count += 1;
            match count {
                1 => *answer = Answer::of(503, "slow down"),
                2 => answer.cut = Some(0),
                3 => answer.cut = Some(1000),
                _ => {}
            }
        });
        let checkpoint = Checkpoint::open(url).unwrap();
        assert_eq!(checkpoint.warnings().iter().any(|it| it.contains("no ETag")), !has_tags);
        let tensors = checkpoint.load(&cpu(budget)).wait().unwrap();
        large().iter().for_each(|it| assert_holds(&tensors[&it.name], &it.bytes));
    }
}

#[test]
fn an_object_that_changes_during_a_load_is_an_error() {
    for is_weak in [false, true] {
        let (server, url) = serving_large();
        let count = Arc::new(AtomicUsize::new(0));
        let same = server.clone();
        server.spoil(move |_, answer| {
            if count.fetch_add(1, SeqCst) == 1 {
                let mut other = large();
                other.iter_mut().for_each(|member| member.bytes.reverse());
                same.put("a.safetensors", &safetensors(&other));
            }
            if let Some(tag) = answer.headers.get_mut("etag").filter(|_| is_weak) {
                tag.insert_str(0, "W/");
            }
        });
        let checkpoint = Checkpoint::open(url).unwrap();
        checkpoint.entries()[0].rows(..1).unwrap().checksum().wait().unwrap();
        let words = ["a.safetensors", "changed after it was opened"];
        for budget in BUDGETS {
            assert_fails(checkpoint.load(&cpu(budget)).wait(), ErrorKind::Io, &words);
        }
    }
}

#[test]
fn a_server_that_ignores_ranges_works() {
    let (server, url) = serving_large();
    server.spoil(|_, answer| *answer = Answer::of(200, safetensors(&large())));
    assert_has(&Checkpoint::open(&url).unwrap(), &large());
    server.spoil(|_, answer| *answer = Answer::of(200, vec![0; 257 << 20]));
    assert_fails(Checkpoint::open(url), ErrorKind::Unsupported, &["ignores ranges", "256 MiB"]);
}

#[test]
fn an_error_names_the_object_and_no_secret() {
    let server = Server::with(&[
        ("empty", b""),
        (INDEX, &index(json!({"a": "locked"}))),
        ("locked", &safetensors(&large())),
    ]);
    server.spoil(|request, answer| {
        if request.target.starts_with("/locked") || request.method == "PUT" {
            *answer = Answer::of(403, format!("<Code>Expired</Code>{}", &request.target[9..]));
        }
    });
    let signed = |path: &str| server.url(&format!("{path}?signature=SECRET"));
    let open = |url: String| Checkpoint::open(url).map(drop);
    let save = |url: String| CheckpointWriter::new().save(url).wait();
    let cases: [(_, _, &[_]); 10] = [
        (open(signed("absent")), ErrorKind::Io, &["/absent", "404"]),
        (open(signed("locked")), ErrorKind::Io, &["/locked", "403", "Expired"]),
        (open(signed(INDEX)), ErrorKind::Io, &["shard \"locked\"", "403"]),
        (open(signed("empty")), ErrorKind::Format, &["/empty", "is empty"]),
        (open(signed("a").replace("//", "//me:SECRET@")), ErrorKind::InvalidInput, &["password"]),
        (open("s3://me:SECRET/SECRET@b/a".into()), ErrorKind::InvalidInput, &["s3://b/a"]),
        (open("http://me:SECRET/SECRET@127.0.0.1/a".into()), ErrorKind::InvalidInput, &["1/a"]),
        (open("az://b/a?sig=SECRET".into()), ErrorKind::InvalidInput, &["environment"]),
        (save(signed("new.npz")), ErrorKind::Io, &["/new.npz", "403"]),
        (save(signed("new.txt")), ErrorKind::InvalidInput, &["/new.txt", "extension"]),
    ];
    for (outcome, kind, words) in cases {
        let error = assert_fails(outcome, kind, words);
        assert!(!format!("{error} {error:?}").contains("SECRET"), "{error:?}");
    }
}
