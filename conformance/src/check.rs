//! What cases are written with. A check returns its failure, since a browser cannot catch a panic.

use std::fmt::Debug;

use tensorferry_core::{
    Completion, ComputeStream, DType, Device, Error, ErrorKind, MaybeSend, Result, Tensor, crc32c,
};

use crate::need::Lack;
pub(crate) use crate::need::{Need, require};

pub(crate) enum Stop {
    Failed(String),
    Unsupported(Lack),
}

pub(crate) type Verdict<T = ()> = std::result::Result<T, Stop>;

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        failure(format!("{error:?}"))
    }
}

#[track_caller]
pub(crate) fn failure(why: impl std::fmt::Display) -> Stop {
    let place = std::panic::Location::caller();
    Stop::Failed(format!("{why} ({}:{})", place.file(), place.line()))
}

/// Fails the case unless a condition holds, and shows the values that follow it.
macro_rules! ensure {
    ($condition:expr $(, $shown:expr)* $(,)?) => {{
        let holds: bool = $condition;
        if !holds {
            let shown: &[String] = &[$(format!(", {} = {:?}", stringify!($shown), $shown)),*];
            return Err($crate::check::failure(format!("not so: {}{}", stringify!($condition), shown.concat())));
        }
    }};
}

macro_rules! ensure_eq {
    ($actual:expr, $expected:expr $(,)?) => {{
        let actual = &$actual;
        let expected = &$expected;
        if actual != expected {
            return Err($crate::check::failure(format!(
                "{} is {actual:?}, not {expected:?}",
                stringify!($actual)
            )));
        }
    }};
}

/// Defines `CASES`, which lists a module's cases.
macro_rules! cases {
    ($($(#[$condition:meta])* $name:ident),* $(,)?) => {
        pub(super) const CASES: &[$crate::Case] = &[$(
            $(#[$condition])*
            $crate::Case {
                name: concat!(module_path!(), "::", stringify!($name)),
                run: |subject| Box::pin($name(subject)),
            },
        )*];
    };
}

pub(crate) use {cases, ensure, ensure_eq};

/// The error of something that must fail as `kind`, with all of `words` in its message.
#[track_caller]
pub(crate) fn refused<T: Debug>(
    outcome: Result<T>,
    kind: ErrorKind,
    words: &[&str],
) -> Verdict<Error> {
    match outcome {
        Err(error)
            if error.kind() == kind
                && words.iter().all(|word| error.to_string().contains(word)) =>
        {
            Ok(error)
        }
        other => Err(failure(format!("expected {kind:?} with {words:?}, but got {other:?}"))),
    }
}

#[track_caller]
pub(crate) fn same_bytes(actual: &[u8], expected: &[u8]) -> Verdict {
    if actual == expected {
        return Ok(());
    }
    let at =
        actual.iter().zip(expected).take_while(|(actual, expected)| actual == expected).count();
    let got = actual.get(at);
    let wanted = expected.get(at);
    Err(failure(format!("byte {at} of {} is {got:?}, not {wanted:?}", expected.len())))
}

/// Checks the tensor both on the device and as downloaded, since errors can cancel in a round trip.
#[track_caller]
pub(crate) fn holds<'a>(
    tensor: &'a Tensor,
    expected: &'a [u8],
) -> impl Future<Output = Verdict> + 'a {
    let place = std::panic::Location::caller();
    let check = async move {
        let checksum = tensor.checksum().await?;
        same_bytes(&tensor.to_bytes().await?, expected)?;
        ensure_eq!(checksum, crc32c(expected));
        Ok(())
    };
    async move {
        let verdict = check.await;
        blaming(format_args!("{tensor:?} at {place}"), verdict)
    }
}

/// Says in a failure what was being tried.
pub(crate) fn blaming<T>(what: impl std::fmt::Display, verdict: Verdict<T>) -> Verdict<T> {
    verdict.map_err(|stop| match stop {
        Stop::Failed(why) => Stop::Failed(format!("{what}: {why}")),
        other => other,
    })
}

/// What an operation makes, and the bytes that cross the link for it: up, and down.
pub(crate) async fn crossing<T>(
    device: &Device,
    operation: Completion<'_, T>,
) -> Result<(T, [u64; 2])> {
    let before = device.stats();
    let made = operation.await?;
    let after = device.stats();
    Ok((
        made,
        [
            after.bytes_to_device - before.bytes_to_device,
            after.bytes_to_host - before.bytes_to_host,
        ],
    ))
}

/// Bytes with no pattern, which differ for each seed.
pub(crate) fn noise(len: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A tensor of noise, and its bytes.
pub(crate) async fn noisy(device: &Device, len: u64, seed: u64) -> Result<(Tensor, Vec<u8>)> {
    let bytes = noise(len, seed);
    Ok((device.upload_bytes(&bytes, DType::U8, [len]).await?, bytes))
}

/// `count` tensors of noise.
pub(crate) async fn many_noisy(
    device: &Device,
    count: u64,
    len: u64,
) -> Result<Vec<(Tensor, Vec<u8>)>> {
    let mut tensors = Vec::new();
    for seed in 0..count {
        tensors.push(noisy(device, len, 1000 + seed).await?);
    }
    Ok(tensors)
}

/// A tensor of `count` `u32`s that are all `value`.
pub(crate) async fn filled(device: &Device, count: u32, value: u32) -> Result<Tensor> {
    device.upload(vec![value; count as usize], [count]).await
}

#[track_caller]
pub(crate) fn all_are(tensor: &Tensor, value: u32) -> impl Future<Output = Verdict> + '_ {
    let place = std::panic::Location::caller();
    async move {
        match tensor
            .to_vec::<u32>()
            .await?
            .into_iter()
            .enumerate()
            .find(|&(_, found)| found != value)
        {
            Some((index, found)) => {
                Err(Stop::Failed(format!("element {index} is {found}, not {value} ({place})")))
            }
            None => Ok(()),
        }
    }
}

/// Launches `slow_copy`, which takes about 3 ms, on `stream`.
pub(crate) async fn slow_copy(
    subject: &crate::Subject,
    source: &Tensor,
    stream: &ComputeStream,
) -> Verdict<Tensor> {
    let launch = source
        .device()
        .launch(subject.kernel("slow_copy")?)
        .input(source)
        .output(source.dtype(), source.shape());
    let [copy] =
        launch.scalar((source.byte_len() / 4) as u32).scalar(3000u32).grid(8).on(stream).await?;
    Ok(copy)
}

/// Has a kernel add `amount` to each element of a tensor of `u32`s.
pub(crate) async fn add(subject: &crate::Subject, tensor: &mut Tensor, amount: u32) -> Verdict {
    let device = tensor.device().clone();
    let count = (tensor.byte_len() / 4) as u32;
    let launch = device.launch(subject.kernel("add")?).donate(tensor);
    let [] = launch.scalar(amount).scalar(count).grid(64).await?;
    Ok(())
}

/// The result that a completion hands to its callback.
pub(crate) async fn called_back<T: MaybeSend + 'static>(
    completion: Completion<'static, T>,
) -> Verdict<Result<T>> {
    let (sender, receiver) = async_channel::bounded(1);
    completion.on_done(move |result| drop(sender.try_send(result)));
    receiver.recv().await.map_err(|_| failure("the callback was dropped without being called"))
}

/// Runs `work` on `count` threads at once.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn on_threads(count: u64, work: impl Fn(u64) -> Verdict + Sync) -> Verdict {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| failure("a thread panicked"))?)
    })
}
