use crate::prelude::*;
use crate::reference::reduce::{lines, pick};
use crate::reference::softmax::*;

/// Puts together the results of each line along an axis.
fn along(case: &Case, axis: usize, of_line: &dyn Fn(&[usize]) -> Vec<Estimate>) -> Vec<Estimate> {
    let mut results = vec![exact(NAN); case.count()];
    for line in lines(case.shape, axis) {
        line.iter().zip(of_line(&line)).for_each(|(&position, result)| results[position] = result);
    }
    results
}

pub fn check_softmax(case: &Case) {
    let x = case.uniform(case.dtype, case.shape, case.layouts[0], -8.0, 8.0);
    let logits = exacts(&x);
    for axis in 0..case.shape.len() {
        let (out, replaced) = (case.output(), case.writable(&x));
        ok(px_softmax(case.handle, x.arg(), axis as i32, out.arg()));
        ok(px_softmax(
            case.handle,
            replaced.arg(),
            axis as i32 - case.shape.len() as i32,
            replaced.arg(),
        ));
        let expected = along(case, axis, &|line| softmax(&pick(&logits, line)));
        [out, replaced].iter().for_each(|found| expect_close("softmax", found, &expected));
    }
}

#[test]
fn forward() {
    for_cases(FLOATS, &SHAPES[1..], &check_softmax);
    for_large_cases(FLOATS, LARGE_SHAPES, &check_softmax);
}

fn check_backward(case: &Case) {
    let (y, dy) = (case.uniform(case.dtype, case.shape, case.layouts[0], 0.0, 1.0), case.second());
    let (outputs, gradients) = (exacts(&y), exacts(&dy));
    for axis in 0..case.shape.len() {
        let expected = along(case, axis, &|line| {
            softmax_backward(&pick(&outputs, line), &pick(&gradients, line))
        });
        for mode in MODES {
            let dx = case.gradient(mode, case.dtype, case.shape);
            ok(px_softmax_backward(case.handle, y.arg(), axis as i32, dy.arg(), mode, dx.arg()));
            dx.expect("dx", &expected);
        }
        let (for_y, for_dy) = (case.writable(&y), case.writable(&dy));
        ok(px_softmax_backward(
            case.handle,
            for_y.arg(),
            axis as i32,
            dy.arg(),
            PX_OVERWRITE,
            for_y.arg(),
        ));
        ok(px_softmax_backward(
            case.handle,
            y.arg(),
            axis as i32,
            for_dy.arg(),
            PX_OVERWRITE,
            for_dy.arg(),
        ));
        [for_y, for_dy].iter().for_each(|found| expect_close("dx in place", found, &expected));
    }
}

#[test]
fn backward() {
    for_cases(FLOATS, &SHAPES[1..], &check_backward);
    for_large_cases(FLOATS, LARGE_SHAPES, &check_backward);
}

#[test]
fn backward_matches_finite_differences() {
    for device in devices() {
        for axis in [0, 1] {
            let [x, y, dy, dx] = [(); 4].map(|_| device.random(F64, &[3, 7], Packed));
            let objective = || {
                ok(px_softmax(device.handle, x.arg(), axis, y.arg()));
                weighted_sum(&y, &dy)
            };
            objective();
            ok(px_softmax_backward(device.handle, y.arg(), axis, dy.arg(), PX_OVERWRITE, dx.arg()));
            expect_finite_differences("dx", &x, &dx, &objective);
        }
    }
}

fn check_logsumexp(case: &Case) {
    let x = case.uniform(case.dtype, case.shape, case.layouts[0], -8.0, 8.0);
    let (logits, rank) = (exacts(&x), case.shape.len());
    for axis in 0..rank {
        let expected: Vec<_> =
            lines(case.shape, axis).iter().map(|line| logsumexp(&pick(&logits, line))).collect();
        let (before, after) = (&case.shape[..axis], &case.shape[axis + 1..]);
        let dropped = case.output_of(case.dtype, &[before, after].concat());
        let kept = case.output_of(case.dtype.computed(), &[before, &[1], after].concat());
        ok(px_logsumexp(case.handle, x.arg(), axis as i32, dropped.arg()));
        ok(px_logsumexp(case.handle, x.arg(), axis as i32 - rank as i32, kept.arg()));
        [dropped, kept].iter().for_each(|found| expect_close("logsumexp", found, &expected));
    }
}

