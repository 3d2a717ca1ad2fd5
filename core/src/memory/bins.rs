//! Size classes with two levels of bitmaps, as in TLSF: the next occupied class is two bit scans away.

use super::NodeId;

/// Each power of two is cut into 2^FINE_BITS classes.
const FINE_BITS: u32 = 4;
const FINE: usize = 1 << FINE_BITS;
const COARSE: usize = u64::BITS as usize;

/// The head of a list of free nodes for each size class.
pub(super) struct Bins {
    heads: Box<[Option<NodeId>; COARSE * FINE]>,
    coarse: u64,
    fine: [u16; COARSE],
}

impl Default for Bins {
    fn default() -> Self {
        Self { heads: Box::new([None; COARSE * FINE]), coarse: 0, fine: [0; COARSE] }
    }
}

impl Bins {
    /// The class of a size. Every size in a higher class is larger.
    pub fn class(size: u64) -> usize {
        let size = size.max(FINE as u64);
        let power = size.ilog2();
        power as usize * FINE + (size >> (power - FINE_BITS)) as usize % FINE
    }

    pub fn head(&self, class: usize) -> Option<NodeId> {
        self.heads[class]
    }

    pub fn set_head(&mut self, class: usize, head: Option<NodeId>) {
        let coarse = class / FINE;
        let fine = class % FINE;
        self.heads[class] = head;
        self.fine[coarse] = self.fine[coarse] & !(1 << fine) | u16::from(head.is_some()) << fine;
        self.coarse = self.coarse & !(1 << coarse) | u64::from(self.fine[coarse] != 0) << coarse;
    }

    /// The first occupied class above `class`.
    pub fn above(&self, class: usize) -> Option<usize> {
        let mut coarse = class / FINE;
        let fine = class % FINE;
        let mut candidates = self.fine[coarse] & (!1 << fine);
        if candidates == 0 {
            coarse = (self.coarse & (!1 << coarse)).trailing_zeros() as usize;
            candidates = *self.fine.get(coarse)?;
        }
        Some(coarse * FINE + candidates.trailing_zeros() as usize)
    }
}
