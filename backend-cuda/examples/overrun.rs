//! Plants a fault for a memory checker to find: a kernel that writes one element past its tensor.
//!
//! Run it only as `compute-sanitizer --tool memcheck overrun`, which must report the write.

use tensorferry_backend_cuda::{Source, register};
use tensorferry_core::{DType, Kernel, Options, Registry, Result};

fn main() -> Result<()> {
    let mut registry = Registry::new();
    register(&mut registry)?;
    let device = registry.open(Options::new().pooling(false)).wait()?;
    // SAFETY: this is not safe, on purpose. The write lands in the driver's padding of the allocation.
    let add = Kernel::new("add")
        .with(unsafe { Source::ptx(include_str!("../kernels/conformance.ptx"), "add", 64) });
    let mut tensor = device.zeros(DType::U32, [100]).wait()?;
    device.launch(&add).donate(&mut tensor).scalar(1u32).scalar(101u32).wait()?;
    device.sync_all().wait()
}
