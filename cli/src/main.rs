//! The `tensorferry` command line.

mod arguments;
mod bench;
mod commands;
mod kernels;
mod output;
#[cfg(feature = "nccl")]
mod ranks;
mod sample;
mod selection;
mod slices;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::arguments::{Arguments, Command};
use crate::output::{Report, printable};

/// Why a command has no report.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Usage(tensorferry::Error),
    #[error(transparent)]
    Library(#[from] tensorferry::Error),
    #[error("{0}: {1}")]
    Io(&'static str, io::Error),
}

impl Failure {
    fn usage(message: impl Into<String>) -> Self {
        Self::Usage(tensorferry::Error::new(tensorferry::ErrorKind::InvalidInput, message))
    }
}

fn main() -> ExitCode {
    env_logger::init();
    match run(&Arguments::parse()) {
        Ok(status) => status,
        Err(Failure::Usage(error)) => {
            Arguments::command().error(clap::error::ErrorKind::InvalidValue, error).exit()
        }
        Err(failure) => fail(&failure.to_string()),
    }
}

fn run(arguments: &Arguments) -> Result<ExitCode, Failure> {
    let can_trace = matches!(arguments.command, Command::Stream(_) | Command::Inspect { .. });
    if arguments.trace.is_some() && !can_trace {
        return Err(Failure::usage("--trace works with stream and inspect"));
    }
    match &arguments.command {
        Command::Bench(settings) => finish(bench::run(arguments, settings)?, arguments),
        Command::Stream(settings) => finish(commands::stream(arguments, settings)?, arguments),
        Command::Inspect { file, selection } => {
            finish(commands::inspect(arguments, file, selection)?, arguments)
        }
        Command::Convert(conversion) => finish(commands::convert(conversion)?, arguments),
        Command::Devices => finish(commands::devices()?, arguments),
        Command::Conform(settings) => finish(commands::conform(arguments, settings)?, arguments),
    }
}

fn finish(report: impl Report, arguments: &Arguments) -> Result<ExitCode, Failure> {
    match output::print(&report, arguments.json) {
        // The reader, such as `head`, has all it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        printed => printed.map_err(|error| Failure::Io("could not write the results", error))?,
    }
    Ok(report.failure().map_or(ExitCode::SUCCESS, |why| fail(&why)))
}

fn fail(why: &str) -> ExitCode {
    // With standard error gone too, the exit status is all that is left.
    drop(writeln!(io::stderr(), "error: {}", printable(why)));
    ExitCode::FAILURE
}
