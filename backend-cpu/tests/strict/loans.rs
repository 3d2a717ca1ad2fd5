//! Loans that fail, are forgotten, or end in an awkward place.

use tensorferry_backend_cpu::strict::{Fault, Request, Strict, StrictOptions};
use tensorferry_core::{ComputeStream, DType, ErrorKind, Loan, Options, Result, TensorMut};

use crate::support::{assert_fails, ending, kernel};

/// A tensor of ones that the device's own stream still reads, and another stream.
fn with_ones(test: fn(&Strict, TensorMut, &ComputeStream)) {
    for seed in 0..8 {
        ending(move || {
            let card = Strict::new(StrictOptions::new().seed(seed));
            let device = card.open(Options::new()).wait().unwrap();
            let ones = device.upload([1u32; 4], [4]).wait().unwrap();
            ones.copy().wait().unwrap();
            test(&card, ones.try_into_mut().unwrap(), &device.create_stream().unwrap());
            assert_eq!(card.violations(), []);
        });
    }
}

fn zero(loan: &Loan<'_>) -> Result<()> {
    // SAFETY: the tensor is lent to this stream for writing.
    loan.with_raw(|raw| unsafe { raw.zero(loan.span().unwrap()) })
}

#[test]
fn raw_work_that_fails_later_fails_its_tensor_and_no_other() {
    with_ones(|card, mut tensor, stream| {
        let loan = tensor.lend_mut(stream).wait().unwrap();
        card.fail(Request::Zero, 0, Fault::FailLater);
        zero(&loan).unwrap();
        let launch = stream.device().launch(&kernel("add")).output(DType::U32, [1]);
        let [other] = launch.scalar(0u32).scalar(0u32).on(stream).wait().unwrap();
        drop(loan);
        assert_fails(tensor.to_vec::<u32>().wait(), ErrorKind::Backend, &["injected"]);
        other.ready().wait().unwrap();
    });
}

#[test]
fn the_end_of_a_loan_needs_no_call_that_can_be_refused() {
    with_ones(|card, mut tensor, stream| {
        let loan = tensor.lend_mut(stream).wait().unwrap();
        zero(&loan).unwrap();
        let before = card.count(Request::Any);
        drop(loan);
        assert_eq!(card.count(Request::Any), before);
        assert_eq!(tensor.to_vec::<u32>().wait().unwrap(), [0; 4]);
    });
}

#[test]
fn a_loan_may_end_within_raw_work_which_may_not_nest() {
    with_ones(|_, mut tensor, stream| {
        let loan = tensor.lend_mut(stream).wait().unwrap();
        // SAFETY: the tensor is lent to this stream for writing.
        stream.with_raw(move |raw| unsafe { raw.zero(loan.span().unwrap()) }).unwrap();
        assert_eq!(tensor.to_vec::<u32>().wait().unwrap(), [0; 4]);
        let nested = stream.with_raw(|_| stream.with_raw(|_| Ok(())));
        assert_fails(nested, ErrorKind::InvalidInput, &["raw work"]);
    });
}

#[test]
fn a_forgotten_loan_shows_no_unordered_bytes() {
    with_ones(|_, mut tensor, stream| {
        let loan = tensor.lend_mut(stream).wait().unwrap();
        zero(&loan).unwrap();
        std::mem::forget(loan);
        assert_fails(tensor.to_vec::<u32>().wait(), ErrorKind::InvalidInput, &["never came back"]);
        assert_fails(
            tensor.write(&[2u32; 4]).wait(),
            ErrorKind::InvalidInput,
            &["never came back"],
        );
    });
}
