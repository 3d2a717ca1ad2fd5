//! Finds out what a WGSL entry point binds, and checks a launch against it.

use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, Module, ScalarKind, StorageAccess, TypeInner};
use tensorferry_core::backend::{Argument, COPY_ALIGNMENT, TensorArgument};
use tensorferry_core::{DType, Error, ErrorKind, Result, Scalar};

use crate::Source;

pub(crate) struct StorageBinding {
    pub index: u32,
    pub writable: bool,
    /// The size of its type, with one element in a runtime-sized array.
    pub least_size: u64,
}

pub(crate) struct UniformBinding {
    pub index: u32,
    pub size: u64,
    /// The offset and the type of each number in it.
    numbers: Vec<(usize, Option<DType>)>,
}

pub(crate) struct Reflection {
    pub module: Module,
    pub storage: Vec<StorageBinding>,
    pub uniform: Option<UniformBinding>,
}

impl Reflection {
    pub fn of(source: &Source) -> Result<Self> {
        let failed = |message: String| Error::new(ErrorKind::Compile, message.trim());
        let code = &source.code;
        let module = naga::front::wgsl::parse_str(code)
            .map_err(|error| failed(error.emit_to_string(code)))?;
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
        let info = info.map_err(|error| failed(error.emit_to_string(code)))?;
        let entry = module.entry_points.iter().position(|entry| entry.name == source.entry);
        let uses = info.get_entry_point(
            entry.ok_or_else(|| failed(format!("there is no entry point {:?}", source.entry)))?,
        );

        let mut storage = Vec::new();
        let mut uniform = None;
        for (handle, variable) in module.global_variables.iter() {
            let Some(binding) = variable.binding.filter(|_| !uses[handle].is_empty()) else {
                continue;
            };
            let index = binding.binding;
            let size = u64::from(module.types[variable.ty].inner.size(module.to_ctx()));
            match variable.space {
                AddressSpace::Storage { access } if binding.group == 0 => {
                    storage.push(StorageBinding {
                        index,
                        writable: access.contains(StorageAccess::STORE),
                        least_size: size,
                    });
                }
                AddressSpace::Uniform if binding.group == 0 && uniform.is_none() => {
                    uniform = Some(UniformBinding {
                        index,
                        size,
                        numbers: numbers(&module, variable.ty, 0),
                    });
                }
                _ => {
                    let name = variable.name.as_deref().unwrap_or_default();
                    return Err(failed(format!(
                        "`{name}` cannot be bound: a kernel has storage buffers and one uniform, all in group 0"
                    )));
                }
            }
        }
        Ok(Self { module, storage, uniform })
    }

    /// The module with every storage binding declared `read_write`.
    pub fn all_writable(&self) -> Module {
        let mut module = self.module.clone();
        for (_, variable) in module.global_variables.iter_mut() {
            if let AddressSpace::Storage { access } = &mut variable.space {
                *access |= StorageAccess::LOAD | StorageAccess::STORE;
            }
        }
        module
    }

    pub fn check(&self, arguments: &[Argument], largest_binding: u64) -> Result<()> {
        let tensors: Vec<_> = tensors(arguments).collect();
        for binding in &self.storage {
            let index = binding.index;
            let tensor = tensors.get(index as usize).ok_or_else(|| {
                refusal(format!("binding {index} has no tensor among the arguments"))
            })?;
            let size = tensor.size.next_multiple_of(COPY_ALIGNMENT);
            if binding.writable && !tensor.writable {
                return Err(refusal(format!(
                    "binding {index} is an input, but the kernel declares it writable: make it `read`"
                )));
            } else if size > largest_binding {
                return Err(refusal(format!(
                    "binding {index} has {size} bytes, above the device's limit of {largest_binding} for a binding"
                )));
            } else if size > 0 && size < binding.least_size {
                return Err(refusal(format!(
                    "binding {index} has {size} bytes, but its type needs {}",
                    binding.least_size
                )));
            }
        }
        let Some(uniform) = &self.uniform else { return Ok(()) };
        if uniform.index as usize != tensors.len() {
            let index = uniform.index;
            let count = tensors.len();
            return Err(refusal(format!(
                "the uniform is binding {index}, but must follow the {count} tensor arguments"
            )));
        }
        if !scalars(arguments)
            .map(|value| Some(value.dtype()))
            .eq(uniform.numbers.iter().map(|&(_, dtype)| dtype))
        {
            let given: Vec<_> = scalars(arguments).map(|value| value.dtype().name()).collect();
            let taken: Vec<_> =
                uniform.numbers.iter().map(|(_, dtype)| dtype.map_or("?", DType::name)).collect();
            return Err(refusal(format!(
                "the scalar arguments are {given:?}, but the uniform holds {taken:?}"
            )));
        }
        Ok(())
    }
}

impl UniformBinding {
    /// Its bytes, with the padding that some APIs read.
    pub fn len(&self) -> usize {
        self.size.next_multiple_of(16) as usize
    }

    pub fn contents(&self, arguments: &[Argument]) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        for (value, &(offset, _)) in scalars(arguments).zip(&self.numbers) {
            bytes[offset..][..value.as_bytes().len()].copy_from_slice(value.as_bytes());
        }
        bytes
    }
}

pub(crate) fn tensors(arguments: &[Argument]) -> impl Iterator<Item = &TensorArgument> {
    arguments.iter().filter_map(|argument| {
        if let Argument::Tensor(tensor) = argument { Some(tensor) } else { None }
    })
}

fn scalars(arguments: &[Argument]) -> impl Iterator<Item = &Scalar> {
    arguments.iter().filter_map(|argument| {
        if let Argument::Scalar(value) = argument { Some(value) } else { None }
    })
}

/// A type that scalars cannot fill, such as a matrix, counts as one number of no dtype.
fn numbers(
    module: &Module,
    ty: naga::Handle<naga::Type>,
    offset: usize,
) -> Vec<(usize, Option<DType>)> {
    let dtype = |scalar: naga::Scalar| match (scalar.kind, scalar.width) {
        (ScalarKind::Uint, 4) => Some(DType::U32),
        (ScalarKind::Sint, 4) => Some(DType::I32),
        (ScalarKind::Uint, 8) => Some(DType::U64),
        (ScalarKind::Sint, 8) => Some(DType::I64),
        (ScalarKind::Float, 2) => Some(DType::F16),
        (ScalarKind::Float, 4) => Some(DType::F32),
        (ScalarKind::Float, 8) => Some(DType::F64),
        _ => None,
    };
    match module.types[ty].inner {
        TypeInner::Scalar(scalar) => vec![(offset, dtype(scalar))],
        TypeInner::Vector { size, scalar } => (0..size as usize)
            .map(|lane| (offset + usize::from(scalar.width) * lane, dtype(scalar)))
            .collect(),
        TypeInner::Struct { ref members, .. } => members
            .iter()
            .flat_map(|member| numbers(module, member.ty, offset + member.offset as usize))
            .collect(),
        _ => vec![(offset, None)],
    }
}

pub(crate) fn refusal(why: String) -> Error {
    Error::new(ErrorKind::InvalidInput, why)
}
