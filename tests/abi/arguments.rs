//! What depends on an operand's role in its op. What does not is swept by `tests/reliability`.

use crate::calls::{Call, Role, calls};
use crate::prelude::*;

/// One operand of a valid call.
struct Target<'a> {
    device: &'a Device,
    call: &'a Call,
    tensors: &'a [Tensor],
    index: usize,
}

impl Target<'_> {
    fn raw(&self) -> px_tensor {
        self.tensors[self.index].raw
    }

    fn role(&self) -> Role {
        self.call.operands[self.index].role
    }

    fn is_output(&self) -> bool {
        matches!(self.role(), Role::Output | Role::OptionalOutput)
    }

    #[track_caller]
    fn refuses(&self, spoiled: Option<px_tensor>, status: px_status, cause: &str) {
        let mut operands: Vec<_> = self.tensors.iter().map(Tensor::arg).collect();
        operands[self.index] = spoiled.as_ref();
        println!("{}, operand {}", self.call.name, self.index);
        refused((self.call.run)(self.device, &operands), status, &[&self.call.function(), cause]);
        assert!(
            (self.tensors.iter().zip(&self.call.operands)).all(|(tensor, operand)| tensor
                .reals()
                .iter()
                .all(|&value| value == operand.value)),
            "a refused call wrote"
        );
    }
}

/// Afterwards each call must still work.
fn for_each_operand(device: &Device, spoil: &dyn Fn(&Target)) {
    for call in &calls() {
        let dtype = match &*call.name {
            "philox_fill" => U64,
            "field_solve" => I32,
            _ => F32,
        };
        let tensors = &call.tensors(device, dtype);
        (0..tensors.len()).for_each(|index| spoil(&Target { device, call, tensors, index }));
        ok((call.run)(device, &tensors.iter().map(Tensor::arg).collect::<Vec<_>>()));
    }
}

#[test]
fn only_optional_operands_may_be_null() {
    for_each_operand(&Device::open(), &|target| {
        if matches!(target.role(), Role::Input | Role::Output) {
            target.refuses(None, PX_ERROR_ARGUMENT, "is NULL");
        }
    });
}

#[test]
fn wrong_shapes_and_dtypes() {
    for_each_operand(&Device::open(), &|target| {
        let (raw, name) = (target.raw(), target.call.name.as_str());
        if target.tensors.len() > 1 && (name, target.index) != ("blas_nrm2", 0) {
            target.refuses(
                Some(px_tensor { rank: 2, shape: [3; 8], ..raw }),
                PX_ERROR_SHAPE,
                "shape",
            );
        }
        // Only these take a byte beside the other operands' floats.
        let takes_bytes =
            matches!(name, "copy" | "fill") || name.starts_with("reduce") && target.index == 0;
        if !takes_bytes && raw.dtype != PX_DTYPE_BOOL {
            target.refuses(
                Some(px_tensor { dtype: PX_DTYPE_BOOL, ..raw }),
                PX_ERROR_DTYPE,
                "dtype",
            );
        }
    });
}

#[test]
fn f8_is_only_for_storage() {
    for_each_operand(&Device::open(), &|target| {
        let name = target.call.name.as_str();
        if !matches!((name, target.index), ("copy" | "fill", _) | ("linear", 1)) {
            let spoiled = px_tensor { dtype: PX_DTYPE_F8E4M3, ..target.raw() };
            target.refuses(Some(spoiled), PX_ERROR_DTYPE, "f8e4m3");
        }
    });
}

#[test]
fn overlapping_outputs() {
    for_each_operand(&Device::open(), &|target| {
        let raw = target.raw();
        if target.is_output() && raw.rank > 0 {
            target.refuses(
                Some(px_tensor { flags: PX_TENSOR_STRIDED, strides: [0; 8], ..raw }),
                PX_ERROR_OVERLAP,
                "overlaps itself",
            );
        }
        let others = target
            .tensors
            .iter()
            .enumerate()
            .filter(|&(index, _)| target.is_output() && index != target.index);
        for (_, other) in others.filter(|(_, other)| other.count() * other.dtype.size() > 8) {
            let shifted =
                px_tensor { buffer: other.raw.buffer, offset: other.raw.offset + 8, ..raw };
            target.refuses(Some(shifted), PX_ERROR_OVERLAP, "overlaps");
        }
    });
}

#[test]
fn read_only_outputs() {
    let (device, memory) = (Device::cpu(), [0u64; 128]);
    let buffer =
        produced(|out| crate::buffers::wrap(&device, &memory, PX_BUFFER_READ_ONLY, None, out));
    for_each_operand(&device, &|target| {
        if target.is_output() {
            target.refuses(
                Some(px_tensor { buffer, ..target.raw() }),
                PX_ERROR_ARGUMENT,
                "read-only",
            );
        }
    });
    ok(px_buffer_free(buffer));
}

#[test]
fn only_some_ops_work_in_place() {
    let device = Device::open();
    let (square, other) =
        (device.random(F32, &[2, 2], Packed), device.random(F32, &[2, 2], Packed));
    let (x, before) = (square.arg(), square.bits());
    refused(
        px_blas_gemm(device.blas, 1.0, x, other.arg(), 0.0, x),
        PX_ERROR_OVERLAP,
        &["c overlaps a"],
    );
    refused(
        px_linear(device.handle, x, other.arg(), None, None, None, 0, x, None),
        PX_ERROR_OVERLAP,
        &["out overlaps x"],
    );
    refused(px_transpose(device.handle, x, 0, 1, x), PX_ERROR_OVERLAP, &["overlaps"]);
    refused(
        px_mse_loss(device.handle, other.arg(), x, None, x),
        PX_ERROR_OVERLAP,
        &["gradient overlaps target"],
    );
    let first_row = px_tensor { rank: 1, ..square.raw };
    refused(
        px_binary(device.handle, 0, x, Some(&first_row), x),
        PX_ERROR_OVERLAP,
        &["out overlaps b"],
    );
    assert_eq!(square.bits(), before);
}

