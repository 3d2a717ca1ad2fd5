//! Lists of tensors, up and down. The small ones among them travel together.

use super::{HostSlice, HostTensor, Tensor, Value};
use crate::device::Device;
use crate::error::Result;
use crate::order::Completion;
use crate::shape::{DType, IntoShape, Layout};
use crate::swap::{Batched, Incoming, Storage};
use crate::transfer::{Input, Source};

impl Device {
    /// Uploads each slice, as [`upload`](Self::upload) does. Small neighbours travel as one transfer,
    /// which is far faster, and fail together if that fails.
    pub fn upload_many<'a, 'b: 'a>(
        &self,
        slices: impl IntoIterator<Item = &'a HostSlice<'b>>,
    ) -> Completion<'a, Vec<Tensor>> {
        let incoming = |slice: &'a HostSlice<'b>| Incoming {
            layout: &slice.layout,
            input: Input::slice(slice.bytes),
        };
        let (device, incoming) =
            (self.clone(), slices.into_iter().map(incoming).collect::<Vec<_>>());
        self.lazily(async move { device.make_many(&incoming, false).await })
    }

    /// Loads each source, as [`load`](Self::load) does, and as fast as
    /// [`upload_many`](Self::upload_many).
    pub fn load_many<'a, S: Source + 'a>(
        &self,
        sources: impl IntoIterator<Item = (S, DType, impl IntoShape)>,
    ) -> Completion<'a, Vec<Tensor>> {
        let checked = |(source, dtype, shape)| Ok((source, Layout::new(dtype, shape)?));
        let (device, sources) =
            (self.clone(), sources.into_iter().map(checked).collect::<Result<Vec<_>>>());
        self.lazily(async move {
            let sources = sources?;
            let incoming = sources
                .iter()
                .map(|(source, layout)| Incoming { layout, input: Input::source(source) });
            device.make_many(&incoming.collect::<Vec<_>>(), true).await
        })
    }

    /// Downloads each tensor, as [`Tensor::to_host`] does. This device's small ones travel as one
    /// transfer, which is far faster.
    pub fn download_many<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Completion<'a, Vec<HostTensor>> {
        let (device, tensors) = (self.clone(), tensors.into_iter().collect::<Vec<_>>());
        self.lazily(async move {
            let own = tensors.iter().filter(|tensor| *tensor.device() == device);
            let own: Vec<_> = own.map(|tensor| &tensor.0.storage).collect();
            let mut batched = device.swap().download_batches(&own).await.into_iter();
            let mut hosts = Vec::with_capacity(tensors.len());
            for tensor in &tensors {
                let block = match (*tensor.device() == device).then(|| batched.next()?).flatten() {
                    Some(block) => block,
                    None => tensor.0.storage.to_host().await?,
                };
                hosts.push(HostTensor::new(tensor.layout().clone(), block));
            }
            Ok(hosts)
        })
    }

    async fn make_many(&self, incoming: &[Incoming<'_>], are_loaded: bool) -> Result<Vec<Tensor>> {
        let (swap, mut tensors) = (self.swap(), Vec::with_capacity(incoming.len()));
        let add = |tensors: &mut Vec<Tensor>, storage| {
            let layout = incoming[tensors.len()].layout.clone();
            tensors.push(Tensor::new(Value::pooled(storage, layout, self.clone())));
        };
        while let Some(&Incoming { layout, input }) = incoming.get(tensors.len()) {
            let rest = &incoming[tensors.len()..];
            match swap.upload_batch(rest, are_loaded, |storage| add(&mut tensors, storage))? {
                Batched::Made(_) if tensors.len() == incoming.len() => {}
                Batched::Made(stall) => swap.link.pause(stall).await,
                Batched::Nothing if are_loaded => {
                    add(&mut tensors, Storage::load(swap, layout, input).await?)
                }
                Batched::Nothing => {
                    let storage = Storage::blank(swap, layout);
                    storage.write(0, storage.size, input).await?;
                    add(&mut tensors, storage);
                }
            }
        }
        Ok(tensors)
    }
}
