use tensorferry_core::*;

fn peek(tensor: &Tensor, target: &mut [u8]) -> u8 {
    let download = tensor.read_into(target);
    let early = target[0];
    drop(download);
    early
}

fn main() {}
