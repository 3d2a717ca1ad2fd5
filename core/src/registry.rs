//! Who is registered under which [`PlatformId`].

use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::backend::{Allocator, DeviceId, Executor, MemoryKind, Platform, PlatformId};
use crate::error::{Error, ErrorKind, Result};
use crate::portable::{MaybeSend, MaybeSync};
use crate::transfer::TransferManager;

trait MakeManager: Fn() -> Arc<dyn TransferManager> + MaybeSend + MaybeSync {}
impl<F: Fn() -> Arc<dyn TransferManager> + MaybeSend + MaybeSync> MakeManager for F {}

trait MakeAllocator:
    Fn(DeviceId, &Arc<dyn Executor>) -> Result<Arc<dyn Allocator>> + MaybeSend + MaybeSync
{
}
impl<F> MakeAllocator for F where
    F: Fn(DeviceId, &Arc<dyn Executor>) -> Result<Arc<dyn Allocator>> + MaybeSend + MaybeSync
{
}

struct LazyManager {
    make: Box<dyn MakeManager>,
    made: OnceLock<Arc<dyn TransferManager>>,
}

/// The platforms, transfer managers and allocators that devices are opened from.
///
/// A registry is a plain value: start from an empty one, or from one with the built-in backends,
/// and add your own. Clones share the managers that they have in common.
#[derive(Clone, Default)]
pub struct Registry {
    platforms: Vec<(PlatformId, Arc<dyn Platform>)>,
    managers: Vec<(PlatformId, Arc<LazyManager>)>,
    allocators: Vec<((PlatformId, MemoryKind), Arc<dyn MakeAllocator>)>,
}

impl Registry {
    /// An empty registry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Registers a platform under its id. Doing so twice is an error.
    pub fn register_platform(&mut self, platform: impl Platform) -> Result<()> {
        let id = platform.id();
        insert(&mut self.platforms, id, Arc::new(platform), format_args!("platform `{id}`"))
    }

    /// Registers how to make a platform's transfer manager. `make` runs once, on first use.
    /// Registering twice is an error.
    pub fn register_transfer_manager<M: TransferManager>(
        &mut self,
        id: PlatformId,
        make: impl Fn() -> M + MaybeSend + MaybeSync + 'static,
    ) -> Result<()> {
        let make = Box::new(move || Arc::new(make()) as Arc<dyn TransferManager>);
        let manager = Arc::new(LazyManager { make, made: OnceLock::new() });
        insert(&mut self.managers, id, manager, format_args!("a transfer manager for `{id}`"))
    }

    /// Registers how to make a platform's allocator of one kind. `make` runs for each device that
    /// is opened. A device that lacks an optional kind answers [`ErrorKind::Unsupported`].
    /// Registering twice is an error.
    ///
    /// # Safety
    ///
    /// The streams of the executor that `make` is given can use the allocator's regions as `kind`.
    pub unsafe fn register_allocator<A: Allocator>(
        &mut self,
        id: PlatformId,
        kind: MemoryKind,
        make: impl Fn(DeviceId, &Arc<dyn Executor>) -> Result<A> + MaybeSend + MaybeSync + 'static,
    ) -> Result<()> {
        let make = Arc::new(move |device, executor: &Arc<dyn Executor>| {
            Ok(Arc::new(make(device, executor)?) as Arc<dyn Allocator>)
        });
        insert(
            &mut self.allocators,
            (id, kind),
            make,
            format_args!("a {kind} allocator for `{id}`"),
        )
    }

    /// Removes a platform's transfer manager, so that another can be registered.
    pub fn unregister_transfer_manager(&mut self, id: PlatformId) {
        self.managers.retain(|(key, _)| *key != id);
    }

    /// Removes a platform's allocator of one kind, so that another can be registered.
    pub fn unregister_allocator(&mut self, id: PlatformId, kind: MemoryKind) {
        self.allocators.retain(|(key, _)| *key != (id, kind));
    }

    /// The registered platforms, in the order of registration.
    pub fn platform_ids(&self) -> impl Iterator<Item = PlatformId> + '_ {
        self.platforms.iter().map(|(id, _)| *id)
    }

    /// A registered platform.
    pub fn platform(&self, id: PlatformId) -> Result<&Arc<dyn Platform>> {
        self.platform_named(id.name())
    }

    pub(crate) fn platform_named(&self, name: &str) -> Result<&Arc<dyn Platform>> {
        let found = self.platforms.iter().find(|(id, _)| id.name() == name);
        found.map(|(_, platform)| platform).ok_or_else(|| {
            let advice = if cfg!(target_family = "wasm") && name == PlatformId::CUDA.name() {
                "a browser cannot reach it".into()
            } else if PlatformId::BUILT_IN.iter().any(|id| id.name() == name) {
                format!("enable the Cargo feature `{name}` of tensorferry")
            } else {
                format!(
                    "the registry has {:?}",
                    self.platform_ids().map(PlatformId::name).collect::<Vec<_>>()
                )
            };
            not_registered(format!("platform `{name}` is not registered: {advice}"))
        })
    }

    /// A platform's transfer manager. The first call makes it, and racing calls wait for that.
    pub fn transfer_manager(&self, id: PlatformId) -> Result<Arc<dyn TransferManager>> {
        self.platform(id)?;
        let manager = get(&self.managers, id)
            .ok_or_else(|| not_registered(format!("platform `{id}` has no transfer manager")))?;
        Ok(manager.made.get_or_init(&manager.make).clone())
    }

    /// Makes a platform's allocator of one kind, for a device that it has opened.
    pub fn allocator(
        &self,
        device: DeviceId,
        kind: MemoryKind,
        executor: &Arc<dyn Executor>,
    ) -> Result<Arc<dyn Allocator>> {
        let id = device.platform();
        self.platform(id)?;
        let make = get(&self.allocators, (id, kind))
            .ok_or_else(|| not_registered(format!("platform `{id}` has no {kind} allocator")))?;
        make(device, executor)
    }
}

fn get<K: PartialEq, V>(entries: &[(K, V)], key: K) -> Option<&V> {
    entries.iter().find(|(known, _)| *known == key).map(|(_, value)| value)
}

fn insert<K: PartialEq + Copy, V>(
    entries: &mut Vec<(K, V)>,
    key: K,
    value: V,
    what: fmt::Arguments<'_>,
) -> Result<()> {
    if get(entries, key).is_some() {
        return Err(Error::new(
            ErrorKind::AlreadyRegistered,
            format!("{what} is registered already"),
        ));
    }
    entries.push((key, value));
    Ok(())
}

fn not_registered(message: String) -> Error {
    Error::new(ErrorKind::NotRegistered, message)
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Registry")?;
        f.debug_list().entries(self.platform_ids()).finish()
    }
}
