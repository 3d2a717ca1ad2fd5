use std::future::IntoFuture;

use super::{Computation, IntoGrid, Kernel, LaunchArgument, LaunchContext, Variable, direct, run};
use crate::device::{ComputeStream, Device};
use crate::error::Result;
use crate::order::Completion;
use crate::shape::{DType, IntoShape, Layout, Scalar, Tree};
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
pub(super) struct Draft<'a> {
    pub device: Device,
    pub kernel: Kernel,
    pub given: Vec<Given<'a>>,
    pub grid: Result<[u32; 3]>,
    pub stream: Option<ComputeStream>,
    no_copy: bool,
}

/// One of the kernel's arguments.
#[derive(Debug)]
pub(super) enum Given<'a> {
    /// A variable here is only read.
    Argument(LaunchArgument<'a>),
    Output(Result<Layout>),
    Updated(&'a Variable),
    Assigned(&'a Variable, Result<Layout>),
}

/// What a kernel can read: a [`Tensor`] or a [`TensorMut`].
pub trait Readable: sealed::Readable {}

mod sealed {
    /// Nobody else may have a `TensorMut`'s tensor. A launch has it only until it is queued.
    #[derive(Debug)]
    pub struct Key;

    pub trait Readable {
        fn as_tensor(&self, key: Key) -> &crate::Tensor;
    }
}

impl Readable for Tensor {}
impl sealed::Readable for Tensor {
    fn as_tensor(&self, _: sealed::Key) -> &Tensor {
        self
    }
}

impl Readable for TensorMut {}
impl sealed::Readable for TensorMut {
    fn as_tensor(&self, _: sealed::Key) -> &Tensor {
        &self.0
    }
}

impl Device {
    /// Prepares a launch of `kernel`, with one workgroup unless [`grid`](Launch::grid) says otherwise.
    pub fn launch<'a>(&self, kernel: &Kernel) -> Launch<'a, 0> {
        let device = self.clone();
        let kernel = kernel.clone();
        let given = Vec::with_capacity(8);
        Launch {
            draft: Draft { device, kernel, given, grid: Ok([1; 3]), stream: None, no_copy: false },
        }
    }
}

impl<'a, const N: usize> Launch<'a, N> {
    /// A tensor that the kernel reads.
    pub fn input(self, tensor: &'a impl Readable) -> Self {
        self.with(Given::Argument(LaunchArgument::Input(tensor.as_tensor(sealed::Key))))
    }

    /// A tuple that the kernel reads, as one argument.
    pub fn tuple(self, tuple: &'a Tuple) -> Self {
        self.with(Given::Argument(LaunchArgument::Tuple(tuple)))
    }

    /// A variable's value, which the kernel reads.
    pub fn read(self, variable: &'a Variable) -> Self {
        self.with(Given::Argument(LaunchArgument::Variable(variable)))
    }

    /// A tensor that the kernel reads and writes, as [`LaunchContext::donate`] describes.
    pub fn donate(self, tensor: &'a mut Tensor) -> Self {
        self.with(Given::Argument(LaunchArgument::Donated(tensor)))
    }

    /// A writable tensor, which the kernel reads and writes in place.
    pub fn write(self, tensor: &'a mut TensorMut) -> Self {
        self.with(Given::Argument(LaunchArgument::Mutable(tensor)))
    }

    /// A variable's value, which the kernel reads and writes: in place, unless a snapshot shares it.
    pub fn update(self, variable: &'a Variable) -> Self {
        self.with(Given::Updated(variable))
    }

    /// A new tensor that the kernel writes, and that becomes the variable's value.
    pub fn assign(self, variable: &'a Variable, shape: impl IntoShape) -> Self {
        self.with(Given::Assigned(variable, Layout::new(variable.dtype(), shape)))
    }

    /// A number. Give a literal its suffix: `0.5` is an `f64`, and `2` an `i32`.
    pub fn scalar(self, value: impl Into<Scalar>) -> Self {
        self.with(Given::Argument(LaunchArgument::Scalar(value.into())))
    }

    /// How many workgroups run. With zero, the kernel does not run.
    pub fn grid(mut self, workgroups: impl IntoGrid) -> Self {
        self.draft.grid = workgroups.into_grid();
        self
    }

    /// As [`LaunchContext::on`].
    pub fn on(mut self, stream: &ComputeStream) -> Self {
        self.draft.stream = Some(stream.clone());
        self
    }

    /// As [`LaunchContext::no_copy`].
    pub fn no_copy(mut self) -> Self {
        self.draft.no_copy = true;
        self
    }

    /// Blocks until the kernel is queued. A browser cannot block, so it lacks this.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(self) -> Result<[Tensor; N]> {
        self.into_future().wait()
    }

    fn with(mut self, given: Given<'a>) -> Self {
        self.draft.given.push(given);
        self
    }
}

impl<'a> Draft<'a> {
    /// The same launch, as a run of a computation.
    fn into_run(self) -> Result<LaunchContext<'a>> {
        let Self { device, kernel, given, grid, stream, no_copy } = self;
        let mut builder = Computation::builder();
        let mut arguments = Vec::new();
        let mut outputs = Vec::new();
        builder.step(&kernel, grid?);
        for given in given {
            let (argument, is_updated) = match given {
                Given::Argument(LaunchArgument::Scalar(value)) => {
                    builder.last_step().scalar(value);
                    continue;
                }
                Given::Output(layout) => {
                    let Layout { dtype, shape, .. } = layout?;
                    outputs.push(builder.last_step().output(dtype, shape));
                    continue;
                }
                Given::Assigned(variable, layout) => {
                    let (slot, Layout { dtype, shape, .. }) = (builder.variable(), layout?);
                    let value = builder.last_step().output(dtype, shape);
                    builder.assign(slot, value);
                    arguments.push(LaunchArgument::Variable(variable));
                    continue;
                }
                Given::Argument(argument) => {
                    let is_updated =
                        matches!(argument, LaunchArgument::Donated(_) | LaunchArgument::Mutable(_));
                    (argument, is_updated)
                }
                Given::Updated(variable) => (LaunchArgument::Variable(variable), true),
            };
            let slot = match argument {
                LaunchArgument::Tuple(_) => builder.tuple(),
                LaunchArgument::Variable(_) => {
                    let variable = builder.variable();
                    builder.value_of(variable)
                }
                _ if is_updated => builder.donated(),
                _ => builder.input(),
            };
            if is_updated {
                builder.last_step().update(slot);
            } else {
                builder.last_step().input(slot);
            }
            arguments.push(argument);
        }
        let computation = builder.build(Tree::tuple(outputs))?;
        Ok(LaunchContext { device, computation, arguments, stream, no_copy })
    }
}

macro_rules! outputs {
    ($($count:literal)*) => {$(
        impl<'a> Launch<'a, $count> {
            /// A new tensor that the kernel writes. Bytes that it leaves out are unspecified.
            /// For more than eight outputs, build a [`Computation`].
            pub fn output(mut self, dtype: DType, shape: impl IntoShape) -> Launch<'a, { $count + 1 }> {
                self.draft.given.push(Given::Output(Layout::new(dtype, shape)));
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
        let draft = self.draft;
        Completion::on(&draft.device.mover().tasks.clone(), async move {
            if direct::is_possible(&draft) {
                return direct::run(&draft).await;
            }
            let results = Box::pin(run::run(draft.into_run()?)).await?;
            let mut outputs = results.leaves();
            Ok(std::array::from_fn(|_| {
                outputs.next().expect("there is a leaf for each output").clone()
            }))
        })
    }
}