#[test]
fn parameters_out_of_range() {
    let device = Device::open();
    let tensors = [F32, F32, I8, Bool].map(|dtype| device.random(dtype, &[2, 2], Packed));
    let ([x, out, bytes, flags], before) =
        (tensors.each_ref().map(Tensor::arg), tensors.each_ref().map(Tensor::bits));
    let (handle, one) = (device.handle, px_scalar_f64(1.0));
    let bad = |status, cause| refused(status, PX_ERROR_ARGUMENT, &[cause]);
    bad(px_unary(handle, 21, x, out), "op is 21");
    bad(px_unary_backward(handle, 21, x, None, x, 0, out), "op is 21");
    bad(px_unary_backward(handle, 0, x, None, x, 2, out), "mode is 2");
    bad(px_unary_backward(handle, PX_UNARY_GELU, None, x, x, 0, out), "needs its input");
    bad(px_unary_backward(handle, PX_UNARY_RELU, None, None, x, 0, out), "NULL");
    bad(px_binary(handle, 7, x, x, out), "op is 7");
    bad(px_binary_scalar(handle, u32::MAX, x, one, out), "op is 4294967295");
    bad(px_compare(handle, 6, x, x, flags), "op is 6");
    bad(px_reduce(handle, 7, x, 0, out), "op is 7");
    bad(px_linear(handle, x, x, None, None, None, 21, out, None), "activation is 21");
    bad(px_linear_backward(handle, x, x, 0, None, None, x, 2, out, None, None), "mode is 2");
    bad(px_softmax_backward(handle, x, 0, x, 2, out), "mode is 2");
    bad(px_swiglu_backward(handle, x, x, x, 2, out, None), "mode is 2");
    bad(px_rms_norm_backward(handle, x, None, x, x, 2, out, None), "mode is 2");
    bad(px_encoder_backward(handle, bytes, None, x, 2, out, None), "mode is 2");
    bad(px_top_k(handle, x, -1, 0, out, None), "k is -1");
    bad(px_fill(handle, px_scalar { reserved: 1, ..one }, out), "reserved");
    bad(px_fill(handle, px_scalar { dtype: PX_DTYPE_F32, ..one }, out), "dtype");
    bad(px_fill(handle, px_scalar_i64(128), bytes), "128");
    bad(px_fill(handle, px_scalar_f64(f64::NAN), bytes), "NaN");
    bad(px_fill(handle, px_scalar_u64(2), flags), "bool");
    bad(px_binary_scalar(handle, 0, bytes, px_scalar_f64(0.5), bytes), "0.5");
    bad(px_blas_axpy(device.blas, 0.5, bytes, bytes), "alpha");
    bad(px_blas_scal(device.blas, 300.0, bytes), "300");
    for value in [-1.0, f64::NAN, f64::INFINITY] {
        bad(px_layer_norm(handle, x, None, None, value, out, None, None), "eps");
        bad(px_rms_norm(handle, x, None, value, out, None), "eps");
        bad(px_add_layer_norm(handle, x, x, None, None, value, x, out, None, None), "eps");
        bad(px_add_rms_norm(handle, x, x, None, value, x, out, None), "eps");
        bad(px_dropout(handle, 0, 0, 0, 0, x, value, out), "rate");
        bad(px_random_normal(handle, 0, 0, 0, 0, 0.0, value, out), "deviation");
    }
    for axis in [2, -3, i32::MIN] {
        let bad = |status| refused(status, PX_ERROR_SHAPE, &["axis", &axis.to_string()]);
        bad(px_softmax(handle, x, axis, out));
        bad(px_logsumexp(handle, x, axis, out));
        bad(px_top_k(handle, x, 2, axis, out, None));
        bad(px_reduce(handle, 0, x, axis, out));
        bad(px_transpose(handle, x, 0, axis, out));
    }
    assert_eq!(tensors.each_ref().map(Tensor::bits), before);
}

/// An empty view has no bounds to keep its other extents and its strides small.
#[test]
fn empty_views_may_have_huge_extents_and_strides() {
    let device = Device::open();
    let (storage, single) = (device.random(F32, &[4], Packed), device.poisoned(F32, &[], Packed));
    for shape in [[0, 1 << 40], [1 << 40, 0]] {
        let empty = strided(view(storage.raw.buffer, F32, &shape), 0, &[1 << 62, 1 << 61]);
        let (handle, x) = (device.handle, Some(&empty));
        ok(px_copy(x, x));
        ok(px_unary(handle, PX_UNARY_EXP, x, x));
        ok(px_softmax(handle, x, 1, x));
        ok(px_layer_norm(handle, x, None, None, 1e-5, x, None, None));
        ok(px_rms_norm(handle, x, None, 1e-5, x, None));
        ok(px_swiglu(handle, x, x, x));
        ok(px_top_k(handle, x, shape[1] as i64, 1, x, None));
        ok(px_dropout(handle, 0, 0, 0, 0, x, 0.5, x));
        ok(px_mse_loss(handle, x, x, single.arg(), x));
        ok(px_reduce(handle, PX_REDUCE_PROD, x, PX_ALL_AXES, single.arg()));
        assert_eq!(single.reals(), [1.0]);
    }
}
