//! Where a fit gets its batches: from tensors, which may be a mapped file, or from a callback.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::checksums::checksum;
use super::lengths::Lengths;
use super::passes::Slices;
use crate::base::philox::{Stream, stage};
use crate::base::{Context, Dims, Dtype, Layout, Result, reserve};
use crate::device::{Device, DeviceKind};
use crate::graph::{Batch, Graph};
use crate::memory::{Tensor, View};
use crate::ops::index::GatherRows;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Tensors(Batch<'a>),
    /// With the dtype and the whole shape of each input, and then of each target.
    Callback {
        ports: &'a [(Dtype, Dims)],
        inputs: usize,
        fill: Fill<'a>,
    },
}

/// Returns whether to go on.
type Fill<'a> = &'a dyn Fn(&Request) -> Result<bool>;

/// The fields of `px_batch`, which documents them.
pub struct Request<'a> {
    pub place: &'a Place,
    pub rows: &'a [i64],
    /// Of the inputs, and then of the targets.
    pub addresses: &'a [usize],
}

/// A batch's positions in an epoch's order.
#[derive(Clone, PartialEq)]
pub struct Place {
    pub epoch: u64,
    pub range: Range<usize>,
}

pub struct Batches<'a> {
    pub device: &'a Arc<Device>,
    pub source: Source<'a>,
    inputs: usize,
    /// Those that an epoch takes: the first of its order.
    pub rows: usize,
    order: Order,
    /// On the device. Empty where slices of the source serve.
    batch: Vec<Tensor>,
    /// For each of those, its twin on the host, if that is where its rows come together.
    staging: Vec<Option<Tensor>>,
    /// A GPU holds an epoch's whole order, and notes which; the host holds one batch's.
    device_order: Option<(Tensor, Option<u64>)>,
    host_indices: Option<Tensor>,
    /// The batch that the callback was last asked for, and its answer.
    prepared: Option<(Place, Result<bool>)>,
    /// The last batch that the callback filled, and its checksum.
    pub last_filled: Option<(Place, u32)>,
    checksum_buffer: Vec<u8>,
    /// If the model cannot train on one row, the number of rows that a last batch of one takes over
    /// from the batch before it.
    pub borrowed_rows: usize,
}

impl Source<'_> {
    /// The dtype and the whole shape of each input, and then of each target.
    pub fn ports(&self) -> Vec<(Dtype, Dims)> {
        match *self {
            Self::Tensors(data) => data.tensors().map(|own| (own.dtype(), *own.shape())).collect(),
            Self::Callback { ports, .. } => ports.to_vec(),
        }
    }

    /// Returns the number of rows.
    pub fn check(&self, graph: &Graph, device: &Arc<Device>) -> Result<usize> {
        let lend = |tensor: &Tensor| match tensor.device() == device.host().id() {
            true => tensor.map(|view| view.lent_to(device.id())),
            false => tensor.clone(),
        };
        // One element stands in for all that a callback would give.
        let imagine = |&(dtype, shape): &(Dtype, Dims)| {
            let layout = Layout { shape, strides: Dims::zeros(shape.len()) };
            let region = Arc::clone(device.tensor(dtype, [])?.region());
            let view = View::new(&region, 0, dtype, layout)?;
            Ok(Tensor::new(region, view))
        };
        let (tensors, inputs): (SmallVec<[_; 4]>, _) = match *self {
            Self::Tensors(data) => (data.tensors().map(lend).collect(), data.inputs.len()),
            Self::Callback { ports, inputs, .. } => {
                (ports.iter().map(imagine).collect::<Result<_>>()?, inputs)
            }
        };
        Batch::with_targets(&tensors, inputs).check(graph, device.id())
    }
}

