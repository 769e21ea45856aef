//! Explains a batch: a forward half, the choice of what to explain, and a backward half.

use std::fmt::Display;

use super::target::{Choice, Target};
use super::{Memory, Model, Needs};
use crate::base::{Context, Dims, Dtype, Result, Scalar, ensure, reserve, zeroed};
use crate::device::{Bound, Device};
use crate::graph::{Batch, Graph, Method, NodeId, Policy};
use crate::memory::{ALIGNMENT, Tensor};
use crate::ops::elementwise::Fill;
use crate::ops::expect::{expect_float, expect_shape};
use crate::ops::relevance::Rule;
use crate::ops::{Operand, WriteMode, bind};

/// With the bounds that the box rule reads.
type BoundedRule = (Rule, [Bound; 2]);

pub struct Request<'a> {
    pub method: Method,
    /// The parameters of a composite's rules.
    pub composite: (Rule, [Bound; 2]),
    pub stabilizer: f64,
    /// For the layers under a name, or for all.
    pub overrides: Vec<(Option<&'a str>, BoundedRule)>,
    /// `None` for the first output.
    pub output: Option<NodeId>,
    pub target: Target,
    /// `None` for the inputs.
    pub sites: Option<Vec<NodeId>>,
    /// Of integrated gradients.
    pub steps: usize,
    pub baselines: &'a [Tensor],
}

/// Of one sample.
#[derive(Clone, Copy)]
pub struct Explanation {
    pub choice: Choice,
    pub score: f64,
    pub relevance: f64,
}

/// One explanation on its way through a prepared plan.
pub(super) struct Explaining<'a> {
    pub device: &'a Device,
    pub memory: &'a mut Memory,
    pub target: &'a Target,
    pub bounds: Vec<&'a Bound>,
    /// Of the explained node.
    pub label: &'a dyn Display,
}

/// Where the host meets the plan. All are f64.
pub(super) struct Exchange {
    /// The explained output, and then its seed; empty if the caller gives that.
    pub output: Tensor,
    pub scores: Tensor,
    pub totals: Tensor,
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
        let (device, batch) = (&*self.device, Batch { inputs, targets: &[] });
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let rows = batch.check(graph, device.id())?;
            ensure!(
                samples.is_none_or(|samples| samples == rows),
                Argument,
                "explanation_count is {}, expected the batch's {rows}",
                samples.unwrap_or(0)
            );
            let (policy, bounds) = request.policy(graph, device)?;
            let label = &graph.label(policy.output);
            let mut explaining =
                Explaining { device, memory, target: &request.target, bounds, label };
            if policy.method == Method::IntegratedGradients {
                return explaining.integrate(graph, policy, request, inputs, relevance);
            }
            let sites = policy.sites.len();
            explaining.memory.runner.prepare_explanation(graph, policy, batch)?;
            let shapes: Vec<_> = explaining.memory.runner.result_shapes().take(sites).collect();
            check_relevance(device, relevance, &shapes)?;
            explaining.run(batch, relevance)
        })
    }
}

impl Request<'_> {
    /// With the lower and upper bound of each box.
    fn policy(&self, graph: &Graph, device: &Device) -> Result<(Policy, Vec<&Bound>)> {
        let overrides = &mut self.overrides.iter().map(|&(name, (rule, _))| (name, rule));
        let mut policy =
            Policy::new(graph, self.method, (self.composite.0, self.stabilizer), overrides)?;
        policy.output = self.output.unwrap_or(policy.output);
        policy.position = self.target.position();
        policy.sites = self.sites.clone().unwrap_or(policy.sites);
        ensure!(!policy.sites.is_empty(), Argument, "relevance_count is 0, expected at least 1");
        policy
            .sites
            .iter()
            .chain([&policy.output])
            .try_for_each(|&node| graph.shape(node).map(drop))?;
        ensure!(
            graph.holds_floats(policy.output),
            Dtype,
            "node {} holds {}, expected floats",
            policy.output,
            graph.nodes()[policy.output].result.dtype
        );

        let mut bounds = Vec::new();
        for (node, own) in policy.boxes() {
            let (_, pair) =
                own.bounds.checked_sub(1).map_or(&self.composite, |index| &self.overrides[index].1);
            Bound::check(pair).within(graph.label(node))?;
            for bound in pair {
                if let Bound::Tensor(tensor) = bound {
                    bind(&[Operand::input("a bound", &**tensor)], device.id())?;
                }
            }
            bounds.push(pair);
        }
        policy.bounds = bounds.iter().map(|pair| pair.each_ref().map(Bound::shape)).collect();
        Ok((policy, bounds.into_iter().flatten().collect()))
    }
}

pub(super) fn check_relevance(device: &Device, relevance: &[Tensor], shapes: &[Dims]) -> Result {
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
    bind(&operands, device.id())
}

impl Explaining<'_> {
    fn run(&mut self, batch: Batch, relevance: &[Tensor]) -> Result<Vec<Explanation>> {
        let exchange = self.exchange()?;
        let Memory { storage, runner, .. } = &mut *self.memory;
        let output = std::slice::from_ref(&exchange.output);
        runner.forward(
            storage,
            batch,
            WriteMode::Overwrite,
            &output[..usize::from(self.target.is_class())],
        )?;
        let (choices, seeds) = self.seeds(&exchange)?;
        let results = [relevance, &[exchange.scores.clone(), exchange.totals.clone()]].concat();
        let Memory { storage, runner, .. } = &mut *self.memory;
        runner.backward(storage, WriteMode::Overwrite, &seeds, &results)?;
        explanations(choices, self.read(&exchange.scores)?, self.read(&exchange.totals)?)
    }

    /// Checks the target against the prepared plan. The model keeps the memory, so a warm call allocates none.
    pub(super) fn exchange(&mut self) -> Result<Exchange> {
        let shape = self.memory.runner.output_shapes().next().expect("the plan has an output");
        self.target.check(self.device, &shape)?;
        let shapes: [Dims; 4] = [
            if self.target.is_class() { shape } else { [0].into() },
            [shape[0]].into(),
            [shape[0]].into(),
            [self.bounds.len()].into(),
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

    /// What the backward half takes, once the forward half has filled the exchange's output.
    pub(super) fn seeds(&self, exchange: &Exchange) -> Result<(Vec<Choice>, Vec<Tensor>)> {
        let (choices, seed) = self.target.seed(self.device, &exchange.output).within(self.label)?;
        let mut seeds = vec![seed];
        for (index, bound) in self.bounds.iter().enumerate() {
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

    pub(super) fn read(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        let mut values = zeroed(tensor.count())?;
        self.device.read(tensor, &mut values).map(|()| values)
    }
}

pub(super) fn explanations(
    choices: Vec<Choice>,
    scores: Vec<f64>,
    totals: Vec<f64>,
) -> Result<Vec<Explanation>> {
    let mut all = Vec::new();
    reserve(&mut all, choices.len())?;
    let samples = choices.into_iter().zip(scores).zip(totals);
    all.extend(samples.map(|((choice, score), relevance)| Explanation {
        choice,
        score,
        relevance,
    }));
    Ok(all)
}
