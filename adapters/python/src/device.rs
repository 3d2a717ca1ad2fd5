//! `Device`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use tensorferry::{Budget, ByteSize, ComputeStream, Options, PlatformId, cuda, dlpack};

use crate::capsule;
use crate::checkpoint::Entry;
use crate::errors::{OrRaise, invalid};
use crate::tensor::Tensor;
use crate::waiting::wait;

/// A device takes 60 streams, and loans may still hold some that were forgotten here.
const KEPT_STREAMS: usize = 40;
/// DLPack's numbers for CUDA's memory, plain and managed.
const ON_CUDA: [i32; 2] = [2, 13];

#[pyclass(frozen, module = "tensorferry")]
#[derive(Clone)]
pub struct Device {
    pub inner: tensorferry::Device,
    /// Other libraries' CUDA streams, by their handles. It is locked only under the GIL.
    streams: Arc<Mutex<HashMap<usize, ComputeStream>>>,
}

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (device="auto", *, budget=None, host_budget=None, spill_dir=None, pack="auto", prefetch=true))]
    fn new(
        py: Python<'_>,
        device: &str,
        budget: Option<&Bound<'_, PyAny>>,
        host_budget: Option<&Bound<'_, PyAny>>,
        spill_dir: Option<PathBuf>,
        pack: &str,
        prefetch: bool,
    ) -> PyResult<Self> {
        let mut options =
            Options::new().device(device).pack(pack.parse().or_raise()?).prefetch(prefetch);
        if let Some(budget) = budget {
            options = options.budget(parse::<Budget>(budget)?);
        }
        if let Some(size) = host_budget {
            options = options.host_budget(parse::<ByteSize>(size)?.0);
        }
        if let Some(folder) = spill_dir {
            options = options.spill_dir(folder);
        }
        Ok(Self { inner: wait(py, tensorferry::open(options))?, streams: Arc::default() })
    }

    #[getter]
    fn id(&self) -> String {
        self.inner.id().to_string()
    }

    #[getter]
    fn name(&self) -> &str {
        self.inner.info().name()
    }

    fn upload(&self, array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let py = array.py();
        let mut tensor = self.import(array)?;
        if is_shared(&tensor) {
            tensor = wait(py, tensor.copy())?.freeze();
        }
        // Either copy is only queued, and the caller may change the array as soon as this returns.
        wait(py, tensor.ready())?;
        Ok(Tensor::new(self, tensor))
    }

    #[expect(clippy::wrong_self_convention, reason = "it is the protocol's name")]
    fn from_dlpack(&self, array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        Ok(Tensor::new(self, self.import(array)?))
    }

    fn zeros(&self, py: Python<'_>, shape: Vec<i64>, dtype: &str) -> PyResult<Tensor> {
        Ok(Tensor::new(self, wait(py, self.inner.zeros(dtype.parse().or_raise()?, shape))?))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = py.detach(|| self.inner.stats());
        let dict = PyDict::new(py);
        macro_rules! fields {
            ($($field:ident)*) => { $(dict.set_item(stringify!($field), stats.$field)?;)* };
        }
        fields! {
            budget effective_budget requested live leased unified reserved peak_reserved
            host_budget host_live host_pinned host_ordinary peak_host spilled staging pin_fallbacks
            bytes_to_device bytes_to_host bytes_to_disk bytes_from_disk
            evictions prefetches wasted_prefetches compilations
        }
        Ok(dict)
    }

    fn set_budget(&self, budget: &Bound<'_, PyAny>) -> PyResult<()> {
        wait(budget.py(), self.inner.set_budget(parse::<Budget>(budget)?))
    }

    fn set_host_budget(&self, size: &Bound<'_, PyAny>) -> PyResult<()> {
        wait(size.py(), self.inner.set_host_budget(parse::<ByteSize>(size)?.0))
    }

    fn sleep(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.inner.sleep())
    }

    fn wake(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.inner.wake())
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.inner.trim())
    }

    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.inner.sync_all())
    }

    fn start_trace(&self) {
        self.inner.start_trace();
    }

    fn finish_trace(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let trace = wait(py, self.inner.finish_trace())?;
        py.detach(|| trace.save(path)).or_raise()
    }

    /// Loads the entry into `target`'s own memory, which is contiguous and padded to 4 bytes. The
    /// bytes are there after `sync`.
    fn _load_into(&self, target: &Bound<'_, PyAny>, entry: &Entry) -> PyResult<()> {
        let imported = Some(self.import(target)?).filter(is_shared);
        let imported = imported.and_then(|tensor| tensor.try_into_mut().ok());
        let mut tensor =
            imported.ok_or_else(|| invalid("the target cannot be written in place"))?;
        wait(target.py(), entry.entry.load_into(&mut tensor))
    }

    /// The same entries, which are fetched ahead of whoever loads all of them in this order.
    fn _read_ahead(&self, entries: Vec<PyRef<'_, Entry>>) -> Vec<Entry> {
        Entry::read_ahead(&entries, self)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.inner == other.inner
    }

    fn __hash__(&self) -> usize {
        Arc::as_ptr(&self.streams).addr()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }
}

