//! Reads a file that the person has picked, a range at a time.

use std::ops::Range;

use tensorferry::{Checkpoint, Error, ErrorKind, RangeReader, Result};
use wasm_bindgen::JsValue;
use wasm_bindgen_futures::JsFuture;
use web_sys::{File, js_sys};

pub async fn open(file: File) -> Result<Checkpoint> {
    let name = file.name();
    let picked = Picked(file);
    // Its JSON header follows an 8-byte length. A file in any other format would be read whole.
    if picked.read(8..9).await? != b"{" {
        return Err(Error::new(ErrorKind::Format, format!("{name} is not a safetensors file")));
    }
    Checkpoint::from_range_reader(&name, picked).await
}

struct Picked(File);

impl RangeReader for Picked {
    async fn size(&self) -> Result<u64> {
        Ok(self.0.size() as u64)
    }

    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let slice = self.0.slice_with_f64_and_f64(range.start as f64, range.end as f64);
        let buffer = JsFuture::from(slice.map_err(unreadable)?.array_buffer()).await;
        Ok(js_sys::Uint8Array::new(&buffer.map_err(unreadable)?).to_vec())
    }
}

fn unreadable(error: JsValue) -> Error {
    let cause = js_sys::Error::from(error).message();
    Error::new(ErrorKind::Io, format!("the browser cannot read the file: {cause}"))
}
