//! Keeps compiled plans and the arena that they share, and replays them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::emit::{Bindings, emit};
use super::lower::compile;
use super::program::{Action, Instruction, Place, Program, ValueId};
use super::signature::Signature;
use super::{Batch, Graph, Pass};
use crate::base::{Context, Dtype, Result, ensure};
use crate::device::Device;
use crate::device::registry::CustomOperands;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::Cast;
use crate::ops::{Operand, Prepared, WriteMode, bind, expect_shape};

const KEPT_PLANS: usize = 16;

/// What a run needs of its model.
pub struct Storage {
    pub seed: u64,
    pub parameters: Tensor,
    /// Made on first use, so that a model that only predicts does without.
    pub gradient: Option<Tensor>,
}

pub struct Runner {
    device: Arc<Device>,
    /// The one used last comes first.
    plans: Vec<Plan>,
    arena: Tensor,
    results: Tensor,
    dropout_item: Tensor,
}

struct Plan {
    signature: Signature,
    program: Program,
    /// For the forward and the backward half.
    emitted: [Emitted; 2],
}

/// The ops of one half, which hold for as long as its memory stays where it is.
#[derive(Default)]
struct Emitted {
    key: Option<(WriteMode, Addresses)>,
    ops: Vec<Option<Prepared>>,
}

type Addresses = SmallVec<[usize; 8]>;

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
            arena: device.tensor(Dtype::U8, [0])?,
            results: device.tensor(Dtype::F64, [3])?,
            dropout_item: device.tensor(Dtype::U64, [1])?,
        })
    }

    pub fn forget_plans(&mut self) {
        self.plans.clear();
    }

    /// The last run's loss, as one f64.
    pub fn loss(&self) -> View {
        self.results.at(0)
    }

    /// The last evaluation's loss, and for classes how many rows counted and how many were right.
    pub fn read_results(&self) -> Result<[f64; 3]> {
        self.device.read_f64(&self.results)
    }

    /// Finds or compiles the plan, and makes room for it. Nothing of the model changes.
    pub fn prepare(&mut self, graph: &Graph, pass: Pass, batch: Batch) -> Result {
        batch.check(graph, self.device.id())?;
        match self.plans.iter().position(|plan| plan.signature.matches(pass, batch)) {
            Some(position) => self.plans[..=position].rotate_right(1),
            None => {
                let signature = Signature::new(pass, batch);
                let program = compile(graph, &signature)?;
                require_backward(&program.forward, true)?;
                self.plans.truncate(KEPT_PLANS - 1);
                self.plans.insert(0, Plan { signature, program, emitted: Default::default() });
            }
        }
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
        let drops = self.plans[0]
            .program
            .forward
            .iter()
            .any(|instruction| matches!(instruction.action, Action::Dropout { .. }));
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
        self.run(Half::Forward, storage, mode, &ports, outputs)
    }

    /// Runs the rest of the split plan that ran last. `input_gradients` may be empty.
    pub fn backward(
        &mut self,
        storage: &Storage,
        mode: WriteMode,
        seeds: &[Tensor],
        input_gradients: &[Tensor],
    ) -> Result {
        self.run(
            Half::Backward,
            storage,
            mode,
            &seeds.iter().collect::<SmallVec<[_; 4]>>(),
            input_gradients,
        )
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

    /// The caller's results are written last, so they may replace its sources.
    fn run(
        &mut self,
        half: Half,
        storage: &Storage,
        mode: WriteMode,
        sources: &[&Tensor],
        results: &[Tensor],
    ) -> Result {
        let (device, arena, dropout_item) = (&self.device, &self.arena, &self.dropout_item);
        let (seed, parameters, gradient) =
            (storage.seed, &storage.parameters, storage.gradient.as_ref());
        let bindings = Bindings {
            device: device.id(),
            seed,
            mode,
            parameters,
            gradient,
            arena,
            results: &self.results,
            dropout_item,
            ports: sources,
        };
        let Plan { program, emitted, .. } = &mut self.plans[0];
        let (instructions, entries, exits) = match half {
            Half::Forward => (&program.forward, &program.ports, &program.outputs),
            Half::Backward => (&program.backward, &program.seeds, &program.input_gradients),
        };
        let is_copied = |value: ValueId| matches!(program.values[value].place, Place::Arena(_));

        let bound = entries
            .iter()
            .zip(sources)
            .filter(|(value, _)| !is_copied(**value))
            .map(|(_, source)| *source);
        let key = (
            mode,
            bound
                .chain([arena, parameters])
                .chain(gradient)
                .map(|tensor| tensor.address())
                .collect(),
        );
        let emitted = &mut emitted[half as usize];
        if emitted.key.as_ref() != Some(&key) {
            emitted.key = None;
            emitted.ops.clear();
            for instruction in instructions {
                emitted.ops.push(emit(program, instruction, &bindings)?);
            }
            emitted.key = Some(key);
        }

        for (&value, source) in entries.iter().zip(sources).filter(|(value, _)| is_copied(**value))
        {
            device.run(Cast { src: source.view(), dst: *bindings.tensor(program, value)? })?;
        }
        let wanted = |instruction: &Instruction| {
            half == Half::Forward || !results.is_empty() || !instruction.for_input_gradients
        };
        let mut steps = instructions
            .iter()
            .zip(&emitted.ops)
            .filter(|(instruction, _)| wanted(instruction))
            .peekable();
        // The device is free during a custom op, which may well call it.
        while steps.peek().is_some() {
            let built_in =
                std::iter::from_fn(|| steps.next_if(|(instruction, _)| !is_custom(instruction)));
            device.replay(built_in.filter_map(|(_, op)| op.as_ref()))?;
            steps.next().map_or(Ok(()), |(instruction, _)| {
                call_custom(device, program, instruction, &bindings)
            })?;
        }
        for (&value, result) in exits.iter().zip(results) {
            device.run(Cast { src: *bindings.tensor(program, value)?, dst: result.view() })?;
        }
        Ok(())
    }
}

