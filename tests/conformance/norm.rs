use crate::prelude::*;
use crate::reference::norm::*;

const EPS: f64 = 1e-5;

fn parameter(case: &Case, is_present: bool, default: f64) -> (Option<Tensor>, Vec<Estimate>) {
    let dtype =
        if case.random_word().is_multiple_of(2) { case.dtype } else { case.dtype.computed() };
    let tensor = is_present.then(|| case.random(dtype, &[case.width()], case.layouts[1]));
    let values = tensor.as_ref().map_or(vec![exact(default); case.width()], exacts);
    (tensor, values)
}

fn check_forward_of(case: &Case, x: &Tensor) {
    let (values, width) = (exacts(x), case.width());
    let (means, rstds): (Vec<_>, Vec<_>) =
        values.chunks(width.max(1)).map(|row| statistics(row, EPS)).unzip();
    let unit: Vec<_> = values
        .chunks(width.max(1))
        .enumerate()
        .flat_map(|(index, row)| normalized(row, means[index], rstds[index]))
        .collect();
    // Empty rows have no statistics.
    for subset in case.subsets(if width == 0 { 2 } else { 4 }) {
        let ((weight, weights), (bias, biases)) =
            (parameter(case, subset & 1 != 0, 1.0), parameter(case, subset & 2 != 0, 0.0));
        let [mean, rstd] = [4, 8].map(|bit| {
            (subset & bit != 0).then(|| case.output_of(FLOATS[subset % 4], case.rows()))
        });
        let expected: Vec<_> = unit
            .iter()
            .enumerate()
            .map(|(index, &x)| x * weights[index % width] + biases[index % width])
            .collect();
        let (out, replaced) = (case.output(), case.writable(x));
        for (x, out) in [(x, &out), (&replaced, &replaced)] {
            ok(px_layer_norm(
                case.handle,
                x.arg(),
                optional(&weight),
                optional(&bias),
                EPS,
                out.arg(),
                optional(&mean),
                optional(&rstd),
            ));
            expect_close("out", out, &expected);
            mean.iter()
                .for_each(|mean| expect_close_in(case.dtype.computed(), "mean", mean, &means));
            rstd.iter()
                .for_each(|rstd| expect_close_in(case.dtype.computed(), "rstd", rstd, &rstds));
        }
    }
}

#[test]
fn forward() {
    let check = |case: &Case| check_forward_of(case, &case.first());
    for_cases(FLOATS, &SHAPES[1..], &check);
    for_large_cases(FLOATS, LARGE_SHAPES, &check);
}

/// The mean of the squares less the square of the mean would lose every digit here.
#[test]
fn a_large_mean_does_not_cancel_the_variance() {
    for_cases(&[F32], &[&[3, 37]], &|case| {
        check_forward_of(case, &case.uniform(F32, case.shape, case.layouts[0], 4000.0, 4002.0))
    });
}

fn check_backward(case: &Case) {
    let (x, dy, width) = (case.first(), case.second(), case.width());
    let [mean, rstd] = [-0.5, 0.5]
        .map(|least| case.uniform(case.dtype.computed(), case.rows(), case.layouts[1], least, 1.0));
    let (means, rstds, gradients) = (exacts(&mean), exacts(&rstd), exacts(&dy));
    let unit: Vec<_> = exacts(&x)
        .chunks(width.max(1))
        .enumerate()
        .flat_map(|(index, row)| normalized(row, means[index], rstds[index]))
        .collect();
    let column_sums = |term: &dyn Fn(usize) -> Estimate| -> Vec<_> {
        (0..width).map(|column| sum((column..unit.len()).step_by(width).map(term))).collect()
    };
    let parameter_gradients = [
        column_sums(&|index| gradients[index] * unit[index]),
        column_sums(&|index| gradients[index]),
    ];
    for subset in case.subsets(4) {
        let (weight, weights) = parameter(case, subset & 8 != 0, 1.0);
        let weighted: Vec<_> = gradients
            .iter()
            .zip(weights.iter().cycle())
            .map(|(&dy, &weight)| dy * weight)
            .collect();
        let rows = unit.chunks(width.max(1)).zip(weighted.chunks(width.max(1))).zip(&rstds);
        let input_gradients: Vec<_> = rows
            .flat_map(|((unit, weighted), &rstd)| input_gradient(unit, weighted, rstd))
            .collect();
        let run = |x: &Tensor, dy: &Tensor, mode, dx: Option<&px_tensor>| {
            let dtype = if mode == PX_ACCUMULATE { case.dtype.computed() } else { case.dtype };
            let outputs =
                [2, 4].map(|bit| (subset & bit != 0).then(|| case.gradient(mode, dtype, &[width])));
            let [dweight, dbias] =
                outputs.each_ref().map(|gradient| gradient.as_ref().and_then(Gradient::arg));
            ok(px_layer_norm_backward(
                case.handle,
                x.arg(),
                optional(&weight),
                mean.arg(),
                rstd.arg(),
                dy.arg(),
                mode,
                dx,
                dweight,
                dbias,
            ));
            for (gradient, expected) in outputs.iter().zip(&parameter_gradients) {
                gradient
                    .iter()
                    .for_each(|gradient| gradient.expect("a parameter's gradient", expected));
            }
        };
        for mode in MODES {
            let dx = (subset & 1 != 0).then(|| case.gradient(mode, case.dtype, case.shape));
            run(&x, &dy, mode, dx.as_ref().and_then(Gradient::arg));
            dx.iter().for_each(|dx| dx.expect("dx", &input_gradients));
        }
        if subset & 7 == 7 {
            let (for_x, for_dy) = (case.writable(&x), case.writable(&dy));
            run(&for_x, &dy, PX_OVERWRITE, for_x.arg());
            run(&x, &for_dy, PX_OVERWRITE, for_dy.arg());
            [for_x, for_dy]
                .iter()
                .for_each(|found| expect_close("dx in place", found, &input_gradients));
        }
    }
}

#[test]
fn backward() {
    for_cases(FLOATS, &SHAPES[1..], &check_backward);
    for_large_cases(&[F32, F64, Bf16], LARGE_SHAPES, &check_backward);
}

#[test]
fn backward_matches_finite_differences() {
    for device in devices() {
        let shapes: [&[usize]; 3] = [&[3, 7], &[7], &[7]];
        let inputs @ [x, weight, bias] = &shapes.map(|shape| device.random(F64, shape, Packed));
        let gradients @ [dx, dweight, dbias] =
            &shapes.map(|shape| device.poisoned(F64, shape, Packed));
        let [y, dy] = [(); 2].map(|_| device.random(F64, &[3, 7], Packed));
        let [mean, rstd] = [(); 2].map(|_| device.poisoned(F64, &[3], Packed));
        let objective = || {
            ok(px_layer_norm(
                device.handle,
                x.arg(),
                weight.arg(),
                bias.arg(),
                EPS,
                y.arg(),
                mean.arg(),
                rstd.arg(),
            ));
            weighted_sum(&y, &dy)
        };
        objective();
        ok(px_layer_norm_backward(
            device.handle,
            x.arg(),
            weight.arg(),
            mean.arg(),
            rstd.arg(),
            dy.arg(),
            PX_OVERWRITE,
            dx.arg(),
            dweight.arg(),
            dbias.arg(),
        ));
        inputs.iter().zip(gradients).for_each(|(input, gradient)| {
            expect_finite_differences("gradient", input, gradient, &objective)
        });
    }
}
