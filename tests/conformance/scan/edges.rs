//! Known answers, extreme values, and what is refused.

use super::ops::*;
use super::{Problem, packed_case};
use crate::prelude::*;

/// Past a vector's lanes.
const CHANNELS: usize = 35;

/// One sample whose channels all have these steps.
fn steps(device: &Device, values: &[f64], channels: usize) -> Tensor {
    let repeated: Vec<_> = values.iter().flat_map(|&value| vec![value; channels]).collect();
    device.reals(F32, &[1, values.len(), channels], Packed, &repeated)
}

fn constant(device: &Device, shape: &[usize], value: f64) -> Tensor {
    device.uniform(F32, shape, Packed, value, value)
}

/// The answers are given to six decimals.
#[track_caller]
fn expect_steps(what: &str, found: &Tensor, expected: &[f64]) {
    for (index, found) in found.reals().into_iter().enumerate() {
        let expected = expected[index / CHANNELS];
        assert!((found - expected).abs() < 1e-6, "{what}[{index}] is {found}, expected {expected}");
    }
}

/// The inputs of a Mamba of three steps and one state, with b = c = 1 and d = 0.
fn one_state(device: &Device, z: f64, a: f64) -> [Tensor; 6] {
    let [b, c] = [(); 2].map(|()| steps(device, &[1.0; 3], 1));
    let [x, z] = [[1.0, 2.0, 3.0], [z; 3]].map(|values| steps(device, &values, CHANNELS));
    [x, z, constant(device, &[CHANNELS, 1], a), b, c, constant(device, &[CHANNELS], 0.0)]
}

fn without_state(inputs: &[Tensor]) -> Vec<Arg<'_>> {
    inputs.iter().map(Tensor::arg).chain([None]).collect()
}

#[test]
fn mamba_forgets_at_once_under_a_steep_decay() {
    for device in devices() {
        let (inputs, y) =
            (one_state(&device, 0.541325, -200.0), steps(&device, &[NAN; 3], CHANNELS));
        ok((MAMBA.forward)(&device, &without_state(&inputs), [y.arg(), None]));
        expect_steps("y", &y, &[1.0, 2.0, 3.0]);
    }
}

#[test]
fn mamba_sends_gradients_back_through_every_step() {
    for device in devices() {
        let inputs = one_state(&device, 0.0, -1.0);
        let [dy, dx, dz] = [1.0, NAN, NAN].map(|value| steps(&device, &[value; 3], CHANNELS));
        // With dz it takes the path that computes the states again.
        for dz in [None, dz.arg()] {
            let gradients = [dx.arg(), dz, None, None, None, None, None];
            ok((MAMBA.backward)(&device, &without_state(&inputs), [dy.arg(), None], 0, &gradients));
            expect_steps("dx", &dx, &[1.213008, 1.039721, std::f64::consts::LN_2]);
        }
    }
}

#[test]
fn rwkv_takes_keys_whose_exponentials_overflow_or_vanish() {
    for device in devices() {
        let [w, u] = [0.5, 0.0].map(|value| constant(&device, &[CHANNELS], value));
        let (v, dy) = (steps(&device, &[1.0, 3.0], CHANNELS), steps(&device, &[1.0; 2], CHANNELS));
        let zeros = constant(&device, &[1, 3, CHANNELS], 0.0);
        for (key, state) in [100.0, -200.0, 1e30, -1e30]
            .into_iter()
            .flat_map(|key| [(key, None), (key, zeros.arg())])
        {
            let [k, wkv, dk, dv] =
                [key, NAN, NAN, NAN].map(|value| steps(&device, &[value; 2], CHANNELS));
            let inputs = [None, k.arg(), v.arg(), w.arg(), u.arg(), state];
            ok((RWKV.forward)(&device, &inputs, [wkv.arg(), None]));
            expect_steps("wkv", &wkv, &[1.0, 2.0]);
            ok((RWKV.backward)(
                &device,
                &inputs,
                [dy.arg(), None],
                0,
                &[None, dk.arg(), dv.arg(), None, None, None],
            ));
            expect_steps("dk", &dk, &[-0.5, 0.5]);
            expect_steps("dv", &dv, &[1.5, 0.5]);
        }
    }
}

/// Subtracting the decay from an exponent of 100 would round it away.
#[test]
fn rwkv_keeps_a_slow_decay_under_a_large_key() {
    let (device, length, decay) = (Device::open(), 1000, F32.round(3e-6));
    let mut keys = vec![-INFINITY; length];
    (keys[0], keys[length - 1]) = (100.0, 100.0);
    let mut values = vec![0.0; length];
    values[0] = 1.0;
    let [k, v, y] = [&keys, &values, &values].map(|values| steps(&device, values, 1));
    let [w, u] = [decay, 0.0].map(|value| constant(&device, &[1], value));
    ok((RWKV.forward)(&device, &[None, k.arg(), v.arg(), w.arg(), u.arg(), None], [y.arg(), None]));
    let (found, expected) =
        (y.reals()[length - 1], 1.0 / (1.0 + libm::exp(decay * (length - 2) as f64)));
    // A rounding in each step; without the decay it would be off by 7e-4.
    assert!(
        (found - expected).abs() < length as f64 * F32.roundoff(),
        "{found}, expected {expected}"
    );
}