impl Device {
    /// The stream that a DLPack consumer names. With -1 it wants no order, so the host has to wait.
    pub fn stream(&self, handle: Option<isize>) -> PyResult<ComputeStream> {
        let handle = match handle {
            _ if self.inner.id().platform() != PlatformId::CUDA => return Ok(self.inner.stream()),
            Some(..0) => return Ok(self.inner.stream()),
            None | Some(0 | 1) => 0,
            Some(handle) => handle as usize,
        };
        let mut streams = self.streams.lock().expect("nothing panics under it");
        if let Some(stream) = streams.get(&handle) {
            return Ok(stream.clone());
        } else if streams.len() == KEPT_STREAMS {
            streams.clear();
        }
        let raw = std::ptr::with_exposed_provenance_mut(handle);
        // SAFETY: the manual asks that such a stream outlive the device. PyTorch never destroys its own.
        let stream = unsafe { cuda::raw::adopt_stream(&self.inner, raw, ()) };
        let stream = stream.inspect(|stream| drop(streams.insert(handle, stream.clone())));
        drop(streams);
        stream.or_raise()
    }

    fn import(&self, array: &Bound<'_, PyAny>) -> PyResult<tensorferry::Tensor> {
        let py = array.py();
        if !array.hasattr("__dlpack__")? {
            let name = array.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected an array with __dlpack__, got {name}"
            )));
        }
        let stream = self.inner.stream();
        let options = PyDict::new(py);
        // PyTorch asks the driver for this, which fails in a forked child.
        let place = || array.call_method0("__dlpack_device__")?.extract::<(i32, i32)>();
        if self.inner.id().platform() == PlatformId::CUDA && ON_CUDA.contains(&place()?.0) {
            options
                .set_item("stream", cuda::raw::stream(&stream).or_raise()?.expose_provenance())?;
        }
        let unversioned = options.copy()?;
        options.set_item("max_version", (1, 1))?;
        let capsule = match array.call_method("__dlpack__", (), Some(&options)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                array.call_method("__dlpack__", (), Some(&unversioned))
            }
            outcome => outcome,
        };
        wait(py, dlpack::import(capsule::unwrap(capsule?.cast()?)?, &stream))
    }
}

fn is_shared(tensor: &tensorferry::Tensor) -> bool {
    tensor.allocator_name() == "foreign"
}

/// A number of bytes, or text such as `2GiB`.
pub fn parse<T: std::str::FromStr<Err = tensorferry::Error>>(
    size: &Bound<'_, PyAny>,
) -> PyResult<T> {
    let text: Bound<'_, PyString> = size.str()?;
    text.to_str()?.parse().or_raise()
}

#[pyfunction]
pub fn devices(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    for info in wait(py, tensorferry::devices())?.devices() {
        dict.set_item(info.id().to_string(), info.name())?;
    }
    Ok(dict)
}
