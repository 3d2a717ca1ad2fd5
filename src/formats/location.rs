//! Where a file or a folder is: on the disk, or behind a URL.

use std::borrow::Cow;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blob::Blob;
use super::url::Url;
use super::{Listing, io_failed};
use crate::{MaybeSend, MaybeSync, Result};

/// Folders that are not on the disk. One serves for opening one checkpoint, and its calls block.
pub(super) trait Volume: MaybeSend + MaybeSync {
    fn is_file(&self, path: &Path) -> Result<bool>;

    /// There are none if it is no folder.
    fn names_in(&self, folder: &Path) -> Result<Vec<OsString>>;

    fn open(&self, path: &Path) -> Result<Blob>;

    /// Adds what it knows of the files that were opened. It fails if a request has, for the rules
    /// of folders take a file that cannot be read for one that is not there.
    fn conclude(&self, listing: &mut Listing) -> Result<()>;
}

#[derive(Clone)]
pub(super) struct Location {
    /// Without one, it is on the disk.
    volume: Option<Arc<dyn Volume>>,
    pub path: PathBuf,
}

impl Location {
    pub fn parse(path: &Path) -> Result<Self> {
        let Some(url) = Url::parse(path) else { return Ok(Self::local(path)) };
        #[cfg(all(feature = "hub", not(target_family = "wasm")))]
        if url.is_of_hub() {
            return super::network::hub::locate(&url);
        }
        #[cfg(all(feature = "object-store", not(target_family = "wasm")))]
        if !url.is_of_hub() {
            let (store, path) = super::network::Store::for_reading(&url)?;
            return Ok(Self::on(store, path));
        }
        Err(url.not_enabled())
    }

    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self { volume: None, path: path.into() }
    }

    #[allow(dead_code, reason = "a build may have no volume")]
    pub fn on(volume: Arc<dyn Volume>, path: PathBuf) -> Self {
        Self { volume: Some(volume), path }
    }

    pub fn is_local(&self) -> bool {
        self.volume.is_none()
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { volume: self.volume.clone(), path: self.path.join(name) }
    }

    pub fn parent(&self) -> Self {
        Self { volume: self.volume.clone(), path: self.path.parent().unwrap_or(&self.path).into() }
    }

    pub fn file_name(&self) -> Option<&str> {
        self.path.file_name()?.to_str()
    }

    pub fn try_exists(&self) -> Result<bool> {
        match &self.volume {
            None => self.path.try_exists().map_err(io_failed),
            Some(volume) => volume.is_file(&self.path),
        }
    }

    pub fn exists(&self) -> bool {
        self.try_exists().unwrap_or(false)
    }

    pub fn is_dir(&self) -> bool {
        match &self.volume {
            None => self.path.is_dir(),
            Some(_) if self.path.as_os_str().is_empty() => true,
            Some(_) => !self.exists() && self.names().is_ok_and(|names| !names.is_empty()),
        }
    }

    /// The names in a folder, sorted, without hidden ones such as macOS's `._model.safetensors`.
    pub fn names(&self) -> Result<Vec<OsString>> {
        let mut names: Vec<_> = match &self.volume {
            None => fs::read_dir(Path::new(".").join(&self.path))
                .and_then(|list| list.map(|it| Ok(it?.file_name())).collect())
                .map_err(io_failed)?,
            Some(volume) => volume.names_in(&self.path)?,
        };
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.sort();
        names.dedup();
        Ok(names)
    }

    pub fn open(&self) -> Result<Blob> {
        self.volume.as_ref().map_or_else(|| Blob::open(&self.path), |it| it.open(&self.path))
    }

    /// As [`Blob::open_shard`].
    pub fn open_shard(&self) -> Result<Blob> {
        if self.is_local() { Blob::open_shard(&self.path) } else { self.open() }
    }

    /// Does `work` for each of these files in the folder, many at a time if that hides a network.
    pub fn each<T: MaybeSend>(
        &self,
        names: &[impl AsRef<str> + MaybeSync],
        work: impl Fn(&str, Self) -> T + MaybeSync,
    ) -> Vec<T> {
        let work = |name: &dyn AsRef<str>| work(name.as_ref(), self.join(name.as_ref()));
        #[cfg(all(feature = "_network", not(target_family = "wasm")))]
        if !self.is_local() {
            return super::network::in_parallel(names, |name| work(name));
        }
        names.iter().map(|name| work(name)).collect()
    }

    /// Those of these files that the folder surely lacks.
    pub fn lacks<'a>(&self, names: &'a [String]) -> Vec<&'a String> {
        let found = self.each(names, |_, file| file.try_exists().unwrap_or(true));
        names.iter().zip(found).filter_map(|(name, is_there)| (!is_there).then_some(name)).collect()
    }

    /// As [`Volume::conclude`], whose error comes before the listing's own.
    pub fn conclude(&self, mut listing: Result<Listing>) -> Result<Listing> {
        match (&self.volume, &mut listing) {
            (Some(volume), Ok(listing)) => volume.conclude(listing)?,
            (Some(volume), Err(error)) => {
                let failure = volume.conclude(&mut Listing::new(super::Format::Safetensors)).err();
                let is_told = |it: &crate::Error| error.to_string().contains(&it.to_string());
                return Err(failure.filter(|it| !is_told(it)).unwrap_or_else(|| error.clone()));
            }
            (None, _) => {}
        }
        listing
    }
}

/// A path as messages show it: if it is a URL, without its secrets.
pub(super) fn shown(path: &Path) -> Cow<'_, str> {
    Url::parse(path).map_or_else(|| path.to_string_lossy(), |url| url.to_string().into())
}
