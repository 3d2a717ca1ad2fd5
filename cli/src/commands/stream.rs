use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use tensorferry::{ByteSize, Checkpoint, Device, Entry, Error, Options, Result, Tensor};

use crate::arguments::{Arguments, open};
use crate::output::{Report, progress, table};
use crate::selection::{Left, Selection, skipped, warn_of_skipped};
use crate::{Failure, sample};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// A tensor file, the .index.json of a sharded set, or a model's folder, by path or URL
    /// [default: a generated checkpoint of 156 MiB, under a budget of 96 MiB unless one is given]
    file: Option<PathBuf>,

    #[command(flatten)]
    selection: Selection,

    /// How often to go through the tensors
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,

    /// Leave the tensors in the file until they are used, and never spill them
    #[arg(long)]
    attach: bool,

    #[cfg(feature = "nccl")]
    #[command(flatten)]
    ranks: crate::ranks::Ranks,
}

#[derive(Serialize)]
pub struct Streamed {
    device: String,
    device_name: String,
    passed_over: Vec<String>,
    tensors: usize,
    bytes: u64,
    budget_bytes: Option<u64>,
    peak_device_bytes: u64,
    host_budget_bytes: Option<u64>,
    peak_host_bytes: u64,
    spilled_bytes: u64,
    verified: bool,
    mismatched: BTreeSet<String>,
    skipped: Vec<Left>,
    load: Phase,
    passes: Vec<Phase>,
}

#[derive(Serialize)]
struct Phase {
    seconds: f64,
    bytes_to_device: u64,
    bytes_to_host: u64,
    bytes_to_disk: u64,
    bytes_from_disk: u64,
}

pub fn stream(arguments: &Arguments, settings: &Settings) -> Result<Streamed, Failure> {
    let Settings { file, selection, .. } = settings;
    let options = match file {
        Some(_) => arguments.options()?,
        None => arguments.options_over(Options::new().budget(sample::BUDGET))?,
    };
    let checkpoint = selection.of(match file {
        Some(file) => Checkpoint::open(file)?,
        None => sample::checkpoint()?,
    })?;
    checkpoint.check_complete()?;
    warn_of_skipped(&checkpoint);
    let device = open(options)?;
    arguments.traced(&device, || verify(&device, &checkpoint, settings))
}

/// From the file by itself, so that no fault of the transfer path can cancel out.
fn checksums(device: &Device, entries: &[Entry]) -> Result<Vec<u32>> {
    each("reading".into(), &Entry::read_ahead(entries, device), |_, entry| entry.checksum().wait())
}

fn verify(
    device: &Device,
    checkpoint: &Checkpoint,
    settings: &Settings,
) -> Result<Streamed, Failure> {
    let entries = checkpoint.entries();
    #[cfg(feature = "nccl")]
    if let Some(group) = settings.ranks.join(device)? {
        let expected = group.checksums(device, entries, |own| checksums(device, own))?;
        return run(device, checkpoint, settings.passes, &expected, || group.load(checkpoint));
    }
    run(device, checkpoint, settings.passes, &checksums(device, entries)?, || {
        let bar = progress("loading".into(), checkpoint.byte_len());
        let loading = match settings.attach {
            true => checkpoint.attach(device),
            false => checkpoint.load_with_progress(device, |now| bar.set_position(now.done)),
        };
        loading.wait()
    })
}

