//! What one real card cannot show, or must not be put through, on a mock of the CUDA driver.

#![cfg(target_os = "linux")]

mod capture;
mod graphs;
mod guest;
mod mock;
#[path = "../support/mod.rs"]
mod support;

use mock::{card, with_mock};
use support::{assert_fails, noise, noisy};
use tensorferry::{DType, ErrorKind, Kernel, MIB, Options, cuda};

fn idle_kernel() -> Kernel {
    // SAFETY: it does nothing.
    let source = unsafe { cuda::Source::ptx(".visible .entry k(.param .u64 x) { ret; }", "k", 1) };
    Kernel::new("idle").with(source.shared_memory(16))
}

fn assert_passed_over(why: &str) {
    assert_fails(
        tensorferry::open(Options::new().device("cuda")).wait(),
        ErrorKind::Unavailable,
        &[why],
    );
    let device = tensorferry::open(Options::new()).wait().unwrap();
    assert!(device.passed_over()[0].to_string().contains(why), "{:?}", device.passed_over());
}

#[test]
fn an_old_driver_is_passed_over() {
    with_mock("old", || assert_passed_over("CUDA 11.8"));
}

#[test]
fn a_stub_library_is_passed_over() {
    with_mock("stub", || assert_passed_over("STUB_LIBRARY"));
}

#[test]
fn two_cards_copy_directly() {
    with_mock("", || {
        let first = card("cuda:0", 32 * MIB);
        let second = card("cuda:1", 32 * MIB);
        let (tensor, bytes) = noisy(&first, 5 * MIB + 1, 1);
        let there = tensor.copy_to(&second).wait().unwrap();
        let back = there.copy_to(&first).wait().unwrap();
        let one = first.stats();
        let other = second.stats();
        assert_eq!([one.bytes_to_host, other.bytes_to_host, other.bytes_to_device], [0; 3]);
        assert!(
            there.to_bytes().wait().unwrap() == bytes && back.to_bytes().wait().unwrap() == bytes
        );
    });
}

#[test]
fn peers_get_access_to_all_that_they_copy() {
    with_mock("", || {
        for (maps, are_peers) in [(1, 0), (0, 0), (1, 1), (0, 1)] {
            mock::set(c"MAPS_MEMORY", maps);
            mock::set(c"ARE_PEERS", are_peers);
            mock::set(c"STAGED_COPIES", 0);
            let cards = ["cuda:0", "cuda:1"].map(|name| card(name, 32 * MIB));
            // Later pages are mapped after the first copy, and others anew after a trim.
            for (len, [from, to]) in [(1000, [0, 1]), (9 * MIB + 1, [0, 1]), (5 * MIB, [1, 0])] {
                let (tensor, bytes) = noisy(&cards[from], len, len);
                assert!(
                    tensor.copy_to(&cards[to]).wait().unwrap().to_bytes().wait().unwrap() == bytes
                );
                drop(tensor);
                cards[from].trim().wait().unwrap();
            }
            assert_eq!(mock::get(c"STAGED_COPIES"), 3 * (1 - are_peers), "mapping: {maps}");
        }
    });
}

#[test]
fn a_card_and_the_cpu_copy_through_the_host() {
    with_mock("", || {
        let card = card("cuda:1", 48 * MIB);
        let cpu = tensorferry::open(Options::new().device("cpu")).wait().unwrap();
        let (tensor, bytes) = noisy(&cpu, 40 * MIB + 3, 1);
        let back = tensor.copy_to(&card).wait().unwrap().copy_to(&cpu).wait().unwrap();
        support::assert_holds(&back, &bytes);
    });
}

#[test]
fn more_unified_memory_than_the_card_has_free_is_refused() {
    with_mock("", || {
        let device = card("cuda:0", 1024 * MIB);
        let unified = |size: u64| device.alloc_unified(DType::U8, [size], 1).wait();
        assert_fails(unified(65 * MIB), ErrorKind::OutOfMemory, &["65 MiB", "64 MiB"]);
        let first = unified(40 * MIB).unwrap();
        assert_fails(unified(40 * MIB), ErrorKind::OutOfMemory, &["beside 40 MiB"]);
        assert_eq!(device.stats().unified, 40 * MIB);
        drop(first);
        unified(40 * MIB).unwrap();
    });
}

#[test]
fn a_card_that_cannot_map_memory_and_runs_out_evicts() {
    with_mock("", || {
        let device = card("cuda:0", 1024 * MIB);
        let tensors = [1, 2, 3, 4].map(|seed| noisy(&device, 30 * MIB, seed).0);
        assert!(device.stats().evictions >= 2);
        for (tensor, seed) in tensors.iter().zip(1..) {
            assert!(
                tensor
                    .lease()
                    .wait()
                    .unwrap()
                    .tensor()
                    .rows(1..)
                    .wait()
                    .unwrap()
                    .to_bytes()
                    .wait()
                    .unwrap()
                    == noise(30 * MIB, seed)[1..]
            );
        }
    });
}

#[test]
fn a_missing_nvrtc_is_named() {
    with_mock("", || {
        // SAFETY: it is never launched.
        let kernel = Kernel::new("k").with(unsafe { cuda::Source::c("", "k", 1) });
        // Where a toolkit is installed, the error is that its NVRTC does not know the mock's card.
        assert_fails(kernel.compile(&card("cuda", MIB)), ErrorKind::Unavailable, &["NVRTC"]);
    });
}

#[test]
fn an_applications_context_and_streams_are_adopted_and_let_go() {
    with_mock("", || {
        let handle = std::ptr::without_provenance_mut;
        let owner = std::sync::Arc::new(());
        // SAFETY: the mock's contexts and streams are numbers that are always valid.
        unsafe {
            let device = cuda::raw::open(handle(2), owner.clone(), Options::new()).wait().unwrap();
            assert_eq!(
                (device.id().to_string(), cuda::raw::context(&device).unwrap()),
                ("cuda:1".into(), handle(2))
            );
            // More than a device can have at once.
            for _ in 0..100 {
                let stream = cuda::raw::adopt_stream(&device, handle(32), owner.clone()).unwrap();
                assert_eq!(cuda::raw::stream(&stream).unwrap(), handle(32));
                let (tensor, _) = noisy(&device, 100, 1);
                assert!(tensor.lend(&stream).wait().unwrap().address().is_some());
            }
            assert_eq!(std::sync::Arc::strong_count(&owner), 2);
            assert_ne!(cuda::raw::stream(&device.create_stream().unwrap()).unwrap(), handle(32));
            for (stream, why) in [(16, "another CUDA context"), (2, "per-thread")] {
                let refusal = cuda::raw::adopt_stream(&device, handle(stream), ());
                assert_fails(refusal, ErrorKind::InvalidInput, &[why]);
            }
            assert_fails(
                cuda::raw::open(handle(0), (), Options::new()).wait(),
                ErrorKind::InvalidInput,
                &["null"],
            );
        }
        assert_eq!(std::sync::Arc::strong_count(&owner), 1);
    });
}
