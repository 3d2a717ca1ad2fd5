//! DLPack structures that no well-behaved producer makes. `scripts/verify_dlpack.py` has real ones.

mod support;

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::mpsc;

use support::{assert_fails, noise};
use tensorferry::dlpack::{self, ManagedTensor};
use tensorferry::{DType, Device, ErrorKind, MIB, Options, Result, Tensor};

/// `DLManagedTensorVersioned`, and then what it points at.
#[repr(C)]
struct Foreign {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    data: *mut u32,
    device: [i32; 2],
    rank: i32,
    dtype: ([u8; 2], u16),
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
    dims: [i64; 2],
    steps: [i64; 2],
    values: [u32; 6],
    deleted: mpsc::Sender<()>,
}

unsafe extern "C" fn delete(foreign: *mut Foreign) {
    // SAFETY: `import` boxed it.
    unsafe { Box::from_raw(foreign) }.deleted.send(()).unwrap();
}

fn cpu() -> Device {
    tensorferry::open(Options::new().device("cpu").budget(MIB)).wait().unwrap()
}

/// Imports `U32[2, 3]` after a change, and checks that the deleter runs exactly once.
fn import<T>(change: fn(&mut Foreign), read: fn(&Tensor) -> T) -> Result<T> {
    let (deleted, deletions) = mpsc::channel();
    let foreign = Box::leak(Box::new(Foreign {
        version: [1, 3],
        context: null_mut(),
        deleter: delete,
        flags: 0,
        data: null_mut(),
        device: [1, 0],
        rank: 2,
        dtype: ([1, 32], 1),
        shape: null_mut(),
        strides: null_mut(),
        byte_offset: 0,
        dims: [2, 3],
        steps: [3, 1],
        values: [1, 2, 3, 4, 5, 6],
        deleted,
    }));
    (foreign.data, foreign.shape) = (foreign.values.as_mut_ptr(), foreign.dims.as_mut_ptr());
    foreign.strides = foreign.steps.as_mut_ptr();
    change(foreign);
    // SAFETY: what it describes lies within it, unless the description is refused.
    let managed = unsafe { ManagedTensor::from_raw(NonNull::from(foreign).cast()) };
    let outcome = dlpack::import(managed, &cpu().stream()).wait().map(|tensor| read(&tensor));
    assert_eq!(deletions.iter().count(), 1);
    outcome
}

#[test]
fn memory_is_shared_where_it_can_be_and_else_copied() {
    let read: fn(&Tensor) -> _ =
        |tensor| (tensor.allocator_name() == "foreign", tensor.to_bytes().wait().unwrap());
    let bytes: Vec<_> = (1..=6u32).flat_map(u32::to_le_bytes).collect();
    assert_eq!(import(|_| {}, read).unwrap(), (true, bytes.clone()));
    assert_eq!(import(|f| f.strides = null_mut(), read).unwrap(), (true, bytes.clone()));
    let one_row = |f: &mut Foreign| (f.dims[0], f.steps[0], f.byte_offset) = (1, -7, 12);
    assert_eq!(import(one_row, read).unwrap(), (true, bytes[12..].to_vec()));
    assert_eq!(import(|f| f.flags = 1, read).unwrap(), (false, bytes.clone()));
    assert_eq!(import(|f| f.dtype.0[1] = 8, read).unwrap(), (false, bytes[..6].to_vec()));
    let skewed = |f: &mut Foreign| (f.dims[0], f.byte_offset) = (1, 1);
    assert_eq!(import(skewed, read).unwrap(), (false, bytes[1..13].to_vec()));
    let empty = |f: &mut Foreign| (f.dims[0], f.data) = (0, null_mut());
    assert_eq!(import(empty, read).unwrap(), (false, vec![]));
}

#[test]
fn a_strided_tensor_is_copied() {
    let read: fn(&Tensor) -> Vec<u32> = |tensor| tensor.to_vec().wait().unwrap();
    assert_eq!(import(|f| f.steps = [1, 2], read).unwrap(), [1, 3, 5, 2, 4, 6]);
    assert_eq!(import(|f| f.steps = [0, 2], read).unwrap(), [1, 3, 5, 1, 3, 5]);
    let mirrored = |f: &mut Foreign| (f.steps, f.byte_offset) = ([3, -1], 8);
    assert_eq!(import(mirrored, read).unwrap(), [3, 2, 1, 6, 5, 4]);
}

#[test]
fn four_bit_floats_come_and_go_in_pairs_as_pytorch_has_them() {
    let read: fn(&Tensor) -> _ = |tensor| {
        assert_eq!(tensor.dtype(), DType::F4);
        (tensor.shape().dims().to_vec(), tensor.to_bytes().wait().unwrap())
    };
    const PAIRS: ([u8; 2], u16) = ([17, 4], 2);
    assert_eq!(import(|f| f.dtype = PAIRS, read).unwrap(), (vec![2, 6], vec![1, 0, 0, 0, 2, 0]));
    let strided = |f: &mut Foreign| (f.dtype, f.steps) = (PAIRS, [4, 8]);
    assert_eq!(import(strided, read).unwrap(), (vec![2, 6], vec![1, 3, 5, 2, 4, 6]));
    assert_eq!(import(|f| (f.dtype, f.rank) = (PAIRS, 0), read).unwrap(), (vec![2], vec![1]));

    let device = cpu();
    for (columns, expected) in [(6, (2, 3)), (3, (1, 3))] {
        let tensor = device.alloc(DType::F4, [2, columns]).wait().unwrap();
        let raw = dlpack::export(tensor, &device.stream()).wait().unwrap().into_raw();
        // SAFETY: `Foreign` starts as the export does, which has two dimensions and is handed on once.
        unsafe {
            let foreign = raw.cast::<Foreign>().as_ptr();
            assert_eq!(((*foreign).dtype.1, *(*foreign).shape.add(1)), expected);
            drop(ManagedTensor::from_raw(raw));
        }
    }
}

