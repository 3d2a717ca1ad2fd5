use tensorferry_core::{
    DType, Device, ErrorKind, HostSlice, MAX_TREE_DEPTH, MIB, Tensor, Tree, Tuple, TupleElement,
};

use crate::Subject;
use crate::check::*;

cases![
    nested_trees_go_up_and_come_down,
    a_tuple_needs_addresses_and_a_tuple,
    a_kernel_takes_a_whole_tuple_which_leases_its_leaves,
    tables_are_read_back_and_buffers_gathered,
    taking_a_subtree_moves_it_and_leaves_a_hole,
    thousands_of_tuples_are_exact_on_two_streams,
    thousands_of_trees_are_exact_beside_kernels_on_two_streams,
];

async fn nested_trees_go_up_and_come_down(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let floats = [1.5f32, 2.5];
    let bits = noise(3, 1);
    let inner = Tree::tuple([
        HostSlice::from_bytes(&bits, DType::F4, [2, 3])?,
        HostSlice::new::<i64>(&[], [2, 0])?,
    ]);
    let tree = Tree::Tuple(vec![
        HostSlice::new(&floats, [2])?.into(),
        Tree::Tuple(Vec::new()),
        inner,
        Tree::Hole,
    ]);
    let mut back = device.download_tree(&device.upload_tree(&tree).await?).await?;
    ensure_eq!(
        back.map(|leaf| (leaf.dtype(), leaf.shape())),
        tree.map(|leaf| (leaf.dtype(), leaf.shape()))
    );
    ensure_eq!(back.leaf(&[0])?.as_slice::<f32>()?, floats);
    same_bytes(back.take(&[2])?.leaf(&[0])?.as_bytes(), &bits)?;
    refused(back.take(&[2]), ErrorKind::InvalidInput, &["taken already"])?;
    refused(back.get(&[0, 0]), ErrorKind::InvalidInput, &["not a tuple"])?;

    let nest =
        |depth| (0..depth).fold(Tree::<HostSlice<'_>>::Hole, |tree, _| Tree::Tuple(vec![tree]));
    device.upload_tree(&nest(MAX_TREE_DEPTH)).await?;
    refused(
        device.upload_tree(&nest(MAX_TREE_DEPTH + 1)).await,
        ErrorKind::InvalidInput,
        &["limit"],
    )?;
    Ok(())
}

async fn a_tuple_needs_addresses_and_a_tuple(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let leaf = filled(&device, 1, 1).await?;
    refused(device.lay_out(&leaf.clone().into()).await, ErrorKind::InvalidInput, &["not a tuple"])?;
    match device.lay_out(&Tree::tuple([leaf])).await {
        laid_out if device.capabilities().addresses => {
            refused(laid_out?.get(&[0]), ErrorKind::InvalidInput, &["not a tuple"])?
        }
        refusal => refused(refusal, ErrorKind::Unsupported, &["addresses"])?,
    };
    Ok(())
}

/// `(1, (20, 300))`, each a tensor of `count`.
async fn sample(device: &Device, count: u32) -> Verdict<Tree<Tensor>> {
    require(device, Need::Addresses)?;
    let inner = Tree::tuple([filled(device, count, 20).await?, filled(device, count, 300).await?]);
    Ok(Tree::Tuple(vec![filled(device, count, 1).await?.into(), inner]))
}

async fn sum(subject: &Subject, tuple: &Tuple) -> Verdict<Tensor> {
    let [sum] = tuple
        .device()
        .launch(subject.kernel("sum_tuple")?)
        .tuple(tuple)
        .output(DType::U32, [2])
        .await?;
    Ok(sum)
}

async fn a_kernel_takes_a_whole_tuple_which_leases_its_leaves(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    let tree = sample(&device, (MIB / 4) as u32).await?;
    device.zeros(DType::U8, [4 * MIB]).await?;
    let tuple = device.lay_out(&tree).await?;
    refused(device.zeros(DType::U8, [2 * MIB]).await, ErrorKind::FullNow, &[])?;
    let summed = sum(subject, &tuple).await?;
    drop(tuple);
    device.zeros(DType::U8, [4 * MIB]).await?;
    ensure_eq!(summed.to_vec::<u32>().await?, [321, 0]);
    Ok(())
}

async fn tables_are_read_back_and_buffers_gathered(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let inner = sample(&device, 3).await?;
    let repeated = inner.leaf(&[0])?.clone();
    let empty = device.zeros(DType::U32, [2, 1, 1, 0]).await?;
    let tuple = device
        .lay_out(&Tree::Tuple(vec![
            repeated.clone().into(),
            inner,
            empty.into(),
            Tree::Tuple(Vec::new()),
        ]))
        .await?;
    ensure!(matches!(tuple.elements(), [TupleElement::Leaf(_), TupleElement::Tuple(_), _, _]));
    let entries = tuple.read_table().await?;
    ensure_eq!(device.stats().bytes_to_host, 4 * 8);
    let address = repeated.lease().await?.view::<u32>()?.address();
    ensure_eq!(entries[0].map(|buffer| (Some(buffer.address), buffer.size)), Some((address, 12)));
    ensure_eq!(entries[1..], [tuple.get(&[1])?.table(), None, None]);
    let mut sizes: Vec<_> = tuple.buffers().await?.iter().map(|buffer| buffer.size).collect();
    sizes.sort_unstable();
    ensure_eq!(sizes, [12, 12, 12, 16, 16, 32]);
    Ok(())
}

async fn taking_a_subtree_moves_it_and_leaves_a_hole(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let mut tuple = device.lay_out(&sample(&device, 100).await?).await?;
    // Keeps the next kernel queued while the table changes.
    slow_copy(subject, tuple.tensors().leaf(&[0])?, &device.stream()).await?;
    let whole = sum(subject, &tuple).await?;
    let before = device.stats().bytes_to_device;
    let TupleElement::Tuple(mut inner) = tuple.take(&[1]).await? else {
        return Err(failure("it is a tuple"));
    };
    ensure_eq!(device.stats().bytes_to_device - before, 8);
    ensure_eq!(whole.to_vec::<u32>().await?, [321, 0]);
    ensure_eq!(sum(subject, &tuple).await?.to_vec::<u32>().await?, [1, 1]);
    refused(tuple.take(&[1]).await, ErrorKind::InvalidInput, &["taken already"])?;
    refused(tuple.take(&[0, 0]).await, ErrorKind::InvalidInput, &["not a tuple"])?;
    drop((tuple, whole));
    ensure_eq!(device.stats().requested, 2 * 400 + 16);
    let TupleElement::Leaf(leaf) = inner.take(&[1]).await? else {
        return Err(failure("it is a leaf"));
    };
    drop(inner);
    all_are(leaf.tensor(), 300).await?;
    drop(leaf);
    ensure_eq!(device.stats().live, 0);
    Ok(())
}

/// `(round, (2 * round, 4 * round))`, with as many elements each as the round decides.
async fn numbered_tree(device: &Device, round: u32) -> Verdict<Tree<Tensor>> {
    let values = [1, 2, 4].map(|factor| vec![factor * round; 1 + (round * factor) as usize % 200]);
    let leaf = |index: usize| HostSlice::new(&values[index], [values[index].len()]);
    let tree = Tree::Tuple(vec![leaf(0)?.into(), Tree::tuple([leaf(1)?, leaf(2)?])]);
    Ok(device.upload_tree(&tree).await?)
}

/// Each tuple is dropped while its kernel is queued, so its tables are soon another's.
async fn thousands_of_tuples_are_exact_on_two_streams(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::Addresses)?;
    let streams = [device.stream(), device.create_stream()?];
    let mut sums = Vec::new();
    for round in 0..2000 {
        let tree = numbered_tree(&device, round).await?;
        let stream = &streams[round as usize % 2];
        if round % 251 == 0 {
            slow_copy(subject, tree.leaf(&[0])?, stream).await?;
        }
        let tuple = device.lay_out(&tree).await?;
        let launch = device.launch(subject.kernel("sum_tuple")?).tuple(&tuple);
        sums.extend(launch.output(DType::U32, [2]).on(stream).await?);
    }
    for (sum, round) in device.download_many(&sums).await?.iter().zip(0..) {
        ensure_eq!(sum.as_slice::<u32>()?, [7 * round, 0]);
    }
    Ok(())
}

async fn thousands_of_trees_are_exact_beside_kernels_on_two_streams(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let add = subject.kernel("add")?;
    let streams = [device.stream(), device.create_stream()?];
    for round in 0..2000 {
        let mut tree = numbered_tree(&device, round).await?;
        let Tree::Leaf(mut first) = tree.take(&[0])? else { return Err(failure("it is a leaf")) };
        let count = first.shape().element_count() as u32;
        let launch = device.launch(add).donate(&mut first).scalar(1u32).scalar(count);
        launch.on(&streams[round as usize % 2]).await?;
        let back = device.download_tree(&Tree::Tuple(vec![first.into(), tree])).await?;
        for (leaf, expected) in back.leaves().zip([round + 1, 2 * round, 4 * round]) {
            ensure!(leaf.as_slice::<u32>()?.iter().all(|&value| value == expected), round);
        }
    }
    Ok(())
}
