use crate::prelude::*;
use crate::recurrent::{any_width, chance, reals_or_zeros};
use crate::reference::retention::Retention;

/// Batch, length, heads, key channels and value channels.
const SIZES: Shapes = &[
    &[0, 2, 1, 2, 3],
    &[1, 2, 0, 2, 3],
    &[2, 0, 2, 3, 2],
    &[2, 1, 3, 5, 17],
    &[2, 7, 2, 18, 3],
    &[1, 64, 1, 2, 3],
    &[1, 97, 2, 3, 2],
];
const NAMES: [&str; 4] = ["q", "k", "v", "initial"];
const EPS: f64 = 0.125;

struct Problem<'a> {
    case: &'a Case<'a>,
    reference: Retention,
    is_standard: bool,
    /// In the order of `NAMES`.
    operands: [Option<Tensor>; 4],
    shapes: [[usize; 4]; 4],
}

impl<'a> Problem<'a> {
    fn new(case: &'a Case) -> Self {
        let sizes @ [batch, length, heads, keys, values] = case.shape.try_into().unwrap();
        let by_key = [batch, length, heads, keys];
        let shapes = [by_key, by_key, [batch, length, heads, values], [batch, heads, keys, values]];
        let operands: [_; 4] = std::array::from_fn(|at| {
            let dtype = if at < 3 { case.dtype } else { any_width(case) };
            (at < 3 || chance(case, 2))
                .then(|| case.uniform(dtype, &shapes[at], case.layouts[at % 2], -1.0, 1.0))
        });
        let is_standard = chance(case, 3);
        let decay = |head: usize| match is_standard {
            true => 1.0 - power_of_two(-5 - head as i32),
            false => [0.0, 0.7, 0.9, 1.0][case.random_word() as usize % 4],
        };
        let reference = Retention {
            sizes,
            decays: (0..heads).map(decay).collect(),
            operands: std::array::from_fn(|at| reals_or_zeros(&operands[at], &shapes[at])),
        };
        Self { case, reference, is_standard, operands, shapes }
    }

    fn decays(&self) -> &[f64] {
        if self.is_standard { &[] } else { &self.reference.decays }
    }

    fn forward(&self, [q, k, v, initial, y, last]: [Option<&px_tensor>; 6]) -> px_status {
        // SAFETY: NULL, or a decay for each head.
        unsafe {
            px_retnet_forward(
                self.case.handle,
                q,
                k,
                v,
                self.decays().as_ptr(),
                self.decays().len(),
                initial,
                y,
                last,
            )
        }
    }

    fn check_forward(&self) -> Tensor {
        let (case, [expected_y, expected_last]) = (self.case, self.reference.forward());
        let ([q, k, v, mut initial], y) =
            (self.operands.each_ref().map(optional), case.output_of(case.dtype, &self.shapes[2]));
        let replaced =
            self.operands[3].as_ref().filter(|_| chance(case, 2)).map(|given| case.writable(given));
        let fresh = chance(case, 2).then(|| case.output_of(any_width(case), &self.shapes[3]));
        let last = replaced.as_ref().or(fresh.as_ref());
        initial = optional(&replaced).or(initial);
        ok(self.forward([q, k, v, initial, y.arg(), last.and_then(Tensor::arg)]));
        expect_close("y", &y, &expected_y);
        last.iter().for_each(|last| expect_close("last", last, &expected_last));
        y
    }

    fn check_backward(&self) {
        let (case, [q, k, v, initial]) = (self.case, self.operands.each_ref().map(optional));
        let dy = case.random(any_width(case), &self.shapes[2], case.layouts[1]);
        let dlast =
            chance(case, 2).then(|| case.random(any_width(case), &self.shapes[3], case.layouts[0]));
        let of_last: Vec<_> =
            reals_or_zeros(&dlast, &self.shapes[3]).into_iter().map(exact).collect();
        let (expected, mode) =
            (self.reference.backward(&exacts(&dy), &of_last), MODES[usize::from(chance(case, 2))]);
        let outputs = self
            .shapes
            .map(|shape| (!chance(case, 5)).then(|| case.gradient(mode, any_width(case), &shape)));
        let [a, b, c, d] = outputs.each_ref().map(|output| output.as_ref().and_then(Gradient::arg));
        let (handle, dy, dlast) = (case.handle, dy.arg(), optional(&dlast));
        // SAFETY: NULL, or a decay for each head.
        ok(unsafe {
            px_retnet_backward(
                handle,
                q,
                k,
                v,
                self.decays().as_ptr(),
                self.decays().len(),
                initial,
                dy,
                dlast,
                mode,
                a,
                b,
                c,
                d,
            )
        });
        for (at, output) in outputs.iter().enumerate() {
            output.iter().for_each(|output| output.expect(NAMES[at], &expected[at]));
        }
    }

