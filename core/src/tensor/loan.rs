//! Leases for code that queues its own work.

use std::fmt;
use std::marker::PhantomData;

use super::{Tensor, TensorMut};
use crate::backend::Span;
use crate::device::ComputeStream;
use crate::error::Result;
use crate::order::Completion;
use crate::swap::{Access, Held};

/// A lease for other code, which queues work on the tensor's memory on one stream.
///
/// That stream waits for earlier work on the tensor. When the loan is dropped, all that is queued
/// on the stream counts as a use of the tensor, so nobody has to wait for it.
#[must_use = "the loan ends when it is dropped"]
pub struct Loan<'a> {
    _held: Held,
    span: Option<Span>,
    access: Access,
    stream: ComputeStream,
    tensor: Tensor,
    owner: PhantomData<&'a mut TensorMut>,
}

impl Tensor {
    /// Lends the tensor's device memory to work on `stream` that reads it.
    pub fn lend(&self, stream: &ComputeStream) -> Completion<'static, Loan<'static>> {
        self.device().lazily(Loan::begin(self.clone(), Access::Read, stream.clone()))
    }
}

impl TensorMut {
    /// Lends the tensor's device memory to work on `stream` that reads and writes it.
    pub fn lend_mut(&mut self, stream: &ComputeStream) -> Completion<'_, Loan<'_>> {
        self.device().lazily(Loan::begin(self.0.clone(), Access::Update, stream.clone()))
    }
}

impl Loan<'_> {
    async fn begin(tensor: Tensor, access: Access, stream: ComputeStream) -> Result<Self> {
        tensor.device().check_is(stream.device(), "the stream")?;
        let (_held, span) = tensor.0.storage.begin_loan(access, stream.id()).await?;
        Ok(Self { _held, span, access, stream, tensor, owner: PhantomData })
    }

    /// The stream that the borrower's work goes on.
    pub fn stream(&self) -> &ComputeStream {
        &self.stream
    }

    /// The tensor's bytes, padded to 4. An empty tensor has none.
    pub fn span(&self) -> Option<&Span> {
        self.span.as_ref()
    }

    /// The address of the first byte. An empty tensor has none, nor has a device without
    /// [`Capabilities::addresses`](crate::Capabilities::addresses).
    pub fn address(&self) -> Option<u64> {
        self.span().filter(|_| self.tensor.device().capabilities().addresses).map(Span::address)
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.tensor.0.storage.end_loan(self.access, self.stream.id());
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensor.0.describe("Loan", f)
    }
}
