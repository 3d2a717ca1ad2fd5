//! The cases, by subject.

mod checksums;
mod copies;
mod futures;
mod memory;
mod swapping;
mod transfers;

pub(crate) const GROUPS: &[&[crate::Case]] = &[
    transfers::CASES,
    copies::CASES,
    checksums::CASES,
    memory::CASES,
    swapping::CASES,
    futures::CASES,
];
