//! URLs on the command line: a web server and a hub that the tests serve, and MinIO.

#![cfg(all(feature = "object-store", feature = "hub", feature = "cpu"))]

#[allow(dead_code, reason = "the library's tests use the rest")]
#[path = "../../tests/support/server.rs"]
mod server;
mod support;

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use server::{Answer, Server};
use support::{assert_fails, report, run};
use tempfile::TempDir;
use tensorferry::{CheckpointWriter, Format, Options};

type Variables<'a> = [(&'a str, &'a str)];

/// So many tensors of 5 MiB.
fn model(tensors: u64, seed: u64) -> Vec<u8> {
    let device = tensorferry::open(Options::new().device("cpu")).wait().unwrap();
    let mut writer = CheckpointWriter::new();
    for number in 0..tensors {
        let mut bytes = vec![0u8; 5 << 20];
        fastrand::Rng::with_seed(seed * 100 + number).fill(&mut bytes);
        let tensor = device.upload(bytes, [5 << 20]).wait().unwrap();
        writer = writer.tensors([(format!("w{number:02}"), &tensor)]);
    }
    let mut bytes = Vec::new();
    writer.write_to(&mut bytes, Format::Safetensors).wait().unwrap();
    bytes
}

fn tensors(path: &str, variables: &Variables) -> Value {
    report(&["inspect", path, "--device", "cpu"], variables)["tensors"].take()
}

fn tensors_of(bytes: &[u8]) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    tensors(file.path().to_str().unwrap(), &[])
}

#[test]
fn a_stall_is_tried_again_within_bounds_and_no_log_shows_the_query() {
    let bytes = model(1, 0);
    let server = Server::with(&[("a", &bytes)]);
    // Before the answer, within it, and not at all.
    let cuts = Mutex::new([0, 1000, 0, 1000].into_iter());
    server.spoil(move |_, answer| {
        answer.cut = cuts.lock().unwrap().next();
        answer.stalls = answer.cut.is_some();
    });
    let url = server.url("a?signature=SECRET");
    let variables = [("TENSORFERRY_NETWORK_TIMEOUT", "2"), ("RUST_LOG", "trace")];
    assert_eq!(tensors(&url, &variables), tensors_of(&bytes));

    server.spoil(|_, answer| (answer.cut, answer.stalls) = (Some(0), true));
    let variables = [("TENSORFERRY_NETWORK_TIMEOUT", "0.2"), ("RUST_LOG", "trace")];
    let output = run(&["stream", &url, "--device", "cpu"], &variables);
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains("timed out") && log.contains("/a") && !log.contains("SECRET"), "{log}");
    assert_fails(&["inspect", &url], &[("TENSORFERRY_NETWORK_TIMEOUT", "soon")], 1, &["seconds"]);
}

