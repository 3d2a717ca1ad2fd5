//! The program as a user runs it.

mod support;

use serde_json::{Value, json};
use support::{assert_fails, report, run};

const MIB: u64 = 1 << 20;

fn checkpoint(name: &str) -> Vec<u8> {
    let header =
        json!({name: {"dtype": "U8", "shape": [3, 3], "data_offsets": [0, 9]}}).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), b"123456789"].concat()
}

fn file(bytes: &[u8]) -> (tempfile::TempPath, String) {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, bytes).unwrap();
    let text = path.to_str().unwrap().to_owned();
    (path, text)
}

#[test]
fn stream_with_room_moves_nothing_on_a_pass() {
    let report = report(&["stream", "--passes", "2", "--budget", "1GiB"], &[]);
    assert_eq!((&report["verified"], &report["tensors"]), (&json!(true), &json!(33)));
    assert_eq!(report["load"]["bytes_to_device"], report["bytes"]);
    assert_eq!(report["passes"].as_array().unwrap().len(), 2);
    assert_eq!(
        [&report["passes"][1]["bytes_to_device"], &report["passes"][1]["bytes_to_host"]],
        [0, 0]
    );
}

#[test]
fn stream_stays_within_a_budget_below_its_largest_tensor() {
    let report =
        report(&["stream"], &[("TENSORFERRY_DEVICE", "cpu"), ("TENSORFERRY_BUDGET", "16MiB")]);
    assert_eq!((&report["device"], &report["verified"]), (&json!("cpu:0"), &json!(true)));
    assert_eq!(report["budget_bytes"], 16 * MIB);
    assert!((1..=16 * MIB).contains(&report["peak_device_bytes"].as_u64().unwrap()));
    let moved = report["passes"][2]["bytes_to_device"].as_u64().unwrap();
    assert!(moved >= report["bytes"].as_u64().unwrap() - 16 * MIB);
}

#[test]
fn inspect_lists_checksums_and_escapes_names() {
    let (_file, path) = file(&checkpoint("a\u{1b}[2J"));
    let listed = report(&["inspect", &path], &[]);
    let tensor =
        json!({"name": "a\u{1b}[2J", "dtype": "U8", "shape": [3, 3], "crc32c": "e3069283"});
    assert_eq!((&listed["tensors"], &listed["skipped"]), (&json!([tensor]), &json!([])));
    let table = String::from_utf8(run(&["inspect", &path], &[]).stdout).unwrap();
    assert!(table.contains("e3069283") && !table.contains('\u{1b}'), "{table}");
}

#[test]
fn devices_accounts_for_every_platform() {
    let report = report(&["devices"], &[]);
    for platform in ["cuda", "wgpu", "cpu"] {
        let present = report["devices"]
            .as_array()
            .unwrap()
            .iter()
            .any(|d| d["id"] == format!("{platform}:0"));
        let absent = report["unavailable"]
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["platform"] == platform);
        assert_eq!(present, absent.is_none(), "{report}");
        if let Some(absent) = absent {
            assert_fails(
                &["conform", "--device", platform],
                &[],
                1,
                &[absent["reason"].as_str().unwrap()],
            );
        }
    }
}

