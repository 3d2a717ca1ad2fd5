use std::collections::HashMap;
use std::fmt::Debug;
use std::path::PathBuf;

use candle_core::{DType, Device, Result, Tensor};
use tempfile::TempDir;
use tensorferry::{Checkpoint, Options};
use tensorferry_candle::Bridge;

pub fn devices() -> Vec<Device> {
    let mut devices = vec![Device::Cpu];
    if cfg!(feature = "cuda") {
        devices.extend([Device::new_cuda_with_stream(0), Device::new_cuda(0)].map(Result::unwrap));
    }
    devices
}

/// On a GPU, tensors are large enough for a missing wait to show.
pub fn width(device: &Device) -> usize {
    if device.is_cuda() { 2048 } else { 128 }
}

pub fn bridge(device: &Device, budget: usize) -> Bridge {
    Bridge::open(device, Options::new().budget(budget as u64)).unwrap()
}

/// Values whose products keep their size.
pub fn noise(dims: &[usize]) -> Tensor {
    let scale = (*dims.last().unwrap_or(&1) as f32).max(1.0).sqrt().recip();
    Tensor::randn(0.0, scale, dims, &Device::Cpu).unwrap()
}

pub struct Saved {
    pub checkpoint: Checkpoint,
    pub path: PathBuf,
    pub tensors: HashMap<String, Tensor>,
    _folder: TempDir,
}

pub fn save(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Saved {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
    candle_core::safetensors::save(&tensors, &path).unwrap();
    Saved { checkpoint: Checkpoint::open(&path).unwrap(), path, tensors, _folder: folder }
}

fn values(tensor: &Tensor) -> (DType, &[usize], Vec<f64>) {
    let on_host = tensor.to_device(&Device::Cpu).and_then(|it| it.to_dtype(DType::F64));
    (tensor.dtype(), tensor.dims(), on_host.unwrap().flatten_all().unwrap().to_vec1().unwrap())
}

#[track_caller]
pub fn assert_same(actual: &Tensor, expected: &Tensor) {
    let expected_values = values(expected);
    assert!(expected_values.2.iter().all(|value| value.is_finite()));
    assert!(values(actual) == expected_values, "{actual}\nis not\n{expected}");
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not in: {message}");
}

#[track_caller]
pub fn assert_has_swapped(bridge: &Bridge) {
    let stats = bridge.device().stats();
    assert!(stats.evictions > 0 && Some(stats.peak_reserved) <= stats.budget, "{stats:?}");
}
