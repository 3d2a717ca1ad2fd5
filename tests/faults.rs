//! A backend that fails gives typed errors, and loses nothing that could be kept.

mod support;

use support::rigged::{Call, Rig};
use support::{assert_fails, assert_holds, noise, noisy};
use tensorferry::ErrorKind::{Backend, DeviceLost, OutOfMemory};
use tensorferry::transfer::{Download, TransferManager, Upload};
use tensorferry::{DType, Direction, ErrorKind, MIB, Options, ReadAt, Result};

/// Faults that a call returns, and faults that only its event shows.
const WAYS: [fn(&Rig, Call, u32, ErrorKind); 2] = [Rig::refuse, Rig::fail_later];

#[test]
fn a_failed_copy_says_in_which_direction() {
    for fail in WAYS {
        let rig = Rig::new(Options::new());
        let (tensor, bytes) = noisy(&rig.device, 8 * MIB, 1);
        let check = |outcome: Result<()>, direction: Direction| {
            let error = assert_fails(outcome, Backend, &[&direction.to_string(), "injected"]);
            assert_eq!(error.direction(), Some(direction));
        };
        fail(&rig, Call::ToDevice, 1, Backend);
        let upload = rig.device.upload(&bytes, [8 * MIB]).wait();
        check(upload.and_then(|tensor| tensor.ready().wait()), Direction::HostToDevice);
        fail(&rig, Call::ToHost, 1, Backend);
        check(tensor.to_bytes().wait().map(drop), Direction::DeviceToHost);
        fail(&rig, Call::OnDevice, 0, Backend);
        check(
            tensor.copy().wait().and_then(|copy| copy.freeze().ready().wait()),
            Direction::DeviceToDevice,
        );
        assert_holds(&tensor, &bytes);
    }
}

#[test]
fn a_late_failure_fails_what_depends_on_it_and_nothing_else() {
    let rig = Rig::new(Options::new().budget(8 * MIB));
    let (source, bytes) = noisy(&rig.device, MIB, 1);
    let gate = rig.hold(Call::OnDevice);
    let sound = source.copy().wait().unwrap().freeze();
    rig.fail_later(Call::OnDevice, 0, Backend);
    let failed = source.copy().wait().unwrap().freeze();
    let derived = failed.rows(1..).wait().unwrap();
    drop(gate);
    for _ in ["on the device", "evicted"] {
        assert_fails(derived.to_bytes().wait(), Backend, &["injected"]);
        assert_fails(derived.checksum().wait(), Backend, &["injected"]);
        assert_fails(failed.swap_out().wait(), Backend, &["injected"]);
        assert_holds(&sound, &bytes);
        rig.device.zeros(DType::U8, [8 * MIB]).wait().unwrap();
    }
    let mut rewritten = failed.try_into_mut().unwrap();
    rewritten.write(&bytes).wait().unwrap();
    assert_holds(&rewritten.freeze(), &bytes);
}

#[test]
fn a_scatter_that_is_refused_midway_fails_its_tensor_in_every_tier() {
    for call in [Call::ToDevice, Call::OnDevice] {
        let rig = Rig::new(Options::new().budget(8 * MIB));
        let rows = noisy(&rig.device, 2 * MIB, 1).0.reshape([512, 4096]).unwrap();
        let host = rows.to_host().wait().unwrap();
        let cache = noisy(&rig.device, 4 * MIB, 2).0.reshape([1024, 4096]).unwrap();
        // Its backup must not come back as its value.
        cache.to_host().wait().unwrap();
        let mut cache = cache.try_into_mut().unwrap();
        let indices: Vec<_> = (0..512).map(|n| n * 389 % 1024).collect();
        let source = if call == Call::ToDevice { host.select() } else { rows.select() };
        rig.refuse(call, 450, Backend);
        assert_fails(cache.scatter_rows(&indices, source).wait(), Backend, &["injected"]);
        for _ in ["on the device", "evicted"] {
            assert_fails(cache.to_vec::<u8>().wait(), Backend, &["injected"]);
            rig.device.zeros(DType::U8, [8 * MIB]).wait().unwrap();
        }
    }
}

#[test]
fn a_failed_swap_or_eviction_loses_nothing() {
    for fail in WAYS {
        for pinned_budget in [0, 256 * MIB] {
            let rig = Rig::new(Options::new().budget(4 * MIB).pinned_budget(pinned_budget));
            let (tensor, bytes) = noisy(&rig.device, 4 * MIB, 1);
            fail(&rig, Call::ToHost, 0, Backend);
            assert_fails(tensor.swap_out().wait(), Backend, &["device to host"]);
            fail(&rig, Call::ToHost, 0, Backend);
            assert_fails(rig.device.zeros(DType::U8, [MIB]).wait(), Backend, &["evict"]);
            assert_holds(&tensor, &bytes);

            let host = tensor.swap_out().wait().unwrap();
            fail(&rig, Call::ToDevice, 0, Backend);
            assert_fails(rig.device.swap_in(&host).wait(), Backend, &["host to device"]);
            fail(&rig, Call::ToDevice, 0, Backend);
            assert_fails(tensor.checksum().wait(), Backend, &["host to device"]);
            assert_holds(&tensor, &bytes);
        }
    }
}

