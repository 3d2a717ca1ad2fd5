use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::Input;
use super::streaming_copy::streaming_copy;
use crate::error::Result;
use crate::units::MIB;

/// A smaller target is better left in the cache, for whoever reads it next.
const LARGER_THAN_CACHE: u64 = 16 * MIB;

/// Host memory that several threads fill, each its own range.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    start: *mut u8,
    len: usize,
    initialised: bool,
    is_larger_than_cache: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [u8]`, and the methods that write require disjoint ranges.
unsafe impl Send for Target<'_> {}
// SAFETY: as above.
unsafe impl Sync for Target<'_> {}

impl<'a> Target<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        let len = bytes.len() as u64;
        Self::part_of(bytes, len)
    }

    /// One of the destinations of a copy of `total` bytes.
    pub(super) fn part_of(bytes: &'a mut [u8], total: u64) -> Self {
        let start = bytes.as_mut_ptr();
        let len = bytes.len();
        let is_larger_than_cache = total >= LARGER_THAN_CACHE;
        Self { start, len, initialised: true, is_larger_than_cache, borrow: PhantomData }
    }

    pub fn uninit<T: bytemuck::Pod>(items: &'a mut [MaybeUninit<T>]) -> Self {
        let len = size_of_val(items);
        Self {
            start: items.as_mut_ptr().cast(),
            len,
            initialised: false,
            is_larger_than_cache: len as u64 >= LARGER_THAN_CACHE,
            borrow: PhantomData,
        }
    }

    pub fn len(&self) -> u64 {
        self.len as u64
    }

    pub fn part(self, offset: u64, len: u64) -> Self {
        assert!(offset + len <= self.len());
        Self { start: self.start.wrapping_add(offset as usize), len: len as usize, ..self }
    }

    /// Fills all of it on this thread.
    pub fn fill_alone(self, input: Input<'_>) -> Result<()> {
        // SAFETY: only a batch shares a target among threads, and it has joined them when it returns.
        unsafe { self.fill(0..self.len(), input) }
    }

    /// # Safety
    ///
    /// No other thread writes these bytes meanwhile.
    pub(super) unsafe fn write(&self, offset: u64, bytes: &[u8]) {
        assert!(offset + bytes.len() as u64 <= self.len());
        // SAFETY: in bounds, and the exclusive borrow rules out overlap with `bytes`.
        unsafe {
            let dst = self.start.add(offset as usize);
            match self.is_larger_than_cache {
                true => streaming_copy(bytes, dst),
                false => dst.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
            }
        }
    }

    /// Fills `range` with the same range of `input`.
    ///
    /// # Safety
    ///
    /// No other thread writes these bytes meanwhile.
    pub(super) unsafe fn fill(&self, range: Range<u64>, input: Input<'_>) -> Result<()> {
        assert!(range.start <= range.end && range.end <= self.len());
        let len = (range.end - range.start) as usize;
        // SAFETY: in bounds and ours alone, and initialised before a slice is made of it.
        unsafe {
            if let Some(bytes) = input.in_memory() {
                self.write(range.start, &bytes[range.start as usize..][..len]);
                return Ok(());
            }
            let start = self.start.add(range.start as usize);
            if !self.initialised {
                start.write_bytes(0, len);
            }
            input.read_at(range.start, std::slice::from_raw_parts_mut(start, len))
        }
    }
}
