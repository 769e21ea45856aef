//! Training gives the CPU's results, in as few calls of the driver as promised.

use crate::prelude::*;

test_on_both_vendors!(
    a_warm_step_is_one_graph_launch,
    new_sequences_replace_the_oldest_graphs,
    philox_gives_the_cpus_bits,
    every_optimizer_follows_the_cpus_loss,
);

fn a_warm_step_is_one_graph_launch(gpu: &Vendor) {
    for method in [PX_OPTIMIZER_GD, PX_OPTIMIZER_SGD, PX_OPTIMIZER_ADAM, PX_OPTIMIZER_ADAMW] {
        let device = gpu.open(0);
        let trainer = Trainer::new(&device, method);
        (0..3).for_each(|_| trainer.step());
        let allocations = device.memory_stats().allocations;
        let names = [
            c"graph_launches",
            c"launches",
            c"vendor_products",
            c"synchronizations",
            c"allocations",
        ];
        let costs = counted(names, || (0..10).for_each(|_| trainer.step()));
        assert_eq!(costs, [10, 0, 0, 0, 0], "{names:?} of method {method}");
        assert_eq!(device.memory_stats().allocations, allocations);
    }
}

/// Inputs at another address make another sequence.
fn new_sequences_replace_the_oldest_graphs(gpu: &Vendor) {
    let device = gpu.open(0);
    let trainer = Trainer::new(&device, PX_OPTIMIZER_SGD);
    let inputs = zeros(&device, PX_MEMORY_DEVICE, 64 * 200).buffer;
    let output = device.poisoned(F32, &[1, 4], Packed);
    let predict = |place: usize| {
        let x = px_tensor { offset: 256 * place as u64, ..view(inputs, F32, &[1, 12]) };
        // SAFETY: one input and one output.
        ok(unsafe { px_model_predict(trainer.model, &x, 1, &output.raw, 1) });
    };
    let graphs = |places: &[usize]| {
        counted([c"graph_launches"], || places.iter().copied().for_each(predict))[0]
    };
    (0..63).for_each(|place| assert_eq!(graphs(&[place, place]), 1));
    let objects = counter(c"live_objects");
    for place in (63..199).step_by(2) {
        assert_eq!(graphs(&[0, place, place + 1, place, place + 1]), 3);
    }
    assert_eq!(counter(c"live_objects"), objects + 1);
}

fn philox_gives_the_cpus_bits(gpu: &Vendor) {
    let draws = |device: Device| {
        // An odd start, just below where the counter carries into its high word.
        let (seed, stage, item, first) = (u64::MAX - 5, 7, 1 << 40, (1 << 33) - 101);
        let [words, fractions] = [U64, F32].map(|dtype| device.poisoned(dtype, &[9, 77], Padded));
        let dropped = device.reals(F32, &[693], Packed, &[1.0; 693]);
        ok(px_philox_fill(device.handle, seed, stage, item, first, words.arg()));
        ok(px_random_uniform(device.handle, seed, stage, item, first, fractions.arg()));
        ok(px_dropout(device.handle, seed, stage, item, first, dropped.arg(), 0.5, dropped.arg()));
        [words.bits(), fractions.bits(), dropped.bits()]
    };
    assert_eq!(draws(gpu.open(0)), draws(Device::cpu()));
}

fn every_optimizer_follows_the_cpus_loss(gpu: &Vendor) {
    const STEPS: usize = 10;
    for method in [PX_OPTIMIZER_GD, PX_OPTIMIZER_SGD, PX_OPTIMIZER_ADAM, PX_OPTIMIZER_LBFGS] {
        let [found, expected] = [gpu.open(0), Device::cpu()]
            .map(|device| Trainer::new(&device, method).loss_curve(STEPS));
        assert!(expected[STEPS - 1] < 0.9 * expected[0], "method {method} learns: {expected:?}");
        let is_close =
            |(found, expected): (&f64, &f64)| (found - expected).abs() <= 1e-4 * expected;
        assert!(
            found.iter().zip(&expected).all(is_close),
            "method {method}: {found:?}, not {expected:?}"
        );
    }
}
