//! A paged KV cache that swaps a sequence out to make room for another, and back into other blocks.

use tensorferry::{DType, Device, HostSlice, HostTensor, Options, Result, TensorMut, bf16};

const BLOCKS: usize = 64;
/// Keys and values, of 16 tokens, for 4 heads of 64.
const BLOCK: [usize; 4] = [2, 16, 4, 64];

struct Cache {
    blocks: TensorMut,
    free: Vec<usize>,
}

impl Cache {
    fn new(device: &Device) -> Result<Self> {
        let blocks = device.alloc(DType::BF16, [&[BLOCKS], &BLOCK[..]].concat()).wait()?;
        blocks.keep_resident().wait()?;
        // A server's free blocks are soon in no order.
        Ok(Self { blocks, free: (0..BLOCKS).map(|n| n * 27 % BLOCKS).collect() })
    }

    /// Takes free blocks for a sequence, and returns its block table.
    fn swap_in(&mut self, sequence: &HostTensor) -> Result<Vec<usize>> {
        let table: Vec<_> = self.free.drain(..sequence.shape().dims()[0] as usize).collect();
        self.blocks.scatter_rows(&table, sequence.select()).wait()?;
        Ok(table)
    }

    fn swap_out(&mut self, table: Vec<usize>) -> Result<HostTensor> {
        let blocks = self.blocks.select().gather_rows(&table)?;
        let sequence = blocks.to_host(self.blocks.device()).wait()?;
        self.free.extend(table);
        Ok(sequence)
    }
}

/// Stands in for what a model's kernels would write.
fn prefill(device: &Device, blocks: usize, first: f32) -> Result<HostTensor> {
    let shape = [&[blocks], &BLOCK[..]].concat();
    let values: Vec<_> = (0..shape.iter().product()).map(|n: usize| first + n as f32).collect();
    HostSlice::new(&values, shape)?.select().cast(DType::BF16)?.to_host(device).wait()
}

fn main() -> Result<()> {
    let device = tensorferry::open(Options::from_env()?).wait()?;
    let mut cache = Cache::new(&device)?;
    let long = prefill(&device, 40, 0.0)?;
    let table = cache.swap_in(&long)?;

    // An urgent request needs more blocks than are free.
    let parked = cache.swap_out(table)?;
    let urgent = cache.swap_in(&prefill(&device, 50, -1e6)?)?;
    cache.free.extend(urgent);

    let table = cache.swap_in(&parked)?;
    let back = cache.blocks.select().gather_rows(&table)?.to_vec::<bf16>().wait()?;
    assert!(back == long.as_slice::<bf16>()?);
    println!(
        "{} blocks came back whole on {}, into {:?} and so on",
        table.len(),
        device.id(),
        &table[..4]
    );
    Ok(())
}
