//! Copies between the two libraries' tensors.

use candle_core::{DType, IndexOp, Result, Tensor};
use tensorferry::Options;

use crate::support::*;

#[test]
fn any_view_goes_there_and_back() -> Result<()> {
    for device in devices() {
        let bridge = bridge(&device, 4 << 20);
        for dtype in [DType::U8, DType::I64, DType::BF16, DType::F32] {
            let whole =
                (noise(&[2100, 2100]) * 999.0)?.abs()?.to_dtype(dtype)?.to_device(&device)?;
            let views = [
                whole.i((1, 1))?,
                whole.i((1, 3..6))?,
                whole.i((..5, ..7))?.t()?,
                whole.i(4..4)?,
                whole,
            ];
            for view in views {
                let ours = bridge.import(&view)?;
                assert!(
                    ours.shape().dims().iter().map(|&dim| dim as usize).eq(view.dims().to_vec())
                );
                assert_same(&bridge.export(&ours)?, &view);
                ours.evict().wait().unwrap();
                assert_same(&bridge.export(&ours)?, &view);
            }
        }
        let other = tensorferry::open(Options::new().device("cpu")).wait().unwrap();
        let foreign = other.upload([1.5f32, 2.5], [2]).wait().unwrap();
        assert_eq!(bridge.export(&foreign)?.to_vec1::<f32>()?, [1.5, 2.5]);
        assert_fails(bridge.export(&other.upload([1u64], [1]).wait().unwrap()), &["U64"]);
    }
    Ok(())
}

#[test]
fn copies_keep_their_place_among_slow_work() -> Result<()> {
    for device in devices() {
        let width = width(&device);
        let bridge = bridge(&device, 64 * width * width);
        let weight = noise(&[width, width]).to_device(&device)?;
        let slow = |x: Tensor| (0..8).try_fold(x, |x, _| x.matmul(&weight)?.tanh());
        let mut expected = weight.clone();
        let mut actual = weight.clone();
        for _ in 0..6 {
            expected = slow(expected)?;
            let theirs = slow(actual)?;
            let ours = bridge.import(&theirs)?;
            theirs.zero_set()?;
            // The library reads it on a stream of its own.
            actual = bridge.export(&ours.copy_to(bridge.device()).wait().unwrap())?;
        }
        assert_same(&actual, &expected);
    }
    Ok(())
}
