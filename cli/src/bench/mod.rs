//! `tensorferry bench`.

mod bulk;
mod data;
mod experts;
mod offload;
mod plain;
mod raw;
mod row;
mod scaling;
mod selections;
mod small;
mod swapping;

use std::cell::{RefCell, RefMut};
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use indicatif::ProgressIterator;
use serde::Serialize;
use tensorferry::backend::host_memory;
use tensorferry::{Device, DeviceKind, Error, ErrorKind, GIB, Kernel, MIB, Options, Result};

use self::plain::Plain;
use self::raw::{RawLink, Way};
use self::row::{Row, timed};
use crate::Failure;
use crate::arguments::{Arguments, open};
use crate::kernels::test_kernels;
use crate::output::{Report, table};

type Measure = fn(&Bench) -> Result<Row>;

const ROWS: [(&str, Measure); 24] = [
    ("upload", bulk::upload),
    ("download", bulk::download),
    ("download_new", bulk::download_new),
    ("download_pinned", bulk::download_pinned),
    ("load_file", bulk::load_file),
    ("save_file", bulk::save_file),
    ("upload_small", small::upload_small),
    ("download_small", small::download_small),
    ("round_trip", small::round_trip),
    ("alloc_free", small::alloc_free),
    ("launch", small::launch),
    ("checksum", bulk::checksum),
    ("upload_sizes", small::upload_sizes),
    ("open", small::open),
    ("offload_pass", offload::offload_pass),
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

    /// A safetensors file whose BF16 tensors `swap_packed` repeats [default: normally distributed values]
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

    /// Times `work`, in which exactly `bytes` must cross the link that way.
    fn crossing<T>(
        &self,
        way: Way,
        bytes: u64,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, f64)> {
        let before = way.bytes(&self.device);
        let outcome = timed(work)?;
        let crossed = way.bytes(&self.device) - before;
        ensure(crossed == bytes, format!("{crossed} bytes crossed the link, not {bytes}"))
            .map(|()| outcome)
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
        plain: RefCell::new(plain::open(&device)?),
        bytes: data::random_bits(size),
        device,
        raw,
        size,
        rounds,
    };
    let is_chosen =
        |name: &str| settings.rows.is_empty() || settings.rows.iter().any(|row| row == name);
    let chosen: Vec<_> = ROWS.into_iter().filter(|(name, _)| is_chosen(name)).collect();
    let measure = |(name, measure): (&'static str, Measure)| {
        log::info!("measuring {name}");
        bench.plain().clear();
        bench.device.trim().wait()?;
        Ok(NamedRow { name, row: measure(&bench).map_err(|error| error.context(name))? })
    };
    Ok(Measured {
        rows: chosen.into_iter().progress().map(measure).collect::<Result<_>>()?,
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
                figure(row.limit),
                figure(row.baseline.map(|baseline| row.ours / baseline)),
                figure(row.limit.map(|limit| row.ours / limit)),
                row.work.clone(),
            ]
        };
        let heading =
            ["row", "unit", "ours", "spread", "baseline", "limit", "x baseline", "x limit", "work"];
        let rows = table([heading.map(String::from)].into_iter().chain(self.rows.iter().map(line)));
        format!(
            "{} ({}), beside raw copies on {}\n\n{rows}",
            self.device, self.device_name, self.link_device
        )
    }
}
