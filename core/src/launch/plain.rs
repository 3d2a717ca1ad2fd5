use std::future::IntoFuture;

use super::{
    Computation, ComputationBuilder, IntoGrid, Kernel, LaunchArgument, LaunchContext, Slot,
    Variable, run,
};
use crate::device::{ComputeStream, Device};
use crate::error::Result;
use crate::order::Completion;
use crate::shape::{DType, IntoShape, Scalar, Tree};
use crate::tensor::{Tensor, TensorMut, Tuple};

/// One launch of a kernel: give its arguments in the kernel's order, and await its `N` outputs.
///
/// It is a [`Computation`] of one step, and behaves as a [`LaunchContext`] does.
#[derive(Debug)]
#[must_use = "await it, or call `wait`"]
pub struct Launch<'a, const N: usize> {
    draft: Draft<'a>,
}

#[derive(Debug)]
struct Draft<'a> {
    device: Device,
    builder: ComputationBuilder,
    arguments: Vec<LaunchArgument<'a>>,
    outputs: Vec<Slot>,
    stream: Option<ComputeStream>,
    strict: bool,
}

impl Device {
    /// Prepares a launch of `kernel`, with one workgroup unless [`grid`](Launch::grid) says otherwise.
    pub fn launch<'a>(&self, kernel: &Kernel) -> Launch<'a, 0> {
        let mut builder = Computation::builder();
        builder.step(kernel, 1);
        let (arguments, outputs) = (Vec::new(), Vec::new());
        Launch {
            draft: Draft {
                device: self.clone(),
                builder,
                arguments,
                outputs,
                stream: None,
                strict: false,
            },
        }
    }
}

impl<'a, const N: usize> Launch<'a, N> {
    /// A tensor that the kernel reads.
    pub fn input(self, tensor: &'a Tensor) -> Self {
        self.reading(LaunchArgument::Input(tensor), ComputationBuilder::input)
    }

    /// A tuple that the kernel reads, as one argument.
    pub fn tuple(self, tuple: &'a Tuple) -> Self {
        self.reading(LaunchArgument::Tuple(tuple), ComputationBuilder::tuple)
    }

    /// A variable's value, which the kernel reads.
    pub fn read(self, variable: &'a Variable) -> Self {
        self.reading(LaunchArgument::Variable(variable), value_of_variable)
    }

    /// A tensor that the kernel reads and writes, as [`LaunchContext::donate`] describes.
    pub fn donate(self, tensor: &'a mut Tensor) -> Self {
        self.updating(LaunchArgument::Donated(tensor), ComputationBuilder::donated)
    }

    /// A writable tensor, which the kernel reads and writes in place.
    pub fn write(self, tensor: &'a mut TensorMut) -> Self {
        self.updating(LaunchArgument::Mutable(tensor), ComputationBuilder::donated)
    }

    /// A variable's value, which the kernel reads and writes: in place, unless a snapshot shares it.
    pub fn update(self, variable: &'a Variable) -> Self {
        self.updating(LaunchArgument::Variable(variable), value_of_variable)
    }

    /// A new tensor that the kernel writes, and that becomes the variable's value.
    pub fn assign(mut self, variable: &'a Variable, shape: impl IntoShape) -> Self {
        let builder = &mut self.draft.builder;
        let (slot, value) =
            (builder.variable(), builder.last_step().output(variable.dtype(), shape));
        builder.assign(slot, value);
        self.draft.arguments.push(LaunchArgument::Variable(variable));
        self
    }

    /// A number.
    pub fn scalar(mut self, value: impl Into<Scalar>) -> Self {
        self.draft.builder.last_step().scalar(value);
        self
    }

    /// How many workgroups run. With none, the kernel does not run.
    pub fn grid(mut self, workgroups: impl IntoGrid) -> Self {
        self.draft.builder.set_last_grid(workgroups.into_grid());
        self
    }

    /// As [`LaunchContext::on`].
    pub fn on(mut self, stream: &ComputeStream) -> Self {
        self.draft.stream = Some(stream.clone());
        self
    }

    /// As [`LaunchContext::strict`].
    pub fn strict(mut self) -> Self {
        self.draft.strict = true;
        self
    }

    /// Blocks until the kernel is queued. A browser cannot block, so it lacks this.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(self) -> Result<[Tensor; N]> {
        self.into_future().wait()
    }

    fn reading(
        mut self,
        argument: LaunchArgument<'a>,
        declare: fn(&mut ComputationBuilder) -> Slot,
    ) -> Self {
        let slot = declare(&mut self.draft.builder);
        self.draft.builder.last_step().input(slot);
        self.draft.arguments.push(argument);
        self
    }

    fn updating(
        mut self,
        argument: LaunchArgument<'a>,
        declare: fn(&mut ComputationBuilder) -> Slot,
    ) -> Self {
        let slot = declare(&mut self.draft.builder);
        self.draft.builder.last_step().update(slot);
        self.draft.arguments.push(argument);
        self
    }
}

fn value_of_variable(builder: &mut ComputationBuilder) -> Slot {
    let variable = builder.variable();
    builder.value_of(variable)
}

macro_rules! outputs {
    ($($count:literal)*) => {$(
        impl<'a> Launch<'a, $count> {
            /// A new tensor that the kernel writes. Bytes that it leaves out are unspecified.
            /// For more than eight outputs, build a [`Computation`].
            pub fn output(mut self, dtype: DType, shape: impl IntoShape) -> Launch<'a, { $count + 1 }> {
                let slot = self.draft.builder.last_step().output(dtype, shape);
                self.draft.outputs.push(slot);
                Launch { draft: self.draft }
            }
        }
    )*};
}

outputs!(0 1 2 3 4 5 6 7);

impl<'a, const N: usize> IntoFuture for Launch<'a, N> {
    type Output = Result<[Tensor; N]>;
    type IntoFuture = Completion<'a, [Tensor; N]>;

    fn into_future(self) -> Self::IntoFuture {
        let Draft { device, builder, arguments, outputs, stream, strict } = self.draft;
        device.clone().lazily(async move {
            let computation = builder.build(Tree::tuple(outputs))?;
            let results =
                run::run(LaunchContext { device, computation, arguments, stream, strict }).await?;
            let mut outputs = results.leaves();
            Ok(std::array::from_fn(|_| {
                outputs.next().expect("there is a leaf for each output").clone()
            }))
        })
    }
}