    fn check_relevance(&self, y: &Tensor) {
        let (case, [q, k, v, initial]) = (self.case, self.operands.each_ref().map(optional));
        let given = case.uniform(any_width(case), &y.shape, case.layouts[1], -1.0, 1.0);
        let expected = self.reference.relevance(&y.reals(), &given.reals(), EPS);
        let outputs = [0, 1, 2].map(|at| {
            (!chance(case, 5)).then(|| case.output_of(any_width(case), &self.shapes[at]))
        });
        let ([a, b, c], y, given) = (outputs.each_ref().map(optional), y.arg(), given.arg());
        // SAFETY: NULL, or a decay for each head.
        ok(unsafe {
            px_retnet_lrp(
                case.handle,
                q,
                k,
                v,
                self.decays().as_ptr(),
                self.decays().len(),
                initial,
                y,
                given,
                EPS,
                a,
                b,
                c,
            )
        });
        for (at, output) in outputs.iter().enumerate() {
            output.iter().for_each(|output| expect_close(NAMES[at], output, &expected[at]));
        }
    }

    fn check(&self) {
        self.check_relevance(&self.check_forward());
        self.check_backward();
    }

    fn scores(&self, dtype: Dtype) -> Tensor {
        let ([batch, length, heads, _], [q, k, ..]) =
            (self.shapes[0], self.operands.each_ref().map(optional));
        let scores = self.case.output_of(dtype, &[batch, heads, length, length]);
        // SAFETY: NULL, or a decay for each head.
        ok(unsafe {
            px_retnet_scores(
                self.case.handle,
                q,
                k,
                self.decays().as_ptr(),
                self.decays().len(),
                scores.arg(),
            )
        });
        scores
    }
}

/// Layouts take turns.
fn for_problems(dtypes: &[Dtype], check: &dyn Fn(Problem)) {
    for device in devices() {
        let mut layouts = LAYOUTS.iter().cycle();
        for (shape, &dtype) in
            SIZES.iter().flat_map(|shape| dtypes.iter().map(move |dtype| (shape, dtype)))
        {
            check(Problem::new(&Case {
                device: &device,
                dtype,
                shape,
                layouts: *layouts.next().unwrap(),
            }));
        }
    }
}

#[test]
fn all_passes() {
    for_problems(FLOATS, &|problem| problem.check());
    for_large_cases(&[F32, F64], &[&[2, 50, 4, 21, 35], &[1, 5, 2, 70, 133]], &|case| {
        Problem::new(case).check()
    });
}

#[test]
fn scores() {
    for_problems(FLOATS, &|problem| {
        let scores = problem.scores(any_width(problem.case));
        // The product is stored before it decays.
        let roundoff = scores.dtype.roundoff() / scores.dtype.computed().roundoff();
        let least = scores.dtype.ulp(0.0) / scores.dtype.computed().roundoff();
        let widened = |score: Estimate| Estimate {
            error: score.error + roundoff * score.value.abs() + least,
            ..score
        };
        expect_close(
            "scores",
            &scores,
            &problem.reference.scores().into_iter().map(widened).collect::<Vec<_>>(),
        );
    });
}

#[test]
fn the_parallel_form_agrees() {
    for_problems(&[F32, F64], &|mut problem| {
        problem.reference.operands[3].fill(0.0);
        let case = problem.case;
        let (scores, y) =
            (problem.scores(case.dtype), case.output_of(case.dtype, &problem.shapes[2]));
        ok(px_retnet_readout(case.handle, scores.arg(), optional(&problem.operands[2]), y.arg()));
        expect_close("y", &y, &problem.reference.forward()[0]);
    });
}

