//! A driver that fails while the device is open.

use std::mem::MaybeUninit;

use crate::prelude::*;

test_on_both_vendors!(
    the_device_outlives_running_out_of_memory,
    a_lost_device_stays_lost,
    steps_run_without_a_capture,
    products_run_without_an_algorithm,
);

const MEBIBYTE: usize = 1 << 20;

fn try_allocating(device: &Device, bytes: usize) -> px_status {
    px_buffer_alloc(device.handle, PX_MEMORY_DEVICE, bytes, Some(&mut MaybeUninit::uninit()))
}

fn the_device_outlives_running_out_of_memory(gpu: &Vendor) {
    set_variable("EMULATOR_MEMORY", (8 * MEBIBYTE).to_string());
    let device = gpu.open(0);
    let held = zeros(&device, PX_MEMORY_DEVICE, 5 * MEBIBYTE / 4);
    refused(try_allocating(&device, 4 * MEBIBYTE), PX_ERROR_OUT_OF_MEMORY, &["4194304 bytes"]);
    assert_eq!(device.memory_stats().bytes_in_use, 5 * MEBIBYTE as u64);
    expect_working(&device);

    // The pool has to give up the block that it keeps, which is of another size.
    ok(px_buffer_free(held.buffer));
    ok(try_allocating(&device, 4 * MEBIBYTE));
}

fn a_lost_device_stays_lost(gpu: &Vendor) {
    let device = gpu.open(0);
    let x = zeros(&device, PX_MEMORY_DEVICE, 4);
    ok(fill(&device, 1.0, &x));
    inject("lost");
    refused(px_device_synchronize(device.handle), PX_ERROR_DEVICE_LOST, &["ILLEGAL_ADDRESS"]);
    inject("");

    let expect_lost = |status| refused(status, PX_ERROR_DEVICE_LOST, &["ILLEGAL_ADDRESS"]);
    expect_lost(fill(&device, 2.0, &x));
    expect_lost(read_bytes(&x, &mut [0; 16]));
    expect_lost(try_allocating(&device, 16));
    expect_lost(px_device_synchronize(device.handle));
    ok(px_buffer_free(x.buffer));
    drop(device);
    assert_eq!(counter(c"live_objects"), 0);
    expect_working(&gpu.open(1));
}

fn steps_run_without_a_capture(gpu: &Vendor) {
    let train = || {
        let (device, mut weights) = (gpu.open(0), Vec::new());
        let [graphs] = counted([c"graph_launches"], || {
            let trainer = Trainer::new(&device, PX_OPTIMIZER_ADAM);
            (0..5).for_each(|_| trainer.step());
            weights = trainer.weights();
        });
        (graphs > 0, weights)
    };
    let (used_graphs, expected) = train();
    assert!(used_graphs);
    inject("no-capture");
    let (used_graphs, found) = train();
    assert!(!used_graphs);
    expect_same_reals("weights", &found, &expected);
}

fn products_run_without_an_algorithm(gpu: &Vendor) {
    inject("no-algorithm");
    let [products] = counted([c"vendor_products"], || expect_right_dense_layer(&gpu.open(0)));
    // hipBLAS is not asked for an algorithm.
    assert_eq!(products, i64::from(gpu.kind == PX_DEVICE_HIP));
}
