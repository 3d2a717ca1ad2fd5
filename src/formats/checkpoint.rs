use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tensorferry_core::__private::completion_on;

use super::blob::Blob;
use super::fingerprint::fingerprint;
use super::location::shown;
use super::metadata::Metadata;
use super::progress::Meter;
use super::{Entry, Format, Listing, MetadataValue, Progress, RangeReader, Skipped};
use super::{invalid, loading, malformed, opening, remote, unsupported};
use crate::{Completion, Device, MaybeSend, MaybeSync, Result, Tensor};

/// An open tensor file, or set of files, in any [`Format`]. Cloning it is free.
///
/// Opening reads and checks the headers. An error names the file and the likely cause. Loading
/// copies, so tensors do not depend on the file afterwards. If a file is changed or cut while it is
/// open, reading from it is an error.
///
/// ```no_run
/// # async fn run(device: &tensorferry::Device) -> tensorferry::Result<()> {
/// let checkpoint = tensorferry::Checkpoint::open("models/gpt2")?;
/// let all = checkpoint.load(device).await?;
/// let some = checkpoint.select(["ln_f.weight", "ln_f.bias"])?.load(device).await?;
/// let rows = checkpoint.entry("wte.weight")?.rows(0..1024)?.load(device).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Checkpoint(Arc<Open>);

struct Open {
    name: String,
    listing: Listing,
    /// The listing's, which selections share.
    metadata: Arc<Metadata>,
    by_name: HashMap<String, usize>,
}

