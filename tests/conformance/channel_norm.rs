use proptest::prelude::Strategy;

use self::Kind::*;
use crate::images::*;
use crate::prelude::*;
use crate::reference::channel_norm::*;
use crate::reference::norm::{input_gradient, normalized, statistics};

const EPS: f64 = 1e-5;
const MOMENTUM: f64 = 0.3;

type Operand<'a> = Option<&'a px_tensor>;

/// Where the statistics come from.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Batch,
    Running,
    Groups(usize),
}

const PROBLEMS: &[(&[usize], Kind)] = &[
    (&[2, 3, 4, 5], Batch),
    (&[5, 19], Batch),
    (&[1, 2, 7], Batch),
    (&[2, 19, 2, 3], Running),
    (&[1, 5], Running),
    (&[0, 3, 2, 2], Running),
    (&[2, 6, 3, 3], Groups(2)),
    (&[3, 18], Groups(1)),
    (&[2, 3, 5], Groups(3)),
    (&[0, 4, 2], Groups(2)),
    // Channels in whole vectors, which the CPU converts from bf16 in registers.
    (&[2, 32, 3, 3], Batch),
    (&[1, 32, 2, 1], Running),
    (&[2, 64, 2, 2], Groups(2)),
];

const LARGE_PROBLEMS: &[(&[usize], Kind)] = &[
    (&[2, 11, 31, 29], Batch),
    (&[3, 131, 7, 7], Batch),
    (&[301, 67], Batch),
    (&[2, 70, 13, 11], Running),
    (&[2, 134, 12, 11], Groups(2)),
    (&[131, 12, 13], Groups(4)),
];

impl Kind {
    fn sets(self, shape: &[usize]) -> Vec<Vec<usize>> {
        sets(shape, if let Groups(groups) = self { Some(groups) } else { None })
    }

    fn saved_shape(self, shape: &[usize]) -> Vec<usize> {
        if let Groups(groups) = self { vec![shape[0], groups] } else { vec![shape[1]] }
    }

    fn forward(
        self,
        device: &Device,
        [x, weight, bias]: [Operand; 3],
        [running_mean, running_variance]: [Operand; 2],
        [out, mean, rstd]: [Operand; 3],
    ) {
        ok(match self {
            Groups(groups) => {
                px_group_norm(device.handle, x, groups as i64, weight, bias, EPS, out, mean, rstd)
            }
            _ => px_batch_norm(
                device.handle,
                x,
                weight,
                bias,
                EPS,
                (self == Batch).into(),
                MOMENTUM,
                running_mean,
                running_variance,
                out,
                mean,
                rstd,
            ),
        });
    }

    fn backward(
        self,
        device: &Device,
        [x, weight, mean, rstd, dy]: [Operand; 5],
        mode: px_write_mode,
        [dx, dweight, dbias]: [Operand; 3],
    ) {
        ok(match self {
            Groups(groups) => px_group_norm_backward(
                device.handle,
                x,
                groups as i64,
                weight,
                mean,
                rstd,
                dy,
                mode,
                dx,
                dweight,
                dbias,
            ),
            _ => px_batch_norm_backward(
                device.handle,
                x,
                weight,
                (self == Batch).into(),
                mean,
                rstd,
                dy,
                mode,
                dx,
                dweight,
                dbias,
            ),
        });
    }
}

fn for_problems(check: fn(&Case, Kind)) {
    let is_small = skips_large();
    for (turn, &(shape, kind)) in PROBLEMS.iter().enumerate() {
        for_images(turn, shape, is_small, &|case| check(case, kind));
    }
    for (turn, &(shape, kind)) in LARGE_PROBLEMS.iter().enumerate().filter(|_| !is_small) {
        for_large_images(turn, shape, &|case| check(case, kind));
    }
    if !is_small {
        for_large_bf16_images(&[2, 288, 12, 11], &|case| check(case, Batch));
        for_large_bf16_images(&[2, 1056, 3, 3], &|case| check(case, Groups(3)));
    }
}

