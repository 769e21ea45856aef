//! The dense layer of the matmul family. A case's shape is that of `x`, followed by the outputs.

use crate::prelude::*;
use crate::reference::elementwise::{slope, slope_from_output, unary};
use crate::reference::matmul::{product, transposed};
use crate::reference::reduce::dot;

const SIZES: Shapes = &[
    &[5, 3],
    &[0, 4, 3],
    &[3, 0, 5],
    &[3, 4, 0],
    &[1, 33, 9],
    &[9, 33, 1],
    &[13, 7, 19],
    &[2, 4, 5, 6],
];
const LARGE_SIZES: Shapes =
    &[&[70, 600, 37], &[8300, 5, 7], &[3, 8300, 17], &[9, 20, 1100], &[16, 300, 450]];

struct Layer {
    x: Tensor,
    weight: Tensor,
    out_shape: Vec<usize>,
    /// Rows, inputs and outputs.
    sizes: [usize; 3],
}

impl Layer {
    /// Positive operands keep the sums inside the domain of sqrt and ln; small ones keep exp finite.
    fn new(case: &Case, op: px_unary_op) -> Self {
        let (&inputs, rows) = case.rows().split_last().unwrap();
        let (least, scale) = (least_operand(op), 1.0 / (inputs.max(1) as f64).sqrt());
        Self {
            x: case.uniform(case.dtype, case.rows(), case.layouts[0], least, 1.0),
            weight: case.uniform(
                case.dtype,
                &[case.width(), inputs],
                case.layouts[1],
                least * scale,
                scale,
            ),
            out_shape: [rows, &[case.width()]].concat(),
            sizes: [rows.iter().product(), inputs, case.width()],
        }
    }
}

fn least_operand(op: px_unary_op) -> f64 {
    if matches!(op, PX_UNARY_SQRT | PX_UNARY_LN) { 0.25 } else { -1.0 }
}

fn activations(case: &Case) -> Vec<px_unary_op> {
    if case.is_large() { vec![PX_UNARY_TANH] } else { (0..=PX_UNARY_ERF).collect() }
}

pub fn check_linear(case: &Case) {
    for op in activations(case) {
        let Layer { x, weight, out_shape, sizes: sizes @ [_, inputs, outputs] } =
            Layer::new(case, op);
        let sums = product(&exacts(&x), &transposed(&exacts(&weight), outputs, inputs), sizes, dot);
        for subset in case.subsets(2) {
            let bias_dtype = if subset == 1 { case.dtype.computed() } else { case.dtype };
            let bias = (subset & 1 != 0).then(|| {
                case.uniform(bias_dtype, &[outputs], case.layouts[1], least_operand(op), 1.0)
            });
            let preactivation = (subset & 2 != 0).then(|| case.output_of(case.dtype, &out_shape));
            let out = case.output_of(case.dtype, &out_shape);
            ok(px_linear(
                case.handle,
                x.arg(),
                weight.arg(),
                optional(&bias),
                None,
                None,
                op,
                out.arg(),
                optional(&preactivation),
            ));
            let bias = bias.as_ref().map_or(vec![exact(0.0); outputs], exacts);
            let sums: Vec<_> =
                sums.iter().zip(bias.iter().cycle()).map(|(&sum, &bias)| sum + bias).collect();
            preactivation.iter().for_each(|found| expect_close("preactivation", found, &sums));
            expect_close(
                &format!("activation {op}"),
                &out,
                &sums.into_iter().map(|sum| unary(op, sum)).collect::<Vec<_>>(),
            );
        }
    }
}

#[test]
fn linear() {
    for_cases(FLOATS, SIZES, &check_linear);
    for_large_cases(&[F32, F16, F64], LARGE_SIZES, &check_linear);
    for_large_cases(&[Bf16], &[&[13, 1701, 80]], &check_linear);
}

/// A factor of f8e4m3 with a scale that fills its range, or else a plain one, and what it stands for.
fn factor(
    case: &Case,
    dtype: Dtype,
    shape: &[usize],
    layout: Layout,
    is_scaled: bool,
) -> (Tensor, Option<Tensor>, Vec<Estimate>) {
    let most = if is_scaled { F8.largest() } else { 1.0 };
    let tensor = case.uniform(dtype, shape, layout, -most, most);
    let scale = is_scaled
        .then(|| case.uniform(F32, &[1][..shape.len() % 2], Offset, 0.3 / most, 1.0 / most));
    let times = scale.as_ref().map_or(exact(1.0), |scale| exacts(scale)[0]);
    let values = exacts(&tensor).into_iter().map(|value| value * times).collect();
    (tensor, scale, values)
}

