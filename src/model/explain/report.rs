//! Gathers what a report shows: for each sample its input, its top classes, and each method's map with
//! its faithfulness.

use std::path::Path;

use super::parts::Parts;
use super::{Explaining, Explanation, Recipe, Request};
use crate::base::{Result, check_free_memory, ensure, zeroed};
use crate::graph::{Focus, Method};
use crate::heatmap::report::{self, Case, Class, Input, Map};
use crate::memory::Tensor;
use crate::model::Model;
use crate::tokenizer::Tokenizer;

/// A page with more would be of no use to a reader.
const MAX_CASES: usize = 1024;
const TOP_CLASSES: usize = 5;
/// More than a report takes for an element of the input, in each of its maps.
const BYTES_PER_ELEMENT: usize = 32;

pub struct ReportOptions<'a> {
    pub title: &'a [u8],
    /// If there are none, the request's.
    pub methods: Vec<Method>,
    pub tokenizer: Option<&'a Tokenizer>,
    /// Of the input's positions, such as a table's columns; or none.
    pub names: Vec<&'a str>,
    /// For a reply.
    pub prompt: Option<usize>,
}

impl Model {
    pub fn write_report(
        &self,
        inputs: &[Tensor],
        request: &Request,
        options: &ReportOptions,
        path: &Path,
    ) -> Result {
        let mut cases = Vec::new();
        let (is_first_output, rank) = self.explaining(inputs, |explaining| {
            let graph = explaining.graph;
            let count = match options.prompt {
                Some(prompt) => inputs[0].count().saturating_sub(prompt),
                None => explaining.rows,
            };
            ensure!(
                count <= MAX_CASES,
                Unsupported,
                "a report has at most {MAX_CASES} explanations, not {count}"
            );
            let output = request.output_in(graph)?;
            let mut add = |explaining: &mut Explaining, request: &Request| {
                explaining.cases(request, options).map(|own| cases.extend(own))
            };
            match options.prompt {
                Some(prompt) => explaining.for_reply(prompt, request, &mut add),
                None => add(explaining, request),
            }?;
            Ok((output == graph.first_output(), graph.shape(output)?.len()))
        })?;
        for class in cases.iter_mut().flat_map(|case: &mut Case| &mut case.classes) {
            let label = is_first_output.then(|| self.label(class.number).ok()).flatten();
            // A sequence of outputs without names of its own is one of next tokens.
            let unnamed = format!("LABEL_{}", class.number);
            class.name = match (label.filter(|own| *own != unnamed), options.tokenizer) {
                (Some(label), _) => label,
                (None, Some(tokenizer)) if is_first_output && rank == 3 => {
                    tokenizer.decode(&[class.number as i32], true)?
                }
                (None, _) => format!("class {}", class.number),
            };
        }
        report::write(path, options.title, &cases, options.prompt.is_some())
    }
}

