//! Races, made certain by holding a stream back.

mod support;

use std::sync::mpsc;
use std::time::Duration;

use futures_lite::future::poll_once;
use support::rigged::{Call, Rig};
use support::{assert_holds, noise, noisy};
use tensorferry::{Completion, DType, KIB, MIB, Options};

/// Polls for long enough that whatever was not held back would have run.
#[track_caller]
fn assert_waits<T>(completion: &mut Completion<'_, T>) {
    for _ in 0..10 {
        assert!(pollster::block_on(poll_once(&mut *completion)).is_none(), "it did not wait");
        std::thread::sleep(Duration::from_millis(3));
    }
}

#[test]
fn a_download_waits_for_the_write_and_holds_up_no_other() {
    let rig = Rig::new(Options::new());
    let ((source, bytes), (other, other_bytes)) =
        (noisy(&rig.device, MIB, 1), noisy(&rig.device, MIB, 2));
    let gate = rig.hold(Call::OnDevice);
    let copy = source.copy().wait().unwrap().freeze();
    let mut download = copy.to_bytes();
    let mut swap = copy.swap_out();
    assert_waits(&mut download);
    assert_waits(&mut swap);
    assert!(other.to_bytes().wait().unwrap() == other_bytes);
    drop(gate);
    assert!(download.wait().unwrap() == bytes);
    assert!(swap.wait().unwrap().as_bytes() == bytes);
}

#[test]
fn work_on_the_device_waits_for_the_upload_and_the_source_may_change() {
    let rig = Rig::new(Options::new());
    // Four of the smallest chunks. A longer upload may have to wait for the DMA that is held here.
    let size = 512 * KIB;
    let mut source = noise(size, 1);
    let original = noise(size, 1);
    let gate = rig.hold(Call::ToDevice);
    let tensor = rig.device.upload(&source, [size]).wait().unwrap();
    source.fill(0);
    let copy = tensor.copy().wait().unwrap().freeze();
    assert_waits(&mut copy.ready());
    drop(gate);
    assert_holds(&copy, &original);
}

#[test]
fn memory_that_is_still_read_is_not_overwritten() {
    for is_evicted in [false, true] {
        let rig = Rig::new(Options::new().budget(8 * MIB));
        let (source, bytes) = noisy(&rig.device, 4 * MIB, 1);
        source.to_host().wait().unwrap();
        let gate = rig.hold(Call::OnDevice);
        let copy = source.copy().wait().unwrap().freeze().lease().wait().unwrap();
        let _kept = is_evicted.then_some(source);
        let next = noise(4 * MIB, 2);
        let mut upload = rig.device.upload(&next, [4 * MIB]);
        assert_waits(&mut upload);
        drop(gate);
        assert_holds(&upload.wait().unwrap(), &next);
        assert_holds(copy.tensor(), &bytes);
    }
}

#[test]
fn a_write_waits_for_earlier_readers() {
    let rig = Rig::new(Options::new());
    let (source, bytes) = noisy(&rig.device, MIB, 1);
    let gate = rig.hold(Call::OnDevice);
    let copy = source.copy().wait().unwrap().freeze();
    let mut source = source.try_into_mut().unwrap();
    let next = noise(MIB, 2);
    let mut write = source.write(&next);
    assert_waits(&mut write);
    drop(gate);
    write.wait().unwrap();
    assert_holds(&copy, &bytes);
    assert_holds(&source.freeze(), &next);
}

#[test]
fn a_freed_block_is_reused_on_its_stream_without_waiting() {
    let rig = Rig::new(Options::new().budget(8 * MIB));
    let (source, bytes) = noisy(&rig.device, 4 * MIB, 1);
    let gate = rig.hold(Call::OnDevice);
    let copy = source.copy().wait().unwrap().freeze();
    drop(source);
    let zeros = rig.device.zeros(DType::U8, [4 * MIB]).wait().unwrap();
    assert_eq!(rig.device.stats().evictions, 0);
    drop(gate);
    assert_holds(&copy, &bytes);
    assert_holds(&zeros, &vec![0; 4 * MIB as usize]);
}

#[test]
fn an_upload_with_room_does_not_wait_for_unrelated_work() {
    let rig = Rig::new(Options::new());
    let (source, _) = noisy(&rig.device, 64 * KIB, 1);
    let _gate = rig.hold(Call::OnDevice);
    drop(source.copy().wait().unwrap());
    drop(source);
    let (tensor, bytes) = noisy(&rig.device, 64 * KIB, 2);
    assert!(tensor.to_bytes().wait().unwrap() == bytes);
}

