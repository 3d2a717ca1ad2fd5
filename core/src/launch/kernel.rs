use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use crate::backend::{
    DeviceKind, ForkSafeMutex, GraphStep, HAS_THREADS, KernelSource, Process, Program,
};
use crate::device::{Device, Programs};
use crate::error::{Error, ErrorKind, Result};

/// A function for devices to run, with a source for each platform. Clones are the same kernel.
///
/// A device compiles it when it is first launched there, and keeps the result until the kernel is
/// dropped or the device closes.
#[derive(Clone)]
pub struct Kernel(Arc<Definition>);

struct Definition {
    name: String,
    sources: Vec<Arc<dyn KernelSource>>,
    /// The devices that have compiled it.
    caches: ForkSafeMutex<Vec<(Process, Weak<Programs>)>>,
}

impl Definition {
    /// Unique while the definition lives, and its cache entries go before it does.
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Kernel {
    /// A kernel with no source yet. Errors and logs call it `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self::define(name.into(), Vec::new())
    }

    /// The kernel with `source` for that source's platform, in place of any that it had.
    #[must_use]
    pub fn with(self, mut source: impl KernelSource) -> Self {
        source.seal();
        let mut sources = self.0.sources.clone();
        sources.retain(|known| known.platform() != source.platform());
        sources.push(Arc::new(source));
        Self::define(self.0.name.clone(), sources)
    }

    fn define(name: String, sources: Vec<Arc<dyn KernelSource>>) -> Self {
        Self(Arc::new(Definition { name, sources, caches: ForkSafeMutex::default() }))
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Compiles it for `device` now, so that no launch has to. An error holds the compiler's message.
    pub fn compile(&self, device: &Device) -> Result<()> {
        device.mover().check_process()?;
        self.cached(device, || self.compile_anew(device)).map(drop)
    }

    /// Compiling takes long, so another thread does that. The host's kernels need none.
    pub(super) async fn program(&self, device: &Device) -> Result<Arc<dyn Program>> {
        if let Some(known) = self.known(device) {
            return known;
        }
        let mover = device.mover();
        let is_host = device.info().kind() == DeviceKind::Cpu || mover.link.streams.is_simulated();
        let kernel = self.clone();
        let device = device.clone();
        let compile = move || kernel.cached(&device, || kernel.compile_anew(&device));
        if is_host || !HAS_THREADS { compile() } else { mover.tasks.compile(compile).await }
    }

    /// The same for a kernel with no source, which stands for a graph of `steps`.
    pub(super) async fn graph(
        &self,
        device: &Device,
        steps: impl FnOnce() -> Vec<GraphStep>,
    ) -> Result<Arc<dyn Program>> {
        if let Some(known) = self.known(device) {
            return known;
        }
        let tasks = &device.mover().tasks;
        let kernel = self.clone();
        let device = device.clone();
        let steps = steps();
        tasks
            .compile(move || kernel.cached(&device, || device.executor().record_graph(steps)))
            .await
    }

    fn known(&self, device: &Device) -> Option<Result<Arc<dyn Program>>> {
        device.programs().lock().get(&self.0.key())?.get().cloned()
    }

    fn cached(
        &self,
        device: &Device,
        make: impl FnOnce() -> Result<Arc<dyn Program>>,
    ) -> Result<Arc<dyn Program>> {
        let programs = device.programs();
        let compiled: Arc<OnceLock<_>> = programs.lock().entry(self.0.key()).or_default().clone();
        let compile = || {
            let mut caches = self.0.caches.lock();
            caches.retain(|(_, cache)| {
                cache.strong_count() > 0 && cache.as_ptr() != Arc::as_ptr(programs)
            });
            caches.push((Process::current(), Arc::downgrade(programs)));
            drop(caches);
            make().map_err(|error| self.blame(error))
        };
        let program = compiled.get_or_init(compile).clone();
        // Only a fault of the source is sure to come again.
        let is_final = |error: &Error| {
            matches!(
                error.kind(),
                ErrorKind::Compile | ErrorKind::Unsupported | ErrorKind::InvalidInput
            )
        };
        if program.as_ref().is_err_and(|error| !is_final(error)) {
            programs.lock().remove(&self.0.key());
        }
        program
    }

    fn compile_anew(&self, device: &Device) -> Result<Arc<dyn Program>> {
        let platform = device.id().platform();
        let sources = &self.0.sources;
        let source =
            sources.iter().find(|source| source.platform() == platform).ok_or_else(|| {
                let has: Vec<_> = sources.iter().map(|source| source.platform().name()).collect();
                Error::new(
                    ErrorKind::Unsupported,
                    format!("it has no source for `{platform}`, only for {has:?}"),
                )
            })?;
        log::debug!("compiling {:?} for {}", self.name(), device.id());
        device.count_compilation();
        device.executor().compile(&**source)
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("kernel {:?}", self.name()))
    }
}

impl Drop for Definition {
    fn drop(&mut self) {
        let key = self.key();
        let caches = self.caches.lock();
        let own = caches.iter().filter(|(process, _)| process.is_current());
        for programs in own.filter_map(|(_, cache)| cache.upgrade()) {
            let program = programs.lock().remove(&key);
            drop(program);
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?})", self.name())
    }
}

/// What can be passed as a number of workgroups: an integer, or an array of up to three.
pub trait IntoGrid {
    /// The counts along x, y and z.
    fn into_grid(self) -> Result<[u32; 3]>;
}

impl<D: Copy + TryInto<u32> + fmt::Debug, const N: usize> IntoGrid for [D; N] {
    fn into_grid(self) -> Result<[u32; 3]> {
        const { assert!(N <= 3, "a grid has at most three dimensions") };
        let mut grid = [1; 3];
        for (count, given) in grid.iter_mut().zip(self) {
            let refused =
                |_| Error::invalid(format!("a grid of {self:?} is not within 0 and {}", u32::MAX));
            *count = given.try_into().map_err(refused)?;
        }
        Ok(grid)
    }
}

macro_rules! counts {
    ($($type:ty),*) => {$(
        impl IntoGrid for $type {
            fn into_grid(self) -> Result<[u32; 3]> {
                [self].into_grid()
            }
        }
    )*};
}

counts!(i32, u32, u64, usize);
