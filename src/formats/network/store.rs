//! A bucket, or a folder on a web server, as a volume.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use object_store::ObjectStoreExt;
use tensorferry_core::__private::Mutex;

use super::connection::{Address, Connection, explain, status_of};
use super::object::{Found, Object};
use super::runtime::Runtime;
use super::{FirstFailure, in_parallel, key_of, stall_timeout};
use crate::Result;
use crate::formats::blob::Blob;
use crate::formats::location::Volume;
use crate::formats::url::Url;
use crate::formats::{Listing, sets};

/// It asks for each object and each folder once.
pub(in crate::formats) struct Store {
    pub(super) runtime: Runtime,
    pub(super) connection: Connection,
    /// What stands before a path in messages.
    root: String,
    objects: Mutex<BTreeMap<String, Arc<Found>>>,
    /// For each name in a folder, whether it is an object.
    folders: Mutex<BTreeMap<String, BTreeMap<String, bool>>>,
    /// Of each object that has been opened.
    versions: Mutex<BTreeMap<String, Option<String>>>,
    failure: FirstFailure,
}

impl Store {
    /// With the path that `url` has in it.
    pub fn for_reading(url: &Url<'_>) -> Result<(Arc<Self>, PathBuf)> {
        Self::new(url, stall_timeout()?)
    }

    pub(super) fn new(url: &Url<'_>, timeout: Duration) -> Result<(Arc<Self>, PathBuf)> {
        let (connection, path) = Connection::open(url, timeout)?;
        let shown = url.to_string();
        let mut slashes = shown.match_indices('/').skip(2).map(|(at, _)| at);
        let end = match connection {
            Connection::Bucket(_) => slashes.next(),
            Connection::Http { .. } => slashes.last(),
        };
        let store = Self {
            runtime: Runtime::new()?,
            root: shown[..end.unwrap_or(shown.len())].into(),
            connection,
            objects: Mutex::default(),
            folders: Mutex::default(),
            versions: Mutex::default(),
            failure: FirstFailure::default(),
        };
        Ok((Arc::new(store), path))
    }

    /// Removes an object, if it is there.
    pub async fn remove(&self, path: &Path) -> Result<()> {
        let Address { store, key } = self.connection.address(path)?;
        let removing = self.runtime.run(async move {
            match store.delete(&key).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                removed => removed.map_err(explain),
            }
        });
        removing.await
    }

    fn find(&self, path: &Path) -> Result<Arc<Found>> {
        let key = key_of(path);
        if let Some(found) = self.objects.lock().get(&key) {
            return Ok(found.clone());
        }
        let finding = Object::find(self.runtime.clone(), self.connection.address(path)?);
        let found = Arc::new(self.failure.guard(|| self.runtime.wait(finding))?);
        Ok(self.objects.lock().entry(key).or_insert(found).clone())
    }

    /// Where there is no listing, it asks for the names that libraries give their weights.
    fn guess_names_in(&self, folder: &Path) -> Vec<OsString> {
        let is_there = |name: &String| self.is_file(&folder.join(name)).unwrap_or(false);
        let names = sets::conventional_names();
        in_parallel(&names, |name| is_there(name).then(|| name.into()))
            .into_iter()
            .flatten()
            .collect()
    }

    fn list(&self, folder: &Path) -> Result<BTreeMap<String, bool>> {
        let Address { store, key } = self.connection.address(folder)?;
        let listing = async move {
            match store.list_with_delimiter(Some(&key)).await {
                // Those who may not list can still read.
                Err(error) if matches!(status_of(&error), Some(403 | 404)) => Ok(Err(error)),
                listed => listed.map(Ok).map_err(explain),
            }
        };
        let listed = self.failure.guard(|| self.runtime.wait(listing))?.map_err(explain)?;
        let objects = listed.objects.iter().map(|object| (&object.location, true));
        let all = listed.common_prefixes.iter().map(|prefix| (prefix, false)).chain(objects);
        Ok(all.filter_map(|(key, is_object)| Some((key.filename()?.into(), is_object))).collect())
    }
}

impl Volume for Store {
    fn is_file(&self, path: &Path) -> Result<bool> {
        let key = key_of(path);
        let (folder, name) = key.rsplit_once('/').unwrap_or(("", &key));
        if let Some(names) = self.folders.lock().get(folder) {
            return Ok(names.get(name) == Some(&true));
        }
        let is_bucket = matches!(self.connection, Connection::Bucket(_));
        match &*self.find(path)? {
            Found::Object(object) => Ok(is_bucket || !object.is_web_page),
            Found::Missing(_) => Ok(false),
            Found::Forbidden(error) => Err(error.clone()),
        }
    }

    fn names_in(&self, folder: &Path) -> Result<Vec<OsString>> {
        if let Connection::Http { .. } = self.connection {
            return Ok(self.guess_names_in(folder));
        }
        let key = key_of(folder);
        let known = self.folders.lock().get(&key).cloned();
        match known.map_or_else(|| self.list(folder), Ok) {
            Ok(names) => {
                Ok(self.folders.lock().entry(key).or_insert(names).keys().map(Into::into).collect())
            }
            Err(refusal) => Some(self.guess_names_in(folder))
                .filter(|names| !names.is_empty())
                .ok_or_else(|| refusal.context("the folder cannot be listed")),
        }
    }

    fn open(&self, path: &Path) -> Result<Blob> {
        let object = match &*self.find(path)? {
            Found::Object(object) => Object::clone(object),
            Found::Missing(error) | Found::Forbidden(error) => return Err(error.clone()),
        };
        let key = key_of(path);
        let name = format!("{}/{key}", self.root);
        self.versions.lock().insert(key, object.version());
        object.open(name.into())
    }

    fn conclude(&self, listing: &mut Listing) -> Result<()> {
        let versions = self.versions.lock();
        listing.version = format!("{:?}", versions.values());
        if let Some((key, _)) = versions.iter().find(|(_, version)| version.is_none()) {
            listing.warnings.push(format!(
                "the server gives no ETag and no time for {key:?}, so a change to it may go unnoticed"
            ));
        }
        self.failure.check()
    }
}
