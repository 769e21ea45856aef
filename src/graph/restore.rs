//! Turns a graph's nodes into their stored form, and back.

use std::sync::Arc;

use super::operator::Operator;
use super::ops::*;
use super::stored::*;
use super::{Graph, NodeId};
use crate::base::{Context, Dims, Dtype, Result, ensure, error};

/// Reads the bytes of the constant of that node, dtype and shape.
type ReadConstant<'a> = &'a dyn Fn(NodeId, Dtype, Dims) -> Result<Vec<u8>>;

impl Graph {
    pub fn stored_nodes(&self) -> Vec<Node> {
        let store =
            |node: &super::Node| Node { kind: node.operator.stored(), inputs: node.inputs.clone() };
        self.nodes.iter().map(store).collect()
    }

    /// Checks every node as its builder did, so a file cannot hold a graph that a program could not build.
    pub fn add_stored(&mut self, nodes: Vec<Node>, constants: ReadConstant) -> Result {
        for node in nodes {
            let operator = operator_of(self, node, constants)
                .within(format_args!("node {}", self.nodes.len()))?;
            self.add_shared(operator)?;
        }
        Ok(())
    }
}

fn with_nodes(mut shape: Vec<Size>, nodes: &[NodeId]) -> Result<Vec<Size>> {
    let expected = shape.iter().filter(|size| matches!(size, Size::Calculated(_))).count();
    ensure!(nodes.len() == expected, Argument, "this node takes {} inputs", expected + 1);
    let calculated = shape.iter_mut().filter(|size| matches!(size, Size::Calculated(_)));
    calculated.zip(nodes).for_each(|(size, &node)| *size = Size::Calculated(node));
    Ok(shape)
}