#[test]
fn logsumexp_along_each_axis() {
    for_cases(FLOATS, &SHAPES[1..], &check_logsumexp);
    for_large_cases(FLOATS, LARGE_SHAPES, &check_logsumexp);
}

#[test]
fn logsumexp_of_extreme_rows() {
    for device in devices() {
        for &dtype in FLOATS {
            let huge = dtype.largest();
            let rows = [
                ([-INFINITY; 3], -INFINITY),
                ([-INFINITY, 5.0, -INFINITY], 5.0),
                ([huge, -huge, huge], huge),
                ([-huge, -huge, -INFINITY], -huge),
                ([1.0, NAN, 2.0], NAN),
                ([-INFINITY, -INFINITY, NAN], NAN),
                ([INFINITY, NAN, 0.0], NAN),
                ([INFINITY, 0.0, INFINITY], INFINITY),
                ([INFINITY, -INFINITY, 1.0], INFINITY),
            ];
            // Padding puts the row in a vector's body, and in its tail.
            for (before, after) in [(0, 0), (5, 60), (64, 0)] {
                for (row, expected) in rows {
                    let line =
                        [&vec![-INFINITY; before], &row[..], &vec![-INFINITY; after]].concat();
                    let (x, out) = (device.vector(dtype, &line), device.vector(dtype, &[1.0]));
                    ok(px_logsumexp(device.handle, x.arg(), 0, out.arg()));
                    expect_same_reals(&format!("logsumexp of {row:?}"), &out.reals(), &[expected]);
                }
            }
        }
    }
}

#[test]
fn extreme_rows() {
    for device in devices() {
        for &dtype in FLOATS {
            let huge = dtype.largest();
            let rows = [
                ([-INFINITY; 3], [0.0; 3]),
                ([-INFINITY, 5.0, 5.0], [0.0, 0.5, 0.5]),
                ([huge, -huge, huge], [0.5, 0.0, 0.5]),
                ([-huge, -huge, -INFINITY], [0.5, 0.5, 0.0]),
                ([1.0, NAN, 2.0], [NAN; 3]),
                ([-INFINITY, -INFINITY, NAN], [NAN; 3]),
                ([INFINITY, 0.0, 1.0], [NAN; 3]),
            ];
            for (row, expected) in rows {
                let x = device.vector(dtype, &row);
                ok(px_softmax(device.handle, x.arg(), 0, x.arg()));
                expect_same_reals(&format!("softmax of {row:?}"), &x.reals(), &expected);
            }
        }
    }
}

/// Short, middling and long lines each have their own path. Some chunks of the long ones are all masked.
#[test]
fn extreme_lines_along_an_outer_axis() {
    for_large_cases(FLOATS, &[&[1100, 27], &[3, 2100]], &check_softmax);
    // The first, a middle and the last element of a line. All others are masked.
    let lines = [
        ([-INFINITY; 3], [0.0; 3]),
        ([-200.0, -INFINITY, -200.0], [0.5, 0.0, 0.5]),
        ([-900.0, 900.0, 0.0], [0.0, 1.0, 0.0]),
        ([-INFINITY, NAN, 2.0], [NAN; 3]),
        ([INFINITY, 0.0, 1.0], [NAN; 3]),
    ];
    for device in devices() {
        for (&dtype, shape) in
            FLOATS.iter().flat_map(|own| [3, 40, 1100].map(|rows| (own, [rows, 27])))
        {
            let (mut x, mut expected) = (vec![], vec![]);
            for index in 0..shape[0] * shape[1] {
                let (logits, shares) = lines[index % shape[1] % lines.len()];
                let which =
                    [0, shape[0] / 2, shape[0] - 1].iter().position(|&row| row == index / shape[1]);
                x.push(which.map_or(-INFINITY, |which| logits[which]));
                expected.push(which.map_or(0.0 * shares[0], |which| shares[which]));
            }
            let x = device.reals(dtype, &shape, Packed, &x);
            ok(px_softmax(device.handle, x.arg(), 0, x.arg()));
            expect_same_reals("softmax", &x.reals(), &expected);
        }
    }
}