#[test]
fn the_hub_gives_only_the_chosen_weights_and_its_cache_serves_offline() {
    let commit = "ab".repeat(20);
    let names = ["config.json", "model.safetensors", "pytorch_model.bin", "vae/other.safetensors"];
    let [main, other] = [1, 2].map(|seed| model(1, seed));
    let config = br#"{"model_type": "llama"}"#;
    let tree = names.iter().zip([config.len(), main.len(), 1, other.len()]);
    let tree =
        tree.map(|(path, size)| json!({"type": "file", "oid": "", "path": path, "size": size}));
    let tree = Value::from_iter(tree).to_string();
    let info = json!({"id": "me/tiny", "sha": commit}).to_string();
    let file = |name| format!("me/tiny/resolve/{commit}/{name}");
    let server = Server::with(&[
        ("api/models/me/tiny/revision/main", info.as_bytes()),
        (&format!("api/models/me/tiny/tree/{commit}"), tree.as_bytes()),
        (&file(names[0]), config),
        (&file(names[1]), &main),
        (&file(names[3]), &other),
    ]);
    // The first download of the weights breaks off, and the second is an error page.
    let attempts = Mutex::new(0);
    let header = commit.clone();
    server.spoil(move |request, answer| {
        if request.method == "GET" && request.target.ends_with("model.safetensors") {
            let mut attempts = attempts.lock().unwrap();
            *attempts += 1;
            match *attempts {
                1 => answer.cut = Some(1000),
                2 => *answer = Answer::of(403, "<html>expired</html>"),
                _ => {}
            }
        }
        answer.headers.insert("x-repo-commit", header.clone());
    });
    let home = tempfile::tempdir().unwrap();
    let endpoint = server.url("");
    let cache = home.path().to_str().unwrap();
    let hub = |offline| {
        [
            ("HF_HOME", cache),
            ("HF_HUB_CACHE", cache),
            ("HF_ENDPOINT", &*endpoint),
            ("HF_HUB_OFFLINE", offline),
        ]
    };
    assert_fails(&["inspect", "hf://me/tiny"], &hub("1"), 1, &["hf://me/tiny", "not in the cache"]);
    assert_eq!(tensors("hf://me/tiny", &hub("0")), tensors_of(&main));
    assert!(!server.requests().iter().any(|request| request.target.contains("pytorch_model")));
    assert_eq!(tensors("hf://me/tiny@main/vae", &hub("0")), tensors_of(&other));
    assert_fails(&["inspect", "hf://me/tiny/absent.gguf"], &hub("0"), 1, &["no file"]);
    assert_fails(&["inspect", "hf://me/absent"], &hub("0"), 1, &["me/absent", "not found"]);
    assert_fails(&["inspect", "hf://me/../x"], &hub("0"), 1, &["OWNER/MODEL"]);
    assert_fails(&["convert", "hf://me/tiny", "hf://me/tiny/a.npz"], &hub("0"), 1, &["only read"]);

    server.requests();
    assert_eq!(tensors("hf://me/tiny", &hub("1")), tensors_of(&main));
    assert!(server.requests().is_empty());
    server.spoil(|_, answer| *answer = Answer::of(503, ""));
    let output = run(&["inspect", "hf://me/tiny", "--device", "cpu"], &hub("0"));
    assert!(
        output.status.success() && String::from_utf8(output.stderr).unwrap().contains("may be old")
    );
}

/// A server on loopback with the bucket `models`.
struct Minio {
    process: Child,
    data: TempDir,
    endpoint: String,
}

impl Minio {
    const SECRET: &str = "a-secret-of-the-tests";

