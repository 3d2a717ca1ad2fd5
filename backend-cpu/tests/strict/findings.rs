//! Each kind of violation, provoked through the backend traits, and the same calls done right.

use std::sync::Arc;

use tensorferry_backend_cpu::Source;
use tensorferry_backend_cpu::strict::{Request, Strict, StrictOptions, ViolationKind};
use tensorferry_core::backend::{Allocator, MemoryKind, Span, Stream};
use tensorferry_core::{DType, Device, ErrorKind, KIB, Kernel, Options, Registry};

use crate::support::{assert_fails, assert_mentions, kernel};

struct Bench {
    card: Strict,
    device: Device,
    registry: Registry,
}

impl Bench {
    fn new() -> Self {
        let card = Strict::new(StrictOptions::new().maps_pages(true));
        let mut registry = Registry::new();
        card.register(&mut registry).unwrap();
        Self { device: registry.open(Options::new()).wait().unwrap(), card, registry }
    }

    fn allocator(&self, kind: MemoryKind) -> Arc<dyn Allocator> {
        self.registry.allocator(self.device.id(), kind, self.device.executor()).unwrap()
    }

    fn span(&self, kind: MemoryKind) -> Span {
        self.allocator(kind).allocate(4096).unwrap().span()
    }

    fn stream(&self) -> Box<dyn Stream> {
        self.device.executor().create_stream().unwrap()
    }

    #[track_caller]
    fn assert_found(&self, kind: ViolationKind, words: &[&str]) {
        let found = self.card.violations();
        assert_eq!(found.iter().map(|violation| violation.kind()).collect::<Vec<_>>(), [kind]);
        assert_mentions(&found[0].to_string(), words);
    }
}

#[test]
#[expect(clippy::undocumented_unsafe_blocks, reason = "the card refuses what would be unsound")]
fn two_streams_race_unless_a_wait_or_the_host_orders_them() {
    let bench = Bench::new();
    let a = bench.span(MemoryKind::Device);
    let b = bench.span(MemoryKind::Device);
    let [mut first, mut second, mut third] = [(); 3].map(|()| bench.stream());
    unsafe {
        first.zero(&a.part(0, 1024)).unwrap();
        let zeroed = first.signal();
        second.zero(&a.part(1024, 1024)).unwrap();
        // That it has run by now is luck, since nobody has seen it.
        bench.card.settle();
        let racing = second.copy_on_device(&a.part(1000, 100), &b.part(0, 100));
        assert_fails(racing, ErrorKind::Backend, &["race"]);

        second.wait(&zeroed).unwrap();
        third.wait(&second.signal()).unwrap();
        third.copy_on_device(&a, &b).unwrap();
        second.copy_on_device(&a.part(0, 4), &a.part(4092, 4)).unwrap_err();
        third.signal().block();
        first.zero(&b).unwrap();
        first.signal().block();
    }
    let found = bench.card.violations();
    let both = [
        "operation 3 (a copy on the device on stream 5) reads",
        "operation 1 (zeroing on stream 4)",
    ];
    assert_mentions(&found[0].to_string(), &both);
    assert_mentions(&found[0].to_string(), &["bytes 1000..1024 of device allocation"]);
    assert_mentions(&found[1].to_string(), &["writes bytes 4092..4096", "which reads them"]);
    assert!(found.len() == 2 && found.iter().all(|found| found.kind() == ViolationKind::Race));
}

#[test]
#[expect(clippy::undocumented_unsafe_blocks, reason = "the copy does not run meanwhile")]
fn the_host_races_with_a_copy_that_it_has_not_seen_end() {
    let bench = Bench::new();
    let device = bench.span(MemoryKind::Device);
    let host = bench.span(MemoryKind::Pinned);
    let mut stream = bench.stream();
    unsafe {
        stream.copy_to_host(&device, &host).unwrap();
        host.host_bytes();
        stream.signal().block();
        host.host_bytes_mut();
    }
    let both = ["the host at", "findings.rs", "operation 1 (a copy to the host"];
    bench.assert_found(ViolationKind::Race, &both);
}

