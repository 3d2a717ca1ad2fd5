//! The driver's own copies, through a backend's streams with nothing above them.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::Poll;

use tensorferry::backend::{Allocator, Executor, HostAllocator, MemoryKind, Span, Stream};
use tensorferry::{ComputeStream, Device, DeviceId, ErrorKind, PlatformId, Result, TensorMut};

use super::Bench;
use super::row::{Time, time};

/// One direction's means.
struct Lane {
    stream: RefCell<Box<dyn Stream>>,
    device: Span,
    pinned: Span,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Up,
    Down,
}

impl Way {
    /// The tensor bytes that have crossed the link this way.
    pub fn bytes(self, device: &Device) -> u64 {
        let stats = device.stats();
        if self == Self::Up { stats.bytes_to_device } else { stats.bytes_to_host }
    }
}

pub struct RawLink {
    pub device: DeviceId,
    up: Lane,
    down: Lane,
    ordinary: [Span; 2],
}

impl RawLink {
    /// The link to `device`'s card, through CUDA if that knows a card of its name.
    pub fn open(device: &Device, size: u64) -> Result<Self> {
        let registry = tensorferry::registry();
        let cards = registry
            .platform(PlatformId::CUDA)
            .ok()
            .filter(|_| device.id().platform() != PlatformId::CUDA);
        let cards =
            cards.and_then(|cuda| pollster::block_on(cuda.devices()).ok()).unwrap_or_default();
        let same = cards.iter().find(|card| device.info().name().contains(card.name()));
        let id = same.map_or(device.id(), |card| card.id());

        let executor = pollster::block_on(registry.platform(id.platform())?.open(id.ordinal()))?;
        let filled = |span: Span| {
            // SAFETY: the memory is the host's, and new.
            fastrand::fill(unsafe { span.host_bytes_mut() });
            span
        };
        let lane = || -> Result<_> {
            Ok(Lane {
                stream: RefCell::new(executor.create_copy_stream()?),
                device: registry
                    .allocator(id, MemoryKind::Device, &executor)?
                    .allocate(size)?
                    .span(),
                pinned: filled(pinned(id, &executor, size)?),
            })
        };
        let ordinary = [filled(ordinary(size)?), filled(ordinary(size)?)];
        Ok(Self { device: id, up: lane()?, down: lane()?, ordinary })
    }

    /// The time that copying all of the bytes takes in each of the `ways` at once, from or to
    /// pinned memory. On the CPU, all cores copy.
    pub fn pinned(&self, ways: &[Way]) -> Result<Time> {
        if let ([_], PlatformId::CPU) = (ways, self.device.platform()) {
            return self.on_all_cores();
        }
        self.copy(ways, [&self.up.pinned, &self.down.pinned], &[0], self.up.device.size())
    }

    /// The same with one copy for each of a row's tensors, as an expert swaps.
    pub fn each_tensor(&self, ways: &[Way]) -> Result<Time> {
        let tensors: Vec<_> = (0..Bench::TENSORS as usize).collect();
        let size = self.up.device.size() / Bench::TENSORS;
        self.copy(ways, [&self.up.pinned, &self.down.pinned], &tensors, size)
    }

    /// The same for some blocks of `size` bytes, with one copy for each.
    pub fn blocks(&self, way: Way, blocks: &[usize], size: u64) -> Result<Time> {
        self.copy(&[way], [&self.up.pinned, &self.down.pinned], blocks, size)
    }

    /// The same with ordinary memory, as the plain call would. It is slow, so a quarter is timed.
    pub fn plain(&self, ways: &[Way]) -> Result<Time> {
        Ok(self.plain_part(ways, self.up.device.size() / 4)? * 4.0)
    }

    pub fn plain_part(&self, ways: &[Way], size: u64) -> Result<Time> {
        self.copy(ways, self.ordinary.each_ref(), &[0], size)
    }

    fn on_all_cores(&self) -> Result<Time> {
        // SAFETY: on the CPU both are host memory, and no copy is under way.
        let (from, to) = unsafe { (self.up.pinned.host_bytes(), self.up.device.host_bytes_mut()) };
        let share =
            from.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from));
        time(|| {
            std::thread::scope(|scope| {
                for (from, to) in from.chunks(share).zip(to.chunks_mut(share)) {
                    scope.spawn(|| to.copy_from_slice(from));
                }
            });
            Ok(())
        })
    }

    fn copy(
        &self,
        ways: &[Way],
        [from, to]: [&Span; 2],
        blocks: &[usize],
        size: u64,
    ) -> Result<Time> {
        let queue = |&way: &Way| {
            let lane = if way == Way::Up { &self.up } else { &self.down };
            let mut stream = lane.stream.borrow_mut();
            let queued = blocks.iter().try_for_each(|&block| {
                let [from, to, device] =
                    [from, to, &lane.device].map(|it| it.part(block as u64 * size, size));
                // SAFETY: each way has memory of its own, and is waited for below, also after an error.
                unsafe {
                    match way {
                        Way::Up => stream.copy_to_device(&from, &device),
                        Way::Down => stream.copy_to_host(&device, &to),
                    }
                }
            });
            (queued, stream.signal())
        };
        time(|| {
            let copies: Vec<_> = ways.iter().map(queue).collect();
            // A limit should not include the time that a sleeping thread takes to wake.
            while copies.iter().any(|(_, event)| event.status().is_pending()) {
                std::thread::yield_now();
            }
            copies.into_iter().try_for_each(|(queued, event)| match event.status() {
                Poll::Ready(outcome) => queued.and(outcome),
                Poll::Pending => unreachable!("each event is ready"),
            })
        })
    }
}

fn ordinary(size: u64) -> Result<Span> {
    Ok(HostAllocator::new("ordinary").allocate(size)?.span())
}

/// Ordinary memory, if the device pins none.
fn pinned(id: DeviceId, executor: &Arc<dyn Executor>, size: u64) -> Result<Span> {
    let Ok(allocator) = tensorferry::registry().allocator(id, MemoryKind::Pinned, executor) else {
        return ordinary(size);
    };
    match allocator.allocate(size) {
        Err(error) if error.kind() == ErrorKind::Unsupported => ordinary(size),
        region => Ok(region?.span()),
    }
}

pub fn pinned_copy(device: &Device, bytes: &[u8]) -> Result<Span> {
    let size = bytes.len() as u64;
    let span = pinned(device.id(), device.executor(), size)?;
    // SAFETY: the memory is the host's, and new.
    unsafe { span.host_bytes_mut()[..bytes.len()].copy_from_slice(bytes) };
    Ok(span.part(0, size))
}

/// Queues one raw copy. A loan orders `stream` with the kernels by events, so the host waits for neither.
///
/// # Safety
///
/// `source` is as large as `target`, and stays unchanged until the copy has ended.
pub unsafe fn copy_into(
    target: &mut TensorMut,
    source: &Span,
    stream: &ComputeStream,
) -> Result<()> {
    let loan = target.lend_mut(stream).wait()?;
    let target = loan.span().expect("it is not empty");
    // SAFETY: the target is lent, and the caller vouches for the source.
    loan.with_raw(|stream| unsafe { stream.copy_to_device(source, target) })
}
