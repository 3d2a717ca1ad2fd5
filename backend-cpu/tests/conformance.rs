//! The conformance suite, on every device of this backend.

fn main() -> std::process::ExitCode {
    tensorferry_conformance::test_main(tensorferry_backend_cpu::register)
}
