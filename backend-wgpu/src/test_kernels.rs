use tensorferry_core::Kernel;

use crate::Source;

/// The kernels that the conformance suite asks for.
pub fn test_kernels() -> Vec<Kernel> {
    const CODE: &str = include_str!("shaders/conformance.wgsl");
    const BROKEN: &str = "@compute @workgroup_size(1) fn broken() { no_such_name(); }";
    let sources = [
        ("axpy", CODE, "axpy"),
        ("add", CODE, "add"),
        ("add_from_source", CODE, "add"),
        ("slow_copy", CODE, "slow_copy"),
        ("broken", BROKEN, "broken"),
    ];
    sources.map(|(name, code, entry)| Kernel::new(name).with(Source::new(code, entry))).into()
}
