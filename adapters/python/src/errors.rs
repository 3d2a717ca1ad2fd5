//! Raises the classes of `tensorferry.errors`.

use std::error::Error as _;
use std::io;

use pyo3::prelude::*;
use tensorferry::{Error, ErrorKind};

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for tensorferry::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error))
    }
}

pub fn invalid(message: impl Into<String>) -> PyErr {
    exception(&Error::new(ErrorKind::InvalidInput, message))
}

pub fn exception(error: &Error) -> PyErr {
    let cause = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    let name = match cause.map(io::Error::kind) {
        Some(io::ErrorKind::NotFound) => "NotFoundError".into(),
        _ => format!("{:?}Error", error.kind()),
    };
    let made = Python::attach(|py| {
        let classes = py.import("tensorferry.errors")?;
        let class = classes.getattr(name).or_else(|_| classes.getattr("Error"))?;
        class.call1((error.to_string(),)).map(PyErr::from_value)
    });
    made.unwrap_or_else(|failure| failure)
}
