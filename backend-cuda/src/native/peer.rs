//! Lets one card reach another's memory. Without that, the driver stages a copy through the host.

use tensorferry_core::Result;
use tensorferry_core::backend::Span;

use super::api::{self, Status};
use super::context::Context;
use super::driver::{self, call};
use super::mapping::Space;

const ALREADY_ENABLED: Status = 704;

/// Gives `peer` access to `span`, which is memory of `owner`, where the hardware allows that.
pub(crate) fn grant(owner: &Context, span: &Span, peer: &Context) {
    if let Err(error) = try_to_grant(owner, span, peer) {
        log::debug!("a copy between two cards goes through the host: {error}");
    }
}

fn try_to_grant(owner: &Context, span: &Span, peer: &Context) -> Result<()> {
    if owner.card.0 == peer.card.0 {
        return Ok(());
    }
    let mut can_access = 0;
    // SAFETY: `can_access` outlives the call.
    unsafe { call!(cuDeviceCanAccessPeer(&mut can_access, peer.card.0, owner.card.0)) }?;
    match span.region().owner::<Space>() {
        _ if can_access == 0 => Ok(()),
        // Access between contexts does not cover mapped memory.
        Some(space) => space.grant(span, peer.card),
        // SAFETY: both contexts are alive.
        None => peer.enter(|| match unsafe { api::cuCtxEnablePeerAccess(owner.raw.0, 0) } {
            ALREADY_ENABLED => Ok(()),
            status => driver::check("cuCtxEnablePeerAccess", status),
        }),
    }
}
