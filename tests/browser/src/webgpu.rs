//! WebGPU tells of its errors later, and frees only what is destroyed.

use futures_lite::future::try_zip;
use tensorferry::{
    DType, Device, ErrorKind, KIB, Kernel, MIB, Options, PlatformId, Result, Tensor,
};

use crate::rig::{Card, hold_one_verdict, remove_webgpu};
use crate::support::{assert_fails, holds, noise, noisy};

cases![
    a_late_refusal_is_met_by_evicting,
    a_load_that_is_refused_late_waits_on_the_host,
    what_the_card_cannot_hold_fails_and_the_device_goes_on,
    a_slow_verdict_is_waited_for,
    the_browsers_compile_error_fails_each_launch,
    a_lost_device_gives_errors_and_no_bytes,
    every_buffer_is_destroyed,
    without_webgpu_the_cpu_is_opened,
];

/// `2 * x + y`, in `u32`s.
async fn axpy(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let kernel = tensorferry::wgpu::test_kernels().into_iter().find(|k| k.name() == "axpy");
    let kernel = kernel.unwrap();
    let count = x.byte_len() as u32 / 4;
    let launch = x.device().launch(&kernel).input(x).input(y).output(DType::U32, [count]);
    let [z] = launch.scalar(2u32).scalar(count).grid(64).await?;
    Ok(z)
}

async fn ones(device: &Device, size: u64) -> Result<Tensor> {
    device.upload(vec![1u32; size as usize / 4], [size / 4]).await
}

async fn check_axpy(x: &Tensor, y: &Tensor) -> Result<()> {
    assert_eq!(axpy(x, y).await?.to_vec::<u32>().await?, vec![3; x.byte_len() as usize / 4]);
    Ok(())
}

fn with_and_without_pooling(options: &Options) -> [Options; 2] {
    [true, false].map(|pooling| options.clone().budget(64 * MIB).pooling(pooling))
}

async fn a_late_refusal_is_met_by_evicting(options: Options) -> Result<()> {
    for options in with_and_without_pooling(&options) {
        let _card = Card::with_memory(7 * MIB);
        let device = tensorferry::open(options).await?;
        let x = ones(&device, 2 * MIB).await?;
        let y = ones(&device, 2 * MIB).await?;
        let mut random = fastrand::Rng::with_seed(1);
        let mut tensors = Vec::new();
        for seed in 0..24 {
            let largest = if seed % 2 == 0 { 3 * MIB } else { 300 * KIB };
            tensors.push(noisy(&device, random.u64(1..largest), seed).await?);
        }
        check_axpy(&x, &y).await?;
        for ((first, a), (second, b)) in tensors.iter().zip(tensors.iter().rev()) {
            try_zip(holds(first, a), holds(second, b)).await?;
        }
        assert!(device.stats().evictions > 0);
    }
    Ok(())
}

async fn a_load_that_is_refused_late_waits_on_the_host(options: Options) -> Result<()> {
    let _card = Card::with_memory(50 * MIB);
    let device = tensorferry::open(options).await?;
    let bytes = noise(20 * MIB, 1);
    let mut tensors = Vec::new();
    for _ in 0..3 {
        tensors.push(device.load(&bytes[..], DType::U8, [20 * MIB]).await?);
    }
    assert_eq!(tensors.iter().map(Tensor::is_on_device).collect::<Vec<_>>(), [true, true, false]);
    holds(&tensors[2], &bytes).await
}

async fn what_the_card_cannot_hold_fails_and_the_device_goes_on(options: Options) -> Result<()> {
    for options in with_and_without_pooling(&options) {
        let _card = Card::with_memory(7 * MIB);
        let device = tensorferry::open(options).await?;
        let x = ones(&device, 3 * MIB).await?;
        let y = ones(&device, 3 * MIB).await?;
        let too_large = device.zeros(DType::U8, [8 * MIB]).await;
        assert_fails(too_large, ErrorKind::OutOfMemory, "the driver refused memory");
        assert_fails(axpy(&x, &y).await, ErrorKind::OutOfMemory, "the driver refused memory");
        check_axpy(&x, &x).await?;
    }
    Ok(())
}

async fn a_slow_verdict_is_waited_for(options: Options) -> Result<()> {
    let device = tensorferry::open(options).await?;
    let (tensor, bytes) = noisy(&device, KIB, 1).await?;
    tensor.ready().await?;
    let _patch = hold_one_verdict();
    // The swap ends first, and its task has to wait until this is retired.
    let _earlier = device.zeros(DType::U8, [KIB]).await?;
    assert_eq!(tensor.swap_out().await?.as_bytes(), bytes);
    Ok(())
}

async fn the_browsers_compile_error_fails_each_launch(options: Options) -> Result<()> {
    // Only the browser knows its limit for a workgroup.
    let code = "@group(0) @binding(0) var<storage, read_write> out: u32;
        @compute @workgroup_size(4096) fn main() { out = 1u; }";
    let kernel = Kernel::new("wide").with(tensorferry::wgpu::Source::new(code, "main"));
    let device = tensorferry::open(options).await?;
    for _ in 0..2 {
        let [out] = device.launch(&kernel).output(DType::U32, [1]).await?;
        assert_fails(out.to_bytes().await, ErrorKind::Compile, "4096");
    }
    let x = ones(&device, KIB).await?;
    check_axpy(&x, &x).await
}

async fn a_lost_device_gives_errors_and_no_bytes(options: Options) -> Result<()> {
    let card = Card::with_memory(64 * MIB);
    let device = tensorferry::open(options).await?;
    let (tensor, _) = noisy(&device, MIB, 1).await?;
    card.unplug();
    assert_fails(tensor.to_bytes().await, ErrorKind::DeviceLost, "lost");
    assert_fails(tensor.checksum().await, ErrorKind::DeviceLost, "lost");
    assert_fails(noisy(&device, 32 * MIB, 2).await, ErrorKind::DeviceLost, "lost");
    Ok(())
}

async fn every_buffer_is_destroyed(options: Options) -> Result<()> {
    let card = Card::with_memory(64 * MIB);
    let device = tensorferry::open(options).await?;
    let (tensor, bytes) = noisy(&device, 20 * MIB, 1).await?;
    holds(&tensor, &bytes).await?;
    let repeated = ones(&device, 8 * KIB).await?;
    check_axpy(&repeated, &repeated).await?;
    assert_eq!(card.taken(), device.stats().reserved);
    drop((tensor, repeated, device));
    assert_eq!(card.taken(), 0);
    Ok(())
}

async fn without_webgpu_the_cpu_is_opened(options: Options) -> Result<()> {
    let _patch = remove_webgpu();
    assert_fails(tensorferry::open(options).await, ErrorKind::Unavailable, "WebGPU");
    assert_eq!(tensorferry::open(Options::new()).await?.id().platform(), PlatformId::CPU);
    Ok(())
}