#[test]
fn a_callback_runs_once_and_only_after_the_copy() {
    let rig = Rig::new(Options::new());
    let (tensor, bytes) = noisy(&rig.device, MIB, 1);
    let (sender, receiver) = mpsc::channel();
    let gate = rig.hold(Call::ToHost);
    tensor.swap_out().on_done(move |host| sender.send(host).unwrap());
    assert!(receiver.recv_timeout(Duration::from_millis(50)).is_err());
    assert!(tensor.is_on_device());
    drop(gate);
    let results: Vec<_> = receiver.iter().map(Result::unwrap).collect();
    assert!(results.len() == 1 && results[0].as_bytes() == bytes);

    let gate = rig.hold(Call::ToDevice);
    let mut swap_in = rig.device.swap_in(&results[0]);
    assert_waits(&mut swap_in);
    drop(gate);
    assert_holds(&swap_in.wait().unwrap(), &bytes);
}

#[test]
fn a_callback_may_block_on_the_library_or_panic() {
    let rig = Rig::new(Options::new());
    let (tensor, bytes) = noisy(&rig.device, MIB, 1);
    let ((sender, receiver), device) = (mpsc::channel(), rig.device.clone());
    tensor.checksum().on_done(|_| panic!("the user's own fault"));
    tensor
        .swap_out()
        .on_done(move |host| sender.send(device.swap_in(&host.unwrap()).wait()).unwrap());
    drop((tensor, rig));
    assert_holds(&receiver.recv().unwrap().unwrap(), &bytes);
}

#[test]
fn a_forgotten_download_gives_up_its_staging_and_its_tensor() {
    let rig = Rig::new(Options::new().budget(MIB).staging_budget(64 * KIB));
    let (tensor, bytes) = noisy(&rig.device, MIB, 1);
    let gate = rig.hold(Call::ToHost);
    let mut target = vec![0u8; MIB as usize];
    let mut download = tensor.read_into(&mut target);
    assert_waits(&mut download);
    std::mem::forget(download);
    drop(gate);
    let (other, other_bytes) = noisy(&rig.device, MIB, 2);
    assert_holds(&other, &other_bytes);
    assert_holds(&tensor, &bytes);
    assert!(target.iter().all(|&byte| byte == 0), "it was written outside a poll");
}

#[test]
fn a_download_whose_slot_was_taken_still_gets_its_bytes() {
    let rig = Rig::new(Options::new().staging_budget(64 * KIB));
    let (tensor, bytes) = noisy(&rig.device, MIB, 1);
    let gate = rig.hold(Call::ToHost);
    let mut download = tensor.to_bytes();
    assert_waits(&mut download);
    drop(gate);
    noisy(&rig.device, MIB, 2);
    assert!(download.wait().unwrap() == bytes);
}

#[test]
fn a_batch_takes_no_block_that_a_kernel_still_uses() {
    let rig = Rig::new(Options::new().budget(MIB));
    let sources: Vec<_> = (0..4).map(|seed| noisy(&rig.device, 64 * KIB, seed).0).collect();
    let gate = rig.hold(Call::OnDevice);
    let _copies: Vec<_> = sources.iter().map(|source| source.copy().wait().unwrap()).collect();
    drop(sources);
    let bytes = noise(64 * KIB, 9);
    let slices = vec![tensorferry::HostSlice::new(&bytes, [64 * KIB]).unwrap(); 12];
    let mut upload = rig.device.upload_many(&slices);
    assert_waits(&mut upload);
    // Those that found idle memory have not waited for the others.
    assert_eq!(rig.device.stats().bytes_to_device, (4 + 8) * 64 * KIB);
    drop(gate);
    upload.wait().unwrap().iter().for_each(|tensor| assert_holds(tensor, &bytes));
}

#[test]
fn a_batch_that_waits_for_a_kernel_holds_no_host_memory_and_brings_nothing_back() {
    let rig = Rig::new(Options::new());
    let (source, bytes) = noisy(&rig.device, 64 * KIB, 1);
    let gate = rig.hold(Call::OnDevice);
    let tensors = [source.copy().wait().unwrap().freeze(), source];
    let mut download = rig.device.download_many(&tensors);
    assert_waits(&mut download);
    assert_eq!(rig.device.stats().host_live, 0);
    tensors[1].evict().wait().unwrap();
    drop(gate);
    assert!(download.wait().unwrap().iter().all(|host| host.as_bytes() == bytes));
    assert!(!tensors[1].is_on_device());
}
