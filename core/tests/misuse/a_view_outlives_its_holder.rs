use tensorferry_core::*;

fn past_the_lease(lease: Lease) -> Result<Option<u64>> {
    let view = lease.view::<f32>()?;
    drop(lease);
    Ok(view.address())
}

fn past_the_host_tensor(host: HostTensor) -> u8 {
    let bytes = host.as_bytes();
    drop(host);
    bytes[0]
}

fn main() {}
