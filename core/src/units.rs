//! Sizes as people read and write them.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// 1,024 bytes.
pub const KIB: u64 = 1 << 10;
/// 1,024 [`KIB`].
pub const MIB: u64 = 1 << 20;
/// 1,024 [`MIB`].
pub const GIB: u64 = 1 << 30;

/// A count of bytes that prints as `1.5 GiB`, and parses from `96MiB`, `2 GB` or `1.5g`.
///
/// `kB`, `MB`, `GB` and `TB` are powers of 1,000. `KiB` and a bare `k`, and so on, are powers of
/// 1,024. Case does not matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() / 10;
        let unit = 1u64 << (10 * power);
        let name = UNITS[power as usize];
        if self.0.is_multiple_of(unit) {
            f.pad(&format!("{} {name}", self.0 / unit))
        } else {
            f.pad(&format!("{:.2} {name}", self.0 as f64 / unit as f64))
        }
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| Error::invalid(format!("{text:?} is not a size: {why}"));
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
        let (number, unit) = lower.split_at(digits);
        let unit = unit_in_bytes(unit.trim_start());
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let scaled = format!("{whole}{fraction}").parse::<u128>().ok();
        let (Some(unit), Some(scaled)) = (unit, scaled) else {
            return Err(refuse("write it like 96MiB, 2 GB or 1.5g"));
        };
        let bytes = || {
            let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
            u64::try_from(scaled.checked_mul(unit.into())? / divisor).ok()
        };
        bytes().map(Self).ok_or_else(|| refuse("it is too large"))
    }
}

fn unit_in_bytes(unit: &str) -> Option<u64> {
    if matches!(unit, "" | "b" | "byte" | "bytes") {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let power = "kmgt".find(prefix)? as u32 + 1;
    match rest {
        "" | "i" | "ib" => Some(1024u64.pow(power)),
        "b" => Some(1000u64.pow(power)),
        _ => None,
    }
}

/// The largest power of two that is at most `value`, or 1 for 0.
pub(crate) fn power_of_two_below(value: u64) -> u64 {
    1 << value.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_what_people_write() {
        for (text, bytes) in [
            ("96MiB", 96 * MIB),
            ("2 GB", 2_000_000_000),
            ("1.5g", 3 * GIB / 2),
            (" 512Ki ", 512 * KIB),
            (".5 kB", 500),
            ("0", 0),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(text.parse::<ByteSize>().unwrap().0, bytes, "{text}");
        }
    }

    #[test]
    fn refuses_the_rest() {
        for text in ["", "MiB", "-1g", "1,5g", "1.2.3", "1e3", "12 parsecs", "99999999999t", "1é"]
        {
            let error = text.parse::<ByteSize>().unwrap_err();
            assert!(error.to_string().contains(text), "{error}");
        }
    }

    #[test]
    fn prints_short() {
        let printed = [0, 1023, 96 * MIB, 3 * GIB / 2].map(|bytes| ByteSize(bytes).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "96 MiB", "1.50 GiB"]);
    }
}
