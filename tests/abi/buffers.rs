//! Tests that touch a buffer's memory themselves open the CPU, whatever the device under test.

use std::alloc;
use std::cell::{Cell, RefCell};

use crate::prelude::*;

pub fn wrap<T>(
    device: &Device,
    memory: &[T],
    flags: u64,
    releases: Option<&AtomicUsize>,
    out: Option<&mut MaybeUninit<*mut px_buffer>>,
) -> px_status {
    let (release, counter): (px_release_callback, _) =
        releases.map_or((None, null_mut()), |counter| (Some(count_release), user(counter)));
    // SAFETY: each test frees the buffer before its memory and its counter go.
    unsafe {
        px_buffer_wrap(
            device.handle,
            PX_MEMORY_HOST,
            memory.as_ptr().cast(),
            size_of_val(memory),
            flags,
            release,
            counter,
            out,
        )
    }
}

fn alloc_tensor(
    device: &Device,
    dtype: px_dtype,
    shape: &[i64],
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    let first = if shape.is_empty() { null() } else { shape.as_ptr() };
    // SAFETY: the rank is the length of the shape.
    unsafe { px_tensor_alloc(device.handle, dtype, shape.len() as u32, first, out) }
}

#[test]
fn new_memory_is_zeroed_and_aligned() {
    let device = Device::open();
    for kind in PX_MEMORY_DEVICE..=PX_MEMORY_MANAGED {
        for bytes in [0, 1, 1000, 1000, 300_001] {
            let buffer = produced(|out| px_buffer_alloc(device.handle, kind, bytes, out));
            assert!(
                (produced(|out| px_buffer_data(buffer, out, None)) as usize).is_multiple_of(64)
            );
            assert_eq!(produced(|out| px_buffer_data(buffer, None, out)), bytes);
            let all = view(buffer, U8, &[bytes]);
            assert!(read_reals(&all) == vec![0.0; bytes]);
            ok(write_bytes(&all, &vec![7; bytes]));
            ok(px_buffer_free(buffer));
        }
    }
    for shape in [&[][..], &[0, 3], &[2, 3]] {
        let tensor = produced(|out| alloc_tensor(&device, PX_DTYPE_F16, shape, out));
        assert_eq!(
            (&tensor.shape[..tensor.rank as usize], tensor.dtype, tensor.offset),
            (shape, PX_DTYPE_F16, 0)
        );
        assert_eq!(read_reals(&tensor), vec![0.0; shape.iter().product::<i64>() as usize]);
        ok(px_buffer_free(tensor.buffer));
    }
}

#[test]
fn impossible_allocations_are_refused() {
    let device = Device::open();
    let (buffer, tensor) = (&mut MaybeUninit::uninit(), &mut MaybeUninit::uninit());
    for bytes in [1 << 60, usize::MAX] {
        refused(
            px_buffer_alloc(device.handle, 0, bytes, Some(buffer)),
            PX_ERROR_OUT_OF_MEMORY,
            &[&bytes.to_string()],
        );
    }
    refused(px_buffer_alloc(device.handle, 4, 8, Some(buffer)), PX_ERROR_ARGUMENT, &["kind is 4"]);
    refused(px_buffer_alloc(device.handle, 0, 8, None), PX_ERROR_ARGUMENT, &["out is NULL"]);
    refused(
        alloc_tensor(&device, 0, &[1 << 29, 1 << 29], Some(tensor)),
        PX_ERROR_OUT_OF_MEMORY,
        &["allocate"],
    );
    refused(
        alloc_tensor(&device, 0, &[1 << 32, 1 << 32], Some(tensor)),
        PX_ERROR_SHAPE,
        &["overflow"],
    );
    refused(alloc_tensor(&device, 0, &[-1], Some(tensor)), PX_ERROR_SHAPE, &["negative"]);
    refused(alloc_tensor(&device, 0, &[1; 9], Some(tensor)), PX_ERROR_SHAPE, &["rank"]);
    refused(alloc_tensor(&device, 99, &[1], Some(tensor)), PX_ERROR_ARGUMENT, &["dtype"]);
    assert_eq!(device.memory_stats().allocations, 0);
    expect_working(&device);
}

#[test]
fn host_transfers_take_exactly_the_elements() {
    let device = Device::open();
    let x = device.vector(F32, &[1.0, 2.0]);
    refused(write_bytes(&x.raw, &[0; 7]), PX_ERROR_SHAPE, &["bytes is 7, expected 8"]);
    refused(read_bytes(&x.raw, &mut [0; 9]), PX_ERROR_SHAPE, &["bytes is 9, expected 8"]);
    // SAFETY: NULL is refused before it is followed.
    unsafe {
        refused(px_tensor_write(x.arg(), null(), 8), PX_ERROR_ARGUMENT, &["src is NULL"]);
        refused(px_tensor_read(x.arg(), null_mut(), 8), PX_ERROR_ARGUMENT, &["dst is NULL"]);
        refused(px_tensor_read(None, null_mut(), 0), PX_ERROR_ARGUMENT, &["tensor is NULL"]);
    }
    assert_eq!(x.reals(), [1.0, 2.0]);
}

