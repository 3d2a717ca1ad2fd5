use std::fmt;

use smallvec::SmallVec;

use super::DType;
use crate::error::{Error, Result};

const INLINE_RANK: usize = 4;

/// The dimensions of a contiguous, row-major tensor.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Shape(SmallVec<[u64; INLINE_RANK]>);

// The derived one goes element by element.
impl Clone for Shape {
    #[inline]
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl Shape {
    /// The most dimensions that a shape can have.
    pub const MAX_RANK: usize = 64;
    /// Keeps every size in bits, of the widest dtype too, within a `u64`.
    const MAX_ELEMENTS: u64 = 1 << 56;

    /// The shape with no dimensions, which holds one element.
    pub fn scalar() -> Self {
        Self::default()
    }

    /// Checks and keeps `dims`. Their product, zeros left out, may not exceed 2^56.
    #[inline]
    pub fn new<D: Copy + TryInto<u64> + fmt::Debug>(dims: &[D]) -> Result<Self> {
        if dims.len() > Self::MAX_RANK {
            let rank = dims.len();
            let limit = Self::MAX_RANK;
            return Err(Error::invalid(format!("rank {rank} is above the limit of {limit}")));
        }
        let mut inline = [0; INLINE_RANK];
        let mut spilled = if dims.len() > INLINE_RANK { vec![0; dims.len()] } else { Vec::new() };
        let checked = if spilled.is_empty() { &mut inline[..] } else { &mut spilled };
        let mut product = 1u64;
        for (checked, &dim) in checked.iter_mut().zip(dims) {
            *checked = dim.try_into().map_err(|_| refusal(&dims, "has a negative dimension"))?;
            product = product.saturating_mul((*checked).max(1));
        }
        if product > Self::MAX_ELEMENTS {
            return Err(refusal(&dims, "overflows: the limit is 2^56 elements"));
        }
        // Made whole and not by pushing, the usual shape stays in registers.
        Ok(Self(match spilled.is_empty() {
            true => SmallVec::from_buf_and_len(inline, dims.len()),
            false => SmallVec::from_vec(spilled),
        }))
    }

    /// The dimensions, outermost first.
    pub fn dims(&self) -> &[u64] {
        &self.0
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    /// The number of elements.
    #[inline]
    pub fn element_count(&self) -> u64 {
        self.0.iter().product()
    }

    /// The bytes of a tensor with this shape and `dtype`, without padding.
    #[inline]
    pub fn byte_len_as(&self, dtype: DType) -> u64 {
        (self.element_count() * dtype.bits()).div_ceil(8)
    }

    /// The same shape with no more rows than it had.
    pub(super) fn with_rows(&self, rows: u64) -> Self {
        let mut dims = self.0.clone();
        dims[0] = rows;
        Self(dims)
    }
}

#[cold]
fn refusal(dims: &dyn fmt::Debug, why: &str) -> Error {
    Error::invalid(format!("shape {dims:?} {why}"))
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?}", self.dims()))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// What can be passed as a shape: an array, slice or `Vec` of any integer type, a [`Shape`], or
/// `()` for a scalar.
pub trait IntoShape {
    /// Checks the dimensions, as [`Shape::new`] does.
    fn into_shape(self) -> Result<Shape>;
}

impl IntoShape for Shape {
    fn into_shape(self) -> Result<Shape> {
        Ok(self)
    }
}

impl IntoShape for &Shape {
    fn into_shape(self) -> Result<Shape> {
        Ok(self.clone())
    }
}

impl IntoShape for () {
    fn into_shape(self) -> Result<Shape> {
        Ok(Shape::scalar())
    }
}

macro_rules! lists_of_dims {
    ($($list:ty $(, const $len:ident)?;)*) => {$(
        impl<D: Copy + TryInto<u64> + fmt::Debug $(, const $len: usize)?> IntoShape for $list {
            #[inline]
            fn into_shape(self) -> Result<Shape> {
                Shape::new(&self[..])
            }
        }
    )*};
}

lists_of_dims! { [D; N], const N; &[D; N], const N; &[D]; Vec<D>; &Vec<D>; }
