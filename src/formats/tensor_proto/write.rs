//! Writes a message with raw content, which comes last so that it can be streamed.

use std::io::{self, Write};

use prost::Message;

use super::schema::{self, Preamble, check_size, width};
use crate::formats::outgoing::{Outgoing, Pump, Sink};
use crate::formats::{io_failed, unsupported};
use crate::{DType, Result, Shape};

/// The key of the content: its field's number, and the mark of a length.
const CONTENT_KEY: u8 = (schema::CONTENT as u8) << 3 | 2;

pub async fn write(tensor: Outgoing<'_>, pump: &mut Pump<'_>, sink: &mut dyn Sink) -> Result<()> {
    let (header, content_len) =
        header(tensor.dtype(), tensor.shape()).map_err(|error| tensor.blame(error))?;
    sink.write_all(&header).map_err(io_failed)?;
    match tensor.dtype() {
        DType::F4 => pump.copy(tensor, &mut Unpacking { sink, left: content_len }).await,
        _ => pump.copy(tensor, sink).await,
    }
}

pub(super) fn preamble(dtype: DType, shape: &Shape) -> Result<Vec<u8>> {
    match Preamble::new(dtype, shape) {
        Preamble { dtype: 0, .. } => {
            Err(unsupported(format_args!("a TensorProto cannot hold {dtype}")))
        }
        preamble => Ok(preamble.encode_to_vec()),
    }
}

/// All that comes before the content, and the content's size.
pub(super) fn header(dtype: DType, shape: &Shape) -> Result<(Vec<u8>, u64)> {
    let mut header = preamble(dtype, shape)?;
    let len = shape.element_count() * width(dtype);
    // The content's key and length take at most 6 bytes.
    check_size(header.len() as u64 + 6 + len)
        .map_err(|limit| unsupported(format_args!("{limit}; safetensors has none")))?;
    if len > 0 {
        header.push(CONTENT_KEY);
        prost::encode_length_delimiter(len as usize, &mut header).expect("a Vec has room");
    }
    Ok((header, len))
}

/// Gives each of `left` 4-bit values a byte.
struct Unpacking<'a> {
    sink: &'a mut dyn Sink,
    left: u64,
}

impl Write for Unpacking<'_> {
    fn write(&mut self, packed: &[u8]) -> io::Result<usize> {
        let values = packed.iter().flat_map(|byte| [byte & 0xF, byte >> 4]);
        let values: Vec<_> = values.take(self.left as usize).collect();
        self.left -= values.len() as u64;
        self.sink.write_all(&values).map(|()| packed.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
