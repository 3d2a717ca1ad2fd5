//! NumPy's names for the type of an element.

use super::literal::Literal;
use crate::DType;

const CODES: &[(&str, DType)] = &[
    ("b1", DType::Bool),
    ("?", DType::Bool),
    ("u1", DType::U8),
    ("i1", DType::I8),
    ("u2", DType::U16),
    ("i2", DType::I16),
    ("u4", DType::U32),
    ("i4", DType::I32),
    ("u8", DType::U64),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::C64),
    ("c16", DType::C128),
];

/// How much of an unknown name a reason shows.
const SHOWN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Element {
    pub dtype: DType,
    pub is_big_endian: bool,
}

/// The error is the reason to skip the array.
pub(super) fn parse(descr: &Literal<'_>) -> Result<Element, String> {
    let Literal::Text(text) = descr else {
        return Err("it holds records, not plain numbers".into());
    };
    // NumPy reads all but `>` in the host's order, which is little-endian here.
    let ([b'<' | b'>' | b'|' | b'=', code @ ..] | code) = *text;
    if let Some(&(_, dtype)) = CODES.iter().find(|(known, _)| known.as_bytes() == code) {
        return Ok(Element { dtype, is_big_endian: text.starts_with(b">") && dtype.bits() > 8 });
    }
    let what = match code {
        [b'O', ..] => "pickled Python objects, which are never evaluated",
        [b'S' | b'U' | b'a', ..] => "strings, not numbers",
        [b'M' | b'm', b'8', ..] => "dates or durations, not plain numbers",
        b"V1" | b"V2" | b"f1" => {
            "raw bytes, as NumPy saves bfloat16 and 8-bit floats, and does not say of which type"
        }
        [b'V', ..] => "raw bytes, not numbers",
        b"f12" | b"f16" | b"c24" | b"c32" => "long doubles, whose layout differs between machines",
        _ => "a dtype that is not known",
    };
    Err(format!("it holds {what} ('{}')", text[..text.len().min(SHOWN)].escape_ascii()))
}

/// `None` if NumPy lacks the dtype.
pub(super) fn name_of(dtype: DType) -> Option<String> {
    let (code, _) = CODES.iter().find(|(_, known)| *known == dtype)?;
    Some(format!("{}{code}", if dtype.bits() == 8 { '|' } else { '<' }))
}
