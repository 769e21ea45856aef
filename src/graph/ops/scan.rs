//! The scans of Mamba and RWKV. Their parameters have the shapes and meanings that transformers gives them.

use super::prelude::*;
use crate::base::Named;
use crate::graph::program::Emitter;
use crate::graph::stored::ScanKind;
use crate::ops::scan::*;

#[derive(Clone, Copy)]
pub enum Scan {
    /// The weight is (channels, 1, kernel).
    CausalConv {
        x: NodeId,
        weight: NodeId,
        bias: Option<NodeId>,
    },
    /// The mix is (1, 1, channels).
    TokenShift {
        x: NodeId,
        mix: NodeId,
    },
    /// `log_a` is `ln(-a)`.
    Mamba {
        x: NodeId,
        z: NodeId,
        log_a: NodeId,
        b: NodeId,
        c: NodeId,
        d: NodeId,
    },
    Rwkv {
        r: NodeId,
        k: NodeId,
        v: NodeId,
        log_w: NodeId,
        u: NodeId,
    },
}

impl Scan {
    fn kind(&self) -> ScanKind {
        match self {
            Self::CausalConv { .. } => ScanKind::CausalConv,
            Self::TokenShift { .. } => ScanKind::TokenShift,
            Self::Mamba { .. } => ScanKind::Mamba,
            Self::Rwkv { .. } => ScanKind::Rwkv,
        }
    }
}

/// Whether the operand is a sequence, and not a parameter.
fn is_sequence(operand: Operand) -> bool {
    matches!(operand.name, "the input" | "z" | "b" | "c" | "r" | "k" | "v")
}

