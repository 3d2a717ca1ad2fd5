//! The cases, by subject.

mod across;
mod batches;
mod budgets;
mod checksums;
mod computations;
mod copies;
mod cycles;
mod donation;
mod foreign;
mod futures;
mod hints;
mod kernels;
mod memory;
mod packing;
mod swapping;
mod tiers;
mod traces;
mod transfers;
mod tuples;
mod unified;
mod variables;

pub(crate) const GROUPS: &[&[crate::Case]] = &[
    transfers::CASES,
    batches::CASES,
    copies::CASES,
    checksums::CASES,
    memory::CASES,
    swapping::CASES,
    cycles::CASES,
    hints::CASES,
    tiers::CASES,
    budgets::CASES,
    packing::CASES,
    traces::CASES,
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