/// Hopper's tensor cores add f8 products 32 at a time. They align those and the running sum to the
/// largest of them, and keep 13 bits after its first, so each of the 33 may lose 2^-13 of that largest.
/// A sum may start at any term, so it is at most twice the largest prefix sum.
fn dot_on_f8_tensor_cores(x: &[Estimate], y: &[Estimate]) -> Estimate {
    let (mut prefix, mut largest) = (0.0f64, 0.0f64);
    for term in x.iter().zip(y).map(|(x, y)| x.value * y.value) {
        prefix += term;
        largest = largest.max(term.abs()).max(2.0 * prefix.abs());
    }
    let (sum, truncations) = (dot(x, y), x.len() + x.len().div_ceil(32));
    Estimate { error: sum.error + truncations as f64 * largest / 8192.0 / F32.roundoff(), ..sum }
}

/// The case's dtype is that of `out`.
fn check_scaled(case: &Case) {
    let ((&inputs, rows), outputs) = (case.rows().split_last().unwrap(), case.width());
    let (sizes, out_shape) =
        ([rows.iter().product(), inputs, outputs], [rows, &[outputs]].concat());
    for x_dtype in [case.dtype, F8] {
        let subset = if case.is_large() { 15 } else { case.random_word() };
        let has = |bit: u64| subset & bit != 0;
        let (x, x_scale, xs) =
            factor(case, x_dtype, case.rows(), case.layouts[0], has(1) && x_dtype == F8);
        let (weight, weight_scale, weights) =
            factor(case, F8, &[outputs, inputs], case.layouts[1], has(2));
        let bias_dtype = if has(16) { F32 } else { case.dtype };
        let bias = has(4).then(|| case.random(bias_dtype, &[outputs], case.layouts[1]));
        let preactivation = has(8).then(|| case.output_of(case.dtype, &out_shape));
        let op = if has(32) { PX_UNARY_GELU_TANH } else { PX_UNARY_IDENTITY };
        let out = case.output_of(case.dtype, &out_shape);
        ok(px_linear(
            case.handle,
            x.arg(),
            weight.arg(),
            optional(&bias),
            optional(&x_scale),
            optional(&weight_scale),
            op,
            out.arg(),
            optional(&preactivation),
        ));
        let bias = bias.as_ref().map_or(vec![exact(0.0); outputs], exacts);
        let may_take_tensor_cores =
            x_dtype == F8 && inputs % 16 == 0 && device_name().to_bytes().starts_with(b"cuda");
        let dot = if may_take_tensor_cores { dot_on_f8_tensor_cores } else { dot };
        let products = product(&xs, &transposed(&weights, outputs, inputs), sizes, dot);
        let sums: Vec<_> =
            products.into_iter().zip(bias.iter().cycle()).map(|(sum, &bias)| sum + bias).collect();
        preactivation.iter().for_each(|found| expect_close("preactivation", found, &sums));
        let expected: Vec<_> = sums.into_iter().map(|sum| unary(op, sum)).collect();
        expect_close(&format!("out for x of {x_dtype:?}"), &out, &expected);
    }
}

#[test]
fn linear_with_f8_factors() {
    // Vendors' libraries take f8e4m3 in multiples of 16.
    for_cases(&[F32, F16, Bf16], &[SIZES, &[&[16, 32, 16]]].concat(), &check_scaled);
    for_large_cases(
        &[F32, F16, Bf16],
        &[&[70, 300, 37], &[1, 2100, 130], &[32, 64, 400]],
        &check_scaled,
    );
}

#[test]
fn a_nan_among_f8_weights_reaches_only_its_output() {
    for_cases(&[F32, F16, Bf16], &[&[1, 40], &[7, 40]], &|case| {
        let (x, rows) =
            (case.uniform(case.dtype, case.shape, case.layouts[0], 1.0, 1.0), case.shape[0]);
        let mut weights = [0.5; 3 * 40];
        (weights[3], weights[2 * 40 + 39]) = (NAN, NAN);
        let weight = case.reals(F8, &[3, 40], case.layouts[2], &weights);
        let out = case.uniform(case.dtype, &[rows, 3], case.layouts[2], 0.0, 0.0);
        ok(px_linear(
            case.handle,
            x.arg(),
            weight.arg(),
            None,
            None,
            None,
            PX_UNARY_IDENTITY,
            out.arg(),
            None,
        ));
        expect_same_reals("out", &out.reals(), &[NAN, 20.0, NAN].repeat(rows));
    });
}

