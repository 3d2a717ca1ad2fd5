//! The work of each operation, on host memory.
//!
//! # Safety
//!
//! For each function: the host can address the spans, and nothing accesses them in conflict while
//! the job runs.

use tensorferry_core::__private::pack;
use tensorferry_core::backend::{Argument, Span, StridedCopy, run_user_code};
use tensorferry_core::{MaybeSend, Result, crc32c};

use crate::Source;

pub(crate) trait Job: FnOnce() -> Result<()> + MaybeSend {}
impl<F: FnOnce() -> Result<()> + MaybeSend> Job for F {}

pub(crate) fn infallible(work: impl FnOnce() + MaybeSend + 'static) -> Box<dyn Job> {
    Box::new(|| {
        work();
        Ok(())
    })
}

/// Copies each first span to its second.
pub(crate) unsafe fn copy(pairs: Vec<(Span, Span)>) -> Box<dyn Job> {
    infallible(move || {
        for (src, dst) in &pairs {
            // SAFETY: the caller's promise.
            unsafe { dst.host_bytes_mut().copy_from_slice(src.host_bytes()) };
        }
    })
}

pub(crate) unsafe fn copy_strided(src: Span, dst: Span, copy: StridedCopy) -> Box<dyn Job> {
    // SAFETY: the caller's promise.
    infallible(move || unsafe { copy.run_on_host(src.host_bytes(), dst.host_bytes_mut()) })
}

pub(crate) unsafe fn zero(dst: Span) -> Box<dyn Job> {
    // SAFETY: the caller's promise.
    infallible(move || unsafe { dst.host_bytes_mut() }.fill(0))
}

pub(crate) unsafe fn checksum(src: Span, dst: Span) -> Box<dyn Job> {
    // SAFETY: the caller's promise.
    infallible(move || unsafe {
        dst.host_bytes_mut().copy_from_slice(&crc32c(src.host_bytes()).to_le_bytes());
    })
}

pub(crate) unsafe fn launch(
    source: Source,
    grid: [u32; 3],
    arguments: Vec<Argument>,
) -> Box<dyn Job> {
    // SAFETY: the caller's promise.
    Box::new(move || run_user_code("a kernel", move || unsafe { source.run(grid, &arguments) }))
}

pub(crate) unsafe fn codec(job: pack::Job) -> Box<dyn Job> {
    // SAFETY: the caller's promise.
    infallible(move || unsafe { job.run_on_host() })
}
