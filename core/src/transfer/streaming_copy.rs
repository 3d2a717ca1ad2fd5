//! A copy that writes past the cache, for destinations far larger than it.
//!
//! `memcpy` does this only when one call is that large. Called chunk by chunk, it first reads each
//! line of the destination, which takes half as much memory bandwidth again.

/// How far ahead of a long copy its source is fetched.
const AHEAD: isize = 1024;

/// # Safety
///
/// `dst` can be written for `src.len()` bytes, which do not overlap `src`.
pub(super) unsafe fn streaming_copy(src: &[u8], dst: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { copy_unfenced(src, dst, AHEAD) };
    fence();
}

/// The same for runs of `len` bytes, each with its start in `src` and in `dst`.
pub(crate) fn stream_runs(
    src: &[u8],
    dst: &mut [u8],
    len: usize,
    runs: impl Iterator<Item = [u64; 2]>,
) {
    let mut runs = runs.map(|starts| starts.map(|start| start as usize)).peekable();
    while let Some([from, to]) = runs.next() {
        // The hardware has hardly noticed a short run when it ends, so the next one is fetched meanwhile.
        let next = runs.peek().filter(|_| len <= 8 * AHEAD as usize);
        let ahead = next.map_or(AHEAD, |&[next, _]| next as isize - from as isize);
        // SAFETY: the two are equally long, and the exclusive borrow rules out overlap.
        unsafe { copy_unfenced(&src[from..][..len], dst[to..][..len].as_mut_ptr(), ahead) };
    }
    fence();
}

/// # Safety
///
/// As for [`streaming_copy`], and a [`fence`] follows before anything else touches these bytes.
unsafe fn copy_unfenced(src: &[u8], dst: *mut u8, ahead: isize) {
    const LINE: usize = 64;
    let head = dst.align_offset(LINE).min(src.len());
    let from = src.as_ptr();
    let len = src.len();
    // SAFETY: the three parts add up to `len`, and the middle one starts on a line.
    unsafe {
        dst.copy_from_nonoverlapping(from, head);
        let done = head + copy_lines(&src[head..], dst.add(head), ahead);
        dst.add(done).copy_from_nonoverlapping(from.add(done), len - done);
    }
}

/// Orders the stores before anything that follows.
fn fence() {
    // SAFETY: every x86-64 has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Copies a prefix, and returns its length.
///
/// # Safety
///
/// As for [`copy_unfenced`], and `dst` is aligned to 16 bytes.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_lines(src: &[u8], dst: *mut u8, ahead: isize) -> usize {
    use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_prefetch, _mm_stream_si128};
    // The hardware prefetches within a page, so reading several places at once keeps more loads in flight.
    const LANES: usize = 4;
    const STEP: usize = 64;
    let lane = src.len() / LANES / STEP * STEP;
    // SAFETY: every x86-64 has SSE2. Loads and stores stay below `LANES * lane`, and prefetches
    // cannot fault.
    unsafe {
        for step in (0..lane).step_by(STEP) {
            // All loads come first. One that follows a store to the same offset in another page has to wait
            // for it, which made copies into a `Vec` four times slower.
            let lines: [[__m128i; STEP / 16]; LANES] = std::array::from_fn(|index| {
                let from = src.as_ptr().add(index * lane + step);
                _mm_prefetch::<_MM_HINT_T1>(from.wrapping_offset(ahead).cast());
                from.cast::<[__m128i; STEP / 16]>().read_unaligned()
            });
            for (index, line) in lines.into_iter().enumerate() {
                let to = dst.add(index * lane + step).cast::<__m128i>();
                line.into_iter()
                    .enumerate()
                    .for_each(|(part, vector)| _mm_stream_si128(to.add(part), vector));
            }
        }
    }
    LANES * lane
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_lines(_: &[u8], _: *mut u8, _: isize) -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_its_range_at_any_alignment() {
        let src: Vec<u8> = (0..3000u32).map(|index| (index % 251) as u8 + 1).collect();
        for (offset, len) in
            (0..70).flat_map(|offset| [0, 63, 511, 512, 600, 2900].map(|len| (offset, len)))
        {
            let mut actual = vec![0; 3000];
            let mut expected = vec![0; 3000];
            expected[offset..][..len].copy_from_slice(&src[1..][..len]);
            // SAFETY: the range lies within `actual`.
            unsafe { streaming_copy(&src[1..][..len], actual[offset..].as_mut_ptr()) };
            assert_eq!(actual, expected, "{len} bytes at {offset}");
        }
    }
}
