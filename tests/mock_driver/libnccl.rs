//! A stand-in for NCCL, over the mock driver's memory. Ranks are processes, and each message is a file
//! in the folder `MOCK_NCCL`. A call goes on whenever its communicator is asked for its state.
//!
//! It aborts on ranks whose sizes differ, where NCCL would move wrong bytes.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

const IN_PROGRESS: u32 = 7;

#[repr(C)]
struct UniqueId([u8; 128]);

struct Communicator {
    name: String,
    rank: i32,
    size: i32,
    /// How many messages of each kind there have been, from each rank to each.
    counts: BTreeMap<(&'static str, i32, i32), u32>,
    awaited: Vec<(PathBuf, *mut u8, usize)>,
}

impl Communicator {
    unsafe fn join(name: String, rank: i32, size: i32) -> *mut Self {
        let mut made = Self { name, rank, size, counts: BTreeMap::new(), awaited: Vec::new() };
        made.all_gather(std::ptr::dangling(), std::ptr::dangling_mut(), 0);
        Box::into_raw(Box::new(made))
    }

    fn next(&mut self, kind: &'static str, from: i32, to: i32) -> PathBuf {
        let count = self.counts.entry((kind, from, to)).or_default();
        *count += 1;
        let folder = PathBuf::from(std::env::var_os("MOCK_NCCL").unwrap());
        folder.join(format!("{}-{kind}-{from}-{to}-{count}", self.name))
    }

    unsafe fn send(&mut self, kind: &'static str, to: i32, from: *const u8, len: usize) {
        let path = self.next(kind, self.rank, to);
        fs::write(path.with_extension("part"), std::slice::from_raw_parts(from, len)).unwrap();
        fs::rename(path.with_extension("part"), path).unwrap();
    }

    fn recv(&mut self, kind: &'static str, from: i32, to: *mut u8, len: usize) {
        let path = self.next(kind, from, self.rank);
        self.awaited.push((path, to, len));
    }

    unsafe fn all_gather(&mut self, from: *const u8, to: *mut u8, len: usize) {
        let rank = self.rank;
        to.add(rank as usize * len).copy_from(from, len);
        for peer in (0..self.size).filter(|&peer| peer != rank) {
            self.send("all", peer, from, len);
            self.recv("all", peer, to.add(peer as usize * len), len);
        }
    }
}

macro_rules! export {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let () = $body;
            0
        }
    )*};
}

export! {
    ncclGetUniqueId(id: *mut [u32; 32]) { *id = [std::process::id(); 32] }
    ncclCommInitRankConfig(made: *mut *mut Communicator, size: i32, id: UniqueId, rank: i32) {
        *made = Communicator::join(format!("{:?}", &id.0[..4]), rank, size);
    }
    ncclCommInitRank(made: *mut *mut Communicator, size: i32, id: UniqueId, rank: i32) {
        ncclCommInitRankConfig(made, size, id, rank);
    }
    ncclCommSplit(of: &Communicator, _color: i32, _key: i32, made: *mut *mut Communicator) {
        *made = Communicator::join(format!("{}-split", of.name), of.rank, of.size);
    }
    ncclCommCount(of: &Communicator, size: *mut i32) { *size = of.size }
    ncclCommUserRank(of: &Communicator, rank: *mut i32) { *rank = of.rank }
    ncclCommCuDevice(_of: usize, card: *mut i32) { *card = 0 }
    ncclCommFinalize() {}
    ncclCommAbort(of: *mut Communicator) { drop(Box::from_raw(of)) }
    ncclGroupStart() {}
    ncclGroupEnd() {}
    ncclCommGetAsyncError(of: &mut Communicator, state: *mut u32) {
        of.awaited.retain(|(path, to, len)| {
            let Ok(bytes) = fs::read(path) else { return true };
            assert_eq!(bytes.len(), *len, "the ranks' sizes differ");
            to.copy_from(bytes.as_ptr(), *len);
            fs::remove_file(path).unwrap();
            false
        });
        *state = if of.awaited.is_empty() { 0 } else { IN_PROGRESS };
    }
    ncclSend(from: *const u8, len: usize, _type: i32, peer: i32, of: &mut Communicator) {
        of.send("pair", peer, from, len);
    }
    ncclRecv(to: *mut u8, len: usize, _type: i32, peer: i32, of: &mut Communicator) {
        of.recv("pair", peer, to, len);
    }
    ncclBroadcast(from: *const u8, to: *mut u8, len: usize, _type: i32, root: i32, of: &mut Communicator) {
        if of.rank == root {
            (0..of.size).filter(|&peer| peer != root).for_each(|peer| of.send("all", peer, from, len));
        } else {
            of.recv("all", root, to, len);
        }
    }
    ncclAllGather(from: *const u8, to: *mut u8, len: usize, _type: i32, of: &mut Communicator) {
        of.all_gather(from, to, len);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString() -> *const std::ffi::c_char {
    c"mock".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const std::ffi::c_char {
    c"".as_ptr()
}
