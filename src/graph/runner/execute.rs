//! Runs one half of the prepared plan, and emits its ops first if their memory has moved.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Plan, Runner};
use crate::base::{Context, Result, check_free_memory};
use crate::device::{Device, Recording};
use crate::graph::passes::{Milestone, milestones};
use crate::graph::program::{Bindings, Instruction, Place, Program, Storage, ValueId};
use crate::graph::{Cache, Pass};
use crate::memory::Tensor;
use crate::ops::elementwise::{Binary, BinaryOp, Cast};
use crate::ops::rl::LossSettings;
use crate::ops::{Prepared, WriteMode};

/// More than an instruction becomes, on average.
const OPS_PER_INSTRUCTION: usize = 4;

/// The ops of one half, which hold for as long as its memory stays where it is.
#[derive(Default)]
pub struct Emitted {
    key: Option<Key>,
    /// Of each instruction.
    ops: Vec<Vec<Prepared>>,
    /// Of all the ops, and of those without the inputs' gradients.
    recordings: [Recording; 2],
}

/// All that emitted ops take from their bindings.
#[derive(PartialEq)]
struct Key {
    mode: WriteMode,
    loss_settings: LossSettings,
    cache: Option<[usize; 6]>,
    weight_moves: u64,
    addresses: SmallVec<[usize; 8]>,
}

impl Key {
    fn new(bindings: &Bindings, ports: impl Iterator<Item = usize>) -> Self {
        let Bindings { mode, storage, arena, cache, .. } = *bindings;
        let own = [arena]
            .into_iter()
            .chain(storage.gradient.as_ref().map(|gradient| &gradient.tensor))
            .chain(storage.loss_scale.as_ref().map(|scale| &scale.factors));
        Self {
            mode,
            loss_settings: storage.loss_settings,
            cache: cache.map(Cache::key),
            weight_moves: storage.weights.moves(),
            addresses: ports.chain(own.map(|tensor| tensor.address())).collect(),
        }
    }
}

/// Hears of the milestones of a pass as their ops are queued.
pub struct Watcher<'a> {
    /// The fewest elements of the gradient that are worth a milestone.
    pub least_elements: usize,
    pub reached: &'a mut dyn FnMut(Milestone) -> Result,
}

