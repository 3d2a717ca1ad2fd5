//! The dtypes that candle computes with, in both libraries' words.

use candle_core::{DType, Error, Result};
use tensorferry::Shape;

/// Calls a macro with their names, which the two `DType`s and candle's storages share.
macro_rules! with_dtypes {
    ($then:ident) => {
        $then!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
}
pub(crate) use with_dtypes;

pub fn from_candle(dtype: DType) -> Result<tensorferry::DType> {
    macro_rules! convert {
        ($($name:ident)*) => {
            match dtype {
                $(DType::$name => Ok(tensorferry::DType::$name),)*
                _ => Err(no_values(dtype)),
            }
        };
    }
    with_dtypes!(convert)
}

/// The dtype and the dimensions of a tensor in candle, where a truth value is a `U8`.
pub fn to_candle(dtype: tensorferry::DType, shape: &Shape) -> Result<(DType, Vec<usize>)> {
    macro_rules! convert {
        ($($name:ident)*) => {
            match dtype {
                $(tensorferry::DType::$name => DType::$name,)*
                tensorferry::DType::Bool => DType::U8,
                _ => candle_core::bail!("candle cannot compute with the dtype {dtype}"),
            }
        };
    }
    let dims = shape.dims().iter().map(|&dim| usize::try_from(dim));
    Ok((with_dtypes!(convert), dims.collect::<std::result::Result<_, _>>()?))
}

/// For a dtype that candle only has a name for.
pub fn no_values(dtype: DType) -> Error {
    match dtype {
        DType::F6E2M3 => Error::msg("this is an offloaded weight outside its block, or is F6E2M3"),
        _ => Error::msg(format_args!("candle cannot compute with the dtype {dtype:?}")),
    }
}
