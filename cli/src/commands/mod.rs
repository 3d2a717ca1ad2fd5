mod conform;
mod devices;
mod inspect;
mod stream;

pub use conform::conform;
pub use devices::devices;
pub use inspect::inspect;
pub use stream::stream;
