//! An application with its own cudarc context and stream has cuBLAS multiply by weights that are
//! four times the budget. It never synchronises until it reads the result.
//!
//! ```sh
//! cargo run --release --example cublas --features cudarc-0_19
//! ```

use std::error::Error;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::CudaContext;
use tensorferry::cuda::cudarc_0_19::{self, view, view_mut};
use tensorferry::{ByteSize, DType, MIB, Options};

const WIDTH: usize = 2048;
const BATCH: usize = 512;
const LAYERS: usize = 32;
const PASSES: usize = 3;

/// Layer `n` rotates each column by `n + 1` places, so the right result is known exactly.
fn weights(layer: usize) -> Vec<f32> {
    let mut matrix = vec![0.0; WIDTH * WIDTH];
    (0..WIDTH).for_each(|column| matrix[column * WIDTH + (column + layer + 1) % WIDTH] = 1.0);
    matrix
}

fn main() -> Result<(), Box<dyn Error>> {
    // cudarc would panic where there is no driver.
    tensorferry::open(Options::new().device("cuda")).wait()?;
    let context = CudaContext::new(0)?;
    let own_stream = context.new_stream()?;
    let blas = CudaBlas::new(own_stream.clone())?;

    let device = cudarc_0_19::open(&context, Options::new().budget(128 * MIB)).wait()?;
    let stream = cudarc_0_19::adopt_stream(&device, &own_stream)?;
    let layers = (0..LAYERS).map(|layer| device.upload(weights(layer), [WIDTH, WIDTH]).wait());
    let layers = layers.collect::<Result<Vec<_>, _>>()?;

    let input: Vec<f32> = (0..BATCH * WIDTH).map(|index| (index % 1021) as f32).collect();
    let mut x = cudarc_0_19::adopt(&stream, own_stream.clone_htod(&input)?, [BATCH, WIDTH])?;
    let m = WIDTH as i32;
    let n = BATCH as i32;
    let transa = CUBLAS_OP_N;
    let transb = CUBLAS_OP_N;
    let product =
        GemmConfig { transa, transb, m, n, k: m, alpha: 1.0, lda: m, ldb: m, beta: 0.0, ldc: m };
    for layer in layers.iter().cycle().take(PASSES * LAYERS) {
        let mut y = device.alloc(DType::F32, [BATCH, WIDTH]).wait()?;
        let a = layer.lend(&stream).wait()?;
        let b = x.lend(&stream).wait()?;
        let mut c = y.lend_mut(&stream).wait()?;
        // SAFETY: the sizes are those of the three matrices.
        unsafe { blas.gemm(product, &view::<f32>(&a)?, &view(&b)?, &mut view_mut(&mut c)?) }?;
        // The weights may now be evicted: that waits for cuBLAS.
        drop((a, b, c));
        x = y.freeze();
    }

    let mut expected = input;
    let rotation = PASSES * (1..=LAYERS).sum::<usize>() % WIDTH;
    expected.chunks_mut(WIDTH).for_each(|column| column.rotate_right(rotation));
    let through_cudarc =
        context.default_stream().clone_dtoh(&view::<f32>(&x.lend(&stream).wait()?)?)?;
    if through_cudarc != expected || x.to_vec::<f32>().wait()? != expected {
        return Err("the result is wrong".into());
    }
    let stats = device.stats();
    println!(
        "{} products are exact, with {} of weights in at most {} and {} evictions",
        PASSES * LAYERS,
        ByteSize(layers.iter().map(|layer| layer.byte_len()).sum()),
        ByteSize(stats.peak_reserved),
        stats.evictions
    );
    Ok(())
}
