//! What the host does with a model's parameters: it views, reads, freezes, copies and blends them.

use super::{Model, Needs};
use crate::base::{Dims, Result, ensure, error};
use crate::device::Device;
use crate::graph::{Gradient, Graph, Weights};
use crate::memory::{Tensor, View, parts_in};
use crate::ops::expect::{expect_float, expect_shape};
use crate::ops::rl::{PolyakBlend, check_fraction};

impl Model {
    /// Writable views of the values and of the gradient, where they are wanted, of one parameter or
    /// of the flat vector.
    pub fn parameters(&self, name: Option<&str>, wanted: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
        self.take(|state| {
            let index = name.map(|name| state.graph.parameter_index(name)).transpose()?;
            let asked = index.map_or(state.graph.first_quantized(), |index| state.graph.parameters().get(index));
            if let Some(parameter) = asked.filter(|own| wanted[0] && own.quantized.is_some()) {
                return Err(error!(State, "{:?} is quantized, so there is no view of its values: copy them with px_model_read_parameter", parameter.name));
            }
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let storage = &mut memory.storage;
            if wanted[1] {
                Gradient::arrange(&mut storage.gradient, &self.device, graph, true)?;
            }
            let values = wanted[0].then(|| match index {
                Some(index) => Ok(storage.weights.lend(index)),
                None => storage.weights.lend_all(&self.device, graph),
            });
            let values = values.transpose()?;
            let gradient = storage.gradient.as_mut().filter(|_| wanted[1]);
            Ok([values, gradient.map(|gradient| gradient.lend(graph, index))])
        })
    }

    /// Copies one parameter, or the flat vector, to a tensor of `device`.
    pub fn read_parameter(&self, name: Option<&str>, device: &Device, out: &View) -> Result {
        self.take(|state| {
            let index = name.map(|name| state.graph.parameter_index(name)).transpose()?;
            let flat = [state.graph.parameter_count()].into();
            expect_float("out", out)?;
            expect_shape(
                "out",
                out,
                index.map_or(&flat, |index| &state.graph.parameters()[index].shape),
            )?;
            let (graph, memory) = state.ready(&self.device, Needs::SameParameters)?;
            let weights = &memory.storage.weights;
            let copy = |src: &View, dst: &View| device.copy_from(&self.device, src, dst);
            if let Some(index) = index {
                return copy(&*weights.floats(&self.device, graph, index)?, out);
            }
            weights
                .blocks()
                .iter()
                .try_for_each(|block| copy(&block.view, &out.slice(block.range())))?;
            graph.quantized_parameters().try_for_each(|(index, own)| {
                let values = weights.floats(&self.device, graph, index)?;
                copy(&values.reshaped([own.range.len()].into()), &out.slice(own.range.clone()))
            })
        })
    }

    pub fn freeze(&self, name: Option<&str>, frozen: bool) -> Result {
        self.change(|state| {
            let selected = state.graph.freeze(name, frozen)?;
            let Some(memory) = &mut state.memory else { return Ok(()) };
            memory.forget_plans();
            // A pass that accumulates would keep what they had before.
            let Some(gradient) = memory.storage.gradient.as_ref().filter(|_| frozen) else {
                return Ok(());
            };
            selected.into_iter().try_for_each(|range| gradient.clear(&self.device, range))
        })
    }

    pub fn copy_parameters_from(&self, source: &Self) -> Result {
        self.take_from(source, &|from, to, graph| {
            let mut parts = from.blocks().iter().flat_map(|block| {
                let parts = parts_in(to.blocks(), block.range());
                parts.map(|(range, dst)| (block.slice(&range), dst))
            });
            parts.try_for_each(|(src, dst)| self.device.copy_from(&source.device, &src, &dst))?;
            graph.quantized_parameters().try_for_each(|(index, _)| {
                self.device.copy_from(&source.device, from.values(index), to.values(index))
            })
        })
    }

    pub fn blend_parameters_from(&self, source: &Self, tau: f64) -> Result {
        check_fraction("tau", tau)?;
        ensure!(
            source.device.id() == self.device.id(),
            WrongDevice,
            "source belongs to another device"
        );
        self.take_from(source, &|from, to, graph| {
            if let Some(parameter) = graph.first_quantized() {
                return Err(error!(
                    State,
                    "{:?} is quantized, and so cannot be blended", parameter.name
                ));
            }
            let count = graph.parameters().len();
            (0..count).try_for_each(|index| to.make_master(&self.device, index))?;
            (0..count).try_for_each(|index| {
                self.device.run(PolyakBlend {
                    source: from.values(index).view(),
                    tau,
                    destination: to.values(index).view(),
                    master: to.master(index).map(Tensor::view),
                    is_update: false,
                    gate: None,
                })
            })
        })
    }

    /// Gives `change` the source's weights, this model's, and the source's graph. It holds both models, so
    /// no call on either sees half of the change.
    fn take_from(
        &self,
        source: &Self,
        change: &dyn Fn(&Weights, &mut Weights, &Graph) -> Result,
    ) -> Result {
        if std::ptr::eq(self, source) {
            return Ok(());
        }
        self.state.take_both(&source.state, |own, theirs| {
            own.require_no_fit()?;
            let [expected, found] = [&*own, &*theirs]
                .map(|state| state.graph.parameters().iter().map(|parameter| parameter.shape));
            ensure!(
                found.clone().eq(expected.clone()),
                Shape,
                "the source's parameters have shapes {:?}, expected {:?}",
                found.collect::<Vec<Dims>>(),
                expected.collect::<Vec<Dims>>()
            );
            let pairs = || own.graph.parameters().iter().zip(theirs.graph.parameters());
            if let Some((parameter, _)) = pairs().find(|(to, from)| to.quantized != from.quantized)
            {
                return Err(error!(
                    Dtype,
                    "{:?} is quantized differently in the two models", parameter.name
                ));
            }
            let (graph, from) = theirs.ready(&source.device, Needs::Parameters)?;
            let to = own.ready(&self.device, Needs::Parameters)?.1;
            to.note_change();
            change(&from.storage.weights, &mut to.storage.weights, graph)
        })
    }
}
