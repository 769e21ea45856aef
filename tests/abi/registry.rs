use std::ffi::CString;

use crate::calls::calls;
use crate::prelude::*;

fn ask_supported(
    device: &Device,
    name: &CStr,
    dtype: Dtype,
    out: Option<&mut MaybeUninit<u32>>,
) -> px_status {
    // SAFETY: a string.
    unsafe { px_op_supported(device.handle, name.as_ptr(), dtype.code(), out) }
}

fn is_supported(device: &Device, name: &CStr, dtype: Dtype) -> bool {
    produced(|out| ask_supported(device, name, dtype, out)) == 1
}

fn names() -> Vec<String> {
    let name = |index| {
        // SAFETY: a name is a string in static storage.
        unsafe { CStr::from_ptr(produced(|out| px_op_name(index, out))) }
            .to_string_lossy()
            .into_owned()
    };
    (0..produced(|out| px_op_count(out))).map(name).collect()
}

/// `releases` counts the releases.
pub fn definition(forward: px_op_callback, releases: &'static AtomicUsize) -> px_op_definition {
    px_op_definition {
        struct_size: size_of::<px_op_definition>(),
        input_count: 1,
        output_count: 1,
        shape: None,
        forward,
        backward: None,
        relevance: None,
        release: Some(count_release),
        user: user(releases),
    }
}

pub fn register(name: &CStr, definition: &px_op_definition) -> px_status {
    // SAFETY: a string and a struct.
    unsafe { px_op_register(name.as_ptr(), PX_DEVICE_CPU, PX_DTYPE_F32, definition) }
}

pub fn unregister(name: &CStr) -> px_status {
    // SAFETY: a string.
    unsafe { px_op_unregister(name.as_ptr(), PX_DEVICE_CPU, PX_DTYPE_F32) }
}

pub fn call(device: &Device, name: &CStr, inputs: &[px_tensor], output: &Tensor) -> px_status {
    // SAFETY: a string, and two arrays with their counts.
    unsafe {
        px_op_call(device.handle, name.as_ptr(), inputs.as_ptr(), inputs.len(), &output.raw, 1)
    }
}

#[test]
fn supported_dtypes_are_those_that_each_op_takes() {
    let device = Device::open();
    for call in calls() {
        for &dtype in DTYPES {
            let tensors = call.tensors(&device, dtype);
            let status = (call.run)(&device, &tensors.iter().map(Tensor::arg).collect::<Vec<_>>());
            let expected = match is_supported(&device, &CString::new(&*call.name).unwrap(), dtype) {
                true => &[PX_OK][..],
                false => &[PX_ERROR_DTYPE, PX_ERROR_UNSUPPORTED],
            };
            assert!(
                expected.contains(&status),
                "{} on {dtype:?} gives {status}: {}",
                call.name,
                last_error()
            );
        }
    }
}

#[test]
fn every_built_in_op_has_a_call_in_these_tests() {
    let mut built_in = names();
    // An optimizer's step takes a handle, and is tested with the optimizers.
    built_in.retain(|name| !name.starts_with("test.") && name != "optimizer_step");
    let mut tested: Vec<_> = calls().into_iter().map(|call| call.name).collect();
    built_in.sort();
    tested.sort();
    assert_eq!(built_in, tested);
}

/// The table is made from the CPU's answers, so this shows that it holds for the other back ends.
#[test]
fn the_table_of_ops_is_true_of_this_device() {
    let device = Device::open();
    let name = device_name().to_string_lossy().to_uppercase();
    let backend = name.split(':').next().unwrap();
    let rows = include_str!("../../docs/ops.md").lines().filter(|line| line.starts_with("| [`"));
    let mut listed = Vec::new();
    for row in rows {
        let (op, cells) = (row.split('`').nth(1).unwrap(), Vec::from_iter(row.split(" | ")));
        let dtypes: Vec<_> = DTYPES
            .iter()
            .filter(|&&dtype| is_supported(&device, &CString::new(op).unwrap(), dtype))
            .map(|dtype| format!("{dtype:?}").to_lowercase().replace("f8", "f8e4m3"))
            .collect();
        let runs_here = cells[3].to_uppercase().contains(backend) || backend == "AUTO";
        assert_eq!(if runs_here { cells[2] } else { "" }, dtypes.join(" "), "{op}");
        listed.push(op.to_owned());
    }
    let mut built_in = names();
    built_in.retain(|name| !name.starts_with("test."));
    built_in.sort();
    listed.sort();
    assert_eq!(listed, built_in, "docs/ops.md is stale: run `make header`");
}

#[test]
fn unknown_names_and_indices() {
    refused(
        ask_supported(&Device::open(), c"nothing", F32, Some(&mut MaybeUninit::uninit())),
        PX_ERROR_NOT_FOUND,
        &["nothing"],
    );
    refused(
        px_op_name(usize::MAX, Some(&mut MaybeUninit::uninit())),
        PX_ERROR_ARGUMENT,
        &["index"],
    );
    refused(px_op_count(None), PX_ERROR_ARGUMENT, &["out is NULL"]);
    refused(unregister(c"nothing"), PX_ERROR_NOT_FOUND, &["nothing"]);
}

