//! The `tensorferry` command line.

mod arguments;
mod commands;
mod output;
mod sample;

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
    match &arguments.command {
        Command::Stream { file, passes } => {
            finish(commands::stream(arguments, file.as_deref(), *passes)?, arguments)
        }
        Command::Inspect { file } => finish(commands::inspect(arguments, file)?, arguments),
        Command::Devices => finish(commands::devices()?, arguments),
        Command::Conform { no_pooling } => {
            finish(commands::conform(arguments, !no_pooling)?, arguments)
        }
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
