//! Bounds that are `Send` and `Sync` natively, and empty in a browser, where GPU handles are neither.

use std::future::Future;
use std::pin::Pin;

/// Whether this target can start threads and block them.
pub const HAS_THREADS: bool = cfg!(not(target_family = "wasm"));

#[cfg(not(target_family = "wasm"))]
mod bounds {
    /// `Send`, except on WebAssembly.
    pub trait MaybeSend: Send {}
    impl<T: Send + ?Sized> MaybeSend for T {}

    /// `Sync`, except on WebAssembly.
    pub trait MaybeSync: Sync {}
    impl<T: Sync + ?Sized> MaybeSync for T {}
}

#[cfg(target_family = "wasm")]
mod bounds {
    /// `Send`, except on WebAssembly.
    pub trait MaybeSend {}
    impl<T: ?Sized> MaybeSend for T {}

    /// `Sync`, except on WebAssembly.
    pub trait MaybeSync {}
    impl<T: ?Sized> MaybeSync for T {}
}

pub use bounds::{MaybeSend, MaybeSync};

/// A boxed future that is `Send`, except on WebAssembly.
#[cfg(not(target_family = "wasm"))]
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;
/// A boxed future that is `Send`, except on WebAssembly.
#[cfg(target_family = "wasm")]
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// Any value that is kept only to be downcast or dropped later.
pub(crate) trait Opaque: std::any::Any + MaybeSend + MaybeSync {}
impl<T: std::any::Any + MaybeSend + MaybeSync> Opaque for T {}

/// A shared value that is only kept alive. Any shared trait object converts to it.
#[cfg(not(target_family = "wasm"))]
pub(crate) type Kept = std::sync::Arc<dyn std::any::Any + Send + Sync>;
#[cfg(target_family = "wasm")]
pub(crate) type Kept = std::sync::Arc<dyn std::any::Any>;
