//! A driver that fails while the device is open.

use std::mem::MaybeUninit;

use crate::prelude::*;

test_on_both_vendors!(
    the_device_outlives_running_out_of_memory,
    the_pool_makes_room_for_the_vendors_libraries,
    a_grid_that_does_not_fit_leaves_its_output,
    opening_reports_running_out_of_memory,
    a_lost_device_stays_lost,
    a_product_reports_a_lost_device,
    every_fatal_status_loses_the_device,
    a_device_is_freed_after_its_driver_has_gone,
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
    gpu.expect_no_error_left();
    assert_eq!(device.memory_stats().bytes_in_use, 5 * MEBIBYTE as u64);
    expect_working(&device);

    // The pool has to give up the block that it keeps, which is of another size.
    ok(px_buffer_free(held.buffer));
    ok(try_allocating(&device, 4 * MEBIBYTE));
}

fn the_pool_makes_room_for_the_vendors_libraries(gpu: &Vendor) {
    set_variable("EMULATOR_MEMORY", (80 * MEBIBYTE).to_string());
    let train = |fault: &str| {
        let (device, mut losses) = (gpu.open(0), Vec::new());
        ok(px_buffer_free(zeros(&device, PX_MEMORY_DEVICE, 44 * MEBIBYTE / 4).buffer));
        inject(fault);
        let costs = counted([c"graph_launches", c"vendor_products"], || {
            losses = Trainer::new(&device, PX_OPTIMIZER_SGD).loss_curve(3);
        });
        (costs[0], costs[1] > 0, losses)
    };
    let expected = train("");
    for call in ["module", "launch", "graph", "heuristic", "product"] {
        assert_eq!(train(&format!("hungry-{call}")), expected, "{call}");
    }
}

fn a_grid_that_does_not_fit_leaves_its_output(gpu: &Vendor) {
    set_variable("EMULATOR_MEMORY", (8 * MEBIBYTE).to_string());
    let (device, shape) = (gpu.open(0), [1, 1024, 1024]);
    let cells = device.uniform(U8, &shape, Layout::Broadcast, 1.0, 1.0);
    let out = device.poisoned(I32, &shape, Layout::Packed);
    let (before, cells) = (out.bits(), cells.arg());
    let status = px_field_solve(device.handle, cells, None, cells, 1, 1, 1, out.arg(), None);
    refused(status, PX_ERROR_OUT_OF_MEMORY, &["bytes"]);
    assert!(out.bits() == before);
}

fn opening_reports_running_out_of_memory(gpu: &Vendor) {
    inject("no-blas-memory");
    refused(open_status(&gpu.id(0), &default_options()), PX_ERROR_OUT_OF_MEMORY, &["Create"]);
    assert_eq!(counter(c"live_objects"), 0);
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

fn a_product_reports_a_lost_device(gpu: &Vendor) {
    let device = gpu.open(0);
    let [a, c] = [(); 2].map(|()| view(zeros(&device, PX_MEMORY_DEVICE, 4).buffer, F32, &[2, 2]));
    let multiply = || px_blas_gemm(device.blas, 1.0, Some(&a), Some(&a), 0.0, Some(&c));
    ok(multiply());
    inject("lost");
    refused(multiply(), PX_ERROR_DEVICE_LOST, &["ILLEGAL_ADDRESS"]);
}

fn every_fatal_status_loses_the_device(gpu: &Vendor) {
    let (fatal, passing): (&[u32], _) = match gpu.kind {
        PX_DEVICE_CUDA => (&[214, 220, 226, 702, 710, 714, 719, 721, 810, 911], 701),
        _ => (&[214, 702, 710, 719], 911),
    };
    for &status in fatal.iter().chain(&[passing]) {
        let device = gpu.open(0);
        set_variable("EMULATOR_LOSS", status.to_string());
        inject("lost");
        let kind = if status == passing { PX_ERROR_BACKEND } else { PX_ERROR_DEVICE_LOST };
        refused(px_device_synchronize(device.handle), kind, &[&format!("({status})")]);
        inject("");
    }
}

/// As when the host frees it in a handler that runs at exit.
fn a_device_is_freed_after_its_driver_has_gone(gpu: &Vendor) {
    for fault in ["lost", "shut-down"] {
        let device = gpu.open(0);
        expect_right_dense_layer(&device);
        inject(fault);
        assert_ne!(px_device_synchronize(device.handle), PX_OK);
        drop(device);
        inject("");
    }
    expect_right_dense_layer(&gpu.open(1));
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

#[test]
#[ignore = "needs the emulator: `make test-emulated`"]
fn a_card_that_rocblas_has_no_kernels_for_takes_the_built_in_product() {
    run_alone(&crate::vendor::HIP, |gpu| {
        inject("no-rocblas-kernels");
        std::fs::write(own_folder().join("TensileLibrary_lazy_gfx9420.dat"), "").unwrap();
        set_variable("ROCBLAS_TENSILE_LIBPATH", own_folder());
        assert_eq!(counted([c"vendor_products"], || expect_right_dense_layer(&gpu.open(0))), [0]);
    });
}

#[test]
#[ignore = "needs the emulator: `make test-emulated`"]
fn a_failed_heuristic_is_reported_and_asked_again() {
    run_alone(&crate::vendor::CUDA, |gpu| {
        let device = gpu.open(0);
        let [a, c] = [(); 2].map(|()| device.reals(F32, &[2, 2], Packed, &[1.0; 4]));
        let multiply = || px_blas_gemm(device.blas, 1.0, a.arg(), a.arg(), 0.0, c.arg());
        inject("broken-heuristic");
        refused(multiply(), PX_ERROR_BACKEND, &["Heuristic", "13"]);
        inject("");
        assert_eq!(counted([c"vendor_products"], || ok(multiply())), [1]);
    });
}