impl<'a> Batches<'a> {
    /// Without a seed the rows keep their order.
    pub fn new(
        device: &'a Arc<Device>,
        source: Source<'a>,
        [rows, used, batch_size]: [usize; 3],
        seed: Option<u64>,
        lengths: Option<Lengths>,
    ) -> Result<Self> {
        let (host, is_cpu, len) =
            (device.host(), device.kind() == DeviceKind::Cpu, batch_size.min(rows));
        // Each with whether it is staged.
        let (ports, inputs): (Vec<_>, _) = match source {
            Source::Tensors(data) => {
                let port = |own: &Tensor| (own.dtype(), *own.shape(), own.device() != device.id());
                (data.tensors().map(port).collect(), data.inputs.len())
            }
            Source::Callback { ports, inputs, .. } => {
                (ports.iter().map(|&(dtype, shape)| (dtype, shape, true)).collect(), inputs)
            }
        };
        let mut batches = Self {
            device,
            source,
            inputs,
            rows: used,
            order: Order {
                seed: seed.filter(|_| len < rows),
                rows,
                batch_size: len,
                lengths: lengths.map(Arc::new),
                epoch: None,
                all: Vec::new(),
            },
            batch: Vec::new(),
            staging: Vec::new(),
            device_order: None,
            host_indices: None,
            prepared: None,
            last_filled: None,
            checksum_buffer: Vec::new(),
            borrowed_rows: 0,
        };
        // A GPU gathers in any case: only a batch at a fixed address lets it replay the step as a graph.
        let gathers = batches.order.seed.is_some() || len < rows && !is_cpu;
        if !gathers && ports.iter().all(|&(.., is_staged)| !is_staged) {
            return Ok(batches);
        }
        for &(dtype, shape, is_staged) in &ports {
            let make = |device: &Device| device.tensor(dtype, shape.with(0, len));
            batches.batch.push(make(device)?);
            batches.staging.push(is_staged.then(|| make(host)).transpose()?);
        }
        if !is_cpu && ports.iter().any(|&(.., is_staged)| !is_staged) {
            batches.device_order = Some((device.tensor(Dtype::I64, [used])?, None));
        }
        batches.host_indices = Some(host.tensor(Dtype::I64, [len])?);
        let is_whole = batches.order.seed.is_some() || batches.device_order.is_some();
        batches.order.reserve(if is_whole { rows } else { len }).map(|()| batches)
    }

    pub fn calls_back(&self) -> bool {
        matches!(self.source, Source::Callback { .. })
    }

    /// The seed of the rows' order, if they are shuffled.
    pub fn seed(&self) -> Option<u64> {
        self.order.seed
    }

    /// The batch size, if the order depends on it because rows are grouped by length.
    pub fn grouping(&self) -> Option<usize> {
        self.order.lengths.as_ref().and(self.order.seed).map(|_| self.order.batch_size)
    }

    pub fn can_hold(&self, place: &Place) -> bool {
        self.batch.iter().all(|batch| self.own_part(place).range.len() <= batch.shape()[0])
    }

    /// Has the callback fill a batch, and returns its checksum. If the callback fails or says to stop,
    /// the fit hears of it when it takes its next batch.
    pub fn ask(&mut self, place: &Place) -> Option<u32> {
        self.last_filled = None;
        self.prepare(place);
        self.last_filled.as_ref().map(|(_, checksum)| *checksum)
    }

    pub fn forget_prepared(&mut self) {
        self.prepared = None;
    }

    /// Has the shapes of the first batch, but not yet its rows.
    pub fn like_first(&self, len: usize) -> Slices {
        let data = match self.source {
            Source::Tensors(data) if self.batch.is_empty() => data,
            _ => Batch::with_targets(&self.batch, self.inputs),
        };
        Slices::new(data, 0..len.min(self.rows))
    }

    /// Gets a batch under way, without the device: the callback fills it, or the system is told to
    /// read its part of a mapped file.
    pub fn prepare(&mut self, place: &Place) {
        let (whole, place) = (place, self.own_part(place));
        // A refusal holds for whichever batch comes next.
        let is_answered = |(asked, answer): &(Place, Result<bool>)| {
            *asked == place || !matches!(answer, Ok(true))
        };
        match self.source {
            Source::Tensors(data) => {
                for tensor in data.tensors().filter(|own| own.region().is_file() && own.is_packed())
                {
                    let ask = |rows| tensor.region().will_need(tensor.slice(rows).addresses());
                    if self.order.seed.is_none() {
                        ask(place.range.clone());
                    } else {
                        let rows = self.order.rows(&place).iter();
                        rows.for_each(|&row| ask(row as usize..row as usize + 1));
                    }
                }
            }
            Source::Callback { .. } if self.prepared.as_ref().is_some_and(is_answered) => {}
            Source::Callback { fill, .. } => {
                let addresses: SmallVec<[_; 4]> =
                    self.staging.iter().flatten().map(|tensor| tensor.address()).collect();
                let rows = self.order.rows(&place);
                let request = Request { place: &place, rows, addresses: &addresses };
                let mut answer = if rows.is_empty() { Ok(true) } else { fill(&request) };
                if let Ok(true) = answer {
                    let staged = self.staging.iter().flatten();
                    let batch = staged.map(|tensor| tensor.slice(0..place.range.len()));
                    answer =
                        checksum(self.device.host(), batch, &mut self.checksum_buffer).map(|sum| {
                            self.last_filled = Some((whole.clone(), sum));
                            true
                        });
                }
                self.prepared = Some((place, answer));
            }
        }
    }

