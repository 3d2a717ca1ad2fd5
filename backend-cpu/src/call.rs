//! What a CPU kernel sees of its launch.

use std::cell::Cell;

use tensorferry_core::backend::{Argument, Span, TensorArgument};
use tensorferry_core::{DType, Element, Error, ErrorKind, Result, Shape, Tree};

/// The arguments of one launch, numbered from 0 in call order.
#[derive(Debug)]
pub struct Call<'a> {
    grid: [u32; 3],
    arguments: &'a [Argument],
    lent: Vec<Cell<bool>>,
}

impl<'a> Call<'a> {
    /// # Safety
    ///
    /// While the call lives, nothing else writes its spans or reads the writable ones.
    pub(crate) unsafe fn new(grid: [u32; 3], arguments: &'a [Argument]) -> Self {
        Self { grid, arguments, lent: vec![Cell::new(false); arguments.len()] }
    }

    /// The numbers of workgroups that the launch gave.
    pub fn grid(&self) -> [u32; 3] {
        self.grid
    }

    /// The dtype of a tensor argument.
    pub fn dtype(&self, index: usize) -> Result<DType> {
        Ok(self.tensor(index)?.dtype)
    }

    /// The shape of a tensor argument.
    pub fn shape(&self, index: usize) -> Result<&Shape> {
        Ok(&self.tensor(index)?.shape)
    }

    /// The elements of a tensor that the kernel reads. `T` must match the dtype.
    pub fn input<T: Element>(&self, index: usize) -> Result<&[T]> {
        check_dtype::<T>(self.tensor(index)?)?;
        self.input_bytes(index).map(cast)
    }

    /// The same, as the bytes of any dtype.
    pub fn input_bytes(&self, index: usize) -> Result<&[u8]> {
        match self.tensor(index)? {
            tensor if tensor.writable => {
                Err(mistake(index, "is written, so take it with `output`"))
            }
            tensor => Ok(read(tensor)),
        }
    }

    /// The elements of a tensor that the kernel writes: an output, or a donated one with its old
    /// values. Each can be taken once.
    pub fn output<T: Element>(&self, index: usize) -> Result<&mut [T]> {
        check_dtype::<T>(self.tensor(index)?)?;
        let bytes = self.output_bytes(index)?;
        Ok(if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) })
    }

    /// The same, as the bytes of any dtype.
    #[expect(clippy::mut_from_ref, reason = "each argument is lent once")]
    pub fn output_bytes(&self, index: usize) -> Result<&mut [u8]> {
        let tensor = self.tensor(index)?;
        if !tensor.writable {
            return Err(mistake(index, "is an input, but the kernel takes it as writable"));
        }
        if self.lent[index].replace(true) {
            return Err(mistake(index, "was taken for writing already"));
        }
        // SAFETY: no other argument is this tensor, and it is lent only this once.
        let padded = tensor.span.as_ref().map(|span| unsafe { span.host_bytes_mut() });
        Ok(&mut padded.unwrap_or_default()[..tensor.size as usize])
    }

    /// A scalar. `T` must match its type.
    pub fn scalar<T: Element>(&self, index: usize) -> Result<T> {
        match self.argument(index)? {
            Argument::Scalar(value) => value.get(),
            _ => Err(mistake(index, "is not a scalar")),
        }
    }

    /// A tuple.
    pub fn tuple(&self, index: usize) -> Result<TupleView<'_>> {
        match self.argument(index)? {
            Argument::Tuple(tuple) => {
                Ok(TupleView { table: tuple.table.as_ref(), tree: &tuple.leaves })
            }
            _ => Err(mistake(index, "is not a tuple")),
        }
    }

    fn tensor(&self, index: usize) -> Result<&TensorArgument> {
        match self.argument(index)? {
            Argument::Tensor(tensor) => Ok(tensor),
            _ => Err(mistake(index, "is not a tensor")),
        }
    }

    fn argument(&self, index: usize) -> Result<&Argument> {
        self.arguments.get(index).ok_or_else(|| mistake(index, "is not given"))
    }
}

/// A tuple argument.
#[derive(Clone, Copy, Debug)]
pub struct TupleView<'a> {
    table: Option<&'a Span>,
    tree: &'a Tree<TensorArgument>,
}

impl<'a> TupleView<'a> {
    /// The elements of the leaf that `path` leads to. `T` must match its dtype.
    pub fn leaf<T: Element>(&self, path: &[usize]) -> Result<&'a [T]> {
        let tensor = self.tree.leaf(path)?;
        check_dtype::<T>(tensor)?;
        Ok(cast(read(tensor)))
    }

    /// The shape of the leaf that `path` leads to.
    pub fn shape(&self, path: &[usize]) -> Result<&'a Shape> {
        Ok(&self.tree.leaf(path)?.shape)
    }

    /// The root's index table, as it lies in memory, for code that follows addresses itself.
    pub fn table(&self) -> &'a [u64] {
        // SAFETY: a tuple is only read, so `Call::new`'s caller rules out writes.
        self.table.map_or(&[], |span| cast(unsafe { span.host_bytes() }))
    }
}

fn read(tensor: &TensorArgument) -> &[u8] {
    debug_assert!(!tensor.writable);
    // SAFETY: `Call::new`'s caller rules out writes to an argument that is only read.
    let padded = tensor.span.as_ref().map(|span| unsafe { span.host_bytes() });
    &padded.unwrap_or_default()[..tensor.size as usize]
}

/// An empty slice of bytes need not be aligned.
fn cast<T: Element>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

fn check_dtype<T: Element>(tensor: &TensorArgument) -> Result<()> {
    if tensor.dtype == T::DTYPE {
        return Ok(());
    }
    let message = format!("the kernel takes {}{} as {}", tensor.dtype, tensor.shape, T::DTYPE);
    Err(Error::new(ErrorKind::DTypeMismatch, message))
}

fn mistake(index: usize, what: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("argument {index} {what}"))
}