fn check_forward_of(case: &Case, kind: Kind, x: &Tensor) {
    let (values, sets, channels) = (exacts(x), kind.sets(case.shape), case.shape[1]);
    let members: Vec<_> = sets.iter().map(|set| gathered(&values, set)).collect();
    for (subset, _) in case.all_and_some() {
        let has = |bit: u64| subset & bit != 0;
        let (weight, weights) = case.per_channel(has(1), channels, 1.0);
        let (bias, biases) = case.per_channel(has(2), channels, 0.0);
        let running = [(4, -1.0), (8, 0.25)].map(|(bit, least)| {
            (kind == Running || kind == Batch && has(bit)).then(|| {
                case.uniform(case.either_dtype(), &[channels], case.layouts[2], least, 2.0)
            })
        });
        let old = running.each_ref().map(|running| running.as_ref().map_or(Vec::new(), exacts));
        let saved = [16, 32].map(|bit| {
            has(bit).then(|| case.output_of(case.either_dtype(), &kind.saved_shape(case.shape)))
        });
        let in_place = case.random_word() & 1 != 0;
        let out = if in_place { case.writable(x) } else { case.output() };
        let inputs =
            [if in_place { out.arg() } else { x.arg() }, optional(&weight), optional(&bias)];
        let outputs = [out.arg(), optional(&saved[0]), optional(&saved[1])];
        kind.forward(case, inputs, running.each_ref().map(optional), outputs);

        let (means, rstds): (Vec<_>, Vec<_>) = (0..sets.len())
            .map(|set| match kind {
                Running => {
                    (old[0][set], exact(1.0) / (old[1][set] + Estimate::rounded(EPS)).sqrt())
                }
                _ => statistics(&members[set], EPS, true),
            })
            .unzip();
        let mut expected =
            scattered(&sets, |set| normalized(&members[set], means[set], rstds[set]));
        for (index, value) in expected.iter_mut().enumerate() {
            let channel = channel_of(case.shape, index);
            *value = *value * weights[channel] + biases[channel];
        }
        expect_close("out", &out, &expected);
        saved[0].iter().for_each(|mean| expect_close("mean", mean, &means));
        saved[1].iter().for_each(|rstd| expect_close("rstd", rstd, &rstds));
        for (which, name) in ["running_mean", "running_variance"].into_iter().enumerate() {
            let Some(running) = &running[which] else { continue };
            let after = |(set, &old): (usize, &Estimate)| {
                if kind == Running {
                    return old;
                }
                let new = [means[set], unbiased_variance(&members[set], means[set])];
                if new[1].value.is_finite() { moved(old, new[which], MOMENTUM) } else { old }
            };
            expect_close(
                name,
                running,
                &old[which].iter().enumerate().map(after).collect::<Vec<_>>(),
            );
        }
    }
}

#[test]
fn forward() {
    for_problems(|case, kind| check_forward_of(case, kind, &case.first()));
}

/// The mean of the squares less the square of the mean would lose every digit here.
#[test]
fn a_large_mean_does_not_cancel_the_variance() {
    for_cases(&[F32], &[&[2, 4, 9]], &|case| {
        let x = case.uniform(F32, case.shape, case.layouts[0], 4000.0, 4002.0);
        [Batch, Groups(2)].into_iter().for_each(|kind| check_forward_of(case, kind, &x));
    });
}

#[test]
fn a_channel_that_is_not_finite_keeps_its_running_statistics() {
    for_images(0, &[2, 3, 4], true, &|case| {
        let mut values = case.random_reals(case.count(), -2.0, 2.0);
        (values[1], values[22]) = (NAN, INFINITY);
        check_forward_of(
            case,
            Batch,
            &case.reals(case.dtype, case.shape, case.layouts[2], &values),
        );
    });
}

/// With a saved mean, the CPU writes so large an output past the caches, in two blocks of channels.
#[test]
fn large_images_of_bf16_keep_subnormal_results() {
    if skips_large() {
        return;
    }
    for_large_bf16_images(&[3, 1056, 19, 18], &|case| {
        let channels = case.shape[1];
        let weight_of = |channel: usize| if channel % 37 == 5 { 2f64.powi(-130) } else { 1.5 };
        // Each channel lies 1 above and below its mean by turns, so its variance is 1.
        let (values, expected): (Vec<_>, Vec<_>) = (0..case.count())
            .map(|index| (channel_of(case.shape, index), [1.0, -1.0][index % 2]))
            .map(|(channel, sign)| ((channel % 11) as f64 + sign, sign * weight_of(channel)))
            .unzip();
        let x = case.reals(Bf16, case.shape, ChannelsLast, &values);
        let weights: Vec<_> = (0..channels).map(weight_of).collect();
        let weight = case.reals(F32, &[channels], Packed, &weights);
        let (out, mean) = (case.output(), case.output_of(F32, &[channels]));
        Batch.forward(
            case,
            [x.arg(), weight.arg(), None],
            [None; 2],
            [out.arg(), mean.arg(), None],
        );
        assert!(exacts(&out).iter().map(|found| found.value).eq(expected));
    });
}

