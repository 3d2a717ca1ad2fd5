//! Launches that follow one another, as one CUDA graph. It takes the arguments of all of them, in order.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUgraphNode, CUstream};
use tensorferry_core::__private::{GraphStep, Mutex};
use tensorferry_core::backend::{Argument, Program};
use tensorferry_core::{Error, ErrorKind, Result};

use super::api::KernelNode;
use super::context::Context;
use super::driver::{Handle, call};
use super::program::{CudaProgram, Values, pointers_to, values_of};

pub(crate) struct Graph {
    context: Arc<Context>,
    /// Its nodes name those of the executable graph.
    description: Handle<CUgraph>,
    executable: Handle<CUgraphExec>,
    nodes: Mutex<Vec<Node>>,
}

struct Node {
    raw: Handle<CUgraphNode>,
    program: Arc<CudaProgram>,
    grid: [u32; 3],
    /// What the executable graph has for its arguments.
    values: Values,
}

impl Graph {
    /// Whatever fails, the steps can still be launched one by one, so the graph is then not supported.
    pub fn record(context: Arc<Context>, steps: Vec<GraphStep>) -> Result<Self> {
        let mut graph = Self {
            context: context.clone(),
            description: Handle(null_mut()),
            executable: Handle(null_mut()),
            nodes: Mutex::default(),
        };
        // SAFETY: the results outlive the calls, and each node keeps its module loaded.
        let recorded = context.enter(|| unsafe {
            call!(cuGraphCreate(&mut graph.description.0, 0))?;
            steps.into_iter().try_for_each(|step| graph.add(step))?;
            call!(cuGraphInstantiateWithFlags(&mut graph.executable.0, graph.description.0, 0))
        });
        recorded.map(|()| graph).map_err(|error| {
            log::warn!("a computation will run step by step: {error}");
            Error::new(ErrorKind::Unsupported, error.to_string())
        })
    }

    /// The context is current.
    fn add(&mut self, (program, grid): GraphStep) -> Result<()> {
        let program: Arc<dyn Any + Send + Sync> = program;
        let program = program.downcast::<CudaProgram>().map_err(|_| {
            Error::new(ErrorKind::InvalidInput, "a step's program is of another backend")
        })?;
        let nodes = self.nodes.get_mut();
        let before = nodes.last().map(|node| node.raw.0);
        let after = before.as_ref().map_or(null(), std::ptr::from_ref);
        let values = Values::from_elem(0, program.parameter_count());
        let mut node = Node { raw: Handle(null_mut()), program, grid, values };
        let mut raw = null_mut();
        // SAFETY: there is a value for each parameter, which the driver copies.
        node.describe(&mut node.values.clone(), |it| unsafe {
            call!(cuGraphAddKernelNode_v2(
                &mut raw,
                self.description.0,
                after,
                before.iter().len(),
                it
            ))
        })?;
        node.raw = Handle(raw);
        nodes.push(node);
        Ok(())
    }

    /// # Safety
    ///
    /// As for `Stream::launch`, for each step, and the context is current.
    pub unsafe fn launch(&self, stream: CUstream, mut arguments: &[Argument]) -> Result<()> {
        let mut nodes = self.nodes.lock();
        for node in nodes.iter_mut() {
            let own = arguments.split_off(..node.values.len()).expect("each step was checked");
            let mut values = values_of(own)?;
            if values != node.values {
                // SAFETY: as in `add`. Launches that are queued keep the values that they had.
                node.describe(&mut values, |it| unsafe {
                    call!(cuGraphExecKernelNodeSetParams_v2(self.executable.0, node.raw.0, it))
                })?;
                node.values = values;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(self.executable.0, stream)) }
    }
}

impl Node {
    fn describe(
        &self,
        values: &mut Values,
        to: impl FnOnce(&KernelNode) -> Result<()>,
    ) -> Result<()> {
        to(&KernelNode {
            function: self.program.function.0,
            grid: self.grid,
            threads: self.program.threads,
            shared_memory: self.program.shared_memory,
            arguments: pointers_to(values).as_mut_ptr(),
            unused: [null_mut::<c_void>(); 3],
        })
    }
}

impl Program for Graph {
    fn check(&self, _: [u32; 3], _: &[Argument]) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "a graph's steps are checked by their own programs"))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: each launch kept the graph until it had ended.
        self.context.clean_up(|| unsafe {
            if !self.executable.0.is_null() {
                call!(cuGraphExecDestroy(self.executable.0))?;
            }
            if self.description.0.is_null() {
                Ok(())
            } else {
                call!(cuGraphDestroy(self.description.0))
            }
        });
    }
}
