use tensorferry_core::Kernel;

use crate::Source;

/// The kernels that the conformance suite asks for. All but two are PTX, and need no NVRTC.
///
/// # Safety
///
/// Whoever launches them keeps their counts within their tensors, as the suite does.
pub unsafe fn test_kernels() -> Vec<Kernel> {
    const PTX: &str = include_str!("../kernels/conformance.ptx");
    const C: &str = include_str!("../kernels/conformance.cu");
    // SAFETY: the caller's promise.
    unsafe {
        let shipped = ["axpy", "add", "slow_copy", "sum_tuple"]
            .map(|name| (name, Source::ptx(PTX, name, 64)));
        let compiled = [
            ("add_from_source", Source::c(C, "add", 64)),
            (
                "broken",
                Source::c(
                    r#"extern "C" __global__ void broken() { no_such_name(); }"#,
                    "broken",
                    1,
                ),
            ),
        ];
        shipped
            .into_iter()
            .chain(compiled)
            .map(|(name, source)| Kernel::new(name).with(source))
            .collect()
    }
}
