//! `Checkpoint`, `Entry` and `save`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator, PyList, PyTuple};
use tensorferry::{ByteSize, CheckpointWriter, Completion, ErrorKind, Format, MetadataValue};

use crate::device::{Device, parse};
use crate::errors::{OrRaise, exception, invalid};
use crate::tensor::Tensor;
use crate::waiting::{wait, wait_for_thread};

#[pyclass(frozen, mapping, module = "tensorferry")]
pub struct Checkpoint(tensorferry::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        let checkpoint = wait_for_thread(py, || tensorferry::Checkpoint::open(path))?;
        for warning in checkpoint.warnings() {
            py.import("warnings")?.call_method1("warn", (warning,))?;
        }
        Ok(Self(checkpoint))
    }

    #[getter]
    fn metadata(&self) -> BTreeMap<String, String> {
        self.0.metadata().clone()
    }

    #[getter]
    fn typed_metadata<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<&str, Bound<'py, PyAny>>> {
        let metadata = self.0.typed_metadata().iter();
        metadata.map(|(key, value)| Ok((&**key, to_python(py, value)?))).collect()
    }

    #[getter]
    fn skipped(&self) -> BTreeMap<&str, &str> {
        self.0.skipped().iter().map(|skipped| (skipped.name(), skipped.reason())).collect()
    }

    fn check_complete(&self) -> PyResult<()> {
        self.0.check_complete().or_raise()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.byte_len()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.entries().iter().map(|entry| entry.name()).collect()
    }

    fn load(&self, py: Python<'_>, device: &Device) -> PyResult<BTreeMap<String, Tensor>> {
        tensors(py, device, self.0.load(&device.inner))
    }

    fn attach(&self, py: Python<'_>, device: &Device) -> PyResult<BTreeMap<String, Tensor>> {
        tensors(py, device, self.0.attach(&device.inner))
    }

    fn _fingerprint(&self, py: Python<'_>) -> PyResult<u32> {
        wait(py, self.0.fingerprint())
    }

    fn __getitem__(&self, name: &str) -> PyResult<Entry> {
        match self.0.entry(name) {
            Ok(entry) => Ok(Entry { entry: entry.clone() }),
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                Err(PyKeyError::new_err(error.to_string()))
            }
            Err(error) => Err(exception(&error)),
        }
    }

    fn __contains__(&self, name: &str) -> bool {
        self.0.entry(name).is_ok()
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyList::new(py, self.keys())?.try_iter()
    }

    fn __len__(&self) -> usize {
        self.0.entries().len()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

fn to_python<'py>(py: Python<'py>, value: &MetadataValue) -> PyResult<Bound<'py, PyAny>> {
    match value {
        MetadataValue::Bool(value) => value.into_bound_py_any(py),
        MetadataValue::Int(value) => value.into_bound_py_any(py),
        MetadataValue::Float(value) => value.into_bound_py_any(py),
        MetadataValue::Bytes(bytes) => bytes.into_bound_py_any(py),
        MetadataValue::List(values) => values
            .iter()
            .map(|it| to_python(py, it))
            .collect::<PyResult<Vec<_>>>()?
            .into_bound_py_any(py),
        text => text.to_string().into_bound_py_any(py),
    }
}

fn tensors(
    py: Python<'_>,
    device: &Device,
    making: Completion<'_, BTreeMap<String, tensorferry::Tensor>>,
) -> PyResult<BTreeMap<String, Tensor>> {
    Ok(wait(py, making)?.into_iter().map(|(name, it)| (name, Tensor::new(device, it))).collect())
}

#[pyclass(frozen, module = "tensorferry")]
pub struct Entry {
    pub entry: tensorferry::Entry,
}

impl Entry {
    fn of(entry: tensorferry::Result<tensorferry::Entry>) -> PyResult<Self> {
        Ok(Self { entry: entry.or_raise()? })
    }

    pub fn read_ahead(all: &[PyRef<'_, Self>], device: &Device) -> Vec<Self> {
        let entries: Vec<_> = all.iter().map(|it| it.entry.clone()).collect();
        let ahead = tensorferry::Entry::read_ahead(&entries, &device.inner);
        ahead.into_iter().map(|entry| Self { entry }).collect()
    }
}

#[pymethods]
impl Entry {
    #[getter]
    fn name(&self) -> &str {
        self.entry.name()
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.entry.shape().dims())
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.entry.dtype().name()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.entry.byte_len()
    }

    #[getter]
    fn encoding(&self) -> Option<&str> {
        self.entry.encoding()
    }

    #[getter]
    fn logical_shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.entry.logical_shape().dims())
    }

    #[getter]
    fn tie(&self) -> Option<&str> {
        self.entry.tie()
    }

    #[pyo3(signature = (axis, start, stop, step=1))]
    fn slice(&self, axis: usize, start: u64, stop: u64, step: i64) -> PyResult<Self> {
        // The library's negative steps walk `start..stop` backwards, and Python's start at `start`.
        if step < 1 {
            return Err(PyValueError::new_err(format!("the step must be at least 1, not {step}")));
        }
        Self::of(self.entry.slice(axis, start..stop).and_then(|entry| entry.step_by(axis, step)))
    }

    fn reshape(&self, shape: Vec<u64>) -> PyResult<Self> {
        Self::of(self.entry.reshape(shape))
    }

    fn permute(&self, axes: Vec<usize>) -> PyResult<Self> {
        Self::of(self.entry.permute(&axes))
    }

    fn cast(&self, dtype: &str) -> PyResult<Self> {
        Self::of(dtype.parse().and_then(|dtype| self.entry.cast(dtype)))
    }

    fn checksum(&self, py: Python<'_>) -> PyResult<u32> {
        wait(py, self.entry.checksum())
    }

    fn load(&self, py: Python<'_>, device: &Device) -> PyResult<Tensor> {
        Ok(Tensor::new(device, wait(py, self.entry.load(&device.inner))?))
    }

    fn attach(&self, py: Python<'_>, device: &Device) -> PyResult<Tensor> {
        Ok(Tensor::new(device, wait(py, self.entry.attach(&device.inner))?))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.entry)
    }
}

#[pyfunction]
#[pyo3(signature = (tensors, path, metadata=None, *, format=None, max_shard_size=None))]
pub fn save(
    tensors: &Bound<'_, PyDict>,
    path: PathBuf,
    metadata: Option<BTreeMap<String, String>>,
    format: Option<&str>,
    max_shard_size: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let mut writer = CheckpointWriter::new().metadata(metadata.unwrap_or_default());
    for (name, tensor) in tensors {
        writer =
            writer.tensors([(name.extract::<String>()?, &tensor.cast::<Tensor>()?.get().get()?)]);
    }
    if let Some(size) = max_shard_size {
        writer = writer.max_shard_size(parse::<ByteSize>(size)?.0);
    }
    let format = match format {
        None => Format::from_extension(&path).or_raise()?,
        Some("safetensors") => Format::Safetensors,
        Some("npy") => Format::Npy,
        Some("npz") => Format::Npz,
        Some("pb") => Format::TensorProto,
        Some(other) => {
            return Err(invalid(format!("{other:?} is not one of safetensors, npy, npz and pb")));
        }
    };
    wait(tensors.py(), writer.save_as(path, format))
}
