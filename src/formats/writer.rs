use std::fmt;
use std::io::Write;
#[cfg(not(target_family = "wasm"))]
use std::path::Path;

use super::outgoing::Outgoing;
use super::saving::Save;
use super::{Entry, Format, Progress};
use crate::{Completion, MaybeSend, Tensor, TensorMut};

/// Writes tensors of any device, and entries of other files, as safetensors, npy, npz or a
/// TensorProto.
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
pub struct CheckpointWriter(Save<'static>);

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
        self.0.tensors.extend(outgoing);
        self
    }

    /// Adds tensors that go from their file to the new one, with no device.
    pub fn entries<'a>(mut self, entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        self.0.tensors.extend(entries.into_iter().cloned().map(Outgoing::Entry));
        self
    }

    /// Adds keys with their values. A format that does not [hold](Format::holds_metadata) them fails.
    pub fn metadata(
        mut self,
        metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.0.metadata.extend(metadata.into_iter().map(|(key, value)| (key.into(), value.into())));
        self
    }

    /// Deflates the members of an `.npz` file, as `numpy.savez_compressed` does. Other formats fail.
    pub fn compress(mut self, compress: bool) -> Self {
        self.0.compress = compress;
        self
    }

    /// Has [`save`](Self::save) write safetensors in shards of at most so many bytes of tensors, with
    /// an index, under the names that transformers gives them. A larger tensor is a shard by itself,
    /// and tensors that all fit into one are a plain file. It makes the folder if need be.
    ///
    /// This replaces the set or the file that was saved under the same path, and removes the shards
    /// that only the old index lists. After an error or a kill, the index leads to the old set or to
    /// the new one, or is refused.
    pub fn max_shard_size(mut self, bytes: u64) -> Self {
        self.0.max_shard_size = Some(bytes);
        self
    }

    /// Calls `callback` at the start and after each step, on the thread that polls.
    pub fn on_progress(mut self, callback: impl FnMut(Progress) + MaybeSend + 'static) -> Self {
        self.0.callback = Some(Box::new(callback));
        self
    }

    /// Adds tensors that stay yours to write afterwards. It comes after the other settings, and the
    /// save borrows them until it ends.
    pub fn mutable_tensors<'a>(
        self,
        tensors: impl IntoIterator<Item = (impl Into<String>, &'a TensorMut)>,
    ) -> BorrowingWriter<'a> {
        let mut save: Save<'a> = self.0;
        save.tensors
            .extend(tensors.into_iter().map(|(name, it)| Outgoing::Borrowed(name.into(), it)));
        BorrowingWriter(save)
    }

    /// Writes a file in the format that its [extension](Format::from_extension) names.
    ///
    /// The file takes its name only when it is whole and on the disk. After an error, a kill or a
    /// drop of the completion, the old file is as it was. A symbolic link is replaced, not followed.
    #[cfg(not(target_family = "wasm"))]
    pub fn save(self, path: impl AsRef<Path>) -> Completion<'static, ()> {
        BorrowingWriter(self.0).save(path)
    }

    /// As [`save`](Self::save), whatever the extension.
    #[cfg(not(target_family = "wasm"))]
    pub fn save_as(self, path: impl AsRef<Path>, format: Format) -> Completion<'static, ()> {
        BorrowingWriter(self.0).save_as(path, format)
    }

    /// Writes the bytes of a file to `sink`, such as a `&mut Vec<u8>`. After an error, discard them.
    pub fn write_to<'a>(
        self,
        sink: impl Write + MaybeSend + 'a,
        format: Format,
    ) -> Completion<'a, ()> {
        BorrowingWriter(self.0).write_to(sink, format)
    }
}

/// A [`CheckpointWriter`] that has borrowed [mutable tensors](CheckpointWriter::mutable_tensors).
#[must_use = "call `save` or `write_to`"]
pub struct BorrowingWriter<'a>(Save<'a>);

impl<'a> BorrowingWriter<'a> {
    /// As [`CheckpointWriter::save`].
    #[cfg(not(target_family = "wasm"))]
    pub fn save(self, path: impl AsRef<Path>) -> Completion<'a, ()> {
        self.0.into_path(path.as_ref(), Format::from_extension(&path))
    }

    /// As [`CheckpointWriter::save_as`].
    #[cfg(not(target_family = "wasm"))]
    pub fn save_as(self, path: impl AsRef<Path>, format: Format) -> Completion<'a, ()> {
        self.0.into_path(path.as_ref(), Ok(format))
    }

    /// As [`CheckpointWriter::write_to`].
    pub fn write_to(self, sink: impl Write + MaybeSend + 'a, format: Format) -> Completion<'a, ()> {
        self.0.into_sink(sink, format)
    }
}

impl fmt::Debug for CheckpointWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CheckpointWriter({} tensors)", self.0.tensors.len())
    }
}

impl fmt::Debug for BorrowingWriter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BorrowingWriter({} tensors)", self.0.tensors.len())
    }
}
