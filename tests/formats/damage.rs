//! Files with random damage. `fuzz/` goes further, guided by coverage.

use proptest::prelude::*;
use proptest::sample::Index;
use tensorferry::{Checkpoint, DType, ErrorKind, MIB};

use crate::recognition::in_every_format;
use crate::samples::*;

#[test]
fn no_changed_bit_makes_an_archive_give_a_wrong_tensor_or_lose_one_unsaid() {
    let members = ["a", "b"].map(|name| member(name, DType::I16, &[2, 3]));
    let [a, b] = members.each_ref().map(|it| npy("<i2", true, &it.shape, &in_fortran_order(it)));
    for deflate in [false, true] {
        let archive = zip(&[("a.npy", &a), ("b.npy", &b)], deflate);
        for bit in 0..8 * archive.len() {
            let mut damaged = archive.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let Ok(checkpoint) = Checkpoint::from_bytes("a.npz", damaged) else { continue };
            assert_eq!(checkpoint.entries().len() + checkpoint.skipped().len(), 2, "bit {bit}");
            let mut readable = checkpoint.entries().iter().filter_map(|entry| read(entry).ok());
            assert!(readable.all(|member| members.contains(&member)), "bit {bit}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4096))]

    #[test]
    fn any_damage_gives_tensors_or_an_error_that_names_the_file(
        which: Index,
        edits in prop::collection::vec((any::<Index>(), 0..3usize, prop::collection::vec(any::<u8>(), 0..3)), 1..4),
    ) {
        let mut bytes = which.get(&in_every_format().1).1.clone();
        for (at, removed, added) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), added);
        }
        let outcome = Checkpoint::from_bytes("damaged", bytes).and_then(|checkpoint| {
            let mut small = checkpoint.entries().iter().filter(|entry| entry.byte_len() < MIB);
            small.try_for_each(|entry| read(entry).map(drop))
        });
        if let Err(error) = outcome {
            prop_assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Unsupported), "{error:?}");
            prop_assert!(error.to_string().starts_with("damaged: "), "{error:?}");
        }
    }
}