impl Operator for Scan {
    fn name(&self) -> &'static str {
        self.kind().name()
    }

    fn operands(&self) -> Vec<Operand> {
        match *self {
            Self::CausalConv { x, weight, bias } => {
                operands!["the input": x, "the weight": weight, "the bias": bias]
            }
            Self::TokenShift { x, mix } => operands!["the input": x, "the mix": mix],
            Self::Mamba { x, z, log_a, b, c, d } => {
                operands!["the input": x, "z": z, "a": log_a, "b": b, "c": c, "d": d]
            }
            Self::Rwkv { r, k, v, log_w, u } => {
                operands!["r": r, "k": k, "v": v, "w": log_w, "u": u]
            }
        }
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        types.require_narrow(self.name())?;
        let first = self.operands()[0];
        let x = types.sequence(first.name, first.node)?;
        let (shape, channels) = (&x.shape, x.shape.size_of(first.name, 2)?);
        let width = |node: NodeId| types.of(node).shape.width().usual();
        match *self {
            Self::CausalConv { weight, bias, .. } => {
                check_kernel_size(width(weight))?;
                types.expect("the weight", weight, [channels, 1, width(weight)])?;
                types.expect("the bias", bias, [channels])?;
            }
            Self::TokenShift { mix, .. } => types.expect("the mix", mix, [1, 1, channels])?,
            Self::Mamba { z, log_a, b, c, d, .. } => {
                check_state_size(width(log_a))?;
                types.expect("z", z, shape)?;
                types.expect("a", log_a, [channels, width(log_a)])?;
                types.expect("b", b, shape.with_last(width(log_a)))?;
                types.expect("c", c, shape.with_last(width(log_a)))?;
                types.expect("d", d, [channels])?;
            }
            Self::Rwkv { k, v, log_w, u, .. } => {
                types.expect("k", k, shape)?;
                types.expect("v", v, shape)?;
                types.expect("w", log_w, [channels])?;
                types.expect("u", u, [channels])?;
            }
        }
        Ok(x)
    }

    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        if is_sequence(operand) { Axis::of_sequence(axis, true) } else { Axis::Mixed }
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let mut inputs = [None; 6];
        for (slot, operand) in inputs.iter_mut().zip(self.operands()) {
            let (value, dtype) = (
                lowering.value(operand.node),
                if is_sequence(operand) { lowering.dtype } else { Dtype::F32 },
            );
            let mut value =
                lowering.converted(value, dtype, Layout::packed(lowering.program.shape(value)));
            let from_logarithm: &[UnaryOp] = match operand.name {
                "a" => &[UnaryOp::Exp, UnaryOp::Neg],
                "w" => &[UnaryOp::Exp],
                _ => &[],
            };
            from_logarithm.iter().for_each(|&op| value = lowering.activate(op, value));
            *slot = Some(value);
        }
        let width = |node: NodeId| lowering.program.shape(lowering.value(node)).width();
        let state_rows = match *self {
            Self::CausalConv { weight, .. } => width(weight) - 1,
            Self::TokenShift { .. } => 1,
            Self::Mamba { log_a, .. } => width(log_a),
            Self::Rwkv { .. } => 3,
        };
        let (state, y) = (
            lowering.state([lowering.shape[0], state_rows, lowering.shape[2]])?,
            lowering.result(),
        );
        Ok(lowering.record(Scanned { kind: self.kind(), inputs, state, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Scan { scan: self.kind() }
    }
}

struct Scanned {
    kind: ScanKind,
    /// In the order of the operands, with `a` and `w` themselves.
    inputs: [Option<ValueId>; 6],
    /// With the channels last.
    state: Option<ValueId>,
    y: ValueId,
}

type Views = [Option<View>; 6];

/// Weights and mixes have a second axis of 1.
fn as_matrix(view: View) -> View {
    view.reshaped(view.shape().without(1))
}

/// A shift's output has an axis for its one mix.
fn as_filtered(kind: ScanKind, view: View) -> View {
    let shape = view.shape();
    if kind == ScanKind::TokenShift {
        view.reshaped([1, shape[0], shape[1], shape[2]].into())
    } else {
        view
    }
}

fn required<const N: usize>(views: &Views) -> [View; N] {
    std::array::from_fn(|index| views[index].expect("the scan has this operand"))
}

fn conv_inputs(kind: ScanKind, views: &Views, initial_state: Option<View>) -> ConvInputs {
    let [x, weight] = required(views);
    let taps = match kind {
        ScanKind::TokenShift => Taps::Mixes(as_matrix(weight)),
        _ => Taps::Weights { weight: as_matrix(weight), bias: views[2] },
    };
    ConvInputs { x, taps, initial_state }
}

fn mamba_inputs(views: &Views, initial_state: Option<View>) -> MambaInputs {
    let [x, z, a, b, c, d] = required(views);
    MambaInputs { x, z, a, b, c, d: Some(d), initial_state }
}

fn rwkv_inputs(views: &Views, initial_state: Option<View>) -> RwkvInputs {
    let [r, k, v, w, u] = required(views);
    RwkvInputs { r: Some(r), k, v, w, u, initial_state }
}

fn emit_backward(
    ops: &mut Emitter,
    kind: ScanKind,
    views: &Views,
    dy: View,
    gradients: Views,
) -> Result {
    let (upstream, mode) = (Upstream::gradient(as_filtered(kind, dy)), ops.mode);
    let (dfinal_state, dinitial_state) = (None, None);
    match kind {
        ScanKind::CausalConv | ScanKind::TokenShift => {
            let (inputs, [dx, dweight, dbias, ..]) = (conv_inputs(kind, views, None), gradients);
            let dweight = dweight.map(as_matrix);
            ops.push(CausalConvBackward {
                inputs,
                upstream,
                dfinal_state,
                mode,
                dx,
                dweight,
                dbias,
                dinitial_state,
            })
        }
        ScanKind::Mamba => {
            let (inputs, [dx, dz, da, db, dc, dd]) = (mamba_inputs(views, None), gradients);
            ops.push(MambaBackward {
                inputs,
                upstream,
                dfinal_state,
                mode,
                dx,
                dz,
                da,
                db,
                dc,
                dd,
                dinitial_state,
            })
        }
        ScanKind::Rwkv => {
            let (inputs, [dr, dk, dv, dw, du, _]) = (rwkv_inputs(views, None), gradients);
            ops.push(RwkvBackward {
                inputs,
                upstream,
                dfinal_state,
                mode,
                dr,
                dk,
                dv,
                dw,
                du,
                dinitial_state,
            })
        }
    }
}

impl Scanned {
    fn backward(&self, walk: &mut Walk, dy: ValueId, wanted: [Option<ValueId>; 6]) {
        let Self { kind, inputs, .. } = *self;
        walk.derive(wanted, |gradients| {
            instruction!(reads(inputs, dy), writes(), may_write(gradients), |ops| {
                emit_backward(ops, kind, &inputs, dy, gradients)
            })
        });
    }
}

impl Computation for Scanned {
    fn forward(&self) -> Instruction {
        let Self { kind, inputs, state, y } = *self;
        instruction!(reads(inputs, state), writes(y), |ops| match kind {
            ScanKind::CausalConv | ScanKind::TokenShift => {
                let inputs = conv_inputs(kind, &inputs, state);
                ops.push(CausalConv { inputs, y: as_filtered(kind, y), final_state: state })
            }
            ScanKind::Mamba => {
                let final_state = state.map(|state| state.transposed());
                ops.push(Mamba { inputs: mamba_inputs(&inputs, final_state), y, final_state })
            }
            ScanKind::Rwkv =>
                ops.push(Rwkv { inputs: rwkv_inputs(&inputs, state), y, final_state: state }),
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        self.backward(walk, dy, self.inputs);
    }

    /// The epsilon rule for the one operand in which the scan is linear. The others count as constants.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let (dy, linear) =
            (explainer.gradient(flow, self.y), if self.kind == ScanKind::Rwkv { 2 } else { 0 });
        let wanted = std::array::from_fn(|index| self.inputs[index].filter(|_| index == linear));
        self.backward(&mut explainer.walk, dy, wanted);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
