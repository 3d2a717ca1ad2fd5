//! Random programs on several threads, against a model, with every tier short of room.

mod support;

use std::collections::VecDeque;

use fastrand::Rng;
use support::rigged::Rig;
use tensorferry::{
    DType, Device, ErrorKind, KIB, Kernel, MIB, Options, Pack, Result, Tensor, cpu, crc32c,
};

const THREADS: u64 = 3;
const STEPS: usize = 600;

struct Program<'a> {
    device: &'a Device,
    random: Rng,
    triple: Kernel,
    /// The one to use next comes first.
    tensors: VecDeque<(Tensor, Vec<u8>)>,
}

impl Program<'_> {
    /// Bytes that pack, or that do not.
    fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let filled = if self.random.bool() { len } else { len / 3 };
        self.random.fill(&mut bytes[..filled]);
        bytes
    }

    fn make(&mut self) -> Result<(Tensor, Vec<u8>)> {
        let largest = if self.random.u8(..12) == 0 { 3 * MIB } else { 400 * KIB };
        let len = self.random.u64(1..largest);
        let bytes = self.bytes(len as usize);
        let tensor = match self.random.bool() {
            true => self.device.upload(&bytes, [len]).wait()?,
            false => self.device.load(&bytes[..], DType::U8, [len]).wait()?,
        };
        Ok((tensor, bytes))
    }

    /// Mostly goes round its tensors, so that plans are made, followed and upset.
    fn step(&mut self) {
        let index =
            if self.random.u8(..16) == 0 { self.random.usize(..self.tensors.len()) } else { 0 };
        let (mut tensor, mut model) = self.tensors.remove(index).unwrap();
        let (start, device) = (self.random.usize(..model.len()), self.device);
        let range = start..self.random.usize(start..=model.len());
        let outcome = match self.random.u8(..40) {
            0 => self.make().map(|made| (tensor, model) = made),
            1 | 2 => {
                drop(tensor.evict());
                Ok(())
            }
            3 | 4 => {
                drop(tensor.prefetch());
                Ok(())
            }
            5 => tensor.swap_out().wait().map(|host| assert!(host.as_bytes() == model)),
            6 => tensor.keep_resident().wait().map(|()| tensor.allow_eviction()),
            7 => device.set_budget(self.random.u64(MIB..4 * MIB)).wait(),
            8 => device.set_host_budget(self.random.u64(..4 * MIB)).wait(),
            9 if self.random.bool() => device.sleep().wait().and_then(|()| device.wake().wait()),
            9 => {
                device.declare_order(self.tensors.iter().map(|(tensor, _)| tensor).take(start % 16))
            }
            10..14 => {
                let patch = self.bytes(range.len());
                let mut writable = tensor.try_into_mut().unwrap();
                once_there_is_room(|| writable.write_bytes(start as u64, &patch).wait());
                model[range].copy_from_slice(&patch);
                tensor = writable.freeze();
                Ok(())
            }
            14..20 => device.launch(&self.triple).donate(&mut tensor).wait().map(|[]| {
                model.iter_mut().for_each(|byte| *byte = byte.wrapping_mul(3));
            }),
            20 | 21 => tensor.rows(range.start as u64..range.end as u64).wait().map(|rows| {
                assert!(rows.to_bytes().wait().unwrap() == model[range]);
            }),
            25 => {
                let all = || self.tensors.iter();
                device.download_many(all().map(|(tensor, _)| tensor)).wait().map(|hosts| {
                    assert!(
                        hosts.iter().zip(all()).all(|(host, (_, model))| host.as_bytes() == model)
                    )
                })
            }
            26 => {
                let parts = || model[range.clone()].chunks(9001);
                let sources = parts().map(|part| (part, DType::U8, [part.len()]));
                device.load_many(sources).wait().map(|tensors| {
                    assert!(
                        tensors.iter().zip(parts()).all(|(tensor, part)| tensor
                            .to_bytes()
                            .wait()
                            .unwrap()
                            == part)
                    )
                })
            }
            22..25 => {
                assert!(tensor.to_bytes().wait().unwrap() == model);
                Ok(())
            }
            _ => tensor.checksum().wait().map(|checksum| assert_eq!(checksum, crc32c(&model))),
        };
        if let Err(error) = outcome {
            assert!(matches!(error.kind(), ErrorKind::FullNow | ErrorKind::NeverFits), "{error:?}");
        }
        self.tensors.push_back((tensor, model));
    }
}

/// Another thread may keep a large tensor resident for a moment.
fn once_there_is_room<T>(mut work: impl FnMut() -> Result<T>) -> T {
    loop {
        match work() {
            Err(error) if error.to_string().contains("until leases end") => {}
            outcome => return outcome.unwrap(),
        }
    }
}

fn run(device: &Device, seed: u64) {
    let triple = Kernel::new("triple").with(cpu::Source::new(|call| {
        call.output::<u8>(0)?.iter_mut().for_each(|byte| *byte = byte.wrapping_mul(3));
        Ok(())
    }));
    let mut program =
        Program { device, random: Rng::with_seed(seed), triple, tensors: VecDeque::new() };
    program.tensors = (0..12).map(|_| once_there_is_room(|| program.make())).collect();
    (0..STEPS).for_each(|_| program.step());
    for (tensor, model) in &program.tensors {
        assert!(tensor.to_bytes().wait().unwrap() == *model);
    }
}

#[test]
fn no_byte_goes_wrong_and_nothing_is_left() {
    let seeds = std::env::var("SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let options =
            Options::new().budget(2 * MIB).host_budget(3 * MIB).spill_dir(std::env::temp_dir());
        let options = options.pack(if seed % 2 == 0 { Pack::On } else { Pack::Off });
        let rig = Rig::new(options.pinned_budget(if seed % 8 == 7 { 0 } else { u64::MAX }));
        let (device, threads) = (&rig.device, if seed % 4 < 2 { 1 } else { THREADS });
        std::thread::scope(|scope| {
            for thread in 0..threads {
                scope.spawn(move || run(device, seed * THREADS + thread));
            }
        });
        // Moves that were under way end by themselves.
        let is_empty = |_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            let stats = device.stats();
            (stats.live, stats.host_live, stats.spilled) == (0, 0, 0)
        };
        assert!((0..10_000).any(is_empty), "{:?}", device.stats());
    }
}
