//! DLPack's ownership and refusals. NumPy and PyTorch judge the layout and the codes, in tests/python
//! and tests/parity.

use crate::prelude::*;

#[repr(C)]
#[derive(Clone, Copy)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    data: *const f32,
    place: [i32; 2],
    rank: i32,
    code_and_bits: [u8; 2],
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

static VALUES: [f32; 8] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];

unsafe extern "C" fn count_deletion(managed: *mut Managed) {
    // SAFETY: the context is a counter.
    unsafe { count_release((*managed).context) }
}

/// 2 x 3 of `VALUES`, read-only.
fn offered(deletions: &AtomicUsize) -> Managed {
    Managed {
        version: [1, 7],
        context: user(deletions),
        deleter: Some(count_deletion),
        flags: 1,
        data: VALUES.as_ptr(),
        place: [1, 0],
        rank: 2,
        code_and_bits: [2, 32],
        lanes: 1,
        shape: const { &[2, 3] }.as_ptr(),
        strides: null(),
        byte_offset: 0,
    }
}

fn import(
    device: &Device,
    source: *mut Managed,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    // SAFETY: each test frees the buffer before the struct goes.
    unsafe { px_tensor_from_dlpack(device.handle, source.cast(), out) }
}

/// The address, and a copy of what is there.
fn export(tensor: &px_tensor) -> (*mut Managed, Managed) {
    let managed = produced(|out| px_tensor_to_dlpack(Some(tensor), out)).cast::<Managed>();
    // SAFETY: the struct lasts until its deleter runs.
    (managed, unsafe { *managed })
}

#[test]
fn an_import_views_the_memory_and_is_deleted_once_after_its_last_user() {
    let (device, deletions) = (Device::cpu(), AtomicUsize::new(0));
    let mut source = Managed { strides: [1, 2].as_ptr(), byte_offset: 4, ..offered(&deletions) };
    let tensor = produced(|out| import(&device, &mut source, out));
    assert_eq!(read_reals(&tensor), [1.0, 3.0, 5.0, 2.0, 4.0, 6.0]);
    refused(write_bytes(&tensor, &[0; 24]), PX_ERROR_ARGUMENT, &["read-only"]);

    let (address, again) = export(&tensor);
    assert_eq!((again.data, again.flags), (&raw const VALUES[1], 1));
    ok(px_buffer_free(tensor.buffer));
    assert_eq!(deletions.load(SeqCst), 0);
    // SAFETY: once, with its own struct.
    unsafe { again.deleter.unwrap()(address) };
    assert_eq!(deletions.load(SeqCst), 1);
}

#[test]
fn strides_and_addresses_that_mean_nothing_are_ignored() {
    let (device, deletions) = (Device::cpu(), AtomicUsize::new(0));
    let base = Managed { strides: [-9, 1].as_ptr(), deleter: None, ..offered(&deletions) };
    for (mut source, expected) in [
        (Managed { shape: [1, 2].as_ptr(), ..base }, &[0.0, 1.0][..]),
        (Managed { shape: [2, 0].as_ptr(), data: null(), byte_offset: 1, ..base }, &[]),
        (Managed { rank: 0, shape: null(), byte_offset: 28, ..base }, &[7.0]),
    ] {
        let tensor = produced(|out| import(&device, &mut source, out));
        assert_eq!(read_reals(&tensor), expected);
        ok(px_buffer_free(tensor.buffer));
    }
}

#[test]
fn a_refused_import_stays_with_the_caller() {
    let (device, deletions) = (Device::open(), AtomicUsize::new(0));
    let (good, out) = (offered(&deletions), &mut MaybeUninit::uninit());
    for (mut source, status, word) in [
        (Managed { version: [2, 0], ..good }, PX_ERROR_UNSUPPORTED, "DLPack version 2.0"),
        (Managed { place: [8, 0], ..good }, PX_ERROR_UNSUPPORTED, "device type 8"),
        (Managed { place: [2, 99], ..good }, PX_ERROR_WRONG_DEVICE, "cuda:99"),
        (Managed { place: [10, -1], ..good }, PX_ERROR_WRONG_DEVICE, "hip:-1"),
        (Managed { code_and_bits: [0, 16], ..good }, PX_ERROR_DTYPE, "16 bits"),
        (Managed { lanes: 4, ..good }, PX_ERROR_DTYPE, "4 lanes"),
        (Managed { rank: -1, ..good }, PX_ERROR_SHAPE, "rank is -1"),
        (Managed { rank: 9, ..good }, PX_ERROR_SHAPE, "rank is 9"),
        (Managed { shape: null(), ..good }, PX_ERROR_ARGUMENT, "shape is NULL"),
        (Managed { shape: [2, -3].as_ptr(), ..good }, PX_ERROR_SHAPE, "negative"),
        (Managed { shape: [i64::MAX; 2].as_ptr(), ..good }, PX_ERROR_SHAPE, "overflow"),
        (Managed { strides: [-3, 1].as_ptr(), ..good }, PX_ERROR_SHAPE, "negative"),
        (Managed { strides: [i64::MAX, 1].as_ptr(), ..good }, PX_ERROR_BOUNDS, "overflow"),
        (Managed { byte_offset: u64::MAX, ..good }, PX_ERROR_BOUNDS, "overflow"),
        (Managed { byte_offset: 2, ..good }, PX_ERROR_ARGUMENT, "aligned"),
        (Managed { data: null(), ..good }, PX_ERROR_ARGUMENT, "data is NULL"),
    ] {
        refused(import(&device, &mut source, Some(out)), status, &["source", word]);
    }
    refused(import(&device, &mut { good }, None), PX_ERROR_ARGUMENT, &["out is NULL"]);
    refused(import(&device, null_mut(), Some(out)), PX_ERROR_ARGUMENT, &["source is NULL"]);
    assert_eq!(deletions.load(SeqCst), 0);

    let x = device.vector(F32, &[1.0]);
    refused(px_tensor_to_dlpack(x.arg(), None), PX_ERROR_ARGUMENT, &["out is NULL"]);
    refused(px_tensor_to_dlpack(None, None), PX_ERROR_ARGUMENT, &["tensor is NULL"]);
}

#[test]
fn every_dtype_and_kind_of_memory_goes_out_and_comes_back() {
    let device = Device::open();
    let device_types = match &device_name().to_bytes().to_ascii_lowercase()[..3] {
        b"cud" => [2, 1, 3, 13],
        b"hip" => [10, 1, 11, 10],
        _ => [1; 4],
    };
    let before = device.memory_stats().bytes_in_use;
    for (kind, device_type) in (PX_MEMORY_DEVICE..).zip(device_types) {
        for &dtype in DTYPES {
            let buffer = produced(|out| px_buffer_alloc(device.handle, kind, 64, out));
            ok(write_bytes(&view(buffer, U8, &[64]), &Vec::from_iter(0..64)));
            let tensor = strided(view(buffer, dtype, &[2, 3]), 8, &[1, 2]);
            let (expected, (address, managed)) = (read_reals(&tensor), export(&tensor));
            assert_eq!((managed.version[0], managed.place[0], managed.flags), (1, device_type, 0));
            ok(px_buffer_free(buffer));

            let back = produced(|out| import(&device, address, out));
            assert_eq!((back.dtype, &back.strides[..2]), (dtype.code(), &[1, 2][..]));
            expect_same_reals("the import", &read_reals(&back), &expected);
            ok(px_buffer_free(back.buffer));
        }
    }
    assert_eq!(device.memory_stats().bytes_in_use, before);
}
