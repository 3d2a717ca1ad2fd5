//! Files that other projects wrote, against what their formats' own libraries read from them.
//!
//! `TENSORFERRY_FILES` lists their folders as `PATH` does. Each has an `expected.json`. Without the
//! variable, this is ignored.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use serde_json::{Map, Value, json};
use tensorferry::{Checkpoint, Device, Options, PlatformId};

fn main() -> ExitCode {
    let trials = match std::env::var_os("TENSORFERRY_FILES").filter(|folder| !folder.is_empty()) {
        Some(folders) => std::env::split_paths(&folders).flat_map(|it| trials(&it)).collect(),
        None => vec![skipped("public_files", "TENSORFERRY_FILES names no folder".into())],
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trials(folder: &Path) -> Vec<Trial> {
    let list =
        std::fs::read(folder.join("expected.json")).expect("the folder has an expected.json");
    let files: Map<String, Value> = serde_json::from_slice(&list).unwrap();
    assert!(!files.is_empty(), "expected.json lists no file");
    let required = std::env::var("TENSORFERRY_REQUIRE").unwrap_or_default();
    let mut trials = Vec::new();
    for platform in PlatformId::BUILT_IN.iter().map(|id| id.name()) {
        match tensorferry::open(Options::new().device(platform)).wait() {
            Ok(device) => trials.extend(files.iter().map(|(name, expected)| {
                let device = device.clone();
                let path = folder.join(name);
                let expected = expected.clone();
                Trial::test(format!("{platform}::{name}"), move || check(&device, &path, &expected))
            })),
            Err(error) if required.split(',').any(|name| name.trim() == platform) => {
                trials.push(Trial::test(platform, move || Err(error.into())))
            }
            Err(error) => trials.push(skipped(platform, error.to_string())),
        }
    }
    trials
}

fn skipped(name: &str, why: String) -> Trial {
    Trial::ignorable_test(name, move || Ok(Completion::ignored_with(format!("skipped: {why}"))))
}

fn check(device: &Device, path: &Path, expected: &Value) -> Result<(), Failed> {
    let opened = Checkpoint::open(path);
    if let Some(cause) = expected["error"].as_str() {
        let message = opened.unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(&*path.to_string_lossy()), "{message}");
        return Ok(());
    }
    let checkpoint = opened?;
    let mut tensors = Map::new();
    for (name, tensor) in checkpoint.load(device).wait()? {
        let dtype = tensor.dtype().name();
        let shape = tensor.shape().dims();
        let crc32c = format!("{:08x}", tensor.checksum().wait()?);
        tensors.insert(name, json!({"dtype": dtype, "shape": shape, "crc32c": crc32c}));
    }
    assert_eq!(Value::from(tensors), expected["tensors"]);
    let skipped: BTreeSet<_> = checkpoint.skipped().iter().map(|it| it.name().to_owned()).collect();
    if let Some(expected) = expected.get("skipped") {
        assert_eq!(skipped, serde_json::from_value(expected.clone())?);
    }
    Ok(())
}