#[test]
fn an_applications_raw_work_races_with_its_kernel() {
    let bench = Bench::new();
    let device = &bench.device;
    let other = bench.device.create_stream().unwrap();
    let mut tensor = device.alloc(DType::U32, [64]).wait().unwrap();
    let span = tensor.lend_mut(&other).wait().unwrap().span().unwrap().clone();
    let _gate = bench.card.hold(Request::Launch);
    device.launch(&kernel("add")).write(&mut tensor).scalar(1u32).scalar(64u32).wait().unwrap();
    // SAFETY: none. The loan has ended, and the card refuses this.
    let late = other.with_raw(|raw| unsafe { raw.zero(&span) });
    assert_fails(late, ErrorKind::Backend, &["race"]);
    bench.assert_found(ViolationKind::Race, &["zeroing", "the kernel from", "test_kernels.rs"]);
}

#[test]
fn memory_that_is_freed_under_queued_work_is_found() {
    let bench = Bench::new();
    let mut stream = bench.stream();
    // SAFETY: none. The region is dropped too early, and the card keeps the bytes.
    unsafe { stream.zero(&bench.span(MemoryKind::Device)) }.unwrap();
    bench.assert_found(ViolationKind::UseAfterFree, &["are freed", "operation 1 (zeroing"]);
}

#[test]
fn a_dropped_tensors_memory_is_poisoned_and_may_not_be_used() {
    let bench = Bench::new();
    let stream = bench.device.stream();
    let tensor = bench.device.upload([7u8; 256], [256]).wait().unwrap();
    let span = tensor.lend(&stream).wait().unwrap().span().unwrap().clone();
    drop(tensor);
    // SAFETY: none. The tensor is gone, and the card refuses this.
    assert!(stream.with_raw(|raw| unsafe { raw.zero(&span) }).is_err());
    let both = ["(zeroing on stream 0) writes", "were freed after operation 1"];
    bench.assert_found(ViolationKind::UseAfterFree, &both);

    // The first output is in the freed block, and the second in memory that was never used.
    let lazy = Kernel::new("writes nothing").with(Source::new(|_| Ok(())));
    bench.device.sync_all().wait().unwrap();
    let launch = bench.device.launch(&lazy).output(DType::U8, [256]).output(DType::U8, [256]);
    let outputs = launch.wait().unwrap();
    assert_eq!(outputs[0].lend(&stream).wait().unwrap().address(), Some(span.address()));
    for output in outputs {
        assert_eq!(output.to_bytes().wait().unwrap(), [Strict::POISON; 256]);
    }
}

#[test]
#[expect(clippy::undocumented_unsafe_blocks, reason = "the card refuses what would be unsound")]
fn a_page_is_unmapped_once_and_not_used_afterwards() {
    let bench = Bench::new();
    let page = 64 * KIB;
    let mut space = bench.allocator(MemoryKind::Device).reserve(4 * page).unwrap();
    space.map(page, page).unwrap();
    unsafe { space.unmap(page, page) };
    assert_eq!((bench.card.violations(), bench.card.memory_in_use()), (vec![], 0));
    unsafe { space.unmap(page, page) };
    bench.assert_found(ViolationKind::DoubleFree, &["are freed after", "were freed after"]);
    let unmapped = space.region().span().part(page, 4);
    assert_fails(
        unsafe { bench.stream().zero(&unmapped) },
        ErrorKind::Backend,
        &["use after free"],
    );
}

#[test]
fn a_ragged_unequal_or_overlapping_copy_breaks_the_contract() {
    let bench = Bench::new();
    let device = bench.span(MemoryKind::Device);
    let host = bench.span(MemoryKind::Pinned);
    // SAFETY: none. The offset is not aligned, and the card refuses this.
    let copied = unsafe { bench.stream().copy_to_device(&host.part(0, 8), &device.part(2, 8)) };
    assert!(copied.is_err());
    bench.assert_found(ViolationKind::Contract, &["offset 2", "aligned to 4"]);
    for (dst, why) in [(device.part(0, 4), "from 8 bytes to 4"), (device.part(68, 8), "also given")]
    {
        // SAFETY: as above.
        let copied = unsafe { bench.stream().copy_on_device(&device.part(64, 8), &dst) };
        assert_fails(copied, ErrorKind::Backend, &["broken contract", why]);
    }
}

#[test]
fn a_tensor_that_is_never_dropped_is_a_leak() {
    let card = Strict::new(StrictOptions::new().seed(5));
    let tensor = card.open(Options::new()).wait().unwrap().zeros(DType::U8, [9]).wait().unwrap();
    let words = ["seed 5", "leak: device allocation 1", "tensors in it: 1"];
    assert_fails(card.finish(), ErrorKind::Backend, &words);
    drop(tensor);
    assert_eq!(card.memory_in_use(), 0);
}