fn check_backward(case: &Case, kind: Kind) {
    let (x, dy, sets, channels) =
        (case.first(), case.second(), kind.sets(case.shape), case.shape[1]);
    let [mean, rstd] = [-0.5, 0.5].map(|least| {
        case.uniform(
            case.either_dtype(),
            &kind.saved_shape(case.shape),
            case.layouts[1],
            least,
            1.0,
        )
    });
    let [values, gradients, means, rstds] = [&x, &dy, &mean, &rstd].map(exacts);
    let unit =
        scattered(&sets, |set| normalized(&gathered(&values, &sets[set]), means[set], rstds[set]));
    let by_channel = Batch.sets(case.shape);
    let channel_sums = |term: &dyn Fn(usize) -> Estimate| -> Vec<_> {
        by_channel.iter().map(|set| sum(set.iter().map(|&index| term(index)))).collect()
    };
    for variant @ (subset, mode) in case.all_and_some() {
        let (weight, weights) = case.per_channel(subset & 8 != 0, channels, 1.0);
        let weighted: Vec<_> = (0..case.count())
            .map(|index| gradients[index] * weights[channel_of(case.shape, index)])
            .collect();
        let expected = [
            scattered(&sets, |set| {
                let [unit, weighted] = [&unit, &weighted].map(|all| gathered(all, &sets[set]));
                match kind {
                    Running => weighted.into_iter().map(|dy| dy * rstds[set]).collect(),
                    _ => input_gradient(&unit, &weighted, rstds[set], true),
                }
            }),
            channel_sums(&|index| gradients[index] * unit[index]),
            channel_sums(&|index| gradients[index]),
        ];
        let run = |x: &Tensor, dy: &Tensor, mode, outputs: [Operand; 3]| {
            let inputs = [x.arg(), optional(&weight), mean.arg(), rstd.arg(), dy.arg()];
            kind.backward(case, inputs, mode, outputs);
        };
        let shapes = [case.shape, &[channels], &[channels]];
        case.check_gradients(variant, shapes, &expected, |outputs| run(&x, &dy, mode, outputs));

        let replaces_x = mode == PX_OVERWRITE;
        let dx = case.writable(if replaces_x { &x } else { &dy });
        let dweight = case.output_of(case.dtype, &[channels]);
        let (x, dy) = if replaces_x { (&dx, &dy) } else { (&x, &dx) };
        run(x, dy, PX_OVERWRITE, [dx.arg(), dweight.arg(), None]);
        expect_close("dx in place", &dx, &expected[0]);
        expect_close("dweight beside a dx in place", &dweight, &expected[1]);
    }
}

#[test]
fn backward() {
    for_problems(check_backward);
}

#[test]
fn any_shape_matches_the_reference() {
    let problems = ([2..4usize, 1..8, 1..4, 1..6], 1..4usize, 0..3usize).prop_map(
        |([batch, size, height, width], groups, kind)| {
            ([batch, groups * size, height, width], [Batch, Running, Groups(groups)][kind])
        },
    );
    for_any_images(
        problems,
        |problem| problem.0,
        |case, &(_, kind)| {
            check_forward_of(case, kind, &case.first());
            check_backward(case, kind);
        },
    );
}

#[test]
fn backward_matches_finite_differences() {
    let shapes: [&[usize]; 3] = [&[2, 4, 3], &[4], &[4]];
    for device in devices() {
        for kind in [Batch, Running, Groups(2)] {
            let inputs @ [x, weight, _] = &shapes.map(|shape| device.random(F64, shape, Packed));
            let gradients = &shapes.map(|shape| device.poisoned(F64, shape, Packed));
            let [y, dy] = [(); 2].map(|_| device.random(F64, shapes[0], Packed));
            let [mean, rstd] =
                [(); 2].map(|_| device.poisoned(F64, &kind.saved_shape(shapes[0]), Packed));
            let running = [(); 2].map(|_| device.uniform(F64, &[4], Packed, 0.5, 1.5));
            let objective = || {
                let outputs = [&y, &mean, &rstd].map(Tensor::arg);
                kind.forward(
                    &device,
                    inputs.each_ref().map(Tensor::arg),
                    running.each_ref().map(Tensor::arg),
                    outputs,
                );
                weighted_sum(&y, &dy)
            };
            objective();
            let saved = [x, weight, &mean, &rstd, &dy].map(Tensor::arg);
            kind.backward(&device, saved, PX_OVERWRITE, gradients.each_ref().map(Tensor::arg));
            for (input, gradient) in inputs.iter().zip(gradients) {
                expect_finite_differences(&format!("{kind:?}"), input, gradient, &objective);
            }
        }
    }
}
