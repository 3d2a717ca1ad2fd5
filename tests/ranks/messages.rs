//! Tensors and trees between ranks.

use std::ffi::c_void;
use std::sync::Arc;

use tensorferry::{DType, Device, ErrorKind, Group, MIB, Message, Tensor, Tree};

use crate::assert_holds;
use crate::launch::{PATIENT, on_ranks};
use crate::support::{assert_fails, noise, noisy};

/// Odd sizes, a dtype that TensorFlow lacks, and a description that outgrows the first exchange.
fn tree(device: &Device, seed: u64) -> Tree<Tensor> {
    let leaf = |dtype: DType, shape: &[u64]| {
        let bytes = noise(shape.iter().product::<u64>() * dtype.bits() / 8, seed + dtype.bits());
        Tree::Leaf(device.upload_bytes(bytes, dtype, shape).wait().unwrap())
    };
    Tree::Tuple(vec![
        leaf(DType::F64, &[]),
        Tree::Hole,
        Tree::Tuple(vec![leaf(DType::U8, &[2, 0]), Tree::Tuple(vec![]), leaf(DType::F6E2M3, &[4])]),
        Tree::tuple((0..40 + seed).map(|count| leaf(DType::BF16, &[count, 3]))),
        leaf(DType::U8, &[3 * MIB + seed]),
    ])
}

#[track_caller]
fn assert_same(actual: Message, expected: &Tree<Tensor>) {
    let actual = actual.into_tree();
    let form = |tensor: &Tensor| (tensor.dtype(), tensor.shape().clone());
    assert_eq!(actual.map(form), expected.map(form));
    for (actual, expected) in actual.leaves().zip(expected.leaves()) {
        assert_holds(actual, &expected.to_bytes().wait().unwrap());
    }
}

#[test]
fn a_tree_arrives_whole_by_each_call() {
    on_ranks(4, |it| {
        let group = it.join(PATIENT);
        let of = |rank: u32| tree(&it.device, rank.into());
        let own = (it.rank == 2).then(|| of(2).into());
        assert_same(group.broadcast(2, own).wait().unwrap(), &of(2));

        let all = group.all_gather(of(it.rank)).wait().unwrap();
        assert_eq!(all.len(), 4);
        (0..).zip(all).for_each(|(rank, message)| assert_same(message, &of(rank)));

        match it.rank {
            3 => group.send(1, of(3)).wait().unwrap(),
            1 => assert_same(group.recv(3).wait().unwrap(), &of(3)),
            _ => {}
        }
    });
}

#[test]
fn a_tensor_travels_from_any_tier_and_past_the_budget() {
    on_ranks(2, |it| {
        let group = it.join(PATIENT);
        let large = 40 * MIB + 3;
        if it.rank == 0 {
            let (evicted, _) = noisy(&it.device, 5 * MIB, 1);
            evicted.evict().wait().unwrap();
            let source: &'static [u8] = noise(3 * MIB, 2).leak();
            let attached = it.device.attach(source, DType::U8, [3 * MIB]).unwrap();
            let view = evicted.view_rows(7..MIB).unwrap();
            // Their order is that of the calls, whichever completion is awaited.
            for tensor in [evicted, attached, view] {
                drop(group.send(1, tensor));
            }
            group.send(1, noisy(&it.device, large, 3).0).wait().unwrap();
        } else {
            let first = noise(5 * MIB, 1);
            let view = first[7..MIB as usize].to_vec();
            let expected = [first, noise(3 * MIB, 2), view, noise(large, 3)];
            let arrivals = expected.each_ref().map(|_| group.recv(0));
            for (arrival, bytes) in arrivals.into_iter().zip(&expected).rev() {
                assert_holds(&arrival.wait().unwrap().into_tensor().unwrap(), bytes);
            }
            // The pieces are those that the smallest budget allows.
            it.device.set_budget(2 * MIB).wait().unwrap();
        }
        let all = group.all_gather(noisy(&it.device, 20 * MIB, it.rank.into()).0).wait().unwrap();
        for (seed, message) in (0..).zip(all) {
            assert_holds(&message.into_tensor().unwrap(), &noise(20 * MIB, seed));
        }
        assert!(it.device.stats().peak_reserved <= 16 * MIB);
    });
}

#[test]
fn a_dead_tensor_is_its_header_alone() {
    on_ranks(2, |it| {
        let group = it.join(PATIENT);
        // Any read of it fails.
        let unreadable = it.device.attach(&[0u8][..], DType::F32, [1024, 1024]).unwrap();
        let dead = || Message::dead(&unreadable);
        let mut arrived = group.all_gather(dead()).wait().unwrap();
        match it.rank {
            0 => return group.send(1, dead()).wait().unwrap(),
            _ => arrived[1] = group.recv(0).wait().unwrap(),
        }
        let stats = it.device.stats();
        assert!(stats.bytes_to_device + stats.bytes_to_host < 4096, "{stats:?}");
        for message in arrived {
            assert!(message.is_dead());
            let tensor = message.into_tensor().unwrap();
            assert_eq!((tensor.dtype(), tensor.shape()), (DType::F32, unreadable.shape()));
            assert!(!tensor.is_on_device());
            assert_holds(&tensor, &vec![0; 4 << 20]);
        }
    });
}

#[test]
fn an_applications_communicator_is_adopted_and_let_go() {
    on_ranks(2, |it| {
        #[repr(C)]
        struct Id([u8; 128]);
        let owner = Arc::new(());
        let mut theirs = std::ptr::null_mut();
        // SAFETY: that is the function's type, and the communicator is never destroyed.
        let group = unsafe {
            let id = Id(it.id());
            let nccl = Box::leak(Box::new(libloading::Library::new("libnccl.so.2").unwrap()));
            type Init = unsafe extern "C" fn(*mut *mut c_void, u32, Id, u32) -> u32;
            assert_eq!(
                nccl.get::<Init>("ncclCommInitRank").unwrap()(&mut theirs, 2, id, it.rank),
                0
            );
            let null = Group::adopt(&it.device, std::ptr::null_mut(), (), PATIENT).wait();
            assert_fails(null, ErrorKind::InvalidInput, &["null"]);
            Group::adopt(&it.device, theirs, owner.clone(), PATIENT).wait().unwrap()
        };
        assert_eq!((group.rank(), group.size(), Arc::strong_count(&owner)), (it.rank, 2, 1));
        let own = (it.rank == 1).then(|| tree(&it.device, 1).into());
        assert_same(group.broadcast(1, own).wait().unwrap(), &tree(&it.device, 1));
    });
}
