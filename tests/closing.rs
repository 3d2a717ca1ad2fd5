//! Closing a device leaves nothing. This is alone in its process, to count threads and memory.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod support;

use support::{assert_holds, noisy};
use tensorferry::{MIB, Options};

fn status(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn our_threads() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names.filter(|name| name.starts_with("ferry-")).collect()
}

#[test]
fn opening_and_closing_twenty_times_leaves_no_thread_and_no_memory() {
    // SAFETY: this only makes malloc return large blocks at once, where it would keep them.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
    for info in tensorferry::devices().wait().unwrap().devices() {
        let mut resident_kib = Vec::new();
        for _ in 0..20 {
            let options = Options::new().device(info.id()).budget(8 * MIB).copy_threads(3);
            let device = tensorferry::open(options).wait().unwrap();
            let tensors = [1, 2].map(|seed| noisy(&device, 5 * MIB, seed));
            assert_holds(&tensors[0].0, &tensors[0].1);
            assert!(!our_threads().is_empty());
            drop((tensors, device));
            // The kernel lists a thread for a moment after it was joined.
            let gone = |_| {
                our_threads().is_empty() || {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                    false
                }
            };
            assert!((0..100).any(gone), "{}: {:?}", info.id(), our_threads());
            resident_kib.push(status("VmRSS:"));
        }
        // A round takes more than 20 MiB, so leaking any part of it would show.
        assert!(resident_kib[19] < resident_kib[4] + 40 * 1024, "{}: {resident_kib:?}", info.id());
    }
}
