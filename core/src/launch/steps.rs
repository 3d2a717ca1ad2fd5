//! Turns a computation's places into kernel arguments, and queues its steps.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::computation::{Operand, Step};
use super::{Computation, Kernel};
use crate::backend::{Argument, Program, Span, TensorArgument, TupleArgument};
use crate::device::{ComputeStream, Device};
use crate::error::Result;
use crate::mover::{self, Holds, Storage};
use crate::order::{Operation, StreamId};
use crate::residency::Access;
use crate::shape::{Scalar, Tree};
use crate::tensor::{Lease, Tensor, Tuple};
use crate::trace::Label;

type Needs<'a> = SmallVec<[(&'a Storage, Access); 6]>;

/// What a place holds during one run.
pub(super) enum Content {
    Tensor(Tensor),
    Tuple(TupleLeases),
    Scalar(Scalar),
    /// A variable that is only assigned, or a tensor after its last use.
    Nothing,
}

/// A run's own leases on a tuple, which the user may drop while steps are left.
pub(super) struct TupleLeases {
    /// The root's comes first.
    tables: Vec<Lease>,
    leaves: Tree<Lease>,
}

impl From<&Tuple> for TupleLeases {
    fn from(tuple: &Tuple) -> Self {
        let tables = tuple.with_nested().into_iter().map(|tuple| tuple.table.clone()).collect();
        Self { tables, leaves: tuple.leases().map(|&lease| lease.clone()) }
    }
}

/// Everything that a run's steps need. It borrows nothing, so a task can finish it.
pub(super) struct Steps {
    pub contents: Vec<Content>,
    pub programs: Vec<Arc<dyn Program>>,
    pub computation: Computation,
    pub stream: ComputeStream,
}

impl Steps {
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    pub fn count(&self) -> usize {
        self.programs.len()
    }

    pub fn step(&self, index: usize) -> &Step {
        &self.computation.0.steps[index]
    }

    pub fn tensor(&self, place: usize) -> Option<&Tensor> {
        match &self.contents[place] {
            Content::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Refuses what can be known to fail, before any step is queued.
    pub fn check(&self) -> Result<()> {
        for (index, program) in self.programs.iter().enumerate() {
            let step = self.step(index);
            let checked = program.check(step.grid, &self.arguments(index, |_, _| None));
            checked.map_err(|error| step.kernel.blame(error))?;
        }
        Ok(())
    }

    /// Refuses steps whose tensors have failed, or cannot be on the device together now.
    pub fn check_memory(&self, steps: Range<usize>) -> Result<()> {
        steps.into_iter().try_for_each(|index| {
            let checked =
                mover::check_acquirable(self.device().mover(), &mover::request(&self.needs(index)));
            checked.map_err(|error| self.step(index).kernel.blame(error))
        })
    }

    /// The tensors that the steps from `first` on write.
    pub fn written_from(&self, first: usize) -> impl Iterator<Item = &Storage> {
        let needs = (first..self.count()).flat_map(|index| self.needs(index));
        needs.filter(|(_, access)| *access != Access::Read).map(|(storage, _)| storage)
    }

    /// The run has waited for others' promises, so any that is left is its own.
    pub async fn acquire(&self, index: usize) -> Result<Holds> {
        let request = mover::request(&self.needs(index)).for_promiser();
        let holds = mover::acquire(self.device().mover(), request, self.stream.id()).await;
        holds.map_err(|error| self.step(index).kernel.blame(error))
    }

    pub fn submit(&self, index: usize, holds: Holds) -> Result<()> {
        let step = self.step(index);
        let program = &self.programs[index];
        let arguments = self.arguments(index, |_, storage| holds.block(storage.key).cloned());
        // SAFETY: the program is this device's and has checked the arguments. They are held, and
        // those that it writes have no other user.
        unsafe {
            queue_kernel(holds, self.stream.id(), &step.kernel, program, step.grid, &arguments)
        }
    }

    /// Queues steps one by one, and frees each intermediate tensor after its last use.
    pub async fn queue(&mut self, steps: Range<usize>) -> Result<()> {
        for index in steps {
            let holds = self.acquire(index).await?;
            self.submit(index, holds)?;
            self.release(index);
        }
        Ok(())
    }

    pub fn release(&mut self, index: usize) {
        let graph = &self.computation.0;
        for place in graph.steps[index].operands.iter().filter_map(|operand| operand.place()) {
            if graph.places[place].last_use == index {
                self.contents[place] = Content::Nothing;
            }
        }
    }

    fn needs(&self, index: usize) -> Needs<'_> {
        self.needs_of(self.step(index).operands.iter().filter_map(|&operand| match operand {
            Operand::Read(place) => Some((place, Access::Read)),
            Operand::Update(place) => Some((place, Access::Update)),
            Operand::Create(place) => Some((place, Access::Overwrite)),
            Operand::Scalar(_) => None,
        }))
    }

    pub fn needs_of(&self, places: impl Iterator<Item = (usize, Access)>) -> Needs<'_> {
        let mut needs = SmallVec::new();
        for (place, access) in places {
            match &self.contents[place] {
                Content::Tensor(tensor) => needs.push((tensor.0.storage(), access)),
                Content::Tuple(tuple) => {
                    let leases = tuple.tables.iter().chain(tuple.leaves.leaves());
                    needs.extend(leases.map(|lease| (lease.tensor.0.storage(), Access::Read)));
                }
                Content::Scalar(_) | Content::Nothing => {}
            }
        }
        needs
    }

