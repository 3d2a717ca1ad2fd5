//! What a file says besides its tensors.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::OnceLock;

/// A value of [`Checkpoint::typed_metadata`](crate::Checkpoint::typed_metadata).
///
/// It displays as its text if it is one, and otherwise as JSON.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum MetadataValue {
    /// A truth value.
    Bool(bool),
    /// An integer of any width, since writers differ on which they use for a key.
    Int(i128),
    /// A number of 32 or 64 bits, exactly.
    Float(f64),
    /// A string.
    Text(String),
    /// A string that is not UTF-8, as some tokens of a vocabulary are.
    Bytes(Vec<u8>),
    /// An array.
    List(Vec<Self>),
}

impl MetadataValue {
    fn write_json(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            // JSON has no words for these, and Python reads these ones.
            Self::Float(f64::INFINITY) => f.write_str("Infinity"),
            Self::Float(f64::NEG_INFINITY) => f.write_str("-Infinity"),
            Self::Float(value) => write!(f, "{value:?}"),
            #[cfg(feature = "_sets")]
            Self::Text(text) => write!(f, "{}", serde_json::Value::from(&**text)),
            #[cfg(not(feature = "_sets"))]
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Bytes(bytes) => write!(f, "{bytes:?}"),
            Self::List(values) => {
                f.write_char('[')?;
                for (index, value) in values.iter().enumerate() {
                    f.write_str(if index == 0 { "" } else { ", " })?;
                    value.write_json(f)?;
                }
                f.write_char(']')
            }
        }
    }
}

impl fmt::Display for MetadataValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.pad(text),
            other => other.write_json(f),
        }
    }
}

pub(super) struct Metadata {
    pub typed: BTreeMap<String, MetadataValue>,
    /// Made on demand, since a vocabulary is megabytes of it.
    text: OnceLock<BTreeMap<String, String>>,
}

impl Metadata {
    pub fn new(typed: BTreeMap<String, MetadataValue>) -> Self {
        Self { typed, text: OnceLock::new() }
    }

    pub fn text(&self) -> &BTreeMap<String, String> {
        let entries = self.typed.iter().map(|(key, value)| (key.clone(), value.to_string()));
        self.text.get_or_init(|| entries.collect())
    }
}
