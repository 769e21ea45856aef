//! One instruction of a program: the values that it reads and writes, and the ops that it becomes
//! once those have their memory.

use std::any::Any;
use std::sync::Arc;

use smallvec::SmallVec;

use super::bindings::Bindings;
use super::value::{Place, Value, ValueId};
use crate::base::Result;
use crate::base::philox::Stream;
use crate::device::Device;
use crate::memory::{PackedForms, Tensor, View};
use crate::ops::matmul::MathMode;
use crate::ops::{Prepared, Primitive, Sequence, WriteMode};

#[derive(Default)]
pub struct Instruction {
    pub reads: Vec<ValueId>,
    pub writes: Vec<ValueId>,
    /// The results that it only writes if something reads them.
    pub optional: Vec<ValueId>,
    pub work: Work,
    /// For the rules of fusion: the struct that it was made from.
    pub form: Option<Box<dyn Any + Send>>,
    pub pitch: Pitch,
    /// Whether its only result can be added straight to a parameter's gradient.
    pub can_accumulate: bool,
    /// Results, each with an operand like it whose memory it may take over.
    pub in_place: Vec<(ValueId, ValueId)>,
    /// Whether only the gradients of the model's inputs need it.
    pub for_input_gradients: bool,
    /// The operands in the arena that nothing reads afterwards. A GPU need not store a value that an
    /// elementwise op hands straight to its last reader.
    pub spent: Vec<ValueId>,
    /// The values that `work` knows by one number, and the lists above by another.
    pub renamed: Vec<(ValueId, ValueId)>,
}

#[derive(Default)]
pub enum Work {
    /// Its result is a view.
    #[default]
    None,
    Ops(Box<dyn Fn(&mut Emitter) -> Result + Send>),
    Host(Box<dyn HostCall>),
}

/// A callback of the host. The device is free while it runs.
pub trait HostCall: Send {
    /// Fails if the host has not given this callback.
    fn check(&self) -> Result;

    /// `tensor` gives `None` for an optional result that nothing reads.
    fn call(&self, device: &Arc<Device>, tensor: &dyn Fn(ValueId) -> Option<Tensor>) -> Result;
}

/// Whether the rows of an instruction's values may be padded.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pitch {
    #[default]
    Packed,
    Any,
    /// It is a product, whose speed depends on the distance between its rows.
    Aligned,
}

/// Makes an [`Instruction`] from variables that hold values. Within the closure, each of those names
/// stands for the view of its value instead, and for an `Option` of it under `may_write`. So the ops
/// cannot use a value that the instruction has not declared.
macro_rules! instruction {
    (
        reads($($read:ident),* $(,)?),
        writes($($written:ident),* $(,)?),
        $(may_write($($optional:ident),* $(,)?),)?
        |$ops:ident| $body:expr $(,)?
    ) => {{
        use $crate::graph::program::{Emitter, Instruction, Values, Work};
        let mut instruction = Instruction::default();
        $(Values::list(&$read, &mut instruction.reads);)*
        $(Values::list(&$written, &mut instruction.writes);)*
        $($(Values::list(&$optional, &mut instruction.optional);)*)?
        instruction.work = Work::Ops(Box::new(move |$ops: &mut Emitter| {
            $(let $read = Values::views(&$read, $ops);)*
            $(let $written = Values::views(&$written, $ops);)*
            $($(let $optional = Values::wanted_views(&$optional, $ops);)*)?
            $body
        }));
        instruction
    }};
}
pub(in crate::graph) use instruction;

impl Instruction {
    pub fn with_pitch(self, pitch: Pitch) -> Self {
        Self { pitch, ..self }
    }

    /// Lets a result take over an operand's memory, if nothing else needs that. This saves memory, and
    /// also the traffic of writing to cache lines that have not just been read.
    pub fn replacing(mut self, result: ValueId, operand: ValueId) -> Self {
        self.in_place.push((result, operand));
        self
    }

    pub fn with_form(self, form: impl Any + Send) -> Self {
        Self { form: Some(Box::new(form)), ..self }
    }

