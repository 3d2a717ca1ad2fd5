//! Tells a URL from a path, and shows one without its secrets.

use std::fmt;
use std::path::Path;

use super::unsupported;
use crate::Error;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheme {
    S3,
    Google,
    Azure,
    Http,
    Hub,
}

const SCHEMES: &[(&str, Scheme)] = &[
    ("s3", Scheme::S3),
    ("gs", Scheme::Google),
    ("az", Scheme::Azure),
    ("http", Scheme::Http),
    ("https", Scheme::Http),
    ("hf", Scheme::Hub),
];

pub(super) struct Url<'a> {
    pub scheme: Scheme,
    pub prefix: &'static str,
    /// All that follows the scheme and its slashes.
    pub rest: &'a str,
}

impl<'a> Url<'a> {
    pub fn parse(path: &'a Path) -> Option<Self> {
        let (given, rest) = path.to_str()?.split_once(":/")?;
        let &(prefix, scheme) = SCHEMES.iter().find(|(it, _)| it.eq_ignore_ascii_case(given))?;
        // Python's `Path` leaves only one of the slashes.
        Some(Self { scheme, prefix, rest: rest.strip_prefix('/').unwrap_or(rest) })
    }

    pub fn is_of_hub(&self) -> bool {
        self.scheme == Scheme::Hub
    }

    pub fn not_enabled(&self) -> Error {
        let feature = if self.is_of_hub() { "hub" } else { "object-store" };
        let prefix = self.prefix;
        unsupported(match cfg!(target_family = "wasm") {
            true => format!("a browser opens {prefix}:// with `Checkpoint::from_range_reader`"),
            false => format!("{prefix}:// needs tensorferry's feature `{feature}`"),
        })
    }
}

/// Without a user, a password or a query.
impl fmt::Display for Url<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ends: &[char] = if self.scheme == Scheme::Http { &['?', '#'] } else { &['?'] };
        let public = self.rest.split(ends).next().unwrap_or_default();
        let host = public.split('/').next().unwrap_or_default();
        // A secret may have slashes. Only a port follows any other colon.
        let is_port = |it: &str| self.scheme == Scheme::Http && it.parse::<u16>().is_ok();
        let has_key = host.rsplit_once(':').is_some_and(|(_, rest)| !is_port(rest));
        let start = if has_key { public } else { host }.rfind('@').map_or(0, |at| at + 1);
        write!(f, "{}://{}", self.prefix, &public[start..])
    }
}
