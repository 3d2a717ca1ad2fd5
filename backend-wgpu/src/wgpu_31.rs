//! Working beside an application's own wgpu 31 code.
//!
//! A wgpu device has one queue, so order is automatic for work that is *submitted* while a
//! [`Loan`] lasts. Work that is only recorded by then is not covered.

use std::sync::Arc;

use tensorferry_core::backend::{BoxFuture, COPY_ALIGNMENT, Executor, Platform};
use tensorferry_core::{
    Completion, DType, Device, DeviceInfo, Error, ErrorKind, IntoShape, Loan, Options, PlatformId,
    Registry, Result, Tensor,
};
use wgpu::BufferUsages;

use crate::context::Context;
use crate::{WgpuExecutor, adapters, context_of, memory};

/// Opens a device on the application's wgpu device and its queue. The device that `options` choose
/// is ignored.
///
/// The application's error handler and device-lost callback stay as they are, and never hear of the
/// library's errors. Its limits bound the library too, and must allow compute shaders.
///
/// The library polls the device, so the application's `map_async` and `on_submitted_work_done`
/// callbacks may run within the library's calls. They may drop tensors and loans while the [`Device`] has
/// another handle, and must make no other call into it. A wgpu error that one causes just then can
/// fail an operation of the library's, in place of reaching the application's handler.
pub fn open(
    device: &wgpu::Device,
    queue: &wgpu::Queue,
    options: Options,
) -> Completion<'static, Device> {
    let context = Context::shared(device.clone(), queue.clone());
    let mut registry = Registry::new();
    Completion::new(async move {
        // Limits do not tell: a GL 3.3 device has nonzero ones, and no compute shaders.
        let source = wgpu::ShaderSource::Wgsl("@compute @workgroup_size(1) fn main() {}".into());
        context.catching(|| Ok(context.pipeline(source, None, None, Default::default()))).map_err(
            |error| {
                Error::new(
                    ErrorKind::Unsupported,
                    format!("the wgpu device runs no compute shaders: {error}"),
                )
            },
        )?;
        crate::register_with(&mut registry, Shared(context))?;
        registry.open(options.device(PlatformId::WGPU)).await
    })
}

struct Shared(Arc<Context>);

impl Platform for Shared {
    fn id(&self) -> PlatformId {
        PlatformId::WGPU
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        Box::pin(async { Ok(vec![adapters::describe(0, &self.0.device.adapter_info())]) })
    }

    fn open(&self, _ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        Box::pin(async { Ok(Arc::new(WgpuExecutor(self.0.clone())) as _) })
    }
}

/// The wgpu device and queue behind a device, whoever made them.
///
/// From then on each launch is a submission of its own, so that it precedes whatever you submit next.
pub fn device_and_queue(device: &Device) -> Result<(wgpu::Device, wgpu::Queue)> {
    let context = context_of(device.executor())?;
    context.stop_batching();
    Ok((context.device.clone(), context.queue.clone()))
}

/// A lent tensor's bytes, padded to 4, at the start of a buffer that holds no other tensor.
///
/// It can be bound as storage, uniforms, vertices or indices, and copied from and to. Keep it no
/// longer than the loan, and write it only if that [is writable](Loan::is_writable). An empty tensor
/// has no buffer, which is an error.
pub fn buffer<'a>(loan: &'a Loan<'_>) -> Result<wgpu::BufferSlice<'a>> {
    let span = loan.span().ok_or_else(|| invalid("an empty tensor has no buffer".into()))?;
    Ok(memory::device_buffer_of(span)?.slice(span.offset()..span.offset() + span.size()))
}

/// Makes a tensor of the first bytes of `buffer`, with no copy. It is outside the budget, and is
/// never evicted.
///
/// The buffer is of the same wgpu device, is not mapped, and has the usages `STORAGE`, `COPY_SRC` and
/// `COPY_DST`. The tensor's value is what the work that is submitted so far leaves there. Afterwards,
/// write the buffer only through a [`Loan`].
pub fn adopt(
    device: &Device,
    buffer: &wgpu::Buffer,
    dtype: DType,
    shape: impl IntoShape,
) -> Result<Tensor> {
    let context = context_of(device.executor())?;
    let lacking =
        (BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST) - buffer.usage();
    if !lacking.is_empty() {
        return Err(invalid(format!("a buffer to adopt also needs {lacking:?}")));
    }
    // Using it shows whether it is this device's, alive and unmapped.
    let try_out = || {
        let mut encoder = context.device.create_command_encoder(&Default::default());
        let scratch = memory::create_buffer(&context, COPY_ALIGNMENT, BufferUsages::COPY_DST);
        encoder.copy_buffer_to_buffer(buffer, 0, &scratch, 0, COPY_ALIGNMENT.min(buffer.size()));
        context.submit(encoder).map(drop)
    };
    context.catching(try_out).map_err(|error| match error.kind() {
        ErrorKind::Backend => invalid(format!("the buffer cannot be adopted: {error}")),
        _ => error,
    })?;
    // SAFETY: the streams find the buffer behind the region. Whatever else is done to it, wgpu
    // lets no work leave it, and the host reads only copies.
    unsafe { device.stream().adopt(memory::foreign_region(context, buffer.clone()), dtype, shape) }
}

fn invalid(why: String) -> Error {
    Error::new(ErrorKind::InvalidInput, why)
}
