//! How bytes cross the link.
//!
//! A transfer advances in batches. Each batch runs inside one poll, with the device's range held
//! still, and every thread that works on it is joined before it returns. Between batches a
//! transfer holds nothing that others could be left waiting for.

mod batch;
mod download;
mod filling;
mod joined;
mod link;
mod manager;
mod packed;
mod room;
mod source;
mod staging;
mod stores;
mod streaming_copy;
mod target;
mod thread_pool;
mod upload;

pub(crate) use batch::Stall;
pub use download::Download;
pub(crate) use download::DownloadProgress;
pub(crate) use joined::Joined;
pub(crate) use link::{Link, LinkOptions};
pub use manager::{GenericTransferManager, TransferManager};
pub(crate) use packed::{Packed, Unpacked};
use room::Room;
pub use source::ReadAt;
pub(crate) use source::{Input, LongRuns};
pub(crate) use streaming_copy::stream_runs;
pub(crate) use target::Target;
pub use upload::Upload;
pub(crate) use upload::UploadProgress;
