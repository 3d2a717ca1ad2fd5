use std::fmt;
use std::path::Path;

use super::location::shown;
use super::{invalid, unsupported};
use crate::{Error, Result};

/// A kind of tensor file. Each needs the Cargo feature of its name, in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// `.safetensors`: named tensors, and metadata.
    Safetensors,
    /// `.npy`: one NumPy array, without a name.
    Npy,
    /// `.npz`: a ZIP archive of named NumPy arrays.
    Npz,
    /// `.pb`: one TensorFlow `TensorProto`, without a name.
    TensorProto,
    /// `.gguf`: llama.cpp's named tensors, some of them quantised, and metadata. It is only read.
    Gguf,
    /// `.pt`, `.pth`, `.bin` or `.ckpt`: what `torch.save` writes. It is only read.
    PyTorch,
}

impl Format {
    const WRITABLE: [Self; 4] = [Self::Safetensors, Self::Npy, Self::Npz, Self::TensorProto];

    /// The format to write that the extension of `path` stands for, in upper or lower case.
    pub fn from_extension(path: impl AsRef<Path>) -> Result<Self> {
        let path = shown(path.as_ref());
        let extension = Path::new(&*path).extension().unwrap_or_default();
        let found =
            Self::WRITABLE.into_iter().find(|it| extension.eq_ignore_ascii_case(it.extension()));
        found.ok_or_else(|| {
            let known = Self::WRITABLE.map(|format| format!(".{}", format.extension())).join(", ");
            invalid(format_args!("{path}: the extension must be one of {known}"))
        })
    }

    /// The usual extension, without its dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Npy => "npy",
            Self::Npz => "npz",
            Self::TensorProto => "pb",
            Self::Gguf => "gguf",
            Self::PyTorch => "pt",
        }
    }

    /// Whether a file has room for [metadata](crate::Checkpoint::metadata).
    pub fn holds_metadata(self) -> bool {
        matches!(self, Self::Safetensors | Self::Gguf | Self::PyTorch)
    }

    pub(super) fn not_enabled(self) -> Error {
        let feature = self.to_string().to_lowercase();
        unsupported(format_args!("the {self} format needs tensorferry's feature `{feature}`"))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::TensorProto => "TensorProto",
            Self::Gguf => "GGUF",
            Self::PyTorch => "PyTorch",
            _ => self.extension(),
        })
    }
}