unsafe extern "C" fn drop_first_axis(
    _: *mut c_void,
    inputs: *const px_tensor,
    outputs: *mut px_tensor,
) -> px_status {
    // SAFETY: the op has one input and one output.
    let (input, output) = unsafe { (&*inputs, &mut *outputs) };
    (output.rank, output.shape[0]) = (1, input.shape[1]);
    if input.rank == 2 { PX_OK } else { PX_ERROR_SHAPE }
}

unsafe extern "C" fn sum_columns(_: *mut c_void, operands: *const px_op_operands) -> px_status {
    // SAFETY: the op has one input and one output.
    unsafe {
        px_reduce(
            (*operands).device,
            PX_REDUCE_SUM,
            (*operands).inputs.as_ref(),
            0,
            (*operands).outputs.as_ref(),
        )
    }
}

#[test]
fn a_custom_op_is_checked_like_a_built_in_one() {
    static RELEASES: AtomicUsize = AtomicUsize::new(0);
    let (device, name) = (Device::cpu(), c"test.sum_columns");
    let op = px_op_definition {
        shape: Some(drop_first_axis),
        ..definition(Some(sum_columns), &RELEASES)
    };
    ok(register(name, &op));
    refused(register(name, &op), PX_ERROR_STATE, &["already"]);
    assert!(names().contains(&"test.sum_columns".into()));
    assert_eq!([F32, F64].map(|dtype| is_supported(&device, name, dtype)), [true, false]);

    let (x, out) = (
        device.reals(F32, &[2, 2], Reversed, &[1.0, 2.0, 3.0, 4.0]),
        device.poisoned(F32, &[2], Strided),
    );
    ok(call(&device, name, &[x.raw], &out));
    refused(call(&device, name, &[x.raw; 2], &out), PX_ERROR_ARGUMENT, &["inputs"]);
    refused(call(&device, name, &[], &out), PX_ERROR_ARGUMENT, &["input_count"]);
    refused(call(&device, name, &[x.raw], &x), PX_ERROR_OVERLAP, &["overlaps"]);
    refused(
        call(&device, name, &[x.raw], &device.poisoned(F32, &[3], Packed)),
        PX_ERROR_SHAPE,
        &["output 0"],
    );
    refused(
        call(&device, name, &[x.raw], &device.poisoned(F64, &[2], Packed)),
        PX_ERROR_DTYPE,
        &["output 0"],
    );
    refused(
        call(&device, name, &[px_tensor { rank: 1, ..x.raw }], &out),
        PX_ERROR_CALLBACK,
        &["shape callback", "PX_ERROR_SHAPE"],
    );
    refused(
        call(&device, name, &[px_tensor { dtype: PX_DTYPE_I32, ..x.raw }], &out),
        PX_ERROR_UNSUPPORTED,
        &["i32"],
    );
    refused(call(&Device::cpu(), name, &[x.raw], &out), PX_ERROR_WRONG_DEVICE, &["another device"]);
    assert_eq!((out.reals(), RELEASES.load(SeqCst)), (vec![4.0, 6.0], 0));

    ok(unregister(name));
    assert_eq!((is_supported(&device, name, F32), RELEASES.load(SeqCst)), (false, 1));
    refused(call(&device, name, &[x.raw], &out), PX_ERROR_UNSUPPORTED, &["not registered"]);
}

#[test]
fn a_refused_definition_is_never_released() {
    static RELEASES: AtomicUsize = AtomicUsize::new(0);
    let (op, name) = (definition(Some(sum_columns), &RELEASES), c"test.refused");
    let bad = |name, op, cause| refused(register(name, &op), PX_ERROR_ARGUMENT, &[cause]);
    bad(c"softmax", op, "built-in");
    bad(c"", op, "name");
    bad(name, px_op_definition { forward: None, ..op }, "forward is NULL");
    bad(name, px_op_definition { input_count: 0, ..op }, "input_count is 0");
    bad(name, px_op_definition { output_count: 9, ..op }, "output_count is 9");
    bad(name, px_op_definition { struct_size: 0, ..op }, "struct_size");
    assert_eq!(RELEASES.load(SeqCst), 0);
}

#[test]
fn a_callback_borrows_its_handles_and_passes_failures_on() {
    static RELEASES: AtomicUsize = AtomicUsize::new(0);
    static KEPT: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn misbehave(_: *mut c_void, operands: *const px_op_operands) -> px_status {
        // SAFETY: the op has one input.
        let (device, input) = unsafe { ((*operands).device, *(*operands).inputs) };
        KEPT.store(input.buffer as usize, SeqCst);
        // The op lives on until this call is over.
        ok(unregister(c"test.misbehave"));
        assert_eq!(RELEASES.load(SeqCst), 0);
        refused(px_device_free(device), PX_ERROR_HANDLE, &["owned by the library"]);
        px_buffer_free(input.buffer)
    }
    let device = Device::cpu();
    let [x, out] = [(); 2].map(|_| device.vector(F32, &[1.0]));
    ok(register(c"test.misbehave", &definition(Some(misbehave), &RELEASES)));
    refused(
        call(&device, c"test.misbehave", &[x.raw], &out),
        PX_ERROR_CALLBACK,
        &["forward callback", "px_buffer_free", "owned by the library"],
    );
    refused(px_buffer_data(KEPT.load(SeqCst) as _, None, None), PX_ERROR_HANDLE, &["freed"]);
    assert_eq!((x.reals(), RELEASES.load(SeqCst)), (vec![1.0], 1));
}
