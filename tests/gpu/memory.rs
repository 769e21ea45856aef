//! The kinds of memory, and who gives and takes it back.

use std::cell::{Cell, RefCell};

use crate::prelude::*;

test_on_both_vendors!(
    every_kind_is_zeroed_and_counted,
    kernels_reach_all_but_pageable_memory,
    the_pool_reuses_blocks_and_clears_them,
    a_release_follows_the_last_queued_use,
    the_callers_allocator_serves_buffers,
    nothing_is_left_in_the_driver,
);

fn every_kind_is_zeroed_and_counted(gpu: &Vendor) {
    for kind in [PX_MEMORY_DEVICE, PX_MEMORY_HOST, PX_MEMORY_PINNED, PX_MEMORY_MANAGED] {
        let device = gpu.open(0);
        let stats = || {
            let stats = device.memory_stats();
            [stats.bytes_in_use, stats.peak_bytes, stats.allocations, stats.releases]
        };
        let x = zeros(&device, kind, 256);
        assert_eq!(stats(), [1024, 1024, 1, 0], "kind {kind}");
        assert!((address_of(&x) as usize).is_multiple_of(64));
        assert_eq!(read_reals(&x), [0.0; 256]);
        ok(px_buffer_free(x.buffer));
        assert_eq!(stats(), [0, 1024, 1, 1], "kind {kind}");
    }
}

fn kernels_reach_all_but_pageable_memory(gpu: &Vendor) {
    let device = gpu.open(0);
    for kind in [PX_MEMORY_PINNED, PX_MEMORY_MANAGED] {
        let x = zeros(&device, kind, 1);
        // SAFETY: the host may touch these kinds while nothing is queued.
        unsafe {
            address_of(&x).write(1.5);
            ok(px_blas_scal(device.blas, 2.0, Some(&x)));
            ok(px_device_synchronize(device.handle));
            assert_eq!(address_of(&x).read(), 3.0);
        }
    }
    let pageable = zeros(&device, PX_MEMORY_HOST, 1);
    refused(fill(&device, 1.0, &pageable), PX_ERROR_WRONG_DEVICE, &[]);
}

fn the_pool_reuses_blocks_and_clears_them(gpu: &Vendor) {
    let device = gpu.open(0);
    let first = zeros(&device, PX_MEMORY_DEVICE, 1000);
    let address = address_of(&first);
    ok(fill(&device, 7.0, &first));
    let mut second = first;
    let costs = counted([c"allocations", c"synchronizations"], || {
        ok(px_buffer_free(first.buffer));
        second = zeros(&device, PX_MEMORY_DEVICE, 990);
    });
    assert_eq!((costs, address_of(&second)), ([0, 0], address));
    assert_eq!(read_reals(&second), [0.0; 990]);
}

fn a_release_follows_the_last_queued_use(gpu: &Vendor) {
    struct Lent {
        value: *const f32,
        seen_by_releases: RefCell<Vec<f32>>,
    }
    unsafe extern "C" fn release(user: *mut c_void) {
        // SAFETY: the test outlives the buffer, and never frees the memory.
        let (lent, value) = unsafe { (&*user.cast::<Lent>(), (*user.cast::<Lent>()).value.read()) };
        lent.seen_by_releases.borrow_mut().push(value);
    }

    gpu.make_current(0);
    let (device, data) = (gpu.open(0), gpu.allocate_pinned(4));
    let lent = Lent { value: data.cast(), seen_by_releases: RefCell::default() };
    let user = (&raw const lent).cast_mut().cast();
    // SAFETY: the memory is of that kind and size.
    let buffer = produced(|out| unsafe {
        px_buffer_wrap(device.handle, PX_MEMORY_PINNED, data, 4, 0, Some(release), user, out)
    });
    ok(fill(&device, 7.0, &view(buffer, F32, &[1])));
    assert!(lent.seen_by_releases.borrow().is_empty());
    ok(px_buffer_free(buffer));
    drop(device);
    assert_eq!(*lent.seen_by_releases.borrow(), [7.0]);
}

fn the_callers_allocator_serves_buffers(gpu: &Vendor) {
    struct Lender<'a> {
        gpu: &'a Vendor,
        bytes_lent: Cell<usize>,
    }
    unsafe extern "C" fn allocate(
        user: *mut c_void,
        kind: px_memory_kind,
        bytes: usize,
        alignment: usize,
        out: *mut *mut c_void,
    ) -> px_status {
        // SAFETY: the lender outlives the device.
        let lender = unsafe { &*user.cast::<Lender>() };
        lender.bytes_lent.update(|lent| lent + bytes);
        // SAFETY: the library gives a place for the address.
        unsafe {
            match kind {
                PX_MEMORY_HOST => assert_eq!(libc::posix_memalign(out, alignment, bytes), 0),
                _ => out.write(lender.gpu.allocate(bytes)),
            }
        }
        PX_OK
    }
    unsafe extern "C" fn deallocate(
        user: *mut c_void,
        kind: px_memory_kind,
        data: *mut c_void,
        bytes: usize,
    ) {
        // SAFETY: the lender outlives the device.
        let lender = unsafe { &*user.cast::<Lender>() };
        lender.bytes_lent.update(|lent| lent - bytes);
        match kind {
            // SAFETY: it came from `posix_memalign`.
            PX_MEMORY_HOST => unsafe { libc::free(data) },
            _ => lender.gpu.free(data),
        }
    }

    gpu.make_current(0);
    let lender = Lender { gpu, bytes_lent: Cell::new(0) };
    let options = px_device_options {
        allocate: Some(allocate),
        deallocate: Some(deallocate),
        allocator_user: (&raw const lender).cast_mut().cast(),
        ..default_options()
    };
    let device = Device::with(&gpu.id(0), &options);
    let x = zeros(&device, PX_MEMORY_DEVICE, 100);
    assert_eq!((lender.bytes_lent.get(), read_reals(&x)), (400, vec![0.0; 100]));
    // The emulator aborts if queued work meets memory that was freed.
    let copy = zeros(&device, PX_MEMORY_DEVICE, 100);
    ok(px_copy(Some(&x), Some(&copy)));
    // These pass through memory that the host writes.
    let cpu = Device::with(c"cpu", &default_options());
    ok(px_copy(cpu.reals(F64, &[100], Packed, &[2.0; 100]).arg(), Some(&copy)));
    assert_eq!(read_reals(&copy), [2.0; 100]);
    Trainer::new(&device, PX_OPTIMIZER_SGD).fit_batches(&mut || {});
    [x, copy].into_iter().for_each(|tensor| ok(px_buffer_free(tensor.buffer)));
    ok(px_device_synchronize(device.handle));
    assert_eq!(lender.bytes_lent.get(), 0);
}

fn nothing_is_left_in_the_driver(gpu: &Vendor) {
    assert_eq!(best_device(PX_BEST_COMPUTE).unwrap().kind, gpu.kind);
    let device = gpu.open(0);
    let trainer = Trainer::new(&device, PX_OPTIMIZER_ADAM);
    (0..4).for_each(|_| trainer.step());
    let buffers = [PX_MEMORY_DEVICE, PX_MEMORY_HOST, PX_MEMORY_PINNED, PX_MEMORY_MANAGED]
        .map(|kind| zeros(&device, kind, 10).buffer);
    // The device goes first, and with work still queued.
    trainer.step();
    drop(device);
    assert!(counter(c"live_objects") > 0);
    drop(trainer);
    buffers.into_iter().for_each(|buffer| ok(px_buffer_free(buffer)));
    assert_eq!(counter(c"live_objects"), 0);
}
