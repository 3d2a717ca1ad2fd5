//! An open wgpu device, with its errors turned into values.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use tensorferry_core::backend::{BoxFuture, Event, HAS_THREADS, Signal, run_user_code};
use tensorferry_core::{Error, ErrorKind, Result};
use wgpu::{ErrorFilter, Features};

use crate::budget::{Allocations, BLOCK};
use crate::launches::Launches;
use crate::memory::persistent;

/// What users' WGSL gets, as far as the adapter has it.
const KERNEL_FEATURES: Features = Features::SHADER_F16
    .union(Features::SHADER_F64)
    .union(Features::SHADER_INT64)
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER);

pub(crate) struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The application keeps that of its own device.
    pub adapter: Option<wgpu::Adapter>,
    pub allocations: Allocations,
    pub limits: wgpu::Limits,
    pub device_type: wgpu::DeviceType,
    /// It is the application's, and so is its device-lost callback.
    pub is_shared: bool,
    pub launches: Launches,
    /// The uniform that holds the scalars of a batch of launches. The first kernel that has any makes it.
    pub scalars: OnceLock<wgpu::Buffer>,
    lost: Arc<OnceLock<Error>>,
}

impl Context {
    /// Regions are multiples of this.
    pub const GRANULARITY: u64 = 4096;

