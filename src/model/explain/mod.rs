//! Explains a batch. Most methods are one plan: a forward half, the choice of what to explain, and a
//! backward half. The others run a plan many times.

mod faithfulness;
mod integrate;
mod occlude;
mod parts;
mod probe;
mod reply;
mod report;
mod request;
mod search;
mod smooth;
mod target;

pub use faithfulness::Faithfulness;
pub use report::ReportOptions;
pub use request::Request;
pub use target::{Classes, Target};

use self::target::Choice;
use super::{Memory, Model, Needs};
use crate::base::{Context, Dims, Dtype, Result, Scalar, ensure, reserve, zeroed};
use crate::device::{Bound, Device};
use crate::graph::{Batch, Graph, Method, NodeId, Policy};
use crate::memory::{ALIGNMENT, Tensor, View};
use crate::ops::elementwise::{Cast, Fill};
use crate::ops::expect::{expect_float, expect_shape};
use crate::ops::reduce::{Reduce, ReduceOp};
use crate::ops::{Operand, WriteMode, bind};

/// A method, with the settings that a search varies.
#[derive(Clone, Copy)]
pub struct Recipe {
    pub method: Method,
    /// Of convolutions and of dense layers under CP-LRP with gamma, and otherwise 0.
    pub gammas: [f64; 2],
    pub feature_map: Option<NodeId>,
}

/// Of one sample.
#[derive(Clone, Copy)]
pub struct Explanation {
    pub choice: Choice,
    pub score: f64,
    pub relevance: f64,
    pub recipe: Recipe,
    /// Known after a search.
    pub gain: Option<f64>,
}

/// A model while it explains a checked batch.
struct Explaining<'a> {
    device: &'a Device,
    graph: &'a Graph,
    memory: &'a mut Memory,
    inputs: &'a [Tensor],
    rows: usize,
}

/// What each method finds for each sample.
struct Outcome {
    choices: Vec<Choice>,
    scores: Vec<f64>,
    totals: Vec<f64>,
}

/// A request, and what follows from it for the graph.
struct Task<'a> {
    request: &'a Request<'a>,
    policy: Policy,
    bounds: Vec<&'a Bound>,
}

/// Where the host meets the plan. All are f64.
struct Exchange {
    /// The explained output, and then its seed; empty if the caller gives that.
    output: Tensor,
    scores: Tensor,
    totals: Tensor,
    /// Room for each bound that is a number.
    numbers: Tensor,
}

impl Model {
    /// `samples` is how many explanations the caller has room for, unless it wants none.
    pub fn explain(
        &self,
        inputs: &[Tensor],
        request: &Request,
        relevance: &[Tensor],
        samples: Option<usize>,
    ) -> Result<Vec<Explanation>> {
        self.explaining(inputs, |explaining| {
            expect_count("explanation_count", samples, explaining.rows)?;
            explaining.explain(request, relevance)
        })
    }

    fn explaining<R>(
        &self,
        inputs: &[Tensor],
        work: impl FnOnce(&mut Explaining) -> Result<R>,
    ) -> Result<R> {
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let rows = Batch { inputs, targets: &[] }.check(graph, self.device.id())?;
            work(&mut Explaining { device: &self.device, graph, memory, inputs, rows })
        })
    }
}

fn expect_count(name: &str, count: Option<usize>, expected: usize) -> Result {
    let count = count.unwrap_or(expected);
    ensure!(count == expected, Argument, "{name} is {count}, expected {expected}");
    Ok(())
}

impl Task<'_> {
    fn recipe(&self) -> Recipe {
        let Policy { method, feature_map, .. } = self.policy;
        let gammas =
            if method == Method::CpLrpGamma { self.request.settings.gammas } else { [0.0; 2] };
        Recipe { method, gammas, feature_map }
    }
}

