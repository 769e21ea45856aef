//! Long vectors whose memory is in several blocks, or that have memory only for some ranges.

use std::ops::Range;

use smallvec::SmallVec;

use super::View;

/// The elements of a long vector from `start` on.
#[derive(Clone, Copy)]
pub struct Block {
    pub start: usize,
    pub view: View,
}

impl Block {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.view.count()
    }

    /// A range of the long vector. Unless that is all of the block, its view must have one axis.
    pub fn slice(&self, range: &Range<usize>) -> View {
        match *range == self.range() {
            true => self.view,
            false => self.view.slice(range.start - self.start..range.end - self.start),
        }
    }
}

/// Cuts a range where it passes from one of the ascending blocks to the next. What none holds is left out.
pub fn parts_in(
    blocks: &[Block],
    range: Range<usize>,
) -> impl Iterator<Item = (Range<usize>, View)> {
    let from_first = &blocks[blocks.partition_point(|block| block.range().end <= range.start)..];
    let end = range.end;
    from_first.iter().take_while(move |block| block.start < end).filter_map(move |block| {
        let part = shared(&block.range(), &range)?;
        Some((part.clone(), block.slice(&part)))
    })
}

fn shared(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|range| !range.is_empty())
}

/// Where some ascending ranges of a long vector lie in the memory that holds them.
#[derive(Clone, Default)]
pub struct Packing(SmallVec<[(Range<usize>, usize); 1]>);

impl Packing {
    /// End to end.
    pub fn compact(ranges: impl Iterator<Item = Range<usize>>) -> Self {
        let mut end = 0;
        let place = |range: Range<usize>| {
            end += range.len();
            (range.clone(), end - range.len())
        };
        Self(ranges.map(place).collect())
    }

    /// Each where it lies in the long vector.
    pub fn in_place(ranges: impl Iterator<Item = Range<usize>>) -> Self {
        Self(ranges.map(|range| (range.clone(), range.start)).collect())
    }

    /// All of a vector of that length.
    pub fn whole(len: usize) -> Self {
        Self::in_place(std::iter::once(0..len).filter(|range| !range.is_empty()))
    }

    pub fn is_in_place(&self) -> bool {
        self.0.iter().all(|(range, start)| range.start == *start)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.0.iter().map(|(range, _)| range.clone())
    }

    /// The elements of memory that it needs.
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |(range, start)| start + range.len())
    }

    /// Where the parts of a range lie that it holds.
    pub fn parts_of(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.overlaps(range).map(|(_, place)| place)
    }

    /// The parts of a range that it does not hold.
    pub fn gaps_in(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let held = self.overlaps(range.clone()).map(|(part, _)| part);
        let bounds = held.chain(std::iter::once(range.end..range.end));
        let gaps =
            bounds.scan(range.start, |at, part| Some(std::mem::replace(at, part.end)..part.start));
        gaps.filter(|gap| !gap.is_empty())
    }

    pub fn holds(&self, range: Range<usize>) -> bool {
        self.parts_of(range.clone()).next().is_some_and(|place| place.len() == range.len())
    }

    /// Where a range lies that it [`Self::holds`].
    pub fn locate(&self, range: Range<usize>) -> Range<usize> {
        self.parts_of(range).next().expect("the range has memory")
    }

    /// For each range that both hold, where it lies in this one and where in the other.
    pub fn shared_with<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let shared = self.ranges().flat_map(|range| other.overlaps(range));
        shared.map(|(range, theirs)| (self.locate(range), theirs))
    }

    /// A compact packing of its own ranges and these, of which those that touch become one.
    pub fn united(&self, ranges: impl Iterator<Item = Range<usize>>) -> Self {
        let mut all: Vec<_> = self.ranges().chain(ranges).collect();
        all.sort_unstable_by_key(|range| range.start);
        all.dedup_by(|next, range| {
            let touches = next.start <= range.end;
            if touches {
                range.end = range.end.max(next.end);
            }
            touches
        });
        Self::compact(all.into_iter())
    }

    fn overlaps(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let from_first = &self.0[self.0.partition_point(|(own, _)| own.end <= range.start)..];
        from_first.iter().map_while(move |(own, start)| {
            let part = shared(own, &range)?;
            let first = start + (part.start - own.start);
            Some((part.clone(), first..first + part.len()))
        })
    }
}
