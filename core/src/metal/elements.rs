//! Copy, fill and Philox: one walk over the elements of a view, with three sources.

use bytemuck::{Pod, Zeroable};
use wgpu::CommandEncoder;

use super::Metal;
use super::buffers::Place;
use super::shaders::Shader;
use crate::base::philox::Stream;
use crate::base::{Dims, Layout, MAX_RANK, Result, ensure};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::elementwise::{Cast, Fill, Kernels as _};
use crate::ops::random::Random;

const GROUP: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    shape: [u32; MAX_RANK],
    /// In elements, of the source and of the destination; so are the starts.
    strides: [[u32; MAX_RANK]; 2],
    starts: [u32; 2],
    /// What to fill with, or the number of the first draw.
    value: u64,
    item: u64,
    key: [u32; 2],
    rank: u32,
    count: u32,
    size: u32,
    unused: u32,
}

#[derive(Clone, Copy)]
enum Source {
    View(View),
    Bits(u64),
    /// The element at an index is the draw `first + index . strides`.
    Draws {
        stream: Stream,
        first: u64,
        strides: Dims,
    },
}

impl Source {
    fn narrowed(mut self, axis: usize, range: std::ops::Range<usize>) -> Self {
        match &mut self {
            Self::View(view) => *view = view.narrowed(axis, range),
            Self::Bits(_) => {}
            Self::Draws { first, strides, .. } => {
                *first = first.wrapping_add((range.start * strides[axis]) as u64);
            }
        }
        self
    }

    fn strides(&self, rank: usize) -> Dims {
        match self {
            Self::View(view) => *view.strides(),
            Self::Bits(_) => Dims::zeros(rank),
            Self::Draws { strides, .. } => *strides,
        }
    }
}

impl Metal {
    pub fn cast(&self, &Cast { src, dst }: &Cast) -> Result {
        let (from, to) = (src.dtype(), dst.dtype());
        ensure!(from == to, Unsupported, "this device copies, but cannot cast {from} to {to}");
        self.copy(&src, &dst)
    }

    pub(super) fn copy(&self, src: &View, dst: &View) -> Result {
        if dst.count() == 0 || src.addresses() == dst.addresses() && src.layout() == dst.layout() {
            return Ok(());
        }
        let (from, to) = (self.buffers.locate(src), self.buffers.locate(dst));
        if from.buffer == to.buffer {
            // wgpu lets no command read and write one buffer.
            let between = self.temporary(src.dtype(), *src.shape())?;
            self.copy(src, &between)?;
            return self.copy(&between, dst);
        }
        self.queue.submit(|encoder| {
            if !(self.is_whole_words(src) && self.is_whole_words(dst)) {
                return self.walk(encoder, Source::View(*src), dst);
            }
            let [start, target, bytes] =
                [from.bytes.start, to.bytes.start, dst.bytes()].map(|n| n as u64);
            encoder.copy_buffer_to_buffer(&from.buffer, start, &to.buffer, target, bytes);
            Ok(())
        })
    }

    /// Only such a view can be copied without a shader.
    pub(super) fn is_whole_words(&self, view: &View) -> bool {
        view.is_packed() && (view.address() | view.bytes()).is_multiple_of(size_of::<u32>())
    }

    pub(super) fn fill(&mut self, op: &Fill) -> Result {
        let ((cpu, region), dtype, mut bits) = (&mut self.host, op.out.dtype(), [0; 8]);
        let out = View::new(region, 0, dtype, Layout::packed(Dims::SCALAR))?;
        cpu.fill(Checked::new(&Fill { value: op.value, out }, out.device())?)?;
        cpu.copy_out(&out, &mut bits[..dtype.size()]);
        let source = Source::Bits(u64::from_le_bytes(bits));
        self.queue.submit(|encoder| self.walk(encoder, source, &op.out))
    }

    pub(super) fn draw(&self, op: &Random) -> Result {
        let strides = Layout::packed(*op.out.shape()).strides;
        let source = Source::Draws { stream: op.stream, first: op.first, strides };
        self.queue.submit(|encoder| self.walk(encoder, source, &op.out))
    }

    /// Halves the views until each fits a binding.
    fn walk(&self, encoder: &mut CommandEncoder, source: Source, dst: &View) -> Result {
        if dst.count() == 0 {
            return Ok(());
        }
        let (shape, rank) = (dst.shape(), dst.rank());
        let room = (self.queue.max_binding - 2 * self.queue.alignment) / dst.dtype().size();
        for strides in [source.strides(rank), *dst.strides()] {
            let reach = |axis: &usize| (shape[*axis] - 1) * strides[*axis];
            let is_too_long = (0..rank).map(|axis| reach(&axis)).sum::<usize>() >= room;
            if let Some(axis) = (0..rank).max_by_key(reach).filter(|_| is_too_long) {
                return [0..shape[axis] / 2, shape[axis] / 2..shape[axis]]
                    .into_iter()
                    .try_for_each(|half| {
                        self.walk(
                            encoder,
                            source.narrowed(axis, half.clone()),
                            &dst.narrowed(axis, half),
                        )
                    });
            }
        }

        let words = |dims: &Dims| std::array::from_fn(|axis| *dims.get(axis).unwrap_or(&0) as u32);
        let mut arguments = Arguments {
            shape: words(shape),
            strides: [words(&source.strides(rank)), words(dst.strides())],
            rank: rank as u32,
            count: dst.count() as u32,
            size: dst.dtype().size() as u32,
            ..Default::default()
        };
        let mut places = vec![self.bound(dst, &mut arguments.starts[1])];
        let shader = match source {
            Source::View(view) => {
                places.push(self.bound(&view, &mut arguments.starts[0]));
                Shader::Copy
            }
            Source::Bits(bits) => {
                arguments.value = bits;
                Shader::Fill
            }
            Source::Draws { stream, first, .. } => {
                (arguments.value, arguments.item, arguments.key) = (first, stream.item, stream.key);
                Shader::Draw
            }
        };
        let launch = (shader, dst.count().div_ceil(GROUP));
        self.record(encoder, launch, bytemuck::bytes_of(&arguments), &places)
    }

    /// The view's place from an aligned byte on, and at which element of that it starts.
    fn bound(&self, view: &View, start: &mut u32) -> Place {
        let mut place = self.buffers.locate(view);
        let skipped = place.bytes.start % self.queue.alignment;
        place.bytes.start -= skipped;
        *start = (skipped / view.dtype().size()) as u32;
        place
    }
}
