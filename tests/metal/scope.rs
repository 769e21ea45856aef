//! What the back end reports and refuses.

use std::ptr::null_mut;

use crate::prelude::*;

#[test]
fn it_is_found_but_never_chosen() {
    let (info, backend) = (device_info(KIND, 0).unwrap(), backend_info(KIND));
    assert_eq!((backend.compiled, backend.loads), (1, 1));
    assert_eq!(backend_info(PX_DEVICE_METAL + PX_DEVICE_VULKAN - KIND).compiled, 0);
    assert!(info.threads_per_block >= 256 && info.free_memory <= info.total_memory);
    assert_eq!(id_of(open().describe()), text_of(&info.id));
    assert_eq!(id_of(find_device(&text_of(&info.name))), text_of(&info.id));
    assert_ne!(best_device(PX_BEST_COMPUTE).unwrap().kind, KIND);
    let past_the_last = device_info(KIND, device_count(KIND));
    refused(failure_of(past_the_last), PX_ERROR_UNAVAILABLE, &["index"]);
}

#[test]
fn the_budget_counts_buffers_and_bounds_them() {
    let device = open();
    let allocate =
        |bytes, out: Option<&mut _>| px_buffer_alloc(device.handle, PX_MEMORY_DEVICE, bytes, out);
    let total = device.describe().unwrap().total_memory;
    let held = produced(|out| allocate(64 << 20, out));
    assert!(device.describe().unwrap().free_memory <= total - (64 << 20));
    assert!(device.has_free_memory(0) && !device.has_free_memory(total));
    refused(
        allocate(total as usize, Some(&mut MaybeUninit::uninit())),
        PX_ERROR_OUT_OF_MEMORY,
        &["free"],
    );
    assert_eq!(read_reals(&view(held, F32, &[3])), [0.0; 3]);
    ok(px_buffer_free(held));
    assert_eq!(device.memory_stats().bytes_in_use, 0);
}

#[test]
fn a_grid_that_does_not_fit_leaves_its_output() {
    let (device, shape) = (open(), [1, 1 << 14, (1 << 14) + 1]);
    let one = device.integers(U8, &[1], Packed, &[1]);
    let cells = strided(view(one.raw.buffer, U8, &shape), one.raw.offset as usize, &[0; 3]);
    let bytes = 4 * shape[1] * shape[2];
    let out = view(
        produced(|out| px_buffer_alloc(device.handle, PX_MEMORY_DEVICE, bytes, out)),
        I32,
        &shape,
    );
    let (cells, start) = (Some(&cells), view(out.buffer, I32, &[4]));
    ok(px_fill(device.handle, px_scalar_i64(9), Some(&start)));
    let status = px_field_solve(device.handle, cells, None, cells, 1, 1, 1, Some(&out), None);
    refused(status, PX_ERROR_OUT_OF_MEMORY, &["too large for the device"]);
    assert_eq!(read_reals(&start), [9.0; 4]);
    ok(px_buffer_free(out.buffer));
}

#[test]
fn the_rest_is_unsupported() {
    let device = open();
    let unsupported = |status, word| refused(status, PX_ERROR_UNSUPPORTED, &[word]);
    let (x, wide) = (device.random(F32, &[4], Packed), device.poisoned(F64, &[4], Packed));
    unsupported(px_unary(device.handle, PX_UNARY_EXP, x.arg(), x.arg()), "supports only copy");
    unsupported(px_copy(x.arg(), wide.arg()), "cast");
    unsupported(
        px_buffer_data(x.raw.buffer, Some(&mut MaybeUninit::uninit()), None),
        "cannot be accessed by pointer",
    );
    let (data, mut out) = ([0u8; 64], MaybeUninit::uninit());
    unsupported(px_buffer_alloc(device.handle, PX_MEMORY_PINNED, 64, Some(&mut out)), "pinned");
    let (kind, data) = (PX_MEMORY_DEVICE, data.as_ptr().cast());
    // SAFETY: the call is refused, and so keeps nothing.
    let status = unsafe {
        px_buffer_wrap(device.handle, kind, data, 64, 0, None, null_mut(), Some(&mut out))
    };
    unsupported(status, "cannot be accessed by pointer");
}
