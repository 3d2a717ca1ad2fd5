//! The conformance suite with the generic transfer manager, so that the staging pipeline meets
//! separate, asynchronous streams on a machine with no GPU.

use tensorferry_core::PlatformId;
use tensorferry_core::transfer::GenericTransferManager;

fn main() -> std::process::ExitCode {
    tensorferry_conformance::test_main(|registry| {
        tensorferry_backend_cpu::register(registry)?;
        registry.unregister_transfer_manager(PlatformId::CPU);
        registry.register_transfer_manager(PlatformId::CPU, || GenericTransferManager)
    })
}
