use std::hint::black_box;

use tensorferry::Result;

use super::{Plain, Replacement, Sums};

#[derive(Default)]
pub struct PlainCpu(Vec<Vec<u8>>);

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

    fn replace(&mut self, slots: usize, all: &[Replacement]) -> Result<()> {
        let mut live = vec![Vec::<u8>::new(); slots];
        for &Replacement { slot, size } in all {
            live[slot] = Vec::new();
            live[slot] = black_box(Vec::with_capacity(size as usize));
        }
        Ok(())
    }

    fn launch(&mut self, kernel: Sums, times: usize) -> Result<()> {
        let (inputs, sums) = self.0.split_at_mut(2);
        for _ in 0..times {
            let old = (kernel == Sums::New)
                .then(|| std::mem::replace(&mut sums[0], vec![0; inputs[0].len()]));
            kernel.on_host(old.as_ref().unwrap_or(&inputs[0]), &inputs[1], black_box(&mut sums[0]));
        }
        Ok(())
    }
}