impl Explaining<'_> {
    fn cases(&mut self, request: &Request, options: &ReportOptions) -> Result<Vec<Case>> {
        let input = request.scored_input(self.graph);
        let request = &Request { sites: Some(vec![self.graph.inputs()[input]]), ..request.clone() };
        let (parts, shape) = (self.parts_of(input, request, false)?, *self.inputs[input].shape());
        let methods =
            if options.methods.is_empty() { &[request.method][..] } else { &options.methods };
        check_free_memory(shape.count().saturating_mul(BYTES_PER_ELEMENT * (1 + methods.len())))?;
        let shown = self.shown(input, &parts, options)?;

        let whole = self.probe(request, (input, &parts), 0, &mut |_, _| ())?;
        let outputs =
            if request.target.has_seed() { Vec::new() } else { self.read(&whole.output)? };
        let mut cases = Vec::new();
        for (row, (input, choice)) in shown.into_iter().zip(&whole.choices).enumerate() {
            let width = outputs.len() / self.rows;
            let scores = &outputs[row * width..][..if choice.target.is_some() { width } else { 0 }];
            let mut order = zeroed(scores.len())?;
            order.iter_mut().enumerate().for_each(|(class, slot)| *slot = class);
            order.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            let is_chosen = |class| [choice.target, choice.contrast].contains(&Some(class));
            let listed = order
                .into_iter()
                .enumerate()
                .filter(|&(rank, class)| rank < TOP_CLASSES || is_chosen(class));
            let class = |(_, number): (usize, usize)| Class {
                number,
                name: String::new(),
                score: scores[number],
            };
            cases.push(Case {
                input,
                classes: listed.map(class).collect(),
                target: choice.target,
                contrast: choice.contrast,
                place: match request.target.focus() {
                    Focus::All => "a weighted sum of the output".to_owned(),
                    Focus::Similarity => "the similarity of the embeddings".to_owned(),
                    Focus::Pixel([row, column]) => format!(" at row {row}, column {column}"),
                    Focus::Position(-1) => String::new(),
                    Focus::Position(position) => format!(" at position {position}"),
                },
                score: whole.scores[row],
                maps: Vec::new(),
            });
        }

        let map = [self.floats(shape)?];
        for &method in methods {
            let request = Request { method, ..request.clone() };
            let samples = self.explain(&request, &map)?;
            let (scored, values) =
                (self.score(&request, &map[0])?, self.over_channels(&parts, &map[0])?);
            let results = samples.iter().zip(scored).zip(values.chunks(parts.positions()));
            for (case, ((sample, faithfulness), values)) in cases.iter_mut().zip(results) {
                case.maps.push(Map {
                    method: caption(sample, method),
                    values: values.iter().map(|&value| value as f32).collect(),
                    gain: faithfulness.gain(),
                    curves: faithfulness.curves,
                });
            }
        }
        let padding = self.padding(&parts)?;
        for (case, padding) in cases.iter_mut().zip(padding.chunks(parts.positions())) {
            if let Input::Tokens(tokens) = &mut case.input {
                drop_padding(tokens, padding);
                case.maps.iter_mut().for_each(|map| drop_padding(&mut map.values, padding));
            }
        }
        Ok(cases)
    }

    /// Each sample of an input, in the form in which a page shows it.
    fn shown(&self, input: usize, parts: &Parts, options: &ReportOptions) -> Result<Vec<Input>> {
        let (node, tensor) = (self.graph.inputs()[input], &self.inputs[input]);
        let (positions, names) = (parts.positions(), &options.names);
        ensure!(
            names.is_empty()
                || names.len() == positions
                || options.prompt.is_some() && names.len() > positions,
            Argument,
            "name_count is {}, but the input has {positions} positions",
            names.len()
        );
        let names =
            || names.iter().take(positions).map(|&name| name.to_owned()).collect::<Vec<_>>();
        let is_tokens =
            tensor.rank() == 2 && !self.graph.holds_floats(node) && !self.graph.holds_bytes(node);
        let one = |row: usize| {
            let sample = tensor.at(row);
            Ok(match parts.channels {
                Some(axis) if tensor.rank() == 4 => {
                    let planes = (1..axis).rev().fold(sample, |view, at| view.swapped(at - 1, at));
                    let [channels, height, width] = [0, 1, 2].map(|axis| planes.shape()[axis]);
                    let values =
                        self.read(&planes)?.into_iter().map(|value| value as f32).collect();
                    Input::Picture { shape: [channels, height, width], values }
                }
                _ if !is_tokens => {
                    let values =
                        if parts.channels.is_none() { self.read(&sample)? } else { Vec::new() };
                    Input::Features { names: names(), values }
                }
                _ if !options.names.is_empty() => Input::Tokens(names()),
                _ => {
                    let ids: Vec<_> = self.read(&sample)?.into_iter().map(|id| id as i32).collect();
                    Input::Tokens(match options.tokenizer {
                        Some(tokenizer) => pieces(tokenizer, &ids)?,
                        None => ids.iter().map(|id| format!("{id} ")).collect(),
                    })
                }
            })
        };
        (0..self.rows).map(one).collect()
    }
}

fn drop_padding<T>(values: &mut Vec<T>, padding: &[bool]) {
    let mut padding = padding.iter();
    values.retain(|_| padding.next() != Some(&true));
}

/// The text that each token adds. A character of several tokens goes to the last of them.
fn pieces(tokenizer: &Tokenizer, ids: &[i32]) -> Result<Vec<String>> {
    // A decoder needs the token before to know of spaces. The tokens from `start` to `settled` are that context.
    let (mut start, mut settled, mut all) = (0, 0, Vec::new());
    for end in 1..=ids.len() {
        let [before, after] = [settled, end].map(|end| tokenizer.decode(&ids[start..end], true));
        let (before, after) = (before?, after?);
        const LONGEST_CHARACTER: usize = 4;
        if after.ends_with(char::REPLACEMENT_CHARACTER)
            && end < ids.len()
            && end - settled < LONGEST_CHARACTER
        {
            all.push(String::new());
            continue;
        }
        let shared = after.chars().zip(before.chars()).take_while(|(a, b)| a == b).count();
        all.push(after.chars().skip(shared).collect());
        (start, settled) = (settled, end);
    }
    Ok(all)
}

/// The method, its settings, and how it was chosen.
fn caption(sample: &Explanation, asked: Method) -> String {
    let Recipe { method, gammas: [gamma, dense_gamma], feature_map } = sample.recipe;
    let settings = match (method, feature_map) {
        (Method::CpLrpGamma, _) => {
            format!(" {gamma} in convolutions and {dense_gamma} in dense layers")
        }
        (_, Some(node)) => format!(" at node {node}"),
        _ => String::new(),
    };
    let origin = match asked {
        Method::Auto => " (the default)",
        Method::MostFaithful => " (the most faithful of a search)",
        _ => "",
    };
    format!("{method}{settings}{origin}")
}
