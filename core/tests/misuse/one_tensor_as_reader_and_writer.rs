use tensorferry_core::*;

fn donate_an_input(device: &Device, kernel: &Kernel, mut x: Tensor) {
    drop(device.launch(kernel).input(&x).donate(&mut x).wait());
}

fn write_twice(device: &Device, kernel: &Kernel, mut x: TensorMut) {
    drop(device.launch(kernel).write(&mut x).write(&mut x).wait());
}

fn read_a_loan(stream: &ComputeStream, mut x: TensorMut) -> Result<Vec<u8>> {
    let _loan = x.lend_mut(stream).wait()?;
    x.to_vec().wait()
}

fn main() {}