#[test]
fn a_callback_gets_the_error_of_its_copy() {
    let rig = Rig::new(Options::new());
    let (tensor, _) = noisy(&rig.device, MIB, 1);
    let (sender, receiver) = std::sync::mpsc::channel();
    rig.fail_later(Call::ToHost, 0, Backend);
    tensor.swap_out().on_done(move |host| sender.send(host).unwrap());
    assert_fails(receiver.recv().unwrap(), Backend, &["device to host"]);
    assert!(receiver.recv().is_err());
}

#[test]
fn pinning_that_fails_at_any_call_falls_back() {
    for skip in 0..3 {
        let rig = Rig::new(Options::new());
        rig.refuse(Call::Pin, skip, OutOfMemory);
        let (tensor, bytes) = noisy(&rig.device, 16 * MIB, 1);
        assert_holds(&tensor, &bytes);
        let host = tensor.swap_out().wait().unwrap();
        assert_holds(&rig.device.swap_in(&host).wait().unwrap(), &bytes);
        assert!(rig.device.stats().pin_fallbacks > 0 && !host.is_pinned());
    }
}

#[test]
fn the_drivers_refusal_evicts_where_there_is_no_budget() {
    let rig = Rig::with_card_of(40 * MIB, Options::new());
    assert_eq!(rig.device.stats().budget, None);
    let sizes = [17 * MIB, MIB, 20 * MIB, 3 * MIB, 18 * MIB, 100];
    let tensors = sizes.map(|size| noisy(&rig.device, size, size));
    tensors.iter().for_each(|(tensor, bytes)| assert_holds(tensor, bytes));
    assert_fails(
        rig.device.alloc(DType::U8, [41 * MIB]).wait(),
        OutOfMemory,
        &["the card is full", "41 MiB"],
    );
    tensors.iter().for_each(|(tensor, bytes)| assert_holds(tensor, bytes));
}

#[test]
fn host_copies_stay_readable_when_the_device_is_lost() {
    for fail in WAYS {
        let rig = Rig::new(Options::new());
        let ((swapped, bytes), (resident, _)) =
            (noisy(&rig.device, MIB, 1), noisy(&rig.device, MIB, 2));
        swapped.swap_out().wait().unwrap();
        fail(&rig, Call::Checksum, 0, DeviceLost);
        assert_fails(resident.checksum().wait(), DeviceLost, &[]);
        assert_fails(resident.to_bytes().wait(), DeviceLost, &[]);
        assert_fails(rig.device.alloc(DType::U8, [1]).wait(), DeviceLost, &[]);
        assert!(swapped.to_bytes().wait().unwrap() == bytes);
    }
}

#[test]
fn a_source_that_panics_is_an_error() {
    struct Panics;
    impl ReadAt for Panics {
        fn read_at(&self, offset: u64, _: &mut [u8]) -> Result<()> {
            assert!(offset < 3 * MIB, "past the end");
            Ok(())
        }
    }
    let rig = Rig::new(Options::new().budget(8 * MIB));
    assert_fails(rig.device.load(Panics, DType::U8, [8 * MIB]).wait(), Backend, &["past the end"]);
    assert_holds(&noisy(&rig.device, 8 * MIB, 1).0, &noise(8 * MIB, 1));
}

#[test]
fn a_manager_cannot_hide_a_failed_batch() {
    struct Swallows;
    impl TransferManager for Swallows {
        fn upload(&self, upload: Upload<'_>) -> Result<()> {
            upload.through_staging().or(Ok(()))
        }

        fn download(&self, download: Download<'_, '_>) -> Result<()> {
            download.through_staging().or(Ok(()))
        }
    }
    let rig = Rig::with_manager(u64::MAX, || Swallows, Options::new());
    let (tensor, bytes) = noisy(&rig.device, 8 * MIB, 1);
    rig.fail_later(Call::ToHost, 1, Backend);
    assert_fails(tensor.to_bytes().wait().map(drop), Backend, &["injected"]);
    let mut tensor = tensor.try_into_mut().unwrap();
    rig.refuse(Call::ToDevice, 0, Backend);
    assert_fails(tensor.write_bytes(0, &[0; 4]).wait(), Backend, &["injected"]);
    assert_holds(&tensor.freeze(), &bytes);
}
