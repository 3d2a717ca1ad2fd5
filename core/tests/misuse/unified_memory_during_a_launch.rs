use tensorferry_core::*;

fn both_sides(device: &Device, kernel: &Kernel, mut x: TensorMut) -> Result<()> {
    let mut on_host = x.on_host_mut::<u32>().wait()?;
    device.launch(kernel).write(&mut x).wait()?;
    on_host[0] = 1;
    Ok(())
}

fn write_a_shared_one(x: Tensor) -> Result<()> {
    x.on_host::<u32>().wait()?[0] = 1;
    Ok(())
}

fn main() {}
