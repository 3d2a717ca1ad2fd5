//! Which tensors of a cycle stay on the device, and which stream through it.
//!
//! Always evicting what is needed latest moves the fewest bytes, but leaves one long stretch of the
//! cycle resident, during which the link idles. Spreading the resident tensors evenly moves as few,
//! keeps the link busy, and evicts the same tensors on each lap, whose host copies stay valid.

use std::cmp::Reverse;

/// A buffer below this fraction of the room is not worth shrinking.
const SMALL_BUFFER: u64 = 16;
/// The buffer grows by this fraction of what has to move anyway, which evens out delays.
const SLACK: u64 = 50;

#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub size: u64,
    pub writes: bool,
}

/// For each member of a cycle, in order, whether it stays within `room`.
pub(crate) fn choose_kept(members: &[Member], room: u64, prefetch: bool) -> Vec<bool> {
    let total: u64 = members.iter().map(|member| member.size).sum();
    let mut kept = vec![total <= room; members.len()];
    if total <= room {
        return kept;
    }
    // One is in use, one arrives, and one that was written leaves.
    let slots = if prefetch { 2 + u64::from(members.iter().any(|m| m.writes)) } else { 1 };
    let slack = if prefetch { ((total - room) / SLACK).min(room / 8) } else { 0 };

    // The buffer must hold the largest streamed tensors, so those had better stay.
    let mut by_size: Vec<_> = (0..members.len()).collect();
    by_size.sort_by_key(|&index| Reverse(members[index].size));
    let (mut largest, mut best) = (0, None);
    for (count, &index) in by_size.iter().enumerate() {
        let size = members[index].size;
        let buffer = slots * size;
        if largest + buffer + slack / size * size <= room
            && best.is_none_or(|(_, _, least)| buffer < least)
        {
            best = Some((count, largest, buffer));
            if buffer <= room / SMALL_BUFFER {
                break;
            }
        }
        largest += members[index].size;
    }
    let Some((count, largest, buffer)) = best else { return kept };
    by_size[..count].iter().for_each(|&index| kept[index] = true);

    // Slack that holds no whole tensor would only push one more out.
    let slack = slack - slack % (buffer / slots);
    let (share, rest) = (room - largest - buffer - slack, total - largest);
    let (mut seen, mut taken) = (0, 0);
    for (member, is_kept) in members.iter().zip(&mut kept).filter(|(_, is_kept)| !**is_kept) {
        seen += member.size;
        let allowed = u128::from(seen) * u128::from(share) / u128::from(rest);
        *is_kept = u128::from(taken + member.size) <= allowed;
        taken += if *is_kept { member.size } else { 0 };
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(sizes: &[u64], room: u64) -> Vec<bool> {
        let members: Vec<_> = sizes.iter().map(|&size| Member { size, writes: false }).collect();
        choose_kept(&members, room, true)
    }

    #[test]
    fn the_kept_are_spread_evenly_beside_a_buffer_of_two() {
        let expected: Vec<_> = (1..=32).map(|place| place % 4 == 0).collect();
        assert_eq!(plan(&[1; 32], 10), expected);
    }

    #[test]
    fn a_tensor_far_larger_than_the_rest_stays() {
        let kept = plan(&[[50].as_slice(), &[1; 50]].concat(), 62);
        assert!(kept[0]);
        assert_eq!(kept.iter().filter(|&&is_kept| is_kept).count(), 11);
    }

    #[test]
    fn all_stay_that_fit_and_none_without_room_for_the_buffer() {
        assert_eq!(plan(&[4; 3], 12), [true; 3]);
        assert_eq!(plan(&[4; 3], 7), [false; 3]);
    }
}
