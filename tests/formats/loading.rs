//! Chosen names, rows, progress, and where tensors end up.

use futures_lite::future::{block_on, poll_once};
use tensorferry::{Checkpoint, DType, ErrorKind, MIB, Options, Progress};

use crate::samples::*;
use crate::support::{assert_fails, assert_holds};

#[test]
fn only_the_chosen_names_and_rows_cross_the_link() {
    let members = ["a", "b", "c"].map(|name| member(name, DType::U16, &[10, 6]));
    let checkpoint = Checkpoint::from_bytes("model", safetensors(&members)).unwrap();
    let device = cpu(MIB);
    let chosen = checkpoint.select(["c", "a", "c"]).unwrap();
    assert_eq!(read_all(&chosen).unwrap(), [members[2].clone(), members[0].clone()]);

    let part = checkpoint.entry("b").unwrap().rows(2..).unwrap().rows(1..=3).unwrap();
    assert_holds(&part.load(&device).wait().unwrap(), &rows(&members[1], 3..6).bytes);
    assert_eq!(device.stats().bytes_to_device, 3 * 12);

    let halves = checkpoint.entries().iter().map(|entry| entry.rows(5..).unwrap());
    let halves = checkpoint.with_entries(halves).unwrap();
    assert_has(&halves, &members.each_ref().map(|whole| rows(whole, 5..10)));
    assert_eq!(halves.metadata(), checkpoint.metadata());
}

#[test]
fn a_bad_choice_is_named() {
    let members = [member("a", DType::F4, &[4, 3]), member("scalar", DType::U8, &[])];
    let checkpoint = Checkpoint::from_bytes("model", safetensors(&members)).unwrap();
    let [a, scalar] = checkpoint.entries() else { panic!("{checkpoint:?}") };
    assert_fails(
        checkpoint.select(["a", "b"]),
        ErrorKind::InvalidInput,
        &["model", "no tensor \"b\""],
    );
    assert_fails(a.rows(2..5), ErrorKind::OutOfBounds, &["model", "\"a\"", "2..5"]);
    assert_fails(a.rows(1..2), ErrorKind::InvalidInput, &["split a byte"]);
    assert_fails(scalar.rows(..), ErrorKind::InvalidInput, &["no rows"]);
    assert_eq!(read(&a.rows(2..4).unwrap()).unwrap().bytes, members[0].bytes[3..]);
}

/// Two tensors of several pieces among small ones, read directly and through a buffer.
fn large() -> (Vec<Member>, [Checkpoint; 2]) {
    let sizes = [("a", 5), ("b", 33 * MIB + 3), ("c", 0), ("d", 17 * MIB), ("e", 9)];
    let members = sizes.map(|(name, size)| member(name, DType::U8, &[size]));
    let arrays = members.each_ref().map(|it| npy("|u1", false, &it.shape, &it.bytes));
    let named: Vec<_> =
        members.iter().zip(&arrays).map(|(it, array)| (&*it.name, &array[..])).collect();
    let files = [safetensors(&members), zip(&named, false)];
    (members.into(), files.map(|bytes| Checkpoint::from_bytes("model", bytes).unwrap()))
}

#[test]
fn a_load_past_the_budget_pauses_often_and_holds_no_host_memory_then() {
    for (count, size) in [(8, 8 * MIB), (1024, MIB / 16)] {
        let one = |number| member(&format!("{number:04}"), DType::U8, &[size]);
        let members: Vec<_> = (0..count).map(one).collect();
        let checkpoint = Checkpoint::from_bytes("model", safetensors(&members)).unwrap();
        let options = Options::new().device(tensorferry::PlatformId::CPU).budget(4 * MIB);
        let device = tensorferry::open(options.spill_dir(std::env::temp_dir())).wait().unwrap();
        let mut done = 0;
        let loading = checkpoint.load_with_progress(&device, |now| {
            assert!(now.done - std::mem::replace(&mut done, now.done) <= 24 * MIB);
            // A copy that is slow is paused midway, with its own block.
            if now.done.is_multiple_of(size) {
                device.set_host_budget(0).wait().unwrap();
                device.set_host_budget(64 * MIB).wait().unwrap();
            }
        });
        assert_eq!(loading.wait().unwrap().len(), count);
    }
}

