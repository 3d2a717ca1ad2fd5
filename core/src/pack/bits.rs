//! Strings of bits, the lowest bit of each byte first.

pub(super) struct BitWriter<'a> {
    out: std::slice::IterMut<'a, u8>,
    pending: u64,
    count: u32,
}

impl<'a> BitWriter<'a> {
    pub fn new(out: &'a mut [u8]) -> Self {
        Self { out: out.iter_mut(), pending: 0, count: 0 }
    }

    /// `value` has no bit set above its `count`, which is at most 32.
    pub fn put(&mut self, value: u32, count: u32) {
        self.pending |= u64::from(value) << self.count;
        self.count += count;
        while self.count >= 8 {
            self.emit();
            self.count -= 8;
        }
    }

    pub fn finish(mut self) {
        self.emit();
    }

    fn emit(&mut self) {
        if let Some(byte) = self.out.next() {
            *byte = self.pending as u8;
        }
        self.pending >>= 8;
    }
}

/// It reads 8 bytes at a time, so its bytes go on that far past the last bit.
pub(super) struct BitReader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> BitReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn peek(&self) -> u32 {
        let word: u64 = bytemuck::pod_read_unaligned(&self.bytes[self.position / 8..][..8]);
        (word >> (self.position % 8)) as u32
    }

    /// `count` is from 1 to 32.
    pub fn take(&mut self, count: u32) -> u32 {
        let value = self.peek() & (u32::MAX >> (32 - count));
        self.position += count as usize;
        value
    }
}
