//! Slices in NumPy's notation.

use std::str::FromStr;

use tensorferry::{Entry, Error, ErrorKind, Result};

#[derive(Clone, Debug)]
pub struct Slices(Vec<Item>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Item {
    /// It takes its dimension away.
    Index(i64),
    Range {
        start: Option<i64>,
        stop: Option<i64>,
        step: i64,
    },
    /// All of the dimensions that no other item is for.
    Ellipsis,
}

impl FromStr for Slices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let inner = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        if let Some(inner) = inner.filter(|it| !it.contains([':', '.'])) {
            return Err(format!(
                "it could be a list of rows, which is not taken; for x{text}, write '{inner}'"
            ));
        }
        let text = inner.unwrap_or(text);
        let items =
            text.strip_suffix(',').unwrap_or(text).split(',').map(|item| parse(item.trim()));
        let items = items.collect::<Result<Vec<_>, _>>()?;
        if items.iter().filter(|&&item| item == Item::Ellipsis).count() > 1 {
            return Err("only one `...` can stand for the other dimensions".into());
        }
        Ok(Self(items))
    }
}

fn parse(item: &str) -> Result<Item, String> {
    if item == "..." {
        return Ok(Item::Ellipsis);
    }
    let number = |text: &str| match text.trim() {
        "" => Some(None),
        text => text.parse().ok().map(Some),
    };
    match item.split(':').map(number).collect::<Option<Vec<_>>>().as_deref() {
        Some(&[Some(index)]) => Ok(Item::Index(index)),
        Some(&[start, stop] | &[start, stop, None]) => Ok(Item::Range { start, stop, step: 1 }),
        Some(&[_, _, Some(0)]) => Err(format!("the step of {item:?} cannot be zero")),
        Some(&[start, stop, Some(step)]) => Ok(Item::Range { start, stop, step }),
        _ => Err(format!("{item:?} is not START:STOP:STEP, an index or `...`, as in ':,128:256'")),
    }
}

impl Slices {
    pub fn of(&self, whole: &Entry) -> Result<Entry> {
        let dims = whole.shape().dims();
        let refuse = |cause: String| {
            let (name, shape) = (whole.name(), whole.shape());
            Error::new(
                ErrorKind::OutOfBounds,
                format!("tensor {name:?} has shape {shape}: {cause}"),
            )
        };
        let given = self.0.iter().filter(|&&item| item != Item::Ellipsis).count();
        let others = dims.len().checked_sub(given);
        let others = others.ok_or_else(|| refuse(format!("the slice has {given} dimensions")))?;
        let mut entry = whole.clone();
        let mut dropped = Vec::new();
        let mut axis = 0;
        for &item in &self.0 {
            if item == Item::Ellipsis {
                axis += others;
                continue;
            }
            let dim = dims[axis];
            // The position of an index that counts from either end, and that may be one past the last.
            let place = |index: i64, may_end: bool| {
                let place =
                    if index < 0 { dim.checked_add_signed(index) } else { Some(index as u64) };
                let place = place.filter(|&place| place < dim + u64::from(may_end));
                place.ok_or_else(|| refuse(format!("{index} is out of range for axis {axis}")))
            };
            if let Item::Index(index) = item {
                let at = place(index, false)?;
                entry = entry.slice(axis, at..=at)?;
                dropped.push(axis);
            } else if let Item::Range { start, stop, step } = item {
                // Backwards, a range includes its upper end and not its lower one.
                let [low, high] = if step > 0 { [start, stop] } else { [stop, start] };
                let edge = |index| place(index, true).map(|at| dim.min(at + u64::from(step < 0)));
                let low = low.map_or(Ok(0), edge)?;
                let high = high.map_or(Ok(dim), edge)?;
                entry = entry.slice(axis, low..high.max(low))?.step_by(axis, step)?;
            }
            axis += 1;
        }
        let kept = entry.shape().dims().iter().enumerate().filter(|(it, _)| !dropped.contains(it));
        entry.reshape(kept.map(|(_, &dim)| dim).collect::<Vec<_>>())
    }
}
