//! The library needs no particular executor, and its types cross threads.

mod support;

use std::future::IntoFuture;

use support::noise;
use tensorferry::*;

/// Swaps, launches and reads, with tasks that compete for a budget.
async fn work(device: Device, seed: u64) -> Result<()> {
    let double = Kernel::new("double").with(cpu::Source::new(|call| {
        call.output::<u8>(0)?.iter_mut().for_each(|byte| *byte = byte.wrapping_mul(2));
        Ok(())
    }));
    let mut bytes = noise(MIB, seed);
    let mut tensor = device.upload(&bytes, [MIB]).await?;
    for _ in 0..4 {
        if device.id().platform() == PlatformId::CPU {
            let [] = device.launch(&double).donate(&mut tensor).await?;
            bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_mul(2));
        }
        tensor = device.swap_in(&tensor.swap_out().await?).await?.copy().await?.freeze();
        assert_eq!(tensor.checksum().await?, crc32c(&bytes));
    }
    assert!(tensor.to_bytes().await? == bytes);
    Ok(())
}

async fn every_device() -> Vec<Device> {
    let mut opened = Vec::new();
    for info in devices().await.unwrap().devices() {
        opened.push(open(Options::new().device(info.id()).budget(3 * MIB)).await.unwrap());
    }
    assert!(!opened.is_empty());
    opened
}

fn under(runtime: &mut tokio::runtime::Builder) {
    runtime.build().unwrap().block_on(async {
        for device in every_device().await {
            let tasks: Vec<_> =
                (0..6).map(|seed| tokio::spawn(work(device.clone(), seed))).collect();
            for task in tasks {
                task.await.unwrap().unwrap();
            }
        }
    });
}

#[test]
fn tokio_with_one_thread() {
    under(&mut tokio::runtime::Builder::new_current_thread());
}

#[test]
fn tokio_with_several_threads() {
    under(tokio::runtime::Builder::new_multi_thread().worker_threads(3));
}

#[test]
fn pollster_alone() {
    for device in pollster::block_on(every_device()) {
        let both = futures_lite::future::zip(work(device.clone(), 1), work(device, 2));
        let (first, second) = pollster::block_on(both);
        first.and(second).unwrap();
    }
}

/// This is checked when it is compiled.
const _: () = {
    const fn handle<T: Send + Sync>() {}
    const fn future<T: IntoFuture<IntoFuture: Send> + Send>() {}
    handle::<(Device, ComputeStream, Registry, Options, Error, Stats, Trace, Survey)>();
    handle::<(Tensor, TensorMut, HostTensor, HostSlice, Lease, Loan, DeviceSlice<u8>, Tuple)>();
    handle::<(
        Kernel,
        Computation,
        ComputationBuilder,
        Variable,
        Tree<Tensor>,
        HostGuard<&Tensor, u8>,
    )>();
    handle::<(Checkpoint, dlpack::ManagedTensor, cpu::strict::Strict)>();
    future::<Completion<Tensor>>();
    future::<Launch<1>>();
    future::<LaunchContext>();
};
