use std::fmt;

use tensorferry_core::{Error, ErrorKind};

const MAX_KEPT: usize = 100;

/// Which rule was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ViolationKind {
    /// Two accesses to the same bytes have no order, and one of them writes.
    Race,
    /// Memory was used after it was freed, or freed while queued work could still use it.
    UseAfterFree,
    /// Memory was freed twice.
    DoubleFree,
    /// Memory was never freed.
    Leak,
    /// A caller broke another promise of the backend traits, such as an alignment.
    Contract,
}

/// Something that a real device might have answered with wrong bytes. It prints with the
/// operations that took part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    kind: ViolationKind,
    message: String,
}

impl Violation {
    /// Which rule was broken.
    pub fn kind(&self) -> ViolationKind {
        self.kind
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ViolationKind::Race => "race",
            ViolationKind::UseAfterFree => "use after free",
            ViolationKind::DoubleFree => "double free",
            ViolationKind::Leak => "leak",
            ViolationKind::Contract => "broken contract",
        };
        write!(f, "{kind}: {}", self.message)
    }
}

#[derive(Default)]
pub(super) struct Violations(Vec<Violation>);

impl Violations {
    /// Returns the error for the operation at fault.
    pub fn report(&mut self, kind: ViolationKind, message: String) -> Error {
        let violation = Violation { kind, message };
        log::error!("{violation}");
        let error = Error::new(ErrorKind::Backend, violation.to_string());
        if self.0.len() < MAX_KEPT && !self.0.contains(&violation) {
            self.0.push(violation);
        }
        error
    }

    pub fn list(&self) -> Vec<Violation> {
        self.0.clone()
    }
}
