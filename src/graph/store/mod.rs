//! The weight store: where a model's parameters and constants lie, and the forms made from them.
//!
//! The flat vector is only a numbering of all elements. Its memory is a list of blocks: usually one,
//! one more for each time that a model gains layers, and one for each weight that stays in a mapped
//! file. A quantized weight has memory of its own, and only an empty block at its end. Each weight has a version, and a form that was made from an older one is made again.

mod gradient;
mod half;

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

pub use gradient::Gradient;

use self::half::HalfCopy;
use super::{Graph, Parameter};
use crate::base::{Context, Dtype, Layout, Result};
use crate::device::Device;
use crate::memory::{Block, PackedForms, Tensor, View};
use crate::ops::elementwise::Cast;

#[derive(Default)]
pub struct Weights {
    blocks: Vec<Block>,
    /// What keeps the first block's memory alive, even if it is empty.
    first: Option<Tensor>,
    /// In the order of the graph's parameters.
    entries: Vec<Entry>,
    constants: Vec<Tensor>,
    /// Where the model's precision is a half type.
    half: Option<HalfCopy>,
    /// How often memory has moved that plans may have emitted their ops for.
    moves: u64,
}

struct Entry {
    values: Tensor,
    range: Range<usize>,
    /// It grows whenever the values may have changed.
    version: Cell<u64>,
    packed: Arc<PackedForms>,
    /// Whether the host has a view of the values, through which it may write between any two calls.
    is_viewed: bool,
    /// For a weight of a half type, its copy in f32 for the changes that no optimizer makes: those of
    /// a running statistic, and blends. It is made on first use.
    master: Option<Tensor>,
}

/// Where the values of a parameter that the store does not hold yet come from.
pub struct Source<'a> {
    /// Gives memory that already holds them, for the store to keep.
    pub adopt: &'a dyn Fn(usize) -> Result<Option<Tensor>>,
    /// Writes them, for a parameter of which nothing was adopted. A quantized one gets its bytes.
    pub fill: &'a dyn Fn(usize, &View) -> Result,
}

impl Weights {
    /// Whether it has all of the graph's parameters and constants.
    pub fn covers(&self, graph: &Graph) -> bool {
        (self.entries.len(), self.constants.len())
            == (graph.parameters.len(), graph.constants.len())
    }

