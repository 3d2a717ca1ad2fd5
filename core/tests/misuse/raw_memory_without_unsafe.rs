use tensorferry_core::*;

fn adopt(device: &Device, region: backend::Region) -> Result<Tensor> {
    device.adopt(region, DType::U8, [4])
}

fn overwrite(loan: &Loan, span: &backend::Span) -> Result<()> {
    loan.with_raw(|raw| raw.zero(span))
}

fn peek(region: &backend::Region) -> Option<&Vec<u8>> {
    region.owner::<Vec<u8>>()
}

fn main() {}
