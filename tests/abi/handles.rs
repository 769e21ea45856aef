use crate::prelude::*;

fn open() -> (*mut px_device, *mut px_blas, *mut px_buffer) {
    // SAFETY: a string, and options that may be NULL.
    let device = produced(|out| unsafe { px_device_open(device_name().as_ptr(), null(), out) });
    // SAFETY: options may be NULL.
    let blas = produced(|out| unsafe { px_blas_create(device, null(), out) });
    (device, blas, produced(|out| px_buffer_alloc(device, PX_MEMORY_DEVICE, 4, out)))
}

#[test]
fn freeing_null_succeeds_but_using_it_does_not() {
    [px_device_free(null_mut()), px_blas_free(null_mut()), px_buffer_free(null_mut())]
        .into_iter()
        .for_each(ok);
    refused(
        px_device_synchronize(null_mut()),
        PX_ERROR_ARGUMENT,
        &["px_device_synchronize", "device is NULL"],
    );
    refused(px_buffer_data(null_mut(), None, None), PX_ERROR_ARGUMENT, &["buffer is NULL"]);
}

#[test]
fn a_freed_handle_stays_invalid_when_its_slot_is_reused() {
    let (device, blas, buffer) = open();
    [px_device_free(device), px_blas_free(blas), px_buffer_free(buffer)].into_iter().for_each(ok);
    let successor = Device::open();
    let x = successor.vector(F32, &[1.0]);
    refused(px_device_free(device), PX_ERROR_HANDLE, &["device", "freed"]);
    refused(px_blas_free(blas), PX_ERROR_HANDLE, &["BLAS", "freed"]);
    refused(px_buffer_free(buffer), PX_ERROR_HANDLE, &["buffer", "freed"]);
    refused(px_unary(device, PX_UNARY_NEG, x.arg(), x.arg()), PX_ERROR_HANDLE, &["freed"]);
    refused(px_blas_scal(blas, 2.0, x.arg()), PX_ERROR_HANDLE, &["freed"]);
    assert_eq!(x.reals(), [1.0]);
    expect_working(&successor);
}

#[test]
fn handles_of_another_kind_and_stray_pointers_are_refused() {
    let device = Device::open();
    refused(
        px_device_free(device.blas.cast()),
        PX_ERROR_HANDLE,
        &["a BLAS handle, expected a device"],
    );
    refused(
        px_buffer_free(device.handle.cast()),
        PX_ERROR_HANDLE,
        &["a device handle, expected a buffer"],
    );
    for stray in [user(&device), std::ptr::dangling_mut(), usize::MAX as *mut c_void] {
        refused(px_device_synchronize(stray.cast()), PX_ERROR_HANDLE, &["not a device handle"]);
    }
    expect_working(&device);
}

#[test]
fn handles_may_be_freed_in_any_order() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (device, blas, buffer) = open();
        let (x, mut is_open) = (view(buffer, I8, &[1]), [true; 3]);
        for next in order {
            ok(match next {
                0 => px_device_free(device),
                1 => px_blas_free(blas),
                _ => px_buffer_free(buffer),
            });
            is_open[next] = false;
            if is_open[2] {
                ok(write_bytes(&x, &[3]));
                if is_open[1] {
                    ok(px_blas_scal(blas, 2.0, Some(&x)));
                }
                assert_eq!(read_reals(&x), [if is_open[1] { 6.0 } else { 3.0 }]);
            }
        }
    }
}

#[test]
fn a_buffer_may_be_freed_while_another_thread_uses_it() {
    let device = &Device::open();
    let bytes = if skips_large() { 1 << 8 } else { 1 << 20 };
    for _ in 0..20 {
        let buffer =
            produced(|out| px_buffer_alloc(device.handle, PX_MEMORY_DEVICE, bytes, out)) as usize;
        let calls = &AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || {
                loop {
                    let status = px_fill(
                        device.handle,
                        px_scalar_i64(1),
                        Some(&view(buffer as _, U8, &[bytes])),
                    );
                    if status != PX_OK {
                        return refused(status, PX_ERROR_HANDLE, &["freed"]);
                    }
                    calls.fetch_add(1, SeqCst);
                }
            });
            while calls.load(SeqCst) == 0 && !worker.is_finished() {
                std::thread::yield_now();
            }
            ok(px_buffer_free(buffer as _));
        });
    }
}
