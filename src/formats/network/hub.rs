//! One commit of a model on the Hugging Face hub, as a volume. Opening a file downloads it into the
//! cache that Python's `huggingface_hub` uses too.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io};

use futures_util::TryStreamExt;
use hf_hub::progress::{ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};

use super::runtime::Runtime;
use super::{FirstFailure, failure, key_of, stall_timeout};
use crate::formats::blob::Blob;
use crate::formats::location::{Location, Volume};
use crate::formats::sets::is_plain_relative;
use crate::formats::url::Url;
use crate::formats::{Listing, invalid};
use crate::{Error, ErrorKind, Result, crc32c};

/// `hf-hub` retries a request, but not a download that breaks off.
const ATTEMPTS: u32 = 3;

struct Hub {
    runtime: Runtime,
    snapshot: Arc<Snapshot>,
    /// The file in the cache that says which commit the revision is, unless it is one itself.
    reference: Option<PathBuf>,
    locks: PathBuf,
    failure: FirstFailure,
}

struct Snapshot {
    model: HFRepository<RepoTypeModel>,
    commit: String,
    sizes: BTreeMap<String, u64>,
    timeout: Duration,
}

/// If the hub cannot be reached, this is the cache's copy.
pub fn locate(url: &Url<'_>) -> Result<Location> {
    let mut parts = url.rest.splitn(3, '/');
    let [owner, name, path] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let revision = revision.replace("%2F", "/");
    let is_word = |it: &str| it.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    if ![owner, name, &revision].into_iter().all(|it| is_word(it) && is_plain_relative(it))
        || !(path.is_empty() || is_plain_relative(path))
    {
        return Err(invalid("write it as hf://OWNER/MODEL, or hf://OWNER/MODEL@REVISION/PATH"));
    }
    let timeout = stall_timeout()?;
    let http = reqwest::Client::builder().connect_timeout(timeout).read_timeout(timeout).build();
    let client = HFClient::builder().client(http.map_err(|it| explain(it.into()))?).build();
    let client = client.map_err(explain)?;
    let model = client.model(owner, name);
    let folder = format!("models--{owner}--{name}");
    let cache = client.cache_dir().join(&folder);
    let locks = client.cache_dir().join(".locks").join(folder);
    let runtime = Runtime::new()?;

    let is_offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|it| ["1", "true", "yes", "on"].contains(&&*it.to_lowercase()));
    let reference = cache.join("refs").join(&revision);
    let snapshot = Snapshot::of(model, revision.clone(), timeout);
    let snapshot = runtime.wait(async move {
        match is_offline {
            true => Ok(Err(Error::new(ErrorKind::Io, "HF_HUB_OFFLINE is set"))),
            false => match tokio::time::timeout(timeout, snapshot).await {
                Err(_) => Ok(Err(stalled(timeout))),
                Ok(Err(error)) if is_unreachable(&error) => Ok(Err(explain(error))),
                Ok(snapshot) => snapshot.map(Ok).map_err(explain),
            },
        }
    })?;
    match snapshot {
        Ok(snapshot) => {
            let reference = (snapshot.commit != revision).then_some(reference);
            let hub = Hub {
                runtime,
                snapshot: snapshot.into(),
                reference,
                locks,
                failure: Default::default(),
            };
            Ok(Location::on(Arc::new(hub), path.into()))
        }
        Err(why) => {
            let commit = fs::read_to_string(reference).unwrap_or(revision);
            let commit = commit.trim().to_owned();
            let folder = Location::local(cache.join("snapshots").join(&commit));
            if !folder.is_dir() {
                return Err(why.context("it is not in the cache, and the hub cannot be asked"));
            }
            let warning = (!is_offline)
                .then(|| format!("the cache's copy is opened, which may be old: {why}"));
            Ok(Location::on(Arc::new(Cached { folder, commit, warning }), path.into()))
        }
    }
}

impl Snapshot {
    async fn of(
        model: HFRepository<RepoTypeModel>,
        revision: String,
        timeout: Duration,
    ) -> Result<Self, HFError> {
        let commit = model.info().revision(revision).send().await?.sha;
        let commit = commit.filter(|it| it.chars().all(|c| c.is_ascii_hexdigit()));
        let commit = commit.ok_or_else(|| HFError::Other("the hub names no commit".into()))?;
        let tree = model.list_tree().revision(&commit).recursive(true).send()?;
        let sizes = tree.try_collect::<Vec<_>>().await?.into_iter().filter_map(|it| match it {
            RepoTreeEntry::File { path, size, .. } if is_plain_relative(&path) => {
                Some((path, size))
            }
            _ => None,
        });
        Ok(Self { sizes: sizes.collect(), model, commit, timeout })
    }