#[test]
fn steps_and_pieces_agree() {
    let device = Device::open();
    let case = Case { device: &device, dtype: F32, shape: &[2, 70, 2, 5, 3], layouts: [Packed; 3] };
    for piece in [1, 23] {
        let problem = Problem::new(&case);
        let state = device.reals(F32, &problem.shapes[3], Packed, &problem.reference.operands[3]);
        let ([q, k, v, _], y) =
            (problem.operands.each_ref().map(optional), case.output_of(F32, &problem.shapes[2]));
        for start in (0..70).step_by(piece) {
            let [q, k, v, y] = [q, k, v, y.arg()].map(|whole| {
                let (mut part, count) = (*whole.unwrap(), (70 - start).min(piece as i64));
                // SAFETY: two structs.
                ok(unsafe { px_view_slice(whole.unwrap(), 1, start, count, &mut part) });
                part
            });
            ok(problem.forward([Some(&q), Some(&k), Some(&v), state.arg(), Some(&y), state.arg()]));
        }
        let [expected_y, expected_last] = problem.reference.forward();
        expect_close("y", &y, &expected_y);
        expect_close("last", &state, &expected_last);
    }
}

#[test]
fn a_nan_does_not_reach_earlier_steps() {
    for device in devices() {
        let case =
            Case { device: &device, dtype: F32, shape: &[1, 9, 1, 2, 2], layouts: [Packed; 3] };
        for spoilt in [1, 2] {
            let mut problem = Problem::new(&case);
            (problem.is_standard, problem.reference.decays) = (false, vec![0.9]);
            problem.reference.operands[spoilt][2 * 4] = NAN;
            problem.operands[spoilt]
                .as_ref()
                .unwrap()
                .set_reals(&problem.reference.operands[spoilt]);
            assert!(problem.check_forward().reals()[..2 * 4].iter().all(|y| y.is_finite()));
        }
    }
}

#[test]
fn the_reference_matches_finite_differences() {
    let device = Device::cpu();
    let case = Case { device: &device, dtype: F64, shape: &[2, 4, 2, 3, 2], layouts: [Packed; 3] };
    let mut problem = Problem::new(&case);
    problem.reference.decays = vec![0.7, 0.9];
    let weights = [2, 3].map(|at| exacts(&device.random(F64, &problem.shapes[at], Packed)));
    for (at, gradient) in problem.reference.backward(&weights[0], &weights[1]).iter().enumerate() {
        let operand = device.vector(F64, &problem.reference.operands[at]);
        let objective = || {
            let mut moved = problem.reference.clone();
            moved.operands[at] = operand.reals();
            reference::reduce::dot(&moved.forward().concat(), &weights.concat()).value
        };
        let gradient: Vec<_> = gradient.iter().map(|each| each.value).collect();
        expect_finite_differences(NAMES[at], &operand, &device.vector(F64, &gradient), &objective);
    }
}

#[test]
fn bad_decays_and_states() {
    let device = Device::open();
    let case = Case { device: &device, dtype: F32, shape: &[1, 2, 2, 3, 4], layouts: [Packed; 3] };
    let (mut problem, y) = (Problem::new(&case), case.output_of(F32, &[1, 2, 2, 4]));
    let (before, turned) = (y.bits(), case.random(F32, &[1, 2, 4, 3], Packed));
    let run = |problem: &Problem, initial| {
        let [q, k, v, _] = problem.operands.each_ref().map(optional);
        problem.forward([q, k, v, initial, y.arg(), None])
    };
    refused(run(&problem, turned.arg()), PX_ERROR_SHAPE, &["initial_state", "[1, 2, 3, 4]"]);
    for decay in [-0.1, 1.5, NAN] {
        (problem.is_standard, problem.reference.decays) = (false, vec![0.5, decay]);
        refused(run(&problem, None), PX_ERROR_ARGUMENT, &[&format!("decay of head 1 is {decay}")]);
    }
    problem.reference.decays = vec![0.5];
    refused(run(&problem, None), PX_ERROR_ARGUMENT, &["decay_count is 1", "heads (2)"]);
    let many = case.random(F32, &[1, 1, 65, 1], Packed);
    let operands = [many.arg(), many.arg(), many.arg(), None, y.arg(), None];
    refused(problem.forward(operands), PX_ERROR_SHAPE, &["65 heads"]);
    assert_eq!(y.bits(), before);
}
