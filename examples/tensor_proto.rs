//! Loads each `TensorProto` file onto a device, shows it, and writes it again beside the original.
//!
//! `cargo run --example tensor_proto -- FILE...` writes `FILE.out` and, with no values, `FILE.dead`.

use tensorferry::{Options, tensor_proto};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = tensorferry::open(Options::from_env()?).wait()?;
    for path in std::env::args().skip(1) {
        let tensor = tensor_proto::decode(&device, &std::fs::read(&path)?).label(&path).wait()?;
        println!("{:08x} {}", tensor.checksum().wait()?, tensor.debug_string(8).wait()?);
        std::fs::write(format!("{path}.out"), tensor_proto::encode(&tensor).wait()?)?;
        std::fs::write(format!("{path}.dead"), tensor_proto::encode_dead(&tensor)?)?;
    }
    Ok(())
}
