use crate::error::{Error, Result};

/// Nested tuples of anything: tensors, host data, or the values of a computation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tree<T> {
    /// One value.
    Leaf(T),
    /// Any number of subtrees.
    Tuple(Vec<Tree<T>>),
    /// Where a subtree was [taken](Self::take).
    Hole,
}

/// The library refuses a [`Tree`] with more levels of tuples than this.
pub const MAX_TREE_DEPTH: usize = 64;

impl<T> Tree<T> {
    /// A tuple of leaves, or of other trees.
    pub fn tuple(elements: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::Tuple(elements.into_iter().map(Into::into).collect())
    }

    /// The subtree that `path` leads to, by one index for each level.
    pub fn get(&self, path: &[usize]) -> Result<&Self> {
        path.iter().try_fold(self, |tree, &index| match tree {
            Self::Tuple(elements) => {
                elements.get(index).ok_or_else(|| past_the_end(path, elements.len()))
            }
            _ => Err(not_a_tuple(path)),
        })
    }

    /// The leaf that `path` leads to.
    pub fn leaf(&self, path: &[usize]) -> Result<&T> {
        match self.get(path)? {
            Self::Leaf(leaf) => Ok(leaf),
            _ => Err(Error::invalid(format!("there is no leaf at {path:?}"))),
        }
    }

    /// Moves the subtree at `path` out, and leaves a hole.
    pub fn take(&mut self, path: &[usize]) -> Result<Self> {
        if matches!(self.get(path)?, Self::Hole) {
            return Err(taken_already(path));
        }
        let place = path.iter().fold(self, |tree, &index| match tree {
            Self::Tuple(elements) => &mut elements[index],
            other => other,
        });
        Ok(std::mem::replace(place, Self::Hole))
    }

    /// The leaves, from left to right.
    pub fn leaves(&self) -> impl Iterator<Item = &T> {
        self.walk().filter_map(|(tree, _)| match tree {
            Self::Leaf(leaf) => Some(leaf),
            _ => None,
        })
    }

    /// A tree of the same form, with `change` applied to each leaf from left to right.
    pub fn map<'a, U>(&'a self, mut change: impl FnMut(&'a T) -> U) -> Tree<U> {
        fn map<'a, T, U>(tree: &'a Tree<T>, change: &mut dyn FnMut(&'a T) -> U) -> Tree<U> {
            match tree {
                Tree::Leaf(leaf) => Tree::Leaf(change(leaf)),
                Tree::Tuple(elements) => {
                    Tree::Tuple(elements.iter().map(|tree| map(tree, change)).collect())
                }
                Tree::Hole => Tree::Hole,
            }
        }
        map(self, &mut change)
    }

    /// A tree of the same form, with one of `leaves` for each leaf.
    pub(crate) fn with_leaves<U>(&self, leaves: Vec<U>) -> Tree<U> {
        let mut leaves = leaves.into_iter();
        self.map(|_| leaves.next().expect("there is one for each leaf"))
    }

    pub(crate) fn check_depth(&self) -> Result<()> {
        if self
            .walk()
            .any(|(tree, depth)| depth == MAX_TREE_DEPTH && matches!(tree, Self::Tuple(_)))
        {
            return Err(Error::invalid(format!(
                "tuples nest deeper than the limit of {MAX_TREE_DEPTH}"
            )));
        }
        Ok(())
    }

    /// Every subtree with its depth, parents first, and without recursion.
    fn walk(&self) -> impl Iterator<Item = (&Self, usize)> {
        let mut stack = vec![(self, 0)];
        std::iter::from_fn(move || {
            let (tree, depth) = stack.pop()?;
            if let Self::Tuple(elements) = tree {
                stack.extend(elements.iter().rev().map(|element| (element, depth + 1)));
            }
            Some((tree, depth))
        })
    }
}

impl<T> From<T> for Tree<T> {
    fn from(leaf: T) -> Self {
        Self::Leaf(leaf)
    }
}

pub(crate) fn not_a_tuple(path: &[usize]) -> Error {
    Error::invalid(format!("the path {path:?} meets something that is not a tuple"))
}

pub(crate) fn past_the_end(path: &[usize], len: usize) -> Error {
    Error::invalid(format!("the path {path:?} goes past the end of a tuple of {len}"))
}

pub(crate) fn taken_already(path: &[usize]) -> Error {
    Error::invalid(format!("the subtree at {path:?} was taken already"))
}
