//! Runs a repeated computation as one launch, on a device that can record its steps as a graph.
//!
//! The run then holds all of its tensors at once, and its intermediates are parts of one scratch tensor.
//! So it is replayed only if that moves nothing. Otherwise it goes step by step.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::Kernel;
use super::computation::{Graph, Operand, Origin};
use super::steps::{Steps, queue_kernel};
use crate::backend::{ALIGNMENT, ForkSafeMutex, Program};
use crate::error::Result;
use crate::mover::{self, Holds};
use crate::residency::Access;
use crate::shape::{DType, Layout};
use crate::tensor::Value;
use crate::units::MIB;

/// A graph of fewer steps is hardly quicker to launch than they are.
const LEAST_STEPS: usize = 4;
/// Recording takes about as long as so many runs.
const RUNS_BEFORE_RECORDING: u32 = 3;
/// Steps that make more than this outlast their launches anyway.
const MAX_SCRATCH: u64 = 64 * MIB;

pub(super) struct Plan {
    /// The places that the steps use, but for the intermediates.
    held: Vec<(usize, Access)>,
    /// Where each intermediate lies in the scratch tensor, by place.
    offsets: Vec<Option<u64>>,
    scratch: Layout,
    /// The bytes of the intermediates, whose own tensors stay blank.
    unused: u64,
    runs: AtomicU32,
    /// The devices keep their graphs under these. Each stream has its own, since a graph never runs twice at once.
    by_stream: ForkSafeMutex<Vec<Kernel>>,
}

impl Plan {
    pub fn of(graph: &Graph) -> Option<Self> {
        // A step with an empty grid leaves its outputs as zeros.
        if graph.steps.len() < LEAST_STEPS || graph.steps.iter().any(|it| it.grid.contains(&0)) {
            return None;
        }
        let intermediate_size = |place: usize| match &graph.places[place].origin {
            Origin::Output(layout) if !graph.places[place].escapes => Some(layout.size()),
            _ => None,
        };
        let mut accesses = vec![None; graph.places.len()];
        let mut offsets = vec![None; graph.places.len()];
        let mut vacant = HashMap::<u64, Vec<u64>>::new();
        let mut end = 0;
        for (index, step) in graph.steps.iter().enumerate() {
            let mut ended = Vec::new();
            for &operand in &step.operands {
                let Some(place) = operand.place() else { continue };
                let Some(size) = intermediate_size(place) else {
                    accesses[place].get_or_insert(match operand {
                        Operand::Create(_) => Access::Overwrite,
                        _ if graph.places[place].is_updated => Access::Update,
                        _ => Access::Read,
                    });
                    continue;
                };
                let size = size.next_multiple_of(ALIGNMENT);
                let offset = *offsets[place].get_or_insert_with(|| {
                    vacant.get_mut(&size).and_then(Vec::pop).unwrap_or_else(|| {
                        end += size;
                        end - size
                    })
                });
                if end > MAX_SCRATCH {
                    return None;
                } else if graph.places[place].last_use == index && !ended.contains(&(size, offset))
                {
                    ended.push((size, offset));
                }
            }
            ended.into_iter().for_each(|(size, it)| vacant.entry(size).or_default().push(it));
        }
        let held = accesses.into_iter().enumerate();
        Some(Self {
            held: held.filter_map(|(place, access)| Some((place, access?))).collect(),
            unused: (0..offsets.len()).filter_map(intermediate_size).sum(),
            offsets,
            scratch: Layout::new(DType::U8, [end]).ok()?,
            runs: AtomicU32::new(0),
            by_stream: ForkSafeMutex::default(),
        })
    }

    fn kernel(&self, stream: usize) -> Kernel {
        let mut kernels = self.by_stream.lock();
        let count = kernels.len().max(stream + 1);
        kernels.resize_with(count, || Kernel::new("a computation's steps"));
        kernels[stream].clone()
    }
}

