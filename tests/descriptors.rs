//! Sets with more shards than the process may open files. The limit is the whole process's.

#![cfg(all(unix, feature = "cpu", feature = "safetensors"))]

use tensorferry::{Checkpoint, CheckpointWriter, ErrorKind, Options};

#[test]
fn five_hundred_shards_are_saved_and_opened_under_256_descriptors() {
    let limit = libc::rlimit { rlim_cur: 256, rlim_max: 256 };
    // SAFETY: it only reads the structure.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let device = tensorferry::open(Options::new().device("cpu")).wait().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let save = |first: u32| {
        let add = |writer: CheckpointWriter, number: u32| {
            let tensor = device.upload([first + number], [1]).wait().unwrap();
            writer.tensors([(format!("{number:03}"), &tensor)])
        };
        let writer = (0..500).fold(CheckpointWriter::new().max_shard_size(4), add);
        writer.save(folder.path().join("model.safetensors")).wait().unwrap();
    };
    save(0);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 501);

    let sets = [(); 2].map(|()| Checkpoint::open(folder.path()).unwrap());
    for tensors in [sets[0].load(&device), sets[1].attach(&device)] {
        let values =
            tensors.wait().unwrap().into_values().map(|it| it.to_vec::<u32>().wait().unwrap()[0]);
        assert!(values.eq(0..500));
    }

    // A shard that could not stay open gives an error once it is replaced, and never the new bytes.
    save(1000);
    let read = |name| sets[0].entry(name)?.load(&device).wait()?.to_vec::<u32>().wait();
    assert_eq!(read("000").unwrap(), [0]);
    let error = read("499").unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("changed"), "{error}");
}
