//! What a header says that a file holds.

use std::collections::BTreeMap;
use std::fmt;

use super::{Entry, Format, MetadataValue};

pub(super) struct Listing {
    pub format: Format,
    pub entries: Vec<Entry>,
    pub skipped: Vec<Skipped>,
    /// What an index lists and its shards lack.
    pub missing: Vec<Skipped>,
    pub metadata: BTreeMap<String, MetadataValue>,
    pub warnings: Vec<String>,
    /// What a store or the hub says tells these files from their other versions.
    pub version: String,
}

impl Listing {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            entries: Vec::new(),
            skipped: Vec::new(),
            missing: Vec::new(),
            metadata: BTreeMap::new(),
            warnings: Vec::new(),
            version: String::new(),
        }
    }

    pub fn skip(&mut self, name: impl Into<String>, reason: impl Into<String>) {
        self.skipped.push(Skipped { name: name.into(), reason: reason.into() });
    }
}

/// A part of a file that is not loaded, such as an array of strings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    pub(super) name: String,
    pub(super) reason: String,
}

impl Skipped {
    /// Its name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why it is no tensor.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is skipped: {}", self.name, self.reason)
    }
}
