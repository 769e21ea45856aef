//! What a profile counts. No test depends on how long anything takes.

use crate::prelude::*;

fn text(pointer: *const c_char) -> String {
    // SAFETY: the profile lends terminated strings.
    unsafe { CStr::from_ptr(pointer) }.to_str().unwrap().into()
}

fn profiled(device: &Device, work: impl FnOnce()) -> *mut px_profile {
    ok(px_profile_start(device.handle));
    work();
    produced(|out| px_profile_stop(device.handle, out))
}

fn describe(profile: *mut px_profile, index: usize) -> (px_status, px_profile_row) {
    // SAFETY: zeros are valid for every field, and the struct has the size that it says.
    unsafe {
        let mut row =
            px_profile_row { struct_size: size_of::<px_profile_row>(), ..std::mem::zeroed() };
        (px_profile_describe_row(profile, index, &raw mut row), row)
    }
}

fn rows(profile: *mut px_profile) -> Vec<px_profile_row> {
    let count = produced(|out| px_profile_row_count(profile, out));
    refused(describe(profile, count).0, PX_ERROR_ARGUMENT, &["index"]);
    (0..count)
        .map(|index| describe(profile, index))
        .map(|(status, row)| (ok(status), row).1)
        .collect()
}

#[test]
fn calls_of_one_op_and_shape_share_a_row_and_each_is_an_event() {
    let device = Device::open();
    let [a, b, c] = [[3, 5], [5, 7], [3, 7]].map(|shape| device.random(F32, &shape, Packed));
    let multiply = || ok(px_blas_gemm(device.blas, 1.0, a.arg(), b.arg(), 0.0, c.arg()));
    multiply();
    let unwatched = c.bits();
    let profile = profiled(&device, || {
        ok(px_unary(device.handle, PX_UNARY_EXP, c.arg(), c.arg()));
        (0..3).for_each(|_| multiply());
        refused(px_unary(device.handle, PX_UNARY_EXP, a.arg(), c.arg()), PX_ERROR_SHAPE, &[]);
    });
    assert_eq!(c.bits(), unwatched);
    multiply();

    let rows = rows(profile);
    assert!(rows.len() == 2 && rows[0].seconds >= rows[1].seconds);
    let row = |op: &str| rows.iter().find(|row| text(row.op) == op).unwrap();
    let counts = |op: &str| (row(op).calls, row(op).flops, row(op).bytes);
    assert_eq!(counts("gemm"), (3, 3.0 * 210.0, 3.0 * 4.0 * 71.0));
    assert_eq!(counts("exp"), (1, 0.0, 2.0 * 4.0 * 21.0));
    assert_eq!(text(row("gemm").operands), "a f32[3, 5], b f32[5, 7], c f32[3, 7]");
    let table = text(produced(|out| px_profile_text(profile, out)));
    assert!(table.lines().nth(1).unwrap().ends_with(&text(rows[0].operands)), "{table}");

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let name = std::ffi::CString::new(path.to_str().unwrap()).unwrap();
    // SAFETY: a string.
    ok(unsafe { px_profile_write_trace(profile, name.as_ptr()) });
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events = &trace["traceEvents"].as_array().unwrap()[1..];
    let names: Vec<_> = events.iter().map(|event| event["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["exp", "gemm", "gemm", "gemm"]);
    for pair in events.windows(2) {
        let number = |index: usize, key: &str| pair[index][key].as_f64().unwrap();
        assert!(number(0, "ts") + number(0, "dur") <= number(1, "ts") + 1e-6);
    }
    ok(px_profile_free(profile));
}

#[test]
fn a_device_has_one_profile_at_a_time() {
    let device = Device::open();
    let stop = || px_profile_stop(device.handle, Some(&mut MaybeUninit::uninit()));
    refused(stop(), PX_ERROR_STATE, &["profiling has not been started"]);
    let profile = profiled(&device, || {
        refused(px_profile_start(device.handle), PX_ERROR_STATE, &["already"]);
        refused(px_profile_stop(device.handle, None), PX_ERROR_ARGUMENT, &["out"]);
    });
    assert!(rows(profile).is_empty());
    ok(px_profile_free(profile));
}

#[test]
fn ever_new_shapes_end_in_one_row() {
    let device = Device::cpu();
    let x = device.random(F32, &[4200], Packed);
    let profile = profiled(&device, || {
        for len in 1..=4200 {
            let part = view(x.arg().unwrap().buffer, F32, &[len]);
            ok(px_unary(device.handle, PX_UNARY_NEG, Some(&part), Some(&part)));
        }
    });
    let rows = rows(profile);
    assert_eq!((rows.len(), rows.iter().map(|row| row.calls).sum::<u64>()), (4097, 4200));
    ok(px_profile_free(profile));
}
