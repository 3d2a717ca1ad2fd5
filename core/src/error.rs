//! The one error type.

use std::fmt;
use std::sync::Arc;

use crate::units::ByteSize;

/// The result of anything that can fail in tensorferry.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form to branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument makes no sense: a shape that overflows, a size that cannot be parsed.
    InvalidInput,
    /// The element type is not the tensor's.
    DTypeMismatch,
    /// A range or a length does not fit the tensor.
    OutOfBounds,
    /// The request fits the budget, but not beside what is leased right now, or the host's budget
    /// has no room for what would have to leave.
    FullNow,
    /// The request exceeds what the device can ever hold under its budget.
    NeverFits,
    /// A donation with `no_copy` would have had to copy a tensor that has other handles.
    Shared,
    /// The driver or the operating system has no more memory.
    OutOfMemory,
    /// The registry has no such platform, transfer manager or allocator.
    NotRegistered,
    /// The registry has one already.
    AlreadyRegistered,
    /// This machine lacks the driver, the device or the compiler.
    Unavailable,
    /// The device lacks this capability.
    Unsupported,
    /// A kernel does not compile.
    Compile,
    /// A file could not be read or written, or a spill file is damaged.
    Io,
    /// A file is not what it should be.
    Format,
    /// One operation failed on the device, which stays usable.
    Backend,
    /// The device is gone. Tensors that have a host copy stay readable.
    DeviceLost,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Direction {
    /// An upload or a swap-in.
    HostToDevice,
    /// A download or a swap-out.
    DeviceToHost,
    /// A copy within a device, or between two.
    DeviceToDevice,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::HostToDevice => "host to device",
            Self::DeviceToHost => "device to host",
            Self::DeviceToDevice => "device to device",
        })
    }
}

/// The figures behind a refused request for device memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// What the operation needs on the device at once, rounded as the pool rounds it.
    pub requested: u64,
    /// The most that the device can hold for it.
    pub capacity: u64,
    /// Held still: leased, kept resident, or unified memory.
    pub leased: u64,
    /// Held by tensors, the leased ones included.
    pub live: u64,
    /// Taken from the driver, and free for reuse.
    pub cached: u64,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} requested", ByteSize(self.requested))?;
        if self.capacity != u64::MAX {
            write!(f, " of {}", ByteSize(self.capacity))?;
        }
        let [leased, live, cached] = [self.leased, self.live, self.cached].map(ByteSize);
        write!(f, " ({leased} leased, {live} live, {cached} cached)")
    }
}

/// A tensor that took device memory when a request was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Its [name](crate::Tensor::set_name), if it has one, and its dtype and shape.
    pub description: String,
    /// The bytes that it takes.
    pub bytes: u64,
    /// Whether it is held still: leased, kept resident, or unified memory.
    pub leased: bool,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.leased { ", leased" } else { "" };
        write!(f, "{} ({}{state})", self.description, ByteSize(self.bytes))
    }
}

/// An error: a [kind](Self::kind) to branch on, and a message that names the cause.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    direction: Option<Direction>,
    shortage: Option<Shortage>,
    holders: Vec<Holder>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// Makes an error, as a backend or a [`ReadAt`](crate::ReadAt) does.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            direction: None,
            shortage: None,
            holders: Vec::new(),
            source: None,
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The direction of the copy that failed, if one did.
    pub fn direction(&self) -> Option<Direction> {
        self.0.direction
    }

    /// The figures, if device memory was refused.
    pub fn shortage(&self) -> Option<Shortage> {
        self.0.shortage
    }

    /// The largest tensors on the device, largest first, if device memory was refused.
    pub fn holders(&self) -> &[Holder] {
        &self.0.holders
    }

    /// Puts `context` in front of the message, and keeps the rest.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{context}: {}", details.message);
        self
    }

    /// Keeps what caused it, as its [`source`](std::error::Error::source). The message should name
    /// the cause too.
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(source));
        self
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Whether a request got no room, and so has changed nothing.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.kind(), ErrorKind::NeverFits | ErrorKind::FullNow)
    }

    pub(crate) fn short_of(
        kind: ErrorKind,
        cause: &str,
        shortage: Shortage,
        holders: Vec<Holder>,
    ) -> Self {
        let mut message = format!("{cause}: {shortage}");
        if !holders.is_empty() {
            let holders: Vec<_> = holders.iter().map(Holder::to_string).collect();
            message = format!("{message}; the largest holders are {}", holders.join(", "));
        }
        Self(Arc::new(Details {
            kind,
            message,
            direction: None,
            shortage: Some(shortage),
            holders,
            source: None,
        }))
    }

    /// Marks this as a failed copy. The first direction stays, since it names the copy at fault.
    pub(crate) fn in_copy(mut self, direction: Direction) -> Self {
        if self.0.direction.is_some() {
            return self;
        }
        Arc::make_mut(&mut self.0).direction = Some(direction);
        self.context(format_args!("{direction} copy failed"))
    }
}

/// Turns what a panic carried into an error that says who panicked.
pub fn panic_error(who: &str, payload: &(dyn std::any::Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(ErrorKind::Backend, format!("{who} panicked: {text}"))
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error.to_string()).with_source(error)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

// It never changes once it is shared.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}
