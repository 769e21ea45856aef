//! How sentence-transformers turns the hidden states of a text into one vector.

use serde_json::Value;

use super::encoder::positions;
use super::head::{Mode, SentencePooling};
use super::layer::number;
use super::{Config, activate};
use crate::base::{Dtype, Result, ensure, error};
use crate::graph::ops::*;
use crate::graph::{Graph, NodeId};
use crate::ops::elementwise::{BinaryOp, CompareOp, UnaryOp};
use crate::ops::reduce::ReduceOp;

/// Each with its name and the flag of older folders, in the order in which flags join their results.
const MODES: [(Mode, &str, &str); 5] = [
    (Mode::First, "cls", "pooling_mode_cls_token"),
    (Mode::Max, "max", "pooling_mode_max_tokens"),
    (Mode::Mean, "mean", "pooling_mode_mean_tokens"),
    (Mode::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Mode::Last, "lasttoken", "pooling_mode_lasttoken"),
];

impl SentencePooling {
    /// From the options of the Pooling module, and those of config_sentence_transformers.json.
    pub fn read(mut config: Config, mut general: Config, normalizes: bool) -> Result<Self> {
        let mut names = match config.peek("pooling_mode").is_some_and(|mode| mode.is_array()) {
            true => config.texts("pooling_mode")?,
            false => Vec::from_iter(config.text("pooling_mode")?),
        };
        let is_named = !names.is_empty();
        for (_, name, flag) in MODES {
            if config.flag(flag, false)? && !is_named {
                names.push(name.to_owned());
            }
        }
        config.refuse(|name| name.starts_with("pooling_mode"))?;
        let mut modes = [None; MODES.len()];
        ensure!(
            (1..=modes.len()).contains(&names.len()),
            Format,
            "there are {} pooling modes, expected 1 to {}",
            names.len(),
            modes.len()
        );
        for (slot, name) in modes.iter_mut().zip(&names) {
            let known = MODES.iter().find(|(_, known, _)| known == name).ok_or_else(|| {
                error!(Unsupported, "pooling_mode is {name:?}, which is not implemented")
            })?;
            *slot = Some(known.0);
        }
        // The model cannot tell where a prompt ends. Only the last token is pooled alike either way.
        let mut prompts = general.peek("prompts").and_then(Value::as_object).into_iter().flatten();
        if !config.flag("include_prompt", true)?
            && names != ["lasttoken"]
            && prompts.any(|(_, prompt)| prompt != "")
        {
            return Err(config.not_implemented("include_prompt", false));
        }
        Ok(Self { modes, normalizes, kept: general.size("truncate_dim", 0)? })
    }

    /// The name of the mode, if there is only one and the whole embedding is kept.
    pub fn only_mode(&self) -> Option<&'static str> {
        let found = MODES.iter().find(|own| self.modes[..2] == [Some(own.0), None]);
        found.filter(|_| self.kept == 0).map(|own| own.1)
    }

    pub(super) fn add(&self, graph: &mut Graph, x: NodeId, mask: NodeId) -> Result<NodeId> {
        // Sums over a whole text would overflow f16.
        let dtype = graph.dtype().computed();
        let x = graph.add(Convert { x, dtype })?;
        let (mask, zero) = (graph.add(Unsqueeze { x: mask, axis: 2 })?, number(graph, 0.0)?);
        let is_present = graph.add(Comparison { op: CompareOp::Ne, a: mask, b: zero })?;
        let pooled =
            self.modes.iter().flatten().map(|&mode| pool(graph, mode, x, is_present, dtype));
        let pooled = pooled.collect::<Result<Vec<_>>>()?;
        let x = match pooled[..] {
            [only] => only,
            _ => graph.add(Concat { inputs: pooled, axis: 1 })?,
        };
        // sentence-transformers does not normalize again after cutting.
        let x = if self.normalizes { normalize(graph, x)? } else { x };
        if self.kept == 0 { Ok(x) } else { positions(graph, x, 0, self.kept as i64) }
    }
}

fn normalize(graph: &mut Graph, x: NodeId) -> Result<NodeId> {
    let squares = activate(graph, x, UnaryOp::Square)?;
    let sum = graph.add(Reduction { keeps_axes: true, ..over_axis_1(ReduceOp::Sum, squares) })?;
    let sum = at_least(graph, sum, 1e-24)?;
    let b = activate(graph, sum, UnaryOp::Sqrt)?;
    graph.add(Arithmetic { op: BinaryOp::Div, a: x, b, broadcasts: true })
}

fn pool(
    graph: &mut Graph,
    mode: Mode,
    x: NodeId,
    is_present: NodeId,
    dtype: Dtype,
) -> Result<NodeId> {
    let (op, padding) =
        if mode == Mode::Max { (ReduceOp::Max, -1e9) } else { (ReduceOp::Sum, 0.0) };
    let (ones, mut condition) = (graph.add(Convert { x: is_present, dtype })?, is_present);
    if matches!(mode, Mode::First | Mode::Last) {
        // The padding may be on either side, so the tokens are counted from that end.
        let counts = graph.add(CumulativeSum { x: ones, axis: 1, reverse: mode == Mode::Last })?;
        let (a, b) = (graph.add(Arithmetic::product(counts, ones))?, number(graph, 1.0)?);
        condition = graph.add(Comparison { op: CompareOp::Eq, a, b })?;
    }
    let b = number(graph, padding)?;
    let x = graph.add(Choice { condition, a: x, b })?;
    let a = graph.add(over_axis_1(op, x))?;
    if !matches!(mode, Mode::Mean | Mode::RootMean) {
        return Ok(a);
    }
    let length = graph.add(over_axis_1(ReduceOp::Sum, ones))?;
    let length = at_least(graph, length, 1.0)?;
    let root = if matches!(mode, Mode::Mean) { UnaryOp::Identity } else { UnaryOp::Sqrt };
    let b = activate(graph, length, root)?;
    graph.add(Arithmetic { op: BinaryOp::Div, a, b, broadcasts: true })
}

fn over_axis_1(op: ReduceOp, x: NodeId) -> Reduction {
    Reduction { op, x, axes: vec![1], keeps_axes: false }
}

fn at_least(graph: &mut Graph, x: NodeId, least: f64) -> Result<NodeId> {
    graph.add(Activation { x, function: Function::Clip(least, f64::INFINITY) })
}
