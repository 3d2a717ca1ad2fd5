//! Object stores and the Hugging Face hub, through their own clients.

#[cfg(feature = "object-store")]
mod body;
#[cfg(feature = "object-store")]
mod connection;
#[cfg(feature = "hub")]
pub(super) mod hub;
#[cfg(feature = "object-store")]
mod object;
mod runtime;
#[cfg(feature = "object-store")]
mod store;
#[cfg(feature = "object-store")]
pub(super) mod streaming;
#[cfg(feature = "object-store")]
mod upload;

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

#[cfg(feature = "object-store")]
pub(super) use {
    store::Store,
    upload::{Pipe, Upload},
};

use super::invalid;
use crate::{Error, ErrorKind, Result};

const TIMEOUT_VARIABLE: &str = "TENSORFERRY_NETWORK_TIMEOUT";

/// For how long a server may send nothing before the request is made again.
fn stall_timeout() -> Result<Duration> {
    let Some(text) = std::env::var_os(TIMEOUT_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(Duration::from_secs(20));
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok());
    seconds.filter(|it| (0.001..=86_400.0).contains(it)).map(Duration::from_secs_f64).ok_or_else(
        || {
            invalid(format_args!(
                "{TIMEOUT_VARIABLE} is {text:?}: give seconds, from 0.001 to 86400"
            ))
        },
    )
}

/// A path within a volume, as the volume writes it on every system.
fn key_of(path: &Path) -> String {
    let parts = path.iter().filter(|part| *part != ".").map(|part| part.to_string_lossy());
    parts.collect::<Vec<_>>().join("/")
}

fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

/// A client's `message` with the first cause of its `error`, and with no URL's query.
fn failure(mut message: String, error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = causes(error).last().map(ToString::to_string).unwrap_or_default();
    if !error.to_string().contains(&cause) {
        message = format!("{message}: {cause}");
    }
    let words = message.split_whitespace().map(|word| match word.split_once('?') {
        Some((url, _)) if url.contains("://") => url,
        _ => word,
    });
    Error::new(ErrorKind::Io, words.collect::<Vec<_>>().join(" "))
}

/// For work that waits for a network. The results are in the order of the items.
pub(super) fn in_parallel<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    const THREADS: usize = 16;
    let next = AtomicUsize::new(0);
    let results = std::sync::Mutex::new(Vec::new());
    let run = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && let Some(item) = items.get(index)
        {
            let result = work(item);
            results.lock().expect("pushing does not panic").push((index, result));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..items.len().min(THREADS) {
            // The others do the share of a thread that cannot be had.
            drop(std::thread::Builder::new().spawn_scoped(scope, run));
        }
        run();
    });
    let mut results = results.into_inner().expect("pushing does not panic");
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The first request of a volume that has failed for good. Later ones are not even tried, since each
/// would take all of its retries too.
#[derive(Default)]
struct FirstFailure(OnceLock<Error>);

impl FirstFailure {
    fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }

    fn guard<T>(&self, request: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        request().inspect_err(|error| _ = self.0.set(error.clone()))
    }
}
