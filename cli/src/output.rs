//! Results go to standard output, and progress to standard error.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub trait Report: Serialize {
    /// The report for people.
    fn text(&self) -> String;

    /// Why the exit status is 1, although there is a report.
    fn failure(&self) -> Option<String> {
        None
    }
}

pub fn print(report: &impl Report, json: bool) -> io::Result<()> {
    let text =
        if json { printable_json(&serde_json::to_string_pretty(report)?) } else { report.text() };
    writeln!(io::stdout(), "{}", text.trim_end())
}

/// Says on standard error what a run leaves out. With that gone, the report still says it.
pub fn warn(what: impl Display) {
    drop(writeln!(io::stderr(), "warning: {}", printable(&what.to_string())));
}

/// Lines up columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    // One very long name should not push every other row off the screen.
    let widths: [usize; N] = std::array::from_fn(|column| width(column).min(100));
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// Escapes control characters, so that a name in a file cannot drive the terminal.
pub fn printable(text: &str) -> String {
    escape(text, drives_a_terminal, |c| c.escape_default().to_string())
}

/// serde_json escapes only the control characters below the space.
fn printable_json(json: &str) -> String {
    escape(json, |c| c > ' ' && drives_a_terminal(c), |c| format!("\\u{:04x}", u32::from(c)))
}

/// Control characters, and those that reorder the text around them.
fn drives_a_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, needs_it: fn(char) -> bool, escaped: fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut text, c| {
        if needs_it(c) {
            text += &escaped(c)
        } else {
            text.push(c)
        }
        text
    })
}

/// A bar that counts bytes. It shows only on a terminal, and vanishes when it is dropped.
pub fn progress(label: String, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:12} {wide_bar} {bytes}/{total_bytes}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(bytes)
        .with_style(style)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear)
}
