use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use super::{METADATA_KEY, PREFIX, check_holds};
use crate::Result;
use crate::formats::outgoing::{Outgoing, Pump, Sink, foresee};
use crate::formats::sniff::MAX_SAFETENSORS_HEADER;
use crate::formats::{io_failed, unsupported};

#[derive(Serialize)]
#[serde(untagged)]
enum Member<'a> {
    Metadata(&'a BTreeMap<String, String>),
    Tensor { dtype: &'static str, shape: &'a [u64], data_offsets: [u64; 2] },
}

pub async fn write(
    mut tensors: Vec<Outgoing<'_>>,
    metadata: &BTreeMap<String, String>,
    pump: &mut Pump<'_>,
    sink: &mut dyn Sink,
) -> Result<()> {
    // The format allows no gaps. With the widest dtypes first, every tensor is aligned even so.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype().bits().max(8)));
    let header = header(&tensors, metadata)?;
    sink.write_all(&(header.len() as u64).to_le_bytes()).map_err(io_failed)?;
    sink.write_all(&header).map_err(io_failed)?;
    foresee(&mut tensors);
    for tensor in tensors {
        pump.copy(tensor, sink).await?;
    }
    Ok(())
}

pub fn header(tensors: &[Outgoing<'_>], metadata: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    let mut members = Vec::with_capacity(tensors.len() + 1);
    let mut end = 0;
    if !metadata.is_empty() {
        members.push((METADATA_KEY, Member::Metadata(metadata)));
    }
    for tensor in tensors {
        if tensor.name() == METADATA_KEY {
            return Err(tensor.refuse("safetensors keeps that name for its metadata"));
        }
        check_holds(tensor.dtype(), tensor.shape()).map_err(|cause| tensor.refuse(cause))?;
        let dtype = tensor.dtype().name();
        let shape = tensor.shape().dims();
        let data_offsets = [end, end + tensor.size()];
        members.push((tensor.name(), Member::Tensor { dtype, shape, data_offsets }));
        end = data_offsets[1];
    }
    let mut json = Vec::new();
    let written = serde_json::Serializer::new(&mut json).collect_map(members);
    written.map_err(|error| io_failed(error.into()))?;
    json.resize(json.len().next_multiple_of(PREFIX as usize), b' ');
    if json.len() as u64 > MAX_SAFETENSORS_HEADER {
        return Err(unsupported(format_args!(
            "the header would have {} bytes, and safetensors' limit is {MAX_SAFETENSORS_HEADER}",
            json.len()
        )));
    }
    Ok(json)
}
