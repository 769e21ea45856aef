//! What goes to the vendor's library for products, and in what form.

use crate::prelude::*;

test_on_both_vendors!(
    only_cublaslt_fuses_the_bias,
    relu_keeps_nan,
    a_long_batch_goes_in_parts,
    half_products_with_any_epilogue_stay_with_the_vendor,
    weight_gradients_accumulate_in_the_vendors_product,
    f8_goes_to_cublaslt_where_its_conditions_hold,
);

fn dense_relu(device: &Device, x: &Tensor, weight: &Tensor, bias: &Tensor, y: &Tensor) {
    ok(px_linear(
        device.handle,
        x.arg(),
        weight.arg(),
        bias.arg(),
        None,
        None,
        PX_UNARY_RELU,
        y.arg(),
        None,
    ));
}

fn only_cublaslt_fuses_the_bias(gpu: &Vendor) {
    let device = gpu.open(0);
    for dtype in [F32, F16] {
        let [x, y] = [(); 2].map(|()| device.reals(dtype, &[4, 4], Packed, &[1.0; 16]));
        let bias = device.vector(dtype, &[-5.0, -4.0, 0.0, 0.5]);
        let costs = counted([c"vendor_products", c"fused_products", c"launches"], || {
            dense_relu(&device, &x, &x, &bias, &y);
        });
        assert_eq!(costs, if gpu.kind == PX_DEVICE_CUDA { [1, 1, 1] } else { [1, 0, 1] });
        assert_eq!(y.reals(), [0.0, 0.0, 4.0, 4.5].repeat(4));
    }
}

fn relu_keeps_nan(gpu: &Vendor) {
    let device = gpu.open(0);
    for dtype in [F32, F64, F16] {
        let x = device.reals(dtype, &[2, 2], Packed, &[f64::NAN, 1.0, 2.0, 3.0]);
        let weight = device.reals(dtype, &[2, 2], Packed, &[1.0, 1.0, -1.0, -1.0]);
        let (bias, y) = (device.vector(dtype, &[0.5; 2]), device.poisoned(dtype, &[2, 2], Packed));
        dense_relu(&device, &x, &weight, &bias, &y);
        expect_same_reals("y", &y.reals(), &[f64::NAN, f64::NAN, 5.5, 0.0]);
    }
}

fn a_long_batch_goes_in_parts(gpu: &Vendor) {
    const BATCH: usize = 65535 + 3;
    let device = gpu.open(0);
    let values: Vec<_> = (0..2 * BATCH).map(|at| at as f64).collect();
    let a = device.reals(F32, &[BATCH, 1, 2], Packed, &values);
    let b = device.reals(F32, &[2, 1], Packed, &[1.0, 2.0]);
    let c = device.reals(F32, &[BATCH, 1, 1], Packed, &vec![0.5; BATCH]);
    let costs = counted([c"vendor_products", c"launches"], || {
        ok(px_blas_gemm(device.blas, 1.0, a.arg(), b.arg(), 1.0, c.arg()));
    });
    assert_eq!(costs, [2, 0]);
    let expected: Vec<_> = values.chunks(2).map(|row| row[0] + 2.0 * row[1] + 0.5).collect();
    expect_same_reals("c", &c.reals(), &expected);
}

/// The vendor's products, those with a bias among them, and the launches.
fn costs(work: impl FnOnce()) -> [i64; 3] {
    counted([c"vendor_products", c"fused_products", c"launches"], work)
}

/// Small whole numbers, so that every order of summing is exact.
fn whole_numbers(device: &Device, dtype: Dtype, shape: &[usize]) -> Tensor {
    let values = device.random_reals(shape.iter().product(), -8.0, 8.0);
    device.reals(dtype, shape, Packed, &values.into_iter().map(f64::round).collect::<Vec<_>>())
}