    /// `None` if the callback says to stop. The batch lasts until the next is taken.
    pub fn take(&mut self, place: &Place) -> Result<Option<Slices>> {
        let mut batch = self.take_padded(place)?;
        if let Some(batch) = &mut batch
            && let Some(lengths) = self.order.lengths.clone()
        {
            let own = self.own_part(place);
            batch.cut(&lengths.is_cut, lengths.longest(self.order.rows(&own)));
        }
        Ok(batch)
    }

    fn take_padded(&mut self, place: &Place) -> Result<Option<Slices>> {
        let own = self.own_part(place);
        match self.source {
            Source::Tensors(data) if self.batch.is_empty() => {
                return Ok(Some(Slices::new(data, own.range)));
            }
            Source::Tensors(data) => self.gather(data, &own)?,
            Source::Callback { .. } => {
                self.prepare(place);
                if !self.prepared.take().expect("it was just prepared").1? {
                    return Ok(None);
                }
            }
        }
        let len = own.range.len();
        for (staged, batch) in self.staging.iter().zip(&self.batch) {
            let Some(staged) = staged else { continue };
            self.device.copy_from(
                self.device.host(),
                &staged.slice(0..len),
                &batch.slice(0..len),
            )?;
        }
        Ok(Some(self.like_first(len)))
    }

    /// The positions that this rank really takes. Other ranks may have more rows.
    pub fn own_part(&self, Place { epoch, range }: &Place) -> Place {
        let own = |position: usize| match position + 1 == self.rows {
            true => position.saturating_sub(self.borrowed_rows),
            false => position.min(self.rows),
        };
        Place { epoch: *epoch, range: own(range.start).min(own(range.end))..own(range.end) }
    }

    fn gather(&mut self, data: Batch, place: &Place) -> Result {
        let (device, host, len) = (self.device, self.device.host(), place.range.len());
        if let Some((order, epoch)) =
            self.device_order.as_mut().filter(|own| own.1 != Some(place.epoch))
        {
            let rows = self.order.rows(&Place { range: 0..self.rows, ..*place });
            device.write(&order.slice(0..rows.len()), rows)?;
            *epoch = Some(place.epoch);
        }
        let host_indices = self.host_indices.as_ref().expect("a batch has them").slice(0..len);
        host.write(&host_indices, self.order.rows(place))?;
        for ((table, batch), staged) in data.tensors().zip(&self.batch).zip(&self.staging) {
            let (gatherer, indices) = match (staged, &self.device_order) {
                (None, Some((order, _))) => (device, order.slice(place.range.clone())),
                _ => (host, host_indices),
            };
            let out = staged.as_ref().unwrap_or(batch).slice(0..len);
            gatherer.run(GatherRows { table: table.view(), indices, out })?;
        }
        Ok(())
    }
}

/// Draws an order of the rows from the seed and the epoch alone, so a resumed fit finds it again.
struct Order {
    seed: Option<u64>,
    rows: usize,
    batch_size: usize,
    /// If rows of similar length go together.
    lengths: Option<Arc<Lengths>>,
    epoch: Option<u64>,
    /// Without a seed, only those last asked for.
    all: Vec<i64>,
}

impl Order {
    fn reserve(&mut self, rows: usize) -> Result {
        reserve(&mut self.all, rows).within("the order of the rows")
    }

    fn rows(&mut self, Place { epoch, range }: &Place) -> &[i64] {
        let Some(seed) = self.seed else {
            self.all.clear();
            self.all.extend(range.clone().map(|row| row as i64));
            return &self.all;
        };
        if self.epoch.replace(*epoch) != Some(*epoch) {
            // Fisher-Yates from the inside out.
            let stream = Stream::new(seed, stage::SHUFFLE, *epoch);
            self.all.clear();
            for row in 0..self.rows {
                self.all.push(row as i64);
                self.all.swap(row, stream.exchange_for(row));
            }
            if let Some(lengths) = &self.lengths {
                lengths.group(&mut self.all, self.batch_size, seed, *epoch);
            }
        }
        &self.all[range.clone()]
    }
}
