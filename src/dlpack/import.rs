use std::ptr::NonNull;

use super::abi::{self, Description};
use super::export::row_major_strides;
use super::{ManagedTensor, device_of, unsupported};
use crate::backend::{COPY_ALIGNMENT, Region};
use crate::{Completion, ComputeStream, DType, Error, ErrorKind, Result, Shape, Tensor};

/// Makes a tensor on the stream's device of a row-major DLPack tensor.
///
/// It shares the memory, outside the budget, and runs the deleter after the last work on it. It is
/// a copy instead if the memory is read-only, is not aligned to 4 bytes and to its elements, does
/// not end at a multiple of 4 bytes, or is the host's where the device is not the CPU. The deleter
/// also runs if this fails.
pub fn import(mut managed: ManagedTensor, stream: &ComputeStream) -> Completion<'static, Tensor> {
    let stream = stream.clone();
    Completion::new(async move {
        if let Ok(Some(written)) = managed.1.get_mut().map(Option::take) {
            written.await?;
        }
        let device = stream.device();
        let found = Found::in_tensor(&managed)?;
        let Found { dtype, shape, size, address, place, .. } = found.clone();
        if size == 0 {
            return device.zeros(dtype, shape).await;
        }
        let is_on_host = matches!(place.0, abi::CPU | abi::CUDA_HOST);
        let is_here = device_of(device).is_ok_and(|own| match own {
            (abi::CPU, _) => is_on_host,
            (_, id) => place == (abi::CUDA, id) || place.0 == abi::CUDA_MANAGED,
        });
        if !is_here && !is_on_host {
            let ((kind, id), own) = (place, device.id());
            return Err(unsupported(format!(
                "a tensor on DLPack device {id} of type {kind} is not on {own}"
            )));
        }
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(address as usize));
        let start = start.ok_or_else(|| invalid("its data is null"))?;
        let region = match is_on_host {
            // SAFETY: `ManagedTensor::from_raw` vouches for the memory.
            true => unsafe { Region::on_host(start, size, ()) },
            false => Region::on_device(address, size, ()),
        };
        let region = region.with_deleter(move || drop(managed));
        if is_here && found.can_be_shared() {
            // SAFETY: it is this device's memory, and its writes are on the stream or have ended.
            unsafe { stream.adopt(region, dtype, shape) }
        } else if is_on_host {
            if place.0 == abi::CUDA_HOST {
                stream.sync().await?;
            }
            let span = region.span();
            // SAFETY: nothing writes it, and the span keeps it.
            device.upload_bytes(unsafe { span.host_bytes() }, dtype, shape).await
        } else {
            copy_on_device(region, dtype, shape, &stream).await
        }
    })
}

async fn copy_on_device(
    region: Region,
    dtype: DType,
    shape: Shape,
    stream: &ComputeStream,
) -> Result<Tensor> {
    let mut copy = stream.device().alloc(dtype, shape).await?;
    let loan = copy.lend_mut(stream).await?;
    let src = region.span();
    let dst = loan.span().expect("the tensor is not empty").part(0, src.size());
    // SAFETY: the loan holds the copy, and the stream keeps the source.
    let queued = loan.with_raw(|raw| unsafe { raw.copy_on_device(&src, &dst) });
    stream.keep_until_done(region);
    queued?;
    drop(loan);
    Ok(copy.freeze())
}

/// A checked description.
#[derive(Clone)]
struct Found {
    dtype: DType,
    shape: Shape,
    size: u64,
    address: u64,
    place: (i32, i32),
    is_read_only: bool,
}

impl Found {
    fn in_tensor(managed: &ManagedTensor) -> Result<Self> {
        let (tensor, flags) = managed.description()?;
        let Description { code, bits, lanes, rank, .. } = tensor;
        let is_it =
            |dtype: &&DType| abi::code_of(**dtype) == Some(code) && dtype.bits() == u64::from(bits);
        let is_padded = bits < 8 && flags & abi::PADS_NARROW_ELEMENTS != 0;
        let dtype = *DType::ALL
            .iter()
            .find(is_it)
            .filter(|_| lanes == 1 && !is_padded)
            .ok_or_else(|| {
                let padded = if is_padded { ", padded to bytes" } else { "" };
                unsupported(format!(
                    "no dtype is DLPack's code {code} with {bits} bits and {lanes} lanes{padded}"
                ))
            })?;
        let rank = usize::try_from(rank).ok().filter(|&rank| rank <= Shape::MAX_RANK);
        let rank = rank.ok_or_else(|| {
            invalid(format_args!("its rank is not within 0 and {}", Shape::MAX_RANK))
        })?;
        let list = |first: *mut i64| {
            let is_there = rank > 0 && !first.is_null();
            // SAFETY: each of the two lists is null, or has a number for each dimension.
            is_there.then(|| unsafe { std::slice::from_raw_parts(first, rank) })
        };
        let dims = list(tensor.shape)
            .or((rank == 0).then_some(&[]))
            .ok_or_else(|| invalid("its shape is null"))?;
        let shape = Shape::new(dims)?;

        // The stride of a dimension with one element, or of an empty tensor, is never used.
        let strides =
            list(tensor.strides).filter(|_| shape.element_count() > 0).unwrap_or_default();
        let mut pairs = strides.iter().zip(row_major_strides(dims)).zip(dims);
        if pairs.any(|((&stride, row_major), &dim)| dim > 1 && stride != row_major) {
            return Err(unsupported(format!(
                "a DLPack tensor of shape {shape} with strides {strides:?} is not row-major: make it contiguous first"
            )));
        }
        let address = (tensor.data.expose_provenance() as u64).checked_add(tensor.byte_offset);
        Ok(Self {
            size: shape.byte_len_as(dtype),
            address: address.ok_or_else(|| invalid("its byte offset overflows"))?,
            place: (tensor.device_type, tensor.device_id),
            is_read_only: flags & abi::READ_ONLY != 0,
            dtype,
            shape,
        })
    }

    fn can_be_shared(&self) -> bool {
        let alignment = (self.dtype.bits() / 8).clamp(COPY_ALIGNMENT, 8);
        !self.is_read_only
            && self.address.is_multiple_of(alignment)
            && self.size.is_multiple_of(COPY_ALIGNMENT)
    }
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the DLPack tensor is malformed: {why}"))
}
