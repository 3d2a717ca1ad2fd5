//! An open device that has nothing to do does nothing. This is alone in its process, to see its threads.

#![cfg(target_os = "linux")]

use std::fs;
use std::time::Duration;

use tensorferry::{MIB, Options};

/// For each of the library's threads, whether it sleeps and how often it has been switched out.
fn our_threads() -> Vec<(bool, Vec<String>)> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let describe = |status: String| {
        let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
        (status.contains("(sleeping)"), switches.map(String::from).collect())
    };
    statuses.filter(|status| status.starts_with("Name:\tferry-")).map(describe).collect()
}

#[test]
fn its_threads_sleep_and_its_staging_is_bounded() {
    for info in tensorferry::devices().wait().unwrap().devices() {
        let device = tensorferry::open(Options::new().device(info.id())).wait().unwrap();
        let tensor = device.upload(vec![7u8; 200 * MIB as usize], [200 * MIB]).wait().unwrap();
        tensor.to_bytes().wait().and(tensor.swap_out().wait()).unwrap();
        assert!(device.stats().staging <= 128 * MIB, "{:?}", device.stats());
        // A thread that spun or polled would never look the same twice.
        let is_still = |_| {
            let before = our_threads();
            std::thread::sleep(Duration::from_millis(300));
            !before.is_empty()
                && before.iter().all(|(sleeps, _)| *sleeps)
                && before == our_threads()
        };
        assert!((0..20).any(is_still), "{}: {:?}", info.id(), our_threads());
    }
}