    fn start() -> Self {
        let data = tempfile::tempdir().unwrap();
        fs::create_dir(data.path().join("models")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(std::env::var_os("MINIO").expect("MINIO is its program"));
        command.args(["server", "--quiet", "--address", &address]).arg(data.path());
        command.envs([("MINIO_ROOT_USER", "tests"), ("MINIO_ROOT_PASSWORD", Self::SECRET)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let process = command.stdout(Stdio::null()).spawn().unwrap();
        let minio = Self { process, data, endpoint: format!("http://{address}") };
        let start = Instant::now();
        // It answers 503 until it is ready, which is retried.
        while TcpStream::connect(&address).is_err() {
            assert!(start.elapsed().as_secs() < 60, "MinIO has not started");
            std::thread::sleep(Duration::from_millis(50));
        }
        minio
    }

    /// Without keys, the client would ask the cloud's metadata service.
    fn keys(&self) -> [(&str, &str); 4] {
        [
            ("AWS_ENDPOINT_URL", &self.endpoint),
            ("AWS_ENDPOINT_URL_S3", &self.endpoint),
            ("AWS_ACCESS_KEY_ID", "tests"),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET),
        ]
    }

    /// MinIO keeps each object as a folder.
    fn names_in(&self, folder: &str) -> Vec<String> {
        let list = fs::read_dir(self.data.path().join(folder)).into_iter().flatten();
        let mut names: Vec<_> =
            list.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn unfinished_uploads(&self) -> usize {
        let root = Path::new(".minio.sys/multipart");
        let objects = self.names_in(root.to_str().unwrap());
        objects.iter().map(|it| self.names_in(root.join(it).to_str().unwrap()).len()).sum()
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

#[test]
#[ignore = "needs MINIO, the path of that server's program"]
fn s3_serves_every_command_and_a_save_replaces_a_set() {
    let minio = Minio::start();
    let keys = minio.keys();
    let [first, second] = [1, 2].map(|seed| model(5, seed));
    let source = Server::with(&[("1", &first), ("2", &second)]);
    let saved = "s3://models/a b+%ü/model.safetensors";
    let save = |from: &str, options: &[&str]| {
        report(&[&["convert", &source.url(from), saved], options].concat(), &keys);
        minio.names_in("models/a b+%ü")
    };
    assert_eq!(save("1", &[]), ["model.safetensors"]);
    assert_eq!(tensors(saved, &keys), tensors_of(&first));

    let shards = save("2", &["--max-shard-size", "16MiB"]);
    let usual = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    assert_eq!(shards, [&usual[..], &["model.safetensors.index.json"]].concat());
    for path in [saved, &format!("{saved}.index.json"), "s3://models/a b+%ü", "s3://models/a b+%ü/"]
    {
        assert_eq!(tensors(path, &keys), tensors_of(&second));
    }
    for options in [&[][..], &["--attach"]] {
        let arguments = ["stream", saved, "--device", "cpu", "--budget", "12MiB"];
        assert_eq!(report(&[&arguments, options].concat(), &keys)["verified"], true);
    }

    let again = save("1", &["--max-shard-size", "16MiB"]);
    assert!(again.len() == 3 && !usual.contains(&&*again[0]), "{again:?}");
    assert_eq!(tensors(saved, &keys), tensors_of(&first));
    report(&["convert", saved, "s3://models/copy.npz"], &keys);
    assert_eq!(tensors("s3://models/copy.npz", &keys), tensors_of(&first));
    assert_eq!(save("2", &["--max-shard-size", "1GiB"]), ["model.safetensors"]);
    assert_eq!(tensors(saved, &keys), tensors_of(&second));

    assert_fails(&["inspect", "s3://models/absent"], &keys, 1, &["s3://models/absent", "404"]);
    assert_fails(&["inspect", "s3://nothing/a"], &keys, 1, &["NoSuchBucket"]);
    let wrong = [&keys[..], &[("AWS_SECRET_ACCESS_KEY", "WRONG"), ("AWS_SESSION_TOKEN", "WRONG")]];
    let output =
        run(&["inspect", saved], &[&wrong.concat()[..], &[("RUST_LOG", "trace")]].concat());
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains(saved) && log.contains("403") && !log.contains("WRONG"), "{log}");
}

#[test]
#[ignore = "needs MINIO, the path of that server's program"]
fn a_save_that_fails_leaves_the_old_objects_and_no_parts() {
    let minio = Minio::start();
    let keys = minio.keys();
    let old = model(4, 1);
    let source = Server::with(&[("old", &old), ("new", &model(24, 2))]);
    source.spoil(|request, answer| {
        if request.range.as_ref().is_some_and(|range| range.start > 110 << 20) {
            *answer = Answer::of(403, "");
        }
    });
    let saved = "s3://models/m/model.safetensors";
    for (before, after) in
        [(&[][..], &[][..]), (&["--max-shard-size", "10MiB"], &["--max-shard-size", "60MiB"])]
    {
        report(&[&["convert", &source.url("old"), saved], before].concat(), &keys);
        let names = minio.names_in("models/m");
        let url = source.url("new");
        assert_fails(&[&["convert", &url, saved], after].concat(), &keys, 1, &["403"]);
        assert_eq!((minio.names_in("models/m"), minio.unfinished_uploads()), (names, 0));
        assert_eq!(tensors(saved, &keys), tensors_of(&old));
    }
}
