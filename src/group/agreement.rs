//! How the ranks of a call come to know the same: what it moves, and whether it has worked.
//!
//! NCCL moves wrong bytes if the ranks' sizes differ, and also if one of them aborts. So each call
//! begins with an exchange of notes, and ends with one.

use prost::Message as _;
use tensorferry_backend_cuda::nccl::Call;

use super::channel::Channel;
use super::message::Description;
use crate::{DType, Device, Error, ErrorKind, Loan, MIB, Result, Tensor, crc32c};

/// What every rank sends first. Most notes fit.
const SLOT: usize = 192;
/// A note's length, its checksum, and the rank's largest piece.
const FRAME: usize = 12;
/// Large enough that a call's fixed cost is a few percent of it on NVLink.
const LARGEST_PIECE: u64 = 256 * MIB;
/// Pieces start at multiples of this, which is whole elements of every dtype, and aligned for NCCL.
pub(super) const PIECE_ALIGNMENT: u64 = 48;

/// Who takes part in a call.
#[derive(Clone, Copy)]
pub(super) enum Peers {
    With(u32),
    All,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Note {
    #[prost(string, tag = "1")]
    call: String,
    #[prost(string, optional, tag = "2")]
    error: Option<String>,
    #[prost(message, optional, tag = "3")]
    description: Option<Description>,
    /// Tells it from an old one, which a rank that aborts may pass on in its place.
    #[prost(uint64, tag = "4")]
    serial: u64,
}

pub(super) struct Terms {
    /// The most bytes that one of NCCL's calls may need on any of the devices.
    pub piece: u64,
    /// Those of all ranks, or that of the other one.
    pub descriptions: Vec<Option<Description>>,
}

impl Channel {
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Fails on every one of the peers if they make different calls, or if one has an error. The
    /// channel stays usable then.
    pub fn begin(
        &self,
        peers: Peers,
        call: &str,
        own: Result<Option<Description>>,
    ) -> Result<Terms> {
        let error = own.as_ref().err().map(Error::to_string);
        let peer = if let Peers::With(peer) = peers { Some(peer) } else { None };
        let serial = self.next_serial(peer);
        let note =
            Note { call: call.into(), error, serial, description: own.clone().unwrap_or_default() };
        let (piece, notes) = self.exchange(peers, &note).map_err(|error| self.fail(error))?;
        own?;
        for (index, note) in (0..).zip(&notes) {
            let rank = peer.unwrap_or(index);
            if let Some(error) = &note.error {
                return Err(Error::new(ErrorKind::Io, format!("rank {rank} failed: {error}")));
            } else if note.call != call {
                let message = format!(
                    "the ranks disagree: rank {} makes {call}, and rank {rank} {}",
                    self.rank, note.call
                );
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        }
        Ok(Terms { piece, descriptions: notes.into_iter().map(|note| note.description).collect() })
    }

    /// Waits for the bytes that are on their way, and fails on every rank if `own` is an error on one.
    pub fn confirm<T>(&self, peers: Peers, own: Result<T>) -> Result<T> {
        // A note that was queued behind them would still leave after an abort.
        self.drain()?;
        self.begin(peers, "", own.as_ref().map(|_| None).map_err(Error::clone))?;
        own
    }

    fn exchange(&self, peers: Peers, note: &Note) -> Result<(u64, Vec<Note>)> {
        let budget = self.device().stats().budget;
        let own_piece = budget.map_or(u64::MAX, |budget| budget / 8).min(LARGEST_PIECE);
        let serial = note.serial;
        let note = note.encode_to_vec();
        let frame = [note.len() as u32, crc32c(&note), own_piece as u32].map(u32::to_le_bytes);
        let own = [frame.as_flattened(), &note].concat();

        let mut all = self.send_recv(peers, &own, SLOT)?;
        let field = |bytes: &[u8], at: usize| u32::from_le_bytes(bytes.as_chunks().0[at]) as usize;
        let framed = || all.iter().chain([&own]);
        let longest = FRAME + framed().map(|bytes| field(bytes, 0)).max().unwrap_or(0);
        let piece = framed().map(|bytes| field(bytes, 2)).min().unwrap_or(0);
        let slot = (piece / all.len()).max(SLOT);
        for start in (SLOT..longest).step_by(slot) {
            let rest = own.get(start..).unwrap_or_default();
            let more = self.send_recv(peers, rest, slot.min(longest - start))?;
            all.iter_mut().zip(more).for_each(|(bytes, more)| bytes.extend(more));
        }
        let decode = |bytes: &Vec<u8>| {
            let note = &bytes[FRAME..][..field(bytes, 0)];
            let note = Note::decode(note).ok().filter(|_| crc32c(note) as usize == field(bytes, 1));
            note.filter(|note| note.serial == serial).ok_or_else(|| {
                Error::new(ErrorKind::Unavailable, "another rank has broken off, or is out of step")
            })
        };
        Ok((aligned_down(piece as u64), all.iter().map(decode).collect::<Result<_>>()?))
    }

    /// Gives `own`, cut or padded to `len`, and takes as much from each of the peers.
    fn send_recv(&self, peers: Peers, own: &[u8], len: usize) -> Result<Vec<Vec<u8>>> {
        let mut own = own[..len.min(own.len())].to_vec();
        own.resize(len, 0);
        let own = self.device().upload(own, [len as u64]).wait()?;
        let all = self.gather(peers, &own)?.to_bytes().wait();
        self.check()?;
        Ok(all?.chunks(len).map(Vec::from).collect())
    }

    /// Queues the exchange of `own` for the same of each of the peers, which the result has in a row.
    pub fn gather(&self, peers: Peers, own: &Tensor) -> Result<Tensor> {
        let len = own.byte_len();
        let count = if let Peers::All = peers { self.size } else { 1 };
        let mut all = self.device().alloc(DType::U8, [u64::from(count) * len]).wait()?;
        {
            let source = own.lend(&self.stream).wait()?;
            let target = all.lend_mut(&self.stream).wait()?;
            let [from, to] = [&source, &target].map(address);
            let call = match peers {
                Peers::With(peer) => Call::SendRecv { peer, from, to },
                Peers::All => Call::AllGather { from, to },
            };
            // SAFETY: both are lent, and have these sizes.
            unsafe { self.queue(call, len) }?;
        }
        Ok(all.freeze())
    }
}

pub(super) fn address(loan: &Loan<'_>) -> u64 {
    loan.address().expect("it is on a CUDA device, and not empty")
}

/// At least one.
pub(super) fn aligned_down(bytes: u64) -> u64 {
    (bytes / PIECE_ALIGNMENT).max(1) * PIECE_ALIGNMENT
}
