//! px_copy between devices and between kinds of memory.

use crate::prelude::*;

test_on_both_vendors!(
    between_any_two_devices,
    between_any_two_kinds_of_memory,
    pinned_copies_do_not_wait,
);

fn between_any_two_devices(gpu: &Vendor) {
    gpu.rival().libraries().into_iter().for_each(install);
    let devices = [Device::cpu(), gpu.open(0), gpu.open(1), gpu.rival().open(0)];
    let values: Vec<_> = (0..15 * 20).map(|index| f64::from(index - 100) / 4.0).collect();
    let layouts = [(Packed, Packed), (Strided, Packed), (Packed, Padded), (Reversed, Strided)];
    for (source, target) in devices.iter().flat_map(|a| devices.iter().map(move |b| (a, b))) {
        for (from, to) in layouts {
            for dtype in [F32, F16] {
                let src = source.reals(F32, &[15, 20], from, &values);
                let dst = target.poisoned(dtype, &[15, 20], to);
                // Still queued when the copy begins.
                ok(px_blas_scal(source.blas, 2.0, src.arg()));
                ok(px_copy(src.arg(), dst.arg()));
                let doubled: Vec<_> = values.iter().map(|value| 2.0 * value).collect();
                expect_same_reals(&format!("{from:?} to {to:?} {dtype:?}"), &dst.reals(), &doubled);
            }
        }
    }
}

fn between_any_two_kinds_of_memory(gpu: &Vendor) {
    let device = gpu.open(0);
    let kinds = [PX_MEMORY_DEVICE, PX_MEMORY_HOST, PX_MEMORY_PINNED, PX_MEMORY_MANAGED];
    for (from, to) in kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to))) {
        let (src, dst) = (zeros(&device, from, 4), zeros(&device, to, 4));
        ok(write_bytes(&src, bytemuck::bytes_of(&[1.5f32, 2.5, -3.5, 4.5])));
        ok(px_copy(Some(&src), Some(&dst)));
        assert_eq!(read_reals(&dst), [1.5, 2.5, -3.5, 4.5], "kind {from} to {to}");

        let even = strided(view(src.buffer, F32, &[2]), 0, &[2]);
        let halves = strided(view(dst.buffer, F16, &[2]), 2, &[3]);
        ok(px_copy(Some(&even), Some(&halves)));
        assert_eq!(read_reals(&halves), [1.5, -3.5], "kind {from} to {to}");
    }
}

fn pinned_copies_do_not_wait(gpu: &Vendor) {
    const COUNT: usize = 1000;
    let device = gpu.open(0);
    let [src, middle, dst] = [PX_MEMORY_PINNED, PX_MEMORY_DEVICE, PX_MEMORY_PINNED]
        .map(|kind| zeros(&device, kind, COUNT));
    // SAFETY: pinned memory is the host's, and the emulator runs nothing until it is waited for.
    let last = |tensor: &px_tensor| unsafe { address_of(tensor).add(COUNT - 1).read() };
    ok(write_bytes(&src, bytemuck::cast_slice(&[3f32; COUNT])));
    ok(px_device_synchronize(device.handle));
    let waits = counted([c"synchronizations"], || {
        ok(px_copy(Some(&src), Some(&middle)));
        ok(px_copy(Some(&middle), Some(&dst)));
    });
    assert_eq!((waits, last(&dst)), ([0], 0.0));
    ok(px_device_synchronize(device.handle));
    assert_eq!(last(&dst), 3.0);
}
