//! For ops that every back end gets by running others, with scratch memory between them.

use super::elementwise::Cast;
use super::{Checked, Kernels, Primitive};
use crate::base::{Dims, Dtype, Result};
use crate::memory::{DeviceId, Partition, Region, View};

pub trait Scratch {
    /// Memory that no kernel takes for itself. It only grows, and holds whatever the last op left.
    fn scratch(&mut self, bytes: usize) -> Result<&Region>;
}

/// A packed tensor that an op may want in scratch memory.
pub type Request = Option<(Dtype, Dims)>;

const MOST_SCRATCHES: usize = 4;

pub struct Composer<'a> {
    pub kernels: &'a mut dyn Kernels,
    pub device: DeviceId,
}

impl Composer<'_> {
    #[inline(never)]
    pub fn run<O: Primitive>(&mut self, op: O) -> Result {
        O::launch(Checked::new(&op, self.device)?, self.kernels)
    }

    /// They last until the next call.
    #[inline(never)]
    pub fn scratches(
        &mut self,
        wanted: [Request; MOST_SCRATCHES],
    ) -> Result<[Option<View>; MOST_SCRATCHES]> {
        let partition =
            Partition::new(wanted.map(|scratch| scratch.unwrap_or((Dtype::U8, [0].into()))))?;
        let views = partition.views(self.kernels.scratch(partition.bytes)?)?;
        Ok(std::array::from_fn(|index| wanted[index].map(|_| views[index])))
    }

    /// [`Self::scratches`] for one.
    pub fn scratch(&mut self, dtype: Dtype, shape: Dims) -> Result<View> {
        let [scratch, ..] = self.scratches([Some((dtype, shape)), None, None, None])?;
        Ok(scratch.expect("it was asked for"))
    }

    /// The copy of `src` in the scratch, or without one `src` itself.
    #[inline(never)]
    pub fn staged(&mut self, src: &View, scratch: Option<View>) -> Result<View> {
        scratch.map_or(Ok(*src), |dst| self.run(Cast { src: *src, dst }).map(|()| dst))
    }
}

/// Scratch for a copy, unless the view is of this dtype and one stride reaches all of its rows.
pub fn scratch_for_rows(view: &View, dtype: Dtype) -> Request {
    (view.dtype() != dtype || view.as_rows().is_none()).then_some((dtype, *view.shape()))
}
