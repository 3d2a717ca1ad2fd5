//! The conformance suite, on every device of this backend.

use tensorferry_backend_cuda::{register, test_kernels};

fn main() -> std::process::ExitCode {
    // SAFETY: only the suite gets the kernels.
    tensorferry_conformance::test_main(register, unsafe { test_kernels() })
}
