//! Collects what a pickle holds under the keys that lead to it, within limits.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use super::view::{Storages, View};
use crate::formats::blob::Blob;
use crate::formats::{Format, Listing, unsupported};
use crate::{ByteSize, ErrorKind, GIB, MIB, MetadataValue, Result};

/// A pickle can share a list among many others, so a few bytes can have more names than memory
/// holds. This bounds the time too, since a step that lists nothing has a cost.
const MAX_LISTING: u64 = 512 * MIB;
/// A training history can be far longer than anyone wants beside the weights.
const MAX_METADATA: u64 = 32 * MIB;
const STEP_COST: usize = 32;
const NAME_COST: usize = 256;
/// Views can repeat their storage's bytes. All together may have so many times the storages' size.
const MAX_EXPANSION: u64 = 1024;

pub(super) struct Catalog<'a> {
    storages: &'a Storages,
    file: &'a Blob,
    listing: Listing,
    /// Those that lead to the current node.
    pub keys: Vec<Cow<'a, str>>,
    /// The index of the first entry of each view.
    firsts: HashMap<View<'a>, usize>,
    /// The same for the view that each name has.
    named: HashMap<String, usize>,
    ambiguous_tensors: BTreeSet<String>,
    ambiguous_values: BTreeSet<String>,
    cost: u64,
    metadata_cost: u64,
    bytes_left: u64,
}

impl<'a> Catalog<'a> {
    pub fn new(storages: &'a Storages, file: &'a Blob) -> Self {
        let stored = storages.by_key.values().map(|storage| storage.len).sum::<u64>();
        Self {
            storages,
            file,
            listing: Listing::new(Format::PyTorch),
            keys: Vec::new(),
            firsts: HashMap::new(),
            named: HashMap::new(),
            ambiguous_tensors: BTreeSet::new(),
            ambiguous_values: BTreeSet::new(),
            cost: 0,
            metadata_cost: 0,
            bytes_left: stored.saturating_mul(MAX_EXPANSION).max(GIB),
        }
    }

    pub fn finish(self) -> Listing {
        let Self { mut listing, ambiguous_tensors, ambiguous_values, .. } = self;
        listing.entries.retain(|entry| !ambiguous_tensors.contains(&entry.name));
        listing.metadata.retain(|key, _| !ambiguous_values.contains(key));
        for name in ambiguous_tensors.into_iter().chain(ambiguous_values) {
            listing.skip(name, "the name is ambiguous: the keys of two things join into it");
        }
        listing
    }

    pub fn tensor_count(&self) -> usize {
        self.listing.entries.len()
    }

    pub fn has(&self, view: &View<'a>) -> bool {
        self.firsts.contains_key(view)
    }

    pub fn tensor(&mut self, view: Result<View<'a>>) -> Result<()> {
        let name = self.name()?;
        let entry =
            view.and_then(|view| Ok((view.entry(name.clone(), self.storages, self.file)?, view)));
        let (mut entry, view) = match entry {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return self.skip(error.to_string());
            }
            entry => entry.map_err(|error| error.context(format_args!("tensor {name:?}")))?,
        };
        self.charge(STEP_COST * entry.shape.rank())?;
        if let Some(earlier) = self.named.get(&name) {
            // A dict that is also an object has each of its items twice.
            self.ambiguous_tensors
                .extend((self.firsts.get(&view) != Some(earlier)).then_some(name));
            return Ok(());
        }
        let Some(left) = self.bytes_left.checked_sub(entry.byte_len()) else {
            return self.skip(format!(
                "with it, the views are above the limit of {MAX_EXPANSION} times their storages' size"
            ));
        };
        self.bytes_left = left;
        let entries = &mut self.listing.entries;
        let first = *self.firsts.entry(view).or_insert(entries.len());
        self.named.insert(name, first);
        if let Some(first) = entries.get_mut(first) {
            entry.tie = Some(first.tie.get_or_insert_with(|| first.name.as_str().into()).clone());
        }
        entries.push(entry);
        Ok(())
    }

    /// A value whose strings have `text_len` bytes, and that has `count` parts.
    pub fn value(
        &mut self,
        count: usize,
        text_len: u64,
        make: impl FnOnce() -> MetadataValue,
    ) -> Result<()> {
        if self.metadata_cost > MAX_METADATA {
            return Ok(());
        }
        self.metadata_cost += (self.name_len() + STEP_COST as u64 * (count as u64 + 2)) + text_len;
        if self.metadata_cost > MAX_METADATA {
            let limit = ByteSize(MAX_METADATA);
            return self
                .skip(format!("from here on, numbers and strings are above the limit of {limit}"));
        }
        let name = self.name()?;
        if self.listing.metadata.insert(name.clone(), make()).is_some() {
            self.ambiguous_values.insert(name);
        }
        Ok(())
    }

    pub fn skip(&mut self, reason: impl Into<String>) -> Result<()> {
        let name = self.name()?;
        self.listing.skip(name, reason);
        Ok(())
    }

    pub fn steps(&mut self, count: usize) -> Result<()> {
        self.charge(STEP_COST * count)
    }

    fn name_len(&self) -> u64 {
        self.keys.iter().map(|key| key.len() as u64 + 1).sum()
    }

    fn name(&mut self) -> Result<String> {
        self.cost += self.name_len();
        self.charge(NAME_COST)?;
        Ok(if self.keys.is_empty() { self.file.stem() } else { self.keys.join(".") })
    }

    fn charge(&mut self, cost: usize) -> Result<()> {
        self.cost += cost as u64;
        if self.cost <= MAX_LISTING {
            return Ok(());
        }
        let limit = ByteSize(MAX_LISTING);
        Err(unsupported(format_args!("the list of what it holds is above the limit of {limit}")))
    }
}
