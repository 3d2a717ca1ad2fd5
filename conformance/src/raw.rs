//! A tensor's bytes as they lie on the device, reached without the library's transfers.

use tensorferry_core::backend::{Allocator, HostAllocator, Span};
use tensorferry_core::{Loan, Result, Tensor, TensorMut};

fn host_span(size: u64) -> Result<Span> {
    let allocator = HostAllocator::new("raw");
    Ok(allocator.allocate(size.next_multiple_of(allocator.granularity()))?.span().part(0, size))
}

/// Reads them with one copy of the backend's.
pub(crate) async fn raw_bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let stream = tensor.device().stream();
    let loan = tensor.lend(&stream).await?;
    let Some(on_device) = loan.span() else { return Ok(Vec::new()) };
    let host = host_span(on_device.size())?;
    // SAFETY: the loan holds the tensor for this stream, and the stream keeps `host`.
    stream.with_raw(|raw| unsafe { raw.copy_to_host(on_device, &host) })?;
    stream.keep_until_done(host.clone());
    drop(loan);
    stream.sync().await?;
    // SAFETY: the copy has ended.
    Ok(unsafe { host.host_bytes()[..tensor.byte_len() as usize].to_vec() })
}

/// Writes them with one copy of the backend's.
pub(crate) async fn set_raw_bytes(tensor: &mut TensorMut, bytes: &[u8]) -> Result<()> {
    let stream = tensor.device().stream();
    let loan = tensor.lend_mut(&stream).await?;
    let Some(on_device) = loan.span() else { return Ok(()) };
    let host = host_span(on_device.size())?;
    // SAFETY: `host` is new. The rest is as in `raw_bytes`.
    unsafe {
        host.host_bytes_mut()[..bytes.len()].copy_from_slice(bytes);
        loan.with_raw(|raw| raw.copy_to_device(&host, on_device))?;
    }
    stream.keep_until_done(host);
    Ok(())
}

/// Queues a copy that the library knows nothing of.
pub(crate) fn copy_between(from: &Loan<'_>, to: &Loan<'_>) -> Result<()> {
    let Some((src, dst)) = from.span().zip(to.span()) else { return Ok(()) };
    let size = src.size().min(dst.size());
    // SAFETY: both are lent to this stream, and the second for writing.
    to.with_raw(|raw| unsafe { raw.copy_on_device(&src.part(0, size), &dst.part(0, size)) })
}
