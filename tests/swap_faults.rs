//! Swapping while streams are held up, calls fail, and another program takes the card.

mod support;

use std::time::Duration;

use support::rigged::{Call, Rig};
use support::{assert_fails, assert_holds, noisy};
use tensorferry::ErrorKind::{Backend, DeviceLost};
use tensorferry::{DType, Device, ErrorKind, Kernel, MIB, Options, Pack, Tensor, cpu};

const WAYS: [fn(&Rig, Call, u32, ErrorKind); 2] = [Rig::refuse, Rig::fail_later];

fn tensors(device: &Device, count: u64) -> Vec<(Tensor, Vec<u8>)> {
    (0..count).map(|seed| noisy(device, MIB, seed)).collect()
}

fn pass(tensors: &[(Tensor, Vec<u8>)]) {
    for (tensor, bytes) in tensors {
        assert_eq!(tensor.checksum().wait().unwrap(), tensorferry::crc32c(bytes));
    }
}

fn sparse(device: &Device) -> (Tensor, Vec<u8>) {
    let bytes: Vec<u8> =
        (0..MIB).map(|index| if index % 16 == 0 { fastrand::u8(..) } else { 0 }).collect();
    (device.upload(&bytes, [MIB]).wait().unwrap(), bytes)
}

/// Waits for something that the library does by itself.
fn eventually(holds: impl Fn() -> bool) {
    let comes = (0..10_000).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        holds()
    });
    assert!(comes);
}

#[test]
fn a_swap_in_does_not_wait_for_a_swap_out_nor_the_reverse() {
    let rig = Rig::new(Options::new());
    let [(first, _), (second, _)] = &tensors(&rig.device, 2)[..] else { unreachable!() };
    second.evict().wait().unwrap();
    let gate = rig.hold(Call::ToHost);
    let leaving = first.evict();
    second.prefetch().wait().unwrap();
    assert!(first.is_on_device());
    drop(gate);
    leaving.wait().unwrap();

    let third = noisy(&rig.device, MIB, 3).0;
    let gate = rig.hold(Call::ToDevice);
    let arriving = first.prefetch();
    third.evict().wait().unwrap();
    drop(gate);
    arriving.wait().unwrap();
}

#[test]
fn the_next_tensors_arrive_while_a_kernel_runs() {
    let rig = Rig::new(Options::new().budget(3 * MIB));
    let tensors = tensors(&rig.device, 12);
    (0..3).for_each(|_| pass(&tensors));
    let idle = Kernel::new("idle").with(cpu::Source::new(|_| Ok(())));
    let gate = rig.hold(Call::Launch);
    let [] = rig.device.launch(&idle).input(&tensors[0].0).wait().unwrap();
    tensors[1].0.ready().wait().unwrap();
    assert!(tensors[1].0.is_on_device());
    drop(gate);
    pass(&tensors);
}

#[test]
fn a_failed_prefetch_is_made_up_for() {
    for fail in WAYS {
        let rig = Rig::new(Options::new().budget(4 * MIB));
        let tensors = tensors(&rig.device, 12);
        (0..3).for_each(|_| pass(&tensors));
        for (tensor, bytes) in &tensors {
            fail(&rig, Call::ToDevice, 0, Backend);
            // A use that was queued behind the failing copy fails with it, and works the next time.
            let checksum = tensor.checksum().wait().or_else(|_| tensor.checksum().wait());
            let checksum = checksum.or_else(|_| tensor.checksum().wait());
            assert_eq!(checksum.unwrap(), tensorferry::crc32c(bytes));
        }
    }
}

#[test]
fn a_tensor_that_cannot_be_packed_leaves_raw() {
    for (fail, skip) in WAYS.into_iter().flat_map(|fail| [(fail, 0), (fail, 1)]) {
        let rig = Rig::new(Options::new().pack(Pack::On));
        let (tensor, bytes) = sparse(&rig.device);
        fail(&rig, Call::Codec, skip, Backend);
        tensor.evict().wait().unwrap();
        assert_eq!(rig.device.stats().host_live, MIB);
        assert_holds(&tensor, &bytes);
    }
}

