//! CRC-32C on the host, and the arithmetic that lets a device compute it in parallel.

/// The Castagnoli polynomial, reflected: bit 31 is the coefficient of x^0.
const POLYNOMIAL: u32 = 0x82F6_3B78;
const ONE: u32 = 1 << 31;
/// x^ORDER = 1, so a shift by `ORDER - n` bits undoes a shift by `n`.
const ORDER: u64 = (1 << 31) - 1;

/// The standard CRC-32C of `bytes`: what [`Tensor::checksum`](crate::Tensor::checksum) gives.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC-32C of two pieces in a row, from the CRC-32C of each.
pub fn crc32c_combine(first: u32, second: u32, second_len: u64) -> u32 {
    multiply(first, shift_by_bytes(second_len)) ^ second
}

const fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    let mut bit = 0;
    while bit < 32 {
        product ^= b & 0u32.wrapping_sub((a >> (31 - bit)) & 1);
        b = (b >> 1) ^ (POLYNOMIAL & 0u32.wrapping_sub(b & 1));
        bit += 1;
    }
    product
}

fn shift_by_bits(bits: u64) -> u32 {
    const SQUARES: [u32; 31] = {
        let mut squares = [ONE >> 1; 31];
        let mut index = 1;
        while index < 31 {
            squares[index] = multiply(squares[index - 1], squares[index - 1]);
            index += 1;
        }
        squares
    };
    let exponent = bits % ORDER;
    (0..31).filter(|bit| exponent >> bit & 1 == 1).fold(ONE, |x, bit| multiply(x, SQUARES[bit]))
}

fn shift_by_bytes(bytes: u64) -> u32 {
    shift_by_bits(bytes % ORDER * 8)
}

/// The parameters of one run of a parallel CRC-32C kernel.
///
/// The CRC is linear, so threads can sum their parts in any order. The kernel reads the data as
/// 16-byte vectors, numbered from the end, with the bytes past the end masked to zero. Of `T`
/// threads, thread `t` folds vectors `.. t + 2T, t + T, t` by Horner's rule with [`stride`], and
/// weights its sum by x^(128 t). The total times [`finish`], plus [`constant`], is XORed into a
/// result that starts at zero. Data may be cut into several runs, at multiples of 16 bytes.
///
/// [`stride`]: Self::stride
/// [`finish`]: Self::finish
/// [`constant`]: Self::constant
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CrcPlan {
    /// How many vectors the run has, the partial one included.
    pub vectors: u64,
    /// How many bytes of the last vector are data: 1 to 16.
    pub tail_bytes: u32,
    /// x^(128 T).
    pub stride: u32,
    /// Moves the run's sum to its place in the whole.
    pub finish: u32,
    /// The CRC's initial and final inversions. Zero for all runs but the first.
    pub constant: u32,
}

impl CrcPlan {
    /// Plans a run of `threads` threads over the non-empty `range` of data that is `total` bytes long.
    pub fn new(range: std::ops::Range<u64>, total: u64, threads: u64) -> Self {
        let len = range.end - range.start;
        let vectors = len.div_ceil(16);
        let padding = vectors * 16 - len;
        let bytes_after = (total - range.end) % ORDER + ORDER - padding;
        let inversions = || !multiply(!0, shift_by_bytes(total));
        Self {
            vectors,
            tail_bytes: 16 - padding as u32,
            stride: shift_by_bytes(16 * threads),
            finish: shift_by_bytes(bytes_after + 4),
            constant: if range.start == 0 { inversions() } else { 0 },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn matches_the_standard_check_value() {
        assert_eq!(crc32c(b"123456789"), 0xE306_9283);
        assert_eq!(crc32c(b""), 0);
    }

    #[test]
    fn shifts_wrap_at_the_order_of_x() {
        assert_eq!(multiply(shift_by_bits(ORDER - 1), ONE >> 1), ONE);
    }

    fn run_as_a_kernel_would(data: &[u8], plan: CrcPlan) -> u32 {
        let mut padded = data.to_vec();
        padded.resize(plan.vectors as usize * 16, 0);
        let words = padded.chunks(4).map(|word| u32::from_le_bytes(word.try_into().unwrap()));
        let sum = words.fold(0, |sum, word| multiply(sum, shift_by_bits(32)) ^ word);
        multiply(sum, plan.finish) ^ plan.constant
    }

    proptest! {
        #[test]
        fn pieces_give_the_whole(data in prop::collection::vec(any::<u8>(), 65..300), cut in 1..5usize) {
            let (first, second) = data.split_at(cut * 16);
            let cut = first.len() as u64;
            let total = data.len() as u64;
            let planned = run_as_a_kernel_would(first, CrcPlan::new(0..cut, total, 1))
                ^ run_as_a_kernel_would(second, CrcPlan::new(cut..total, total, 1));
            prop_assert_eq!(planned, crc32c(&data));
            prop_assert_eq!(crc32c_combine(crc32c(first), crc32c(second), total - cut), planned);
        }
    }
}
