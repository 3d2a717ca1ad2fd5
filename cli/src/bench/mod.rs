//! `tensorferry bench`.

mod bulk;
mod calls;
mod data;
mod experts;
mod kernels;
mod loading;
mod offload;
mod plain;
mod raw;
mod row;
mod scaling;
mod selections;
mod small;
mod swapping;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use indicatif::ProgressIterator;
use serde::Serialize;
use tensorferry::backend::host_memory;
use tensorferry::{Device, DeviceKind, Error, ErrorKind, GIB, Kernel, MIB, Options, Result};

use self::plain::Plain;
use self::raw::{RawLink, Way};
use self::row::{Row, Time, timed};
use crate::Failure;
use crate::arguments::{Arguments, open};
use crate::kernels::test_kernels;
use crate::output::{Report, table};

type Measure = fn(&Bench) -> Result<Row>;

const ROWS: [(&str, Measure); 33] = [
    ("upload", bulk::upload),
    ("upload_2_threads", bulk::upload_on::<2>),
    ("upload_4_threads", bulk::upload_on::<4>),
    ("download", bulk::download),
    ("download_new", bulk::download_new),
    ("download_pinned", bulk::download_pinned),
    ("load_file", bulk::load_file),
    ("load_first", loading::load_first),
    ("load_over_budget", loading::load_over_budget),
    ("load_uncached", loading::load_uncached),
    ("save_file", bulk::save_file),
    ("upload_small", small::upload_small),
    ("download_small", small::download_small),
    ("round_trip", small::round_trip),
    ("alloc_free", calls::alloc_free),
    ("alloc_mixed", calls::alloc_mixed),
    ("launch", calls::launch),
    ("launch_output", calls::launch_output),
    ("replay", calls::replay),
    ("checksum", bulk::checksum),
    ("upload_sizes", small::upload_sizes),
    ("open", small::open),
    ("offload_pass", offload::offload_pass),
    ("offload_busy", offload::offload_busy),
    ("swap_packed", swapping::swap_packed),
    ("swap_sparse", swapping::swap_sparse),
    ("swap_random", swapping::swap_random),
    ("swap_duplex", swapping::swap_duplex),
    ("swap_experts", experts::swap_experts),
    ("swap_blocks", selections::swap_blocks),
    ("upload_columns", selections::upload_columns),
    ("transpose", selections::transpose),
    ("many_tensors", scaling::many_tensors),
];

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The rows to measure [default: all]
    #[arg(value_parser = PossibleValuesParser::new(ROWS.map(|(name, _)| name)))]
    rows: Vec<String>,

    /// Use small sizes and few rounds
    #[arg(long)]
    quick: bool,

    /// A safetensors file whose BF16 tensors `swap_packed` and `offload_busy` repeat [default: normally distributed values]
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
}

/// What every row works with.
struct Bench<'a> {
    settings: &'a Settings,
    options: Options,
    device: Device,
    raw: RawLink,
    plain: RefCell<Box<dyn Plain>>,
    /// `size` random bytes.
    bytes: Vec<u8>,
    /// The bytes that a transfer row moves.
    size: u64,
    rounds: usize,
}

impl Bench<'_> {
    /// A row's bytes are this many tensors.
    const TENSORS: u64 = 16;

    fn tensor_size(&self) -> u64 {
        self.size / Self::TENSORS
    }

    /// A tenth with `--quick`.
    fn count(&self, full: usize) -> usize {
        if self.settings.quick { full / 10 } else { full }
    }

    fn open(&self, budget: u64) -> Result<Device> {
        tensorferry::open(self.options.clone().budget(budget)).wait()
    }

    fn plain(&self) -> RefMut<'_, Box<dyn Plain>> {
        self.plain.borrow_mut()
    }

    fn crossing<T>(
        &self,
        way: Way,
        bytes: u64,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Time)> {
        crossing(&self.device, way, bytes, work)
    }

    /// The time that the link needs for this many bytes.
    fn link_time(&self, way: Way, bytes: u64) -> Result<Time> {
        Ok(self.raw.pinned(&[way])? * (bytes as f64 / self.size as f64))
    }

    /// One tensor's `BF16` values, and what they are.
    fn weights(&self) -> Result<(Vec<u8>, &'static str)> {
        Ok(match &self.settings.weights {
            Some(file) => (data::weights_from(file, self.tensor_size())?, "BF16 weights"),
            None => (data::generated_weights(self.tensor_size()), "normal BF16 values"),
        })
    }

    /// A kernel that adds a number to each word of a tensor of any dtype.
    fn adding(&self) -> Result<Kernel> {
        #[cfg(feature = "cpu")]
        if self.device.id().platform() == tensorferry::PlatformId::CPU {
            return Ok(Kernel::new("add").with(tensorferry::cpu::Source::new(|call| {
                let amount = call.scalar::<u32>(1)?;
                for word in call.output_bytes(0)?.as_chunks_mut().0 {
                    *word = u32::from_le_bytes(*word).wrapping_add(amount).to_le_bytes();
                }
                Ok(())
            })));
        }
        self.kernel("add")
    }

    /// A kernel of the conformance suite.
    fn kernel(&self, name: &str) -> Result<Kernel> {
        let found =
            test_kernels(self.device.id().platform()).into_iter().find(|k| k.name() == name);
        found.ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("no kernel {name:?}")))
    }
}

