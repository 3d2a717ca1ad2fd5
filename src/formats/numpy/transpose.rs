//! The arithmetic between row-major positions and an array in Fortran order. It counts elements.

/// A part this small is copied in plain loops, with both of its sides in the nearest cache.
const TILE: u64 = 1024;

/// A stretch of row-major positions that is also a box: one index of each axis before `axis`, `count`
/// of that one, and all of those after it.
#[derive(Clone, Debug, Default)]
pub(super) struct Slab {
    /// Its own dimensions: the count, and the axes after it.
    pub dims: Vec<u64>,
    /// Where its first element is, in Fortran order.
    pub start: u64,
    /// How far apart neighbours along its first dimension are, in Fortran order.
    pub step: u64,
    /// The same for the other dimensions, which count on as one.
    pub run_step: u64,
}

impl Slab {
    /// The largest one from `position` on with at most `most` elements. `dims` has no zero.
    pub fn at(dims: &[u64], position: u64, most: u64) -> Self {
        let mut inner = dims.iter().product::<u64>();
        let mut start = 0;
        let mut step = 1;
        for (axis, &dim) in dims.iter().enumerate() {
            inner /= dim;
            let index = position / inner % dim;
            start += index * step;
            if inner <= most && position.is_multiple_of(inner) {
                let count = (most / inner).min(dim - index);
                let dims = [&[count], &dims[axis + 1..]].concat();
                return Self { dims, start, step, run_step: step * dim };
            }
            step *= dim;
        }
        unreachable!("along the last axis, every position starts a slab");
    }

    pub fn len(&self) -> u64 {
        self.dims.iter().product()
    }

    /// Copies it, in row-major order, out of the array `from`. An element has `width` bytes.
    pub fn copy(&self, from: &[u8], to: &mut [u8], width: usize) {
        let mut inner = self.len() as usize;
        let mut step = self.step as usize;
        let mut axes = Vec::with_capacity(self.dims.len());
        for &len in &self.dims {
            inner /= len as usize;
            axes.push(Axis { len: len as usize, from: step, to: inner });
            step = if axes.len() == 1 { self.run_step as usize } else { step * len as usize };
        }
        let from = &from[self.start as usize * width..];
        match width {
            1 => copy_box::<1>(&mut axes, from.as_chunks().0, to.as_chunks_mut().0),
            2 => copy_box::<2>(&mut axes, from.as_chunks().0, to.as_chunks_mut().0),
            4 => copy_box::<4>(&mut axes, from.as_chunks().0, to.as_chunks_mut().0),
            8 => copy_box::<8>(&mut axes, from.as_chunks().0, to.as_chunks_mut().0),
            _ => copy_box::<16>(&mut axes, from.as_chunks().0, to.as_chunks_mut().0),
        }
    }
}

/// One dimension of a box, with its stride on either side.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

/// Halves the longest axis until the box is a tile, which suits every level of cache.
fn copy_box<const WIDTH: usize>(axes: &mut [Axis], from: &[[u8; WIDTH]], to: &mut [[u8; WIDTH]]) {
    if axes.iter().map(|axis| axis.len as u64).product::<u64>() <= TILE {
        return copy_tile(axes, from, to);
    }
    let longest = (0..axes.len()).max_by_key(|&index| axes[index].len).unwrap_or(0);
    let whole = axes[longest];
    let half = axes[longest].len / 2;
    axes[longest].len = half;
    copy_box(axes, from, to);
    axes[longest].len = whole.len - half;
    copy_box(axes, &from[half * whole.from..], &mut to[half * whole.to..]);
    axes[longest] = whole;
}

fn copy_tile<T: Copy>(axes: &[Axis], from: &[T], to: &mut [T]) {
    match axes {
        [] => {}
        [last] => {
            let row = to[..last.len].iter_mut().enumerate();
            row.for_each(|(index, element)| *element = from[index * last.from]);
        }
        [first, rest @ ..] => (0..first.len).for_each(|index| {
            copy_tile(rest, &from[index * first.from..], &mut to[index * first.to..]);
        }),
    }
}
