//! Which tensors of a cycle stay on the device, and which stream through it.
//!
//! Always evicting what is needed latest moves the fewest bytes, but leaves one long stretch of the
//! cycle resident, during which the link idles. Spreading the resident tensors evenly moves as few,
//! keeps the link busy, and evicts the same tensors in each iteration, whose host copies stay valid.

use std::cmp::Reverse;

/// A buffer below this fraction of the room is not worth shrinking.
const SMALL_BUFFER: u64 = 16;
/// The buffer grows by this fraction of what has to move anyway, which evens out delays.
const SLACK: u64 = 50;

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub size: u64,
    pub writes: bool,
    /// Those of higher priority stay first.
    pub priority: u64,
}

#[derive(Default)]
pub(super) struct Partition {
    /// For each member.
    pub kept: Vec<bool>,
    /// The room that the streamed members pass through.
    pub buffer: u64,
    /// The largest of them.
    pub slot: u64,
}

/// Divides the members of a cycle, which are in order of use, so that they take at most `room`.
pub(super) fn partition(members: &[Member], room: u64, prefetch: bool) -> Partition {
    let total: u64 = members.iter().map(|member| member.size).sum();
    let mut kept = vec![total <= room; members.len()];
    if total <= room {
        return Partition { kept, buffer: 0, slot: 0 };
    }
    // One is in use, one arrives, and one that was written leaves.
    let slots = if prefetch { 2 + u64::from(members.iter().any(|m| m.writes)) } else { 1 };
    let slack = if prefetch { ((total - room) / SLACK).min(room / 8) } else { 0 };
    // Slack that holds no whole tensor would only push one more out.
    let buffer_for = |slot: u64| (slots + slack / slot) * slot;

    // The buffer must hold the largest streamed tensors, so those had better stay.
    let mut sorted: Vec<_> = (0..members.len()).collect();
    sorted.sort_by_key(|&index| Reverse(members[index].size));
    let mut best = None;
    let mut largest = 0;
    for (count, &index) in sorted.iter().enumerate() {
        let slot = members[index].size;
        if largest + buffer_for(slot) <= room && best.is_none_or(|(_, _, least)| slot < least) {
            best = Some((count, largest, slot));
            if slots * slot <= room / SMALL_BUFFER {
                break;
            }
        }
        largest += slot;
    }
    let Some((count, largest, slot)) = best else {
        return Partition { kept, buffer: room, slot: room };
    };
    let (first, rest) = sorted.split_at_mut(count);
    first.iter().for_each(|&index| kept[index] = true);

    let mut share = room - largest - buffer_for(slot);
    rest.sort_unstable_by_key(|&index| (Reverse(members[index].priority), index));
    for class in rest.chunk_by(|&a, &b| members[a].priority == members[b].priority) {
        share -= spread(class, members, share, &mut kept);
    }
    Partition { kept, buffer: buffer_for(slot), slot }
}

/// Keeps up to `share` bytes of `class`, at even distances, and says how many.
fn spread(class: &[usize], members: &[Member], share: u64, kept: &mut [bool]) -> u64 {
    let total: u64 = class.iter().map(|&index| members[index].size).sum();
    let mut seen = 0;
    let mut taken = 0;
    for &index in class {
        let size = members[index].size;
        seen += size;
        let allowed = u128::from(seen) * u128::from(share.min(total)) / u128::from(total);
        kept[index] = u128::from(taken + size) <= allowed;
        taken += if kept[index] { size } else { 0 };
    }
    taken
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(sizes: &[u64], room: u64) -> Vec<bool> {
        let member = |&size: &u64| Member { size, writes: false, priority: 0 };
        partition(&sizes.iter().map(member).collect::<Vec<_>>(), room, true).kept
    }

    #[test]
    fn the_kept_are_spread_evenly_beside_a_buffer_of_two() {
        let expected: Vec<_> = (1..=32).map(|place| place % 4 == 0).collect();
        assert_eq!(kept(&[1; 32], 10), expected);
    }

    #[test]
    fn a_tensor_far_larger_than_the_rest_stays() {
        let kept = kept(&[[50].as_slice(), &[1; 50]].concat(), 62);
        assert!(kept[0]);
        assert_eq!(kept.iter().filter(|&&is_kept| is_kept).count(), 11);
    }

    #[test]
    fn all_stay_that_fit_and_none_without_room_for_the_buffer() {
        assert_eq!(kept(&[4; 3], 12), [true; 3]);
        assert_eq!(kept(&[4; 3], 7), [false; 3]);
    }

    #[test]
    fn those_of_higher_priority_stay_first() {
        let member = |index: u64| Member { size: 1, writes: false, priority: index / 4 };
        let kept = partition(&(0..8).map(member).collect::<Vec<_>>(), 7, true).kept;
        assert_eq!(kept, [false, false, false, true, true, true, true, true]);
    }
}
