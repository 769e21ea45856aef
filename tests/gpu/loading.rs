//! Machines on which libraries are missing, or a GPU cannot be opened.

use crate::prelude::*;

test_on_both_vendors!(
    no_driver,
    stub_driver,
    old_driver,
    no_compiler,
    no_blas_library,
    blas_library_of_another_version,
    versioned_names_suffice,
    prohibited_mode,
    index_out_of_range,
);

#[track_caller]
fn expect_only_the_cpu(gpu: &Vendor, words: &[&str]) {
    refused(open_status(&gpu.id(0), &default_options()), PX_ERROR_UNAVAILABLE, words);
    assert!(!is_available(&gpu.id(0)));
    assert_eq!(id_of(best_device(PX_BEST_COMPUTE)), "cpu");
    let device = Device::with(c"auto", &default_options());
    assert_eq!(id_of(device.describe()), "cpu");
    expect_working(&device);
}

#[track_caller]
fn expect_advice_to_install(gpu: &Vendor, cause: &str, visible_cards: u32) {
    expect_only_the_cpu(gpu, &[cause, "install"]);
    let info = backend_info(gpu.kind);
    let reason = text_of(&info.reason);
    assert_eq!((info.compiled, info.loads, info.driver_version), (1, 0, 0));
    assert!(reason.contains(cause) && reason.contains("install"), "{reason}");
    assert_eq!(device_count(gpu.kind), visible_cards);
}

fn no_driver(gpu: &Vendor) {
    uninstall(gpu.driver);
    expect_advice_to_install(gpu, gpu.driver, 0);
}

fn stub_driver(gpu: &Vendor) {
    inject("stub");
    let cause = if gpu.kind == PX_DEVICE_CUDA { "STUB_LIBRARY" } else { "NO_DEVICE" };
    expect_advice_to_install(gpu, cause, 0);
}

fn old_driver(gpu: &Vendor) {
    inject("old");
    expect_advice_to_install(
        gpu,
        if gpu.kind == PX_DEVICE_CUDA { "CUDA 11" } else { "50221153" },
        0,
    );
}

fn no_compiler(gpu: &Vendor) {
    uninstall(gpu.compiler);
    expect_advice_to_install(gpu, gpu.compiler, 2);
}

fn no_blas_library(gpu: &Vendor) {
    uninstall(gpu.blas);
    expect_advice_to_install(gpu, gpu.blas, 2);
    expect_only_the_cpu(gpu, &["PX_OPEN_OWN_GEMM"]);

    let device =
        Device::with(c"auto", &px_device_options { flags: PX_OPEN_OWN_GEMM, ..default_options() });
    assert_eq!(device.describe().unwrap().kind, gpu.kind);
    assert_eq!(counted([c"vendor_products"], || expect_right_dense_layer(&device)), [0]);
}

fn blas_library_of_another_version(gpu: &Vendor) {
    if gpu.kind == PX_DEVICE_CUDA {
        inject("older-blas");
        expect_advice_to_install(gpu, "cuBLAS is for CUDA 11", 2);
        inject("newer-blas");
        expect_advice_to_install(gpu, "cuBLAS is for CUDA 13, but the driver is for CUDA 12", 2);
    } else {
        install_from(gpu.blas, "libother_rocm.so");
        expect_advice_to_install(gpu, "ROCm 7, but the runtime is from ROCm 6", 2);
    }
}

#[test]
#[ignore = "needs the emulator: `make test-emulated`"]
fn nvrtc_newer_than_the_driver() {
    run_alone(&crate::vendor::CUDA, |gpu| {
        inject("newer-compiler");
        expect_advice_to_install(gpu, "NVRTC is for CUDA 13, but the driver is for CUDA 12", 2);
    });
}

#[test]
#[ignore = "needs the emulator: `make test-emulated`"]
fn a_status_of_a_newer_driver_is_reported_by_its_number() {
    run_alone(&crate::vendor::CUDA, |gpu| {
        inject("unknown-status");
        expect_advice_to_install(gpu, "(4321)", 0);
    });
}

/// As when PyTorch brings its own ROCm to a system that has another.
#[test]
#[ignore = "needs the emulator: `make test-emulated`"]
fn the_hosts_runtime_comes_first() {
    run_alone(&crate::vendor::HIP, |gpu| {
        install_from(gpu.driver, "libother_rocm.so");
        install("libamdhip64.so.6");
        // SAFETY: a string.
        assert!(!unsafe { libc::dlopen(c"libamdhip64.so.6".as_ptr(), libc::RTLD_NOW) }.is_null());
        expect_right_dense_layer(&gpu.open(0));
    });
}

/// The unversioned names come with packages for development.
fn versioned_names_suffice(gpu: &Vendor) {
    let versions = if gpu.kind == PX_DEVICE_CUDA { [1, 12, 12] } else { [6, 6, 2] };
    for (library, version) in gpu.libraries().into_iter().zip(versions) {
        uninstall(library);
        install(&format!("{library}.{version}"));
    }
    set_variable("PULSATRIX_CACHE_DIR", "");
    let [compilations] = counted([c"compilations"], || expect_working(&gpu.open(1)));
    assert!(compilations > 0);
}

fn prohibited_mode(gpu: &Vendor) {
    inject("prohibited");
    expect_only_the_cpu(gpu, &["prohibited"]);
    assert!(text_of(&device_info(gpu.kind, 0).unwrap().name).contains(gpu.maker));
}

fn index_out_of_range(gpu: &Vendor) {
    refused(open_status(&gpu.id(-1), &default_options()), PX_ERROR_ARGUMENT, &["index", "-1"]);
    refused(failure_of(device_info(gpu.kind, u32::MAX)), PX_ERROR_UNAVAILABLE, &["4294967295"]);
    let words = ["index is 2", "devices is 2"];
    refused(open_status(&gpu.id(2), &default_options()), PX_ERROR_UNAVAILABLE, &words);
    refused(failure_of(device_info(gpu.kind, 2)), PX_ERROR_UNAVAILABLE, &words);
    assert_eq!([1, 2].map(|index| is_available(&gpu.id(index))), [true, false]);
}
