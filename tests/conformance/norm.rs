use crate::prelude::*;
use crate::reference::norm::*;

const EPS: f64 = 1e-5;

/// For the variants of layer norm, which walk their rows as it does.
const FEW_SHAPES: Shapes = &[&[3, 0], &[0, 5], &[1], &[1061], &[5, 33], &[35, 3], &[2, 3, 16]];

type Operand<'a> = Option<&'a px_tensor>;

/// Layer norm, or without `centred` RMS norm, which has no bias and no mean.
fn norm(device: &Device, centred: bool, [x, weight, bias, out, mean, rstd]: [Operand; 6]) {
    ok(match centred {
        true => px_layer_norm(device.handle, x, weight, bias, EPS, out, mean, rstd),
        false => px_rms_norm(device.handle, x, weight, EPS, out, rstd),
    });
}

fn norm_backward(
    device: &Device,
    centred: bool,
    [x, weight, mean, rstd, dy]: [Operand; 5],
    mode: px_write_mode,
    [dx, dweight, dbias]: [Operand; 3],
) {
    ok(match centred {
        true => px_layer_norm_backward(
            device.handle,
            x,
            weight,
            mean,
            rstd,
            dy,
            mode,
            dx,
            dweight,
            dbias,
        ),
        false => px_rms_norm_backward(device.handle, x, weight, rstd, dy, mode, dx, dweight),
    });
}

fn parameter(case: &Case, is_present: bool, default: f64) -> (Option<Tensor>, Vec<Estimate>) {
    let dtype =
        if case.random_word().is_multiple_of(2) { case.dtype } else { case.dtype.computed() };
    let tensor = is_present.then(|| case.random(dtype, &[case.width()], case.layouts[1]));
    let values = tensor.as_ref().map_or(vec![exact(default); case.width()], exacts);
    (tensor, values)
}

/// Subsets of `count` optional operands, without those in the mask `absent`.
fn subsets(case: &Case, count: usize, absent: usize) -> impl Iterator<Item = usize> {
    case.subsets(count)
        .filter(move |subset| subset & absent == absent & ((1 << count) - 1))
        .map(move |subset| subset & !absent)
}

