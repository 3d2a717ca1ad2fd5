//! Moves a message from one rank to another, or to all.
//!
//! Every rank cuts a tensor into the same pieces, wherever it has it. One that fails goes on with
//! scratch memory, so that the others hear of the cause at the end, and do not wait for the timeout.

use std::ops::Range;

use tensorferry_backend_cuda::nccl::Call;
use tensorferry_core::__private::{as_bytes, copy_bytes, is_on_device, reserve};

use super::Message;
use super::agreement::{Peers, address};
use super::channel::Channel;
use crate::{Completion, DType, Error, ErrorKind, Loan, MIB, Result, Shape, Tensor, TensorMut};

/// What passes through the host at a time, on its way to a tensor that is off the device.
const HOST_PIECE: u64 = 32 * MIB;

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub from: u32,
    /// Without one, it goes to all.
    pub to: Option<u32>,
}

impl Channel {
    /// The sender gives a message, and gets it back.
    pub fn relay(&self, route: Route, message: Option<Message>) -> Result<Message> {
        let Route { from, to } = route;
        let (peers, call) = match to {
            Some(to) => {
                let peer = if from == self.rank { to } else { from };
                (Peers::With(peer), format!("a send from {from} to {to}"))
            }
            None => (Peers::All, format!("a broadcast from {from}")),
        };
        let invalid = |why: String| Err(Error::new(ErrorKind::InvalidInput, why));
        let own = match &message {
            _ if from >= self.size => invalid(format!("{} ranks have no rank {from}", self.size)),
            Some(message) if from == self.rank => message.describe(self.device()).map(Some),
            None if from != self.rank => Ok(None),
            _ => invalid(format!("in {call}, that rank gives a message, and no other does")),
        };
        let terms = self.begin(peers, &call, own)?;
        let moved = match message {
            Some(message) => self.give(route, message, terms.piece),
            None => {
                let description = terms.descriptions.into_iter().flatten().next();
                let blank = description.unwrap_or_default().blank(self.device());
                blank.and_then(|blank| self.take(route, blank, terms.piece))
            }
        };
        self.confirm(peers, moved.map_err(|error| self.fail(error))?)
    }

    /// The outer error leaves the ranks out of step.
    fn give(&self, route: Route, message: Message, piece: u64) -> Result<Result<Message>> {
        let mut outcome = Ok(());
        for tensor in message.live() {
            let bytes = as_bytes(tensor)?;
            for range in pieces(tensor.byte_len(), piece) {
                let len = range.end - range.start;
                let lend = |()| bytes.view_rows(range)?.lend(&self.stream).wait();
                match outcome.clone().and_then(lend) {
                    Ok(loan) => self.queue_piece(route, &loan, 0..len)?,
                    Err(error) => {
                        outcome = Err(error);
                        self.queue_scratch(route, len)?;
                    }
                }
            }
        }
        // A loan begins even if the tensor's writer is going to fail.
        let written = |()| message.live().try_for_each(|tensor| tensor.ready().wait());
        Ok(outcome.and_then(written).map(|()| message))
    }

    fn take(&self, route: Route, blank: Message, piece: u64) -> Result<Result<Message>> {
        let mut taken = Ok(Vec::new());
        let mut buffer = Vec::new();
        for like in blank.live() {
            let reserved = taken.as_ref().map_err(Error::clone);
            let mut target = reserved.and_then(|_| self.reserve(like.dtype(), like.shape()));
            for range in pieces(like.byte_len(), piece) {
                let in_place = target.as_mut().ok().filter(|target| is_on_device(target));
                if let Some(Ok(loan)) = in_place.map(|it| it.lend_mut(&self.stream).wait()) {
                    self.queue_piece(route, &loan, range)?;
                    continue;
                }
                let scratch = self.queue_scratch(route, range.end - range.start)?;
                target = target.and_then(|mut target| {
                    place(&scratch, &mut target, range.start, &mut buffer).map(|()| target)
                });
            }
            taken = taken.and_then(|mut taken| {
                taken.push(target?.freeze());
                Ok(taken)
            });
        }
        Ok(taken.map(|taken| blank.with_live(&mut taken.into_iter())))
    }

    /// A tensor to receive, placed as a load would place it.
    pub fn reserve(&self, dtype: DType, shape: &Shape) -> Result<TensorMut> {
        Completion::new(reserve(self.device(), dtype, shape)).wait()
    }

    fn queue_scratch(&self, route: Route, len: u64) -> Result<Tensor> {
        let mut scratch = self.device().alloc(DType::U8, [len]).wait()?;
        self.queue_piece(route, &scratch.lend_mut(&self.stream).wait()?, 0..len)?;
        Ok(scratch.freeze())
    }

    fn queue_piece(&self, route: Route, loan: &Loan<'_>, range: Range<u64>) -> Result<()> {
        let is_sender = route.from == self.rank;
        assert!(range.end <= loan.byte_len() && (is_sender || loan.is_writable()));
        let data = address(loan) + range.start;
        let call = match route.to {
            None => Call::Broadcast { root: route.from, data },
            Some(peer) if is_sender => Call::Send { peer, from: data },
            Some(_) => Call::Recv { peer: route.from, to: data },
        };
        // SAFETY: the range is lent, and for writing if it is written.
        unsafe { self.queue(call, range.end - range.start) }
    }
}

fn pieces(len: u64, piece: u64) -> impl Iterator<Item = Range<u64>> {
    (0..len).step_by(piece as usize).map(move |start| start..len.min(start + piece))
}

/// Copies `bytes` to `offset` in `target`, which stays in its tier.
pub(super) fn place(
    bytes: &Tensor,
    target: &mut TensorMut,
    offset: u64,
    buffer: &mut Vec<u8>,
) -> Result<()> {
    if is_on_device(target) {
        return copy_bytes(bytes, target, offset).wait();
    }
    for range in pieces(bytes.byte_len(), HOST_PIECE) {
        let len = (range.end - range.start) as usize;
        buffer.resize(len.max(buffer.len()), 0);
        bytes.read_bytes(range.start, &mut buffer[..len]).wait()?;
        target.write_bytes(offset + range.start, &buffer[..len]).wait()?;
    }
    Ok(())
}
