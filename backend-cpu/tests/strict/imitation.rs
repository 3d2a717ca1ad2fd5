//! Small cards, wgpu's limits, and faults on request.

use futures_lite::future::poll_once;
use tensorferry_backend_cpu::strict::{Fault, Request, Strict, StrictOptions};
use tensorferry_core::{DType, Device, ErrorKind, MIB, Options};

use crate::support::{assert_fails, kernel};

fn open(card: StrictOptions, options: Options) -> (Strict, Device) {
    let card = Strict::new(card);
    let device = card.open(options).wait().unwrap();
    (card, device)
}

#[test]
fn a_small_card_refuses_what_it_does_not_have() {
    let (_, told) = open(StrictOptions::new().memory(10 * MIB), Options::new());
    assert_eq!(told.stats().budget, Some(9 * MIB));

    let (card, device) =
        open(StrictOptions::new().memory(4 * MIB).tells_memory(false), Options::new());
    let tensors: Vec<_> =
        (0..8u8).map(|n| device.upload(vec![n; MIB as usize], [MIB]).wait().unwrap()).collect();
    assert!(device.stats().evictions >= 4 && card.memory_in_use() <= 4 * MIB);
    assert!(
        tensors
            .iter()
            .zip(0..)
            .all(|(tensor, n)| tensor.to_bytes().wait().unwrap() == [n; 1 << 20])
    );
    assert_fails(
        device.alloc(DType::U8, [5 * MIB]).wait(),
        ErrorKind::OutOfMemory,
        &["the card has"],
    );
    card.set_memory(16 * MIB);
    device.alloc(DType::U8, [5 * MIB]).wait().unwrap();
}

#[test]
fn wgpus_limits_are_named() {
    let (_, device) = open(StrictOptions::new().wgpu_limits(), Options::new());
    let capabilities = device.capabilities();
    assert!(
        !(capabilities.separate_streams || capabilities.addresses || capabilities.pinned_memory)
    );
    assert_fails(device.alloc(DType::U8, [257 * MIB]).wait(), ErrorKind::NeverFits, &["256 MiB"]);
    let add = kernel("add");
    let x = device.zeros(DType::U32, [1]).wait().unwrap();
    let refused = |launch: tensorferry_core::Launch<'_, 1>, limit| {
        assert_fails(launch.wait(), ErrorKind::InvalidInput, &["limit", limit]);
    };
    refused(device.launch(&add).output(DType::U32, [1]).grid(65_536), "65535");
    refused(device.launch(&add).output(DType::U8, [128 * MIB + 4]), "128 MiB");
    refused(
        (0..8).fold(device.launch(&add), |launch, _| launch.input(&x)).output(DType::U32, [1]),
        "of 8",
    );
}

#[test]
fn exactly_the_nth_request_fails() {
    let (card, device) = open(StrictOptions::new(), Options::new());
    let add = kernel("add");
    let mut x = device.upload([0u32], [1]).wait().unwrap();
    card.fail(Request::Launch, 2, Fault::Refuse);
    let mut launch =
        |_| device.launch(&add).donate(&mut x).scalar(1u32).scalar(1u32).wait().is_ok();
    assert_eq!([0, 1, 2, 3].map(&mut launch), [true, true, false, true]);
    assert_eq!((card.count(Request::Launch), x.to_vec::<u32>().wait().unwrap()), (4, vec![3]));

    card.fail(Request::Copy, 1, Fault::FailLater);
    let copies = [(); 3].map(|()| x.copy().wait().unwrap());
    assert_eq!(
        copies.map(|copy| copy.to_vec::<u32>().wait().ok()),
        [Some(vec![3]), None, Some(vec![3])]
    );
}

#[test]
fn a_kernel_whose_compilation_was_refused_is_compiled_again() {
    let ((card, device), add) = (open(StrictOptions::new(), Options::new()), kernel("add"));
    card.fail(Request::Compile, 0, Fault::Refuse);
    assert_eq!([(); 3].map(|()| add.compile(&device).is_ok()), [false, true, true]);
    assert_eq!(card.count(Request::Compile), 2);
}

#[test]
fn memory_and_pinning_fail_as_out_of_memory() {
    let (card, device) = open(StrictOptions::new(), Options::new());
    card.fail(Request::Pin, 0, Fault::RefuseFromThenOn);
    let tensor = device.upload([1u8, 2], [2]).wait().unwrap();
    assert!(!tensor.to_host().wait().unwrap().is_pinned() && device.stats().pin_fallbacks > 0);
    card.fail(Request::Allocate, 0, Fault::RefuseFromThenOn);
    assert_fails(device.alloc(DType::U8, [64 * MIB]).wait(), ErrorKind::OutOfMemory, &["injected"]);
    assert_eq!(tensor.to_bytes().wait().unwrap(), [1, 2]);
}

#[test]
fn a_checksum_that_cannot_pin_its_result_takes_no_room_from_evictions() {
    let (card, device) =
        open(StrictOptions::new(), Options::new().budget(MIB).host_budget(2 * MIB));
    card.fail(Request::Pin, 0, Fault::RefuseFromThenOn);
    let bytes = vec![1u8; MIB as usize];
    for tensor in [(); 2].map(|()| device.upload(&bytes, [MIB]).wait().unwrap()) {
        assert_eq!(tensor.checksum().wait().unwrap(), tensorferry_core::crc32c(&bytes));
    }
}

#[test]
fn a_lost_device_keeps_its_host_copies_and_a_new_one_works() {
    let (card, device) = open(StrictOptions::new(), Options::new());
    let [saved, unsaved] = [1u8, 2].map(|n| device.upload([n], [1]).wait().unwrap());
    saved.to_host().wait().unwrap();
    let _gate = card.hold(Request::CopyOnDevice);
    let copy = saved.copy().wait().unwrap().freeze();
    card.lose_device();
    assert_fails(copy.ready().wait(), ErrorKind::DeviceLost, &[]);
    assert_fails(unsaved.to_bytes().wait(), ErrorKind::DeviceLost, &[]);
    assert_eq!(saved.to_bytes().wait().unwrap(), [1]);
    let rescued = saved.copy_to(&card.open(Options::new()).wait().unwrap()).wait().unwrap();
    assert_eq!(rescued.checksum().wait().unwrap(), tensorferry_core::crc32c(&[1]));
    drop((saved, unsaved, copy, rescued, device));
    card.finish().unwrap();
}

#[test]
fn a_gate_holds_an_operation_back() {
    let (card, device) = open(StrictOptions::new(), Options::new());
    let gate = card.hold(Request::CopyToDevice);
    let mut download = device.upload([5u8], [1]).wait().unwrap().to_bytes();
    card.settle();
    assert!(pollster::block_on(poll_once(&mut download)).is_none());
    drop(gate);
    assert_eq!(download.wait().unwrap(), [5]);
}
