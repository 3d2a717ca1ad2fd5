//! The conformance suite with the generic transfer manager, so that the staging pipeline meets
//! separate, asynchronous streams on a machine with no GPU.

use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{PlatformId, Registry};

fn main() -> std::process::ExitCode {
    let register = |registry: &mut Registry| {
        tensorferry_backend_cpu::register(registry)?;
        registry.unregister_transfer_manager(PlatformId::CPU);
        registry.register_transfer_manager(PlatformId::CPU, || GenericTransferManager)
    };
    tensorferry_conformance::test_main(register, tensorferry_backend_cpu::test_kernels())
}