/// Times `work`, in which exactly `bytes` must cross the link that way.
fn crossing<T>(
    device: &Device,
    way: Way,
    bytes: u64,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Time)> {
    let before = way.bytes(device);
    let outcome = timed(work)?;
    let crossed = way.bytes(device) - before;
    ensure(crossed == bytes, format!("{crossed} bytes crossed the link, not {bytes}"))
        .map(|()| outcome)
}

fn file_failed(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("the temporary file: {error}"))
}

fn ensure(holds: bool, otherwise: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::Backend, otherwise)) }
}

#[derive(Serialize)]
pub struct Measured {
    device: String,
    device_name: String,
    /// The device whose raw copies are the baselines and the limits.
    link_device: String,
    rows: Vec<NamedRow>,
    /// The rows that this machine cannot measure, and why.
    not_measured: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
struct NamedRow {
    name: &'static str,
    #[serde(flatten)]
    row: Row,
}

pub fn run(arguments: &Arguments, settings: &Settings) -> Result<Measured, Failure> {
    let options = arguments.options()?;
    let device = open(options.clone())?;
    let size = suitable_size(&device, settings.quick);
    let rounds = if settings.quick { 3 } else { 9 };
    let options = options.device(device.id());
    let raw = RawLink::open(&device, size)?;
    let bench = Bench {
        settings,
        options,
        plain: RefCell::new(plain::open(&device, size)?),
        bytes: data::random_bits(size),
        device,
        raw,
        size,
        rounds,
    };
    let is_chosen =
        |name: &str| settings.rows.is_empty() || settings.rows.iter().any(|row| row == name);
    let chosen: Vec<_> = ROWS.into_iter().filter(|(name, _)| is_chosen(name)).collect();
    let mut rows = Vec::new();
    let mut not_measured = BTreeMap::new();
    for (name, measure) in chosen.into_iter().progress() {
        log::info!("measuring {name}");
        bench.plain().clear();
        bench.device.trim().wait()?;
        match measure(&bench) {
            Ok(row) => rows.push(NamedRow { name, row }),
            // It needs Linux and a disk.
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && name == "load_uncached"
                    && settings.rows.is_empty() =>
            {
                not_measured.insert(name, error.to_string());
            }
            Err(error) => return Err(error.context(name).into()),
        }
    }
    Ok(Measured {
        rows,
        not_measured,
        device: bench.device.id().to_string(),
        device_name: bench.device.info().name().to_owned(),
        link_device: bench.raw.device.to_string(),
    })
}

/// 1 GiB on a GPU, unless memory is short: the rows take 7 times that on the device, and 15 on the host.
fn suitable_size(device: &Device, quick: bool) -> u64 {
    let wanted = match (device.info().kind(), quick) {
        (DeviceKind::Software, true) => 4 * MIB,
        (DeviceKind::Software, false) | (_, true) => 32 * MIB,
        (DeviceKind::Cpu, false) => 256 * MIB,
        (_, false) => GIB,
    };
    let free =
        |memory: Option<tensorferry::MemoryInfo>| memory.map_or(u64::MAX, |memory| memory.free);
    let possible = wanted.min(free(device.memory()) / 8).min(free(host_memory()) / 20);
    1 << possible.max(MIB).ilog2()
}

impl Report for Measured {
    fn text(&self) -> String {
        let figure =
            |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.2}"));
        let line = |NamedRow { name, row }: &NamedRow| {
            [
                (*name).to_owned(),
                row.unit.into(),
                format!("{:.2}", row.ours),
                format!("{:.2} to {:.2}", row.spread[0], row.spread[1]),
                figure(row.baseline),
                figure(row.expert),
                figure(row.limit),
                figure(row.baseline.map(|baseline| row.ours / baseline)),
                figure(row.limit.map(|limit| row.ours / limit)),
                figure(row.cores),
                figure(row.baseline_cores),
                row.work.clone(),
            ]
        };
        let heading = [
            "row",
            "unit",
            "ours",
            "spread",
            "baseline",
            "expert",
            "limit",
            "x baseline",
            "x limit",
            "cores",
            "baseline's",
            "work",
        ];
        let rows = table([heading.map(String::from)].into_iter().chain(self.rows.iter().map(line)));
        let missing = self.not_measured.iter();
        let missing = missing.map(|(name, why)| format!("\n{name} is not measured: {why}\n"));
        let Self { device, device_name, link_device, .. } = self;
        let title = format!("{device} ({device_name}), beside raw copies on {link_device}");
        format!("{title}\n\n{rows}{}", missing.collect::<String>())
    }
}
