use std::hint::black_box;

use tensorferry::Result;

use super::Plain;

#[derive(Default)]
pub struct PlainCpu(Vec<Vec<u8>>);

pub fn accumulate(x: &[u8], y: &[u8], sums: &mut [u8]) {
    let word = |bytes: &[u8; 4]| u32::from_le_bytes(*bytes);
    for (sum, (x, y)) in
        sums.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0.iter().zip(y.as_chunks().0))
    {
        *sum = word(sum).wrapping_add(word(x)).wrapping_add(word(y)).to_le_bytes();
    }
}

impl Plain for PlainCpu {
    fn upload(&mut self, parts: &[&[u8]]) -> Result<()> {
        self.0 = parts.iter().map(|part| part.to_vec()).collect();
        Ok(())
    }

    fn clear(&mut self) {
        self.0.clear();
    }

    fn download_into(&mut self, target: &mut [u8]) -> Result<()> {
        target.copy_from_slice(&self.0[0]);
        Ok(())
    }

    fn download(&mut self) -> Result<Vec<Vec<u8>>> {
        Ok(self.0.clone())
    }

    fn copy(&mut self) -> Result<()> {
        let (first, rest) = self.0.split_at_mut(1);
        rest[0].copy_from_slice(&first[0]);
        Ok(())
    }

    fn round_trip(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(black_box(bytes.to_vec()).clone())
    }

    fn alloc_free(&mut self, size: u64, times: usize) -> Result<()> {
        (0..times).for_each(|_| drop(black_box(Vec::<u8>::with_capacity(size as usize))));
        Ok(())
    }

    fn launch(&mut self, times: usize) -> Result<()> {
        let (inputs, sums) = self.0.split_at_mut(2);
        (0..times).for_each(|_| accumulate(&inputs[0], &inputs[1], black_box(&mut sums[0])));
        Ok(())
    }
}
