//! Lists of tensors, up and down. The small ones among them travel together.

use super::{HostSlice, HostTensor, Tensor, Value};
use crate::device::Device;
use crate::error::Result;
use crate::mover::Storage;
use crate::ops::Destination;
use crate::order::Completion;
use crate::shape::{DType, IntoShape, Layout};
use crate::transfer::{Input, ReadAt};
use crate::units::MIB;
use crate::{mover, ops};

/// A smaller tensor is loaded in little more time than it takes to wake a task.
const LEAST_OVERLAPPED: u64 = 4 * MIB;
/// Tensors that go one by one let other futures run before they exceed so many bytes.
const PAUSE_EVERY: u64 = 16 * MIB;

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
        let mut is_placed = None;
        let mut since_pause = 0;
        while let Some(&(layout, input)) = incoming.get(filled) {
            let blanks = |count| {
                make_up_to(&mut tensors, filled + count);
                tensors[filled..][..count].iter().map(|tensor| tensor.0.storage().key).collect()
            };
            let (count, stall) =
                mover::upload_batch(self.mover(), &incoming[filled..], are_loaded, blanks)?;
            if count == 0 {
                let is_large = |at| {
                    incoming
                        .get(at)
                        .is_some_and(|(it, _): &(&Layout, _)| it.size() >= LEAST_OVERLAPPED)
                };
                let overlaps = are_loaded && is_large(filled) && is_large(filled + 1);
                make_up_to(&mut tensors, filled + 1 + usize::from(overlaps));
                let storage = tensors[filled].0.storage();
                let next = overlaps.then(|| tensors[filled + 1].clone());
                match are_loaded {
                    true => {
                        is_placed = load_and_look_ahead(storage, is_placed, input, next).await?
                    }
                    false => ops::write(storage, 0, storage.size, input).await?,
                }
            }
            filled += count.max(1);
            since_pause += layout.size();
            if let Some((next, _)) = incoming.get(filled)
                && (count > 0 || since_pause + next.size() > PAUSE_EVERY)
            {
                since_pause = 0;
                self.mover().link.pause(stall).await;
            }
        }
        Ok(tensors)
    }
}

/// Loads `storage`, of which it may be known whether it `is_placed`. Meanwhile a task places the `next` tensor, since
/// getting fresh memory from the driver can take as long as filling it. This returns how that went.
async fn load_and_look_ahead(
    storage: &Storage,
    is_placed: Option<bool>,
    input: Input<'_>,
    next: Option<Tensor>,
) -> Result<Option<bool>> {
    let is_placed = match is_placed {
        Some(known) => known,
        None => ops::place(storage).await,
    };
    let to = ops::destination(storage, is_placed);
    // One that has yet to make room would have to compete with the next.
    let next = next.filter(|_| !matches!(to, Destination::Elsewhere));
    let place = |next: Tensor| async move {
        let is_placed = ops::place(next.0.storage()).await;
        // Host memory waits in the pool's cache, where it is in nobody's way if the load is not polled again.
        drop(ops::destination(next.0.storage(), is_placed));
        Ok(is_placed)
    };
    let placing = next.map(|next| storage.mover.tasks.spawn(place(next)));
    let loaded = ops::load(storage, to, input).await;
    match placing {
        Some(placing) => loaded.and(placing.await).map(Some),
        None => loaded.map(|()| None),
    }
}
