//! 2.5 GiB that kernels write, under 128 MiB on the device and 640 MiB on the host. This is alone in
//! its process, to read its peak memory.

#![cfg(target_os = "linux")]

#[path = "../src/kernels.rs"]
mod kernels;

use tensorferry::{DType, DeviceId, MIB, Options, PlatformId, Tensor, crc32c};

const COUNT: u32 = 160;
const WORDS: u32 = 4 << 20;

fn peak_memory() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    kib.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

fn write_and_verify(id: DeviceId) {
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new().device(id).budget(128 * MIB).host_budget(640 * MIB);
    let device = tensorferry::open(options.spill_dir(folder.path())).wait().unwrap();
    let kernels = kernels::test_kernels(id.platform());
    let axpy = kernels.iter().find(|kernel| kernel.name() == "axpy").unwrap();
    let words: Vec<u32> = (0..WORDS).map(|_| fastrand::u32(..)).collect();
    let seed = device.upload(&words, [WORDS]).wait().unwrap();

    let write = |factor: u32| {
        let launch = device.launch(axpy).input(&seed).input(&seed).output(DType::U32, [WORDS]);
        let [product] = launch.scalar(factor - 1).scalar(WORDS).grid(1024).wait().unwrap();
        product
    };
    let factors = (0..COUNT).map(|number| 2 * number + 1);
    let tensors: Vec<Tensor> = factors.clone().map(write).collect();
    let mut expected = vec![0; 4 * WORDS as usize];
    for (tensor, factor) in tensors.iter().zip(factors) {
        for (bytes, word) in expected.as_chunks_mut().0.iter_mut().zip(&words) {
            *bytes = word.wrapping_mul(factor).to_le_bytes();
        }
        assert_eq!(tensor.checksum().wait().unwrap(), crc32c(&expected), "{id}, x {factor}");
    }
    let stats = device.stats();
    assert!(stats.peak_reserved <= 128 * MIB && stats.peak_host <= 640 * MIB, "{id}: {stats:?}");
    assert!(stats.spilled >= (2560 - 128 - 640) * MIB, "{id}: {stats:?}");
    println!(
        "{id}: verified, {} MiB spilled, process peak {} MiB",
        stats.spilled / MIB,
        peak_memory() / MIB
    );
}

#[test]
fn it_is_verified_on_every_backend() {
    // The CPU comes first, before any driver is loaded.
    write_and_verify(DeviceId::new(PlatformId::CPU, 0));
    assert!(peak_memory() <= 896 * MIB, "{} MiB", peak_memory() / MIB);
    let survey = tensorferry::devices().wait().unwrap();
    let ids = survey.devices().iter().map(|info| info.id());
    ids.filter(|id| id.platform() != PlatformId::CPU && id.ordinal() == 0)
        .for_each(write_and_verify);
}
