//! The start of an `.npy` file: a signature, a version, a length, and that much of a Python dict.

use super::descr::{self, Element};
use super::literal::{self, Literal};
use crate::formats::outgoing::Outgoing;
use crate::formats::sniff::NPY_MAGIC;
use crate::formats::{CUT_OFF, malformed, unsupported};
use crate::{MIB, Result, Shape};

/// NumPy itself stops at 10,000 bytes, unless it is told otherwise.
const MAX_HEADER: u64 = MIB;
/// Where NumPy lets the data start.
const ALIGNMENT: usize = 64;

pub(super) struct Header {
    /// Where the data starts.
    pub len: u64,
    /// The array, or the reason to skip it.
    pub array: Result<Array, String>,
}

pub(super) struct Array {
    pub element: Element,
    pub shape: Shape,
    pub is_fortran: bool,
}

impl Header {
    /// Reads it in order, from a file of `file_len` bytes whose signature is known to be there.
    pub fn read(file_len: u64, mut read: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<Self> {
        let mut len = NPY_MAGIC.len() as u64;
        let mut take = |count: u64| {
            if len + count > file_len {
                return Err(malformed(format_args!("{CUT_OFF}: it ends inside its header")));
            }
            let mut bytes = vec![0; count as usize];
            read(len, &mut bytes)?;
            len += count;
            Ok(bytes)
        };
        let size = match take(2)?[..] {
            [1, 0] => take(2)?,
            [2 | 3, 0] => take(4)?,
            ref other => {
                let major = other[0];
                let minor = other[1];
                return Err(unsupported(format_args!("npy version {major}.{minor} is not known")));
            }
        };
        let size = size.iter().rev().fold(0, |size, &byte| size << 8 | u64::from(byte));
        if size > MAX_HEADER {
            return Err(malformed(format_args!(
                "the npy header claims {size} bytes, and the limit is {MAX_HEADER}"
            )));
        }
        let text = take(size)?;
        let (descr, is_fortran, shape) = fields(&text)
            .map_err(|cause| malformed(format_args!("the npy header is invalid: {cause}")))?;
        let array = descr::parse(&descr).map(|element| Array { element, shape, is_fortran });
        Ok(Self { len, array })
    }
}

/// The versions differ in their encoding, which shows only in the names of a record's fields.
fn fields(text: &[u8]) -> Result<(Literal<'_>, bool, Shape), String> {
    use Literal::{Bool, Dict, Integer, Text, Tuple};
    let Dict(pairs) = literal::parse(text)? else { return Err("it is no dict".into()) };
    let get = |key: &str| {
        let pair = pairs.iter().find(|(name, _)| *name == Text(key.as_bytes()));
        pair.map(|(_, value)| value).ok_or_else(|| format!("it lacks '{key}'"))
    };
    let descr = get("descr")?;
    let order = get("fortran_order")?;
    let shape = get("shape")?;
    if pairs.len() > 3 {
        return Err("it has a key twice, or one that is not known".into());
    }
    let &Bool(is_fortran) = order else { return Err("'fortran_order' is no bool".into()) };
    let integer = |dim: &Literal<'_>| if let Integer(dim) = *dim { Some(dim) } else { None };
    let dims: Option<Vec<_>> = match shape {
        Tuple(dims) => dims.iter().map(integer).collect(),
        _ => None,
    };
    let shape = Shape::new(&dims.ok_or("'shape' is no tuple of integers")?);
    Ok((descr.clone(), is_fortran, shape.map_err(|error| error.to_string())?))
}

/// Always version 1, which every reader knows, and which has room for any shape.
pub(super) fn encode(tensor: &Outgoing<'_>) -> Result<Vec<u8>> {
    let descr = descr::name_of(tensor.dtype()).ok_or_else(|| {
        tensor.refuse(format_args!("NumPy has no dtype {}; safetensors has", tensor.dtype()))
    })?;
    let dims: Vec<_> = tensor.shape().dims().iter().map(u64::to_string).collect();
    let shape = dims.join(", ") + if dims.len() == 1 { "," } else { "" };
    let dict = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
    let prefix = NPY_MAGIC.len() + 4;
    let size = (prefix + dict.len() + 1).next_multiple_of(ALIGNMENT) - prefix;
    let text = format!("{dict:width$}\n", width = size - 1);
    Ok([NPY_MAGIC, &[1, 0], &(size as u16).to_le_bytes(), text.as_bytes()].concat())
}
