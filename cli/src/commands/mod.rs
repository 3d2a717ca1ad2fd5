mod conform;
mod convert;
mod devices;
mod inspect;
mod stream;

pub use conform::conform;
pub use convert::{Conversion, convert};
pub use devices::devices;
pub use inspect::inspect;
pub use stream::stream;
