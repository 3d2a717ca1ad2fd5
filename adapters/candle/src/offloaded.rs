//! A block of a model, whose weights are on the device while it runs.

use std::any::type_name;
use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::{fmt, ptr};

use candle_core::{DType, Device, Module, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::weights::{Lender, lock};

/// A block of a model, or a whole model, whose weights are on the device while it runs.
///
/// In between they may be on the host or in their file, and they are prefetched once the order of the
/// calls repeats. Clones share the weights.
///
/// A weight, or a view of one, that is used outside its block either has its values or gives an error.
/// It does not read memory that has moved. Use weights only on their own candle device, do not write
/// them, and hold no guard of their storage across a call of any block.
#[derive(Clone)]
pub struct Offloaded<M> {
    block: Arc<Block>,
    inner: M,
}

impl<M> Offloaded<M> {
    /// Builds a block. What `build` gets from its builder is offloaded, if `vb` is a
    /// [`Bridge`](crate::Bridge)'s. What it computes from that, or gets from another builder, stays
    /// on the device as an ordinary tensor.
    pub fn new<'a>(
        vb: VarBuilder<'a>,
        build: impl FnOnce(VarBuilder<'a>) -> Result<M>,
    ) -> Result<Self> {
        let block = Arc::new(Block::default());
        let backend = Box::new(Marking { inner: vb.root(), block: Arc::downgrade(&block) });
        let marking = VarBuilder::from_backend(backend, vb.dtype(), vb.device().clone());
        let prefix = vb.prefix();
        let building = scopeguard::guard(&*block, Block::finish_building);
        let inner = build(if prefix.is_empty() { marking } else { marking.pp(prefix) })?;
        drop(building);
        if lock(&block.0).all.is_empty() {
            log::warn!(
                "{} has no weight from a Bridge's builder, so nothing of it is offloaded",
                type_name::<M>()
            );
        }
        Ok(Self { block, inner })
    }

    /// Brings the weights onto the device, and calls `work`. It does not wait for the device.
    ///
    /// The blocks that run at one time, within one another or on several threads, must fit the budget
    /// together.
    pub fn run<T>(&self, work: impl FnOnce(&M) -> Result<T>) -> Result<T> {
        let _call = self.block.call()?;
        work(&self.inner)
    }

    /// As [`run`](Self::run), for a block that has state, such as a cache of keys and values.
    pub fn run_mut<T>(&mut self, work: impl FnOnce(&mut M) -> Result<T>) -> Result<T> {
        let _call = self.block.call()?;
        work(&mut self.inner)
    }

    /// The bytes of the weights that are offloaded, without those of blocks within it.
    pub fn byte_len(&self) -> u64 {
        lock(&self.block.0).all.iter().map(|lender| lender.byte_len(self.block.id())).sum()
    }

    /// The block without its weights, such as to read its configuration.
    pub fn get_ref(&self) -> &M {
        &self.inner
    }

    /// The block without its weights, such as to clear its cache.
    pub fn get_mut(&mut self) -> &mut M {
        &mut self.inner
    }
}

impl<M: Module> Module for Offloaded<M> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.run(|inner| inner.forward(input))
    }
}

impl<M> fmt::Debug for Offloaded<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Offloaded<{}>({})", type_name::<M>(), tensorferry::ByteSize(self.byte_len()))
    }
}

/// Its lenders know it by its address.
#[derive(Default)]
pub(crate) struct Block(Mutex<Lenders>);

#[derive(Default)]
struct Lenders {
    /// One, unless the user's own backend joins the builders of several bridges.
    all: Vec<Arc<Lender>>,
    is_built: bool,
}

impl Block {
    fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Building it is its first call, which each lender enters with its first weight.
    pub fn add(&self, lender: &Arc<Lender>, source: Arc<tensorferry::Tensor>) -> Result<Tensor> {
        let mut lenders = lock(&self.0);
        if lenders.is_built {
            candle_core::bail!("a block asked for a weight just as it was finished");
        } else if !lenders.all.iter().any(|known| Arc::ptr_eq(known, lender)) {
            lender.enter(self.id())?;
            lenders.all.push(lender.clone());
        }
        lender.add(self.id(), source)
    }

    fn finish_building(&self) {
        let mut lenders = lock(&self.0);
        lenders.is_built = true;
        lenders.all.iter().for_each(|lender| lender.leave(self.id()));
    }

    fn call(&self) -> Result<Vec<Call>> {
        let id = self.id();
        let enter = |lender: &Arc<Lender>| lender.enter(id).map(|()| Call(lender.clone(), id));
        lock(&self.0).all.iter().map(enter).collect()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&self.0).all.iter().for_each(|lender| lender.remove(self.id()));
    }
}

struct Call(Arc<Lender>, usize);

impl Drop for Call {
    fn drop(&mut self) {
        self.0.leave(self.1);
    }
}

thread_local! {
    /// A builder hides its backend, which may be wrapped, as by `rename_f`. So this is how a request
    /// tells the backend which block it is for.
    static ASKING: Cell<Option<Arc<Block>>> = const { Cell::new(None) };
}

/// The block that the current request to a builder is for.
pub(crate) fn block_being_built() -> Option<Arc<Block>> {
    let block = ASKING.take();
    ASKING.set(block.clone());
    block
}

/// Passes requests on, as those of one block.
struct Marking<'a> {
    inner: VarBuilder<'a>,
    block: std::sync::Weak<Block>,
}

impl<'a> Marking<'a> {
    fn ask(
        &self,
        device: &Device,
        request: impl FnOnce(VarBuilder<'a>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        // A block within a block asks first, and keeps the weight.
        let earlier = scopeguard::guard(ASKING.take(), |earlier| ASKING.set(earlier));
        let own = || self.block.upgrade().filter(|block| !lock(&block.0).is_built);
        ASKING.set(Option::clone(&earlier).or_else(own));
        request(self.inner.clone().set_device(device.clone()))
    }
}

impl SimpleBackend for Marking<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.ask(device, |vb| vb.get_with_hints_dtype(shape, name, init, dtype))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.ask(device, |vb| vb.get_unchecked_dtype(name, dtype))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.inner.contains_tensor(name)
    }
}
