//! What a tensor holds: its element type and its dimensions.

mod dims;
mod dtype;
mod layout;

pub use dims::{IntoShape, Shape};
pub use dtype::{DType, Element};
pub(crate) use layout::Layout;