/// All steps of one run, with their memory held.
pub(super) struct Replay {
    // Before the scratch tensor, which is then freed at once.
    pub holds: Holds,
    scratch: Value,
    kernel: Kernel,
    program: Arc<dyn Program>,
}

impl Replay {
    /// `None` if this run should go step by step.
    pub async fn prepare(steps: &Steps) -> Option<Self> {
        let plan = steps.computation.0.replay.as_ref()?;
        let device = steps.device();
        let mover = device.mover();
        let count = |runs| (runs < RUNS_BEFORE_RECORDING).then_some(runs + 1);
        let is_early = plan.runs.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count).is_ok();
        // A trace shows each kernel, and without pooling a memory checker sees each tensor.
        let is_watched = mover.link.streams.recorder.is_on() || !mover.capabilities.pooling;
        if is_early || is_watched || !device.executor().records_graphs() {
            return None;
        }
        let kernel = plan.kernel(steps.stream.id().0);
        let launches = || {
            let grids = steps.computation.0.steps.iter().map(|step| step.grid);
            steps.programs.iter().cloned().zip(grids).collect()
        };
        let program = kernel.graph(device, launches).await.ok()?;
        let scratch = Value::blank(device.clone(), plan.scratch.clone());
        let mut needs = steps.needs_of(plan.held.iter().copied());
        needs.push((scratch.storage(), Access::Overwrite));
        let request = mover::request(&needs).for_promiser();
        drop(needs);
        let holds = mover::acquire_in_place(mover, request, steps.stream.id(), plan.unused)?;
        Some(Self { holds, scratch, kernel, program })
    }

    pub fn submit(self, steps: &Steps) -> Result<()> {
        let Self { holds, scratch, kernel, program } = self;
        let plan = steps.computation.0.replay.as_ref().expect("it was prepared");
        let mut arguments = Vec::new();
        for index in 0..steps.count() {
            arguments.extend(steps.arguments(index, |place, storage| match plan.offsets[place] {
                Some(_) if storage.size == 0 => None,
                Some(offset) => {
                    let whole = holds.block(scratch.storage().key)?;
                    Some(whole.part(offset, storage.size.next_multiple_of(ALIGNMENT)))
                }
                None => holds.block(storage.key).cloned(),
            }));
        }
        // SAFETY: each step's program has checked its arguments. They are held, and those that are written have
        // no other user. Intermediates that share memory are never alive in one step.
        unsafe { queue_kernel(holds, steps.stream.id(), &kernel, &program, [1; 3], &arguments) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Computation;

    #[test]
    fn intermediates_share_memory_only_while_they_are_not_alive_together() {
        let kernel = Kernel::new("any");
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut builder = Computation::builder();
            let mut slots = vec![builder.input()];
            for _ in 0..40 {
                let mut step = builder.step(&kernel, 1);
                for _ in 0..3 {
                    step.input(slots[slots.len() - 1 - random.usize(..slots.len().min(5))]);
                }
                slots.extend([(); 2].map(|()| step.output(DType::U8, [random.u64(..4) * 200])));
            }
            let graph = builder.build(slots[60]).unwrap().0;
            let plan = graph.replay.as_ref().unwrap();
            assert_eq!(plan.held, [(0, Access::Read), (60, Access::Overwrite)]);
            for step in 0..40 {
                let alive = (1..=2 * step + 2).filter(|&it| graph.places[it].last_use >= step);
                let bytes = |place: usize| match &graph.places[place].origin {
                    Origin::Output(it) => plan.offsets[place].map(|at| (at, at + it.size())),
                    _ => None,
                };
                let mut taken: Vec<_> = alive.filter_map(bytes).filter(|it| it.0 < it.1).collect();
                taken.extend([(plan.scratch.size(), u64::MAX)]);
                taken.sort_unstable();
                assert!(taken.windows(2).all(|pair| pair[0].1 <= pair[1].0), "seed {seed}");
            }
            assert!(plan.scratch.size() <= 7 * (256 + 512 + 768), "seed {seed}");
        }
    }
}
