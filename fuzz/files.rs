//! Any bytes are an error, or tensors that read the same in parts and come back from every format.

#![no_main]

use tensorferry::{Checkpoint, CheckpointWriter, Entry, ErrorKind, Format, KIB, Result};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = check(bytes) {
        assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Unsupported), "{error:?}");
        assert!(error.to_string().starts_with("input.pb: "), "{error:?}");
    }
});

fn check(bytes: &[u8]) -> Result<()> {
    let checkpoint = match Checkpoint::from_bytes("input.pb", bytes.to_vec()) {
        // A good index, which has no shards here.
        Err(error) if error.to_string().contains("from_index") => return Ok(()),
        opened => opened?,
    };
    for entry in checkpoint.entries().iter().take(4) {
        let whole = read(entry, 0, entry.byte_len().min(16 * KIB))?;
        let third = whole.len() / 3;
        assert_eq!(read(entry, third as u64, third as u64).unwrap(), whole[third..2 * third]);
        if whole.len() as u64 == entry.byte_len() {
            write_and_read_back(entry, &whole);
        }
    }
    Ok(())
}

fn write_and_read_back(entry: &Entry, expected: &[u8]) {
    for format in [Format::Safetensors, Format::Npy, Format::Npz, Format::TensorProto] {
        let mut file = Vec::new();
        if let Err(error) =
            CheckpointWriter::new().entries([entry]).write_to(&mut file, format).wait()
        {
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            continue;
        }
        let back = Checkpoint::from_bytes(entry.name(), file).unwrap();
        let [back] = back.entries() else { panic!("{back:?}") };
        assert_eq!((back.dtype(), back.shape()), (entry.dtype(), entry.shape()));
        assert_eq!(read(back, 0, back.byte_len()).unwrap(), expected);
        if matches!(format, Format::Safetensors | Format::Npz) {
            assert_eq!(back.name(), entry.name());
        }
    }
}

fn read(entry: &Entry, offset: u64, len: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    entry.read_bytes(offset, &mut bytes).wait()?;
    Ok(bytes)
}
