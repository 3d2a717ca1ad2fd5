//! A computation's signature and steps, and the builder that checks them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::replay::Plan;
use super::{IntoGrid, Kernel};
use crate::error::{Error, Result};
use crate::shape::{DType, IntoShape, Layout, Scalar, Tree};
use crate::tensor::Tensor;

/// What a computation takes in one place of its signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parameter {
    /// A tensor to read.
    Input,
    /// A tensor that is replaced by its updated value.
    Donated,
    /// A [`Tuple`](crate::Tuple) to read.
    Tuple,
    /// A [`Variable`](crate::Variable) to read, update or assign.
    Variable,
    /// A number.
    Scalar,
}

/// A tensor or a tuple within a computation that is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(Handle);

/// A variable parameter of a computation that is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VariableSlot(Handle);

/// A scalar parameter of a computation that is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScalarSlot(Handle);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Handle {
    builder: u64,
    place: usize,
}

/// Where the contents of one of a computation's places come from.
pub(super) enum Origin {
    /// The parameter with this index.
    Parameter(usize),
    Constant(Tensor),
    /// A step makes it.
    Output(Layout),
}

pub(super) struct Place {
    pub origin: Origin,
    /// Whether any step or result needs what it holds at the start.
    pub is_read: bool,
    /// Whether a step writes over what it holds.
    pub is_updated: bool,
    /// Whether it is returned, or assigned to a variable.
    pub escapes: bool,
    /// For a variable, the place that it is assigned from.
    pub assigned: Option<usize>,
    /// The last step that uses it, or `usize::MAX` if it outlives the computation.
    pub last_use: usize,
}

impl Place {
    pub fn is_written(&self) -> bool {
        self.is_updated || self.assigned.is_some()
    }
}

/// One argument of a step. The numbers are places.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Read(usize),
    Update(usize),
    Create(usize),
    Scalar(Scalar),
}

impl Operand {
    pub fn place(self) -> Option<usize> {
        match self {
            Self::Read(place) | Self::Update(place) | Self::Create(place) => Some(place),
            Self::Scalar(_) => None,
        }
    }
}

pub(super) struct Step {
    pub kernel: Kernel,
    pub operands: Vec<Operand>,
    pub grid: [u32; 3],
}

pub(super) struct Graph {
    pub parameters: Vec<Parameter>,
    pub places: Vec<Place>,
    pub steps: Vec<Step>,
    pub results: Tree<usize>,
    pub replay: Option<Plan>,
}

/// Kernel launches with a signature, to run any number of times with [`Device::run`].
///
/// Its steps run in order, and each holds only its own tensors on the device. So a computation can
/// use more memory than the budget. Clones are the same computation.
///
/// [`Device::run`]: crate::Device::run
#[derive(Clone)]
pub struct Computation(pub(super) Arc<Graph>);

impl Computation {
    /// Starts to describe one.
    pub fn builder() -> ComputationBuilder {
        static BUILDERS: AtomicU64 = AtomicU64::new(0);
        let graph = Graph {
            parameters: Vec::new(),
            places: Vec::new(),
            steps: Vec::new(),
            results: Tree::Hole,
            replay: None,
        };
        ComputationBuilder { id: BUILDERS.fetch_add(1, Ordering::Relaxed), graph, mistake: None }
    }

    /// What it takes, in the order in which arguments are given.
    pub fn parameters(&self) -> &[Parameter] {
        &self.0.parameters
    }
}

impl fmt::Debug for Computation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernels: Vec<_> = self.0.steps.iter().map(|step| step.kernel.name()).collect();
        write!(f, "Computation({:?}, {kernels:?})", self.parameters())
    }
}

/// Describes a [`Computation`]. A mistake is reported by [`build`](Self::build).
#[must_use]
pub struct ComputationBuilder {
    id: u64,
    graph: Graph,
    mistake: Option<Error>,
}

impl ComputationBuilder {
    /// Adds a parameter: a tensor to read.
    pub fn input(&mut self) -> Slot {
        Slot(self.parameter(Parameter::Input))
    }

    /// Adds a parameter: a tensor that steps may [update](StepBuilder::update). The caller's handle
    /// then holds the updated value.
    pub fn donated(&mut self) -> Slot {
        Slot(self.parameter(Parameter::Donated))
    }

    /// Adds a parameter: a tuple, which a step takes as one [input](StepBuilder::input).
    pub fn tuple(&mut self) -> Slot {
        Slot(self.parameter(Parameter::Tuple))
    }

    /// Adds a parameter: a variable.
    pub fn variable(&mut self) -> VariableSlot {
        VariableSlot(self.parameter(Parameter::Variable))
    }

    /// Adds a parameter: a number.
    pub fn scalar(&mut self) -> ScalarSlot {
        ScalarSlot(self.parameter(Parameter::Scalar))
    }

    /// A tensor that is the same in every run, to read or to return.
    pub fn constant(&mut self, tensor: &Tensor) -> Slot {
        Slot(self.place(Origin::Constant(tensor.clone())))
    }

    /// The value that a variable has when a run starts. A step that updates it updates the variable.
    pub fn value_of(&mut self, variable: VariableSlot) -> Slot {
        Slot(variable.0)
    }

    /// Makes `value`, as the last step leaves it, the variable's new value. Its shape may be any.
    pub fn assign(&mut self, variable: VariableSlot, value: Slot) {
        if let Some((variable, value)) = self.own(variable.0).zip(self.keep(value)) {
            self.graph.places[variable].assigned = Some(value);
        }
    }

