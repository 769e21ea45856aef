//! Living beside the host's own streams, contexts and threads.

use crate::prelude::*;

test_on_both_vendors!(
    the_host_queues_work_on_the_devices_stream,
    an_adopted_stream_is_used_and_left_alive,
    a_stream_of_another_card_is_refused,
    the_current_context_is_left_as_found,
    threads_share_devices,
    other_threads_leave_a_capture_whole,
    no_capture_is_open_beside_a_batch_callback,
);

fn adopting(stream: *mut c_void) -> px_device_options {
    px_device_options { flags: PX_OPEN_ADOPT_STREAM, stream, ..default_options() }
}

/// The host clears one element between two ops, and waits for its stream alone.
#[track_caller]
fn expect_one_order(gpu: &Vendor, device: &Device, stream: *mut c_void) {
    let x = zeros(device, PX_MEMORY_PINNED, 2);
    ok(fill(device, 3.0, &x));
    gpu.queue_clearing(address_of(&x), 4, stream);
    ok(px_binary_scalar(device.handle, PX_BINARY_ADD, Some(&x), px_scalar_f64(1.0), Some(&x)));
    gpu.synchronize(stream);
    // SAFETY: the memory is pinned, and nothing is queued.
    assert_eq!(unsafe { address_of(&x).cast::<[f32; 2]>().read() }, [1.0, 4.0]);
    ok(px_buffer_free(x.buffer));
}

fn the_host_queues_work_on_the_devices_stream(gpu: &Vendor) {
    gpu.make_current(0);
    let (device, other) = (gpu.open(0), gpu.open(0));
    assert!(!device.stream().is_null() && device.stream() != other.stream());
    expect_one_order(gpu, &device, device.stream());
}

fn an_adopted_stream_is_used_and_left_alive(gpu: &Vendor) {
    gpu.make_current(1);
    let own = gpu.create_stream();
    for stream in [own, null_mut()] {
        let left = counted([c"live_objects"], || {
            let device = Device::with(&gpu.id(1), &adopting(stream));
            assert_eq!(device.stream(), stream);
            expect_one_order(gpu, &device, stream);
        });
        assert_eq!(left, [0]);
    }
    gpu.destroy_stream(own);
}

fn a_stream_of_another_card_is_refused(gpu: &Vendor) {
    gpu.make_current(1);
    let status = open_status(&gpu.id(0), &adopting(gpu.create_stream()));
    refused(status, PX_ERROR_WRONG_DEVICE, &["stream", "device 1"]);
    refused(
        open_status(&gpu.id(1), &adopting(std::ptr::without_provenance_mut(2))),
        PX_ERROR_UNSUPPORTED,
        &["per-thread"],
    );
    let without_flag = px_device_options { flags: 0, ..adopting(gpu.create_stream()) };
    refused(open_status(&gpu.id(1), &without_flag), PX_ERROR_ARGUMENT, &["PX_OPEN_ADOPT_STREAM"]);
}

fn the_current_context_is_left_as_found(gpu: &Vendor) {
    let use_card = |index| {
        let before = gpu.current();
        let device = gpu.open(index);
        assert_eq!(gpu.current(), before);
        expect_working(&device);
        assert_eq!(gpu.current(), before);
        assert!(device_info(gpu.kind, index as u32).is_ok());
        drop(device);
        assert_eq!(gpu.current(), before);
    };
    use_card(1);
    gpu.make_current(1);
    use_card(0);
}

fn threads_share_devices(gpu: &Vendor) {
    let shared = gpu.open(0);
    let weights = |device: &Device| {
        let trainer = Trainer::new(device, PX_OPTIMIZER_ADAM);
        (0..4).for_each(|_| trainer.step());
        trainer.weights()
    };
    let expected = weights(&shared);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| expect_same_reals("on the shared device", &weights(&shared), &expected));
            scope.spawn(|| expect_same_reals("on its own", &weights(&gpu.open(0)), &expected));
        }
        scope.spawn(|| (0..20).for_each(|_| expect_working(&shared)));
    });
    drop(shared);
    assert_eq!(counter(c"live_objects"), 0);
}

fn other_threads_leave_a_capture_whole(gpu: &Vendor) {
    let during_a_capture = |work: &mut dyn FnMut()| {
        let device = gpu.open(0);
        let [graphs] = counted([c"graph_launches"], || {
            std::thread::scope(|scope| {
                let training = scope.spawn(|| {
                    let trainer = Trainer::new(&device, PX_OPTIMIZER_GD);
                    (0..3).for_each(|_| trainer.step());
                });
                while counter(c"open_captures") == 0 && !training.is_finished() {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                work();
            });
        });
        assert!(graphs > 0);
    };
    inject("slow-capture");
    let mut other = None;
    during_a_capture(&mut || other = Some(gpu.open(0)));
    let pinned = zeros(other.as_ref().unwrap(), PX_MEMORY_PINNED, 1);
    during_a_capture(&mut || ok(px_buffer_free(pinned.buffer)));
    during_a_capture(&mut || other = None);
    assert_eq!(counter(c"live_objects"), 0);
}

fn no_capture_is_open_beside_a_batch_callback(gpu: &Vendor) {
    // This compiles the kernels, which would outlast the callbacks.
    Trainer::new(&gpu.open(0), PX_OPTIMIZER_SGD).fit_batches(&mut || {});
    inject("slow-capture");
    let (device, mut open) = (gpu.open(0), 0);
    let [graphs] = counted([c"graph_launches"], || {
        Trainer::new(&device, PX_OPTIMIZER_SGD).fit_batches(&mut || {
            std::thread::sleep(std::time::Duration::from_millis(50));
            open += counter(c"open_captures");
        })
    });
    assert_eq!((open, graphs > 0), (0, true));
}
