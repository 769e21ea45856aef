//! Whether views share bytes. The exact answer is NP-hard, so unusual interleavings count as overlap.

use super::View;
use crate::base::MAX_RANK;

/// Whether two elements of a view may have the same address.
#[inline]
pub fn overlaps_itself(view: &View) -> bool {
    if view.is_packed() {
        return false;
    }
    let mut axes = [(0, 1); MAX_RANK];
    for (slot, (extent, stride)) in axes.iter_mut().zip(view.layout().axes()) {
        *slot = (stride, extent);
    }
    axes.sort_unstable();
    let mut span = 1;
    axes.iter().filter(|&&(_, extent)| extent > 1).any(|&(stride, extent)| {
        let repeats = stride < span;
        span += (extent - 1) * stride;
        repeats
    })
}

/// Whether the views are the same elements in the same order.
pub fn same_elements(a: &View, b: &View) -> bool {
    a.address() == b.address()
        && a.dtype().size() == b.dtype().size()
        && a.shape() == b.shape()
        && a.layout().axes().eq(b.layout().axes())
}

#[inline]
pub fn overlaps(a: &View, b: &View) -> bool {
    let (first, second) = (a.addresses(), b.addresses());
    first.start.max(second.start) < first.end.min(second.end) && !in_different_columns(a, b)
}

/// Whether, taking some stride as the pitch of rows, the views keep to different columns.
fn in_different_columns(a: &View, b: &View) -> bool {
    byte_axes(a).chain(byte_axes(b)).any(|(_, pitch)| {
        pitch > 0 && {
            let b_start = (b.address() % pitch + pitch - a.address() % pitch) % pitch;
            width(a, pitch) <= b_start && b_start + width(b, pitch) <= pitch
        }
    })
}

fn byte_axes(view: &View) -> impl Iterator<Item = (usize, usize)> {
    view.layout().axes().map(|(extent, stride)| (extent, stride * view.dtype().size()))
}

/// The bytes of a row of `pitch` that the view can touch.
fn width(view: &View, pitch: usize) -> usize {
    let moves = byte_axes(view).map(|(extent, stride)| (extent - 1) * (stride % pitch));
    view.dtype().size() + moves.sum::<usize>()
}
