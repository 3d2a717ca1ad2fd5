//! Lists of tensors, up and down. The small ones among them travel together.

use super::{HostSlice, HostTensor, Tensor, Value};
use crate::device::Device;
use crate::error::Result;
use crate::mover::Storage;
use crate::order::Completion;
use crate::shape::{DType, IntoShape, Layout};
use crate::transfer::{Input, ReadAt};
use crate::{mover, ops};

impl Device {
    /// Uploads each slice, as [`upload`](Self::upload) does. Small neighbours travel as one transfer,
    /// which is far faster, and fail together if that fails.
    pub fn upload_many<'a, 'b: 'a>(
        &self,
        slices: impl IntoIterator<Item = &'a HostSlice<'b>>,
    ) -> Completion<'a, Vec<Tensor>> {
        let incoming = |slice: &'a HostSlice<'b>| (&slice.layout, Input::slice(slice.bytes));
        let device = self.clone();
        let incoming = slices.into_iter().map(incoming).collect::<Vec<_>>();
        self.lazily(async move { device.make_many(&incoming, false).await })
    }

    /// Loads each source, as [`load`](Self::load) does, and as fast as
    /// [`upload_many`](Self::upload_many).
    pub fn load_many<'a, S: ReadAt + 'a>(
        &self,
        sources: impl IntoIterator<Item = (S, DType, impl IntoShape)>,
    ) -> Completion<'a, Vec<Tensor>> {
        let checked = |(source, dtype, shape)| Ok((source, Layout::new(dtype, shape)?));
        let device = self.clone();
        let sources = sources.into_iter().map(checked).collect::<Result<Vec<_>>>();
        self.lazily(async move {
            let sources = sources?;
            let incoming = sources.iter().map(|(source, layout)| (layout, Input::source(source)));
            device.make_many(&incoming.collect::<Vec<_>>(), true).await
        })
    }

    /// Downloads each tensor, as [`Tensor::to_host`] does. This device's small ones travel as one
    /// transfer, which is far faster.
    pub fn download_many<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Completion<'a, Vec<HostTensor>> {
        let device = self.clone();
        let tensors = tensors.into_iter().collect::<Vec<_>>();
        self.lazily(async move {
            let is_batched = |tensor: &Tensor| *tensor.device() == device && !tensor.0.is_part();
            let own = tensors.iter().filter(|tensor| is_batched(tensor));
            let own: Vec<_> = own.map(|tensor| tensor.0.storage()).collect();
            let mut batched = mover::host_copies(device.mover(), &own).await.into_iter();
            let mut hosts = Vec::with_capacity(tensors.len());
            for tensor in &tensors {
                let block = match is_batched(tensor).then(|| batched.next()?).flatten() {
                    Some(block) => block,
                    None => tensor.0.to_host().await?,
                };
                hosts.push(HostTensor::new(tensor.layout().clone(), block));
            }
            Ok(hosts)
        })
    }

    async fn make_many(
        &self,
        incoming: &[(&Layout, Input<'_>)],
        are_loaded: bool,
    ) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::with_capacity(incoming.len());
        let make_up_to = |tensors: &mut Vec<Tensor>, end: usize| {
            let layouts = incoming[..end].iter().skip(tensors.len()).map(|&(layout, _)| layout);
            let blanks = Storage::blanks(self.mover(), layouts.clone()).into_iter().zip(layouts);
            let value =
                |(blank, layout): (_, &Layout)| Value::pooled(blank, layout.clone(), self.clone());
            tensors.extend(blanks.map(value).map(Tensor::new));
        };
        let mut filled = 0;
        while let Some(&(_, input)) = incoming.get(filled) {
            let blanks = |count| {
                make_up_to(&mut tensors, filled + count);
                tensors[filled..][..count].iter().map(|tensor| tensor.0.storage().key).collect()
            };
            let (count, stall) =
                mover::upload_batch(self.mover(), &incoming[filled..], are_loaded, blanks)?;
            if count == 0 {
                make_up_to(&mut tensors, filled + 1);
                let storage = tensors[filled].0.storage();
                match are_loaded {
                    true => ops::load(storage, input).await?,
                    false => ops::write(storage, 0, storage.size, input).await?,
                }
            } else if filled + count < incoming.len() {
                self.mover().link.pause(stall).await;
            }
            filled += count.max(1);
        }
        Ok(tensors)
    }
}
