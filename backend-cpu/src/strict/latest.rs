//! Finds the last access to some bytes without a search through all that is queued.

use std::collections::BTreeMap;
use std::ops::Range;

/// The number that each byte was last marked with, as `(end, number)` by the starts of disjoint
/// ranges.
#[derive(Default)]
pub(super) struct Latest(BTreeMap<u64, (u64, u64)>);

impl Latest {
    /// `addresses` is not empty, and `number` is no less than any before it.
    pub fn mark(&mut self, addresses: &Range<u64>, number: u64) {
        if let Some((_, &tail)) = self.0.range(..addresses.end).next_back()
            && tail.0 > addresses.end
        {
            self.0.insert(addresses.end, tail);
        }
        if let Some((_, (end, _))) = self.0.range_mut(..addresses.start).next_back() {
            *end = addresses.start.min(*end);
        }
        self.0.extract_if(addresses.clone(), |_, _| true).for_each(drop);
        self.0.insert(addresses.start, (addresses.end, number));
    }

    /// The highest number that any of `addresses` has.
    pub fn within(&self, addresses: &Range<u64>) -> Option<u64> {
        let before_end = self.0.range(..addresses.end).rev().map(|(_, &marked)| marked);
        let overlapping = before_end.take_while(|&(end, _)| end > addresses.start);
        overlapping.map(|(_, number)| number).max().filter(|_| !addresses.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_number_for_each_byte_and_does_not_grow_with_the_marks() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut latest = Latest::default();
        let mut bytes = [None; 64];
        let mut range = |shortest| {
            let start = random.u64(..48);
            start..start + random.u64(shortest..16)
        };
        let indices = |range: &Range<u64>| range.start as usize..range.end as usize;
        for number in 0..10_000 {
            let marked = range(1);
            latest.mark(&marked, number);
            bytes[indices(&marked)].fill(Some(number));
            let asked = range(0);
            let expected = bytes[indices(&asked)].iter().flatten().max();
            assert_eq!(latest.within(&asked).as_ref(), expected);
        }
        assert!(latest.0.len() <= bytes.len());
    }
}
