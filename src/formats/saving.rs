//! What a writer does once it has all of its tensors.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufWriter, Write};
#[cfg(not(target_family = "wasm"))]
use std::path::Path;

use tensorferry_core::__private::releasing;

use super::outgoing::{Outgoing, Pump, SINK_BUFFER, Sink, foresee};
use super::progress::{Callback, Meter};
use super::{Format, invalid, io_failed, unsupported};
#[cfg(not(target_family = "wasm"))]
use super::{location::shown, url::Url};
use crate::{Completion, Device, MaybeSend, Result};

#[derive(Default)]
pub(super) struct Save<'a> {
    pub tensors: Vec<Outgoing<'a>>,
    pub metadata: BTreeMap<String, String>,
    pub compress: bool,
    pub max_shard_size: Option<u64>,
    pub callback: Option<Box<dyn Callback>>,
}

impl<'a> Save<'a> {
    #[cfg(not(target_family = "wasm"))]
    pub fn into_path(self, path: &Path, format: Result<Format>) -> Completion<'a, ()> {
        let path = path.to_owned();
        let devices = self.devices();
        let saving = Completion::new(async move {
            let format = format?;
            let saved = match Url::parse(&path) {
                Some(url) if url.is_of_hub() => {
                    Err(unsupported("the hub is only read: save to the disk, and use `hf upload`"))
                }
                Some(url) => self.upload(&url, format).await,
                None => self.write_files(&path, format).await,
            };
            saved.map_err(|error| error.context(format_args!("could not write {}", shown(&path))))
        });
        releasing(&devices, saving)
    }

    pub fn into_sink(
        self,
        sink: impl Write + MaybeSend + 'a,
        format: Format,
    ) -> Completion<'a, ()> {
        let devices = self.devices();
        let writing = Completion::new(async move {
            self.check(format)?;
            if self.max_shard_size.is_some() {
                return Err(invalid("a sink takes one file, so shards need `save`"));
            }
            let mut sink = BufWriter::with_capacity(SINK_BUFFER, sink);
            self.write(&mut sink, format).await?;
            sink.flush().map_err(io_failed)
        });
        releasing(&devices, writing)
    }

    #[cfg(not(target_family = "wasm"))]
    #[allow(unused_mut, reason = "only safetensors has shards")]
    async fn write_files(mut self, path: &Path, format: Format) -> Result<()> {
        self.check(format)?;
        #[cfg(feature = "safetensors")]
        if let Some(size) = self.max_shard_size {
            let pump = &mut self.pump();
            return super::sets::save(path, self.tensors, size, &self.metadata, pump).await;
        }
        let mut file = super::atomic::AtomicFile::create(path).map_err(io_failed)?;
        self.write(&mut file, format).await?;
        file.finish().and_then(|file| file.commit()).map_err(io_failed)?;
        #[cfg(feature = "safetensors")]
        super::sets::warn_of_index_beside(path);
        Ok(())
    }

    #[cfg(all(feature = "object-store", not(target_family = "wasm")))]
    #[allow(unused_mut, reason = "only safetensors has shards")]
    async fn upload(mut self, url: &Url<'_>, format: Format) -> Result<()> {
        self.check(format)?;
        let size = self.tensors.iter().map(Outgoing::size).sum();
        let upload = super::network::Upload::to(url, size)?;
        #[cfg(feature = "safetensors")]
        if let Some(size) = self.max_shard_size {
            let pump = &mut self.pump();
            return super::sets::upload(&upload, self.tensors, size, &self.metadata, pump).await;
        }
        upload
            .put(&upload.path, |mut sink| async move { self.write(&mut sink, format).await })
            .await
    }

    #[cfg(not(any(feature = "object-store", target_family = "wasm")))]
    async fn upload(self, url: &Url<'_>, _: Format) -> Result<()> {
        Err(url.not_enabled())
    }

    fn pump(&mut self) -> Pump<'static> {
        let total = self.tensors.iter().map(Outgoing::size).sum();
        Pump::new(Meter::new(total, self.callback.take().unwrap_or_else(|| Box::new(|_| {}))))
    }

    /// Those whose tensors it lets go of.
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

    fn check(&self, format: Format) -> Result<()> {
        let mut names = HashSet::with_capacity(self.tensors.len());
        let count = self.tensors.len();
        Err(if matches!(format, Format::Gguf | Format::PyTorch) {
            unsupported(format_args!("the {format} format is only read: write safetensors"))
        } else if let Some(twice) = self.tensors.iter().find(|it| !names.insert(it.name())) {
            invalid(format_args!("two tensors have the name {:?}", twice.name()))
        } else if count != 1 && matches!(format, Format::Npy | Format::TensorProto) {
            unsupported(format_args!(
                "the {format} format holds exactly one tensor, and there are {count}: choose one, or write .npz or .safetensors"
            ))
        } else if !self.metadata.is_empty() && !format.holds_metadata() {
            unsupported(format_args!("the {format} format holds no metadata"))
        } else if self.compress && format != Format::Npz {
            unsupported(format_args!("the {format} format cannot be compressed; only npz can"))
        } else if self.max_shard_size.is_some() && format != Format::Safetensors {
            unsupported(format_args!("the {format} format has no shards; only safetensors has"))
        } else if self.max_shard_size == Some(0) {
            invalid("a shard's size cannot be 0")
        } else {
            return Ok(());
        })
    }

    #[allow(unused_variables, reason = "a build may have only formats that are not written")]
    async fn write(mut self, sink: &mut dyn Sink, format: Format) -> Result<()> {
        let pump = &mut self.pump();
        let mut tensors = self.tensors;
        // That one chooses another order first.
        if format != Format::Safetensors {
            foresee(&mut tensors);
        }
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
            _ => Err(format.not_enabled()),
        }
    }
}
