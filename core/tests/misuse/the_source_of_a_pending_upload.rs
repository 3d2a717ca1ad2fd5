use tensorferry_core::*;

fn change(device: &Device, mut values: Vec<u8>) {
    let upload = device.upload(&values, [4]);
    values[0] = 1;
    drop(upload);
}

fn free(device: &Device, values: Vec<u8>) {
    let upload = device.upload(&values, [4]);
    drop(values);
    drop(upload);
}

fn leave_running(device: &Device, values: Vec<u8>) {
    device.upload(&values, [4]).on_done(drop);
}

fn main() {}
