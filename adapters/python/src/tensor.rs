//! `Tensor`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyTuple};
use tensorferry::{DType, dlpack};

use crate::capsule;
use crate::device::Device;
use crate::errors::{OrRaise, invalid};
use crate::waiting::wait;

/// Empty while the tensor is lent for writing.
type Slot = Mutex<Option<tensorferry::Tensor>>;

#[pyclass(frozen, module = "tensorferry")]
pub struct Tensor {
    slot: Arc<Slot>,
    device: Device,
}

impl Tensor {
    pub fn new(device: &Device, tensor: tensorferry::Tensor) -> Self {
        Self { slot: Arc::new(Mutex::new(Some(tensor))), device: device.clone() }
    }

    pub fn get(&self) -> PyResult<tensorferry::Tensor> {
        let tensor = lock(&self.slot).clone();
        tensor.ok_or_else(|| invalid("the tensor is lent for writing"))
    }

    fn view(
        &self,
        make: impl FnOnce(tensorferry::Tensor) -> tensorferry::Result<tensorferry::Tensor>,
    ) -> PyResult<Self> {
        Ok(Self::new(&self.device, make(self.get()?).or_raise()?))
    }
}

fn lock(slot: &Slot) -> MutexGuard<'_, Option<tensorferry::Tensor>> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymethods]
impl Tensor {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.get()?.shape().dims())
    }

    #[getter]
    fn dtype(&self) -> PyResult<&'static str> {
        Ok(self.get()?.dtype().name())
    }

    #[getter]
    fn nbytes(&self) -> PyResult<u64> {
        Ok(self.get()?.byte_len())
    }

    #[getter]
    fn device(&self) -> Device {
        self.device.clone()
    }

    fn is_on_device(&self) -> PyResult<bool> {
        Ok(self.get()?.is_on_device())
    }

    fn set_name(&self, name: &str) -> PyResult<()> {
        self.get()?.set_name(name);
        Ok(())
    }

    fn reshape(&self, shape: Vec<i64>) -> PyResult<Self> {
        self.view(|tensor| tensor.reshape(shape))
    }

    fn reinterpret(&self, dtype: &str) -> PyResult<Self> {
        self.view(|tensor| tensor.reinterpret(dtype.parse()?))
    }

    fn view_rows(&self, start: u64, stop: u64) -> PyResult<Self> {
        self.view(|tensor| tensor.view_rows(start..stop))
    }

    #[pyo3(signature = (device=None))]
    fn copy(&self, py: Python<'_>, device: Option<&Device>) -> PyResult<Self> {
        let tensor = self.get()?;
        Ok(match device {
            Some(device) => Self::new(device, wait(py, tensor.copy_to(&device.inner))?),
            None => Self::new(&self.device, wait(py, tensor.copy())?.freeze()),
        })
    }

    fn checksum(&self, py: Python<'_>) -> PyResult<u32> {
        wait(py, self.get()?.checksum())
    }

    fn prefetch(&self) -> PyResult<()> {
        drop(self.get()?.prefetch());
        Ok(())
    }

    fn evict(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.get()?.evict())
    }

    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let tensor = self.get()?;
        PyBytes::new_with(py, tensor.byte_len() as usize, |bytes| {
            wait(py, tensor.read_bytes(0, bytes))
        })
    }

    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let tensor = self.get()?;
        let dtype = numpy_name(tensor.dtype())?;
        let read = |bytes: &mut [u8]| wait(py, tensor.read_bytes(0, bytes));
        let bytes = PyByteArray::new_with(py, tensor.byte_len() as usize, read)?;
        let flat = py.import("numpy")?.call_method1("frombuffer", (bytes, dtype))?;
        flat.call_method1("reshape", (self.shape(py)?,))
    }

    /// NumPy casts the result to `dtype` itself.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        #[expect(unused_variables, reason = "it is the protocol's")] dtype: Option<
            &Bound<'_, PyAny>,
        >,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match copy {
            Some(false) => Err(invalid("an array of a tensor is a copy; from_dlpack shares it")),
            _ => self.numpy(py),
        }
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        dlpack::device_of(&self.device.inner)
            .map_err(|error| PyBufferError::new_err(error.to_string()))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let own = self.__dlpack_device__()?;
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        if dl_device.is_some_and(|wanted| wanted != own) {
            return Err(PyBufferError::new_err("a tensor is exported only on its own device"));
        } else if copy == Some(false) && !is_versioned {
            return Err(PyBufferError::new_err(
                "before version 1.0, DLPack cannot share a read-only tensor",
            ));
        }
        let is_unordered = stream.is_some_and(|handle| handle < 0);
        let stream = self.device.stream(stream)?;
        let tensor = self.get()?;
        let managed = match is_versioned && copy != Some(true) {
            // SAFETY: it is marked as read-only, and the manual warns of those who ignore that.
            true => wait(py, unsafe { dlpack::export_shared(&tensor, &stream) })?,
            false => wait(py, dlpack::export(wait(py, tensor.copy())?, &stream))?,
        };
        if is_unordered {
            wait(py, stream.sync())?;
        }
        capsule::wrap(py, managed, is_versioned)
    }

    /// A capsule through which `stream` may write. Until it is gone, the tensor has no other use.
    /// Its views keep the old value.
    fn _lend_mut<'py>(&self, py: Python<'py>, stream: isize) -> PyResult<Bound<'py, PyAny>> {
        let stream = self.device.stream(Some(stream))?;
        let taken = lock(&self.slot).take();
        let tensor =
            match taken.ok_or_else(|| invalid("the tensor is lent for writing"))?.try_into_mut() {
                Ok(tensor) => tensor,
                Err(shared) => {
                    wait(py, shared.copy()).inspect_err(|_| *lock(&self.slot) = Some(shared))?
                }
            };
        let slot = self.slot.clone();
        let give_back = move |tensor: tensorferry::TensorMut| *lock(&slot) = Some(tensor.freeze());
        capsule::wrap(py, wait(py, dlpack::export_returning(tensor, &stream, give_back))?, true)
    }

    /// Downloads into a writable, contiguous buffer of bytes that no other thread uses.
    fn _read_into(&self, py: Python<'_>, target: pyo3::buffer::PyBuffer<u8>) -> PyResult<()> {
        if target.readonly() || !target.is_c_contiguous() || target.len_bytes() == 0 {
            return Err(invalid("the target is read-only, has gaps or is empty"));
        }
        // SAFETY: the buffer keeps the memory, and the caller keeps others away from it.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(target.buf_ptr().cast(), target.len_bytes()) };
        wait(py, self.get()?.read_bytes(0, bytes))
    }

    fn __repr__(&self) -> PyResult<String> {
        Ok(format!("{:?}", self.get()?))
    }
}

fn numpy_name(dtype: DType) -> PyResult<String> {
    use DType::*;
    let kind = match dtype {
        Bool => 'b',
        U8 | U16 | U32 | U64 => 'u',
        I8 | I16 | I32 | I64 => 'i',
        F16 | F32 | F64 => 'f',
        C64 | C128 => 'c',
        _ => {
            let message = format!("NumPy has no {dtype}: reinterpret the tensor, or use DLPack");
            return Err(PyTypeError::new_err(message));
        }
    };
    Ok(format!("<{kind}{}", dtype.bits() / 8))
}
