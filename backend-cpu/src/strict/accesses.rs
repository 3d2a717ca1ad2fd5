//! Which bytes an operation reads and writes.

use std::fmt;
use std::ops::Range;

use tensorferry_core::backend::Span;

#[derive(Clone, Debug)]
pub(super) struct Access {
    pub addresses: Range<u64>,
    pub writes: bool,
}

impl Access {
    pub fn of(span: &Span, writes: bool) -> Self {
        Self { addresses: addresses_of(span), writes }
    }

    pub fn verb(&self) -> &'static str {
        if self.writes { "writes" } else { "reads" }
    }
}

pub(super) fn addresses_of(span: &Span) -> Range<u64> {
    span.address()..span.address() + span.size()
}

pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|shared| !shared.is_empty())
}

#[derive(Debug)]
pub(super) struct Operation {
    /// Counts the card's operations from 1, so a replay has the same.
    pub number: u64,
    pub what: String,
    pub stream: u64,
    pub accesses: Vec<Access>,
}

impl Operation {
    pub fn conflict(&self, other: &Access) -> Option<&Access> {
        self.accesses.iter().find(|own| {
            (own.writes || other.writes) && overlap(&own.addresses, &other.addresses).is_some()
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "operation {} ({} on stream {})", self.number, self.what, self.stream)
    }
}