#[test]
fn memory_stats_count_bytes_and_calls() {
    let device = Device::open();
    let counts = || {
        let stats = device.memory_stats();
        [stats.bytes_in_use, stats.peak_bytes, stats.allocations, stats.releases]
    };
    let [first, second] =
        [100, 30].map(|bytes| produced(|out| px_buffer_alloc(device.handle, 0, bytes, out)));
    assert_eq!(counts(), [130, 130, 2, 0]);
    ok(px_buffer_free(first));
    ok(px_device_synchronize(device.handle));
    assert_eq!(counts(), [30, 130, 2, 1]);
    ok(px_buffer_free(second));
}

#[test]
fn wrapped_memory_is_shared_and_released_once() {
    let (device, releases, memory) =
        (Device::cpu(), AtomicUsize::new(0), [1.0f32, -2.0].map(Cell::new));
    refused(
        wrap(&device, &memory, 2, Some(&releases), Some(&mut MaybeUninit::uninit())),
        PX_ERROR_ARGUMENT,
        &["flags"],
    );
    refused(wrap(&device, &memory, 0, Some(&releases), None), PX_ERROR_ARGUMENT, &["out is NULL"]);
    let buffer = produced(|out| wrap(&device, &memory, 0, Some(&releases), out));
    let x = view(buffer, F32, &[2]);
    ok(px_unary(device.handle, PX_UNARY_NEG, Some(&x), Some(&x)));
    assert_eq!(memory.each_ref().map(Cell::get), [-1.0, 2.0]);
    assert_eq!(device.memory_stats().bytes_in_use, 0);
    drop(device);
    assert_eq!(releases.load(SeqCst), 0);
    ok(px_buffer_free(buffer));
    refused(px_buffer_free(buffer), PX_ERROR_HANDLE, &["freed"]);
    assert_eq!(releases.load(SeqCst), 1);
}

#[test]
fn wrapped_memory_is_judged_by_address() {
    let (device, memory) = (Device::cpu(), [1.0f32, 2.0, 3.0].map(Cell::new));
    let [head, tail] = [(0, PX_BUFFER_READ_ONLY), (1, 0)].map(|(start, flags)| {
        view(produced(|out| wrap(&device, &memory[start..][..2], flags, None, out)), F32, &[2])
    });
    refused(px_copy(Some(&head), Some(&tail)), PX_ERROR_OVERLAP, &["dst overlaps src"]);
    refused(write_bytes(&head, &[0; 8]), PX_ERROR_ARGUMENT, &["read-only"]);
    assert_eq!(read_reals(&head), [1.0, 2.0]);
    [head, tail].into_iter().for_each(|tensor| ok(px_buffer_free(tensor.buffer)));
}

#[test]
fn null_can_be_wrapped_only_if_it_is_empty() {
    let device = Device::cpu();
    // SAFETY: no byte of it is ever reached.
    let wrap_null = |bytes, out: Option<&mut _>| unsafe {
        px_buffer_wrap(device.handle, PX_MEMORY_HOST, null(), bytes, 0, None, null_mut(), out)
    };
    refused(wrap_null(4, Some(&mut MaybeUninit::uninit())), PX_ERROR_ARGUMENT, &["data is NULL"]);
    let (empty, total) =
        (view(produced(|out| wrap_null(0, out)), F32, &[0]), device.poisoned(F32, &[], Packed));
    ok(px_reduce(device.handle, PX_REDUCE_SUM, Some(&empty), 0, total.arg()));
    assert_eq!(total.reals(), [0.0]);
    ok(px_buffer_free(empty.buffer));
}

/// Serves the calling thread alone, and gives dirty memory.
#[derive(Default)]
struct Pool {
    fails: Cell<bool>,
    live: RefCell<Vec<(usize, usize, px_memory_kind)>>,
}

unsafe extern "C" fn allocate(
    pool: *mut c_void,
    kind: px_memory_kind,
    bytes: usize,
    alignment: usize,
    out: *mut *mut c_void,
) -> px_status {
    // SAFETY: the pool outlives its device and buffers, `bytes` is not 0, and `out` is valid.
    unsafe {
        let pool = &*pool.cast::<Pool>();
        if pool.fails.get() {
            return PX_ERROR_STATE;
        }
        assert_eq!(alignment, 64);
        let data = alloc::alloc(alloc::Layout::from_size_align(bytes, alignment).unwrap());
        data.write_bytes(0xAB, bytes);
        pool.live.borrow_mut().push((data as usize, bytes, kind));
        *out = data.cast();
    }
    PX_OK
}

