use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::file::StableFile;
use crate::{Completion, DType, Device, Error, ErrorKind, Result, Shape, Source, Tensor};

/// One tensor of a [`Checkpoint`]. As a [`Source`], it reads that tensor's bytes from the file.
#[derive(Clone)]
pub struct Entry {
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    pub(super) file: Arc<StableFile>,
    pub(super) offset: u64,
    pub(super) size: u64,
}

impl Entry {
    /// The tensor's name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Copies this tensor, as [`Device::load`] does, and gives it its [name](Tensor::set_name).
    pub fn load(&self, device: &Device) -> Completion<'static, Tensor> {
        let (loading, name) =
            (device.load(self.clone(), self.dtype, &self.shape), self.name.clone());
        loading.map(move |tensor| {
            tensor.set_name(&name);
            tensor
        })
    }
}

impl Source for Entry {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (name, len, size) = (&self.name, buffer.len() as u64, self.size);
        if offset.checked_add(len).is_none_or(|end| end > size) {
            let message = format!(
                "{len} bytes at offset {offset} do not fit in {name:?}, which has {size} bytes"
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        self.file.read_at(self.offset + offset, buffer)
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry({:?}, {}{})", self.name, self.dtype, self.shape)
    }
}

/// An open safetensors file.
///
/// Loading copies, so tensors do not depend on the file afterwards. If the file is changed or cut
/// while it is open, reading from it is an error.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    entries: Arc<[Entry]>,
    by_name: Arc<HashMap<String, usize>>,
}

impl Checkpoint {
    /// Reads and checks the header. An error names the file and the likely cause.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = Arc::new(StableFile::open(path.as_ref())?);
        let entries = super::safetensors::entries(&file)?;
        let by_name = entries.iter().map(|entry| entry.name.clone()).zip(0..).collect();
        Ok(Self { entries: entries.into(), by_name: Arc::new(by_name) })
    }

    /// The tensors, in the order of their bytes in the file.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The tensor with this name.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.by_name.get(name).map(|&index| &self.entries[index])
    }

    /// Loads every tensor. They may exceed the budget: what finds no room waits on the host.
    pub fn load(&self, device: &Device) -> Completion<'static, BTreeMap<String, Tensor>> {
        let entries = self.entries.clone();
        let sources = self.entries.iter().map(|entry| (entry.clone(), entry.dtype, &entry.shape));
        device.load_many(sources).map(move |tensors| {
            let named = |(entry, tensor): (&Entry, Tensor)| {
                tensor.set_name(&entry.name);
                (entry.name.clone(), tensor)
            };
            entries.iter().zip(tensors).map(named).collect()
        })
    }
}
