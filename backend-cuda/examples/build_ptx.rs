//! Compiles each `kernels/*.cu` to the `.ptx` beside it, or with `--check` compares the two.
//!
//! It needs NVRTC 12.0 on the library path: PTX from a later one is refused by early CUDA 12 drivers.

use std::error::Error;
use std::fs;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    let check = std::env::args().any(|argument| argument == "--check");
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels"))? {
        let source = entry?.path();
        if source.extension().is_none_or(|extension| extension != "cu") {
            continue;
        }
        let ptx = tensorferry_backend_cuda::portable_ptx(&fs::read_to_string(&source)?)?;
        if !ptx.contains("\n.version 8.0\n") {
            return Err("this NVRTC is not 12.0".into());
        }
        let shipped = source.with_extension("ptx");
        if !check {
            fs::write(&shipped, ptx)?;
        } else if fs::read_to_string(&shipped)? != ptx {
            return Err(format!("{} is stale: run this without --check", shipped.display()).into());
        }
        println!("{} matches its source", shipped.display());
    }
    Ok(())
}