/// The own kernel rounds once, so the same bits show that this path does too.
fn half_products_with_any_epilogue_stay_with_the_vendor(gpu: &Vendor) {
    let own_gemm = px_device_options { flags: PX_OPEN_OWN_GEMM, ..default_options() };
    let [with, without] = [gpu.open(0), Device::with(&gpu.id(0), &own_gemm)].map(|device| {
        let counts = |count: usize| {
            (0..count).map(|at| (at * at % 23) as f64 / 16.0 - 0.5).collect::<Vec<_>>()
        };
        let x = device.reals(Bf16, &[5, 40], Packed, &counts(200));
        let weight = device.reals(Bf16, &[7, 40], Packed, &counts(280));
        let [y, z] = [(); 2].map(|()| device.poisoned(Bf16, &[5, 7], Packed));
        [(Bf16, PX_UNARY_GELU_TANH), (F32, PX_UNARY_GELU), (F32, PX_UNARY_IDENTITY)].map(
            |(dtype, op)| {
                let bias = device.vector(dtype, &[0.3, -0.7, 1.1, -2.9, 0.01, 5.3, -0.2]);
                let costs = costs(|| {
                    ok(px_linear(
                        device.handle,
                        x.arg(),
                        weight.arg(),
                        bias.arg(),
                        None,
                        None,
                        op,
                        y.arg(),
                        z.arg(),
                    ));
                });
                (costs, [y.bits(), z.bits()])
            },
        )
    });
    for ((costs, bits), (_, own_bits)) in with.iter().zip(&without) {
        assert_eq!(*costs, [1, 0, 1]);
        assert_eq!(bits, own_bits);
    }
}

fn weight_gradients_accumulate_in_the_vendors_product(gpu: &Vendor) {
    let device = gpu.open(0);
    let [a, b] = [[2, 3], [3, 2]]
        .map(|shape| device.reals(Bf16, &shape, Packed, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    let c = device.reals(F32, &[2, 2], Packed, &[1000.5; 4]);
    let costs = costs(|| ok(px_blas_gemm(device.blas, 1.0, a.arg(), b.arg(), 1.0, c.arg())));
    assert_eq!(costs, [1, 0, 0]);
    assert_eq!(c.reals(), [1022.5, 1028.5, 1049.5, 1064.5]);
}

fn f8_goes_to_cublaslt_where_its_conditions_hold(gpu: &Vendor) {
    const OWN: [i64; 3] = [0, 0, 1];
    // The card, the outputs and inputs, the dtypes of the result and the bias, and the scales' offset.
    let cases = [
        (0, [8, 32], [Bf16, Bf16], 0, [1, 1, 0]),
        (0, [8, 32], [F16, F32], 0, [1, 0, 1]),
        (0, [4, 16], [F32, F32], 0, [1, 0, 1]),
        (0, [8, 32], [Bf16, Bf16], 1, [1, 1, 2]),
        (0, [4, 32], [Bf16, Bf16], 0, [1, 0, 1]),
        (0, [7, 32], [Bf16, Bf16], 0, OWN),
        (0, [8, 24], [Bf16, Bf16], 0, OWN),
        (1, [8, 32], [Bf16, Bf16], 0, OWN),
    ];
    let devices = [0, 1].map(|card| gpu.open(card));
    for case @ (card, [outputs, inputs], [result, bias], offset, on_cuda) in cases {
        let device: &Device = &devices[card];
        let [x, weight] = [3, outputs].map(|rows| whole_numbers(device, F8, &[rows, inputs]));
        let (bias, y) = (
            whole_numbers(device, bias, &[outputs]),
            device.poisoned(result, &[3, outputs], Packed),
        );
        let scales = device.vector(F32, &[0.5, 0.5, 0.0, 0.0, 3.0, 3.0]);
        let [x_scale, weight_scale] = [0, 4].map(|at| {
            strided(
                view(scales.raw.buffer, F32, &[1]),
                scales.raw.offset as usize + 4 * (at + offset),
                &[1],
            )
        });
        let costs = costs(|| {
            ok(px_linear(
                device.handle,
                x.arg(),
                weight.arg(),
                bias.arg(),
                Some(&x_scale),
                Some(&weight_scale),
                PX_UNARY_IDENTITY,
                y.arg(),
                None,
            ));
        });
        assert_eq!(costs, if gpu.kind == PX_DEVICE_CUDA { on_cuda } else { OWN }, "{case:?}");

        let (x, weight, bias) = (x.reals(), weight.reals(), bias.reals());
        let sum = |at: usize| {
            let terms = (0..inputs)
                .map(|k| x[at / outputs * inputs + k] * weight[at % outputs * inputs + k]);
            1.5 * terms.sum::<f64>() + bias[at % outputs]
        };
        let expected: Vec<_> = (0..y.count()).map(sum).collect();
        assert_eq!(y.reals(), device.vector(result, &expected).reals(), "{case:?}");
    }
}
