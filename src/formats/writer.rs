use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::io::{BufWriter, Write};

use tensorferry_core::__private::releasing;

use super::outgoing::{Outgoing, Pump, Sink};
use super::progress::{Callback, Meter};
use super::{Entry, Format, Progress, invalid, io_failed, unsupported};
use crate::{Completion, Device, MaybeSend, Result, Tensor};

/// Writes tensors of any device, and entries of other files, in any [`Format`].
///
/// They pass through one buffer of 16 MiB. What the format cannot hold is refused before the first
/// byte is written.
///
/// The writer lets go of each tensor once it is written. While it runs under
/// [`wait`](Completion::wait) or [`on_done`](Completion::on_done), other work that finds the host's
/// budget taken waits for that.
///
/// ```no_run
/// # use tensorferry::{Checkpoint, CheckpointWriter, Tensor};
/// # async fn run(weight: &Tensor) -> tensorferry::Result<()> {
/// let writer = CheckpointWriter::new().tensors([("weight", weight)]);
/// writer.metadata([("step", "1200")]).save("model.safetensors").await?;
///
/// let old = Checkpoint::open("model.safetensors")?;
/// CheckpointWriter::new().entries(old.entries()).compress(true).save("model.npz").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
#[must_use = "call `save` or `write_to`"]
pub struct CheckpointWriter {
    tensors: Vec<Outgoing>,
    metadata: BTreeMap<String, String>,
    compress: bool,
    callback: Option<Box<dyn Callback>>,
}

impl CheckpointWriter {
    /// A writer with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds named tensors, wherever they are, such as all that [`Checkpoint::load`] gave.
    ///
    /// [`Checkpoint::load`]: crate::Checkpoint::load
    pub fn tensors<'a>(
        mut self,
        tensors: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
    ) -> Self {
        let outgoing =
            tensors.into_iter().map(|(name, it)| Outgoing::Tensor(name.into(), it.clone()));
        self.tensors.extend(outgoing);
        self
    }

    /// Adds tensors that go from their file to the new one, with no device.
    pub fn entries<'a>(mut self, entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        self.tensors.extend(entries.into_iter().cloned().map(Outgoing::Entry));
        self
    }

    /// Adds keys with their values. A format that does not [hold](Format::holds_metadata) them fails.
    pub fn metadata(
        mut self,
        metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.metadata.extend(metadata.into_iter().map(|(key, value)| (key.into(), value.into())));
        self
    }

    /// Deflates the members of an `.npz` file, as `numpy.savez_compressed` does. Other formats fail.
    pub fn compress(mut self, compress: bool) -> Self {
        self.compress = compress;
        self
    }

    /// Calls `callback` at the start and after each step, on the thread that polls.
    pub fn on_progress(mut self, callback: impl FnMut(Progress) + MaybeSend + 'static) -> Self {
        self.callback = Some(Box::new(callback));
        self
    }

    /// Writes a file in the format that its [extension](Format::from_extension) names.
    ///
    /// The file takes its name only when it is whole and on the disk. After an error, a kill or a
    /// drop of the completion, the old file is as it was. A symbolic link is replaced, not followed.
    #[cfg(not(target_family = "wasm"))]
    pub fn save(self, path: impl AsRef<std::path::Path>) -> Completion<'static, ()> {
        match Format::from_extension(&path) {
            Ok(format) => self.save_as(path, format),
            Err(error) => Completion::new(async { Err(error) }),
        }
    }

    /// As [`save`](Self::save), whatever the extension.
    #[cfg(not(target_family = "wasm"))]
    pub fn save_as(
        self,
        path: impl AsRef<std::path::Path>,
        format: Format,
    ) -> Completion<'static, ()> {
        let path = path.as_ref().to_owned();
        let devices = self.devices();
        let saving = Completion::new(async move {
            let saving = async {
                let mut atomic = super::atomic::AtomicFile::create(&path).map_err(io_failed)?;
                self.write_checked(&mut atomic.file, format).await?;
                atomic.commit().map_err(io_failed)
            };
            let saved = saving.await;
            saved.map_err(|error| error.context(format_args!("could not write {}", path.display())))
        });
        releasing(&devices, saving)
    }

    /// Writes the bytes of a file to `sink`, such as a `&mut Vec<u8>`. After an error, discard them.
    pub fn write_to<'a>(
        self,
        sink: impl Write + MaybeSend + 'a,
        format: Format,
    ) -> Completion<'a, ()> {
        releasing(&self.devices(), Completion::new(self.write_checked(sink, format)))
    }

    fn devices(&self) -> Vec<Device> {
        let mut devices = Vec::new();
        for outgoing in &self.tensors {
            match outgoing {
                Outgoing::Tensor(_, tensor) if !devices.contains(tensor.device()) => {
                    devices.push(tensor.device().clone());
                }
                _ => {}
            }
        }
        devices
    }

    async fn write_checked(self, sink: impl Write + MaybeSend, format: Format) -> Result<()> {
        self.check(format)?;
        let mut sink = BufWriter::with_capacity(1 << 16, sink);
        self.write(&mut sink, format).await?;
        sink.flush().map_err(io_failed)
    }

    fn check(&self, format: Format) -> Result<()> {
        let mut names = HashSet::with_capacity(self.tensors.len());
        let count = self.tensors.len();
        Err(if let Some(twice) = self.tensors.iter().find(|it| !names.insert(it.name())) {
            invalid(format_args!("two tensors have the name {:?}", twice.name()))
        } else if count != 1 && matches!(format, Format::Npy | Format::TensorProto) {
            unsupported(format_args!(
                "the {format} format holds exactly one tensor, and there are {count}: choose one, or write .npz or .safetensors"
            ))
        } else if !self.metadata.is_empty() && !format.holds_metadata() {
            unsupported(format_args!("the {format} format holds no metadata"))
        } else if self.compress && format != Format::Npz {
            unsupported(format_args!("the {format} format cannot be compressed; only npz can"))
        } else {
            return Ok(());
        })
    }

    async fn write(self, sink: &mut dyn Sink, format: Format) -> Result<()> {
        let total = self.tensors.iter().map(Outgoing::size).sum();
        #[allow(unused_mut, reason = "only the formats with one tensor take it out")]
        let mut tensors = self.tensors;
        let callback = self.callback.unwrap_or_else(|| Box::new(|_| {}));
        let pump = &mut Pump::new(Meter::new(total, callback));
        match format {
            #[cfg(feature = "safetensors")]
            Format::Safetensors => {
                super::safetensors::write(tensors, &self.metadata, pump, sink).await
            }
            #[cfg(feature = "npy")]
            Format::Npy => super::numpy::write(tensors.remove(0), pump, sink).await,
            #[cfg(feature = "npz")]
            Format::Npz => super::numpy::write_archive(tensors, self.compress, pump, sink).await,
            #[cfg(feature = "tensorproto")]
            Format::TensorProto => super::tensor_proto::write(tensors.remove(0), pump, sink).await,
            #[allow(unreachable_patterns, reason = "with every feature, nothing is left")]
            _ => Err(format.not_enabled()),
        }
    }
}

impl fmt::Debug for CheckpointWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CheckpointWriter({} tensors)", self.tensors.len())
    }
}
