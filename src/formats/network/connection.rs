//! Sets up `object_store` for a URL, and words its errors.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::http::HttpBuilder;
use object_store::path::Path as Key;
use object_store::{ClientConfigKey, ClientOptions, ObjectStore, RetryConfig, RetryError};
use percent_encoding::percent_decode_str;

use super::{causes, failure, key_of};
use crate::formats::invalid;
use crate::formats::url::{Scheme, Url};
use crate::{Error, Result};

/// No retry begins after so many timeouts.
const PATIENCE: u32 = 6;

pub(super) enum Connection {
    Bucket(Arc<dyn ObjectStore>),
    /// Paths are relative to the folder of `url`, which is itself called `name`.
    Http {
        url: url::Url,
        name: PathBuf,
        client: Shared,
        retry: RetryConfig,
    },
}

/// An object, which may not exist.
#[derive(Clone)]
pub(super) struct Address {
    pub store: Arc<dyn ObjectStore>,
    pub key: Key,
}

impl Connection {
    /// With the path that `url` has in it. `timeout` is the longest wait for an answer, or within one.
    pub fn open(url: &Url<'_>, timeout: Duration) -> Result<(Self, PathBuf)> {
        let retry = RetryConfig { retry_timeout: PATIENCE * timeout, ..Default::default() };
        let settings = [
            // A bucket's endpoint is plain HTTP only if the user names one. No redirect may leave HTTPS.
            (ClientConfigKey::AllowHttp, (url.prefix != "https").to_string()),
            (ClientConfigKey::ReadTimeout, format!("{}ms", timeout.as_millis())),
            // The usual 30 s for a whole answer would fail on a slow link.
            (ClientConfigKey::Timeout, "1day".into()),
        ];
        if url.scheme == Scheme::Http {
            let options = settings.into_iter();
            let options = options.fold(ClientOptions::new(), |all, (k, v)| all.with_config(k, v));
            return Self::over_http(url, &options, retry);
        }
        let (bucket, key) = url.rest.split_once('/').unwrap_or((url.rest, ""));
        if bucket.is_empty() {
            return Err(invalid(format_args!("write it as {}://BUCKET/KEY", url.prefix)));
        } else if bucket.contains(['@', ':']) || url.rest.contains('?') {
            return Err(invalid(
                "a bucket's URL has no user or query: the environment has its keys",
            ));
        }
        let path = Key::parse(key).map_err(invalid)?.to_string().into();
        macro_rules! build {
            ($builder:ty, $key:ty) => {{
                let builder = <$builder>::from_env().with_url(format!("{}://{bucket}", url.prefix));
                let set = |all: $builder, (k, v)| all.with_config(<$key>::Client(k), v);
                let builder = settings.into_iter().fold(builder.with_retry(retry), set);
                Arc::new(builder.build().map_err(explain)?)
            }};
        }
        let store: Arc<dyn ObjectStore> = match url.scheme {
            Scheme::Google => build!(GoogleCloudStorageBuilder, GoogleConfigKey),
            Scheme::Azure => build!(MicrosoftAzureBuilder, AzureConfigKey),
            _ => build!(AmazonS3Builder, AmazonS3ConfigKey),
        };
        Ok((Self::Bucket(store), path))
    }

    fn over_http(
        url: &Url<'_>,
        options: &ClientOptions,
        retry: RetryConfig,
    ) -> Result<(Self, PathBuf)> {
        let url = url::Url::parse(&format!("{}://{}", url.prefix, url.rest)).map_err(invalid)?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid("a user or a password in a URL is not supported: sign the URL"));
        }
        let last = url.path().rsplit('/').next().unwrap_or_default();
        let name = PathBuf::from(&*percent_decode_str(last).decode_utf8_lossy());
        let client = Shared(ReqwestConnector::default().connect(options).map_err(explain)?);
        Ok((Self::Http { url, name: name.clone(), client, retry }, name))
    }

    pub fn address(&self, path: &Path) -> Result<Address> {
        let (mut url, name, client, retry) = match self {
            Self::Bucket(store) => {
                let key = Key::parse(key_of(path)).map_err(invalid)?;
                return Ok(Address { store: store.clone(), key });
            }
            Self::Http { url, name, client, retry } => (url.clone(), name, client, retry),
        };
        // A signature covers the URL as it is spelled, so each has a store to itself, with no key.
        if path != name {
            let mut segments = url.path_segments_mut().expect("it has a host");
            segments.pop().extend(key_of(path).split('/'));
        }
        let builder = HttpBuilder::new().with_url(url).with_retry(retry.clone());
        let store = builder.with_http_connector(client.clone()).build().map_err(explain)?;
        Ok(Address { store: Arc::new(store), key: Key::default() })
    }
}

/// One pool of connections for many stores.
#[derive(Clone, Debug)]
pub(super) struct Shared(HttpClient);

impl HttpConnector for Shared {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

fn request_of(error: &object_store::Error) -> Option<&RetryError> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

pub(super) fn status_of(error: &object_store::Error) -> Option<u16> {
    Some(request_of(error)?.status()?.as_u16())
}

/// Of the server's own words it keeps only S3's code, since they may repeat a token or a signature.
pub(super) fn explain(error: object_store::Error) -> Error {
    let Some(request) = request_of(&error) else { return failure(error.to_string(), &error) };
    let body = request.body().unwrap_or_default();
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    let code = code.map(|(code, _)| code).filter(|it| it.chars().all(char::is_alphabetic));
    let message = request.to_string();
    let message = message.strip_suffix(body).unwrap_or(&message).trim_end_matches([':', ' ']);
    // Its timings and limits come between the request and the cause.
    let (request, cause) = message.split_once(" - ").unwrap_or(("", message));
    let retries = request.split(", ").find(|part| part.starts_with("after "));
    let request = request.trim_start_matches("Error performing ").split(" in ").next();
    let notes = [code, request, retries].into_iter().flatten().collect::<Vec<_>>().join(" ");
    failure(format!("{cause}: {notes}"), &error)
}