fn check_forward_of(case: &Case, x: &Tensor, centred: bool) {
    let (values, width) = (exacts(x), case.width());
    let (means, rstds): (Vec<_>, Vec<_>) =
        values.chunks(width.max(1)).map(|row| statistics(row, EPS, centred)).unzip();
    let unit: Vec<_> = values
        .chunks(width.max(1))
        .enumerate()
        .flat_map(|(index, row)| normalized(row, means[index], rstds[index]))
        .collect();
    // Empty rows have no statistics.
    for subset in subsets(case, if width == 0 { 2 } else { 4 }, if centred { 0 } else { 2 | 4 }) {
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
            let [weight, bias, saved_mean, saved_rstd] =
                [&weight, &bias, &mean, &rstd].map(optional);
            norm(case, centred, [x.arg(), weight, bias, out.arg(), saved_mean, saved_rstd]);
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
    let check = |case: &Case| check_forward_of(case, &case.first(), true);
    for_cases(FLOATS, &SHAPES[1..], &check);
    for_large_cases(FLOATS, LARGE_SHAPES, &check);
}

#[test]
fn rms_forward() {
    let check = |case: &Case| check_forward_of(case, &case.first(), false);
    for_cases(FLOATS, FEW_SHAPES, &check);
    for_large_cases(FLOATS, &LARGE_SHAPES[1..], &check);
}

#[test]
fn rms_of_zeros_and_of_squares_beyond_f16() {
    for_cases(&[F16], &[&[3, 37]], &|case| {
        for most in [0.0, 60_000.0] {
            check_forward_of(
                case,
                &case.uniform(F16, case.shape, case.layouts[0], -most, most),
                false,
            );
        }
    });
}

/// The norm alone is judged above, so its bits serve as the reference.
fn check_residual(case: &Case) {
    let (x, residual, width) = (case.first(), case.second(), case.width());
    let sums: Vec<_> =
        x.reals().into_iter().zip(residual.reals()).map(|(x, y)| case.dtype.round(x + y)).collect();
    for centred in [true, false] {
        let subset = if case.is_large() { 15 } else { case.random_word() };
        let [weight, bias] = [1, 2].map(|bit| parameter(case, subset & bit != 0, 0.0).0);
        let [weight, bias] = [&weight, &bias].map(optional);
        let statistics = || {
            [(4, centred), (8, true)].map(|(bit, exists)| {
                (exists && width > 0 && subset & bit != 0)
                    .then(|| case.output_of(case.dtype.computed(), case.rows()))
            })
        };
        let results = |out: &Tensor, statistics: &[Option<Tensor>; 2]| -> Vec<_> {
            statistics.iter().flatten().chain([out]).map(Tensor::bits).collect()
        };
        let (total, out, saved) = (
            case.reals(case.dtype, case.shape, case.layouts[2], &sums),
            case.output(),
            statistics(),
        );
        let [mean, rstd] = saved.each_ref().map(optional);
        norm(case, centred, [total.arg(), weight, bias, out.arg(), mean, rstd]);
        let expected = results(&out, &saved);

        // Apart, and then with each output in the place of each input.
        for places in [None, Some([0, 1]), Some([1, 0])] {
            let own = places.map_or_else(
                || [case.output(), case.output()],
                |_| [case.writable(&x), case.writable(&residual)],
            );
            let [x, residual] =
                if places.is_some() { own.each_ref() } else { [&x, &residual] }.map(Tensor::arg);
            let ([sum, out], saved) =
                (places.unwrap_or([0, 1]).map(|place| &own[place]), statistics());
            let [mean, rstd] = saved.each_ref().map(optional);
            ok(match centred {
                true => px_add_layer_norm(
                    case.handle,
                    x,
                    residual,
                    weight,
                    bias,
                    EPS,
                    sum.arg(),
                    out.arg(),
                    mean,
                    rstd,
                ),
                false => px_add_rms_norm(
                    case.handle,
                    x,
                    residual,
                    weight,
                    EPS,
                    sum.arg(),
                    out.arg(),
                    rstd,
                ),
            });
            expect_same_reals("sum", &sum.reals(), &sums);
            assert!(results(out, &saved) == expected, "centred: {centred}, in places {places:?}");
        }
    }
}

#[test]
fn a_fused_residual_gives_the_bits_of_two_ops() {
    for_cases(FLOATS, FEW_SHAPES, &check_residual);
    for_large_cases(&[F32, Bf16], &LARGE_SHAPES[2..], &check_residual);
}

/// The mean of the squares less the square of the mean would lose every digit here.
#[test]
fn a_large_mean_does_not_cancel_the_variance() {
    for_cases(&[F32], &[&[3, 37]], &|case| {
        check_forward_of(
            case,
            &case.uniform(F32, case.shape, case.layouts[0], 4000.0, 4002.0),
            true,
        )
    });
}

fn check_backward(case: &Case, centred: bool) {
    let (x, dy, width) = (case.first(), case.second(), case.width());
    let [mean, rstd] = [-0.5, 0.5]
        .map(|least| case.uniform(case.dtype.computed(), case.rows(), case.layouts[1], least, 1.0));
    let means = if centred { exacts(&mean) } else { vec![exact(0.0); mean.count()] };
    let (rstds, gradients) = (exacts(&rstd), exacts(&dy));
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
    for subset in subsets(case, 4, if centred { 0 } else { 4 }) {
        let (weight, weights) = parameter(case, subset & 8 != 0, 1.0);
        let weighted: Vec<_> = gradients
            .iter()
            .zip(weights.iter().cycle())
            .map(|(&dy, &weight)| dy * weight)
            .collect();
        let rows = unit.chunks(width.max(1)).zip(weighted.chunks(width.max(1))).zip(&rstds);
        let input_gradients: Vec<_> = rows
            .flat_map(|((unit, weighted), &rstd)| input_gradient(unit, weighted, rstd, centred))
            .collect();
        let run = |x: &Tensor, dy: &Tensor, mode, dx: Option<&px_tensor>| {
            let dtype = if mode == PX_ACCUMULATE { case.dtype.computed() } else { case.dtype };
            let outputs =
                [2, 4].map(|bit| (subset & bit != 0).then(|| case.gradient(mode, dtype, &[width])));
            let [dweight, dbias] =
                outputs.each_ref().map(|gradient| gradient.as_ref().and_then(Gradient::arg));
            let inputs = [x.arg(), optional(&weight), mean.arg(), rstd.arg(), dy.arg()];
            norm_backward(case, centred, inputs, mode, [dx, dweight, dbias]);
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
        if subset & 3 == 3 {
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
    for_cases(FLOATS, &SHAPES[1..], &|case| check_backward(case, true));
    for_large_cases(&[F32, F64, Bf16], LARGE_SHAPES, &|case| check_backward(case, true));
    // Few threads sum these rows in the pass for `dx`, and more threads do so in a pass of their own.
    for_large_cases(&[F32, Bf16], &[&[401, 131]], &|case| check_backward(case, true));
}

#[test]
fn rms_backward() {
    for_cases(FLOATS, FEW_SHAPES, &|case| check_backward(case, false));
    for_large_cases(&[F16, F32], &LARGE_SHAPES[2..], &|case| check_backward(case, false));
}

#[test]
fn backward_matches_finite_differences() {
    for (device, centred) in
        devices().map(|device| (device, true)).chain(devices().map(|device| (device, false)))
    {
        let shapes: [&[usize]; 3] = [&[3, 7], &[7], &[7]];
        let inputs @ [x, weight, bias] = &shapes.map(|shape| device.random(F64, shape, Packed));
        let gradients = &shapes.map(|shape| device.poisoned(F64, shape, Packed));
        let [y, dy] = [(); 2].map(|_| device.random(F64, &[3, 7], Packed));
        let [mean, rstd] = [(); 2].map(|_| device.poisoned(F64, &[3], Packed));
        let objective = || {
            norm(&device, centred, [x, weight, bias, &y, &mean, &rstd].map(Tensor::arg));
            weighted_sum(&y, &dy)
        };
        objective();
        let saved = [x, weight, &mean, &rstd, &dy].map(Tensor::arg);
        norm_backward(&device, centred, saved, PX_OVERWRITE, gradients.each_ref().map(Tensor::arg));
        inputs.iter().zip(gradients).take(if centred { 3 } else { 2 }).for_each(
            |(input, gradient)| expect_finite_differences("gradient", input, gradient, &objective),
        );
    }
}
