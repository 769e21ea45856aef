//! Keeps compiled plans and the arena that they share, and replays them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::bindings::{Bindings, Cache, Storage, slot};
use super::custom::{call_custom, require_backward};
use super::emit::emit;
use super::lower::compile;
use super::program::{Instruction, Measured, Place, Program, ValueId};
use super::signature::Signature;
use super::{Batch, Graph, Pass, Phase, Policy};
use crate::base::{Context, Dims, Dtype, Result, Scalar, ensure, expect_room};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::{BinaryOp, BinaryScalar, Cast};
use crate::ops::matmul::MathMode;
use crate::ops::reduce::Norm;
use crate::ops::rl::{LossSettings, PolyakBlend};
use crate::ops::{Operand, Prepared, WriteMode, bind, expect_shape};

const KEPT_PLANS: usize = 16;
/// More than compiling takes, as a multiple of the graph's size.
const PROGRAM_GROWTH: usize = 16;
/// More than an instruction becomes, on average.
const OPS_PER_INSTRUCTION: usize = 4;

pub struct Runner {
    device: Arc<Device>,
    /// The one used last comes first.
    plans: Vec<Plan>,
    compiled: u64,
    arena: Tensor,
    results: Tensor,
    dropout_item: Tensor,
}

struct Plan {
    signature: Signature,
    program: Program,
    math: MathMode,
    /// For the forward and the backward half.
    emitted: [Emitted; 2],
}

/// The ops of one half, which hold for as long as its memory stays where it is.
#[derive(Default)]
struct Emitted {
    key: Option<Key>,
    /// Of each instruction.
    ops: Vec<Vec<Prepared>>,
}

/// All that emitted ops take from their bindings.
#[derive(PartialEq)]
struct Key {
    mode: WriteMode,
    loss_scale: f64,
    loss_settings: LossSettings,
    cache: Option<[usize; 5]>,
    addresses: SmallVec<[usize; 8]>,
}

