//! Finds a model's files, in a folder or on the Hugging Face hub.

use std::env::{home_dir, temp_dir, var, var_os};
use std::fs;
use std::path::{Path, PathBuf};

use ureq::tls::{RootCerts, TlsConfig};

use crate::Outcome;

/// The path of one of the model's files, which is downloaded if no cache has it.
pub fn file(model: &str, name: &str) -> Outcome<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(name));
    }
    let is_word = |word: &str| {
        !word.is_empty()
            && !word.starts_with('.')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !model.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name)) {
        return Err(format!(
            "{model:?} is neither a folder nor a model's name, such as owner/model"
        )
        .into());
    }
    let caches = var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(home_dir()?.join(".cache")))
        .unwrap_or_else(temp_dir);
    let folder = caches.join("tensorferry/models").join(model);
    let path = in_pythons_cache(&caches, model, name).unwrap_or_else(|| folder.join(name));
    if !path.exists() {
        let endpoint = var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let url = format!("{endpoint}/{model}/resolve/main/{name}");
        download(&url, &folder, &path)
            .map_err(|error| format!("{model:?} is no folder, and {url} gave: {error}"))?;
    }
    Ok(path)
}

fn in_pythons_cache(caches: &Path, model: &str, name: &str) -> Option<PathBuf> {
    let home = var_os("HF_HOME").map_or_else(|| caches.join("huggingface"), PathBuf::from);
    let folder = home.join(format!("hub/models--{}", model.replace('/', "--")));
    let revision = fs::read_to_string(folder.join("refs/main")).ok()?;
    Some(folder.join("snapshots").join(revision.trim()).join(name)).filter(|path| path.exists())
}

fn download(url: &str, folder: &Path, path: &Path) -> Outcome<()> {
    eprintln!("downloading {url}");
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let response =
        ureq::Agent::config_builder().tls_config(tls).build().new_agent().get(url).call()?;
    fs::create_dir_all(folder)?;
    // Under its own name only once it is whole.
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    std::io::copy(&mut response.into_body().into_reader(), &mut partial)?;
    partial.persist(path)?;
    Ok(())
}
