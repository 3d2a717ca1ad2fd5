//! The JSON of a header, read so that nothing in it is lost or ambiguous.

use std::fmt;

use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::METADATA_KEY;
use crate::Shape;
use crate::formats::sets::Texts;

#[derive(Default)]
pub(super) struct Header {
    pub tensors: Vec<(String, Described)>,
    pub metadata: Option<Texts>,
}

#[derive(Deserialize)]
#[serde(expecting = "a dtype, a shape and data_offsets")]
pub(super) struct Described {
    pub dtype: String,
    pub shape: Dims,
    pub data_offsets: (u64, u64),
}

/// A shape, of which no more than the highest rank is ever kept.
#[derive(Default)]
pub(super) struct Dims(pub Shape);

/// Each of these is its own visitor, which fills itself.
macro_rules! deserialize_with {
    ($($type:ty: $method:ident),*) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.$method(Self::default())
            }
        }
    )*};
}

deserialize_with!(Header: deserialize_map, Dims: deserialize_seq);

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            let in_member = |error| A::Error::custom(format_args!("{name:?}: {error}"));
            if name != METADATA_KEY {
                let described = map.next_value().map_err(in_member)?;
                self.tensors.push((name, described));
            } else if self.metadata.is_none() {
                self.metadata = map.next_value().map_err(in_member)?;
            } else {
                return Err(A::Error::duplicate_field(METADATA_KEY));
            }
        }
        Ok(self)
    }
}

impl<'de> Visitor<'de> for Dims {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of dimensions")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self, A::Error> {
        let mut dims = Vec::<u64>::new();
        let limit = Shape::MAX_RANK;
        while let Some(dim) = list.next_element()? {
            dims.push(dim);
            if dims.len() > limit {
                let mut rank = dims.len();
                while list.next_element::<IgnoredAny>()?.is_some() {
                    rank += 1;
                }
                return Err(A::Error::custom(format_args!(
                    "rank {rank} is above the limit of {limit}"
                )));
            }
        }
        Shape::new(&dims).map(Self).map_err(A::Error::custom)
    }
}