#[test]
fn progress_rises_in_steps_from_nothing_to_all() {
    for checkpoint in large().1 {
        let device = cpu(64 * MIB);
        let mut seen = Vec::<Progress>::new();
        let loading = checkpoint.load_with_progress(&device, |now| {
            // It could not wait for the device, if the load held anything.
            device.upload([1u8], [1]).wait().unwrap();
            seen.push(now);
        });
        loading.wait().unwrap();
        let size = 50 * MIB + 17;
        assert!(seen.len() >= 5 && seen.is_sorted_by(|a, b| a.done < b.done), "{seen:?}");
        assert_eq!((seen[0].done, seen[seen.len() - 1].done), (0, size));
        assert!(seen.iter().all(|now| now.total == size));
    }
}

#[test]
fn a_load_evicts_nothing_and_moves_each_byte_once_in_any_tier() {
    let (members, checkpoints) = large();
    let spill = tempfile::tempdir().unwrap();
    for checkpoint in checkpoints {
        for (budget, host_budget, on_device) in [(96, 96, 50), (40, 96, 33), (8, 96, 0), (8, 4, 0)]
        {
            let options = Options::new().device("cpu").budget(budget * MIB).prefetch(false);
            let options = options.host_budget(host_budget * MIB).spill_dir(spill.path());
            let device = tensorferry::open(options).wait().unwrap();
            let tensors = checkpoint.load(&device).wait().unwrap();
            let stats = device.stats();
            assert_eq!(
                (stats.bytes_to_device / MIB, stats.bytes_to_host),
                (on_device, 0),
                "{stats:?}"
            );
            assert_eq!(stats.spilled > 0, host_budget == 4, "{stats:?}");
            members.iter().for_each(|member| assert_holds(&tensors[&member.name], &member.bytes));
        }
    }
}

#[test]
fn a_load_that_is_dropped_gives_its_memory_back() {
    let (members, checkpoints) = large();
    for checkpoint in checkpoints {
        let device = cpu(64 * MIB);
        let mut loading = checkpoint.load(&device);
        while device.stats().live < 33 * MIB {
            assert!(block_on(poll_once(&mut loading)).is_none());
        }
        drop(loading);
        assert_eq!(device.stats().live, 0);
        assert_holds(&checkpoint.load(&device).wait().unwrap()["b"], &members[1].bytes);
    }
}

#[test]
fn a_file_that_is_cut_during_a_load_is_an_error() {
    let (_folder, path) = file("model.safetensors", &safetensors(&large().0));
    let cut = |now: Progress| {
        if now.done > 0 {
            std::fs::File::options().write(true).open(&path).unwrap().set_len(MIB).unwrap();
        }
    };
    let loaded = Checkpoint::open(&path).unwrap().load_with_progress(&cpu(64 * MIB), cut).wait();
    assert_fails(loaded, ErrorKind::Io, &["model.safetensors", "changed"]);
}

#[test]
fn the_progress_callbacks_of_many_loads_may_wait_together() {
    const LOADS: usize = 4;
    let members = [member("a", DType::U8, &[MIB])];
    let checkpoint = Checkpoint::from_bytes("model", safetensors(&members)).unwrap();
    let device = cpu(2 * MIB);
    let (sender, receiver) = std::sync::mpsc::channel();
    for seed in 0..LOADS as u64 {
        let (tensor, bytes) = crate::support::noisy(&device, MIB, seed);
        let swap_out = move |_| assert!(tensor.swap_out().wait().unwrap().as_bytes() == bytes);
        let sender = sender.clone();
        let loading = checkpoint.load_with_progress(&device, swap_out);
        loading.on_done(move |loaded| sender.send(loaded).unwrap());
    }
    for _ in 0..LOADS {
        let loaded = receiver.recv_timeout(std::time::Duration::from_secs(60)).expect("it hangs");
        assert_holds(&loaded.unwrap()["a"], &members[0].bytes);
    }
}
