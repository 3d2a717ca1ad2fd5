//! A user's kernel, loaded into a context.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUjit_option, CUmodule, CUstream};
use smallvec::SmallVec;
use tensorferry_core::backend::{Argument, Program, Span};
use tensorferry_core::{Error, ErrorKind, Result};

use super::context::Context;
use super::driver::{Handle, call};
use super::nvrtc::{self, Compiled};
use super::signature::{self, Signature};
use crate::Source;

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

pub(crate) struct CudaProgram {
    context: Arc<Context>,
    module: Handle<CUmodule>,
    pub function: Handle<CUfunction>,
    signature: Signature,
    pub threads: [u32; 3],
    pub shared_memory: u32,
}

impl CudaProgram {
    pub fn load(context: Arc<Context>, source: &Source) -> Result<Self> {
        let threads = source.threads.clone()?;
        let shared_memory = source.shared_memory;
        let compiled = compile(&context, source)?;
        let signature = Signature::parse(&compiled.ptx, &source.entry)?;
        let image = compiled.cubin.map_or_else(
            || nvrtc::c_string(&compiled.ptx).map(|ptx| ptx.into_bytes_with_nul()),
            Ok,
        )?;
        let module = Handle(context.enter(|| load_module(&image))?);
        let mut program = Self {
            context: context.clone(),
            module,
            function: Handle(null_mut()),
            signature,
            threads,
            shared_memory,
        };
        let entry = nvrtc::c_string(&source.entry)?;
        let mut limit = 0;
        // SAFETY: the module is loaded, and the name and the results outlive the calls.
        context.enter(|| unsafe {
            call!(cuModuleGetFunction(&mut program.function.0, module.0, entry.as_ptr()))?;
            call!(cuFuncGetAttribute(
                &mut limit,
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                program.function.0
            ))
        })?;
        if !(1..=limit as u128).contains(&threads.map(u128::from).iter().product()) {
            let message =
                format!("a block of {threads:?} threads is not within 1 and the limit of {limit}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(program)
    }

    pub fn parameter_count(&self) -> usize {
        self.signature.parameter_count()
    }

    /// # Safety
    ///
    /// As for `Stream::launch`, and the context is current.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        [x, y, z]: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let mut values = values_of(arguments)?;
        let mut pointers = pointers_to(&mut values);
        let ([i, j, k], shared) = (self.threads, self.shared_memory);
        // SAFETY: `check` matched the values to the parameters, and the source's maker vouched for the rest.
        unsafe {
            call!(cuLaunchKernel(
                self.function.0,
                x,
                y,
                z,
                i,
                j,
                k,
                shared,
                stream,
                pointers.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}

/// A launch's arguments. The driver reads as many of each one's bytes as its parameter has.
pub(crate) type Values = SmallVec<[u128; 12]>;

pub(crate) fn values_of(arguments: &[Argument]) -> Result<Values> {
    let address = |span: &Option<Span>| u128::from(span.as_ref().map_or(0, Span::address));
    let mut values = Values::new();
    for argument in arguments {
        values.push(match argument {
            Argument::Tensor(tensor) => address(&tensor.span),
            Argument::Tuple(tuple) => address(&tuple.table),
            Argument::Scalar(value) => {
                value.as_bytes().iter().rfold(0, |bits, &byte| bits << 8 | u128::from(byte))
            }
            _ => {
                let message = "CUDA cannot pass this kind of argument";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        });
    }
    Ok(values)
}

pub(crate) fn pointers_to(values: &mut Values) -> SmallVec<[*mut c_void; 12]> {
    values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect()
}

fn compile(context: &Context, source: &Source) -> Result<Compiled> {
    if source.is_ptx {
        return Ok(Compiled { ptx: source.code.clone(), cubin: None });
    }
    context
        .compiler()?
        .compile(&signature::with_kinds(&source.code, &source.entry), &source.options)
}

/// The context is current.
fn load_module(image: &[u8]) -> Result<CUmodule> {
    let mut module = null_mut();
    let mut log = vec![0u8; 16 << 10];
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values =
        [log.as_mut_ptr().cast::<c_void>(), std::ptr::without_provenance_mut(log.len())];
    // SAFETY: the image is a whole cubin or ends in a zero, and the log has the size that is given.
    let loaded = unsafe {
        call!(cuModuleLoadDataEx(
            &mut module,
            image.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))
    };
    loaded.map(|()| module).map_err(|error| match error.kind() {
        ErrorKind::Backend => {
            Error::new(ErrorKind::Compile, format!("{error} {}", nvrtc::text(&log)).trim_end())
        }
        _ => error,
    })
}

impl Program for CudaProgram {
    fn check(&self, grid: [u32; 3], arguments: &[Argument]) -> Result<()> {
        if grid.iter().zip(MAX_GRID).any(|(&count, limit)| count > limit) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("a grid of {grid:?} is above the limit of {MAX_GRID:?}"),
            ));
        }
        self.signature.check(arguments)
    }
}

impl Drop for CudaProgram {
    fn drop(&mut self) {
        // SAFETY: each launch kept the program until it had ended.
        self.context.clean_up(|| unsafe { call!(cuModuleUnload(self.module.0)) });
    }
}
