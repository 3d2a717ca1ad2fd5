//! The calls that rebuild a tensor, as views of storages.
//!
//! An `Unsupported` error from here skips one tensor. Any other means that the file is damaged.

use std::collections::HashMap;

use super::pickle::{Call, Id, Node, Pickle};
use crate::formats::blob::Blob;
use crate::formats::content::Content;
use crate::formats::{Entry, big_endian, malformed, unsupported};
use crate::{DType, Error, Result, Shape};

/// The names of each dtype, and of its class of storage if it has one.
const DTYPES: &[(&str, &str, DType)] = &[
    ("bool", "BoolStorage", DType::Bool),
    ("uint8", "ByteStorage", DType::U8),
    ("uint8", "UntypedStorage", DType::U8),
    ("int8", "CharStorage", DType::I8),
    ("int16", "ShortStorage", DType::I16),
    ("int32", "IntStorage", DType::I32),
    ("int64", "LongStorage", DType::I64),
    ("float16", "HalfStorage", DType::F16),
    ("bfloat16", "BFloat16Storage", DType::BF16),
    ("float32", "FloatStorage", DType::F32),
    ("float64", "DoubleStorage", DType::F64),
    ("complex64", "ComplexFloatStorage", DType::C64),
    ("complex128", "ComplexDoubleStorage", DType::C128),
    ("uint16", "", DType::U16),
    ("uint32", "", DType::U32),
    ("uint64", "", DType::U64),
    ("float4_e2m1fn_x2", "", DType::F4),
    ("float8_e4m3fn", "", DType::F8E4M3),
    ("float8_e4m3fnuz", "", DType::F8E4M3Fnuz),
    ("float8_e5m2", "", DType::F8E5M2),
    ("float8_e5m2fnuz", "", DType::F8E5M2Fnuz),
    ("float8_e8m0fnu", "", DType::F8E8M0),
];
/// A parameter of a subclass is three calls deep.
const MAX_WRAPPERS: usize = 8;

#[derive(Default)]
pub(super) struct Storages {
    pub by_key: HashMap<String, Storage>,
    pub is_big_endian: bool,
}

pub(super) struct Storage {
    pub content: Content,
    pub start: u64,
    /// In bytes.
    pub len: u64,
}

/// How the pickle names a storage. It counts elements of its class.
pub(super) struct Reference<'a> {
    class: &'a str,
    pub key: &'a str,
    pub len: u64,
    /// Before PyTorch 1.0, a storage could be the end of another.
    first: u64,
}

impl<'a> Reference<'a> {
    pub fn of(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let Node::Persistent(id) = pickle[id] else { return None };
        let &[_, class, key, _device, len, ref part @ ..] = pickle.sequence(id)? else {
            return None;
        };
        let first = match part.first().and_then(|&part| pickle.sequence(part)) {
            Some(part) => pickle.count(*part.get(1)?)?,
            None => 0,
        };
        let class = pickle.global(class)?.1;
        // A key is a counter or an address, and is hashed for each tensor.
        let key = pickle.text(key).filter(|key| key.len() <= 256)?;
        Some(Self { class, key, len: pickle.count(len)?, first })
    }

    fn dtype(&self) -> Result<DType> {
        let found = DTYPES.iter().find(|(_, class, _)| *class == self.class && !class.is_empty());
        found.map(|&(.., dtype)| dtype).ok_or_else(|| no_counterpart(self.class))
    }

    /// The bytes of an element.
    pub fn width(&self) -> Result<u64> {
        match self.class {
            "QInt8Storage" | "QUInt8Storage" | "QUInt4x2Storage" | "QUInt2x4Storage" => Ok(1),
            "QInt32Storage" => Ok(4),
            _ => self.dtype().map(width),
        }
    }
}

/// Equal ones are one tensor.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct View<'a> {
    key: &'a str,
    dtype: DType,
    /// In bytes.
    offset: u64,
    dims: Vec<u64>,
    strides: Vec<u64>,
}

impl<'a> View<'a> {
    /// `None` if the call makes something else than a tensor, or a tensor that wraps others.
    pub fn of(pickle: &'a Pickle, call: &Call) -> Option<Result<Self>> {
        let (mut callable, mut arguments) = (call.callable, call.arguments);
        for _ in 0..MAX_WRAPPERS {
            (callable, arguments) = match (pickle.global(callable)?, pickle.sequence(arguments)?) {
                (
                    (
                        "torch._utils",
                        name @ ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3"),
                    ),
                    arguments,
                ) => return Some(Self::rebuilt(pickle, arguments, name.ends_with("v3"))),
                (
                    ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state")
                    | ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor")
                    | ("torch.nn.parameter", "Parameter"),
                    &[data, ..],
                ) => match &pickle[data] {
                    Node::Call(data) => (data.callable, data.arguments),
                    _ => return None,
                },
                (
                    (
                        "torch._tensor" | "torch.tensor",
                        "_rebuild_from_type" | "_rebuild_from_type_v2",
                    ),
                    &[callable, _class, arguments, _state],
                ) => (callable, arguments),
                (name, _) => return why_skipped(name).map(|why| Err(unsupported(why))),
            };
        }
        None
    }