impl Key {
    fn new(bindings: &Bindings, ports: impl Iterator<Item = usize>) -> Self {
        let Bindings { mode, storage, arena, cache, .. } = *bindings;
        let own = [arena, &storage.parameters]
            .into_iter()
            .chain(&storage.gradient)
            .chain(&storage.working);
        Self {
            mode,
            loss_scale: storage.loss_scale,
            loss_settings: storage.loss_settings,
            cache: cache.map(|cache| {
                [
                    cache.memory.address(),
                    cache.capacity,
                    cache.used.address(),
                    cache.positions.address(),
                    cache.state.address(),
                ]
            }),
            addresses: ports.chain(own.map(|tensor| tensor.address())).collect(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Half {
    Forward,
    Backward,
}

impl Runner {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self {
            device: Arc::clone(device),
            plans: Vec::new(),
            compiled: 0,
            arena: device.tensor(Dtype::U8, [0])?,
            results: device.tensor(Dtype::F64, [slot::COUNT])?,
            dropout_item: device.tensor(Dtype::U64, [1])?,
        })
    }

    pub fn forget_plans(&mut self) {
        self.plans.clear();
    }

    pub fn plans_compiled(&self) -> u64 {
        self.compiled
    }

    /// The elements that the prepared plan caches for each position, and those of its state.
    pub fn remembered(&self) -> (usize, usize) {
        (self.plans[0].program.cache_width, self.plans[0].program.state_len)
    }

    /// Of the prepared plan's forward half.
    pub fn output_shapes(&self) -> impl Iterator<Item = Dims> {
        let program = &self.plans[0].program;
        program.outputs.iter().map(|&value| program.values[value].shape)
    }

    /// Of its backward half.
    pub fn result_shapes(&self) -> impl Iterator<Item = Dims> {
        let program = &self.plans[0].program;
        program.input_gradients.iter().map(|&value| program.values[value].shape)
    }

    /// For the next runs of integrated gradients.
    pub fn set_fading(&self, share: f64) -> Result {
        self.device.write(&self.results.at(slot::FADING), &[share])
    }

    /// Reads the norm of a tensor.
    pub fn read_norm(&self, x: View) -> Result<f64> {
        let out = self.results.at(slot::NORM);
        self.device.run(Norm { x, out })?;
        self.device.read_f64(&out).map(|[norm]| norm)
    }

    /// The last run's loss, as one f64.
    pub fn loss(&self) -> View {
        self.results.at(slot::LOSS)
    }

    /// The number of terms that this loss is the mean of, as one f64.
    pub fn terms(&self) -> View {
        self.results.at(slot::TERMS)
    }

    /// Whether the prepared plan measures the batch's statistics.
    pub fn measures_statistics(&self) -> bool {
        !self.plans[0].program.measured.is_empty()
    }

    /// Moves the running statistics toward those that the last run measured. A search has the whole
    /// data set for its batch, so after one they move all the way.
    pub fn update_statistics(&self, storage: &Storage) -> Result {
        let Plan { signature, program, .. } = &self.plans[0];
        for Measured { running, value, momentum } in &program.measured {
            let Place::BatchStatistic(start) = program.values[*value].place else { unreachable!() };
            let moves_fully = signature.pass.phase() == Phase::Search && *momentum > 0.0;
            self.device.run(PolyakBlend {
                source: storage.batch_statistics.slice(start..start + running.len()),
                tau: if moves_fully { 1.0 } else { *momentum },
                destination: storage.parameters.slice(running.clone()),
                master: storage.master.as_ref().map(|master| master.slice(running.clone())),
                is_update: true,
            })?;
        }
        Ok(())
    }

    /// The last run's loss and its number of terms, and after an evaluation of classes how many rows
    /// were right.
    pub fn read_results(&self) -> Result<[f64; 3]> {
        self.device.read_f64(&self.results.slice(slot::LOSS..slot::CORRECT + 1))
    }

    /// Finds or compiles the plan, and makes room for it. Nothing of the model changes.
    pub fn prepare(&mut self, graph: &Graph, pass: Pass, batch: Batch) -> Result {
        self.select(graph, pass, None, batch)?;
        self.make_room()
    }

    /// What [`Self::prepare`] would make room for.
    pub fn arena_bytes(&mut self, graph: &Graph, pass: Pass, batch: Batch) -> Result<usize> {
        self.select(graph, pass, None, batch).map(|()| self.plans[0].program.arena_bytes)
    }

    pub fn prepare_explanation(&mut self, graph: &Graph, policy: Policy, batch: Batch) -> Result {
        self.select(graph, Pass::Explain, Some(policy), batch)?;
        self.make_room()?;
        require_backward(&self.plans[0].program.backward, true)
    }

    fn select(
        &mut self,
        graph: &Graph,
        pass: Pass,
        policy: Option<Policy>,
        batch: Batch,
    ) -> Result {
        batch.check(graph, self.device.id())?;
        match self.plans.iter().position(|plan| plan.signature.matches(pass, &policy, batch)) {
            Some(position) => self.plans[..=position].rotate_right(1),
            None => {
                let signature = Signature::new(pass, policy, batch);
                expect_room(PROGRAM_GROWTH * graph.bytes()).within("the plan")?;
                let program = compile(graph, &signature)?;
                require_backward(&program.forward, true)?;
                self.plans.truncate(KEPT_PLANS - 1);
                let math = graph.precision().math();
                self.plans
                    .insert(0, Plan { signature, program, math, emitted: Default::default() });
                self.compiled += 1;
            }
        }
        Ok(())
    }

    fn make_room(&mut self) -> Result {
        let bytes = self.plans[0].program.arena_bytes;
        if bytes > self.arena.bytes() {
            // The old arena goes first, so that the two never add up.
            self.arena = self.device.tensor(Dtype::U8, [0])?;
            self.arena = self.device.tensor(Dtype::U8, [bytes]).within("the activations")?;
        }
        Ok(())
    }

    /// Chooses the masks of the next runs.
    pub fn set_dropout_item(&self, item: u64) -> Result {
        let drops =
            self.plans[0].program.forward.iter().any(|instruction| instruction.action.draws());
        if drops { self.device.write(&self.dropout_item, &[item]) } else { Ok(()) }
    }

    /// Runs the prepared plan, up to its backward half if it is split.
    pub fn forward(
        &mut self,
        storage: &Storage,
        batch: Batch,
        mode: WriteMode,
        outputs: &[Tensor],
    ) -> Result {
        let ports: SmallVec<[&Tensor; 4]> = batch.tensors().collect();
        self.run(Half::Forward, (storage, None), mode, &ports, true)?;
        self.copy_out(Half::Forward, storage, &ports, outputs)
    }

    /// Runs the rest of the split plan that ran last. `input_gradients` may be empty.
    pub fn backward(
        &mut self,
        storage: &Storage,
        mode: WriteMode,
        seeds: &[Tensor],
        input_gradients: &[Tensor],
    ) -> Result {
        self.run_backward(storage, mode, seeds, !input_gradients.is_empty())?;
        self.copy_input_gradients(storage, input_gradients)
    }

    /// [`Self::backward`], but the inputs' gradients stay in the arena.
    pub fn run_backward(
        &mut self,
        storage: &Storage,
        mode: WriteMode,
        seeds: &[Tensor],
        wants_input_gradients: bool,
    ) -> Result {
        let seeds: SmallVec<[_; 4]> = seeds.iter().collect();
        self.run(Half::Backward, (storage, None), mode, &seeds, wants_input_gradients)
    }

    pub fn copy_input_gradients(&self, storage: &Storage, input_gradients: &[Tensor]) -> Result {
        self.copy_out(Half::Backward, storage, &[], input_gradients)
    }

    pub fn input_gradients_are_finite(&self, storage: &Storage) -> Result<bool> {
        let (program, bindings) = (&self.plans[0].program, self.bindings(storage, &[]));
        program.input_gradients.iter().try_fold(true, |are_finite, &value| {
            Ok(are_finite && self.read_norm(*bindings.tensor(program, value)?)?.is_finite())
        })
    }

    pub fn check_outputs(&self, outputs: &[Tensor]) -> Result {
        let program = &self.plans[0].program;
        self.check_tensors("outputs", outputs, &program.outputs, Operand::output)
    }

    pub fn check_gradients(&self, seeds: &[Tensor], input_gradients: &[Tensor]) -> Result {
        let program = &self.plans[0].program;
        self.check_tensors("output_gradients", seeds, &program.seeds, Operand::input)?;
        if !input_gradients.is_empty() {
            self.check_tensors(
                "input_gradients",
                input_gradients,
                &program.input_gradients,
                Operand::output,
            )?;
        }
        require_backward(&program.backward, !input_gradients.is_empty())
    }

    fn check_tensors<'a>(
        &self,
        name: &'static str,
        tensors: &'a [Tensor],
        values: &[ValueId],
        role: fn(&'static str, &'a View) -> Operand<'a>,
    ) -> Result {
        ensure!(
            tensors.len() == values.len(),
            Argument,
            "{name} has {} entries, expected {}",
            tensors.len(),
            values.len()
        );
        for (tensor, &value) in tensors.iter().zip(values) {
            expect_shape(name, &**tensor, &self.plans[0].program.values[value].shape)?;
            ensure!(
                tensor.dtype().is_float(),
                Dtype,
                "{name} has dtype {}, expected a floating-point dtype",
                tensor.dtype()
            );
        }
        bind(
            &tensors.iter().map(|tensor| role(name, tensor)).collect::<SmallVec<[_; 4]>>(),
            self.device.id(),
        )
    }

    /// Runs the prepared plan of a streamed pass.
    pub fn feed(
        &mut self,
        storage: &Storage,
        batch: Batch,
        cache: &Cache,
        outputs: &[Tensor],
    ) -> Result {
        let ports: SmallVec<[&Tensor; 4]> = batch.tensors().collect();
        self.run(Half::Forward, (storage, Some(cache)), WriteMode::Overwrite, &ports, true)?;
        self.copy_out(Half::Forward, storage, &ports, outputs)
    }

    /// For finding the values of the last run.
    fn bindings<'a>(&'a self, storage: &'a Storage, ports: &'a [&'a Tensor]) -> Bindings<'a> {
        Bindings {
            device: self.device.id(),
            storage,
            math: self.plans[0].math,
            mode: WriteMode::Overwrite,
            arena: &self.arena,
            results: &self.results,
            dropout_item: &self.dropout_item,
            ports,
            cache: None,
        }
    }

    /// The caller's results are written after the run, so they may replace its sources.
    fn copy_out(
        &self,
        half: Half,
        storage: &Storage,
        ports: &[&Tensor],
        results: &[Tensor],
    ) -> Result {
        let (program, bindings) = (&self.plans[0].program, self.bindings(storage, ports));
        let exits = if half == Half::Forward { &program.outputs } else { &program.input_gradients };
        exits.iter().zip(results).try_for_each(|(&value, result)| {
            self.device.run(Cast { src: *bindings.tensor(program, value)?, dst: result.view() })
        })
    }

    fn run(
        &mut self,
        half: Half,
        (storage, cache): (&Storage, Option<&Cache>),
        mode: WriteMode,
        sources: &[&Tensor],
        wants_results: bool,
    ) -> Result {
        let (device, arena, dropout_item) = (&self.device, &self.arena, &self.dropout_item);
        let Plan { signature, program, math, emitted } = &mut self.plans[0];
        let bindings = Bindings {
            device: device.id(),
            storage,
            math: *math,
            mode,
            arena,
            results: &self.results,
            dropout_item,
            ports: sources,
            cache,
        };
        let (instructions, entries) = match half {
            Half::Forward => (&program.forward, &program.ports),
            Half::Backward => (&program.backward, &program.seeds),
        };
        let is_copied = |value: ValueId| matches!(program.values[value].place, Place::Arena(_));
        let bound = entries.iter().zip(sources).filter(|(value, _)| !is_copied(**value));
        let key = Key::new(&bindings, bound.map(|(_, source)| source.address()));
        let emitted = &mut emitted[half as usize];
        if emitted.key.as_ref() != Some(&key) {
            emitted.key = None;
            if emitted.ops.is_empty() {
                let ops = OPS_PER_INSTRUCTION * instructions.len();
                expect_room(ops * size_of::<Prepared>()).within("the plan")?;
            }
            emitted.ops.resize_with(instructions.len(), Vec::new);
            for (instruction, ops) in instructions.iter().zip(&mut emitted.ops) {
                emit(program, instruction, &bindings, ops)?;
            }
            emitted.key = Some(key);
        }

        if let Some(working) =
            storage.working.as_ref().filter(|_| half == Half::Forward && storage.is_stale.get())
        {
            device.run(Cast { src: storage.parameters.view(), dst: working.view() })?;
            storage.is_stale.set(false);
        }
        // Scaling by a power of two is exact, and leaves the true gradient between passes.
        let differentiates = matches!(
            (signature.pass, half),
            (Pass::Gradient { .. }, _) | (Pass::Split(_), Half::Backward)
        );
        let scaled =
            storage.gradient.as_deref().filter(|_| differentiates && storage.loss_scale != 1.0);
        let rescale = |factor: f64| {
            scaled.map_or(Ok(()), |&gradient| {
                device.run(BinaryScalar {
                    op: BinaryOp::Mul,
                    a: gradient,
                    b: Scalar::Real(factor),
                    out: gradient,
                })
            })
        };
        if mode == WriteMode::Accumulate {
            rescale(storage.loss_scale)?;
        }

        for (&value, source) in entries.iter().zip(sources).filter(|(value, _)| is_copied(**value))
        {
            device.run(Cast { src: source.view(), dst: *bindings.tensor(program, value)? })?;
        }
        let wanted = |instruction: &Instruction| wants_results || !instruction.for_input_gradients;
        let steps =
            instructions.iter().zip(&emitted.ops).filter(|(instruction, _)| wanted(instruction));
        replay(device, program, steps, &bindings).and(rescale(1.0 / storage.loss_scale))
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
            steps.next_if(|(instruction, _)| !instruction.action.is_custom())
        });
        device.replay(built_in.flat_map(|(_, ops)| ops))?;
        steps.next().map_or(Ok(()), |(instruction, _)| {
            call_custom(device, program, instruction, bindings)
        })?;
    }
    Ok(())
}
