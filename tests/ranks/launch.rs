//! Runs a test in one process for each rank.
//!
//! They get the mock driver and the mock NCCL. With `TEST_NCCL=real` they share the first real card, on
//! which NCCL takes them for different hosts.

use std::env::{var, var_os};
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use tensorferry::{Device, Group, MIB, Options};

use crate::mock::{build, eventually};

/// How a rank ends that a test kills.
pub const DIED: i32 = 42;
pub const PATIENT: Duration = Duration::from_secs(60);

pub struct Rank {
    pub rank: u32,
    pub size: u32,
    pub device: Device,
    /// All ranks have the same.
    pub folder: PathBuf,
}

pub fn is_real() -> bool {
    var("TEST_NCCL").is_ok_and(|it| it == "real")
}

pub fn on_ranks(size: u32, test: impl FnOnce(&Rank)) {
    if let Ok(rank) = var("TEST_RANK") {
        let device = tensorferry::open(Options::new().device("cuda").budget(16 * MIB)).wait();
        let folder = var_os("MOCK_NCCL").unwrap().into();
        return test(&Rank { rank: rank.parse().unwrap(), size, device: device.unwrap(), folder });
    }
    let folder = tempfile::tempdir().unwrap();
    if !is_real() {
        build("libcuda.rs", &[], &folder.path().join("libcuda.so"));
        build("libnccl.rs", &[], &folder.path().join("libnccl.so.2"));
    }
    let start = |rank: u32| {
        let mut rerun = Command::new(std::env::current_exe().unwrap());
        rerun.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        rerun.env("TEST_RANK", rank.to_string()).env("MOCK_NCCL", folder.path());
        rerun.env("NCCL_HOSTID", rank.to_string()).env("NCCL_SOCKET_IFNAME", "lo");
        if !is_real() {
            rerun.env("LD_LIBRARY_PATH", folder.path());
        }
        rerun.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    let mut failures = String::new();
    for (rank, output) in ranks.into_iter().map(|it| it.wait_with_output().unwrap()).enumerate() {
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let has_passed = output.status.success() && text.contains(" 1 passed");
        if !(has_passed || output.status.code() == Some(DIED)) || text.contains("panicked") {
            failures += &format!("rank {rank}, {}: {text}\n", output.status);
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

impl Rank {
    /// What rank 0 makes, on every rank.
    pub fn shared(&self, name: &str, make: impl FnOnce() -> Vec<u8>) -> PathBuf {
        let path = self.folder.join(name);
        if self.rank == 0 {
            fs::write(path.with_extension("new"), make()).unwrap();
            fs::rename(path.with_extension("new"), &path).unwrap();
        }
        eventually(|| path.exists());
        path
    }

    /// Waits for all ranks, without NCCL.
    pub fn meet(&self, name: &str) {
        let mark = |rank| self.folder.join(format!("{name}-{rank}"));
        fs::write(mark(self.rank), "").unwrap();
        eventually(|| (0..self.size).all(|rank| mark(rank).exists()));
    }

    pub fn id(&self) -> [u8; 128] {
        let path = self.shared("id", || Group::unique_id().unwrap().into());
        self.meet("start");
        fs::read(path).unwrap().try_into().unwrap()
    }

    pub fn join(&self, timeout: Duration) -> Group {
        Group::join(&self.device, self.rank, self.size, self.id(), timeout).wait().unwrap()
    }
}
