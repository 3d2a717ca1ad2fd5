//! The conformance suite, on every device of this backend.

use tensorferry_backend_cpu::{register, test_kernels};

fn main() -> std::process::ExitCode {
    tensorferry_conformance::test_main(register, test_kernels())
}
