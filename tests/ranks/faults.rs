//! Ranks that die, disagree or fail.

use std::time::Duration;

use tensorferry::ErrorKind::{self, InvalidInput};
use tensorferry::{DType, Group, MIB, Options, ReadAt, Result};

use crate::assert_holds;
use crate::launch::{DIED, PATIENT, is_real, on_ranks};
use crate::support::{assert_fails, noisy};

/// Long enough for ranks to connect on a busy machine.
const SHORT: Duration = Duration::from_secs(5);

#[test]
fn ranks_that_disagree_all_fail_and_can_go_on() {
    on_ranks(2, |it| {
        let group = it.join(PATIENT);
        let other = 1 - it.rank;
        let (tensor, bytes) = noisy(&it.device, 1000, 1);
        let own = || Some(tensor.clone().into());
        assert_fails(group.send(other, &tensor).wait(), InvalidInput, &["from 0", "from 1"]);
        assert_fails(group.recv(other).wait(), InvalidInput, &["disagree"]);
        assert_fails(group.broadcast(it.rank, own()).wait(), InvalidInput, &["disagree"]);
        let mixed = match it.rank {
            0 => group.broadcast(0, own()).map(drop),
            _ => group.all_gather(&tensor).map(drop),
        };
        assert_fails(mixed.wait(), InvalidInput, &["broadcast", "all_gather"]);
        assert_fails(group.broadcast(2, None).wait(), InvalidInput, &["no rank 2"]);
        assert_fails(group.recv(2).wait(), InvalidInput, &["no rank 2"]);
        assert_fails(group.recv(it.rank).wait(), InvalidInput, &["this one"]);
        let kind = if it.rank == 0 { InvalidInput } else { ErrorKind::Io };
        assert_fails(group.broadcast(0, None).wait(), kind, &["gives a message"]);

        for message in group.all_gather(&tensor).wait().unwrap() {
            assert_holds(&message.into_tensor().unwrap(), &bytes);
        }
    });
}

#[test]
fn a_rank_that_cannot_read_or_hold_a_tensor_tells_the_others() {
    on_ranks(2, |it| {
        let group = it.join(PATIENT);
        let short: &'static [u8] = vec![1; 30 << 20].leak();
        let cut = it.device.attach(short, DType::U8, [40 * MIB]).unwrap();
        let error = group.broadcast(0, (it.rank == 0).then(|| cut.into())).wait().unwrap_err();
        assert!(error.to_string().contains("bytes are needed of a source"), "{error}");

        let large = (it.rank == 0).then(|| noisy(&it.device, 20 * MIB, 1).0.into());
        if it.rank == 1 {
            it.device.set_host_budget(MIB).wait().unwrap();
        }
        let error = group.broadcast(0, large).wait().unwrap_err();
        assert!(error.to_string().contains("host"), "{error}");
        group.all_gather(noisy(&it.device, 10, 1).0).wait().unwrap();
    });
}

/// Ends the process when its second half is read.
struct Fatal;

impl ReadAt for Fatal {
    fn read_at(&self, offset: u64, _: &mut [u8]) -> Result<()> {
        if offset >= 20 * MIB {
            // SAFETY: it ends the process as a kill would.
            unsafe { libc::_exit(DIED) };
        }
        Ok(())
    }
}

#[test]
fn a_rank_that_dies_within_a_call_fails_the_others() {
    on_ranks(3, |it| {
        let group = it.join(SHORT);
        let (own, bytes) = noisy(&it.device, 3 * MIB, 1);
        let fatal = it.device.attach(Fatal, DType::U8, [40 * MIB]).unwrap();
        let error = group.broadcast(1, (it.rank == 1).then(|| fatal.into())).wait().unwrap_err();
        let words = ["no answer came within 5s", "NCCL", "broken off"];
        assert!(it.rank != 1 && words.iter().any(|it| error.to_string().contains(it)), "{error}");
        assert_fails(group.all_gather(&own).wait(), error.kind(), &[&error.to_string()]);
        assert_holds(&own, &bytes);
        drop(group);
        assert_holds(&own.copy().wait().unwrap().freeze(), &bytes);
    });
}

#[test]
fn a_rank_that_makes_no_call_times_the_others_out() {
    on_ranks(2, |it| {
        let group = it.join(SHORT);
        let (own, bytes) = noisy(&it.device, MIB, 1);
        group.all_gather(&own).wait().unwrap();
        if it.rank == 0 {
            assert_fails(group.all_gather(&own).wait(), ErrorKind::Unavailable, &["within 5s"]);
            assert_holds(&own, &bytes);
        }
        it.meet("end");
    });
}

#[test]
fn a_rank_that_never_joins_times_the_others_out() {
    on_ranks(1, |it| {
        let join = |device, rank| Group::join(device, rank, 2, it.id(), SHORT / 5).wait();
        assert_fails(join(&it.device, 2), InvalidInput, &["no rank 2"]);
        assert_fails(join(&it.device, 0), ErrorKind::Unavailable, &["joining", "within 1s"]);
        let cpu = tensorferry::open(Options::new().device("cpu")).wait().unwrap();
        assert_fails(join(&cpu, 0), ErrorKind::Unsupported, &["CUDA device"]);
    });
}

#[test]
fn dropping_a_group_fails_its_unfinished_calls() {
    on_ranks(2, |it| {
        let group = it.join(Duration::MAX);
        let (own, bytes) = noisy(&it.device, MIB, 1);
        group.all_gather(&own).wait().unwrap();
        if it.rank == 0 {
            let calls = [group.all_gather(&own).map(drop), group.send(1, &own)];
            std::thread::sleep(Duration::from_millis(200));
            drop(group);
            for call in calls {
                assert_fails(call.wait(), InvalidInput, &["dropped"]);
            }
            assert_holds(&own, &bytes);
        }
        it.meet("end");
    });
}

#[test]
fn a_missing_nccl_is_named() {
    on_ranks(1, |it| {
        // The first library of that name is the one that counts, and an empty one does not load.
        std::fs::write(it.folder.join("libnccl.so.2"), "").unwrap();
        match is_real() {
            true => assert!(Group::unique_id().is_ok()),
            false => drop(assert_fails(Group::unique_id(), ErrorKind::Unavailable, &["libnccl"])),
        }
    });
}