#[test]
fn a_bad_description_is_refused_with_its_cause() {
    use ErrorKind::{InvalidInput, Unsupported};
    let refused = |change, kind, why| drop(assert_fails(import(change, |_| ()), kind, &[why]));
    refused(|f| f.version = [2, 0], Unsupported, "DLPack 2.0");
    refused(|f| f.device = [2, 0], Unsupported, "not on cpu:0");
    refused(|f| f.dtype.1 = 4, Unsupported, "4 lanes");
    refused(|f| f.dtype.0 = [3, 64], Unsupported, "code 3");
    refused(|f| (f.dtype.0, f.flags) = ([17, 4], 4), Unsupported, "padded");
    refused(|f| f.steps = [i64::MIN, 2], InvalidInput, "strides overflow");
    refused(|f| (f.dtype.0, f.steps) = ([17, 4], [1, 2]), InvalidInput, "split a byte");
    refused(|f| f.rank = -1, InvalidInput, "rank");
    refused(|f| f.rank = 65, InvalidInput, "rank");
    refused(|f| f.shape = null_mut(), InvalidInput, "shape is null");
    refused(|f| f.data = null_mut(), InvalidInput, "data is null");
    refused(|f| f.dims[1] = -3, InvalidInput, "negative");
    refused(|f| f.dims = [i64::MAX; 2], InvalidInput, "overflows");
    refused(|f| f.byte_offset = u64::MAX, InvalidInput, "overflows");
}

#[test]
fn every_dtype_goes_out_and_comes_back_in_both_forms() {
    let device = cpu();
    let other = cpu();
    for (&dtype, is_legacy) in DType::ALL.iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
        let bytes = noise(3 * dtype.bits(), 1);
        let tensor = device.upload_bytes(&bytes, dtype, [3, 8]).wait().unwrap();
        let mut managed =
            dlpack::export(tensor.try_into_mut().unwrap(), &device.stream()).wait().unwrap();
        if is_legacy {
            // SAFETY: each pointer is handed on once.
            managed = unsafe {
                let legacy = ManagedTensor::from_legacy_raw(managed.into_legacy_raw().unwrap());
                ManagedTensor::from_raw(legacy.into_raw())
            };
        }
        assert!(device.stats().leased > 0);
        let back = dlpack::import(managed, &other.stream()).wait().unwrap();
        assert_eq!(
            (back.dtype(), back.shape().dims(), back.to_bytes().wait().unwrap()),
            (dtype, &[3, 8][..], bytes)
        );
    }
}

#[test]
fn a_shared_export_is_read_only_and_ends_with_its_deleter() {
    let device = cpu();
    let tensor = device.upload([1u32], [1]).wait().unwrap();
    // SAFETY: nobody writes it.
    let export = || unsafe { dlpack::export_shared(&tensor, &device.stream()) }.wait().unwrap();
    assert_fails(export().into_legacy_raw(), ErrorKind::Unsupported, &["read-only"]);
    let copy = dlpack::import(export(), &device.stream()).wait().unwrap();
    assert_eq!((copy.allocator_name(), copy.to_vec::<u32>().wait().unwrap()), ("cpu", vec![1]));
    assert_eq!(device.stats().leased, 0);
}

#[test]
fn a_tensor_that_is_lent_comes_back_with_what_was_written_or_when_that_fails() {
    let device = cpu();
    let (sender, returned) = mpsc::channel();
    let lend = |tensor| {
        let sender = sender.clone();
        dlpack::export_returning(tensor, &device.stream(), move |tensor| {
            sender.send(tensor).unwrap()
        })
    };
    let tensor = device.upload([1u32, 2], [2]).wait().unwrap().try_into_mut().unwrap();
    let raw = lend(tensor).wait().unwrap().into_raw();
    assert!(returned.try_recv().is_err());
    // SAFETY: `Foreign` starts as the export does, which may be written and is handed on once.
    unsafe {
        (*raw.cast::<Foreign>().as_ptr()).data.write(7);
        drop(ManagedTensor::from_raw(raw));
    }
    drop(lend(returned.try_recv().unwrap()));
    let tensor = returned.try_recv().unwrap();
    tensor.evict().wait().unwrap();
    let _all = device.zeros(DType::U8, [MIB]).wait().unwrap().lease().wait().unwrap();
    assert_fails(lend(tensor).wait(), ErrorKind::FullNow, &["leased"]);
    let tensor = returned.try_recv().unwrap().freeze().try_into_mut().unwrap();
    assert_eq!(tensor.to_vec::<u32>().wait().unwrap(), [7, 2]);
}
