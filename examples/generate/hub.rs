//! Finds a model's files, in a folder or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use hf_hub::{HFClient, split_id};

use crate::Outcome;

/// The path of one of the model's files, which is downloaded if the hub's cache lacks it.
pub fn file(model: &str, name: &str) -> Outcome<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(name));
    }
    let (owner, repository) = split_id(model);
    let repository = HFClient::new()?.model(owner, repository);
    let download = repository.download_file().filename(name).send();
    let file = tokio::runtime::Runtime::new()?.block_on(download);
    Ok(file.map_err(|error| format!("{model:?} is no folder, and the hub gave: {error}"))?)
}