    /// For a computation whose first steps are not recorded. The reverse walk finds the operand
    /// among what the last step reads.
    pub fn derived_from(mut self, operand: ValueId) -> Self {
        self.reads.push(operand);
        self
    }

    pub fn accumulating(self) -> Self {
        Self { can_accumulate: true, ..self }
    }

    pub fn form<F: Any + Copy>(&self) -> Option<F> {
        self.form.as_ref()?.downcast_ref().copied()
    }

    pub fn written(&self) -> impl Iterator<Item = ValueId> {
        self.writes.iter().chain(&self.optional).copied()
    }

    /// Makes it use `new` wherever it used `old`. Each value is renamed at most once.
    pub fn rename(&mut self, old: ValueId, new: ValueId) {
        let in_place = self.in_place.iter_mut().flat_map(|(result, operand)| [result, operand]);
        let all =
            self.reads.iter_mut().chain(&mut self.writes).chain(&mut self.optional).chain(in_place);
        all.filter(|value| **value == old).for_each(|value| *value = new);
        self.renamed.push((old, new));
    }

    /// Another instruction that emits the same ops. This one must not be a callback.
    pub fn duplicate(&mut self) -> Self {
        let Work::Ops(work) = std::mem::take(&mut self.work) else { unreachable!("it has ops") };
        // The lock is never contended. It only lets a plan that shares the closure move between threads.
        let shared = Arc::new(parking_lot::Mutex::new(work));
        let [own, work] = [Arc::clone(&shared), shared]
            .map(|work| Work::Ops(Box::new(move |ops| work.lock()(ops))));
        self.work = own;
        let (reads, writes, optional) =
            (self.reads.clone(), self.writes.clone(), self.optional.clone());
        Self { reads, writes, optional, work, in_place: self.in_place.clone(), ..Self::default() }
    }

    pub fn host_call(&self) -> Option<&dyn HostCall> {
        if let Work::Host(call) = &self.work { Some(&**call) } else { None }
    }

    /// Replaces `ops`. A batch at a new address is emitted again, so this allocates nothing once
    /// `ops` has room.
    pub fn emit(&self, values: &[Value], bindings: &Bindings, ops: &mut Vec<Prepared>) -> Result {
        ops.clear();
        let Work::Ops(work) = &self.work else { return Ok(()) };
        // Most instructions are one op, and an op is large.
        ops.reserve_exact(1);
        let mode = match self.writes.first().map(|&id| values[id.0].place) {
            Some(Place::Gradient { adds: true, .. }) => WriteMode::Accumulate,
            Some(Place::Gradient { .. }) => bindings.mode,
            _ => WriteMode::Overwrite,
        };
        let (math, wanted) = (bindings.math, &self.optional);
        work(&mut Emitter { bindings, mode, math, values, wanted, renamed: &self.renamed, ops })?;
        if let [op] = &mut ops[..] {
            self.spent.iter().for_each(|&id| op.spend(&bindings.tensor(values, id)));
        }
        Ok(())
    }
}

/// An instruction, and a later one that reads its result and needs nothing else that is made after
/// it. A rule returns one instruction that takes the place of the first and does the work of both.
pub struct Pair<'a> {
    pub producer: &'a Instruction,
    pub reader: &'a Instruction,
    pub value: ValueId,
    /// Whether nothing else reads the value, so that it need not be written.
    pub is_only_reader: bool,
}

/// The index of the parameter that an operand is a view of, if that is likely to be the same in the next
/// run. Kernels then keep their packed forms of it.
pub type SteadyWeight = Option<usize>;

/// Collects the checked ops of one instruction.
pub struct Emitter<'a> {
    pub bindings: &'a Bindings<'a>,
    /// How the first result is to be written.
    pub mode: WriteMode,
    pub math: MathMode,
    values: &'a [Value],
    wanted: &'a [ValueId],
    renamed: &'a [(ValueId, ValueId)],
    ops: &'a mut Vec<Prepared>,
}