#[test]
fn a_nan_reaches_only_its_own_channel_and_later_steps() {
    let device = Device::open();
    for scan in SCANS {
        let case = packed_case(&device, F32, &[1, 4, 3, 3]);
        let problem = Problem::new(scan, &case, true);
        let x = problem.tensors[scan.explained].as_ref().unwrap();
        let mut values = x.reals();
        values[2 * 3 + 1] = NAN;
        x.set_reals(&values);
        for (index, y) in problem.forward()[0].reals().into_iter().enumerate() {
            assert_eq!(y.is_nan(), matches!(index % 12, 7 | 10), "y[{index}]");
        }
    }
}

#[test]
fn a_decay_above_one_is_a_fault() {
    let device = Device::open();
    for (scan, index, bad, words) in
        [(&MAMBA, 2, 0.5, "a has a positive"), (&RWKV, 3, -0.5, "w has a negative")]
    {
        let case = packed_case(&device, F32, &[1, 2, 70, 2]);
        let problem = Problem::new(scan, &case, true);
        let ([y, _], decays) = (problem.forward(), problem.tensors[index].as_ref().unwrap());
        let mut values = decays.reals();
        *values.last_mut().unwrap() = bad;
        decays.set_reals(&values);
        let (inputs, out) = (problem.args(), case.output_of(F32, &y.shape));
        let mut gradients = vec![None; inputs.len()];
        gradients[scan.explained] = out.arg();
        device.expect_data_fault((scan.forward)(&device, &inputs, [out.arg(), None]), &[words]);
        device.expect_data_fault(
            (scan.backward)(&device, &inputs, [y.arg(), None], 0, &gradients),
            &[words],
        );
        device.expect_data_fault(
            scan.lrp.unwrap()(&device, &inputs, [y.arg(), y.arg(), out.arg()], 0.1),
            &[words],
        );
    }
}

#[test]
fn states_of_the_wrong_shape_or_dtype_and_bad_parameters_are_refused() {
    let device = Device::open();
    for scan in SCANS {
        let case = packed_case(&device, F16, &[2, 3, 4, 5]);
        let problem = Problem::new(scan, &case, true);
        let ([y, last], shape) = (problem.forward(), &problem.state().shape);
        let (before, none) = (y.bits(), vec![None; problem.tensors.len()]);
        let grown = |axis: usize| {
            let mut shape = shape.clone();
            shape[axis] += 2;
            (device.random(F32, &shape, Packed), PX_ERROR_SHAPE)
        };
        for (bad, status) in
            [grown(0), grown(1), grown(2), (device.random(F16, shape, Packed), PX_ERROR_DTYPE)]
        {
            let mut inputs = problem.args();
            refused(
                (scan.forward)(&device, &inputs, [y.arg(), bad.arg()]),
                status,
                &["final_state"],
            );
            refused(
                (scan.backward)(&device, &inputs, [y.arg(), bad.arg()], 0, &none),
                status,
                &["dfinal_state"],
            );
            *inputs.last_mut().unwrap() = bad.arg();
            refused(
                (scan.forward)(&device, &inputs, [y.arg(), last.arg()]),
                status,
                &["initial_state"],
            );
        }
        refused(
            (scan.backward)(&device, &problem.args(), [y.arg(), None], 2, &none),
            PX_ERROR_ARGUMENT,
            &["mode is 2"],
        );
        let out = case.output_of(F16, &case.shape[..3]);
        for (lrp, eps) in scan.lrp.into_iter().flat_map(|lrp| [(lrp, -1.0), (lrp, NAN)]) {
            refused(
                lrp(&device, &problem.args(), [y.arg(), y.arg(), out.arg()], eps),
                PX_ERROR_ARGUMENT,
                &["eps"],
            );
        }
        assert_eq!(y.bits(), before);
    }
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let device = Device::open();
    for (scan, inner, words) in [
        (&MAMBA, 0, "state size is 0"),
        (&MAMBA, 257, "state size is 257"),
        (&CONV, 257, "kernel size is 257"),
        (&SHIFT, 0, "mu"),
    ] {
        let shape = [1, 1, 1, inner];
        let case = packed_case(&device, F32, &shape);
        let problem = Problem::new(scan, &case, true);
        let y = problem.like_output(F32);
        refused(
            (scan.forward)(&device, &problem.args(), [y.arg(), None]),
            PX_ERROR_SHAPE,
            &[words],
        );
    }
}

/// With all gradients wanted, which needs the most.
#[test]
fn the_workspace_holds_no_state_for_each_step() {
    let workspace = |length: usize| {
        let (device, shape) = (Device::open(), [1, length, 64, 32]);
        let case = packed_case(&device, F32, &shape);
        let problem = Problem::new(&MAMBA, &case, true);
        let dy = problem.like_output(F32);
        let gradients: Vec<_> =
            problem.described.iter().map(|input| case.output_of(F32, &input.shape)).collect();
        let before = device.memory_stats().bytes_in_use;
        let outputs: Vec<_> = gradients.iter().map(Tensor::arg).collect();
        ok((MAMBA.backward)(&device, &problem.args(), [dy.arg(), None], 0, &outputs));
        (device.memory_stats().peak_bytes - before) as usize
    };
    let (short, long) = (workspace(32), workspace(320));
    assert!(
        long <= 10 * short && long - short < (320 - 32) * 64 * 32 * 4 / 8,
        "{short} and {long} bytes"
    );
}
