use std::path::PathBuf;

use clap::{Parser, Subcommand};
use tensorferry::{Budget, ByteSize, Device, ErrorKind, Options, Pack, PlatformId, Selector};

use crate::Failure;
use crate::selection::Selection;

/// Moves tensors through CUDA, wgpu or the CPU, under a memory budget.
#[derive(Debug, Parser)]
#[command(name = "tensorferry", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,

    /// auto, cpu, wgpu or cuda, with an optional :N [default: $TENSORFERRY_DEVICE, or auto]
    #[arg(long, global = true)]
    device: Option<Selector>,

    /// The most device memory to use, such as 96MiB, 2GB or 50% [default: $TENSORFERRY_BUDGET, or
    /// most of what is free]
    #[arg(long, global = true, value_name = "SIZE")]
    budget: Option<Budget>,

    /// The most host memory to keep tensors in [default: most of what is available]
    #[arg(long, global = true, value_name = "SIZE")]
    host_budget: Option<ByteSize>,

    /// A folder for the tensors that the host has no room for [default: none, which makes that an error]
    #[arg(long, global = true, value_name = "DIR")]
    spill_dir: Option<PathBuf>,

    /// Compress swapped tensors losslessly: on, off, or auto, which does where that is faster
    #[arg(long, global = true, value_name = "WHEN", default_value = "auto")]
    pack: Pack,

    /// Bring a tensor onto the device only when it is used
    #[arg(long, global = true)]
    no_prefetch: bool,

    /// Write a timeline of `stream` or `inspect` that Perfetto opens
    #[arg(long, global = true, value_name = "FILE")]
    pub trace: Option<PathBuf>,

    /// Print the results as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Load a checkpoint, and on each pass checksum every tensor on the device against the file
    Stream(crate::commands::StreamSettings),
    /// List a file's tensors, each with its checksum, computed on the device
    Inspect {
        /// A tensor file, the .index.json of a sharded set, or a model's folder, by path or URL
        file: PathBuf,

        #[command(flatten)]
        selection: Selection,
    },
    /// Rewrite tensors in another format, with no device
    Convert(crate::commands::Conversion),
    /// List every device, and say why a platform has none
    Devices,
    /// Run the conformance suite on a device
    Conform(crate::commands::ConformSettings),
    /// Measure this machine
    Bench(crate::bench::Settings),
}

impl Arguments {
    pub fn options(&self) -> Result<Options, Failure> {
        self.options_over(Options::new())
    }

    /// What is not given stays as in `defaults`.
    pub fn options_over(&self, defaults: Options) -> Result<Options, Failure> {
        let device =
            flag_or_variable(self.device.clone(), "TENSORFERRY_DEVICE")?.unwrap_or_default();
        if let Some(name) = device
            .platform()
            .filter(|&name| PlatformId::BUILT_IN.iter().all(|id| id.name() != name))
        {
            let message = format!("there is no platform {name:?}: choose auto, cpu, wgpu or cuda");
            return Err(Failure::usage(message));
        }
        let mut options = defaults.device(device).pack(self.pack).prefetch(!self.no_prefetch);
        if let Some(ByteSize(bytes)) = self.host_budget {
            options = options.host_budget(bytes);
        }
        if let Some(folder) = &self.spill_dir {
            options = options.spill_dir(folder);
        }
        Ok(match flag_or_variable(self.budget, "TENSORFERRY_BUDGET")? {
            Some(budget) => options.budget(budget),
            None => options,
        })
    }

    pub fn names_platform_other_than(&self, name: &str) -> bool {
        self.device.as_ref().and_then(Selector::platform).is_some_and(|named| named != name)
    }

    /// Runs `work`, and writes its trace if that is asked for, also after a failure.
    pub fn traced<T>(
        &self,
        device: &Device,
        work: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let Some(path) = &self.trace else { return work() };
        let save = || device.finish_trace().wait()?.save(path);
        // An empty one first, so that a bad path shows before the work and not after it.
        device.start_trace();
        save()?;
        device.start_trace();
        let outcome = work();
        let saved = save();
        outcome.and_then(|made| Ok(saved.map(|()| made)?))
    }
}

/// A variable is not read when its flag is given, so a bad one can be overridden.
fn flag_or_variable<T: std::str::FromStr<Err = tensorferry::Error>>(
    flag: Option<T>,
    name: &str,
) -> Result<Option<T>, Failure> {
    let text = std::env::var_os(name).filter(|text| flag.is_none() && !text.is_empty());
    let parsed = text.map(|text| text.to_string_lossy().parse::<T>()).transpose();
    Ok(flag.or(parsed.map_err(|error| Failure::Usage(error.context(name)))?))
}

pub fn open(options: Options) -> Result<Device, Failure> {
    tensorferry::open(options).wait().map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => Failure::Usage(error),
        _ => Failure::Library(error),
    })
}
