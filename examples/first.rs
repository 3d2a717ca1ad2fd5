//! Uploads numbers, scales them with a kernel of our own, and reads them back, on any backend.
//!
//! `TENSORFERRY_DEVICE=wgpu cargo run --example first`

use tensorferry::{DType, Kernel, Options, Result, cpu, cuda, wgpu};

const CUDA: &str = r#"
extern "C" __global__ void scale(const float *x, float *y, float factor, unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = factor * x[i];
}"#;

const WGSL: &str = "
struct Scalars { factor: f32, count: u32 }
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<uniform> scalars: Scalars;

@compute @workgroup_size(64)
fn scale(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < scalars.count { y[id.x] = scalars.factor * x[id.x]; }
}";

fn scale_on_the_cpu(call: &cpu::Call<'_>) -> Result<()> {
    let x = call.input::<f32>(0)?;
    let y = call.output::<f32>(1)?;
    let factor = call.scalar::<f32>(2)?;
    y.iter_mut().zip(x).for_each(|(y, x)| *y = factor * x);
    Ok(())
}

fn main() -> Result<()> {
    // SAFETY: the kernel stays below `count`, which the launch below takes from the tensors' length.
    let on_cuda = unsafe { cuda::Source::c(CUDA, "scale", 64) };
    let scale = Kernel::new("scale")
        .with(on_cuda)
        .with(wgpu::Source::new(WGSL, "scale"))
        .with(cpu::Source::new(scale_on_the_cpu));

    let device = tensorferry::open(Options::from_env()?).wait()?;
    let values = [1.0f32, 2.0, 3.0, 4.0];
    let count = values.len() as u32;
    let x = device.upload(values, [count]).wait()?;
    let launch = device.launch(&scale).input(&x).output(DType::F32, [count]);
    let [y] = launch.scalar(10.0f32).scalar(count).grid(count.div_ceil(64)).wait()?;
    println!("{:?} on {}", y.to_vec::<f32>().wait()?, device.info().name());
    Ok(())
}
