use fastrand::Rng;
use tensorferry_core::{
    DType, Device, ErrorKind, HostSlice, KIB, MIB, Options, ReadAt, Result, Selection, Tensor, bf16,
};

use crate::Subject;
use crate::check::*;
use crate::naive::{Array, BYTE_FLOATS, WIDE_FLOATS};

cases![
    random_selections_match_the_naive_model,
    random_selections_match_it_under_a_tight_budget,
    transpositions_of_every_width_are_exact,
    heads_and_positions_change_places,
    a_column_shard_sends_only_its_own_bytes,
    long_runs_of_any_length_and_order_are_uploaded,
    q_k_and_v_become_one_tensor_with_no_other_memory,
    scattered_rows_go_out_and_back_by_themselves,
    rows_move_with_no_room_beside_their_tensor,
    a_selection_above_the_binding_limit_works,
    bad_steps_are_refused_and_write_nothing,
    narrow_elements_move_in_whole_bytes,
];

struct File(Vec<u8>);

impl ReadAt for File {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0.read_at(offset, buffer)
    }
}

/// Makes random selections, each beside what it has to give.
struct Maker {
    devices: [Device; 2],
    random: Rng,
}

impl Maker {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.u32(..choices.len() as u32) as usize]
    }

    fn dims(&mut self) -> Vec<u64> {
        let (rank, most) = match self.random.u8(..40) {
            0 => (0, 1),
            1 => (9, 3),
            2..5 => (2, 400),
            5..14 => (3, 36),
            _ => (self.random.u8(1..5), 8),
        };
        (0..rank)
            .map(|_| if self.random.u8(..30) == 0 { 0 } else { self.random.u64(1..=most) })
            .collect()
    }

    /// A tensor in any tier, or a view at any byte.
    async fn tensor(&mut self, array: &Array, device: usize) -> Result<Tensor> {
        let device = &self.devices[device];
        let Array { dtype, dims, .. } = array;
        let bytes = array.bytes();
        let tensor = match self.random.u8(..6) {
            0 => return device.attach(File(bytes), *dtype, dims),
            1 if dtype.bits() >= 8 => {
                let skipped = self.random.u64(..20);
                let whole = [noise(skipped, 1), bytes].concat();
                let whole = device.upload(&whole, [whole.len()]).await?;
                whole.view_rows(skipped..)?.reinterpret(*dtype)?.reshape(dims)?
            }
            _ => device.upload_bytes(bytes, *dtype, dims).await?,
        };
        if self.random.u8(..4) == 0 {
            tensor.evict().await?;
        }
        Ok(tensor)
    }

    async fn source(&mut self, dtype: DType, dims: &[u64]) -> Result<(Selection<'static>, Array)> {
        let array = Array::random(dtype, dims, &mut self.random).quiet();
        let place = self.random.u8(..8);
        let tensor = self.tensor(&array, usize::from(place == 0)).await?;
        Ok((if place == 1 { tensor.to_host().await?.select() } else { tensor.select() }, array))
    }

    async fn selection(&mut self) -> Verdict<(Selection<'static>, Array)> {
        let dtype =
            if self.random.bool() { self.pick(DType::ALL) } else { self.pick(&WIDE_FLOATS) };
        let dims = self.dims();
        let (mut selection, mut array) = self.source(dtype, &dims).await?;
        for _ in 0..self.random.u8(1..5) {
            match self.step(selection.clone(), &array).await {
                Ok(next) => (selection, array) = next,
                Err(error) if dtype.bits() < 8 && error.to_string().contains("split a byte") => {}
                Err(error) if error.to_string().contains("rounded already") => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok((selection, array))
    }

    async fn step(
        &mut self,
        selection: Selection<'static>,
        array: &Array,
    ) -> Result<(Selection<'static>, Array)> {
        let rank = array.dims.len();
        let axis = self.random.u32(..rank.max(1) as u32) as usize;
        let dim = array.dims.get(axis).copied().unwrap_or(0);
        let can_cast = WIDE_FLOATS.contains(&array.dtype) || BYTE_FLOATS.contains(&array.dtype);
        Ok(match self.random.u8(..7) {
            0 if rank > 0 => {
                let start = self.random.u64(..=dim / 2);
                let range = start..self.random.u64(start.midpoint(dim)..=dim);
                (
                    selection.slice(axis, range.clone())?,
                    array.take(axis, &range.collect::<Vec<_>>()),
                )
            }
            1 if rank > 0 => {
                let step = self.pick(&[2, 3, -1, -2, 7, i64::MIN]);
                let mut all: Vec<_> = (0..dim).collect();
                if step < 0 {
                    all.reverse();
                }
                let size = usize::try_from(step.unsigned_abs()).unwrap_or(usize::MAX);
                let kept: Vec<_> = all.into_iter().step_by(size).collect();
                (selection.step_by(axis, step)?, array.take(axis, &kept))
            }
            2 if array.dims.first().is_some_and(|&rows| rows > 0) => {
                let rows = array.dims[0];
                let rows: Vec<_> =
                    (0..self.random.u64(..rows + 3)).map(|_| self.random.u64(..rows)).collect();
                (selection.gather_rows(&rows)?, array.take(0, &rows))
            }
            3 if rank > 0 => {
                let mut dims = array.dims.clone();
                dims[axis] = self.random.u64(..=dim + 1);
                let is_cast = WIDE_FLOATS.contains(&array.dtype) && self.random.bool();
                let dtype = if is_cast { self.pick(&WIDE_FLOATS) } else { array.dtype };
                let (other, its) = self.source(dtype, &dims).await?;
                let joined = Selection::concat(axis, [selection, other.cast(array.dtype)?])?;
                (joined, array.concat(axis, &its.cast(array.dtype)))
            }
            4 if can_cast => {
                let dtype = self.pick(&WIDE_FLOATS);
                (selection.cast(dtype)?, array.cast(dtype))
            }
            _ => {
                let mut axes: Vec<_> = (0..rank).collect();
                self.random.shuffle(&mut axes);
                (selection.permute(&axes)?, array.permute(&axes))
            }
        })
    }

    async fn check_one(&mut self) -> Verdict {
        let (selection, array) = self.selection().await?;
        let device = self.devices[0].clone();
        let expected = array.bytes();
        ensure_eq!((selection.dtype(), selection.shape().dims()), (array.dtype, &array.dims[..]));
        same_bytes(&selection.clone().to_device(&device).await?.to_bytes().await?, &expected)?;
        same_bytes(&selection.clone().to_bytes().await?, &expected)?;
        same_bytes(selection.clone().to_host(&device).await?.as_bytes(), &expected)?;

        let Some((&count, row)) = array.dims.split_first() else { return Ok(()) };
        let row_len = row.iter().product::<u64>() as usize;
        if !(row_len as u64 * array.dtype.bits()).is_multiple_of(8) {
            return Ok(());
        }
        let dims = [&[count + self.random.u64(..5)], row].concat();
        let mut indices: Vec<_> = (0..dims[0]).collect();
        if self.random.u8(..4) > 0 {
            self.random.shuffle(&mut indices);
        }
        indices.drain(..(dims[0] - count) as usize);
        let mut model = Array::random(array.dtype, &dims, &mut self.random);
        let mut target = match self.tensor(&model, 0).await?.try_into_mut() {
            Ok(target) => target,
            Err(view) => view.copy().await?,
        };
        target.scatter_rows(&indices, selection).await?;
        for (&index, row) in indices.iter().zip(array.elements.chunks(row_len.max(1))) {
            model.elements[index as usize * row_len..][..row_len].copy_from_slice(row);
        }
        same_bytes(&target.select().to_bytes().await?, &model.bytes())
    }
}

async fn match_the_model(
    subject: &Subject,
    options: Options,
    seeds: std::ops::Range<u64>,
) -> Verdict {
    let devices = [subject.open_with(options).await?, subject.open().await?];
    let mut maker = Maker { devices, random: Rng::with_seed(0) };
    for seed in seeds {
        maker.random.seed(seed);
        let verdict = Box::pin(maker.check_one()).await;
        blaming(format_args!("seed {seed}"), verdict)?;
    }
    Ok(())
}

async fn random_selections_match_the_naive_model(subject: &Subject) -> Verdict {
    match_the_model(subject, Options::new(), 0..300).await
}

/// Some sources and results are larger than the budget, and others leave no room for scratch memory.
async fn random_selections_match_it_under_a_tight_budget(subject: &Subject) -> Verdict {
    match_the_model(subject, Options::new().budget(256 * KIB), 1000..1200).await
}

async fn transpositions_of_every_width_are_exact(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let mut random = Rng::with_seed(1);
    for dtype in [DType::U8, DType::BF16, DType::F32, DType::F64, DType::C128] {
        for dims in [[1, 512, 640], [3, 131, 67], [2, 17, 260], [1, 2114, 70]] {
            let array = Array::random(dtype, &dims, &mut random);
            let (bytes, expected) = (array.bytes(), array.permute(&[0, 2, 1]));
            let host = HostSlice::from_bytes(&bytes, dtype, dims)?.select();
            let attached = device.attach(File(bytes.clone()), dtype, dims)?;
            let to = if WIDE_FLOATS.contains(&dtype) && dims[0] > 1 { DType::F16 } else { dtype };
            let expected = expected.cast(to).bytes();
            for source in [host.clone().to_device(&device).await?.select(), host, attached.select()]
            {
                let turned = source.permute(&[0, 2, 1])?.cast(to)?;
                holds(&turned.clone().to_device(&device).await?, &expected).await?;
                same_bytes(&turned.to_bytes().await?, &expected)?;
            }
        }
    }
    Ok(())
}

async fn heads_and_positions_change_places(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for dims in [[700, 130, 2], [90, 33, 64]] {
        let array = Array::random(DType::BF16, &dims, &mut Rng::with_seed(1));
        let attached = device.attach(File(array.bytes()), array.dtype, dims)?;
        let turned = attached.select().permute(&[1, 0, 2])?;
        let expected = array.permute(&[1, 0, 2]).bytes();
        holds(&turned.clone().to_device(&device).await?, &expected).await?;
        same_bytes(&turned.to_bytes().await?, &expected)?;
    }
    Ok(())
}

async fn a_column_shard_sends_only_its_own_bytes(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let bytes = noise(1000 * 8192, 1);
    let expected: Vec<_> = bytes.chunks(8192).flat_map(|row| &row[1024..2048]).copied().collect();
    let size = expected.len() as u64;
    let host = HostSlice::from_bytes(&bytes, DType::BF16, [1000, 4096])?.select();
    let tensor = host.clone().to_device(&device).await?;
    let shard = tensor.select().slice(1, 512..1024)?;
    let (down, crossed) = crossing(&device, shard.to_vec::<bf16>()).await?;
    same_bytes(bytemuck::cast_slice(&down), &expected)?;
    ensure_eq!(crossed, [0, size]);

    tensor.swap_out().await?;
    let attached = device.attach(File(bytes.clone()), DType::BF16, [1000, 4096])?;
    for source in [host, tensor.select(), attached.select()] {
        let (shard, crossed) =
            crossing(&device, source.slice(1, 512..1024)?.to_device(&device)).await?;
        ensure_eq!(crossed, [size, 0]);
        holds(&shard, &expected).await?;
    }
    ensure!(!tensor.is_on_device() && !attached.is_on_device());
    Ok(())
}

/// Staging takes megabytes of such runs in a way of its own.
async fn long_runs_of_any_length_and_order_are_uploaded(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for (count, kept) in [(1500, 1025), (1000, 2048), (60, 20_003)] {
        let width = kept + 77;
        let bytes = noise(count * width, kept);
        let rows = bytes.chunks(width as usize).map(|row| &row[5..][..kept as usize]);
        let columns = HostSlice::new(&bytes, [count, width])?.select().slice(1, 5..5 + kept)?;
        let both_ways = Selection::concat(0, [columns.clone().step_by(0, -1)?, columns])?;
        let expected = rows.clone().rev().chain(rows).collect::<Vec<_>>().concat();
        holds(&both_ways.to_device(&device).await?, &expected).await?;
    }
    Ok(())
}

async fn q_k_and_v_become_one_tensor_with_no_other_memory(subject: &Subject) -> Verdict {
    for axis in [0, 1] {
        // Without a pool, scratch memory would show in the peak.
        let device = subject.open_with(Options::new().pooling(false)).await?;
        let mut random = Rng::with_seed(1);
        let arrays = [512, 128, 128].map(|len| {
            Array::random(
                DType::BF16,
                &if axis == 0 { [len, 512] } else { [512, len] },
                &mut random,
            )
        });
        let attach = |it: &Array| Ok(device.attach(File(it.bytes()), it.dtype, &it.dims)?.select());
        let qkv = Selection::concat(axis, arrays.iter().map(attach).collect::<Result<Vec<_>>>()?)?;
        let (tensor, crossed) = crossing(&device, qkv.to_device(&device)).await?;
        ensure_eq!(crossed, [tensor.byte_len(), 0]);
        ensure_eq!(device.stats().peak_reserved, tensor.allocated_size());
        let [q, k, v] = &arrays;
        holds(&tensor, &q.concat(axis, k).concat(axis, v).bytes()).await?;
    }
    Ok(())
}

/// Moves `count` of twice as many rows out, and back into the others.
async fn swap_rows(device: &Device, count: u64, width: u64) -> Verdict<[[u64; 2]; 2]> {
    let mut model = noise(2 * count * width, 1);
    let mut cache = device.alloc(DType::U8, [2 * count, width]).await?;
    cache.write(&model).await?;
    cache.keep_resident().await?;
    let mut rows: Vec<_> = (0..2 * count as usize).collect();
    Rng::with_seed(1).shuffle(&mut rows);
    let (old, new) = rows.split_at(count as usize);
    let (host, out) = crossing(device, cache.select().gather_rows(old)?.to_host(device)).await?;
    let ((), back) = crossing(device, cache.scatter_rows(new, host.select())).await?;
    let width = width as usize;
    old.iter()
        .zip(new)
        .for_each(|(old, new)| model.copy_within(old * width..(old + 1) * width, new * width));
    same_bytes(&cache.to_vec().await?, &model)?;
    Ok([out, back])
}

async fn scattered_rows_go_out_and_back_by_themselves(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for (count, width) in [(2500, 1024), (300, 16 * KIB), (700, 3)] {
        ensure_eq!(
            swap_rows(&device, count, width).await?,
            [[0, count * width], [count * width, 0]]
        );
    }
    Ok(())
}

async fn rows_move_with_no_room_beside_their_tensor(subject: &Subject) -> Verdict {
    for budget in [4 * MIB, 6 * MIB] {
        let device = subject.open_with_budget(budget).await?;
        swap_rows(&device, 128, 16 * KIB).await?;
        ensure!(device.stats().peak_reserved <= budget, device.stats());
    }
    Ok(())
}

/// 128 MiB is the largest binding that WebGPU promises.
async fn a_selection_above_the_binding_limit_works(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(320 * MIB).await?;
    let mut wide = device.alloc(DType::U8, [132, MIB]).await?;
    let rows = [131, 0, 64, 130, 2];
    let bytes = noise(5 * MIB, 1);
    wide.scatter_rows(&rows, HostSlice::new(&bytes, [5, MIB])?.select()).await?;
    same_bytes(&wide.select().gather_rows(&rows)?.to_bytes().await?, &bytes)?;
    let columns = wide.select().slice(1, 7..27)?.step_by(0, -1)?.permute(&[1, 0])?;
    let mut expected = vec![0; 20 * 132];
    for (row, bytes) in rows.into_iter().zip(bytes.chunks(MIB as usize)) {
        (0..20).for_each(|column| expected[column * 132 + 131 - row] = bytes[7 + column]);
    }
    holds(&columns.to_device(&device).await?, &expected).await
}

async fn bad_steps_are_refused_and_write_nothing(subject: &Subject) -> Verdict {
    use ErrorKind::{DTypeMismatch, InvalidInput, OutOfBounds};
    let device = subject.open().await?;
    let bytes = noise(12, 1);
    let tensor = device.upload(&bytes, [4, 3]).await?;
    let all = || tensor.select();
    refused(all().slice(1, 2..4), OutOfBounds, &["2..4", "axis 1", "U8[4, 3]"])?;
    refused(all().slice(2, ..), OutOfBounds, &["no axis 2"])?;
    refused(all().step_by(0, 0), InvalidInput, &["step", "zero"])?;
    refused(all().permute(&[0, 0]), InvalidInput, &["[0, 0]", "once"])?;
    refused(all().permute(&[0]), InvalidInput, &["[0]", "once"])?;
    refused(all().gather_rows(&[0, 4]), OutOfBounds, &["no row 4 (position 1"])?;
    refused(all().gather_rows(&[-1]), OutOfBounds, &["no row -1 (position 0"])?;
    refused(Selection::concat(0, []), InvalidInput, &["nothing"])?;
    refused(
        Selection::concat(0, [all(), all().slice(1, 1..)?]),
        InvalidInput,
        &["part 1 is U8[4, 2]"],
    )?;
    let signed = tensor.reinterpret(DType::I8)?.select();
    refused(Selection::concat(0, [all(), signed.clone()]), DTypeMismatch, &["part 1 is I8"])?;
    refused(all().to_vec::<f32>().await, DTypeMismatch, &["F32"])?;
    refused(all().read_into(&mut [0u8; 11]).await, OutOfBounds, &["11 bytes"])?;

    let mut target = tensor.copy().await?;
    refused(
        target.scatter_rows(&[3, 2, 0, 4], all()).await,
        OutOfBounds,
        &["no row 4 (position 3"],
    )?;
    refused(target.scatter_rows(&[3, 1, 0, 1], all()).await, InvalidInput, &["row 1 comes twice"])?;
    refused(target.scatter_rows(&[3, 1, 0], all()).await, InvalidInput, &["3 rows"])?;
    refused(target.scatter_rows(&[3, 2, 1, 0], signed).await, DTypeMismatch, &["I8"])?;
    holds(&target.freeze(), &bytes).await
}

async fn narrow_elements_move_in_whole_bytes(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let array = Array::random(DType::F4, &[3, 5, 8], &mut Rng::with_seed(1));
    let tensor = device.upload_bytes(array.bytes(), DType::F4, &array.dims).await?;
    let part = tensor.select().slice(2, 2..6)?.permute(&[1, 0, 2])?.step_by(0, 2)?;
    let expected = array.take(2, &[2, 3, 4, 5]).permute(&[1, 0, 2]).take(0, &[0, 2, 4]);
    holds(&part.to_device(&device).await?, &expected.bytes()).await?;

    let all = || tensor.select();
    let odd = tensor.reshape([40, 3])?;
    let steps =
        [all().slice(2, 1..5), all().slice(2, ..3), all().step_by(2, 2), all().permute(&[0, 2, 1])];
    for step in steps.into_iter().chain([odd.select().gather_rows(&[2, 0])]) {
        refused(step, ErrorKind::InvalidInput, &["F4", "split a byte"])?;
    }
    let two_rows = odd.select().slice(0, 2..4)?;
    let scattered = odd.copy().await?.scatter_rows(&[0, 5], two_rows).await;
    refused(scattered, ErrorKind::InvalidInput, &["split a byte"]).map(drop)
}
