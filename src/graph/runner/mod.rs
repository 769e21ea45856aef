//! Keeps compiled plans and the arena that they share, and replays them.

mod execute;

use std::sync::Arc;

pub use execute::Watcher;
use smallvec::SmallVec;

use self::execute::{Emitted, Extent, Half};
use super::passes::compile;
use super::program::{Bindings, Instruction, Measured, Program, Storage, ValueId, slot};
use super::signature::Signature;
use super::{Batch, Cache, CacheParts, Graph, Pass, Phase, Policy};
use crate::base::{Context, Dims, Dtype, Result, check_free_memory, ensure};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::Cast;
use crate::ops::matmul::MathMode;
use crate::ops::reduce::Norm;
use crate::ops::rl::PolyakBlend;
use crate::ops::{Operand, WriteMode, bind, expect_shape};

const KEPT_PLANS: usize = 16;
/// More than compiling takes, as a multiple of the graph's size.
const PROGRAM_GROWTH: usize = 16;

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
    /// The program's, on the device.
    tables: Vec<Tensor>,
    math: MathMode,
    /// For the forward and the backward half.
    emitted: [Emitted; 2],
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

    /// Of the prepared plan.
    pub fn cache_parts(&self) -> &CacheParts {
        &self.plans[0].program.cache_parts
    }

    /// Of the prepared plan's forward half.
    pub fn output_shapes(&self) -> impl Iterator<Item = Dims> {
        let program = &self.plans[0].program;
        program.outputs.iter().map(|&value| program.shape(value))
    }

    /// Of its backward half.
    pub fn result_shapes(&self) -> impl Iterator<Item = Dims> {
        let program = &self.plans[0].program;
        program.input_gradients.iter().map(|&value| program.shape(value))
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

    /// The parameters that are running statistics for which the prepared plan measures the batch's value.
    pub fn measured_statistics(&self) -> impl Iterator<Item = usize> {
        self.plans[0].program.measured.iter().map(|measured| measured.running)
    }

    /// Moves the running statistics toward those that the last run measured. A search has the whole
    /// data set for its batch, so after one they move all the way. See [`PolyakBlend::gate`].
    pub fn update_statistics(&self, storage: &Storage, gate: Option<View>) -> Result {
        let Plan { signature, program, .. } = &self.plans[0];
        for &Measured { running, value, momentum } in &program.measured {
            let moves_fully = signature.pass.phase() == Phase::Search && momentum > 0.0;
            storage.weights.note_change(running);
            self.device.run(PolyakBlend {
                source: *self.bindings(storage, &[]).tensor(&program.values, value),
                tau: if moves_fully { 1.0 } else { momentum },
                destination: storage.weights.values(running).view(),
                master: storage.weights.master(running).map(Tensor::view),
                is_update: true,
                gate,
            })?;
        }
        Ok(())
    }

    /// Three f64: the last run's loss and its number of terms, and after an evaluation of classes how
    /// many rows were right.
    pub fn results(&self) -> View {
        self.results.slice(slot::LOSS..slot::CORRECT + 1)
    }

    pub fn read_results(&self) -> Result<[f64; 3]> {
        self.device.read_f64(&self.results())
    }

    /// [`Self::read_results`] after an evaluation, and then the number of rows that were classified.
    pub fn read_scores(&self) -> Result<[f64; 4]> {
        let all: [f64; slot::COUNT] = self.device.read_f64(&self.results)?;
        Ok([slot::LOSS, slot::TERMS, slot::CORRECT, slot::CLASSIFIED].map(|slot| all[slot]))
    }

    /// Finds or compiles the plan, and makes room for it. Nothing of the model changes.
    pub fn prepare(&mut self, graph: &Graph, pass: Pass, batch: Batch) -> Result {
        self.select(graph, pass, None, batch)?;
        self.grow_arena()
    }

    /// What [`Self::prepare`] would make room for.
    pub fn arena_bytes(&mut self, graph: &Graph, pass: Pass, batch: Batch) -> Result<usize> {
        self.select(graph, pass, None, batch).map(|()| self.plans[0].program.arena_bytes)
    }

    pub fn prepare_explanation(&mut self, graph: &Graph, policy: Policy, batch: Batch) -> Result {
        self.select(graph, Pass::Explain, Some(policy), batch)?;
        self.grow_arena()?;
        require_callbacks(&self.plans[0].program.backward, true)
    }

    fn select(
        &mut self,
        graph: &Graph,
        pass: Pass,
        policy: Option<Policy>,
        batch: Batch,
    ) -> Result {
        batch.check(graph, self.device.id())?;
        let deciding = graph.deciding_elements(&self.device, batch.inputs)?;
        let fits = |plan: &Plan| plan.signature.matches(pass, &policy, batch, &deciding);
        match self.plans.iter().position(fits) {
            Some(position) => self.plans[..=position].rotate_right(1),
            None => {
                let signature = Signature::new(pass, policy, batch, deciding);
                check_free_memory(PROGRAM_GROWTH * graph.bytes()).within("the plan")?;
                let mut program = compile(graph, &signature)?;
                require_callbacks(&program.forward, true)?;
                let tables = self.upload_tables(&mut program)?;
                self.plans.truncate(KEPT_PLANS - 1);
                // The rules of relevance divide by sums near 0, which must be as accurate as they can be.
                let math = if pass == Pass::Explain {
                    MathMode::Explanation
                } else {
                    graph.precision().math(graph.dtype())
                };
                self.plans.insert(
                    0,
                    Plan { signature, program, tables, math, emitted: Default::default() },
                );
                self.compiled += 1;
            }
        }
        Ok(())
    }

    fn upload_tables(&self, program: &mut Program) -> Result<Vec<Tensor>> {
        let tables = std::mem::take(&mut program.tables).into_iter().map(|table| {
            let tensor =
                self.device.tensor(program[table.value].dtype, program.shape(table.value))?;
            self.device.write(&tensor, &table.bytes).map(|()| tensor)
        });
        tables.collect()
    }

    fn grow_arena(&mut self) -> Result {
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
        if self.plans[0].program.draws {
            self.device.write(&self.dropout_item, &[item])
        } else {
            Ok(())
        }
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
        self.run(Half::Forward, (storage, None), mode, &ports, Extent::All)?;
        self.copy_out(Half::Forward, storage, &ports, outputs)
    }

    /// [`Self::forward`] for a plan that computes the gradient.
    pub fn differentiate(
        &mut self,
        storage: &Storage,
        batch: Batch,
        mode: WriteMode,
        watcher: Watcher,
    ) -> Result {
        let ports: SmallVec<[&Tensor; 4]> = batch.tensors().collect();
        self.run(Half::Forward, (storage, None), mode, &ports, Extent::Watched(watcher))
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
        let extent =
            if wants_input_gradients { Extent::All } else { Extent::WithoutInputGradients };
        self.run(Half::Backward, (storage, None), mode, &seeds, extent)
    }

    pub fn copy_input_gradients(&self, storage: &Storage, input_gradients: &[Tensor]) -> Result {
        self.copy_out(Half::Backward, storage, &[], input_gradients)
    }

    pub fn input_gradients_are_finite(&self, storage: &Storage) -> Result<bool> {
        let (program, bindings) = (&self.plans[0].program, self.bindings(storage, &[]));
        program.input_gradients.iter().try_fold(true, |are_finite, &value| {
            Ok(are_finite && self.read_norm(*bindings.tensor(&program.values, value))?.is_finite())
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
        require_callbacks(&program.backward, !input_gradients.is_empty())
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
            let value = &self.plans[0].program[value];
            expect_shape(name, &**tensor, &value.layout.shape)?;
            ensure!(
                tensor.dtype().is_float() || !value.dtype.is_float(),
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

    /// Runs the prepared plan of a streamed pass. If `stops` returns true between two instructions, the
    /// rest are left out, and the outputs are unspecified.
    pub fn feed(
        &mut self,
        storage: &Storage,
        batch: Batch,
        cache: &Cache,
        outputs: &[Tensor],
        stops: &dyn Fn() -> bool,
    ) -> Result {
        let ports: SmallVec<[&Tensor; 4]> = batch.tensors().collect();
        let (mode, extent) = (WriteMode::Overwrite, Extent::Until(stops));
        self.run(Half::Forward, (storage, Some(cache)), mode, &ports, extent)?;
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
            tables: &self.plans[0].tables,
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
            self.device
                .run(Cast { src: *bindings.tensor(&program.values, value), dst: result.view() })
        })
    }
}

/// Fails if the host has not given a callback that the instructions need.
fn require_callbacks(instructions: &[Instruction], with_input_gradients: bool) -> Result {
    let wanted = instructions.iter().filter(|own| with_input_gradients || !own.for_input_gradients);
    wanted.filter_map(Instruction::host_call).try_for_each(|host| host.check())
}
