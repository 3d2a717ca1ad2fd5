//! The user's closures and callbacks panic, or call back into the library. Nothing is wedged.

mod support;

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use support::{assert_fails, ending, kernel, plain_devices};
use tensorferry_backend_cpu::Source as Closure;
use tensorferry_backend_cpu::strict::{Strict, StrictOptions};
use tensorferry_core::backend::{
    Allocator, AllocatorAdapter, ApplicationAllocator, HostAllocator, MemoryKind, Region,
};
use tensorferry_core::transfer::{TransferManager, Upload};
use tensorferry_core::{
    DType, Device, ErrorKind, Kernel, MIB, Options, PlatformId, ReadAt, Registry, Result, Tensor,
};

const BUDGET: u64 = 8 * MIB;

/// Runs `misuse` on plain and strict devices, and then shows that all of the device is still usable.
fn survives(misuse: fn(&Device)) {
    ending(move || {
        let card = Strict::new(StrictOptions::new());
        let options = Options::new().budget(BUDGET);
        for device in
            plain_devices(&options).into_iter().chain([card.open(options).wait().unwrap()])
        {
            misuse(&device);
            assert_works(&device);
        }
        card.finish().unwrap();
    });
}

fn assert_works(device: &Device) {
    drop(device.sync_all().wait());
    let count = (BUDGET / 8) as u32;
    let slow = kernel("slow_copy");
    let x = device.upload(vec![3u32; count as usize], [count]).wait().unwrap();
    let launch = device.launch(&slow).input(&x).output(DType::U32, [count]);
    let [copy] = launch.scalar(count).scalar(2000u32).wait().unwrap();
    let (sender, receiver) = mpsc::channel();
    copy.to_vec::<u32>().on_done(move |values| sender.send(values).unwrap());
    assert!(receiver.recv().unwrap().unwrap().iter().all(|&value| value == 3));
    device.zeros(DType::U8, [BUDGET]).wait().unwrap();
}

