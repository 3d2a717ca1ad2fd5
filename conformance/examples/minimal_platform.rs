//! The least that a platform needs, and the one line that checks it: its memory is `Vec`s that the
//! library cannot address, and its only stream does each operation at once.
//!
//! ```sh
//! cargo test -p tensorferry-conformance --example minimal_platform
//! ```

use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tensorferry_core::backend::{
    Allocator, Argument, BoxFuture, Event, Executor, KernelSource, MemoryKind, Platform, Program,
    Region, RegionOwner, Signal, Span, Stream,
};
use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{
    Capabilities, DeviceId, DeviceInfo, DeviceKind, Error, ErrorKind, Kernel, PlatformId, Registry,
    Result,
};

const TOY: PlatformId = PlatformId::new("toy");

fn main() -> ExitCode {
    tensorferry_conformance::test_main(register, test_kernels())
}

fn register(registry: &mut Registry) -> Result<()> {
    registry.register_platform(Toy)?;
    registry.register_transfer_manager(TOY, || GenericTransferManager)?;
    // SAFETY: the stream below finds the `Vec` behind each of this allocator's regions.
    unsafe { registry.register_allocator(TOY, MemoryKind::Device, |_, _| Ok(Toy)) }
}

/// It has no state, so one type plays every part.
struct Toy;

impl Platform for Toy {
    fn id(&self) -> PlatformId {
        TOY
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        let device = DeviceInfo::new(DeviceId::new(TOY, 0), "toy", DeviceKind::Software);
        Box::pin(async { Ok(vec![device]) })
    }

    fn open(&self, _ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        Box::pin(async { Ok(Arc::new(Toy) as _) })
    }
}

impl Executor for Toy {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.max_allocation = 1 << 30;
        capabilities
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Toy))
    }

    fn compile(&self, source: &dyn KernelSource) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(*source.downcast::<ToyKernel>()?))
    }
}

struct Buffer(Mutex<Vec<u8>>);

impl RegionOwner for Buffer {}

// SAFETY: each region is a buffer of its own, which its owner keeps.
unsafe impl Allocator for Toy {
    fn name(&self) -> &str {
        "toy"
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        Ok(Region::on_device(0, size, Buffer(Mutex::new(vec![0; size as usize]))))
    }
}

fn buffer(span: &Span) -> Result<MutexGuard<'_, Vec<u8>>> {
    let buffer = span.region().owner::<Buffer>().ok_or_else(|| invalid("this is no toy memory"))?;
    Ok(buffer.0.lock().unwrap_or_else(PoisonError::into_inner))
}

fn read(span: &Span) -> Result<Vec<u8>> {
    Ok(buffer(span)?[span.offset() as usize..][..span.size() as usize].to_vec())
}

fn write(span: &Span, bytes: &[u8]) -> Result<()> {
    buffer(span)?[span.offset() as usize..][..bytes.len()].copy_from_slice(bytes);
    Ok(())
}

fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, why)
}

// SAFETY: each operation touches only its spans, and has ended when its call returns.
unsafe impl Stream for Toy {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the caller lets `src` be read during this call.
        write(dst, unsafe { src.host_bytes() })
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the caller keeps others away from `dst`.
        read(src).map(|bytes| unsafe { dst.host_bytes_mut() }.copy_from_slice(&bytes))
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        write(dst, &read(src)?)
    }

    unsafe fn zero(&mut self, dst: &Span) -> Result<()> {
        write(dst, &vec![0; dst.size() as usize])
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        _grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let words_of = |argument: &Argument| match argument {
            Argument::Tensor(tensor) => {
                let bytes = tensor.span.as_ref().map(read).transpose()?.unwrap_or_default();
                Ok(bytemuck::pod_collect_to_vec(&bytes))
            }
            Argument::Scalar(value) => Ok(vec![value.get()?]),
            _ => Err(invalid("a toy kernel takes tensors and scalars")),
        };
        let mut words = arguments.iter().map(words_of).collect::<Result<Vec<_>>>()?;
        (program.downcast::<ToyKernel>()?.body)(&mut words);
        for (argument, words) in arguments.iter().zip(&words) {
            if let Argument::Tensor(tensor) = argument
                && let Some(span) = tensor.span.as_ref().filter(|_| tensor.writable)
            {
                write(span, bytemuck::cast_slice(words))?;
            }
        }
        Ok(())
    }

    fn wait(&mut self, _event: &Arc<dyn Event>) -> Result<()> {
        Ok(())
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        Arc::new(Signal::finished(Ok(())))
    }
}

/// A function of each argument's words. Its signature has a letter for each argument: `r` for a
/// tensor that it reads, `w` for one that it writes, and `s` for a `u32`.
#[derive(Clone, Copy)]
struct ToyKernel {
    signature: &'static str,
    body: fn(&mut [Vec<u32>]),
}

impl KernelSource for ToyKernel {
    fn platform(&self) -> PlatformId {
        TOY
    }
}

impl Program for ToyKernel {
    fn check(&self, _grid: [u32; 3], arguments: &[Argument]) -> Result<()> {
        if arguments.len() != self.signature.len() {
            return Err(invalid("the number of arguments is wrong"));
        }
        self.signature.chars().zip(arguments).try_for_each(|pair| match pair {
            ('w', Argument::Tensor(tensor)) if !tensor.writable => {
                Err(invalid("an input is declared writable"))
            }
            ('r' | 'w', Argument::Tensor(_)) => Ok(()),
            ('s', Argument::Scalar(value)) => value.get::<u32>().map(drop),
            _ => Err(invalid("an argument is of the wrong kind")),
        })
    }
}

fn test_kernels() -> Vec<Kernel> {
    fn axpy(words: &mut [Vec<u32>]) {
        let [x, y, z, a, count] = words else { return };
        (0..count[0] as usize).for_each(|i| z[i] = a[0].wrapping_mul(x[i]).wrapping_add(y[i]));
    }
    fn add(words: &mut [Vec<u32>]) {
        let [x, amount, count] = words else { return };
        x[..count[0] as usize].iter_mut().for_each(|value| *value = value.wrapping_add(amount[0]));
    }
    // Nothing runs beside this stream, so being slow would show nothing.
    fn slow_copy(words: &mut [Vec<u32>]) {
        let [x, y, count, _microseconds] = words else { return };
        y[..count[0] as usize].copy_from_slice(&x[..count[0] as usize]);
    }
    let kernel = |name, signature, body| Kernel::new(name).with(ToyKernel { signature, body });
    vec![
        kernel("axpy", "rrwss", axpy),
        kernel("add", "wss", add),
        kernel("slow_copy", "rwss", slow_copy),
    ]
}
