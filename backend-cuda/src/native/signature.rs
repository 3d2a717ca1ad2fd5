//! Finds out what a CUDA kernel's parameters are, and checks a launch against them.

use tensorferry_core::backend::Argument;
use tensorferry_core::{Error, ErrorKind, Result};

/// PTX keeps no `const`, so the compiler is made to leave a letter for each parameter in this array.
const KINDS: &str = "tensorferry_kinds";
const READS: u8 = b'r';
const WRITES: u8 = b'w';
const VALUE: u8 = b'v';

/// `code`, with the array of `entry`'s parameter kinds behind it.
pub(crate) fn with_kinds(code: &str, entry: &str) -> String {
    format!(
        r#"{code}
#line 1 "the entry point"
template <class T> struct tensorferry_kind {{ enum {{ value = {VALUE} }}; }};
template <class T> struct tensorferry_kind<T *> {{ enum {{ value = {WRITES} }}; }};
template <class T> struct tensorferry_kind<const T *> {{ enum {{ value = {READS} }}; }};
template <class F> struct tensorferry_list;
template <class... A> struct tensorferry_list<void(A...)> {{
    char kinds[sizeof...(A) + 1] = {{tensorferry_kind<A>::value..., 1}};
}};
extern "C" {{ __device__ tensorferry_list<decltype({entry})> {KINDS}; }}
"#
    )
}

#[derive(Debug, PartialEq, Eq)]
struct Parameter {
    size: usize,
    kind: Option<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Signature(Vec<Parameter>);

impl Signature {
    pub fn parse(ptx: &str, entry: &str) -> Result<Self> {
        let ptx: String = ptx
            .lines()
            .flat_map(|line| [line.split("//").next().unwrap_or_default(), "\n"])
            .collect();
        let is_name = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$');
        let after_name = ptx.split(".entry").skip(1).find_map(|rest| {
            rest.trim_start().strip_prefix(entry).filter(|rest| !rest.starts_with(is_name))
        });
        let after_name = after_name.ok_or_else(|| {
            Error::new(ErrorKind::Compile, format!("there is no entry point {entry:?}; in CUDA C it must be `extern \"C\" __global__`"))
        })?;
        let list = after_name
            .trim_start()
            .strip_prefix('(')
            .and_then(|rest| rest.split(')').next())
            .unwrap_or_default();
        let mut kinds = kinds(&ptx).into_iter().flatten();
        let parameters = list.split(',').filter(|declaration| !declaration.trim().is_empty()).map(
            |declaration| {
                let unknown = || {
                    Error::new(
                        ErrorKind::Compile,
                        format!("the parameter {:?} is not understood", declaration.trim()),
                    )
                };
                Ok(Parameter {
                    size: size_of(declaration).ok_or_else(unknown)?,
                    kind: kinds.next(),
                })
            },
        );
        parameters.collect::<Result<_>>().map(Self)
    }

    pub fn parameter_count(&self) -> usize {
        self.0.len()
    }

    pub fn check(&self, arguments: &[Argument]) -> Result<()> {
        let refuse = |why: String| Err(Error::new(ErrorKind::InvalidInput, why));
        if arguments.len() != self.0.len() {
            return refuse(format!(
                "it takes {} arguments, but has {}",
                self.0.len(),
                arguments.len()
            ));
        }
        for (index, (argument, parameter)) in arguments.iter().zip(&self.0).enumerate() {
            let (size, is_pointer, is_writable) = match argument {
                Argument::Scalar(value) => (value.as_bytes().len(), false, false),
                Argument::Tensor(tensor) => (8, true, tensor.writable),
                _ => (8, true, false),
            };
            if size != parameter.size
                || parameter.kind.is_some_and(|kind| (kind != VALUE) != is_pointer)
            {
                let given = if is_pointer {
                    "a pointer".into()
                } else {
                    format!("a scalar of {size} bytes")
                };
                let taken = if parameter.kind.is_some_and(|kind| kind != VALUE) {
                    "a pointer".into()
                } else {
                    format!("{} bytes", parameter.size)
                };
                return refuse(format!(
                    "argument {index} is {given}, but its parameter is {taken}"
                ));
            }
            if parameter.kind == Some(WRITES) && !is_writable {
                return refuse(format!(
                    "argument {index} is an input, but the kernel declares it writable: make it `const`"
                ));
            }
        }
        Ok(())
    }
}

/// The size of a declaration such as `.param .u32 count` or `.param .align 8 .b8 pair[16]`.
fn size_of(declaration: &str) -> Option<usize> {
    let width = |word: &str| word.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok();
    let bits =
        declaration.split('.').skip(1).find_map(|word| width(word.split_whitespace().next()?))?;
    let count = declaration
        .split_once('[')
        .map_or(Some(1), |(_, rest)| rest.split(']').next()?.trim().parse().ok())?;
    (bits / 8).checked_mul(count)
}

fn kinds(ptx: &str) -> Option<Vec<u8>> {
    let values = ptx.split_once(&format!("{KINDS}["))?.1.split_once('{')?.1.split_once('}')?.0;
    values.split(',').map(|value| value.trim().parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_and_kinds() {
        let ptx = "// .entry add(.param .u8 no)
            .global .align 1 .b8 tensorferry_kinds[4] = {114, 118, 118, 1};
            .visible .entry add_more(.param .u16 other) {}
            .visible .entry add(
                .param .u64 .ptr .global .align 4 add_param_0, // a comment, with a comma
                .param .f32 add_param_1,
                .param .align 8 .b8 add_param_2[16]
            ) {}
            .entry bare {}";
        let expected = [(8, READS), (4, VALUE), (16, VALUE)]
            .map(|(size, kind)| Parameter { size, kind: Some(kind) });
        assert_eq!(Signature::parse(ptx, "add").unwrap().0, expected);
        assert_eq!(Signature::parse(ptx, "bare").unwrap().0, []);
        assert_eq!(Signature::parse(ptx, "ad").unwrap_err().kind(), ErrorKind::Compile);
    }
}