/// Which instructions of a half run, and who hears of them.
pub enum Extent<'a> {
    All,
    WithoutInputGradients,
    /// It is asked before each instruction, and the run ends when it returns true. A GPU that repeats a
    /// recording queues all of it at once, and does not ask.
    Until(&'a dyn Fn() -> bool),
    Watched(Watcher<'a>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Half {
    Forward,
    Backward,
}

impl Runner {
    pub(super) fn run(
        &mut self,
        half: Half,
        (storage, cache): (&Storage, Option<&Cache>),
        mode: WriteMode,
        sources: &[&Tensor],
        extent: Extent,
    ) -> Result {
        let (device, arena, dropout_item) = (&self.device, &self.arena, &self.dropout_item);
        let Plan { signature, program, tables, math, emitted } = &mut self.plans[0];
        let bindings = Bindings {
            device: device.id(),
            storage,
            math: *math,
            mode,
            arena,
            results: &self.results,
            dropout_item,
            tables,
            ports: sources,
            cache,
        };
        let (instructions, entries) = match half {
            Half::Forward => (&program.forward, &program.ports),
            Half::Backward => (&program.backward, &program.seeds),
        };
        let is_copied = |value: ValueId| matches!(program[value].place, Place::Arena(_));
        let bound = entries.iter().zip(sources).filter(|(value, _)| !is_copied(**value));
        let key = Key::new(&bindings, bound.map(|(_, source)| source.address()));
        let emitted = &mut emitted[half as usize];
        if emitted.key.as_ref() != Some(&key) {
            emitted.key = None;
            emitted.recordings.iter_mut().for_each(Recording::clear);
            if emitted.ops.is_empty() {
                let ops = OPS_PER_INSTRUCTION * instructions.len();
                check_free_memory(ops * size_of::<Prepared>()).within("the plan")?;
            }
            emitted.ops.resize_with(instructions.len(), Vec::new);
            for (instruction, ops) in instructions.iter().zip(&mut emitted.ops) {
                instruction.emit(&program.values, &bindings, ops)?;
            }
            emitted.key = Some(key);
        }

        if half == Half::Forward {
            storage.weights.refresh_half_copy(device)?;
        }
        // Scaling by a power of two is exact, and leaves the true gradient between passes.
        let differentiates = matches!(
            (signature.pass, half),
            (Pass::Gradient { .. }, _) | (Pass::Split(_), Half::Backward)
        );
        let gradient = storage.gradient.as_ref().filter(|_| differentiates);
        let count = gradient.map_or(0, |gradient| gradient.tensor.count());
        let rescale = |inverse: bool, range: Range<usize>| {
            gradient.zip(storage.loss_factor(inverse)).map_or(Ok(()), |(gradient, b)| {
                let part = gradient.tensor.slice(range);
                device.run(Binary { op: BinaryOp::Mul, a: part, b, out: part })
            })
        };
        if mode == WriteMode::Accumulate {
            rescale(false, 0..count)?;
        }

        for (&value, source) in entries.iter().zip(sources).filter(|(value, _)| is_copied(**value))
        {
            device
                .run(Cast { src: source.view(), dst: *bindings.tensor(&program.values, value) })?;
        }
        let skips = matches!(extent, Extent::WithoutInputGradients);
        let ends = if let Extent::Until(ends) = extent { Some(ends) } else { None };
        let (Emitted { ops, recordings, .. }, has_ended) = (emitted, Cell::new(false));
        let run = |range: Range<usize>| {
            let steps = instructions[range.clone()].iter().zip(&ops[range]);
            let wanted =
                steps.filter(|(instruction, _)| !(skips && instruction.for_input_gradients));
            let wanted = wanted.take_while(|_| {
                has_ended.set(ends.is_some_and(|ends| ends()));
                !has_ended.get()
            });
            replay(device, program, wanted, &bindings)
        };
        let (Extent::Watched(watcher), Some(gradient)) = (extent, gradient) else {
            let all = || run(0..instructions.len()).map(|()| !has_ended.get());
            let outcome = match instructions.iter().any(|own| own.host_call().is_some()) {
                true => all().map(drop),
                false => device.recorded(&mut recordings[usize::from(skips)], &all),
            };
            return outcome.and(rescale(true, 0..count));
        };
        let (mut done, mut unfinished) = (0, count);
        for (end, milestone) in milestones(program, gradient, watcher.least_elements) {
            run(std::mem::replace(&mut done, end)..end)?;
            if let Milestone::GradientFrom(start) = milestone {
                rescale(true, start..std::mem::replace(&mut unfinished, start))?;
            }
            (watcher.reached)(milestone)?;
        }
        Ok(())
    }
}

/// The device is free during a custom op, which may well call it.
fn replay<'a>(
    device: &Arc<Device>,
    program: &Program,
    steps: impl Iterator<Item = (&'a Instruction, &'a Vec<Prepared>)>,
    bindings: &Bindings,
) -> Result {
    let mut steps = steps.peekable();
    while steps.peek().is_some() {
        let built_in = std::iter::from_fn(|| {
            steps.next_if(|(instruction, _)| instruction.host_call().is_none())
        });
        device.replay(built_in.flat_map(|(_, ops)| ops))?;
        let Some((instruction, _)) = steps.next() else { break };
        let tensor = |id: ValueId| match instruction.reads.contains(&id) {
            true => Some(bindings.tensor(&program.values, id).map(|view| view.read_only())),
            false => instruction
                .written()
                .any(|own| own == id)
                .then(|| bindings.tensor(&program.values, id)),
        };
        instruction.host_call().map_or(Ok(()), |host| host.call(device, &tensor))?;
    }
    Ok(())
}