    /// Adds a step, which runs `grid` workgroups of `kernel`. Its arguments follow in call order.
    pub fn step(&mut self, kernel: &Kernel, grid: impl IntoGrid) -> StepBuilder<'_> {
        let grid =
            self.checked(grid.into_grid().map_err(|error| kernel.blame(error))).unwrap_or_default();
        self.graph.steps.push(Step { kernel: kernel.clone(), operands: Vec::new(), grid });
        StepBuilder(self)
    }

    /// Ends the description. A run returns a tree of the form of `results`, with the values that
    /// the last step leaves.
    pub fn build(mut self, results: impl Into<Tree<Slot>>) -> Result<Computation> {
        let results = results.into();
        results.check_depth()?;
        self.graph.results = results.map(|&slot| self.keep(slot).unwrap_or_default());
        self.mistake.map_or(Ok(()), Err)?;
        self.graph.replay = Plan::of(&self.graph);
        Ok(Computation(Arc::new(self.graph)))
    }

    /// The step that was added last.
    pub(super) fn last_step(&mut self) -> StepBuilder<'_> {
        StepBuilder(self)
    }

    fn parameter(&mut self, kind: Parameter) -> Handle {
        self.graph.parameters.push(kind);
        self.place(Origin::Parameter(self.graph.parameters.len() - 1))
    }

    fn place(&mut self, origin: Origin) -> Handle {
        let last_use = if matches!(origin, Origin::Output(_)) { 0 } else { usize::MAX };
        self.graph.places.push(Place {
            origin,
            is_read: false,
            is_updated: false,
            escapes: false,
            assigned: None,
            last_use,
        });
        Handle { builder: self.id, place: self.graph.places.len() - 1 }
    }

    fn kind(&self, place: usize) -> Option<Parameter> {
        match self.graph.places[place].origin {
            Origin::Parameter(index) => Some(self.graph.parameters[index]),
            _ => None,
        }
    }

    /// Marks a tensor as needed after the last step.
    fn keep(&mut self, slot: Slot) -> Option<usize> {
        let index = self.own(slot.0)?;
        self.require(
            self.kind(index) != Some(Parameter::Tuple),
            "a tuple parameter can only be a step's input",
        )?;
        let place = &mut self.graph.places[index];
        (place.is_read, place.escapes, place.last_use) = (true, true, usize::MAX);
        Some(index)
    }

    fn own(&mut self, handle: Handle) -> Option<usize> {
        self.require(handle.builder == self.id, "a slot belongs to another computation")?;
        Some(handle.place)
    }

    fn require(&mut self, holds: bool, mistake: &str) -> Option<()> {
        self.checked(if holds { Ok(()) } else { Err(Error::invalid(mistake)) })
    }

    fn checked<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.mistake.get_or_insert(error)).ok()
    }
}

impl fmt::Debug for ComputationBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ComputationBuilder")
            .field("parameters", &self.graph.parameters)
            .finish_non_exhaustive()
    }
}

/// Adds the arguments of one step, in the kernel's order.
#[derive(Debug)]
pub struct StepBuilder<'a>(&'a mut ComputationBuilder);

impl StepBuilder<'_> {
    /// A tensor or a tuple that the kernel reads.
    pub fn input(&mut self, slot: Slot) -> &mut Self {
        self.add(slot.0, Operand::Read)
    }

    /// A tensor that the kernel reads and writes: a donated one, a variable's value, or an earlier
    /// step's output. Later steps see the new value in the same slot.
    pub fn update(&mut self, slot: Slot) -> &mut Self {
        if let Some(place) = self.0.own(slot.0) {
            let is_output = matches!(self.0.graph.places[place].origin, Origin::Output(_));
            let is_given_up =
                matches!(self.0.kind(place), Some(Parameter::Donated | Parameter::Variable));
            self.0.require(
                is_output || is_given_up,
                "a step may not write an input, a tuple or a constant",
            );
            self.0.graph.places[place].is_updated = true;
        }
        self.add(slot.0, Operand::Update)
    }

    /// A new tensor that the kernel writes. Bytes that it leaves out are unspecified.
    pub fn output(&mut self, dtype: DType, shape: impl IntoShape) -> Slot {
        let layout = self.0.checked(Layout::new(dtype, shape));
        let handle =
            self.0.place(Origin::Output(layout.unwrap_or(Layout::of(dtype, Default::default()))));
        self.add(handle, Operand::Create);
        Slot(handle)
    }

    /// A number that is the same in every run.
    pub fn scalar(&mut self, value: impl Into<Scalar>) -> &mut Self {
        self.push(Operand::Scalar(value.into()))
    }

    /// A number that each run gives.
    pub fn scalar_parameter(&mut self, slot: ScalarSlot) -> &mut Self {
        self.add(slot.0, Operand::Read)
    }

    fn add(&mut self, handle: Handle, operand: fn(usize) -> Operand) -> &mut Self {
        let Some(index) = self.0.own(handle) else { return self };
        let graph = &mut self.0.graph;
        let operand = operand(index);
        let place = &mut graph.places[index];
        (place.is_read, place.last_use) = (true, place.last_use.max(graph.steps.len() - 1));
        let mut earlier = graph.steps.last().into_iter().flat_map(|step| &step.operands);
        let both_read =
            |other: &Operand| matches!((other, operand), (Operand::Read(_), Operand::Read(_)));
        let clashes = earlier.any(|other| other.place() == Some(index) && !both_read(other));
        self.0.require(!clashes, "a step writes a slot that is also another of its arguments");
        self.push(operand)
    }

    fn push(&mut self, operand: Operand) -> &mut Self {
        if let Some(step) = self.0.graph.steps.last_mut() {
            step.operands.push(operand);
        }
        self
    }
}