#[test]
fn conform_reports_each_case() {
    let output = run(&["conform", "--device", "cpu", "--no-pooling", "--json"], &[]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    // The whole report is too long for a log to show which case it was.
    for case in report["cases"].as_array().unwrap() {
        assert_ne!(case["outcome"], "failed", "{case}");
    }
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let counted = report["passed"].as_u64().unwrap() + report["unsupported"].as_u64().unwrap();
    assert_eq!(counted, report["cases"].as_array().unwrap().len() as u64);
    assert_eq!((&report["failed"], &report["cases"][0]["outcome"]), (&json!(0), &json!("passed")));
}

#[test]
fn conform_picks_cases_and_runs_them_on_a_strict_card() {
    let strict = report(
        &["conform", "--strict", "--seed", "9", "a_loan_holds", "--full", "below_2048"],
        &[],
    );
    assert_eq!(
        (&strict["passed"], &strict["device_name"]),
        (&json!(2), &json!("strict CPU, seed 9"))
    );
    assert_fails(&["conform", "--device", "cpu", "below_2048"], &[], 2, &["no case", "--full"]);
    assert_fails(&["conform", "--strict", "--device", "wgpu"], &[], 2, &["--device cpu"]);
}

#[test]
fn conform_soaks_a_device() {
    let report = report(&["conform", "--device", "cpu", "--soak", "1500"], &[]);
    assert_eq!((&report["passed"], &report["soak"]["steps"]), (&json!(1), &json!(2000)));
    assert!(report["soak"]["done"].as_u64().unwrap() > 1000, "{report}");
}

#[test]
fn a_bad_file_is_named_and_ends_with_status_1() {
    let whole = checkpoint("a");
    for command in ["stream", "inspect"] {
        assert_fails(&[command, "absent.safetensors"], &[], 1, &["absent.safetensors"]);
        for (bytes, cause) in
            [(&whole[..whole.len() - 1], "cut off"), (b"plain text, no more", "not a tensor file")]
        {
            let (_file, path) = file(bytes);
            assert_fails(&[command, &path], &[], 1, &[&path, cause]);
        }
    }
}

#[test]
fn wrong_usage_ends_with_status_2() {
    assert_fails(&["stream", "--budget", "lots"], &[], 2, &["lots", "96MiB"]);
    assert_fails(&["stream", "--passes", "0"], &[], 2, &["passes"]);
    assert_fails(&["stream", "--device", "tpu"], &[], 2, &["tpu", "cuda"]);
    assert_fails(&["stream"], &[("TENSORFERRY_BUDGET", "lots")], 2, &["TENSORFERRY_BUDGET"]);
}

#[test]
fn a_flag_overrides_a_bad_variable() {
    let (_file, path) = file(&checkpoint("a"));
    let report = report(&["stream", &path, "--device", "cpu"], &[("TENSORFERRY_DEVICE", "tpu:x")]);
    assert_eq!(report["device"], "cpu:0");
}

#[test]
fn stream_spills_past_the_host_budget_only_with_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    let short = ["stream", "--device", "cpu", "--budget", "16MiB", "--host-budget", "32MiB"];
    assert_fails(&short, &[], 1, &["host's budget", "no spill folder"]);
    assert_fails(&[&short[..], &["--spill-dir", "/no/such"]].concat(), &[], 2, &["/no/such"]);
    let streamed =
        report(&[&short[..], &["--spill-dir", folder.path().to_str().unwrap()]].concat(), &[]);
    assert_eq!(streamed["verified"], true);
    assert!(streamed["peak_host_bytes"].as_u64().unwrap() <= 32 * MIB);
    assert!(streamed["passes"][2]["bytes_from_disk"].as_u64().unwrap() >= 100 * MIB);
    assert_fails(&["stream", "--pack", "maybe"], &[], 2, &["auto, on and off"]);
}

#[test]
fn a_trace_is_written_also_when_the_run_fails() {
    let (_file, path) = file(b"");
    let events = |name: &str| {
        let trace: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["name"] == name)
            .count()
    };
    let traced = ["stream", "--device", "cpu", "--budget", "96MiB", "--trace", &path];
    assert_eq!(report(&traced, &[])["tensors"], 33);
    assert!(events("checksum") == 3 * 33 && events("evict") > 0);
    assert_fails(&[&traced[..], &["--host-budget", "1MiB"]].concat(), &[], 1, &["host's budget"]);
    assert!(events("checksum") == 0 && events("memory") > 0);
    assert_fails(&["stream", "--trace", "/no/such/trace.json"], &[], 1, &["/no/such/trace.json"]);
    assert_fails(&["devices", "--trace", &path], &[], 2, &["stream and inspect"]);
}

#[test]
fn bench_measures_and_verifies_every_row() {
    let measured = report(&["bench", "--quick", "--device", "cpu"], &[]);
    let rows = measured["rows"].as_array().unwrap();
    let names: Vec<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    for name in ["round_trip", "alloc_free", "alloc_mixed", "launch", "launch_output", "replay"] {
        assert!(names.contains(&name));
    }
    assert_ne!(
        names.contains(&"load_uncached"),
        measured["not_measured"]["load_uncached"].is_string()
    );
    for name in [
        "upload",
        "upload_2_threads",
        "upload_4_threads",
        "load_first",
        "load_over_budget",
        "offload_busy",
        "download",
        "download_new",
        "download_pinned",
        "load_file",
        "save_file",
        "upload_small",
        "download_small",
        "checksum",
        "offload_pass",
        "swap_packed",
        "swap_sparse",
        "swap_random",
        "swap_duplex",
        "swap_experts",
        "swap_blocks",
        "upload_columns",
        "transpose",
    ] {
        let row = &rows[names.iter().position(|&found| found == name).unwrap()];
        assert_eq!(row["unit"], "GB/s");
        assert!(
            ["ours", "baseline", "limit"].iter().all(|&field| row[field].as_f64().unwrap() > 0.0)
        );
        assert!(row["cores"].is_f64() && row["baseline_cores"].is_f64());
        assert!(!name.starts_with("offload") || row["expert"].as_f64().unwrap() > 0.0);
    }
    assert_fails(&["bench", "nothing"], &[], 2, &["swap_packed"]);
}

#[test]
fn the_default_stream_swaps_on_each_pass() {
    let report = report(&["stream", "--device", "cpu"], &[]);
    assert_eq!((&report["budget_bytes"], &report["verified"]), (&(96 << 20).into(), &true.into()));
    let moved = report["passes"][2]["bytes_to_device"].as_u64().unwrap();
    assert!((60 << 20..100 << 20).contains(&moved), "{moved}");
}