fn run(device: &Device, body: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<()> {
    let kernel = Kernel::new("misuse").with(Closure::new(move |_| body()));
    let [output] = device.launch(&kernel).output(DType::U8, [1]).wait()?;
    output.ready().wait()
}

struct Reading<F>(F);

impl<F: Fn() -> Result<()> + Send + Sync> ReadAt for Reading<F> {
    fn read_at(&self, _: u64, _: &mut [u8]) -> Result<()> {
        self.0()
    }
}

fn load(device: &Device, body: impl Fn() -> Result<()> + Send + Sync) -> Result<Tensor> {
    device.load(Reading(body), DType::U8, [BUDGET]).wait()
}

#[test]
fn a_kernel_or_a_source_panics() {
    survives(|device| {
        assert_fails(run(device, || panic!("oh no")), ErrorKind::Backend, &["a kernel", "oh no"]);
        assert_fails(
            load(device, || panic!("oh no")),
            ErrorKind::Backend,
            &["the source", "oh no"],
        );
    });
}

#[test]
fn a_kernel_or_a_source_waits_for_its_own_device() {
    survives(|device| {
        let own = device.clone();
        let words = ["a kernel", "cannot wait"];
        assert_fails(run(device, move || own.sync_all().wait()), ErrorKind::InvalidInput, &words);
        let evicting = || device.zeros(DType::U8, [BUDGET]).wait().map(drop);
        assert_fails(
            load(device, evicting),
            ErrorKind::InvalidInput,
            &["the source", "cannot wait"],
        );
    });
}

#[test]
fn a_kernel_or_a_source_makes_calls_that_need_no_wait() {
    survives(|device| {
        let calls = |device: &Device| {
            let (device, tensor) = (device.clone(), device.zeros(DType::U8, [4]).wait().unwrap());
            let tensor = Mutex::new(Some(tensor));
            move || {
                drop(tensor.lock().unwrap().take().map(|tensor| tensor.evict()));
                assert_eq!(device.stats().budget, Some(BUDGET));
                device.create_stream().map(drop)
            }
        };
        run(device, calls(device)).unwrap();
        device.load(Reading(calls(device)), DType::U8, [4 * MIB]).wait().unwrap();
    });
}

#[test]
fn a_kernel_drops_the_last_handle_of_its_device() {
    ending(|| {
        let [device, _] = plain_devices(&Options::new());
        let (open_gate, gate) = mpsc::channel::<()>();
        let last = Mutex::new((gate, Some(device.clone())));
        let executor = Arc::downgrade(device.executor());
        let (closed, on_close) = mpsc::channel();
        let closing = Kernel::new("closing").with(Closure::new(move |_| {
            let (gate, device) = &mut *last.lock().unwrap();
            gate.recv().unwrap();
            drop(device.take());
            closed.send(executor.strong_count()).unwrap();
            Ok(())
        }));
        let [] = device.launch(&closing).wait().unwrap();
        drop(device);
        open_gate.send(()).unwrap();
        assert_eq!(on_close.recv().unwrap(), 0);
    });
}

#[test]
fn a_kernel_takes_an_input_as_writable() {
    survives(|device| {
        let x = device.upload([1u32], [1]).wait().unwrap();
        let [] = device.launch(&kernel("add")).input(&x).scalar(1u32).scalar(1u32).wait().unwrap();
        assert_fails(device.sync_all().wait(), ErrorKind::InvalidInput, &["input", "writable"]);
        assert_eq!(x.to_vec::<u32>().wait().unwrap(), [1]);
    });
}

#[test]
fn a_callback_panics_or_blocks_on_the_library() {
    survives(|device| {
        let (tensor, (sender, receiver)) =
            (device.upload([1u8], [1]).wait().unwrap(), mpsc::channel());
        tensor.to_bytes().on_done(|_| panic!("oh no"));
        tensor.swap_out().map(|_| panic!("oh no")).on_done(move |outcome: Result<()>| {
            sender.send((outcome, tensor.to_bytes().wait())).unwrap();
        });
        let (outcome, bytes) = receiver.recv().unwrap();
        assert_fails(outcome, ErrorKind::Backend, &["oh no"]);
        assert_eq!(bytes.unwrap(), [1]);
    });
}

#[test]
fn a_deleter_panics_or_blocks_on_the_library() {
    survives(|device| {
        let (own, (sender, receiver)) = (device.clone(), mpsc::channel());
        let region = || HostAllocator::new("test").allocate(4096).unwrap();
        let calling_back =
            move || sender.send(own.zeros(DType::U8, [BUDGET]).wait().map(drop)).unwrap();
        for region in
            [region().with_deleter(|| panic!("oh no")), region().with_deleter(calling_back)]
        {
            // SAFETY: the CPU's streams use any host memory, and nothing else has this.
            let x = unsafe { device.adopt(region, DType::U32, [4]) }.unwrap();
            let launch = device.launch(&kernel("slow_copy")).input(&x).output(DType::U32, [4]);
            launch.scalar(4u32).scalar(20_000u32).wait().unwrap();
        }
        receiver.recv().unwrap().unwrap();
    });
}

#[test]
fn deleters_that_block_hold_up_neither_transfers_nor_closing() {
    ending(|| {
        let ([device, _], lock) = (plain_devices(&Options::new()), Arc::new(Mutex::new(())));
        let (held, (sender, receiver)) = (lock.lock().unwrap(), mpsc::channel());
        let (open_gate, gate) = mpsc::channel::<()>();
        let gate = Mutex::new(gate);
        let waiting = Kernel::new("gate").with(Closure::new(move |_| {
            _ = gate.lock().unwrap().recv();
            Ok(())
        }));
        for _ in 0..3 {
            let lock = lock.clone();
            let sender = sender.clone();
            let deleter = move || sender.send(lock.lock().is_ok()).unwrap();
            let region = HostAllocator::new("test").allocate(4096).unwrap().with_deleter(deleter);
            // SAFETY: the CPU's streams use any host memory, and nothing else has this.
            let x = unsafe { device.adopt(region, DType::U8, [4]) }.unwrap();
            let [] = device.launch(&waiting).input(&x).wait().unwrap();
        }
        drop((open_gate, sender));
        device.sync_all().wait().unwrap();
        device.zeros(DType::U8, [4]).wait().unwrap().swap_out().wait().unwrap();
        drop((device, held));
        assert_eq!(receiver.iter().count(), 3);
    });
}

#[test]
fn a_waker_panics() {
    struct Panicking;
    impl Wake for Panicking {
        fn wake(self: Arc<Self>) {
            panic!("oh no");
        }
    }
    ending(|| {
        for device in plain_devices(&Options::new().budget(BUDGET)) {
            let (open_gate, gate) = mpsc::channel::<()>();
            let gate = Mutex::new(gate);
            let waiting = Closure::new(move |_| {
                gate.lock().unwrap().recv().unwrap();
                Ok(())
            });
            let [x] = device
                .launch(&Kernel::new("gate").with(waiting))
                .output(DType::U8, [1])
                .wait()
                .unwrap();
            let mut ready = pin!(x.ready());
            let mut swapped = pin!(x.swap_out());
            let waker = Waker::from(Arc::new(Panicking));
            assert!(ready.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            assert!(swapped.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            open_gate.send(()).unwrap();
            assert_works(&device);
        }
    });
}

#[test]
fn an_allocator_or_a_transfer_manager_panics() {
    const CURSED: u64 = 3 * MIB;
    struct Fussy;
    // SAFETY: the regions are `HostAllocator`'s.
    unsafe impl ApplicationAllocator for Fussy {
        fn name(&self) -> &str {
            "fussy"
        }

        fn allocate(&self, _: usize, size: u64, _: bool) -> Result<Region> {
            assert_ne!(size, CURSED, "oh no");
            HostAllocator::new("fussy").allocate(size)
        }
    }
    impl TransferManager for Fussy {
        fn upload(&self, upload: Upload<'_>) -> Result<()> {
            let size = upload.size();
            upload.through_staging().inspect(|()| assert_ne!(size, 2 * CURSED))
        }
    }
    ending(|| {
        let id = PlatformId::CPU;
        let mut registry = Registry::new();
        tensorferry_backend_cpu::register(&mut registry).unwrap();
        registry.unregister_allocator(id, MemoryKind::Device);
        registry.unregister_transfer_manager(id);
        registry.register_transfer_manager(id, || Fussy).unwrap();
        let make = |_, _: &_| Ok(AllocatorAdapter::new(Arc::new(Fussy), 0));
        // SAFETY: the CPU's streams use any host memory.
        unsafe { registry.register_allocator(id, MemoryKind::Device, make) }.unwrap();
        let device = registry.open(Options::new().budget(BUDGET)).wait().unwrap();

        let words = ["an allocator panicked", "oh no"];
        assert_fails(device.zeros(DType::U8, [CURSED]).wait(), ErrorKind::Backend, &words);
        let upload = device.upload(vec![1u8; 2 * CURSED as usize], [2 * CURSED]);
        assert!(catch_unwind(AssertUnwindSafe(|| upload.wait())).is_err());
        assert_works(&device);
    });
}
