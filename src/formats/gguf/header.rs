//! Reads the header of one file.

use std::collections::BTreeMap;

use crate::formats::blob::Blob;
use crate::formats::scanner::Scanner;
use crate::formats::{malformed, unsupported};
use crate::{MetadataValue, Result, Shape};

const USUAL_ALIGNMENT: u64 = 32;
/// Of tensors, and of keys.
const MAX_NAMES: u64 = 1 << 21;
/// In all arrays together. A large vocabulary, with its scores and merges, has a million.
const MAX_VALUES: u64 = 1 << 24;
const MAX_DEPTH: u32 = 16;

pub(super) struct Header {
    pub metadata: BTreeMap<String, MetadataValue>,
    pub tensors: Vec<Described>,
    pub is_big_endian: bool,
    pub data_start: u64,
}

pub(super) struct Described {
    pub name: String,
    /// Row-major, and in elements.
    pub shape: Shape,
    pub type_number: u32,
    /// From the start of the data.
    pub offset: u64,
}

impl Header {
    pub fn read(blob: &Blob) -> Result<Self> {
        let mut scanner = Scanner::new(blob);
        let [_magic @ .., a, b, c, d] = scanner.array::<8>()?;
        // Only the version tells the byte order.
        let is_big_endian = [a, b] == [0, 0];
        let version = u32::from_le_bytes(if is_big_endian { [d, c, b, a] } else { [a, b, c, d] });
        if !(2..=3).contains(&version) {
            return Err(unsupported(format_args!(
                "it is version {version} of GGUF, and only 2 and 3 are supported"
            )));
        }
        let mut reader = Reader { scanner, is_big_endian, values: 0 };
        let tensor_count = reader.name_count("tensors")?;
        let mut metadata = BTreeMap::new();
        for _ in 0..reader.name_count("keys")? {
            let key = reader.name()?;
            let value = reader.u32().and_then(|kind| reader.value(kind, 0));
            let value = value.map_err(|error| error.context(format_args!("key {key:?}")))?;
            if metadata.insert(key.clone(), value).is_some_and(|old| old != metadata[&key]) {
                return Err(malformed(format_args!("{key:?} is ambiguous: it has two values")));
            }
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;
        let alignment = match metadata.get("general.alignment") {
            None => USUAL_ALIGNMENT,
            Some(&MetadataValue::Int(alignment @ 1..=0xFFFF_FFFF)) => alignment as u64,
            Some(_) => return Err(malformed("general.alignment is no positive 32-bit integer")),
        };
        let data_start = reader.scanner.position().next_multiple_of(alignment);
        Ok(Self { metadata, tensors, is_big_endian, data_start })
    }
}

struct Reader<'a> {
    scanner: Scanner<'a>,
    is_big_endian: bool,
    values: u64,
}

impl Reader<'_> {
    /// The bytes of a number, in little-endian order.
    fn number<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = self.scanner.array()?;
        if self.is_big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.number().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.number().map(u64::from_le_bytes)
    }

    fn name_count(&mut self, what: &str) -> Result<u64> {
        match self.u64()? {
            count @ ..=MAX_NAMES => Ok(count),
            count => Err(unsupported(format_args!(
                "it claims {count} {what}, and the limit is {MAX_NAMES}"
            ))),
        }
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let len = self.u64()?;
        Ok(self.scanner.take(len)?.into())
    }

    fn name(&mut self) -> Result<String> {
        String::from_utf8(self.string()?).map_err(|_| malformed("a name in it is not UTF-8"))
    }

    fn value(&mut self, kind: u32, depth: u32) -> Result<MetadataValue> {
        use MetadataValue::{Bool, Bytes, Float, Int, List, Text};
        Ok(match kind {
            0 => Int(u8::from_le_bytes(self.number()?).into()),
            1 => Int(i8::from_le_bytes(self.number()?).into()),
            2 => Int(u16::from_le_bytes(self.number()?).into()),
            3 => Int(i16::from_le_bytes(self.number()?).into()),
            4 => Int(self.u32()?.into()),
            5 => Int(i32::from_le_bytes(self.number()?).into()),
            6 => Float(f32::from_le_bytes(self.number()?).into()),
            7 => Bool(self.number()? != [0]),
            8 => String::from_utf8(self.string()?).map_or_else(|it| Bytes(it.into_bytes()), Text),
            9 => List(self.array(depth)?),
            10 => Int(self.u64()?.into()),
            11 => Int(i64::from_le_bytes(self.number()?).into()),
            12 => Float(f64::from_le_bytes(self.number()?)),
            _ => return Err(malformed(format_args!("its type {kind} is not known"))),
        })
    }

    fn array(&mut self, depth: u32) -> Result<Vec<MetadataValue>> {
        let kind = self.u32()?;
        let len = self.u64()?;
        self.scanner.expect(len)?;
        self.values += len;
        if self.values > MAX_VALUES || depth == MAX_DEPTH {
            return Err(unsupported(format_args!(
                "the arrays are above the limit of {MAX_VALUES} values, nested {MAX_DEPTH} deep"
            )));
        }
        (0..len).map(|_| self.value(kind, depth + 1)).collect()
    }

    fn tensor(&mut self) -> Result<Described> {
        let name = self.name()?;
        let shape = self.shape().map_err(|error| error.context(format_args!("tensor {name:?}")))?;
        Ok(Described { name, shape, type_number: self.u32()?, offset: self.u64()? })
    }

    fn shape(&mut self) -> Result<Shape> {
        let rank = self.u32()?;
        let limit = Shape::MAX_RANK;
        if rank as usize > limit {
            return Err(malformed(format_args!("rank {rank} is above the limit of {limit}")));
        }
        let mut dims = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        // The file has the dimension first that varies fastest.
        dims.reverse();
        Shape::new(&dims).map_err(malformed)
    }
}
