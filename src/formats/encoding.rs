//! How the bytes of a quantised tensor stand for its elements.

use crate::Shape;

/// Each row is a series of blocks.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    pub name: &'static str,
    pub block_elements: u64,
    pub block_bytes: u64,
}

impl Encoding {
    /// The shape in elements, if each row of this shape in bytes is whole blocks.
    pub fn decoded(&self, bytes: &Shape) -> Option<Shape> {
        rescaled(bytes, self.block_bytes, self.block_elements)
    }

    /// The other way round.
    #[cfg(feature = "gguf")]
    pub fn encoded(&self, elements: &Shape) -> Option<Shape> {
        rescaled(elements, self.block_elements, self.block_bytes)
    }
}

fn rescaled(shape: &Shape, from: u64, to: u64) -> Option<Shape> {
    let (row, outer) = shape.dims().split_last().filter(|(row, _)| row.is_multiple_of(from))?;
    Shape::new(&[outer, &[(row / from).checked_mul(to)?]].concat()).ok()
}
