//! Lends the library's tensors to candle's, for as long as their block runs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{
    CpuStorage, CudaStorage, Device, Error, InplaceOp1, Layout, Result, Storage, Tensor,
};
use scopeguard::ScopeGuard;
use tensorferry::{ByteSize, ComputeStream, ErrorKind, Loan};

use crate::bridge::tensor_of;
#[cfg(feature = "cuda")]
use crate::cuda;
use crate::{dtype, host};

/// A tensor of candle's whose storage comes and goes.
///
/// Every clone and view of a candle tensor shares one storage behind a lock, so exchanging that
/// reaches all of them, wherever they have gone. Outside a loan it is a placeholder of the dtype
/// `F6E2M3`, which candle has no operation for. So a use is an error, and reads no memory.
pub(crate) struct Weight {
    source: Arc<tensorferry::Tensor>,
    tensor: Tensor,
    /// With the placeholder, which is put aside meanwhile.
    loan: Option<(Loan<'static>, Storage)>,
}

impl Weight {
    fn new(device: &Device, source: Arc<tensorferry::Tensor>, loan: Loan<'static>) -> Result<Self> {
        let (_, dims) = dtype::to_candle(source.dtype(), source.shape())?;
        let absent = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => Storage::Cuda(cuda::absent(device)?),
            _ => Storage::Cpu(CpuStorage::F6E2M3(Vec::new())),
        };
        let tensor = tensor_of(storage(device, &source, &loan)?, dims);
        Ok(Self { source, tensor, loan: Some((loan, absent)) })
    }

    fn begin(&mut self, loan: Loan<'static>) -> Result<()> {
        let absent = exchange(&self.tensor, storage(self.tensor.device(), &self.source, &loan)?);
        self.loan = Some((loan, absent));
        Ok(())
    }

    fn end(&mut self) {
        // The loan ends last, and so behind all that candle has queued on the storage.
        let Some((_loan, absent)) = self.loan.take() else { return };
        match exchange(&self.tensor, absent) {
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => cuda::give_back(storage),
            copy => drop(copy),
        }
    }
}

impl Drop for Weight {
    fn drop(&mut self) {
        self.end();
    }
}

/// The loan's own memory on CUDA, and a copy on the CPU, where candle needs a `Vec`.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables, clippy::match_single_binding))]
fn storage(device: &Device, source: &tensorferry::Tensor, loan: &Loan<'_>) -> Result<Storage> {
    match device {
        #[cfg(feature = "cuda")]
        // SAFETY: a `Weight` keeps the two together, and gives the storage back first.
        Device::Cuda(device) => unsafe { cuda::borrow(device, loan) }.map(Storage::Cuda),
        _ => Ok(host::copy(source)?.0),
    }
}

/// Puts `storage` under the tensor and all its views, and returns what was there.
fn exchange(tensor: &Tensor, storage: Storage) -> Storage {
    struct Exchange(RefCell<Storage>);

    impl InplaceOp1 for Exchange {
        fn name(&self) -> &'static str {
            "exchange"
        }

        fn cpu_fwd(&self, own: &mut CpuStorage, _: &Layout) -> Result<()> {
            let Storage::Cpu(new) = &mut *self.0.borrow_mut() else { unreachable!("one device") };
            std::mem::swap(own, new);
            Ok(())
        }

        fn cuda_fwd(&self, own: &mut CudaStorage, _: &Layout) -> Result<()> {
            let Storage::Cuda(new) = &mut *self.0.borrow_mut() else { unreachable!("one device") };
            std::mem::swap(own, new);
            Ok(())
        }
    }

    let exchange = Exchange(storage.into());
    tensor.inplace_op1(&exchange).expect("a weight is contiguous, and has elements");
    exchange.0.into_inner()
}

/// The blocks on one device.
pub(crate) struct Lender {
    pub device: Device,
    pub stream: ComputeStream,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    blocks: HashMap<usize, Weights>,
    /// Until the device has refused something, blocks keep their loans between calls.
    is_short: bool,
}

/// Those of one block.
#[derive(Default)]
struct Weights {
    all: Vec<Weight>,
    /// The calls that are running.
    calls: usize,
}