#[test]
fn auto_packs_while_the_link_is_the_bottleneck_or_the_host_is_short() {
    const SIZE: u64 = 4 * MIB;
    let rig = Rig::with_fast_packing(Options::new());
    let device = &rig.device;
    let bytes = sparse(device).1.repeat(4);
    let is_packed = || {
        let tensor = device.upload(&bytes, [SIZE]).wait().unwrap();
        let before = device.stats().bytes_to_host;
        tensor.evict().wait().unwrap();
        assert!(tensor.to_bytes().wait().unwrap() == bytes);
        device.stats().bytes_to_host - before < SIZE
    };
    let (swapped, _) = noisy(device, SIZE, 1);
    let swap_often = || {
        for _ in 0..32 {
            swapped.evict().wait().and_then(|()| swapped.prefetch().wait()).unwrap();
        }
    };
    assert!(is_packed());

    let gate = rig.hold(Call::Launch);
    let idle = Kernel::new("idle").with(cpu::Source::new(|_| Ok(())));
    let [_] = device.launch(&idle).output(DType::U8, [1]).wait().unwrap();
    swap_often();
    assert!(!is_packed());
    let unused = device.attach(&b""[..], DType::U8, [64 * MIB]).unwrap();
    device.set_host_budget(32 * MIB).wait().unwrap();
    assert!(is_packed());

    drop((gate, unused));
    assert!(!is_packed());
    swap_often();
    assert!(is_packed());
}

#[test]
fn a_failed_unpacking_loses_nothing() {
    for fail in WAYS {
        let rig = Rig::new(Options::new().pack(Pack::On));
        let (tensor, bytes) = sparse(&rig.device);
        tensor.evict().wait().unwrap();
        fail(&rig, Call::Codec, 0, Backend);
        assert_fails(tensor.prefetch().wait(), Backend, &["host to device"]);
        assert_holds(&tensor, &bytes);
    }
}

#[test]
fn packed_and_spilled_tensors_outlive_the_device() {
    let rig = Rig::new(
        Options::new().pack(Pack::On).host_budget(MIB / 2).spill_dir(std::env::temp_dir()),
    );
    let tensors = [noisy(&rig.device, MIB, 1), sparse(&rig.device)];
    rig.device.sleep().wait().unwrap();
    rig.device.wake().wait().unwrap();
    assert!(rig.device.stats().spilled == MIB && rig.device.stats().host_live > 0);
    rig.refuse(Call::Checksum, 0, DeviceLost);
    assert_fails(tensors[0].0.checksum().wait(), DeviceLost, &[]);
    for (tensor, bytes) in &tensors {
        assert!(tensor.to_bytes().wait().unwrap() == *bytes);
    }
}

#[test]
fn the_effective_budget_follows_what_another_program_leaves() {
    let rig = Rig::with_card_of(64 * MIB, Options::new().budget(32 * MIB));
    rig.take_from_card(52 * MIB as i64);
    let tensors = tensors(&rig.device, 24);
    (0..3).for_each(|_| pass(&tensors));
    let before = rig.device.stats();
    assert_eq!(before.budget, Some(32 * MIB));
    assert!((12 * MIB..13 * MIB).contains(&before.effective_budget.unwrap()), "{before:?}");
    pass(&tensors);
    assert!(rig.device.stats().bytes_to_device - before.bytes_to_device <= 17 * MIB);

    rig.take_from_card(-52 * MIB as i64);
    eventually(|| {
        pass(&tensors);
        tensors.iter().all(|(tensor, _)| tensor.is_on_device())
    });
    assert_eq!(rig.device.stats().effective_budget, Some(32 * MIB));
}

#[test]
fn memory_that_came_back_serves_a_request_at_once() {
    let rig = Rig::with_card_of(8 * MIB, Options::new());
    assert_fails(
        rig.device.zeros(DType::U8, [12 * MIB]).wait(),
        ErrorKind::OutOfMemory,
        &["card is full"],
    );
    rig.take_from_card(-8 * MIB as i64);
    rig.device.zeros(DType::U8, [12 * MIB]).wait().unwrap();
}

#[test]
fn sleep_gives_the_driver_all_of_its_memory() {
    let rig = Rig::with_card_of(64 * MIB, Options::new());
    let tensors = tensors(&rig.device, 20);
    assert!(rig.free_on_card() <= 44 * MIB);
    rig.device.sleep().wait().unwrap();
    assert_eq!(rig.free_on_card(), 64 * MIB);
    pass(&tensors);
}