    pub async fn open(adapter: &wgpu::Adapter) -> Result<Arc<Self>> {
        let info = adapter.get_info();
        let limits = adapter.limits();
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("tensorferry"),
            required_features: adapter.features() & KERNEL_FEATURES,
            required_limits: limits.clone(),
            // The pool is ours. wgpu's own large blocks would be memory that the budget does not see.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: BLOCK..BLOCK,
            },
            ..Default::default()
        };
        let (device, queue) = match persistent::open_importing(adapter, &descriptor) {
            Some(opened) => opened,
            None => adapter.request_device(&descriptor).await.map_err(|error| {
                Error::new(ErrorKind::Unavailable, format!("{} does not open: {error}", info.name))
            })?,
        };
        let lost = Arc::new(OnceLock::new());
        let noticed = lost.clone();
        device.set_device_lost_callback(move |_, why| drop(noticed.set(lost_because(&why))));
        // The default handler panics.
        device.on_uncaptured_error(Arc::new(|error| log::error!("wgpu: {error}")));
        Ok(Arc::new(Self {
            allocations: Allocations::of(&device),
            adapter: Some(adapter.clone()),
            device,
            queue,
            limits,
            device_type: info.device_type,
            is_shared: false,
            launches: Launches::default(),
            scalars: OnceLock::new(),
            lost,
        }))
    }

    #[cfg(feature = "wgpu-31")]
    pub fn shared(device: wgpu::Device, queue: wgpu::Queue) -> Arc<Self> {
        let limits = device.limits();
        let device_type = device.adapter_info().device_type;
        Arc::new(Self {
            allocations: Allocations::of(&device),
            adapter: None,
            device,
            queue,
            limits,
            device_type,
            is_shared: true,
            launches: Launches::default(),
            scalars: OnceLock::new(),
            lost: Arc::default(),
        })
    }

    pub fn is_software(&self) -> bool {
        self.device_type == wgpu::DeviceType::Cpu
    }

    pub fn largest_buffer(&self) -> u64 {
        self.limits.max_buffer_size / Self::GRANULARITY * Self::GRANULARITY
    }

    pub fn check_alive(&self) -> Result<()> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    /// The same, but sure to know of a loss. Without the callback, that shows only in a buffer that
    /// comes out invalid. In a browser, the download of a lost device fails by itself.
    pub fn prove_alive(&self) -> Result<()> {
        if self.is_shared && HAS_THREADS {
            let usage = wgpu::BufferUsages::MAP_WRITE;
            let probe = || {
                Ok(crate::memory::create_buffer(self, 4, usage).get_mapped_range_mut(..).is_ok())
            };
            if matches!(self.catching(probe), Ok((false, _))) {
                self.lost.get_or_init(|| lost_because("its buffers are invalid"));
            }
        }
        self.check_alive()
    }

    /// wgpu runs the callbacks of finished work here, the application's too.
    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<Option<wgpu::SubmissionIndex>> {
        let commands = encoder.finish();
        match run_user_code("wgpu or a callback", || Ok(self.queue.submit([commands]))) {
            Err(panic) => self.survive(&panic).map(|()| None),
            submission => submission,
        }
    }

    /// Gives `signal` the outcome once all that is submitted has run.
    pub fn finish_behind_queue(&self, signal: Arc<Signal>, outcome: Result<()>) {
        let signal = Unanswered(signal);
        self.queue.on_submitted_work_done(move || signal.0.finish(outcome));
    }

    /// wgpu panics where it finds the device lost, and an application's callback may for any reason.
    fn survive(&self, panic: &Error) -> Result<()> {
        if !self.is_shared {
            self.lost.get_or_init(|| lost_because(&panic.to_string()));
        }
        self.prove_alive()
    }

    pub fn pipeline(
        &self,
        source: wgpu::ShaderSource<'_>,
        entry_point: Option<&str>,
        layout: Option<&wgpu::PipelineLayout>,
        compilation_options: wgpu::PipelineCompilationOptions<'_>,
    ) -> wgpu::ComputePipeline {
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout,
            module: &self
                .device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point,
            compilation_options,
            cache: None,
        })
    }

    pub fn bind_group(
        &self,
        layout: &wgpu::BindGroupLayout,
        entries: &[wgpu::BindGroupEntry<'_>],
    ) -> wgpu::BindGroup {
        self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
    }

    /// Lets wgpu run the callbacks of finished work.
    pub fn poll(&self, how: wgpu::PollType) {
        if let Err(panic) = run_user_code("wgpu or a callback", || Ok(self.device.poll(how))) {
            drop(self.survive(&panic));
        }
    }

    /// The application's callbacks then run outside the error scopes that follow.
    pub fn run_due_callbacks(&self) {
        if self.is_shared {
            self.poll(wgpu::PollType::Poll);
        }
    }

    /// Runs wgpu calls, and catches their errors. A browser reports them later, through the signal.
    pub fn catching<T>(
        &self,
        calls: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Option<Arc<Signal>>)> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let [validation, internal, memory] =
            filters.map(|filter| self.device.push_error_scope(filter));
        let made = calls();
        // Running out of memory comes first, since validation errors follow from it.
        let scopes = [memory.pop(), internal.pop(), validation.pop()];
        let mut verdict: BoxFuture<'static, Result<()>> = Box::pin(async move {
            for scope in scopes {
                scope.await.map(from_wgpu).map_or(Ok(()), Err)?;
            }
            Ok(())
        });
        self.check_alive()?;
        match pin!(&mut verdict).poll(&mut std::task::Context::from_waker(Waker::noop())) {
            Poll::Ready(verdict) => verdict.and(made).map(|made| (made, None)),
            Poll::Pending => Ok((made?, Some(later(verdict)))),
        }
    }
}

/// Fails its signal if wgpu drops the callback without calling it.
pub(crate) struct Unanswered(pub Arc<Signal>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        if self.0.status().is_pending() {
            self.0.finish(Err(failed("the work was dropped")));
        }
    }
}

pub(crate) fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Backend, format!("wgpu: {error}"))
}

pub(crate) fn later(verdict: BoxFuture<'static, Result<()>>) -> Arc<Signal> {
    let signal = Arc::new(Signal::default());
    let finished = signal.clone();
    tensorferry_core::Completion::new(verdict).on_done(move |verdict| finished.finish(verdict));
    signal
}

fn from_wgpu(error: wgpu::Error) -> Error {
    let out_of_memory = matches!(error, wgpu::Error::OutOfMemory { .. });
    let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Backend };
    Error::new(kind, format!("wgpu: {}", error.to_string().trim()))
}

fn lost_because(why: &str) -> Error {
    Error::new(ErrorKind::DeviceLost, format!("the wgpu device is lost: {why}"))
}
