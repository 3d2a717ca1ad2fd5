use super::{Download, Upload};
use crate::error::Result;
use crate::portable::{MaybeSend, MaybeSync};

/// How bytes reach one platform's devices. One manager serves all of them, so it holds no device
/// state: each call brings the device's staging, and a range that is already held still.
///
/// A call advances its transfer by one batch, and is made again until the transfer is done. A batch
/// that fails ends the transfer, whatever the call returns.
pub trait TransferManager: MaybeSend + MaybeSync + 'static {
    /// Advances a copy from ordinary memory, or from a [`ReadAt`](super::ReadAt), to the device.
    fn upload(&self, upload: Upload<'_>) -> Result<()> {
        upload.through_staging()
    }

    /// Advances a copy from the device to ordinary memory.
    fn download(&self, download: Download<'_, '_>) -> Result<()> {
        download.through_staging()
    }

    /// How an address stands in a tuple's index table.
    fn encode_address(&self, address: u64) -> [u8; 8] {
        address.to_le_bytes()
    }

    /// The address that an entry of an index table stands for.
    fn decode_address(&self, entry: [u8; 8]) -> u64 {
        u64::from_le_bytes(entry)
    }
}

/// The manager that suits any platform: everything goes through staging.
#[derive(Clone, Copy, Debug, Default)]
pub struct GenericTransferManager;

impl TransferManager for GenericTransferManager {}
