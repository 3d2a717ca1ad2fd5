use tensorferry_core::*;

fn write(mut tensor: Tensor) {
    drop(tensor.write(&[1u8]));
}

fn share(tensor: TensorMut) -> [TensorMut; 2] {
    [tensor.clone(), tensor]
}

fn main() {}
