//! Runs `kernels/pieces.cu`.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use tensorferry_core::backend::{Piece, Span};
use tensorferry_core::{Direction, KIB, Result};

use super::built_in::{self, BuiltIn, THREADS};
use super::context::Context;
use super::driver::call;
use super::memory::Pinned;

const PTX: &str = concat!(include_str!("../../kernels/pieces.ptx"), "\0");
/// As many as 4 KiB of kernel arguments hold.
const MAX_PIECES: usize = 200;
/// Fewer pieces, or a larger one, go as fast by DMA.
const LEAST_PIECES: usize = 4;
const LARGEST_PIECE: u64 = 512 * KIB;
const MAX_SHARES: u64 = 16;

#[repr(C)]
struct List {
    from: [u64; MAX_PIECES],
    to: [u64; MAX_PIECES],
    vectors: [u32; MAX_PIECES],
}

pub(crate) struct PieceCopier(BuiltIn);

impl PieceCopier {
    pub fn new(context: Arc<Context>) -> Self {
        Self(BuiltIn::new(context, PTX))
    }

    /// Queues the pieces that suit the kernel, and returns the others.
    ///
    /// # Safety
    ///
    /// As for `Stream::scatter` or `Stream::gather`, and the context is current.
    pub unsafe fn queue<'a>(
        &self,
        stream: CUstream,
        pieces: &'a [Piece],
        direction: Direction,
    ) -> Result<Vec<&'a Piece>> {
        let mut mapping = Mapping::default();
        let mut small = Vec::new();
        let mut others = Vec::new();
        // DMAs need no kernel, so they also stand in for one that does not load.
        let function = (pieces.len() >= LEAST_PIECES).then(|| self.0.function(c"copy_pieces").ok());
        let Some(function) = function.flatten() else { return Ok(pieces.iter().collect()) };
        for piece in pieces {
            let is_small = piece.host.size() <= LARGEST_PIECE;
            match is_small.then(|| mapping.address_of(&piece.host)).flatten() {
                Some(host) => small.push((host, &piece.device)),
                None => others.push(piece),
            }
        }
        for pieces in small.chunks(MAX_PIECES) {
            let mut list = List { from: [0; _], to: [0; _], vectors: [0; _] };
            for (index, &(host, device)) in pieces.iter().enumerate() {
                (list.from[index], list.to[index]) = match direction {
                    Direction::HostToDevice => (host, device.address()),
                    _ => (device.address(), host),
                };
                list.vectors[index] = (device.size() / Piece::ALIGNMENT) as u32;
            }
            let most = list.vectors.iter().copied().max().map_or(1, u64::from);
            let mut shares = most.div_ceil(THREADS).min(MAX_SHARES) as u32;
            let blocks = pieces.len() as u64 * u64::from(shares);
            let mut arguments: [*mut c_void; 2] =
                [(&raw mut list).cast(), (&raw mut shares).cast()];
            // SAFETY: the arguments match the kernel, which copies exactly the pieces.
            unsafe { built_in::launch(function, blocks, stream, &mut arguments) }?;
        }
        Ok(others)
    }
}

/// The last host region that was asked for, and where kernels see it.
#[derive(Default)]
struct Mapping(Option<(u64, Option<u64>)>);

impl Mapping {
    /// `None` for memory that this backend has not pinned.
    fn address_of(&mut self, span: &Span) -> Option<u64> {
        span.region().owner::<Pinned>()?;
        let region = span.address() - span.offset();
        if self.0.is_none_or(|(known, _)| known != region) {
            let start = span.region().span().host_pointer()?.cast();
            let mut mapped = 0;
            // SAFETY: `mapped` outlives the call, which only looks the address up.
            let found = unsafe { call!(cuMemHostGetDevicePointer_v2(&mut mapped, start, 0)) };
            self.0 = Some((region, found.ok().map(|()| mapped)));
        }
        Some(self.0?.1? + span.offset())
    }
}
