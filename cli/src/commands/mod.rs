mod conform;
mod devices;
mod inspect;
mod soak;
mod stream;

pub use conform::{ConformSettings, conform};
pub use devices::devices;
pub use inspect::inspect;
pub use stream::stream;