impl Weights {
    fn byte_len(&self) -> u64 {
        self.all.iter().map(|weight| weight.source.byte_len()).sum()
    }
}

impl Lender {
    pub fn new(device: Device, stream: ComputeStream) -> Self {
        Self { device, stream, state: Mutex::default() }
    }

    /// Starts a call of a block, which is new if its id is. Unless this fails, `leave` follows.
    pub fn enter(&self, id: usize) -> Result<()> {
        let mut state = lock(&self.state);
        state.block(id).calls += 1;
        let mut state = scopeguard::guard(state, |mut state| state.leave(id, false));
        for index in 0..state.block(id).all.len() {
            let weight = &state.block(id).all[index];
            if weight.loan.is_none() {
                let source = weight.source.clone();
                let loan = self.lend(&mut state, id, &source)?;
                state.block(id).all[index].begin(loan)?;
            }
        }
        drop(ScopeGuard::into_inner(state));
        Ok(())
    }

    pub fn leave(&self, id: usize) {
        let mut state = lock(&self.state);
        // On the CPU, keeping a loan would keep the weight twice.
        let keeps = self.device.is_cuda() && !state.is_short;
        state.leave(id, keeps);
    }

    /// Gives a running block another weight.
    pub fn add(&self, id: usize, source: Arc<tensorferry::Tensor>) -> Result<Tensor> {
        let state = &mut *lock(&self.state);
        if let Some(same) = state.block(id).all.iter().find(|it| Arc::ptr_eq(&it.source, &source)) {
            return Ok(same.tensor.clone());
        }
        let loan = self.lend(state, id, &source)?;
        let weight = Weight::new(&self.device, source, loan)?;
        let tensor = weight.tensor.clone();
        state.block(id).all.push(weight);
        Ok(tensor)
    }

    pub fn byte_len(&self, id: usize) -> u64 {
        lock(&self.state).block(id).byte_len()
    }

    pub fn remove(&self, id: usize) {
        let mut state = lock(&self.state);
        state.blocks.remove(&id);
        state.is_short = false;
    }

    pub fn release(&self) {
        let mut state = lock(&self.state);
        state.release();
        state.is_short = false;
    }

    #[cfg(feature = "cuda")]
    pub fn with_room<T>(
        &self,
        request: impl Fn() -> tensorferry::Result<T>,
    ) -> tensorferry::Result<T> {
        lock(&self.state).with_room(request)
    }

    fn lend(
        &self,
        state: &mut State,
        id: usize,
        source: &tensorferry::Tensor,
    ) -> Result<Loan<'static>> {
        state.with_room(|| source.lend(&self.stream).wait()).map_err(|error| {
            Error::wrap(match error.kind() {
                ErrorKind::FullNow | ErrorKind::NeverFits => {
                    let size = ByteSize(state.block(id).byte_len().max(source.byte_len()));
                    error.context(format_args!(
                        "a block must fit the budget, beside any others that are running, and this one has at least {size}"
                    ))
                }
                _ => error,
            })
        })
    }
}

impl State {
    fn block(&mut self, id: usize) -> &mut Weights {
        self.blocks.entry(id).or_default()
    }

    fn leave(&mut self, id: usize, keeps_loans: bool) {
        let block = self.block(id);
        block.calls -= 1;
        if block.calls == 0 && !keeps_loans {
            block.all.iter_mut().for_each(Weight::end);
        }
    }

    fn release(&mut self) {
        let idle = self.blocks.values_mut().filter(|block| block.calls == 0);
        idle.flat_map(|block| &mut block.all).for_each(Weight::end);
    }

    fn with_room<T>(
        &mut self,
        request: impl Fn() -> tensorferry::Result<T>,
    ) -> tensorferry::Result<T> {
        use ErrorKind::{FullNow, OutOfMemory};
        match request() {
            Err(error) if matches!(error.kind(), FullNow | OutOfMemory) && !self.is_short => {
                self.is_short = true;
                self.release();
                request()
            }
            outcome => outcome,
        }
    }
}

/// A panic under these locks, such as in a range reader, leaves each weight either lent or not.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
