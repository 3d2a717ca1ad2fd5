//! Which part of a checkpoint a command works on, and what it leaves out.

use std::ops::Bound;

use serde::Serialize;
use tensorferry::{Checkpoint, Result};

use crate::output::warn;
use crate::slices::Slices;

type Rows = (Bound<u64>, Bound<u64>);

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// Take only this tensor. Repeat it for more [default: all]
    #[arg(long = "tensor", value_name = "NAME")]
    tensors: Vec<String>,

    /// Take only these rows of each --tensor, such as 0..128 or 128..
    #[arg(long, value_name = "START..END", requires = "tensors", value_parser = parse_rows)]
    rows: Option<Rows>,

    /// Take only this part of each --tensor, in NumPy's notation, such as ':,128:256' or '1:,3:30:4'
    #[arg(long, requires = "tensors", conflicts_with = "rows", allow_hyphen_values = true)]
    slice: Option<Slices>,
}

impl Selection {
    pub fn of(&self, checkpoint: Checkpoint) -> Result<Checkpoint> {
        checkpoint.warnings().iter().for_each(warn);
        if self.tensors.is_empty() {
            return Ok(checkpoint);
        }
        let chosen = checkpoint.select(&self.tensors)?;
        let parts = chosen.entries().iter().map(|entry| match (self.rows, &self.slice) {
            (Some(rows), _) => entry.rows(rows),
            (_, Some(slices)) => slices.of(entry),
            _ => Ok(entry.clone()),
        });
        chosen.with_entries(parts.collect::<Result<Vec<_>>>()?)
    }
}

fn parse_rows(text: &str) -> Result<Rows, &'static str> {
    let bound = |text: &str, kind: fn(u64) -> Bound<u64>| match text.trim() {
        "" => Some(Bound::Unbounded),
        row => row.parse().ok().map(kind),
    };
    let rows = text.split_once("..");
    let rows = rows
        .and_then(|(start, end)| bound(start, Bound::Included).zip(bound(end, Bound::Excluded)));
    rows.ok_or("write the first row, two dots, and the row after the last, such as 0..128")
}

/// A part of a file that is no tensor.
#[derive(Serialize)]
pub struct Left {
    pub name: String,
    pub reason: String,
}

pub fn skipped(checkpoint: &Checkpoint) -> Vec<Left> {
    let all = checkpoint.skipped().iter();
    all.map(|skipped| Left { name: skipped.name().into(), reason: skipped.reason().into() })
        .collect()
}

pub fn warn_of_skipped(checkpoint: &Checkpoint) {
    const SHOWN: usize = 20;
    checkpoint.skipped().iter().take(SHOWN).for_each(warn);
    if let more @ 1.. = checkpoint.skipped().len().saturating_sub(SHOWN) {
        warn(format_args!("{more} more are skipped, which `inspect` lists"));
    }
}