impl Explaining<'_> {
    fn task<'a>(&self, request: &'a Request) -> Result<Task<'a>> {
        let (policy, bounds) = request.policy(self.graph, self.device)?;
        Ok(Task { request, policy, bounds })
    }

    fn explain(&mut self, request: &Request, relevance: &[Tensor]) -> Result<Vec<Explanation>> {
        if request.method == Method::MostFaithful {
            return self.search(request, relevance);
        }
        let task = self.task(request)?;
        let recipe = task.recipe();
        let Outcome { choices, scores, totals } = match recipe.method {
            Method::IntegratedGradients => self.integrate(task, relevance),
            Method::SmoothGrad => self.smooth(task, relevance),
            Method::Occlusion => self.occlude(task, relevance),
            _ => self.propagate(task, relevance),
        }?;
        let mut all = Vec::new();
        reserve(&mut all, choices.len())?;
        for ((choice, score), relevance) in choices.into_iter().zip(scores).zip(totals) {
            all.push(Explanation { choice, score, relevance, recipe, gain: None });
        }
        Ok(all)
    }

    /// One forward and one backward half.
    fn propagate(&mut self, task: Task, relevance: &[Tensor]) -> Result<Outcome> {
        let ports = task.request.target.ports(self.device, self.rows)?;
        let batch = Batch { inputs: self.inputs, targets: &ports };
        let exchange = self.prepare(&task, batch)?;
        let shapes = self.memory.runner.result_shapes().take(task.policy.sites.len());
        self.check_relevance(relevance, &shapes.collect::<Vec<_>>())?;
        let (choices, seeds) = self.choose(&task, batch, &exchange)?;
        let results = [relevance, &[exchange.scores.clone(), exchange.totals.clone()]].concat();
        self.backward(&seeds, &results)?;
        Ok(Outcome {
            choices,
            scores: self.read(&exchange.scores)?,
            totals: self.read(&exchange.totals)?,
        })
    }

    fn check_relevance(&self, relevance: &[Tensor], shapes: &[Dims]) -> Result {
        ensure!(
            relevance.len() == shapes.len(),
            Argument,
            "relevance has {} entries, expected {}",
            relevance.len(),
            shapes.len()
        );
        for (tensor, shape) in relevance.iter().zip(shapes) {
            expect_shape("relevance", &**tensor, shape)?;
            expect_float("relevance", &**tensor)?;
        }
        let operands: Vec<_> =
            relevance.iter().map(|tensor| Operand::output("relevance", &**tensor)).collect();
        bind(&operands, self.device.id())
    }

    /// The shapes of nodes for these inputs.
    fn shapes_of(&self, nodes: &[NodeId]) -> Result<Vec<Dims>> {
        let all = self.graph.shapes_for(self.device, self.inputs, nodes)?;
        Ok(nodes.iter().map(|&node| all[node]).collect())
    }

    /// Prepares the plan, and checks the target against it. The model keeps the exchange's memory, so
    /// a warm call allocates none.
    fn prepare(&mut self, task: &Task, batch: Batch) -> Result<Exchange> {
        self.memory.runner.prepare_explanation(self.graph, task.policy.clone(), batch)?;
        let (target, shape) = (&task.request.target, self.explained_shape().with(0, self.rows));
        target.check(self.device, &shape)?;
        let shapes: [Dims; 4] = [
            if target.has_seed() { [0].into() } else { shape },
            [shape[0]].into(),
            [shape[0]].into(),
            [task.bounds.len()].into(),
        ];
        let bytes = |shape: &Dims| (shape.count() * size_of::<f64>()).next_multiple_of(ALIGNMENT);
        let total = shapes.iter().map(bytes).sum();
        let room = match &mut self.memory.exchange {
            Some(room) if room.bytes() >= total => room,
            room => room.insert(self.device.tensor(Dtype::U8, [total])?),
        };
        let mut offset = 0;
        let [output, scores, totals, numbers] = shapes.map(|shape| {
            offset += bytes(&shape);
            Tensor::packed(room.region().clone(), offset - bytes(&shape), Dtype::F64, shape)
        });
        Ok(Exchange { output: output?, scores: scores?, totals: totals?, numbers: numbers? })
    }

    /// In the prepared plan.
    fn explained_shape(&self) -> Dims {
        self.memory.runner.output_shapes().next().expect("the plan has an output")
    }

    /// Runs the forward half, and returns what its output decides: see [`Self::seeds`].
    fn choose(
        &mut self,
        task: &Task,
        batch: Batch,
        exchange: &Exchange,
    ) -> Result<(Vec<Choice>, Vec<Tensor>)> {
        let output = std::slice::from_ref(&exchange.output);
        self.forward(batch, if task.request.target.has_seed() { &[] } else { output })?;
        self.seeds(task, exchange)
    }

    /// What the backward half takes, once the forward half has filled the exchange's output.
    fn seeds(&self, task: &Task, exchange: &Exchange) -> Result<(Vec<Choice>, Vec<Tensor>)> {
        let seeded = task.request.target.seed(self.device, &exchange.output);
        let (choices, seed) = seeded.within(self.graph.label(task.policy.output))?;
        let mut seeds = vec![seed];
        for (index, bound) in task.bounds.iter().enumerate() {
            seeds.push(match bound {
                Bound::Tensor(tensor) => tensor.clone(),
                &&Bound::Number(value) => {
                    let out = exchange.numbers.map(|numbers| numbers.at(index));
                    self.device.run(Fill { value: Scalar::Real(value), out: out.view() })?;
                    out
                }
            });
        }
        Ok((choices, seeds))
    }

    fn forward(&mut self, batch: Batch, outputs: &[Tensor]) -> Result {
        let Memory { storage, runner, .. } = &mut *self.memory;
        runner.forward(storage, batch, WriteMode::Overwrite, outputs)
    }

    fn backward(&mut self, seeds: &[Tensor], results: &[Tensor]) -> Result {
        let Memory { storage, runner, .. } = &mut *self.memory;
        runner.backward(storage, WriteMode::Overwrite, seeds, results)
    }

    /// Zeros in the dtype in which explanations compute.
    fn floats(&self, shape: impl Into<Dims>) -> Result<Tensor> {
        self.device.tensor(self.graph.dtype().computed(), shape)
    }

    /// A packed copy in that dtype.
    fn copy_as_floats(&self, source: &View) -> Result<Tensor> {
        let copy = self.floats(*source.shape())?;
        self.device.run(Cast { src: *source, dst: copy.view() }).map(|()| copy)
    }

    /// The caller's baseline of the input at that position, if there are any.
    fn baseline<'a>(&self, request: &'a Request, position: usize) -> Result<Option<&'a Tensor>> {
        let baseline = request.baselines.get(position);
        let view = baseline.map(|baseline| &**baseline);
        expect_shape("a baseline", view, self.inputs[position].shape())?;
        bind(&[Operand::input("a baseline", view)], self.device.id()).map(|()| baseline)
    }

    /// Adds a packed `x` to `out`, summed over the axes that `out` lacks at the end.
    fn add_up(&self, x: &View, out: &View) -> Result {
        let rows = out.count();
        self.device.run(Reduce {
            op: ReduceOp::Sum,
            x: x.reshaped([rows, x.count() / rows.max(1)].into()),
            axis: Some(1),
            mode: WriteMode::Accumulate,
            out: out.reshaped([rows].into()),
        })
    }

    /// Copies packed maps to the caller's tensors, and returns each sample's sum over all of them.
    fn deliver(&self, maps: &[Tensor], relevance: &[Tensor]) -> Result<Vec<f64>> {
        let totals = self.floats([self.rows])?;
        for (map, out) in maps.iter().zip(relevance) {
            self.add_up(map, &totals)?;
            self.device.run(Cast { src: map.view(), dst: out.view() })?;
        }
        self.read(&totals)
    }

    /// Of any dtype and strides, in row-major order.
    fn read(&self, tensor: &View) -> Result<Vec<f64>> {
        if tensor.dtype() != Dtype::F64 {
            let wide = self.device.tensor(Dtype::F64, *tensor.shape())?;
            self.device.run(Cast { src: *tensor, dst: wide.view() })?;
            return self.read(&wide);
        }
        let mut values = zeroed(tensor.count())?;
        self.device.read(tensor, &mut values).map(|()| values)
    }
}
