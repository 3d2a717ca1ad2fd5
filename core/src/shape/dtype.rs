use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

macro_rules! dtypes {
    ($($variant:ident $name:literal $bits:literal $doc:literal,)*) => {
        /// The type of a tensor's elements. It prints and parses as safetensors spells it.
        ///
        /// Types narrower than a byte are packed, with no padding between rows.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $doc] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The width of one element.
            pub const fn bits(self) -> u64 {
                match self { $(Self::$variant => $bits,)* }
            }

            /// The name, such as `F8_E4M3`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

dtypes! {
    Bool "BOOL" 8 "A truth value in one byte.",
    U8 "U8" 8 "`u8`.",
    I8 "I8" 8 "`i8`.",
    U16 "U16" 16 "`u16`.",
    I16 "I16" 16 "`i16`.",
    U32 "U32" 32 "`u32`.",
    I32 "I32" 32 "`i32`.",
    U64 "U64" 64 "`u64`.",
    I64 "I64" 64 "`i64`.",
    F4 "F4" 4 "A 4-bit float: 2 exponent bits, 1 mantissa bit.",
    F6E2M3 "F6_E2M3" 6 "A 6-bit float: 2 exponent bits, 3 mantissa bits.",
    F6E3M2 "F6_E3M2" 6 "A 6-bit float: 3 exponent bits, 2 mantissa bits.",
    F8E4M3 "F8_E4M3" 8 "An 8-bit float: 4 exponent bits, 3 mantissa bits.",
    F8E5M2 "F8_E5M2" 8 "An 8-bit float: 5 exponent bits, 2 mantissa bits.",
    F8E8M0 "F8_E8M0" 8 "An 8-bit power of two, the scale of block formats.",
    F8E4M3Fnuz "F8_E4M3FNUZ" 8 "[`F8E4M3`](Self::F8E4M3) without negative zero.",
    F8E5M2Fnuz "F8_E5M2FNUZ" 8 "[`F8E5M2`](Self::F8E5M2) without infinities or negative zero.",
    F16 "F16" 16 "IEEE half precision.",
    BF16 "BF16" 16 "The upper half of an `f32`.",
    F32 "F32" 32 "`f32`.",
    F64 "F64" 64 "`f64`.",
    C64 "C64" 64 "A complex number as two `f32`, the real part first.",
    C128 "C128" 128 "A complex number as two `f64`, the real part first.",
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::invalid(format!("{name:?} is not a dtype")))
    }
}

/// A Rust type that stands for one element of a [`DType`].
///
/// Dtypes with no such type, such as `BOOL` and the 8-bit floats, are reached as bytes, or through
/// a type of your own that implements this trait.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The dtype, whose width must be this type's.
    const DTYPE: DType;
}

/// An element of `C64` or `C128`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

// SAFETY: two fields of one type have no padding, and any bytes that suit them suit it.
unsafe impl<T: bytemuck::Zeroable> bytemuck::Zeroable for Complex<T> {}
// SAFETY: as above.
unsafe impl<T: bytemuck::Pod> bytemuck::Pod for Complex<T> {}

pub(crate) fn dtype_of<T: Element>() -> DType {
    const { assert!(size_of::<T>() as u64 * 8 == T::DTYPE.bits(), "Element::DTYPE has another width") };
    T::DTYPE
}

macro_rules! elements {
    ($($type:ty => $dtype:ident,)*) => {
        $(impl Element for $type { const DTYPE: DType = DType::$dtype; })*
    };
}

elements! {
    u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64,
    half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64,
    Complex<f32> => C64, Complex<f64> => C128,
}