    fn rebuilt(pickle: &'a Pickle, arguments: &[Id], has_dtype: bool) -> Result<Self> {
        let damaged = || malformed("it is damaged: it has no storage, offset, shape and strides");
        let &[storage, offset, dims, strides, ref rest @ ..] = arguments else {
            return Err(damaged());
        };
        let reference = Reference::of(pickle, storage).ok_or_else(damaged)?;
        // Whether it needs a gradient, and its hooks, come first.
        let mut rest = rest.iter().copied().skip(2);
        let dtype = if has_dtype {
            let (_, name) = rest.next().and_then(|id| pickle.global(id)).ok_or_else(damaged)?;
            DTYPES.iter().find(|(own, ..)| *own == name).ok_or_else(|| no_counterpart(name))?.2
        } else {
            reference.dtype()?
        };
        if rest.next().is_some_and(|id| matches!(&pickle[id], Node::Dict(bits) if !bits.is_empty()))
        {
            return Err(unsupported(
                "PyTorch has yet to conjugate or negate it: save `x.resolve_conj().resolve_neg()`",
            ));
        }
        let counts = |id| match pickle.sequence(id).ok_or_else(damaged)? {
            all if all.len() > Shape::MAX_RANK => {
                Err(unsupported(format_args!("its rank is above the limit of {}", Shape::MAX_RANK)))
            }
            all => all.iter().map(|&id| pickle.count(id).ok_or_else(damaged)).collect(),
        };
        let dims: Vec<_> = counts(dims)?;
        let mut strides: Vec<_> = counts(strides)?;
        if dims.len() != strides.len() {
            return Err(damaged());
        }
        // These can be anything, and mean nothing.
        strides.iter_mut().zip(&dims).filter(|(_, dim)| **dim <= 1).for_each(|(it, _)| *it = 0);
        let first = pickle.count(offset).ok_or_else(damaged)?.saturating_add(reference.first);
        let offset = first.saturating_mul(width(dtype));
        Ok(Self { key: reference.key, dtype, offset, dims, strides })
    }

    pub fn entry(&self, name: String, storages: &Storages, file: &Blob) -> Result<Entry> {
        let Self { key, dtype, offset, ref dims, ref strides } = *self;
        let storage = storages.by_key.get(key);
        let storage =
            storage.ok_or_else(|| malformed(format_args!("its storage {key:?} is missing")))?;
        let shape = Shape::new(dims).map_err(unsupported)?;
        let mut content = storage.content.clone();
        if storages.is_big_endian {
            content = big_endian::swapped(content, dtype);
        }
        // PyTorch's element is a byte with two of ours.
        let unit = if dtype == DType::F4 { DType::U8 } else { dtype };
        let mut entry = Entry::new(name, unit, shape, file.name.clone(), content, storage.start);
        if entry.byte_len() > 0 {
            let reach = |(dim, stride): (&u64, &u64)| (dim - 1).saturating_mul(*stride);
            let span = dims.iter().zip(strides).map(reach).fold(1, u64::saturating_add);
            let end = span.saturating_mul(width(dtype)).saturating_add(offset);
            if end > storage.len {
                return Err(malformed(format_args!(
                    "it is damaged: it ends at byte {end} of a storage of {}",
                    storage.len
                )));
            }
            entry.offset += offset;
            entry = entry.strided(&strides.iter().map(|&it| it as i64).collect::<Vec<_>>());
        }
        if unit == dtype {
            return Ok(entry);
        }
        let (row, outer) = dims.split_last().unwrap_or((&1, &[]));
        let shape = Shape::new(&[outer, &[row.saturating_mul(2)]].concat()).map_err(unsupported)?;
        Ok(Entry::new(entry.name, dtype, shape, entry.file, entry.content, entry.offset))
    }
}

/// For arrays that have no plain bytes in a storage.
fn why_skipped(callable: (&str, &str)) -> Option<&'static str> {
    Some(match callable {
        ("torch._utils", "_rebuild_sparse_tensor") => "it is sparse: save `x.to_dense()`",
        ("torch._utils", "_rebuild_qtensor") => "it is quantised: save `x.dequantize()`",
        ("torch._utils", "_rebuild_nested_tensor") => "it is a nested tensor: save `x.unbind()`",
        ("torch._utils", "_rebuild_meta_tensor_no_storage") => {
            "it is on the meta device, and has no values"
        }
        ("torch._utils", "_rebuild_device_tensor_from_numpy" | "_rebuild_xla_tensor")
        | ("numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct")
        | ("numpy.core.numeric" | "numpy._core.numeric", "_frombuffer") => {
            "it is a NumPy array inside the pickle: save `torch.from_numpy(x)`"
        }
        _ => return None,
    })
}

fn width(dtype: DType) -> u64 {
    dtype.bits().div_ceil(8)
}

fn no_counterpart(name: &str) -> Error {
    unsupported(format_args!("PyTorch's {name:.64} has no counterpart"))
}
