//! A candle device with a tensorferry device under it, and copies between the two.

use std::fmt;
use std::sync::Arc;

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Error, Result, Storage, Tensor};
use candle_nn::VarBuilder;
use candle_nn::var_builder::VarBuilderArgs;
use tensorferry::{Checkpoint, ComputeStream, Entry, Options, PlatformId};

use crate::builder::{ShardedSource, Source};
#[cfg(feature = "cuda")]
use crate::cuda;
use crate::weights::Lender;
use crate::{dtype, host};

/// A candle device, and the tensorferry device that moves its weights. Cloning it is free.
///
/// All [`Offloaded`](crate::Offloaded) blocks from its builders share its budget.
#[derive(Clone)]
pub struct Bridge {
    pub(crate) lender: Arc<Lender>,
    #[cfg(feature = "cuda")]
    allocator: Option<cuda::Allocator>,
}

impl Bridge {
    /// Opens the same card as `device`, whichever device `options` choose. For the CPU and for Metal
    /// it opens the CPU.
    pub fn open(device: &Device, options: Options) -> Result<Self> {
        let stream = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => cuda::open(device, options),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => candle_core::bail!("CUDA needs tensorferry-candle's feature `cuda`"),
            _ => tensorferry::open(options.device(PlatformId::CPU)).wait().map(|it| it.stream()),
        };
        Ok(Self {
            lender: Arc::new(Lender::new(device.clone(), stream.map_err(Error::wrap)?)),
            #[cfg(feature = "cuda")]
            allocator: device.as_cuda_device().ok().map(cuda::Allocator::new).transpose()?,
        })
    }

    /// The tensorferry device, with its budget and statistics.
    pub fn device(&self) -> &tensorferry::Device {
        self.stream().device()
    }

    fn stream(&self) -> &ComputeStream {
        &self.lender.stream
    }

    /// A builder over the checkpoint, which casts floating tensors as it reads them.
    ///
    /// Its tensors are candle's own, and outside the budget, unless it is passed to
    /// [`Offloaded::new`](crate::Offloaded::new).
    pub fn var_builder(&self, checkpoint: &Checkpoint, dtype: DType) -> VarBuilder<'static> {
        let source = Box::new(Source::new(self, checkpoint));
        VarBuilder::from_backend(source, dtype, self.lender.device.clone())
    }

    /// The same for tensor parallelism, in place of `ShardedSafeTensors::var_builder`. It reads only
    /// the part of a tensor that a `Shard` names, along any dimension.
    pub fn sharded_var_builder(
        &self,
        checkpoint: &Checkpoint,
        dtype: DType,
    ) -> VarBuilderArgs<'static, ShardedSource> {
        VarBuilderArgs::new_with_args(
            ShardedSource(Source::new(self, checkpoint)),
            dtype,
            &self.lender.device,
        )
    }

    /// Copies a tensor of any device and tier into one of candle's own. candle may use it at once.
    pub fn export(&self, tensor: &tensorferry::Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(allocator) = &self.allocator {
            let copy = |target: &mut tensorferry::TensorMut| target.copy_from(tensor).wait();
            return allocator.filled(self.stream(), tensor.dtype(), tensor.shape(), copy);
        }
        let (storage, dims) = host::copy(tensor)?;
        tensor_of(storage, dims).to_device(&self.lender.device)
    }

    /// Copies a tensor of candle's onto [the device](Self::device), behind the work that candle has
    /// queued. candle may change or drop it at once.
    pub fn import(&self, tensor: &Tensor) -> Result<tensorferry::Tensor> {
        let dtype = dtype::from_candle(tensor.dtype())?;
        #[cfg(feature = "cuda")]
        if tensor.device().is_cuda() && tensor.device().same_device(&self.lender.device) {
            let tensor = tensor.contiguous()?;
            let target = self.lender.with_room(|| self.device().alloc(dtype, tensor.dims()).wait());
            // What the budget has no room for goes through the host, and stays there.
            let is_refused = |error: &tensorferry::Error| error.shortage().is_some();
            if !target.as_ref().is_err_and(is_refused)
                && let (storage, layout) = tensor.storage_and_layout()
                && let Storage::Cuda(storage) = &*storage
            {
                let mut target = target.map_err(Error::wrap)?;
                let loan = target.lend_mut(self.stream()).wait().map_err(Error::wrap)?;
                cuda::copy_out(storage, layout.start_offset(), &loan)?;
                drop(loan);
                return Ok(target.freeze());
            }
        }
        let tensor = tensor.contiguous()?.to_device(&Device::Cpu)?;
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cpu(storage) = &*storage else { unreachable!("it has just moved there") };
        let width = tensor.dtype().size_in_bytes();
        let bytes = match tensor.elem_count() {
            0 => &[],
            len => &host::bytes(storage)?[layout.start_offset() * width..][..len * width],
        };
        self.device().load(bytes, dtype, tensor.dims()).wait().map_err(Error::wrap)
    }

    /// Takes back the weights of every block that is not running.
    ///
    /// While all blocks fit the budget, they keep their weights between calls, which saves time. Call
    /// this before you lower the device's budget or put it to sleep.
    pub fn release(&self) {
        self.lender.release();
    }

    /// Reads an entry into a tensor of candle's own.
    pub(crate) fn load(&self, entry: &Entry) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(allocator) = &self.allocator {
            let fill = |target: &mut tensorferry::TensorMut| entry.load_into(target).wait();
            return allocator.filled(self.stream(), entry.dtype(), entry.shape(), fill);
        }
        host::read(entry)
    }
}

pub(crate) fn tensor_of(storage: Storage, dims: Vec<usize>) -> Tensor {
    Tensor::from_storage(storage, dims, BackpropOp::none(), false)
}

impl fmt::Debug for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bridge({:?}, {:?})", self.lender.device, self.device())
    }
}
