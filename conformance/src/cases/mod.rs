//! The cases, by subject.

mod across;
mod checksums;
mod computations;
mod copies;
mod donation;
mod foreign;
mod futures;
mod kernels;
mod memory;
mod swapping;
mod transfers;
mod tuples;
mod unified;
mod variables;

pub(crate) const GROUPS: &[&[crate::Case]] = &[
    transfers::CASES,
    copies::CASES,
    checksums::CASES,
    memory::CASES,
    swapping::CASES,
    futures::CASES,
    kernels::CASES,
    donation::CASES,
    variables::CASES,
    computations::CASES,
    tuples::CASES,
    foreign::CASES,
    unified::CASES,
    across::CASES,
];
