//! Compiles CUDA C.
//!
//! NVRTC is loaded here, not through cudarc, which panics without it, and looks only for the
//! version that the build happened to choose.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;
use tensorferry_core::{Error, ErrorKind, Result};

type Handle = *mut c_void;

pub(crate) struct Compiled {
    pub ptx: String,
    /// Machine code, if NVRTC knows the card. Unlike PTX, it loads on an older driver of the same major version.
    pub cubin: Option<Vec<u8>>,
}

struct Nvrtc(Library);

/// Compiles for a card of this compute capability, such as 90.
pub(crate) fn compile(code: &str, capability: i32, options: &[String]) -> Result<Compiled> {
    let nvrtc = Nvrtc::get()?;
    let nearest = nvrtc.architectures()?.into_iter().filter(|&known| known <= capability).max();
    let nearest = nearest.ok_or_else(|| {
        unavailable(format!("this NVRTC is too new for a card of sm_{capability}"))
    })?;
    let kind = if nearest == capability { "sm" } else { "compute" };
    nvrtc.compile(code, &format!("{kind}_{nearest}"), options)
}

pub(crate) fn is_installed() -> bool {
    Nvrtc::get().is_ok()
}

/// PTX for every card that CUDA 12 supports, as the shipped kernels are built.
pub fn portable_ptx(code: &str) -> Result<String> {
    Ok(Nvrtc::get()?.compile(code, "compute_50", &[])?.ptx)
}

impl Nvrtc {
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Option<Nvrtc>> = OnceLock::new();
        let (names, folder): (&[&str], _) = match cfg!(windows) {
            true => (&["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"], "bin"),
            false => (&["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"], "lib64"),
        };
        let load = || {
            let usual = cfg!(unix).then(|| "/usr/local/cuda".into());
            let toolkits = std::env::var_os("CUDA_PATH")
                .into_iter()
                .chain(usual)
                .map(|root| PathBuf::from(root).join(folder));
            let mut paths = [PathBuf::new()]
                .into_iter()
                .chain(toolkits)
                .flat_map(|place| names.iter().map(move |name| place.join(name)));
            // SAFETY: NVRTC's initialisers are safe to run.
            paths.find_map(|path| unsafe { Library::new(path) }.ok()).map(Self)
        };
        LOADED.get_or_init(load).as_ref().ok_or_else(|| {
            unavailable(format!("CUDA C needs NVRTC, which is not installed (none of {names:?} was found); PTX needs only the driver"))
        })
    }

    /// # Safety
    ///
    /// `F` is the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise. The library is never unloaded.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| unavailable(format!("this NVRTC is too old: it lacks {name}")))
    }

    fn architectures(&self) -> Result<Vec<c_int>> {
        type List = unsafe extern "C" fn(*mut c_int) -> c_int;
        let mut count = 0;
        // SAFETY: these are the functions' types, and the list has the length that NVRTC gave.
        unsafe {
            self.function::<List>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            self.function::<List>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            Ok(architectures)
        }
    }

    fn compile(&self, code: &str, architecture: &str, options: &[String]) -> Result<Compiled> {
        type Names = *const *const c_char;
        type Create = unsafe extern "C" fn(
            *mut Handle,
            *const c_char,
            *const c_char,
            c_int,
            Names,
            Names,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Handle, c_int, Names) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Handle) -> c_int;

        let code = c_string(code)?;
        let target = format!("--gpu-architecture={architecture}");
        let options = [&target]
            .into_iter()
            .chain(options)
            .map(|option| c_string(option))
            .collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: these are the functions' types, the strings outlive the calls, and the program is
        // destroyed after its last use.
        unsafe {
            let compile = self.function::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.function::<Destroy>("nvrtcDestroyProgram")?;
            let mut program = null_mut();
            let status = self.function::<Create>("nvrtcCreateProgram")?(
                &mut program,
                code.as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                null(),
                null(),
            );
            if status != 0 {
                return Err(Error::new(
                    ErrorKind::Backend,
                    format!("nvrtcCreateProgram failed with status {status}"),
                ));
            }
            let outcome = match compile(program, pointers.len() as c_int, pointers.as_ptr()) {
                0 => self.output(program, "PTX").and_then(|ptx| {
                    let cubin =
                        Some(self.output(program, "CUBIN")?).filter(|cubin| !cubin.is_empty());
                    Ok(Compiled { ptx: text(&ptx), cubin })
                }),
                _ => self
                    .output(program, "ProgramLog")
                    .and_then(|log| Err(Error::new(ErrorKind::Compile, text(&log).trim()))),
            };
            destroy(&mut program);
            outcome
        }
    }

    /// # Safety
    ///
    /// `program` is alive.
    unsafe fn output(&self, program: Handle, what: &str) -> Result<Vec<u8>> {
        type Size = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Handle, *mut u8) -> c_int;
        let mut size = 0;
        // SAFETY: these are the functions' types, and the buffer has the size that NVRTC gave.
        unsafe {
            self.function::<Size>(&format!("nvrtcGet{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                self.function::<Get>(&format!("nvrtcGet{what}"))?(program, bytes.as_mut_ptr());
            }
            Ok(bytes)
        }
    }
}

/// The text before the first zero byte.
pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub(crate) fn c_string(text: &str) -> Result<CString> {
    CString::new(text.trim_end_matches('\0'))
        .map_err(|_| Error::new(ErrorKind::Compile, "the source has a zero byte"))
}

fn unavailable(why: String) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}
