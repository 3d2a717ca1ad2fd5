use std::path::PathBuf;

use clap::{Parser, Subcommand};
use tensorferry::{Budget, Device, ErrorKind, Options, PlatformId, Selector};

use crate::Failure;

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

    /// Print the results as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Load a checkpoint, and on each pass checksum every tensor on the device against the file
    Stream {
        /// A safetensors file [default: a generated one]
        file: Option<PathBuf>,

        /// How often to go through the tensors
        #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        passes: u32,
    },
    /// List a file's tensors, each with its checksum, computed on the device
    Inspect {
        /// A safetensors file
        file: PathBuf,
    },
    /// List every device, and say why a platform has none
    Devices,
    /// Run the conformance suite on a device
    Conform {
        /// Allocate each tensor by itself, so that a memory checker sees where it ends
        #[arg(long)]
        no_pooling: bool,
    },
}

impl Arguments {
    pub fn options(&self) -> Result<Options, Failure> {
        let device =
            flag_or_variable(self.device.clone(), "TENSORFERRY_DEVICE")?.unwrap_or_default();
        if let Some(name) = device
            .platform()
            .filter(|&name| PlatformId::BUILT_IN.iter().all(|id| id.name() != name))
        {
            let message = format!("there is no platform {name:?}: choose auto, cpu, wgpu or cuda");
            return Err(Failure::Usage(tensorferry::Error::new(ErrorKind::InvalidInput, message)));
        }
        let options = Options::new().device(device);
        Ok(match flag_or_variable(self.budget, "TENSORFERRY_BUDGET")? {
            Some(budget) => options.budget(budget),
            None => options,
        })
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