impl Emitter<'_> {
    pub fn push(&mut self, op: impl Primitive) -> Result {
        self.sequence().push(op)
    }

    pub fn sequence(&mut self) -> Sequence<'_> {
        Sequence::new(self.bindings.device, self.ops)
    }

    /// A layer's stream of random numbers, and where the device holds the number of this pass.
    pub fn random_stream(&self, stage: u32) -> (Stream, Option<View>) {
        (Stream::new(self.bindings.storage.seed, stage, 0), Some(self.bindings.dropout_item.view()))
    }

    pub fn packed_forms(&self, weight: SteadyWeight) -> Option<Arc<PackedForms>> {
        weight.map(|index| Arc::clone(self.bindings.storage.weights.packed_forms(index)))
    }

    /// The positions of this piece, if a sequence is fed in pieces.
    pub fn positions(&self) -> Option<View> {
        self.bindings.cache.map(|cache| cache.positions)
    }

    fn current(&self, id: ValueId) -> ValueId {
        self.renamed.iter().find(|(old, _)| *old == id).map_or(id, |&(_, new)| new)
    }

    #[inline(never)]
    fn view(&self, id: ValueId) -> View {
        self.bindings.tensor(self.values, self.current(id)).view()
    }
}

/// One value, an optional one, or several.
pub trait Values {
    type Views;
    type WantedViews;

    fn list(&self, ids: &mut Vec<ValueId>);
    fn map_ids(&self, map: &mut dyn FnMut(ValueId) -> ValueId) -> Self;
    fn views(&self, emitter: &Emitter) -> Self::Views;
    fn wanted_views(&self, emitter: &Emitter) -> Self::WantedViews;
}

impl Values for ValueId {
    type Views = View;
    type WantedViews = Option<View>;

    fn list(&self, ids: &mut Vec<ValueId>) {
        ids.push(*self);
    }

    fn map_ids(&self, map: &mut dyn FnMut(ValueId) -> ValueId) -> Self {
        map(*self)
    }

    fn views(&self, emitter: &Emitter) -> View {
        emitter.view(*self)
    }

    fn wanted_views(&self, emitter: &Emitter) -> Option<View> {
        emitter.wanted.contains(&emitter.current(*self)).then(|| emitter.view(*self))
    }
}

impl Values for Option<ValueId> {
    type Views = Option<View>;
    type WantedViews = Option<View>;

    fn list(&self, ids: &mut Vec<ValueId>) {
        ids.extend(*self);
    }

    fn map_ids(&self, map: &mut dyn FnMut(ValueId) -> ValueId) -> Self {
        self.map(map)
    }

    fn views(&self, emitter: &Emitter) -> Option<View> {
        self.map(|id| emitter.view(id))
    }

    fn wanted_views(&self, emitter: &Emitter) -> Option<View> {
        self.and_then(|id| id.wanted_views(emitter))
    }
}

impl<V: Values, const N: usize> Values for [V; N] {
    type Views = [V::Views; N];
    type WantedViews = [V::WantedViews; N];

    fn list(&self, ids: &mut Vec<ValueId>) {
        self.iter().for_each(|values| values.list(ids));
    }

    fn map_ids(&self, map: &mut dyn FnMut(ValueId) -> ValueId) -> Self {
        self.each_ref().map(|values| values.map_ids(map))
    }

    fn views(&self, emitter: &Emitter) -> Self::Views {
        self.each_ref().map(|values| values.views(emitter))
    }

    fn wanted_views(&self, emitter: &Emitter) -> Self::WantedViews {
        self.each_ref().map(|values| values.wanted_views(emitter))
    }
}

impl Values for Vec<ValueId> {
    type Views = SmallVec<[View; 8]>;
    type WantedViews = SmallVec<[Option<View>; 8]>;

    fn list(&self, ids: &mut Vec<ValueId>) {
        ids.extend(self);
    }

    fn map_ids(&self, map: &mut dyn FnMut(ValueId) -> ValueId) -> Self {
        self.iter().copied().map(map).collect()
    }

    fn views(&self, emitter: &Emitter) -> Self::Views {
        self.iter().map(|id| id.views(emitter)).collect()
    }

    fn wanted_views(&self, emitter: &Emitter) -> Self::WantedViews {
        self.iter().map(|id| id.wanted_views(emitter)).collect()
    }
}
