//! What a tensor holds: its element type and its dimensions. Scalars and trees are here too.

mod dims;
mod dtype;
mod layout;
mod scalar;
mod tree;

pub use dims::{IntoShape, Shape};
pub(crate) use dtype::dtype_of;
pub use dtype::{Complex, DType, Element};
pub(crate) use layout::{Layout, resolve};
pub use scalar::Scalar;
pub use tree::{MAX_TREE_DEPTH, Tree};
pub(crate) use tree::{not_a_tuple, past_the_end, taken_already};
