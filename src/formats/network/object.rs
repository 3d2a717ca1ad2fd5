//! One version of an object, which is read in ranges.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::{Attribute, GetOptions, GetResult, ObjectMeta};

use super::connection::{Address, explain, status_of};
use super::runtime::Runtime;
use crate::formats::blob::Blob;
use crate::formats::{RangeReader, remote, reserve, sniff, unsupported};
use crate::{ByteSize, Error, ErrorKind, KIB, MIB, Result};

/// Asking for this tells an object's size and version too, and most headers fit.
const HEAD: u64 = 64 * KIB;
/// What is kept in memory if a server gives only whole files.
const MAX_WHOLE: u64 = 256 * MIB;

#[derive(Clone)]
pub(super) struct Object {
    pub runtime: Runtime,
    address: Address,
    meta: ObjectMeta,
    /// Its first bytes, unless the server ignores ranges.
    head: Option<Arc<Vec<u8>>>,
    /// As a server's index of a folder is.
    pub is_web_page: bool,
}

pub(super) enum Found {
    Object(Box<Object>),
    Missing(Error),
    /// S3 says so of a missing object too, to those who may not list.
    Forbidden(Error),
}

impl Object {
    /// It sends no `HEAD`, which a signed URL does not allow.
    pub async fn find(runtime: Runtime, address: Address) -> Result<Found> {
        let get = |range| address.store.get_opts(&address.key, GetOptions::new().with_range(range));
        let mut has_ranges = true;
        let mut answer = get(Some(0..HEAD)).await;
        // An empty object has no range at all.
        if answer.as_ref().is_err_and(|error| {
            matches!(error, object_store::Error::NotSupported { .. })
                || status_of(error) == Some(416)
        }) {
            has_ranges = false;
            answer = get(None).await;
        }
        let answer = match answer {
            Err(error @ object_store::Error::NotFound { .. }) => {
                let error = io::Error::new(io::ErrorKind::NotFound, explain(error).to_string());
                return Ok(Found::Missing(error.into()));
            }
            Err(error) if status_of(&error) == Some(403) => {
                return Ok(Found::Forbidden(explain(error)));
            }
            answer => answer.map_err(explain)?,
        };
        let content_type = answer.attributes.get(&Attribute::ContentType);
        let is_web_page = content_type.is_some_and(|it| it.starts_with("text/html"));
        let meta = answer.meta.clone();
        let mut object = Self { runtime, address, meta, head: None, is_web_page };
        if has_ranges {
            let range = answer.range.clone();
            let head = match body(answer).await? {
                Ok(head) => head,
                Err(_) => object.get(Some(range)).await?,
            };
            // Some servers call everything that they do not know a page.
            object.is_web_page &=
                head.trim_ascii_start().starts_with(b"<") && sniff::is_text(&head);
            object.head = Some(Arc::new(head));
        }
        Ok(Found::Object(Box::new(object)))
    }

    pub fn open(self, name: Arc<str>) -> Result<Blob> {
        let len = self.meta.size;
        match self.head.clone() {
            Some(head) => Ok(remote::blocking(name, len, head, self)),
            None if len > MAX_WHOLE => Err(unsupported(format_args!(
                "the server ignores ranges, and the file has more than {}: download it first",
                ByteSize(MAX_WHOLE)
            ))),
            None => {
                let bytes = self.runtime.clone().wait(async move { self.get(None).await })?;
                Ok(Blob::in_memory(name, bytes))
            }
        }
    }

    /// What tells it from its other versions, if the server gives anything.
    pub fn version(&self) -> Option<String> {
        let modified = Some(self.meta.last_modified.timestamp()).filter(|&time| time != 0);
        self.meta.e_tag.clone().or(modified.map(|time| time.to_string()))
    }

    /// `object_store` resumes an answer that breaks off only if it has an ETag.
    pub fn attempts(&self) -> u32 {
        if self.meta.e_tag.is_some() { 1 } else { 4 }
    }

    pub async fn request(&self, range: Option<Range<u64>>) -> Result<GetResult> {
        let Self { address: Address { store, key }, meta, .. } = self;
        // A weak ETag matches nothing, not even itself.
        let strong = meta.e_tag.clone().filter(|tag| !tag.starts_with("W/"));
        let options = GetOptions::new().with_range(range).with_if_match(strong);
        let answer = store.get_opts(key, options).await.map_err(explain_read)?;
        // Not every server heeds the condition. Mirrors may differ in their times.
        let now = &answer.meta;
        let is_as_old = meta.e_tag.is_some() || now.last_modified == meta.last_modified;
        let is_same = now.e_tag == meta.e_tag && now.size == meta.size && is_as_old;
        if is_same { Ok(answer) } else { Err(changed()) }
    }

    async fn get(&self, range: Option<Range<u64>>) -> Result<Vec<u8>> {
        let mut attempts = self.attempts();
        loop {
            attempts -= 1;
            match body(self.request(range.clone()).await?).await? {
                Err(_) if attempts > 0 => {}
                bytes => return bytes.map_err(explain_read),
            }
        }
    }
}

fn changed() -> Error {
    Error::new(ErrorKind::Io, "the object changed after it was opened")
}

pub fn wrong_length() -> Error {
    Error::new(ErrorKind::Io, "the server's answer is not as long as the range that it names")
}

pub fn explain_read(error: object_store::Error) -> Error {
    if matches!(status_of(&error), Some(412 | 416)) { changed() } else { explain(error) }
}

/// The inner error is the connection's.
async fn body(answer: GetResult) -> Result<object_store::Result<Vec<u8>>> {
    let len = answer.range.end - answer.range.start;
    let mut bytes = Vec::new();
    reserve(&mut bytes, len)?;
    let mut chunks = answer.into_stream();
    while bytes.len() as u64 <= len {
        match chunks.try_next().await {
            Ok(Some(chunk)) => bytes.extend_from_slice(&chunk),
            Ok(None) if bytes.len() as u64 == len => return Ok(Ok(bytes)),
            Ok(None) => break,
            Err(error) => return Ok(Err(error)),
        }
    }
    Err(wrong_length())
}

impl RangeReader for Object {
    async fn size(&self) -> Result<u64> {
        Ok(self.meta.size)
    }

    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let object = self.clone();
        self.runtime.run(async move { object.get(Some(range)).await }).await
    }
}
