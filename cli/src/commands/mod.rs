mod conform;
mod convert;
mod devices;
mod inspect;
mod soak;
mod stream;

pub use conform::{ConformSettings, conform};
pub use convert::{Conversion, convert};
pub use devices::devices;
pub use inspect::inspect;
pub use stream::{Settings as StreamSettings, stream};
