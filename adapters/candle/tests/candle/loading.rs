//! The builders, against candle's own.

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_nn::var_builder::Shard;
use tensorferry::{Checkpoint, CheckpointWriter, RangeReader};
use tensorferry_candle::var_builder;

use crate::support::*;

#[test]
fn every_dtype_shape_and_cast_is_as_in_candles_builder() {
    use DType::*;
    let shapes: [&[usize]; 5] = [&[], &[3], &[2, 0], &[5, 7], &[700, 1001]];
    let tensor = |dtype, dims| (noise(dims) * 30.0)?.abs()?.to_dtype(dtype);
    let named = [U8, U32, I64, BF16, F16, F32, F64].into_iter().flat_map(|dtype| {
        shapes.map(|dims| (format!("{dtype:?}{dims:?}"), tensor(dtype, dims).unwrap()))
    });
    let saved = save(named);
    for device in devices() {
        let ours = var_builder(saved.path.parent().unwrap(), F32, &device).unwrap();
        for (name, stored) in &saved.tensors {
            let casts = if stored.elem_count() == 0 && !stored.dtype().is_float() {
                &[][..]
            } else {
                &[F32, BF16]
            };
            for &dtype in casts.iter().chain([&stored.dtype()]) {
                let loaded = ours.to_dtype(dtype).get(stored.shape(), name).unwrap();
                assert!(loaded.device().same_device(&device));
                // The values are exact in F32. From F64, candle drops low bits before it rounds.
                assert_same(&loaded, &stored.to_dtype(F32).unwrap().to_dtype(dtype).unwrap());
            }
        }
    }
}

#[test]
fn unsigned_halves_are_widened() {
    for device in devices() {
        let bridge = bridge(&device, 4 << 20);
        let stored = bridge.device().upload([1u16, 65535], [2]).wait().unwrap();
        let mut file = Vec::new();
        let writer = CheckpointWriter::new().tensors([("w", &stored)]);
        writer.write_to(&mut file, tensorferry::Format::Safetensors).wait().unwrap();
        let vb = bridge.var_builder(&Checkpoint::from_bytes("file", file).unwrap(), DType::U32);
        assert_eq!(vb.get(2, "w").unwrap().to_vec1::<u32>().unwrap(), [1, 65535]);
    }
}

#[test]
fn tensors_are_candles_own_and_outlive_the_builder() {
    let saved = save([("w", noise(&[512, 512]))]);
    for device in devices() {
        let bridge = bridge(&device, 1 << 16);
        let loaded = bridge.var_builder(&saved.checkpoint, DType::F32).get_unchecked("w").unwrap();
        let stats = bridge.device().stats();
        let once = if device.is_cuda() { 1 << 20 } else { 0 };
        assert_eq!((stats.peak_reserved, stats.peak_host, stats.bytes_to_device), (0, 0, once));
        drop(bridge);
        assert_same(&loaded, &saved.tensors["w"]);
        loaded.zero_set().unwrap();
    }
}

#[test]
fn a_shard_is_its_part_along_any_dimension() {
    let saved = save([("w", noise(&[4, 6, 8]))]);
    for device in devices() {
        let vb = bridge(&device, 1 << 20).sharded_var_builder(&saved.checkpoint, DType::F16);
        let get =
            |dim, rank, world_size| vb.get_with_hints((), "w", Shard { dim, rank, world_size });
        let whole = saved.tensors["w"].to_dtype(DType::F16).unwrap();
        for dim in 0..3 {
            assert_same(&get(dim, 1, 2).unwrap(), &whole.chunk(2, dim).unwrap()[1]);
        }
        assert_same(&vb.get((4, 6, 8), "w").unwrap(), &whole);
        for (dim, rank, world_size) in [(3, 0, 2), (0, 2, 2), (1, 0, 4), (0, 0, 0)] {
            assert_fails(get(dim, rank, world_size), &["w has the shape"]);
        }
    }
}

#[test]
fn shards_archives_and_range_readers_load() {
    struct Ranges(Vec<u8>);
    impl RangeReader for Ranges {
        async fn size(&self) -> tensorferry::Result<u64> {
            Ok(self.0.len() as u64)
        }
        async fn read(&self, range: std::ops::Range<u64>) -> tensorferry::Result<Vec<u8>> {
            Ok(self.0[range.start as usize..range.end as usize].into())
        }
    }
    let saved = save(["a", "b"].map(|name| (name, noise(&[9, 9]))));
    let [set, archive] = ["set.safetensors", "all.npz"].map(|name| saved.path.with_file_name(name));
    let writer = || CheckpointWriter::new().entries(saved.checkpoint.entries());
    writer().max_shard_size(1).save(&set).wait().unwrap();
    writer().compress(true).save(&archive).wait().unwrap();
    let remote =
        Checkpoint::from_range_reader("remote", Ranges(std::fs::read(&saved.path).unwrap()));
    for checkpoint in [Checkpoint::open(set), Checkpoint::open(archive), remote.wait()] {
        for device in devices() {
            let vb = bridge(&device, 1 << 20).var_builder(checkpoint.as_ref().unwrap(), DType::F32);
            assert_same(&vb.get((9, 9), "b").unwrap(), &saved.tensors["b"]);
        }
    }
}

#[test]
fn what_cannot_be_loaded_is_named() {
    use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
    let saved = save([("w", noise(&[2, 32]))]);
    let gguf = saved.path.with_extension("gguf");
    let quantised = QTensor::quantize(&saved.tensors["w"], GgmlDType::Q8_0).unwrap();
    gguf_file::write(&mut std::fs::File::create(&gguf).unwrap(), &[], &[("q", &quantised)])
        .unwrap();
    let builder =
        |path, device: &Device| -> VarBuilder { var_builder(path, DType::F32, device).unwrap() };
    let builders: Vec<_> = devices().iter().map(|device| builder(&saved.path, device)).collect();
    for vb in &builders {
        assert!(vb.contains_tensor("w") && !vb.contains_tensor("x"));
        assert_fails(vb.get(2, "x"), &["cannot find tensor x"]);
        assert_fails(vb.get((32, 2), "w"), &["shape mismatch for w"]);
        assert_fails(builder(&gguf, vb.device()).get((2, 32), "q"), &["q is quantised as Q8_0"]);
    }
    std::fs::write(&saved.path, "").unwrap();
    for vb in &builders {
        assert_fails::<Tensor>(vb.get((2, 32), "w"), &["model.safetensors", "changed"]);
    }
    assert_fails(var_builder(&saved.path, DType::F32, &Device::Cpu).map(drop), &["empty"]);
}
