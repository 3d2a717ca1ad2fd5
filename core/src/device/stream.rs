use std::fmt;
use std::sync::Arc;

use super::Device;
use crate::backend::{Stream, run_user_code};
use crate::error::Result;
use crate::order::{Completion, Fence, StreamId};

/// A queue of kernels that can run beside those of other streams. Clones are the same stream.
///
/// Order stays automatic: a kernel waits for the work, on any stream, that it depends on.
#[derive(Clone)]
pub struct ComputeStream {
    id: StreamId,
    _made: Option<Arc<Made>>,
    device: Device,
}

/// Hands a stream back to its device for reuse.
struct Made(StreamId, Device);

impl Drop for Made {
    fn drop(&mut self) {
        self.1.0.spare_streams.lock().push(self.0);
    }
}

impl Device {
    /// The stream that kernels run on unless they are given another.
    pub fn stream(&self) -> ComputeStream {
        ComputeStream { id: self.swap().link.streams.compute, _made: None, device: self.clone() }
    }

    /// Makes a further compute stream, of up to 60 at a time. Without
    /// [`Capabilities::separate_streams`](crate::Capabilities::separate_streams) all are one.
    pub fn create_stream(&self) -> Result<ComputeStream> {
        if !self.capabilities().separate_streams {
            return Ok(self.stream());
        }
        let spare = self.0.spare_streams.lock().pop();
        let id = spare
            .map_or_else(|| self.swap().link.streams.add(self.executor().create_stream()?), Ok)?;
        Ok(ComputeStream {
            id,
            _made: Some(Arc::new(Made(id, self.clone()))),
            device: self.clone(),
        })
    }

    /// Waits for the work that is queued on all streams. If any has failed since the last sync of
    /// its stream, this returns the first such error, once.
    pub fn sync_all(&self) -> Completion<'static, ()> {
        self.sync(|device| device.swap().link.streams.tails())
    }

    fn sync(
        &self,
        tails: impl FnOnce(&Self) -> Vec<Fence> + Send + 'static,
    ) -> Completion<'static, ()> {
        let device = self.clone();
        self.lazily(async move {
            device.swap().promises_settled().await;
            let (streams, tails) = (&device.swap().link.streams, tails(&device));
            for &tail in &tails {
                streams.wait(tail).await;
            }
            let reports: Vec<_> =
                tails.iter().map(|tail| streams.take_unreported(tail.stream)).collect();
            reports.into_iter().collect::<Result<()>>()?;
            streams.check_alive()
        })
    }
}

impl ComputeStream {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// As [`Device::sync_all`], for this stream alone.
    pub fn sync(&self) -> Completion<'static, ()> {
        let id = self.id;
        self.device.sync(move |device| vec![device.swap().link.streams.tail(id)])
    }

    /// Lends the backend's own stream, for raw work on a [`Loan`](crate::Loan). Nothing else is queued
    /// on it meanwhile, and a completion that `work` waits for fails.
    pub fn with_raw<T>(&self, work: impl FnOnce(&mut dyn Stream) -> Result<T>) -> Result<T> {
        let streams = &self.device.swap().link.streams;
        streams.with_raw(self.id, |stream| run_user_code("raw work", || work(stream)))
    }

    pub(crate) fn id(&self) -> StreamId {
        self.id
    }
}

impl fmt::Debug for ComputeStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ComputeStream({} of {})", self.id.0, self.device.id())
    }
}
