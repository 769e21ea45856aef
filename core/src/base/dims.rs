use std::fmt;
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

use super::{Error, Result, ensure, error};

pub const MAX_RANK: usize = 8;

/// A shape or a list of strides, held inline. Unused entries are zero.
#[derive(Clone, Copy, Default, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<usize>", into = "Vec<usize>")]
pub struct Dims {
    rank: usize,
    values: [usize; MAX_RANK],
}

impl Dims {
    pub const SCALAR: Self = Self { rank: 0, values: [0; MAX_RANK] };

    pub fn new(values: &[usize]) -> Result<Self> {
        let rank = values.len();
        ensure!(rank <= MAX_RANK, Shape, "the rank is {rank}, expected at most {MAX_RANK}");
        Ok(values.iter().copied().collect())
    }

    #[inline]
    pub fn zeros(rank: usize) -> Self {
        assert!(rank <= MAX_RANK);
        Self { rank, ..Self::SCALAR }
    }

    /// The number of elements, for a shape that [`Self::bytes`] has accepted.
    #[inline]
    pub fn count(&self) -> usize {
        self.iter().product()
    }

    /// The size of a packed tensor. The other extents of an empty one must not overflow either.
    #[inline]
    pub fn bytes(&self, element: usize) -> Result<usize> {
        match self.iter().try_fold(element, |bytes, &extent| bytes.checked_mul(extent.max(1))) {
            Some(bytes) if bytes <= isize::MAX as usize => Ok(self.count() * element),
            _ => Err(error!(Shape, "the shape {self} overflows the address space")),
        }
    }

    /// New entries are 0, if the rank has only ever grown.
    #[inline]
    pub fn set_rank(&mut self, rank: usize) {
        assert!(rank <= MAX_RANK);
        self.rank = rank;
    }

    #[inline]
    pub fn push(&mut self, value: usize) {
        self.values[self.rank] = value;
        self.rank += 1;
    }

    #[inline(never)]
    pub fn without(&self, axis: usize) -> Self {
        self[..axis].iter().chain(&self[axis + 1..]).copied().collect()
    }

    pub fn with(mut self, axis: usize, value: usize) -> Self {
        self[axis] = value;
        self
    }

    #[inline(never)]
    pub fn without_last(&self, count: usize) -> Self {
        self[..self.rank - count].iter().copied().collect()
    }

    pub fn with_last(self, value: usize) -> Self {
        self.with(self.rank - 1, value)
    }

    /// The last extent; a scalar counts as a row of one.
    pub fn width(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }

    /// The shape to which NumPy's rules stretch both.
    #[inline(never)]
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        let (mut long, short) =
            if self.rank >= other.rank { (*self, other) } else { (*other, self) };
        for (extent, &other) in long.iter_mut().rev().zip(short.iter().rev()) {
            if *extent == 1 {
                *extent = other;
            } else if other != 1 && other != *extent {
                return None;
            }
        }
        Some(long)
    }

    /// Resolves an axis that may count from the end.
    pub fn axis(&self, axis: i32) -> Result<usize> {
        let rank = self.rank as i32;
        ensure!(
            (-rank..rank).contains(&axis),
            Shape,
            "axis {axis} is out of range for shape {self}"
        );
        Ok(axis.rem_euclid(rank) as usize)
    }
}

impl PartialEq for Dims {
    /// Ranks are low, so a loop beats the call to `memcmp` that comparing arrays makes.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank && self.iter().zip(other.iter()).all(|(a, b)| a == b)
    }
}

impl Deref for Dims {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.values[..self.rank]
    }
}

impl DerefMut for Dims {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.values[..self.rank]
    }
}

impl FromIterator<usize> for Dims {
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(values: I) -> Self {
        let mut dims = Self::SCALAR;
        values.into_iter().for_each(|value| dims.push(value));
        dims
    }
}

impl<const RANK: usize> From<[usize; RANK]> for Dims {
    fn from(values: [usize; RANK]) -> Self {
        values.into_iter().collect()
    }
}

impl TryFrom<Vec<usize>> for Dims {
    type Error = Error;

    fn try_from(values: Vec<usize>) -> Result<Self> {
        Self::new(&values)
    }
}

impl From<Dims> for Vec<usize> {
    fn from(dims: Dims) -> Self {
        dims.to_vec()
    }
}

impl fmt::Display for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
