//! Writes objects in parts, so that none is ever whole in memory or visible before it is whole.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use object_store::{MultipartUpload, ObjectStoreExt, PutPayload};
use tensorferry_core::__private::Mutex;

use super::connection::{Address, Connection, explain};
use super::runtime::Runtime;
use super::{Store, stall_timeout};
use crate::backend::BoxFuture;
use crate::formats::io_failed;
use crate::formats::url::{Scheme, Url};
use crate::{MIB, Result};

const LEAST_PART: u64 = 8 * MIB;
/// S3 takes 10,000. The rest is for headers.
const MAX_PARTS: u64 = 9_000;
const PARTS_IN_FLIGHT: usize = 8;
/// The slowest link that a save waits for, in bytes a second, at the usual timeout of 20 s.
const SLOWEST_LINK: u64 = 640 << 10;
/// How long a failed save waits for the parts that are on their way. One that lands after the abort may stay.
const LANDING_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it then waits for the server to discard its parts.
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// A place to save to.
pub(in crate::formats) struct Upload {
    pub store: Arc<Store>,
    pub path: PathBuf,
    part_size: usize,
}

impl Upload {
    /// For files of up to about `size` bytes.
    pub fn to(url: &Url<'_>, size: u64) -> Result<Self> {
        let part_size = size.div_ceil(MAX_PARTS).max(LEAST_PART);
        let in_flight = match url.scheme {
            Scheme::Http => size,
            _ => size.min(part_size * PARTS_IN_FLIGHT as u64),
        };
        // The client's timeout runs while a request is still being sent.
        let timeouts = 1 + (in_flight / SLOWEST_LINK / 20).min(4_000) as u32;
        let (store, path) = Store::new(url, stall_timeout()? * timeouts)?;
        Ok(Self { store, path, part_size: part_size as usize })
    }

    /// Runs `work`, which blocks, on a thread of its own.
    pub async fn unblocked<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let task = async { tokio::task::spawn_blocking(work).await.map_err(io::Error::from)? };
        self.store.runtime.run(task).await
    }

    /// Makes an object of what `write` puts into its sink. It must yield now and then, and is not
    /// polled while the network lags.
    pub async fn put<F: Future<Output = Result<()>>>(
        &self,
        path: &Path,
        write: impl FnOnce(Pipe) -> F,
    ) -> Result<()> {
        let pipe = Pipe { parts: Arc::default(), part_size: self.part_size };
        let mut target = Target::new(&self.store, path)?;
        let sent = target.send(&pipe, write(pipe.clone())).await;
        target.abort().await;
        sent
    }
}

/// Cuts what is written into parts of one size, which some stores require.
#[derive(Clone)]
pub(in crate::formats) struct Pipe {
    parts: Arc<Mutex<VecDeque<Vec<u8>>>>,
    part_size: usize,
}

