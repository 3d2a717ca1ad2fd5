//! The bytes that `stream` moves for SmolLM2-135M-Instruct, whose `model.safetensors` `SMOLLM2` names.

use std::process::Command;

use serde_json::Value;

/// The model's size, and the bytes that each of four passes moves, both ways together.
fn stream(flags: &[&str]) -> (f64, Vec<f64>) {
    let model = std::env::var("SMOLLM2").expect("SMOLLM2 names the model's file");
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorferry"));
    let output =
        command.args(["stream", &model, "--passes", "4", "--json"]).args(flags).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["tensors"], &report["verified"]), (&272.into(), &true.into()));
    let moved = |pass: &Value| {
        pass["bytes_to_device"].as_f64().unwrap() + pass["bytes_to_host"].as_f64().unwrap()
    };
    (
        report["bytes"].as_f64().unwrap(),
        report["passes"].as_array().unwrap().iter().map(moved).collect(),
    )
}

#[test]
#[ignore = "needs the model"]
fn under_192_mib_a_pass_moves_at_most_three_fifths_of_it() {
    let (size, passes) = stream(&["--budget", "192MiB", "--pack", "off"]);
    assert!(passes.iter().all(|&moved| moved <= 0.6 * size), "{passes:?}");
    // The embedding is a fifth of the model, and must not leave for a small tensor.
    assert!(passes[1..].iter().all(|&moved| moved <= 0.4 * size), "{passes:?}");
}

#[test]
#[ignore = "needs the model"]
fn under_32_mib_packing_moves_far_fewer_bytes() {
    let [raw, packed] = ["off", "on"].map(|pack| stream(&["--budget", "32MiB", "--pack", pack]).1);
    assert!((2..4).all(|pass| raw[pass] >= 1.38 * packed[pass]), "{raw:?} against {packed:?}");
}
