//! Lets several processes of one command load a checkpoint together.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tensorferry::{Checkpoint, Device, Entry, Error, ErrorKind, Group, Result, Tensor};

#[derive(Debug, clap::Args)]
pub struct Ranks {
    /// Load over NCCL as one of so many processes, each of which reads only its share
    #[arg(long, value_name = "N", requires_all = ["rank", "rendezvous"], conflicts_with = "attach")]
    world_size: Option<u32>,

    /// This process's number, from 0
    #[arg(long, value_name = "R", requires = "world_size")]
    rank: Option<u32>,

    /// A new file that all ranks can reach. Rank 0 leaves NCCL's id there until they have joined
    #[arg(long, value_name = "FILE", requires = "world_size")]
    rendezvous: Option<PathBuf>,

    /// The longest wait for another rank
    #[arg(long, value_name = "SECONDS", default_value_t = 300, requires = "world_size")]
    rank_timeout: u32,
}

pub struct Joined(Group);

impl Ranks {
    pub fn join(&self, device: &Device) -> Result<Option<Joined>> {
        let Self {
            world_size: Some(size),
            rank: Some(rank),
            rendezvous: Some(file),
            rank_timeout: timeout,
        } = self
        else {
            return Ok(None);
        };
        let timeout = Duration::from_secs((*timeout).into());
        let in_file = |error: Error| error.context(file.display());
        let id = match *rank {
            _ if rank >= size => {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "--rank must be below --world-size",
                ));
            }
            0 => leave(file, Group::unique_id()?).map_err(in_file)?,
            _ => await_id(file, timeout).map_err(in_file)?,
        };
        let group = Group::join(device, *rank, *size, id, timeout).wait();
        if *rank == 0 {
            fs::remove_file(file).map_err(|error| in_file(error.into()))?;
        }
        Ok(Some(Joined(group?)))
    }
}

/// It replaces nothing, since the name may be a mistake.
fn leave(file: &Path, id: [u8; 128]) -> Result<[u8; 128]> {
    std::io::Write::write_all(&mut fs::File::create_new(file)?, &id)?;
    Ok(id)
}

fn await_id(file: &Path, timeout: Duration) -> Result<[u8; 128]> {
    let start = Instant::now();
    while start.elapsed() < timeout {
        match fs::read(file).map(<[u8; 128]>::try_from) {
            Ok(Ok(id)) => return Ok(id),
            Err(error) if error.kind() != NotFound => return Err(error.into()),
            _ => std::thread::sleep(Duration::from_millis(20)),
        }
    }
    Err(Error::new(ErrorKind::Io, format!("rank 0 has left no id there within {timeout:?}")))
}

impl Joined {
    /// Has each rank run `checksums` on some of the entries, and gives all results in their order.
    pub fn checksums(
        &self,
        device: &Device,
        entries: &[Entry],
        checksums: impl FnOnce(&[Entry]) -> Result<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let each = entries.len().div_ceil(self.0.size() as usize).max(1);
        let own = entries.chunks(each).nth(self.0.rank() as usize).unwrap_or_default();
        let own = checksums(own)?;
        let own = device.upload(&own, [own.len()]).wait()?;
        let mut all = Vec::new();
        for message in self.0.all_gather(own).wait()? {
            all.extend(message.into_tensor()?.to_vec::<u32>().wait()?);
        }
        Ok(all)
    }

    pub fn load(&self, checkpoint: &Checkpoint) -> Result<BTreeMap<String, Tensor>> {
        self.0.load(checkpoint).wait()
    }
}