    /// Adds what the graph has gained, or nothing if it fails. What was there stays where it is.
    pub fn extend(&mut self, device: &Device, graph: &Graph, source: Source) -> Result {
        let new = self.entries.len()..graph.parameters.len();
        let adopted = new.map(|index| Ok((index, (source.adopt)(index)?)));
        let adopted = adopted.collect::<Result<Vec<_>>>()?;
        let (mut blocks, mut entries, mut first) =
            (Vec::new(), Vec::new(), self.first.clone().filter(|own| own.count() > 0));
        let is_plain = |(index, adopted): &(usize, Option<Tensor>)| {
            adopted.is_none() && graph.parameters[*index].quantized.is_none()
        };
        for run in adopted.chunk_by(|a, b| is_plain(a) && is_plain(b)) {
            let parameter = &graph.parameters[run[0].0];
            if let Some((format, shape)) = parameter.quantized_matrix() {
                let values =
                    device.tensor(Dtype::U8, [format.bytes(shape)?]).within("the parameters")?;
                (source.fill)(run[0].0, &values)?;
                let empty =
                    Tensor::packed(Arc::clone(values.region()), 0, graph.dtype, [0].into())?;
                blocks.push(Block { start: parameter.range.end, view: empty.view() });
                entries.push(Entry::holding(values, parameter));
                continue;
            }
            let start = graph.parameters[run[0].0].range.start;
            let len = graph.parameters[run[run.len() - 1].0].range.end - start;
            let tensor = match &run[0].1 {
                Some(tensor) => tensor.map(|view| view.reshaped([len].into())),
                None => device.tensor(graph.dtype, [len]).within("the parameters")?,
            };
            first.get_or_insert_with(|| tensor.clone());
            for (index, adopted) in run {
                let entry = Entry::new(&tensor, start, &graph.parameters[*index]);
                if adopted.is_none() {
                    (source.fill)(*index, &entry.values)?;
                }
                entries.push(entry);
            }
            blocks.push(Block { start, view: tensor.view() });
        }
        let constants = graph.constants().skip(self.constants.len()).map(|(_, constant)| {
            let tensor = device.tensor(constant.dtype, constant.shape).within("a constant")?;
            device.write(&tensor, &constant.bytes).map(|()| tensor)
        });
        let constants = constants.collect::<Result<Vec<_>>>()?;
        self.first = first;
        self.blocks.retain(|block| block.view.count() > 0);
        self.blocks.extend(blocks);
        self.entries.extend(entries);
        self.constants.extend(constants);
        self.drop_half_copy();
        Ok(())
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub fn values(&self, index: usize) -> &Tensor {
        &self.entries[index].values
    }

    /// The values of a parameter, which for a quantized one are a copy in f32.
    pub fn floats(&self, device: &Device, graph: &Graph, index: usize) -> Result<Tensor> {
        let values = self.values(index);
        match graph.parameters[index].quantized_in(values) {
            Some(weight) => device.dequantized(weight, Dtype::F32),
            None => Ok(values.clone()),
        }
    }

    pub fn packed_forms(&self, index: usize) -> &Arc<PackedForms> {
        &self.entries[index].packed
    }

    pub fn constant(&self, index: usize) -> &Tensor {
        &self.constants[index]
    }

    pub(super) fn moves(&self) -> u64 {
        self.moves
    }

    /// Gives the host a view of one parameter.
    pub fn lend(&mut self, index: usize) -> Tensor {
        self.entries[index].is_viewed = true;
        self.values(index).clone()
    }

    /// Gives the host a view of the flat vector, into which several blocks are moved first.
    pub fn lend_all(&mut self, device: &Device, graph: &Graph) -> Result<Tensor> {
        if self.blocks.len() > 1 || self.first.is_none() {
            let tensor =
                device.tensor(graph.dtype, [graph.parameter_count()]).within("the parameters")?;
            for block in &self.blocks {
                device.run(Cast { src: block.view, dst: tensor.slice(block.range()) })?;
            }
            self.blocks = vec![Block { start: 0, view: tensor.view() }];
            for (entry, parameter) in self.entries.iter_mut().zip(&graph.parameters) {
                entry.values = Entry::new(&tensor, 0, parameter).values;
                entry.packed.clear();
            }
            (self.first, self.moves) = (Some(tensor), self.moves + 1);
        }
        self.entries.iter_mut().for_each(|entry| entry.is_viewed = true);
        Ok(self.first.clone().expect("there is a block"))
    }

    pub fn note_change(&self, index: usize) {
        self.entries[index].version.update(|version| version + 1);
        self.entries[index].packed.note_change();
    }

    /// It grows whenever any weight may have changed.
    pub fn version(&self) -> u64 {
        self.entries.iter().map(|entry| entry.version.get()).sum()
    }

    pub fn note_all_changed(&self) {
        (0..self.entries.len()).for_each(|index| self.note_change(index));
    }

    /// After an optimizer's step.
    pub fn note_training(&self, graph: &Graph) {
        let trained = graph.parameters.iter().enumerate().filter(|(_, own)| !own.frozen);
        trained.for_each(|(index, _)| self.note_change(index));
    }

    /// At the start of a call: the host may have written through any of its views.
    pub fn note_host_writes(&self) {
        let viewed = self.entries.iter().enumerate().filter(|(_, entry)| entry.is_viewed);
        viewed.for_each(|(index, _)| self.note_change(index));
    }

    pub fn master(&self, index: usize) -> Option<&Tensor> {
        self.entries[index].master.as_ref()
    }

    /// See [`Entry::master`]. Its zeros are replaced by the weight's values on first use.
    pub fn make_master(&mut self, device: &Device, index: usize) -> Result {
        let Entry { values, master, .. } = &mut self.entries[index];
        if master.is_none() && values.dtype().is_half() {
            let copy = device.tensor(Dtype::F32, *values.shape());
            *master = Some(copy.within("the master copy of the parameters")?);
        }
        Ok(())
    }
}

impl Entry {
    /// `block` holds the flat vector from `start` on.
    fn new(block: &Tensor, start: usize, parameter: &Parameter) -> Self {
        let layout = Layout::packed(parameter.shape);
        Self::holding(block.map(|all| all.part(parameter.range.start - start, layout)), parameter)
    }

    fn holding(values: Tensor, parameter: &Parameter) -> Self {
        Self {
            values,
            range: parameter.range.clone(),
            version: Cell::new(1),
            packed: Arc::default(),
            is_viewed: false,
            master: None,
        }
    }
}