fn run(
    device: &Device,
    checkpoint: &Checkpoint,
    passes: u32,
    expected: &[u32],
    load: impl FnOnce() -> Result<BTreeMap<String, Tensor>>,
) -> Result<Streamed, Failure> {
    let entries = checkpoint.entries();
    let (tensors, load) = timed(device, || {
        let mut by_name = load()?;
        let tensors: Vec<_> =
            entries.iter().filter_map(|entry| by_name.remove(entry.name())).collect();
        tensors.iter().try_for_each(|tensor| tensor.ready().wait())?;
        Ok(tensors)
    })?;

    let mut mismatched = BTreeSet::new();
    let mut phases = Vec::new();
    for pass in 1..=passes {
        let checksum = |index: usize, entry: &Entry| {
            let in_tensor = |error: Error| error.context(format_args!("tensor {:?}", entry.name()));
            tensors[index].checksum().wait().map_err(in_tensor)
        };
        let checksum_all = || each(format!("pass {pass}"), entries, checksum);
        let (actual, phase) = timed(device, checksum_all)?;
        let wrong = (0..entries.len()).filter(|&index| actual[index] != expected[index]);
        mismatched.extend(wrong.map(|index| entries[index].name().to_owned()));
        phases.push(phase);
    }
    let stats = device.stats();
    Ok(Streamed {
        device: device.id().to_string(),
        device_name: device.info().name().to_owned(),
        passed_over: device.passed_over().iter().map(ToString::to_string).collect(),
        tensors: entries.len(),
        bytes: checkpoint.byte_len(),
        budget_bytes: stats.budget,
        peak_device_bytes: stats.peak_reserved,
        host_budget_bytes: stats.host_budget,
        peak_host_bytes: stats.peak_host,
        spilled_bytes: stats.spilled,
        verified: mismatched.is_empty(),
        mismatched,
        skipped: skipped(checkpoint),
        load,
        passes: phases,
    })
}

/// Goes through the entries in order, behind a progress bar.
fn each<T>(
    label: String,
    entries: &[Entry],
    work: impl Fn(usize, &Entry) -> Result<T>,
) -> Result<Vec<T>> {
    let bar = progress(label, entries.iter().map(Entry::byte_len).sum());
    let step = |(index, entry): (usize, &Entry)| {
        let made = work(index, entry);
        bar.inc(entry.byte_len());
        made
    };
    entries.iter().enumerate().map(step).collect()
}

fn timed<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, Phase)> {
    let before = device.stats();
    let start = Instant::now();
    let made = work()?;
    let seconds = start.elapsed().as_secs_f64();
    let after = device.stats();
    let bytes_to_device = after.bytes_to_device - before.bytes_to_device;
    Ok((
        made,
        Phase {
            seconds,
            bytes_to_device,
            bytes_to_host: after.bytes_to_host - before.bytes_to_host,
            bytes_to_disk: after.bytes_to_disk - before.bytes_to_disk,
            bytes_from_disk: after.bytes_from_disk - before.bytes_from_disk,
        },
    ))
}

impl Report for Streamed {
    fn text(&self) -> String {
        let budget = self.budget_bytes.map_or("none".into(), |bytes| ByteSize(bytes).to_string());
        let mut summary = vec![("device", format!("{} ({})", self.device, self.device_name))];
        summary.extend(self.passed_over.iter().map(|reason| ("passed over", reason.clone())));
        summary.extend([
            ("tensors", format!("{} ({})", self.tensors, ByteSize(self.bytes))),
            ("budget", budget),
            ("peak", ByteSize(self.peak_device_bytes).to_string()),
            ("host peak", ByteSize(self.peak_host_bytes).to_string()),
            ("spilled", ByteSize(self.spilled_bytes).to_string()),
            ("verified", if self.verified { "yes" } else { "NO" }.into()),
        ]);
        let passes =
            self.passes.iter().zip(1..).map(|(phase, number)| (format!("pass {number}"), phase));
        let phases =
            [("load".to_owned(), &self.load)].into_iter().chain(passes).map(|(name, phase)| {
                let rate = self.bytes as f64 / phase.seconds.max(f64::MIN_POSITIVE) / 1e9;
                let [up, down] = [phase.bytes_to_device, phase.bytes_to_host]
                    .map(|bytes| ByteSize(bytes).to_string());
                [name, format!("{:.3}", phase.seconds), format!("{rate:.2}"), up, down]
            });
        let heading = ["", "seconds", "tensors, GB/s", "to device", "to host"].map(String::from);
        let summary = table(summary.into_iter().map(|(label, value)| [label.into(), value]));
        format!("{summary}\n{}", table([heading].into_iter().chain(phases)))
    }

    fn failure(&self) -> Option<String> {
        let first = self.mismatched.first()?;
        Some(format!(
            "{} tensors differ from the file, among them {first:?}",
            self.mismatched.len()
        ))
    }
}