impl Pipe {
    fn take_unless_last(&self) -> Option<Vec<u8>> {
        let mut parts = self.parts.lock();
        if parts.len() > 1 { parts.pop_front() } else { None }
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut parts = self.parts.lock();
        if !bytes.is_empty() && parts.back().is_none_or(|last| last.len() == self.part_size) {
            parts.push_back(Vec::with_capacity(self.part_size));
        }
        let Some(last) = parts.back_mut() else { return Ok(0) };
        last.write(&bytes[..bytes.len().min(self.part_size - last.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An object on its way. Dropped before it is finished, it aborts its upload.
struct Target {
    runtime: Runtime,
    address: Address,
    multipart: Option<Arc<async_lock::Mutex<Box<dyn MultipartUpload>>>>,
    in_flight: VecDeque<BoxFuture<'static, Result<()>>>,
    /// Plain HTTP has no parts, so they gather on the disk.
    spool: Option<std::fs::File>,
    has_parts: bool,
}

impl Target {
    fn new(store: &Store, path: &Path) -> Result<Self> {
        Ok(Self {
            runtime: store.runtime.clone(),
            address: store.connection.address(path)?,
            multipart: None,
            in_flight: VecDeque::new(),
            spool: None,
            has_parts: matches!(store.connection, Connection::Bucket(_)),
        })
    }

    async fn send(&mut self, pipe: &Pipe, writing: impl Future<Output = Result<()>>) -> Result<()> {
        let mut writing = pin!(writing);
        let mut is_written = false;
        while !is_written {
            let step = poll_fn(|cx| match writing.as_mut().poll(cx) {
                Poll::Pending if pipe.parts.lock().len() < 2 => Poll::Pending,
                Poll::Pending => Poll::Ready(Ok(false)),
                Poll::Ready(written) => Poll::Ready(written.map(|()| true)),
            });
            is_written = step.await?;
            while let Some(part) = pipe.take_unless_last() {
                self.add(part).await?;
            }
        }
        let last = pipe.parts.lock().pop_front().unwrap_or_default();
        self.finish(last).await
    }

    async fn add(&mut self, part: Vec<u8>) -> Result<()> {
        if !self.has_parts {
            let spool = self.spool.take().map_or_else(tempfile::tempfile, Ok).map_err(io_failed)?;
            return self.spool.insert(spool).write_all(&part).map_err(io_failed);
        }
        let multipart = match &self.multipart {
            Some(multipart) => multipart,
            None => {
                let Address { store, key } = self.address.clone();
                let begin = async move { store.put_multipart(&key).await.map_err(explain) };
                self.multipart.insert(Arc::new(self.runtime.run(begin).await?.into()))
            }
        };
        let sending = multipart.lock().await.put_part(part.into());
        self.in_flight
            .push_back(Box::pin(self.runtime.run(async { sending.await.map_err(explain) })));
        self.wait_for_all_but(PARTS_IN_FLIGHT - 1).await
    }

    async fn wait_for_all_but(&mut self, count: usize) -> Result<()> {
        while self.in_flight.len() > count {
            // It stays in the list meanwhile, for an abort to wait for.
            let sent = (&mut self.in_flight[0]).await;
            self.in_flight.pop_front();
            sent?;
        }
        Ok(())
    }

    async fn finish(&mut self, mut last: Vec<u8>) -> Result<()> {
        if self.multipart.is_some() || self.spool.is_some() {
            self.add(std::mem::take(&mut last)).await?;
            self.wait_for_all_but(0).await?;
        }
        if let Some(multipart) = self.multipart.clone() {
            let complete = async move { multipart.lock().await.complete().await.map_err(explain) };
            self.runtime
                .run(complete)
                .await
                .map_err(|it| it.context("its last step, which may have worked"))?;
            self.multipart = None;
            return Ok(());
        }
        let payload = match &self.spool {
            // SAFETY: the file has no name, and is not written again.
            Some(spool) => Bytes::from_owner(unsafe { memmap2::Mmap::map(spool) }?),
            None => last.into(),
        };
        let Address { store, key } = self.address.clone();
        let put = async move { store.put(&key, PutPayload::from(payload)).await.map_err(explain) };
        self.runtime.run(put).await.map(drop)
    }

    /// Discards the parts of an upload that has not finished.
    async fn abort(&mut self) {
        let landing = futures_util::future::join_all(std::mem::take(&mut self.in_flight));
        let Some(multipart) = self.multipart.clone() else { return };
        let aborting = self.runtime.run(async move {
            drop(tokio::time::timeout(LANDING_TIMEOUT, landing).await);
            let abort = async { multipart.lock().await.abort().await.map_err(explain) };
            tokio::time::timeout(ABORT_TIMEOUT, abort).await.map_err(io::Error::from)?
        });
        if let Err(error) = aborting.await {
            log::warn!("the parts of an unfinished upload may remain: {error}");
        }
        self.multipart = None;
    }
}

impl Drop for Target {
    /// It waits, since a process that gives up a save may well end next.
    fn drop(&mut self) {
        futures_lite::future::block_on(self.abort());
    }
}
