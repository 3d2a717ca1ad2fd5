use std::future::IntoFuture;

use super::{Computation, Variable, run};
use crate::device::{ComputeStream, Device};
use crate::error::Result;
use crate::order::Completion;
use crate::shape::{Scalar, Tree};
use crate::tensor::{Tensor, TensorMut, Tuple};

/// What one run of a [`Computation`] is given for one parameter.
#[derive(Debug)]
#[non_exhaustive]
pub enum LaunchArgument<'a> {
    /// For an input.
    Input(&'a Tensor),
    /// For a donated parameter.
    Donated(&'a mut Tensor),
    /// For a donated parameter too. It is always written in place.
    Mutable(&'a mut TensorMut),
    /// For a tuple.
    Tuple(&'a Tuple),
    /// For a variable.
    Variable(&'a Variable),
    /// For a scalar.
    Scalar(Scalar),
}

/// One run of a [`Computation`]: give an argument for each parameter, in order, and await it.
///
/// It completes when the work is queued, not when it has finished. At that moment donors are
/// replaced and variables are updated, all together. A run that is refused or dropped before then
/// changes nothing. A later failure shows in the tensors that the run wrote.
///
/// Runs that update the same variable take effect one after the other, and none is lost.
#[derive(Debug)]
#[must_use = "await it, or call `wait`"]
pub struct LaunchContext<'a> {
    pub(super) device: Device,
    pub(super) computation: Computation,
    pub(super) arguments: Vec<LaunchArgument<'a>>,
    pub(super) stream: Option<ComputeStream>,
    pub(super) no_copy: bool,
}

impl Device {
    /// Prepares a run of `computation`.
    pub fn run<'a>(&self, computation: &Computation) -> LaunchContext<'a> {
        let device = self.clone();
        let computation = computation.clone();
        LaunchContext { device, computation, arguments: Vec::new(), stream: None, no_copy: false }
    }
}

impl<'a> LaunchContext<'a> {
    /// Gives a tensor to read.
    pub fn input(self, tensor: &'a Tensor) -> Self {
        self.with(LaunchArgument::Input(tensor))
    }

    /// Gives a tensor to update, and replaces it with its new value. That happens in place if this
    /// is its only handle. Otherwise it is copied first, and the other handles keep the old value.
    pub fn donate(self, tensor: &'a mut Tensor) -> Self {
        self.with(LaunchArgument::Donated(tensor))
    }

    /// Gives a writable tensor for a donated parameter that is neither a result nor assigned to a
    /// variable.
    pub fn write(self, tensor: &'a mut TensorMut) -> Self {
        self.with(LaunchArgument::Mutable(tensor))
    }

    /// Gives a tuple.
    pub fn tuple(self, tuple: &'a Tuple) -> Self {
        self.with(LaunchArgument::Tuple(tuple))
    }

    /// Gives a variable. Updating its value is a donation, with the variable as the handle.
    pub fn variable(self, variable: &'a Variable) -> Self {
        self.with(LaunchArgument::Variable(variable))
    }

    /// Gives a number.
    pub fn scalar(self, value: impl Into<Scalar>) -> Self {
        self.with(LaunchArgument::Scalar(value.into()))
    }

    /// Queues the work on `stream`, not on the device's own compute stream.
    pub fn on(mut self, stream: &ComputeStream) -> Self {
        self.stream = Some(stream.clone());
        self
    }

    /// Refuses the run, as [`Shared`](crate::ErrorKind::Shared), if a donation would need a copy.
    pub fn no_copy(mut self) -> Self {
        self.no_copy = true;
        self
    }

    /// The arguments so far.
    pub fn arguments(&self) -> &[LaunchArgument<'a>] {
        &self.arguments
    }

    /// Blocks until the work is queued. A browser cannot block, so it lacks this.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(self) -> Result<Tree<Tensor>> {
        self.into_future().wait()
    }

    fn with(mut self, argument: LaunchArgument<'a>) -> Self {
        self.arguments.push(argument);
        self
    }
}

impl<'a> IntoFuture for LaunchContext<'a> {
    type Output = Result<Tree<Tensor>>;
    type IntoFuture = Completion<'a, Tree<Tensor>>;

    fn into_future(self) -> Self::IntoFuture {
        self.device.clone().lazily(run::run(self))
    }
}
