//! A model that `llama-gguf-split` has cut into parts, which only their names connect.

use super::list_part;
use crate::formats::location::Location;
use crate::formats::sets::{ShardName, missing_shard};
use crate::formats::{Listing, malformed};
use crate::{MetadataValue, Result};

/// The whole set, if `part` is one of a set.
pub(super) fn complete(mut part: Listing, path: Option<&Location>) -> Result<Listing> {
    let (Some(index), Some(count @ 2..)) = place_of(&part) else { return Ok(part) };
    let what = format!("it is part {} of {count} of a split set", index + 1);
    let Some(path) = path else {
        part.warnings.push(format!("{what}, and has only that part's tensors"));
        return Ok(part);
    };
    let name = path.file_name().and_then(ShardName::parse);
    let name = name.filter(|name| i128::from(name.count) == count).ok_or_else(|| {
        malformed(format_args!(
            "{what}, and the others cannot be found: its name should end in -{:05}-of-{count:05}.gguf",
            index + 1
        ))
    })?;
    let names: Vec<_> = name.all().collect();
    let folder = path.parent();
    if let missing @ [first, ..] = &folder.lacks(&names)[..] {
        return Err(missing_shard(first, missing.len(), names.len()));
    }

    let mut whole = Listing::new(part.format);
    let total = integer(&part, "split.tensors.count");
    let parts = folder.each(&names, |_, file| list_part(&file.open_shard()?));
    for ((index, name), part) in (0..).zip(&names).zip(parts) {
        let in_part = |error: crate::Error| error.context(format_args!("part {name:?}"));
        let part = part.map_err(in_part)?;
        if place_of(&part) != (Some(index), Some(count))
            || integer(&part, "split.tensors.count") != total
        {
            return Err(in_part(malformed(
                "its header says that it is another part, or of another set",
            )));
        }
        whole.entries.extend(part.entries);
        whole.skipped.extend(part.skipped);
        if index == 0 {
            whole.metadata = part.metadata;
        }
    }
    match (total, whole.entries.len() + whole.skipped.len()) {
        (Some(total), found) if total != found as i128 => Err(malformed(format_args!(
            "the set should have {total} tensors, and its parts have {found}: they are likely of different versions"
        ))),
        _ => Ok(whole),
    }
}

/// Its index from 0, and the number of parts.
fn place_of(part: &Listing) -> (Option<i128>, Option<i128>) {
    (integer(part, "split.no"), integer(part, "split.count"))
}

fn integer(part: &Listing, key: &str) -> Option<i128> {
    match part.metadata.get(key)? {
        MetadataValue::Int(value) => Some(*value),
        _ => None,
    }
}
