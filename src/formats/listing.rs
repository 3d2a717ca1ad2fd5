//! What a header says that a file holds.

use std::collections::BTreeMap;
use std::fmt;

use super::{Entry, Format};

pub(super) struct Listing {
    pub format: Format,
    pub entries: Vec<Entry>,
    pub skipped: Vec<Skipped>,
    pub metadata: BTreeMap<String, String>,
}

impl Listing {
    pub fn new(format: Format) -> Self {
        Self { format, entries: Vec::new(), skipped: Vec::new(), metadata: BTreeMap::new() }
    }

    pub fn skip(&mut self, name: impl Into<String>, reason: impl Into<String>) {
        self.skipped.push(Skipped { name: name.into(), reason: reason.into() });
    }
}

/// A part of a file that is not loaded, such as an array of strings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    name: String,
    reason: String,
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