impl Checkpoint {
    /// Opens a file, whose content tells its format; the `.index.json` of a sharded set; any
    /// part of a split GGUF set; or a model's folder.
    ///
    /// A folder opens as transformers, diffusers or PEFT would open it, and other weights in it are
    /// named among the [warnings](Self::warnings). A set that was saved in shards also opens by the
    /// path that it was saved under.
    ///
    /// With the feature `object-store`, the path may be a URL: `s3://`, `gs://`, `az://`, `http://` or
    /// `https://`. With `hub`, it may be `hf://OWNER/MODEL`. This then blocks until the headers have
    /// arrived, or until the hub's files are in their cache.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::new(shown(path).into(), opening::list_path(path))
    }

    /// Opens a file that is in memory. `name` stands for its path: in errors, and as the name of
    /// an unnamed tensor.
    pub fn from_bytes(
        name: &str,
        bytes: impl AsRef<[u8]> + MaybeSend + MaybeSync + 'static,
    ) -> Result<Self> {
        Self::new(name.into(), opening::list(&Blob::in_memory(name.into(), bytes), None))
    }

    /// Opens a file that is fetched in ranges, as a browser does. `name` is as in
    /// [`from_bytes`](Self::from_bytes).
    ///
    /// Of safetensors, GGUF and PyTorch's files this fetches the header, and each load only its own
    /// bytes. A file in another format is fetched whole, now.
    pub fn from_range_reader(name: &str, reader: impl RangeReader) -> Completion<'static, Self> {
        let name = name.to_owned();
        Completion::new(async move {
            let listing = remote::list(&name, reader, |blob| opening::list(blob, None)).await;
            Self::new(name, listing)
        })
    }

    /// Opens a sharded set that is fetched in ranges, from the bytes of its `.index.json`.
    /// `reader_for` gets each shard's path, which is relative to the index and has no `..`.
    #[cfg(feature = "_sets")]
    pub fn from_index<'a, R: RangeReader>(
        name: &str,
        index: &[u8],
        reader_for: impl FnMut(&str) -> R + MaybeSend + 'a,
    ) -> Completion<'a, Self> {
        let name = name.to_owned();
        let index = super::sets::Index::parse(index);
        Completion::new(async move {
            Self::new(name, async { index?.list_remote(reader_for).await }.await)
        })
    }

    fn new(name: String, listing: Result<Listing>) -> Result<Self> {
        let mut listing = listing.map_err(|error| error.context(&name))?;
        let metadata = Arc::new(Metadata::new(std::mem::take(&mut listing.metadata)));
        Self::with_metadata(name, listing, metadata)
    }

    fn with_metadata(name: String, mut listing: Listing, metadata: Arc<Metadata>) -> Result<Self> {
        let by_name = index_by_name(&listing).map_err(|error| error.context(&name))?;
        Entry::name_ties(&mut listing.entries);
        for warning in &mut listing.warnings {
            *warning = format!("{name}: {warning}");
            log::warn!("{warning}");
        }
        Ok(Self(Arc::new(Open { name, listing, metadata, by_name })))
    }

    /// The format that its content has.
    pub fn format(&self) -> Format {
        self.0.listing.format
    }

    /// The tensors, in the order of their bytes, or in which PyTorch saved them. Shards come in the
    /// order of their names. To be sure that these are all, see [`check_complete`](Self::check_complete).
    pub fn entries(&self) -> &[Entry] {
        &self.0.listing.entries
    }

    /// The tensor with this name. The error says so if it is among the [skipped](Self::skipped).
    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.0.by_name.get(name).map(|&index| &self.entries()[index]).ok_or_else(|| {
            let is_named = |it: &&Skipped| it.name == name;
            match (
                self.0.listing.missing.iter().find(is_named),
                self.skipped().iter().find(is_named),
            ) {
                (Some(missing), _) => malformed(&missing.reason),
                (_, Some(skipped)) => unsupported(skipped),
                _ => invalid(format_args!("there is no tensor {name:?}")),
            }
            .context(&self.0.name)
        })
    }

    /// What the file holds besides numeric arrays. A file that holds nothing else does not open.
    pub fn skipped(&self) -> &[Skipped] {
        &self.0.listing.skipped
    }

    /// What the user should know, though the checkpoint opens: above all, which other weights lie in
    /// its folder. Each is also logged.
    pub fn warnings(&self) -> &[String] {
        &self.0.listing.warnings
    }

    /// Fails if the index lists a tensor that its shard lacks, as [`load`](Self::load) and
    /// [`attach`](Self::attach) then do. The other tensors can still be [selected](Self::select).
    pub fn check_complete(&self) -> Result<()> {
        match &self.0.listing.missing[..] {
            [] => Ok(()),
            all @ [first, ..] => Err(malformed(format_args!(
                "{}: {} (missing tensors: {}; the others can be selected by name)",
                self.0.name,
                first.reason,
                all.len()
            ))),
        }
    }

    /// The [typed metadata](Self::typed_metadata) as text, which is how safetensors keeps it.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        self.0.metadata.text()
    }

    /// The keys of a GGUF file, the numbers and strings beside PyTorch's tensors, or the text under
    /// safetensors' `__metadata__`.
    pub fn typed_metadata(&self) -> &BTreeMap<String, MetadataValue> {
        &self.0.metadata.typed
    }

    /// The bytes of all tensors, once they are loaded. [Tied](Entry::tie) ones count once.
    pub fn byte_len(&self) -> u64 {
        Entry::distinct(self.entries()).0.iter().map(Entry::byte_len).sum()
    }

    /// A number by which ranks check that they have opened and selected the same. It covers each entry's
    /// name, dtype, shape and place, a store's ETags or the hub's commit, and 256 bytes from each of up to 4,096
    /// tensors, or of 8 if they are remote. So two files on a disk that differ only elsewhere have one
    /// fingerprint. It may change with the release.
    pub fn fingerprint(&self) -> Completion<'static, u32> {
        let all = self.clone();
        Completion::new(async move { fingerprint(all.entries(), &all.0.listing.version).await })
    }

    /// A checkpoint of these tensors alone, each once, in this order.
    pub fn select(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let mut seen = HashSet::new();
        let names = names.into_iter().filter(|name| seen.insert(name.as_ref().to_owned()));
        let entries = names.map(|name| self.entry(name.as_ref()).cloned());
        self.of_entries(entries.collect::<Result<Vec<_>>>()?, Vec::new())
    }

    /// A checkpoint with the same metadata and other entries, such as a [slice](Entry::slice) or a
    /// [cast](Entry::cast) of each. They load together, which is faster than one by one. It is as
    /// [complete](Self::check_complete) as this one.
    pub fn with_entries(&self, entries: impl IntoIterator<Item = Entry>) -> Result<Self> {
        self.of_entries(entries.into_iter().collect(), self.0.listing.missing.clone())
    }

    fn of_entries(&self, entries: Vec<Entry>, missing: Vec<Skipped>) -> Result<Self> {
        let version = self.0.listing.version.clone();
        let listing = Listing { entries, missing, version, ..Listing::new(self.format()) };
        Self::with_metadata(self.0.name.clone(), listing, self.0.metadata.clone())
    }

    /// Loads every tensor. They may exceed the budget: what finds no room goes to the host, or the
    /// spill file.
    pub fn load(&self, device: &Device) -> Completion<'static, BTreeMap<String, Tensor>> {
        self.load_with_progress(device, |_| {})
    }

    /// As [`load`](Self::load). `callback` is called at the start and after each step, by the thread
    /// that polls, while the load holds nothing of the device.
    pub fn load_with_progress<'a>(
        &self,
        device: &Device,
        callback: impl FnMut(Progress) + MaybeSend + 'a,
    ) -> Completion<'a, BTreeMap<String, Tensor>> {
        let checkpoint = self.clone();
        let device = device.clone();
        completion_on(&device.clone(), async move {
            checkpoint.check_complete()?;
            let (entries, places) = Entry::distinct(checkpoint.entries());
            let mut meter = Meter::new(entries.iter().map(Entry::byte_len).sum(), callback);
            Ok(checkpoint.by_name(&loading::load(&device, &entries, &mut meter).await?, &places))
        })
    }

    /// Makes a tensor of every entry, as [`Device::attach`] does, and reads none of them.
    ///
    /// Each is read from the file on its first use, and again if the host has no room to cache it.
    /// None is ever spilled. A use that reads a file that has changed fails. Saving over the file
    /// works, since the tensors keep the old one open. An object behind a URL cannot be kept open, so
    /// replacing that is such a change.
    ///
    /// The file of a [range reader](Self::from_range_reader) is loaded instead.
    pub fn attach(&self, device: &Device) -> Completion<'static, BTreeMap<String, Tensor>> {
        let checkpoint = self.clone();
        let owned = device.clone();
        completion_on(device, async move {
            checkpoint.check_complete()?;
            let (entries, places) = Entry::distinct(checkpoint.entries());
            Ok(checkpoint.by_name(&loading::attach(&owned, &entries).await?, &places))
        })
    }

    pub(crate) fn by_name(&self, tensors: &[Tensor], places: &[usize]) -> BTreeMap<String, Tensor> {
        let tensors = places.iter().map(|&place| tensors[place].clone());
        self.entries().iter().map(|entry| entry.name.clone()).zip(tensors).collect()
    }
}

fn index_by_name(listing: &Listing) -> Result<HashMap<String, usize>> {
    if let ([], [first, ..]) = (&listing.entries[..], &listing.missing[..]) {
        return Err(malformed(&first.reason));
    }
    if listing.entries.is_empty() && !listing.skipped.is_empty() {
        const SHOWN: usize = 20;
        let reasons: Vec<_> = listing.skipped.iter().take(SHOWN).map(Skipped::to_string).collect();
        return Err(unsupported(format_args!(
            "the file holds no numeric array: {}",
            reasons.join("; ")
        )));
    }
    let mut by_name = HashMap::with_capacity(listing.entries.len());
    for (index, Entry { name, .. }) in listing.entries.iter().enumerate() {
        if by_name.insert(name.clone(), index).is_some() {
            return Err(malformed(format_args!(
                "the name {name:?} is ambiguous: two tensors have it"
            )));
        }
    }
    Ok(by_name)
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({:?}, {} tensors)", self.0.name, self.entries().len())
    }
}
