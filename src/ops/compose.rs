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
pub type Room = Option<(Dtype, Dims)>;

const ROOMS: usize = 4;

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
    pub fn rooms(&mut self, wanted: [Room; ROOMS]) -> Result<[Option<View>; ROOMS]> {
        let partition = Partition::new(wanted.map(|room| room.unwrap_or((Dtype::U8, [0].into()))))?;
        let views = partition.views(self.kernels.scratch(partition.bytes)?)?;
        Ok(std::array::from_fn(|index| wanted[index].map(|_| views[index])))
    }

    /// [`Self::rooms`] for one.
    pub fn room(&mut self, dtype: Dtype, shape: Dims) -> Result<View> {
        let [room, ..] = self.rooms([Some((dtype, shape)), None, None, None])?;
        Ok(room.expect("it was asked for"))
    }

    /// The copy of `src` in the room, or without one `src` itself.
    #[inline(never)]
    pub fn staged(&mut self, src: &View, room: Option<View>) -> Result<View> {
        room.map_or(Ok(*src), |dst| self.run(Cast { src: *src, dst }).map(|()| dst))
    }
}

/// Room for a copy, unless the view is of this dtype and one stride reaches all of its rows.
pub fn room_for_rows(view: &View, dtype: Dtype) -> Room {
    (view.dtype() != dtype || view.as_rows().is_none()).then_some((dtype, *view.shape()))
}