unsafe extern "C" fn deallocate(
    pool: *mut c_void,
    kind: px_memory_kind,
    data: *mut c_void,
    bytes: usize,
) {
    // SAFETY: as for `allocate`, whose block this is.
    unsafe {
        (*pool.cast::<Pool>())
            .live
            .borrow_mut()
            .retain(|&block| block != (data as usize, bytes, kind));
        alloc::dealloc(data.cast(), alloc::Layout::from_size_align(bytes, 64).unwrap());
    }
}

#[test]
fn the_callers_allocator_serves_buffers() {
    let pool = Pool::default();
    let options = px_device_options {
        allocate: Some(allocate),
        deallocate: Some(deallocate),
        allocator_user: user(&pool),
        ..default_options()
    };
    refused(
        open_status(c"cpu", &px_device_options { deallocate: None, ..options }),
        PX_ERROR_ARGUMENT,
        &["deallocate"],
    );
    let device = Device::with(c"cpu", &options);
    let buffer = produced(|out| px_buffer_alloc(device.handle, PX_MEMORY_PINNED, 10, out));
    assert_eq!(
        *pool.live.borrow(),
        [(produced(|out| px_buffer_data(buffer, out, None)) as usize, 10, PX_MEMORY_PINNED)]
    );
    assert_eq!(read_reals(&view(buffer, U8, &[10])), [0.0; 10]);

    let [x, dx] = [(); 2].map(|_| device.random(F32, &[2, 2], Packed));
    let before = dx.bits();
    pool.fails.set(true);
    let status = px_buffer_alloc(device.handle, 0, 10, Some(&mut MaybeUninit::uninit()));
    refused(status, PX_ERROR_OUT_OF_MEMORY, &["allocate callback", "PX_ERROR_STATE"]);
    let status = px_linear_backward(
        device.handle,
        x.arg(),
        x.arg(),
        PX_UNARY_TANH,
        x.arg(),
        None,
        x.arg(),
        0,
        dx.arg(),
        None,
        None,
    );
    refused(status, PX_ERROR_OUT_OF_MEMORY, &["allocate callback"]);
    assert_eq!(dx.bits(), before);
    pool.fails.set(false);
    expect_working(&device);

    drop((device, x, dx));
    ok(px_buffer_free(buffer));
    assert!(pool.live.borrow().is_empty());
}

#[test]
fn views_share_the_buffer() {
    let device = Device::open();
    let matrix = device.reals(I32, &[2, 3], Offset, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    let (whole, mut part) = (&matrix.raw, matrix.raw);
    let part = &raw mut part;
    // SAFETY: all pointers lead to tensors, and each rank is the length of its shape.
    unsafe {
        ok(px_view_slice(whole, -1, 1, 2, part));
        assert_eq!(read_reals(&*part), [1.0, 2.0, 4.0, 5.0]);
        ok(px_view_transpose(part, 0, -1, part));
        refused(px_view_reshape(part, 1, &4, part), PX_ERROR_SHAPE, &["contiguous"]);
        refused(px_view_reshape(whole, 1, &5, part), PX_ERROR_SHAPE, &["elements"]);
        refused(px_view_transpose(whole, 0, 2, part), PX_ERROR_SHAPE, &["axis"]);
        refused(px_view_transpose(null(), 0, 1, part), PX_ERROR_ARGUMENT, &["tensor is NULL"]);
        refused(px_view_transpose(whole, 0, 1, null_mut()), PX_ERROR_ARGUMENT, &["out is NULL"]);
        for (start, count) in [(2, 2), (-1, 1), (0, -1), (4, 0), (1, i64::MAX), (i64::MIN, 1)] {
            refused(px_view_slice(whole, 1, start, count, part), PX_ERROR_BOUNDS, &["bounds"]);
        }
        assert_eq!(read_reals(&*part), [1.0, 4.0, 2.0, 5.0]);
        ok(px_view_slice(whole, 1, 3, 0, part));
        assert!(read_reals(&*part).is_empty());
        ok(px_view_slice(whole, 0, 1, 1, part));
        ok(px_view_reshape(part, 1, &3, part));
        ok(px_fill(device.handle, px_scalar_i64(9), Some(&*part)));
    }
    assert_eq!(matrix.integers(), [0, 1, 2, 9, 9, 9]);
}
