//! Runs the program.

use std::process::{Command, Output};

use serde_json::Value;

pub fn run(arguments: &[&str], variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorferry"));
    command.env_remove("TENSORFERRY_DEVICE").env_remove("TENSORFERRY_BUDGET");
    command.args(arguments).envs(variables.iter().copied()).output().unwrap()
}

pub fn report(arguments: &[&str], variables: &[(&str, &str)]) -> Value {
    let output = run(&[arguments, &["--json"]].concat(), variables);
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(arguments: &[&str], variables: &[(&str, &str)], status: i32, words: &[&str]) {
    let output = run(arguments, variables);
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(status), 0), "{message}");
    assert!(
        words.iter().all(|word| message.contains(word)) && !message.contains("panicked"),
        "{message}"
    );
}
