//! Writes the layers on sequences of (batch, length, channels).

use std::f64::consts::TAU;

use super::Layer;
use super::writer::{Value, graph_attribute, int, ints, text, texts};
use crate::base::{Dtype, Result};
use crate::graph::stored::{Heads, Kind, Recurrence, ScanKind};
use crate::onnx::ops::recurrent::gate_order;
use crate::ops::recurrent::Cell;
use crate::ops::rope::{Pairing, Rotation};

/// What is added to the score of a key that is hidden.
const HIDDEN: f64 = f32::MIN as f64;

impl Layer<'_> {
    pub(super) fn sequence_layer(&self, kind: Kind) -> Result<Value> {
        let w = self.writer;
        Ok(match kind {
            Kind::Embedding { .. } => {
                let tokens = self.raw(0).cast(w, Dtype::I64);
                let y = w.op("Gather", [self.at(1), tokens]);
                self.optional(2).map_or(y, |table| {
                    w.op("Add", [y, w.op("Gather", [table, w.positions(tokens, 1)])])
                })
            }
            Kind::Rope { heads, rotation } => self.rope(heads, rotation),
            Kind::Attention(settings) => self.attention(settings),
            Kind::Recurrent(Recurrence::Cells { cell, reverse, ragged }) => {
                self.cells(cell, reverse, ragged, false)
            }
            Kind::Recurrent(Recurrence::Resumed { cell, reverse, ragged }) => {
                self.cells(cell, reverse, ragged, true)
            }
            Kind::Recurrent(Recurrence::LastStep { bidirectional, ragged }) => {
                self.last_step(bidirectional, ragged)
            }
            Kind::Recurrent(Recurrence::Retention { decays }) => self.retention(&decays),
            Kind::Scan { scan: ScanKind::CausalConv } => {
                let (x, kernel) =
                    (w.transpose(self.at(0), [0, 2, 1]), self.shape(1).width().usual());
                let attributes =
                    vec![int("group", self.shape(1)[0].usual()), ints("pads", [kernel - 1, 0])];
                w.transpose(
                    w.with("Conv", [Some(x), Some(self.at(1)), self.optional(2)], attributes),
                    [0, 2, 1],
                )
            }
            Kind::Scan { scan: ScanKind::TokenShift } => {
                let earlier =
                    w.slice(w.listed("Pad", self.at(0), &[0, 1, 0, 0, 0, 0]), 1, [0, -1, 1]);
                w.op(
                    "Add",
                    [earlier, w.op("Mul", [self.at(1), w.op("Sub", [self.at(0), earlier])])],
                )
            }
            Kind::Scan { scan: ScanKind::Mamba } => self.mamba(),
            Kind::Scan { scan: ScanKind::Rwkv } => self.rwkv(),
            _ => return Err(self.refusal()),
        })
    }

    /// As (batch, heads, length, channels).
    fn in_heads(&self, x: Value, heads: usize, channels: usize) -> Value {
        let w = self.writer;
        w.transpose(w.listed("Reshape", x, &[0, 0, heads as i64, channels as i64]), [0, 2, 1, 3])
    }

    fn merged(&self, y: Value) -> Value {
        let (w, width) = (self.writer, self.graph.nodes()[self.id].result.shape.width().usual());
        w.listed("Reshape", w.transpose(y, [0, 2, 1, 3]), &[0, 0, width as i64])
    }

    fn rope(&self, heads: usize, rotation: Rotation) -> Value {
        let (w, channels) = (self.writer, self.shape(0).width().usual() / heads);
        let (x, turned) = (self.in_heads(self.at(0), heads, channels), rotation.turned(channels));
        let speeds = w.numbers(
            Dtype::F64,
            [turned / 2],
            (0..turned / 2).map(|pair| TAU * rotation.turns(pair, channels)),
        );
        let angles = w.op(
            "Mul",
            [w.listed("Unsqueeze", w.positions(x, 2).cast(w, Dtype::F64), &[1]), speeds],
        );
        // Whole turns are taken out in f64, since few runtimes have a cosine of that type.
        let angles = w
            .op("Sub", [angles, w.by("Mul", w.op("Floor", [w.by("Div", angles, TAU)]), TAU)])
            .cast(w, x.dtype);
        let [cos, sin] = ["Cos", "Sin"].map(|op| w.op(op, [angles]));
        let (end, half) = (turned as i64, turned as i64 / 2);
        let (spans, axis) = match rotation.pairing {
            Pairing::Halves => ([[0, half, 1], [half, end, 1]], 3),
            Pairing::Neighbours => ([[0, end, 2], [1, end, 2]], 4),
        };
        let [a, b] = spans.map(|span| w.slice(x, 3, span));
        let mix = |op, first, second| {
            w.listed(
                "Unsqueeze",
                w.op(op, [w.op("Mul", [a, first]), w.op("Mul", [b, second])]),
                &[axis],
            )
        };
        let y = w.listed(
            "Reshape",
            w.concat(&[mix("Sub", cos, sin), mix("Add", sin, cos)], axis),
            &[0, 0, 0, end],
        );
        self.merged(if turned == channels {
            y
        } else {
            w.concat(&[y, w.part(x, 3, turned..channels)], 3)
        })
    }

    fn attention(
        &self,
        Heads { heads, key_heads, causal, window, masked, scale, .. }: Heads,
    ) -> Value {
        let (w, channels) =
            (self.writer, self.graph.nodes()[self.id].result.shape.width().usual() / heads);
        let ends = [0, heads, heads + key_heads, heads + 2 * key_heads];
        let [q, k, v] = [0, 1, 2].map(|which| {
            let (own, is_packed) = (ends[which + 1] - ends[which], self.count() < 3);
            let x = if is_packed {
                w.part(self.at(0), 2, ends[which] * channels..ends[which + 1] * channels)
            } else {
                self.at(which)
            };
            let x = self.in_heads(x, own, channels);
            if own == heads {
                return x;
            }
            let copies =
                w.listed("Expand", w.listed("Unsqueeze", x, &[2]), &[(heads / own) as i64, 1, 1]);
            w.op("Reshape", [copies, w.concat(&[w.list(&[0, heads as i64]), w.sizes(x, 2..4)], 0)])
        });
        let scale = if scale == 0.0 { (channels as f64).powf(-0.5) } else { scale };
        let mut scores = w.by("Mul", w.op("MatMul", [q, w.transpose(k, [0, 1, 3, 2])]), scale);
        let mut shown = Vec::new();
        if causal {
            let lead = w.op("Sub", [w.sizes(k, 2..3), w.sizes(q, 2..3)]);
            let (key, query) = (
                w.positions(k, 2),
                w.op("Add", [w.listed("Unsqueeze", w.positions(q, 2), &[1]), lead]),
            );
            shown.push(w.test("LessOrEqual", key, query));
            shown.extend(
                (window > 0).then(|| w.test("Greater", key, w.by("Sub", query, window as f64))),
            );
        }
        shown.extend(masked.then(|| {
            w.listed("Unsqueeze", self.raw(self.count() - 1).cast(w, Dtype::Bool), &[1, 2])
        }));
        let shown = shown.into_iter().reduce(|a, b| w.op("And", [a, b]));
        if let Some(shown) = shown {
            scores = w.op(
                "Add",
                [scores, w.choose(shown, w.scalar(q.dtype, 0.0), w.scalar(q.dtype, HIDDEN))],
            );
        }
        let mut y = w.op("MatMul", [w.with("Softmax", [scores], vec![int("axis", 3)]), v]);
        // A query that sees no key gets zeros.
        if let Some(shown) = shown
            .filter(|_| masked || self.count() >= 3 && !self.shape(0)[1].equals(&self.shape(1)[1]))
        {
            y = w.op("Mul", [y, w.reduce("ReduceMax", shown.cast(w, y.dtype), -1)]);
        }
        self.merged(y)
    }

    fn cells(&self, cell: Cell, reverse: bool, ragged: bool, has_states: bool) -> Value {
        let (w, first) = (self.writer, usize::from(has_states));
        let (hidden, floats) =
            (self.shape(first + 2).width().usual(), self.count() - usize::from(ragged));
        let reordered = |operand: usize| {
            let gate =
                |position| gate_order(cell).iter().position(|&own| own == position).unwrap_or(0);
            let gates = (0..cell.gates())
                .map(gate)
                .map(|own| w.part(self.at(first + operand), 0, own * hidden..(own + 1) * hidden));
            w.listed("Unsqueeze", w.concat(&gates.collect::<Vec<_>>(), 0), &[0])
        };
        let swapped = |x| w.transpose(x, [1, 0, 2]);
        let state = |which: usize| {
            (has_states && which < cell.states())
                .then(|| swapped(w.part(self.at(0), 1, which..which + 1)))
        };
        let inputs = [
            Some(swapped(self.at(first))),
            Some(reordered(1)),
            Some(reordered(2)),
            (floats > first + 3).then(|| w.concat(&[reordered(3), reordered(4)], 1)),
            ragged.then(|| self.raw(floats).cast(w, Dtype::I32)),
            state(0),
            state(1),
        ];
        let mut attributes = vec![
            int("hidden_size", hidden),
            text("direction", if reverse { "reverse" } else { "forward" }),
        ];
        let (op, setting) = match cell {
            Cell::Lstm => ("LSTM", None),
            Cell::Gru => ("GRU", Some(int("linear_before_reset", 1))),
            Cell::RnnTanh => ("RNN", Some(texts("activations", "Tanh"))),
            Cell::RnnRelu => ("RNN", Some(texts("activations", "Relu"))),
        };
        attributes.extend(setting);
        let mut outputs =
            w.node(op, &inputs, attributes, &vec![self.dtype(); 1 + first * cell.states()]);
        outputs[0] = w.listed("Squeeze", outputs[0], &[1]);
        swapped(w.concat(&outputs, 0))
    }

    fn last_step(&self, bidirectional: bool, ragged: bool) -> Value {
        let (w, x, width) = (self.writer, self.at(0), self.shape(0).width().usual());
        let lengths = ragged.then(|| w.listed("Unsqueeze", self.raw(1).cast(w, Dtype::I64), &[1]));
        let mut y = match lengths {
            Some(lengths) => {
                w.with("GatherND", [x, w.by("Sub", lengths, 1.0)], vec![int("batch_dims", 1)])
            }
            None => w.select(x, 1, -1),
        };
        if bidirectional {
            y = w.concat(
                &[w.part(y, 1, 0..width / 2), w.part(w.select(x, 1, 0), 1, width / 2..width)],
                1,
            );
        }
        lengths.map_or(y, |lengths| w.choose(lengths, y, w.scalar(y.dtype, 0.0)))
    }

    fn retention(&self, decays: &[f64]) -> Value {
        let (w, heads) = (self.writer, decays.len());
        let [q, k, v] = [0, 1, 2]
            .map(|own| self.in_heads(self.at(own), heads, self.shape(own).width().usual() / heads));
        let steps = w.positions(q, 2).cast(w, q.dtype);
        let distances = w.op("Abs", [w.op("Sub", [w.listed("Unsqueeze", steps, &[1]), steps])]);
        let factors =
            w.op("Pow", [w.numbers(q.dtype, [heads, 1, 1], decays.iter().copied()), distances]);
        let scores = w.op(
            "Mul",
            [
                w.op("MatMul", [q, w.transpose(k, [0, 1, 3, 2])]),
                w.with("Trilu", [factors], vec![int("upper", 0)]),
            ],
        );
        w.transpose(w.op("MatMul", [scores, v]), [0, 2, 1, 3])
    }

    /// Runs `step` along the length. It gets the states and a step of each sequence, and returns the
    /// next states and that step's result.
    fn scan<const S: usize, const N: usize>(
        &self,
        states: [Value; S],
        sequences: [Value; N],
        step: impl Fn([Value; S], [Value; N]) -> ([Value; S], Value),
    ) -> Value {
        let (w, new) = (self.writer, |like: Value| self.writer.new_value("step", like.dtype));
        let (outer, earlier, now) = (w.take_nodes(), states.map(new), sequences.map(new));
        let (next, y) = step(earlier, now);
        let body =
            w.close_subgraph(outer, &[&earlier[..], &now].concat(), &[&next[..], &[y]].concat());
        let attributes = vec![
            graph_attribute("body", body),
            int("num_scan_inputs", N),
            ints("scan_input_axes", [1; N]),
            ints("scan_output_axes", [1]),
        ];
        let inputs: Vec<_> = states.into_iter().chain(sequences).map(Some).collect();
        w.node("Scan", &inputs, attributes, &vec![self.dtype(); S + 1])[S]
    }

    /// A state of one number, for each sample and each element of `like`.
    fn filled(&self, number: f64, like: usize) -> Value {
        let (w, rank) = (self.writer, self.shape(like).len());
        let shape = w.concat(&[w.sizes(self.at(0), 0..1), w.sizes(self.at(like), 0..rank)], 0);
        w.op("Expand", [w.scalar(self.dtype(), number), shape])
    }

    fn mamba(&self) -> Value {
        let (w, [x, z, log_a, b, c, d]) = (self.writer, [0, 1, 2, 3, 4, 5].map(|own| self.at(own)));
        let (a, delta) = (w.op("Neg", [w.op("Exp", [log_a])]), w.op("Softplus", [z]));
        let y = self.scan(
            [self.filled(0.0, 2)],
            [delta, w.op("Mul", [delta, x]), b, c],
            |[h], steps| {
                let [delta, input, b, c] = [(0, 2), (1, 2), (2, 1), (3, 2)]
                    .map(|(own, axis)| w.listed("Unsqueeze", steps[own], &[axis]));
                let kept = w.op("Mul", [w.op("Exp", [w.op("Mul", [delta, a])]), h]);
                let h = w.op("Add", [kept, w.op("Mul", [input, b])]);
                ([h], w.listed("Squeeze", w.op("MatMul", [h, c]), &[2]))
            },
        );
        w.op("Add", [y, w.op("Mul", [d, x])])
    }

    /// Both sums are kept relative to a running maximum of their exponents.
    fn rwkv(&self) -> Value {
        let (w, [r, k, v, log_w, u]) = (self.writer, [0, 1, 2, 3, 4].map(|own| self.at(own)));
        let decay = w.op("Exp", [log_w]);
        let y = self.scan(
            [0.0, 0.0, HIDDEN].map(|own| self.filled(own, 4)),
            [k, v],
            |[a, b, most], [k, v]| {
                let extended = |old: Value, new: Value| {
                    let most = w.op("Max", [old, new]);
                    let [old, new] = [old, new].map(|own| w.op("Exp", [w.op("Sub", [own, most])]));
                    [
                        w.op("Add", [w.op("Mul", [old, a]), w.op("Mul", [new, v])]),
                        w.op("Add", [w.op("Mul", [old, b]), new]),
                        most,
                    ]
                };
                let [above, below, _] = extended(most, w.op("Add", [u, k]));
                (extended(w.op("Sub", [most, decay]), k), w.op("Div", [above, below]))
            },
        );
        w.op("Mul", [w.op("Sigmoid", [r]), y])
    }
}