pub fn check_linear_backward(case: &Case) {
    for op in activations(case) {
        let Layer { x, weight, out_shape, sizes: [rows, inputs, outputs] } = Layer::new(case, op);
        let saved =
            crate::elementwise::in_domain(case, op, case.dtype, &out_shape, case.layouts[0]);
        let dy = case.random(case.dtype, &out_shape, case.layouts[1]);
        let from_output =
            slope_from_output(op, 1.0).is_some() && case.random_word().is_multiple_of(2);
        let (preactivation, y) =
            if from_output { (None, saved.arg()) } else { (saved.arg(), None) };
        let slope_at = |saved| {
            if from_output { slope_from_output(op, saved).unwrap() } else { slope(op, saved) }
        };
        let dz: Vec<_> = saved
            .reals()
            .into_iter()
            .zip(exacts(&dy))
            .map(|(saved, dy)| (slope_at(saved) * dy).stored(case.dtype))
            .collect();
        let columns = transposed(&dz, rows, outputs);
        let expected = [
            product(&dz, &exacts(&weight), [rows, outputs, inputs], dot),
            product(&columns, &exacts(&x), [outputs, rows, inputs], dot),
            (0..outputs)
                .map(|output| sum(columns[output * rows..][..rows].iter().copied()))
                .collect(),
        ];
        for subset in
            if matches!(op, PX_UNARY_IDENTITY | PX_UNARY_TANH) { case.subsets(3) } else { 7..8 }
        {
            for (mode, wide) in
                MODES.into_iter().zip(if subset % 2 == 0 { [true, false] } else { [false, true] })
            {
                let dtype = if wide { case.dtype.computed() } else { case.dtype };
                let gradients = [
                    (1, case.dtype, &x.shape[..]),
                    (2, dtype, &weight.shape),
                    (4, dtype, &[outputs]),
                ]
                .map(|(bit, dtype, shape)| {
                    (subset & bit != 0).then(|| case.gradient(mode, dtype, shape))
                });
                let [dx, dweight, dbias] =
                    gradients.each_ref().map(|gradient| gradient.as_ref().and_then(Gradient::arg));
                ok(px_linear_backward(
                    case.handle,
                    x.arg(),
                    weight.arg(),
                    op,
                    preactivation,
                    y,
                    dy.arg(),
                    mode,
                    dx,
                    dweight,
                    dbias,
                ));
                for ((name, gradient), expected) in
                    ["dx", "dweight", "dbias"].into_iter().zip(&gradients).zip(&expected)
                {
                    gradient.iter().for_each(|gradient| {
                        gradient.expect(&format!("{name} of op {op}"), expected)
                    });
                }
            }
        }
    }
}

#[test]
fn linear_backward() {
    for_cases(FLOATS, SIZES, &check_linear_backward);
    for_large_cases(&[F32, Bf16, F64], LARGE_SIZES, &check_linear_backward);
}

#[test]
fn linear_backward_matches_finite_differences() {
    for device in devices() {
        for op in 0..=PX_UNARY_ERF {
            let shapes: [&[usize]; 3] = [&[3, 4], &[2, 4], &[2]];
            let inputs @ [x, weight, bias] =
                &shapes.map(|shape| device.uniform(F64, shape, Packed, least_operand(op), 0.8));
            let gradients @ [dx, dweight, dbias] =
                &shapes.map(|shape| device.poisoned(F64, shape, Packed));
            let [y, z, dy] = [(); 3].map(|_| device.random(F64, &[3, 2], Packed));
            let objective = || {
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
                weighted_sum(&y, &dy)
            };
            objective();
            ok(px_linear_backward(
                device.handle,
                x.arg(),
                weight.arg(),
                op,
                z.arg(),
                y.arg(),
                dy.arg(),
                PX_OVERWRITE,
                dx.arg(),
                dweight.arg(),
                dbias.arg(),
            ));
            for (input, gradient) in inputs.iter().zip(gradients) {
                expect_finite_differences(&format!("op {op}"), input, gradient, &objective);
            }
        }
    }
}
