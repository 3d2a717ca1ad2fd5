//! What the policy knows of one tensor.

pub(crate) type Id = usize;

/// What the policy may do with a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    /// It is off the device, and only a request brings it in.
    #[default]
    Absent,
    Fetchable,
    /// An operation or a move has it, and will end by itself.
    Busy,
    /// The user holds it on the device.
    Leased,
    /// It can leave at once.
    Clean,
    /// It can leave after a write-back.
    Dirty,
}

impl Standing {
    pub(super) fn is_resident(self) -> bool {
        !matches!(self, Self::Absent | Self::Fetchable)
    }

    pub(super) fn is_evictable(self) -> bool {
        matches!(self, Self::Clean | Self::Dirty)
    }
}

/// What an operation did with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Touch {
    Read,
    Update,
    /// It did not need the old value on the device, so there was nothing to foresee.
    Create,
}

/// What the plan for the cycle has in store for a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    /// It leaves after each use.
    Streamed,
    #[default]
    Unplanned,
    Kept,
}

/// Whether a tensor is on the device because of a forecast, and has not been used since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Guess {
    #[default]
    None,
    /// Its use is expected by this position.
    Awaited(u64),
    Overdue,
}

#[derive(Clone, Default)]
pub(super) struct Record {
    pub size: u64,
    pub standing: Standing,
    /// Orders all touches.
    pub touched: u64,
    /// The history's newest position at its last touch.
    pub position: u64,
    /// The transfers that having it on the device would have saved, and the same as they fade.
    pub frequency: u64,
    pub heat: f64,
    /// Nonzero if it was just made or asked for, so that its count says nothing yet. It holds the
    /// touch that made it so.
    pub fresh_since: u64,
    pub role: Role,
    /// For a planned tensor, the position that foretells its next use.
    pub due: u64,
    /// For a planned tensor, how often it would cross the link in an iteration if it were streamed.
    pub crossings: u32,
    pub guess: Guess,
    /// Whether the shadow caches have heard of it.
    pub is_enrolled: bool,
}