fn is_custom(instruction: &Instruction) -> bool {
    matches!(instruction.action, Action::Custom(..) | Action::CustomBackward(..))
}

fn require_backward(instructions: &[Instruction], with_input_gradients: bool) -> Result {
    for instruction in instructions
        .iter()
        .filter(|instruction| with_input_gradients || !instruction.for_input_gradients)
    {
        if let Action::CustomBackward(op, name) = &instruction.action {
            ensure!(
                op.has_backward(),
                Unsupported,
                "a gradient passes through {name:?}, which has no backward callback"
            );
        }
    }
    Ok(())
}

fn call_custom(
    device: &Arc<Device>,
    program: &Program,
    instruction: &Instruction,
    bindings: &Bindings,
) -> Result {
    type Tensors = Result<SmallVec<[Option<Tensor>; 10]>>;
    let read = instruction
        .inputs
        .iter()
        .map(|&value| Ok(Some(bindings.tensor(program, value)?.map(|view| view.read_only()))));
    let written = instruction
        .outputs
        .iter()
        .map(|value| value.map(|value| bindings.tensor(program, value)).transpose());
    let (read, written) = (Tensors::from_iter(read)?, Tensors::from_iter(written)?);
    match &instruction.action {
        Action::Custom(op, name) => op
            .forward(
                device,
                &CustomOperands { inputs: &read, outputs: &written, ..Default::default() },
            )
            .within(name),
        Action::CustomBackward(op, name) => {
            let operands = CustomOperands {
                inputs: &read[2..],
                outputs: &read[..1],
                output_gradients: &read[1..2],
                input_gradients: &written,
            };
            op.backward(device, &operands).within(name)
        }
        _ => unreachable!("the instruction is custom"),
    }
}