fn operator_of(
    graph: &Graph,
    Node { kind, inputs }: Node,
    constants: ReadConstant,
) -> Result<Arc<dyn Operator>> {
    let has_integers = matches!(
        kind,
        Kind::Attention(Heads { masked: true, .. })
            | Kind::Recurrent(
                Recurrence::Cells { ragged: true, .. }
                    | Recurrence::Resumed { ragged: true, .. }
                    | Recurrence::LastStep { ragged: true, .. }
            )
    );
    let (rest, integers) = inputs.split_at(inputs.len().saturating_sub(has_integers.into()));
    let integers = integers.first().copied();
    // The optional operand after the required ones.
    let third = inputs.get(2).copied();
    let conv =
        |extent, groups| Conv { x: inputs[0], weight: inputs[1], bias: third, extent, groups };
    let activation = |function| Activation { x: inputs[0], function };

    Ok(match (kind, rest) {
        (Kind::Input { shape }, []) => Arc::new(Input::samples(graph, shape)?),
        (Kind::Images { channels, height, width }, []) => {
            Arc::new(Input::images(graph, [channels, height, width])?)
        }
        (Kind::Sequences { channels }, []) => Arc::new(Input::sequences(graph, channels)),
        (Kind::Tokens { max_length }, []) => Arc::new(Input::tokens(graph, max_length)),
        (Kind::Lengths, []) => Arc::new(Input::lengths()),
        (Kind::TypedInput { name, dtype, shape, max_length, channels_first }, []) => {
            Arc::new(Input { name, dtype, shape, max_length, channels_first })
        }
        (Kind::Parameter { name, shape, mean, deviation, ramp }, []) => Arc::new(Weight {
            name,
            shape,
            start: ramp.map_or(Start::Normal(mean, deviation), Start::Ramp),
        }),
        (Kind::Statistic { name, channels, start }, []) => {
            Arc::new(Weight { name, shape: [channels].into(), start: Start::Statistic(start) })
        }
        (Kind::Constant { dtype, shape }, []) => {
            Arc::new(Constant { dtype, shape, bytes: constants(graph.nodes.len(), dtype, shape)? })
        }

        (Kind::Flatten, &[x]) => Arc::new(Reshape::flatten(x)),
        (Kind::Recurrent(Recurrence::MergeHeads), &[x]) => Arc::new(Reshape::merge_heads(x)),
        (Kind::Reshape { shape }, &[x, ref sizes @ ..]) => {
            Arc::new(Reshape { x, shape: with_nodes(shape, sizes)? })
        }
        (Kind::Expand { shape }, &[x, ref sizes @ ..]) => {
            Arc::new(Expand { x, shape: with_nodes(shape, sizes)? })
        }
        (Kind::Calculation { rule }, _) => Arc::new(Calculation { rule, inputs: rest.to_vec() }),
        (Kind::Crop { axis }, &[x, start, end, step]) => {
            Arc::new(Crop { x, axis, bounds: [start, end, step] })
        }
        (Kind::Extend { axis, mode, value }, &[x, before, after]) => {
            Arc::new(Extend { x, axis, amounts: [before, after], mode, value: value.0 })
        }
        (Kind::Arange, &[count]) => Arc::new(Arange { count }),
        (Kind::Branch, &[condition, a, b]) => Arc::new(Branch { condition, values: [a, b] }),
        (Kind::Round { rounding, is_straight_through }, &[x]) => {
            Arc::new(Round { x, rounding, is_straight_through })
        }
        (Kind::CumulativeSum { axis, reverse }, &[x]) => {
            Arc::new(CumulativeSum { x, axis, reverse })
        }
        (Kind::TopIndices { axis }, &[x, k]) => Arc::new(TopIndices { x, k, axis }),
        (Kind::ScatterSum, &[rows, indices, count]) => {
            Arc::new(ScatterSum { rows, indices, count })
        }
        (Kind::Sample { axis, sampling }, &[x, size, scale]) => {
            Arc::new(Sample { x, axis, size, scale, sampling })
        }
        (Kind::Unsqueeze { axis }, &[x]) => Arc::new(Unsqueeze { x, axis }),
        (Kind::Transpose { axes }, &[x]) => Arc::new(Transpose { x, axes }),
        (Kind::Channels { first, count }, &[x]) => Arc::new(Slice::channels(x, first, count)),
        (Kind::Slice { axis, start, end, step }, &[x]) => {
            Arc::new(Slice { x, axis, start, end, step })
        }
        (Kind::Select { axis, index }, &[x]) => Arc::new(Select { x, axis, index }),
        (Kind::Recurrent(Recurrence::Join), [_, _]) => {
            Arc::new(Concat { inputs: rest.to_vec(), axis: 2 })
        }
        (Kind::Concat { axis }, _) => Arc::new(Concat { inputs: rest.to_vec(), axis }),
        (Kind::Pad { pads, mode, value }, &[x]) => Arc::new(Pad { x, pads, mode, value: value.0 }),
        (Kind::Gather { axis }, &[x, indices]) => Arc::new(Gather { x, indices, axis }),
        (Kind::Cast { dtype }, &[x]) => Arc::new(Convert { x, dtype }),

        (Kind::Add, &[a, b]) => Arc::new(Arithmetic::sum(a, b)),
        (Kind::Multiply, &[a, b]) => Arc::new(Arithmetic::product(a, b)),
        (Kind::Binary { op }, &[a, b]) => Arc::new(Arithmetic { op, a, b, broadcasts: true }),
        (Kind::Compare { op }, &[a, b]) => Arc::new(Comparison { op, a, b }),
        (Kind::Where, &[condition, a, b]) => Arc::new(Choice { condition, a, b }),
        (Kind::Matmul, &[a, b]) => Arc::new(Matmul { a, b }),
        (Kind::Reduce { op, axes, keeps_axes }, &[x]) => {
            Arc::new(Reduction { op, x, axes, keeps_axes })
        }
        (Kind::Unary { op }, [_]) => Arc::new(activation(Function::Unary(op))),
        (Kind::LeakyRelu { slope }, [_]) => Arc::new(activation(Function::LeakyRelu(slope))),
        (Kind::Elu { alpha }, [_]) => Arc::new(activation(Function::Elu(alpha))),
        (Kind::Clip { low, high }, [_]) => Arc::new(activation(Function::Clip(low.0, high.0))),
        (Kind::Softmax { axis }, &[x]) => Arc::new(Softmax { x, axis }),
        (Kind::LogSoftmax { axis }, &[x]) => Arc::new(LogSoftmax { x, axis }),
        (Kind::LogSumExp, &[x]) => Arc::new(LogSumExp { x }),
        (Kind::Dropout { rate }, &[x]) => Arc::new(Dropout { x, rate }),

        (Kind::Linear, &[x, weight] | &[x, weight, _]) => {
            Arc::new(Linear { x, weight, bias: third })
        }
        (Kind::LayerNorm { eps, axis }, &[x, weight] | &[x, weight, _]) => Arc::new(Norm {
            x,
            weight,
            bias: third,
            settings: NormSettings { centred: true, eps, axis },
        }),
        (Kind::RmsNorm { eps }, &[x, weight]) => {
            Arc::new(Norm { x, weight, bias: None, settings: NormSettings::rms(eps) })
        }
        (Kind::Conv { window, groups }, [_, _] | [_, _, _]) => {
            Arc::new(conv(Sliding::Plane(window), groups))
        }
        (Kind::Conv1d { slide, groups }, [_, _] | [_, _, _]) => {
            Arc::new(conv(Sliding::Line(slide), groups))
        }
        (
            Kind::ConvTransposed { window, output_padding, groups },
            &[x, weight] | &[x, weight, _],
        ) => Arc::new(ConvTransposed { x, weight, bias: third, window, output_padding, groups }),
        (Kind::Pool(pooling), &[x]) => Arc::new(Pool { x, pooling }),
        (Kind::Resize { size, interpolation, aligns_corners }, &[x] | &[x, _]) => {
            Arc::new(Resize {
                x,
                like: inputs.get(1).copied(),
                size,
                interpolation,
                aligns_corners,
            })
        }
        (Kind::BatchNorm { eps, momentum }, &[x, weight, bias, running_mean, running_variance]) => {
            Arc::new(ChannelNorm {
                x,
                weight,
                bias,
                eps,
                over: Over::Batch { running_mean, running_variance, momentum },
            })
        }
        (Kind::GroupNorm { groups, eps }, &[x, weight, bias]) => {
            Arc::new(ChannelNorm { x, weight, bias, eps, over: Over::Groups(groups) })
        }

        (Kind::Embedding { padding }, &[tokens, table] | &[tokens, table, _]) => {
            Arc::new(Embedding { tokens, table, positions: third, padding })
        }
        (Kind::Swiglu, &[gate, up]) => Arc::new(Swiglu { gate, up }),
        (Kind::Rope { heads, rotation }, &[x]) => Arc::new(Rope { x, heads, rotation }),
        (
            Kind::Attention(Heads { heads, key_heads, causal, window, scale, dropout, .. }),
            &[q] | &[q, _, _],
        ) => Arc::new(Attention {
            q,
            keys_and_values: rest[1..].try_into().ok(),
            key_mask: integers,
            settings: AttentionSettings { heads, key_heads, causal, window, scale, dropout },
        }),
        (
            Kind::Recurrent(Recurrence::Cells { cell, reverse, .. }),
            &[x, weight_ih, weight_hh] | &[x, weight_ih, weight_hh, _, _],
        ) => {
            let (biases, lengths) = (rest[3..].try_into().ok(), integers);
            Arc::new(Cells {
                initial: None,
                x,
                weight_ih,
                weight_hh,
                biases,
                lengths,
                cell,
                reverse,
            })
        }
        (
            Kind::Recurrent(Recurrence::Resumed { cell, reverse, .. }),
            &[initial, x, weight_ih, weight_hh] | &[initial, x, weight_ih, weight_hh, _, _],
        ) => {
            let (initial, biases, lengths) = (Some(initial), rest[4..].try_into().ok(), integers);
            Arc::new(Cells { initial, x, weight_ih, weight_hh, biases, lengths, cell, reverse })
        }
        (Kind::Recurrent(Recurrence::LastStep { bidirectional, .. }), &[x]) => {
            Arc::new(LastStep { x, lengths: integers, bidirectional })
        }
        (Kind::Recurrent(Recurrence::Retention { decays }), &[q, k, v]) => {
            Arc::new(Retention { q, k, v, decays })
        }
        (Kind::Scan { scan: ScanKind::CausalConv }, &[x, weight] | &[x, weight, _]) => {
            Arc::new(Scan::CausalConv { x, weight, bias: third })
        }
        (Kind::Scan { scan: ScanKind::TokenShift }, &[x, mix]) => {
            Arc::new(Scan::TokenShift { x, mix })
        }
        (Kind::Scan { scan: ScanKind::Mamba }, &[x, z, log_a, b, c, d]) => {
            Arc::new(Scan::Mamba { x, z, log_a, b, c, d })
        }
        (Kind::Scan { scan: ScanKind::Rwkv }, &[r, k, v, log_w, u]) => {
            Arc::new(Scan::Rwkv { r, k, v, log_w, u })
        }
        (Kind::Fuzzy(Fuzzy::Logic(formula)), &[a] | &[a, _]) => {
            Arc::new(Logic { formula, a, b: inputs.get(1).copied() })
        }
        (Kind::Fuzzy(Fuzzy::PowerMean { axis, p }), &[x]) => Arc::new(PowerMean { x, axis, p }),
        (Kind::Custom { op }, _) => Arc::new(Custom::find(graph, &op, rest.to_vec())?),
        _ => {
            return Err(error!(
                Argument,
                "this kind of node does not take {} inputs",
                inputs.len()
            ));
        }
    })
}
