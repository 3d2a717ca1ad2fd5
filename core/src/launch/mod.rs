//! Kernels, and the computations that run them on tensors and variables.
//!
//! There is one way to run a kernel: a [`Launch`] builds a [`Computation`] of one step, and runs it
//! through a [`LaunchContext`].

mod binding;
mod computation;
mod context;
mod direct;
mod kernel;
mod plain;
mod replay;
mod run;
mod steps;
mod variable;

pub use computation::{
    Computation, ComputationBuilder, Parameter, ScalarSlot, Slot, StepBuilder, VariableSlot,
};
pub use context::{LaunchArgument, LaunchContext};
pub use kernel::{IntoGrid, Kernel};
pub use plain::{Launch, Readable};
pub use variable::Variable;