    /// The inner error is one that another attempt may not have.
    async fn download(&self, key: &str) -> Result<Result<PathBuf>> {
        let started = Arc::new(Started::default());
        let file = self.model.download_file().filename(key).revision(&self.commit);
        let mut download = pin!(file.progress(started.clone()).send());
        // `hf-hub` sends its first request through a client that has no timeout.
        let file = match tokio::time::timeout(self.timeout, &mut download).await {
            Ok(file) => file,
            Err(_) if started.0.load(Ordering::Relaxed) => download.await,
            Err(_) => return Ok(Err(stalled(self.timeout))),
        };
        let file = match file {
            Err(error) if is_unreachable(&error) => return Ok(Err(explain(error))),
            file => file.map_err(explain)?,
        };
        // It also takes the page of an error for the file, which would stay in the cache for good.
        let (len, size) = (file.metadata()?.len(), self.sizes[key]);
        if len != size {
            fs::remove_file(file.canonicalize()?)?;
            drop(fs::remove_file(file));
            let message =
                format!("the hub gave {len} bytes of {size}, likely the page of an error");
            return Ok(Err(Error::new(ErrorKind::Io, message)));
        }
        Ok(Ok(file))
    }
}

#[derive(Default)]
struct Started(AtomicBool);

impl ProgressHandler for Started {
    fn on_progress(&self, _: &ProgressEvent) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn stalled(timeout: Duration) -> Error {
    Error::new(ErrorKind::Io, format!("the hub has not answered within {timeout:?}"))
}

fn is_unreachable(error: &HFError) -> bool {
    match error {
        HFError::Request { .. } | HFError::RateLimited { .. } => true,
        HFError::Http { context } => context.status.is_server_error(),
        _ => false,
    }
}

fn explain(error: HFError) -> Error {
    let hint = match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            "(a private or gated model needs HF_TOKEN)"
        }
        _ => "",
    };
    failure(format!("{error} {hint}"), &error)
}

impl Volume for Hub {
    fn is_file(&self, path: &Path) -> Result<bool> {
        Ok(self.snapshot.sizes.contains_key(&key_of(path)))
    }

    fn names_in(&self, folder: &Path) -> Result<Vec<OsString>> {
        let within =
            self.snapshot.sizes.keys().filter_map(|file| Path::new(file).strip_prefix(folder).ok());
        Ok(within.filter_map(|rest| Some(rest.iter().next()?.into())).collect())
    }

    fn open(&self, path: &Path) -> Result<Blob> {
        let key = key_of(path);
        if !self.is_file(path)? {
            let message = format!("the model has no file {key:?}");
            return Err(io::Error::new(io::ErrorKind::NotFound, message).into());
        }
        // Ranks wait here for the one that downloads. `hf-hub` would give up after 10 s, or download
        // it again. A cache that cannot be written needs no lock.
        let lock = self.locks.join(format!("tensorferry-{:08x}.lock", crc32c(key.as_bytes())));
        let lock = fs::create_dir_all(&self.locks).and_then(|()| fs::File::create(lock));
        let _held = lock.and_then(|file| file.lock().map(|()| file));
        let snapshot = self.snapshot.clone();
        let download = async move {
            for _ in 1..ATTEMPTS {
                if let Ok(file) = snapshot.download(&key).await? {
                    return Ok(file);
                }
            }
            snapshot.download(&key).await?
        };
        let download = || self.runtime.wait(download).map_err(|it| it.context(path.display()));
        Blob::open_shard(&self.failure.guard(download)?)
    }

    fn conclude(&self, listing: &mut Listing) -> Result<()> {
        self.failure.check()?;
        let commit = &self.snapshot.commit;
        listing.version = commit.clone();
        // A download by commit does not note the revision, which opening it offline needs.
        if let Some(file) = self.reference.as_ref().filter(|_| !listing.entries.is_empty())
            && !fs::read_to_string(file).is_ok_and(|noted| noted == *commit)
        {
            let folder = fs::create_dir_all(file.parent().expect("it is in `refs`"));
            if let Err(error) = folder.and_then(|()| fs::write(file, commit)) {
                log::warn!("{} could not be written: {error}", file.display());
            }
        }
        Ok(())
    }
}

/// What the cache has of a commit.
struct Cached {
    folder: Location,
    commit: String,
    warning: Option<String>,
}

impl Volume for Cached {
    fn is_file(&self, path: &Path) -> Result<bool> {
        Ok(self.folder.join(path).path.is_file())
    }

    fn names_in(&self, folder: &Path) -> Result<Vec<OsString>> {
        self.folder.join(folder).names()
    }

    fn open(&self, path: &Path) -> Result<Blob> {
        let file = self.folder.join(path).open_shard();
        file.map_err(|error| error.context("the hub cannot be asked, and in its cache"))
    }

    fn conclude(&self, listing: &mut Listing) -> Result<()> {
        listing.version = self.commit.clone();
        listing.warnings.extend(self.warning.clone());
        Ok(())
    }
}