    /// `block` gives the memory of a place's storage.
    pub fn arguments(
        &self,
        index: usize,
        block: impl Fn(usize, &Storage) -> Option<Span>,
    ) -> SmallVec<[Argument; 6]> {
        let marshal = |&operand: &Operand| {
            let (place, writable) = match operand {
                Operand::Scalar(value) => return Argument::Scalar(value),
                Operand::Read(place) => (place, false),
                Operand::Update(place) | Operand::Create(place) => (place, true),
            };
            let describe = |tensor: &Tensor, writable| {
                describe(tensor, writable, block(place, tensor.0.storage()).as_ref())
            };
            match &self.contents[place] {
                Content::Tensor(tensor) => Argument::Tensor(describe(tensor, writable)),
                Content::Scalar(value) => Argument::Scalar(*value),
                Content::Tuple(tuple) => Argument::Tuple(TupleArgument {
                    table: describe(&tuple.tables[0].tensor, false).span,
                    leaves: tuple.leaves.map(|lease| describe(&lease.tensor, false)),
                }),
                Content::Nothing => unreachable!("a place is filled until its last use"),
            }
        };
        self.step(index).operands.iter().map(marshal).collect()
    }
}

pub(super) fn describe(tensor: &Tensor, writable: bool, block: Option<&Span>) -> TensorArgument {
    let dtype = tensor.dtype();
    let shape = tensor.shape().clone();
    let span = block.map(|block| tensor.0.within(block));
    TensorArgument { dtype, shape, size: tensor.byte_len(), writable, span }
}

/// # Safety
///
/// As for `Stream::launch`, with the memory that `holds` has, except that the grid may be empty.
pub(super) unsafe fn queue_kernel(
    mut holds: Holds,
    stream: StreamId,
    kernel: &Kernel,
    program: &Arc<dyn Program>,
    grid: [u32; 3],
    arguments: &[Argument],
) -> Result<()> {
    if grid.contains(&0) {
        return Ok(());
    }
    let label =
        Label::kernel(if holds.is_traced() { kernel.name().to_owned() } else { String::new() });
    let operation = Operation { keep: Some(program.clone()), ..Operation::new(label) };
    // SAFETY: the caller's promise.
    let work = holds
        .submit(stream, operation, |stream| unsafe { stream.launch(program, grid, arguments) });
    work.check().map_err(|error| kernel.blame(error))
}
