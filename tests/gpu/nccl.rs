//! NCCL against its stand-in, with a thread for each rank.

use std::sync::Barrier;

use crate::prelude::*;
use crate::vendor::CUDA;

const LIBRARY: &str = "libnccl.so.2";

test_on_both_vendors!(cuda, CUDA:
    two_cards_follow_one
    sums_overlap_the_backward_pass
    a_fault_in_one_ranks_data_stops_both
    a_rank_that_goes_or_falls_silent_is_an_error
    what_nccl_needs_is_named
);

fn hide_library() {
    [LIBRARY, "libnccl.so"].into_iter().for_each(uninstall);
}

fn new_job() -> px_nccl_id {
    hide_library();
    install(LIBRARY);
    produced(|out| px_nccl_unique_id(out))
}

fn options(rank: u32, rank_count: u32) -> px_collective_options {
    px_collective_options { rank, rank_count, ..defaults(px_collective_options_init) }
}

fn create(
    device: &Device,
    id: &px_nccl_id,
    options: px_collective_options,
) -> Result<*mut px_collective, px_status> {
    let mut out = std::mem::MaybeUninit::uninit();
    // SAFETY: a struct; a call that succeeds has written its result.
    unsafe {
        match px_nccl_create(device.handle, Some(id), &options, Some(&mut out)) {
            PX_OK => Ok(out.assume_init()),
            status => Err(status),
        }
    }
}

fn join(trainer: &Trainer, device: &Device, id: &px_nccl_id, options: px_collective_options) {
    let collective = create(device, id, options).unwrap();
    ok(px_model_set_collective(trainer.model, collective));
    ok(px_collective_free(collective));
}

fn on_two_ranks<R: Send>(work: impl Fn(u32) -> R + Sync) -> [R; 2] {
    std::thread::scope(|scope| {
        let work = &work;
        [0, 1].map(|rank| scope.spawn(move || work(rank))).map(|rank| rank.join().unwrap())
    })
}

fn two_cards_follow_one(gpu: &Vendor) {
    const STEPS: usize = 5;
    for method in [PX_OPTIMIZER_SGD, PX_OPTIMIZER_LBFGS] {
        let (id, live, transfers) =
            (new_job(), counter(c"live_objects"), counter(c"collective_transfers"));
        let [first, second] = on_two_ranks(|rank| {
            let device = gpu.open(rank as i32);
            let trainer = Trainer::on_rows(&device, method, [0..17, 17..24][rank as usize].clone());
            // Three buckets for the 276 weights.
            join(
                &trainer,
                &device,
                &id,
                px_collective_options { bucket_bytes: 400, ..options(rank, 2) },
            );
            (trainer.loss_curve(STEPS), trainer.weights())
        });
        assert_eq!(first, second);
        assert_eq!(counter(c"live_objects"), live);
        if method == PX_OPTIMIZER_SGD {
            // A roll call and the buckets, on joining and in each step.
            assert_eq!(counter(c"collective_transfers") - transfers, 2 * 4 * (1 + STEPS as i64));
        }
        let device = Device::cpu();
        let alone = Trainer::new(&device, method);
        let expected = [alone.loss_curve(STEPS), alone.weights()].concat();
        for (found, expected) in [first.0, first.1].concat().into_iter().zip(expected) {
            assert!((found - expected).abs() < 1e-4, "method {method}: {found}, not {expected}");
        }
    }
}

/// The head has the last 68 of the 276 weights, and its gradient is final before that of the rest.
fn sums_overlap_the_backward_pass(gpu: &Vendor) {
    const STEPS: i64 = 4;
    for precision in [PX_PRECISION_FULL, PX_PRECISION_F16] {
        let (id, in_step) = (new_job(), Barrier::new(2));
        let [(costs, first), (_, second)] = on_two_ranks(|rank| {
            let device = gpu.open(rank as i32);
            let trainer = Trainer::on_rows(
                &device,
                PX_OPTIMIZER_ADAM,
                [0..17, 17..24][rank as usize].clone(),
            );
            ok(px_model_set_precision(trainer.model, precision));
            join(
                &trainer,
                &device,
                &id,
                px_collective_options { bucket_bytes: 208, ..options(rank, 2) },
            );
            (0..3).for_each(|_| trainer.step());
            in_step.wait();
            let costs = counted([c"synchronizations", c"overlapped_transfers"], || {
                in_step.wait();
                (0..STEPS).for_each(|_| trainer.step());
                in_step.wait();
            });
            in_step.wait();
            (costs, trainer.weights())
        });
        // On both ranks: the roll call, and the head's two buckets.
        assert_eq!(costs, [0, 2 * 3 * STEPS], "in precision {precision}");
        assert_eq!(first, second);

        let device = gpu.open(0);
        let alone = Trainer::new(&device, PX_OPTIMIZER_ADAM);
        ok(px_model_set_precision(alone.model, precision));
        (0..3 + STEPS).for_each(|_| alone.step());
        let distance =
            |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f64>();
        let start = Trainer::new(&device, PX_OPTIMIZER_ADAM).weights();
        assert!(distance(&first, &alone.weights()) < 0.01 * distance(&first, &start));
    }
}

fn a_fault_in_one_ranks_data_stops_both(gpu: &Vendor) {
    let id = new_job();
    let [first, second] = on_two_ranks(|rank| {
        let device = gpu.open(rank as i32);
        let mut trainer = Trainer::new(&device, PX_OPTIMIZER_SGD);
        join(&trainer, &device, &id, options(rank, 2));
        let before = trainer.weights();
        let classes = device.integers(I64, &[24], Packed, &[7 * i128::from(rank); 24]);
        let good = std::mem::replace(&mut trainer.targets, classes);
        let status = trainer.train(None);
        assert_eq!(trainer.weights(), before);
        trainer.targets = good;
        trainer.step();
        assert_ne!(trainer.weights(), before);
        (status, trainer.weights())
    });
    assert_eq!([first.0, second.0], [PX_ERROR_STATE, PX_ERROR_DATA]);
    assert_eq!(first.1, second.1);
}

fn a_rank_that_goes_or_falls_silent_is_an_error(gpu: &Vendor) {
    for (stays, cause) in [(false, "failed with 6 (a rank has gone)"), (true, "did not answer")] {
        let (id, end) = (new_job(), Barrier::new(2));
        let timeout_seconds = if stays { 2.0 } else { 600.0 };
        on_two_ranks(|rank| {
            let device = gpu.open(rank as i32);
            let trainer = Trainer::new(&device, PX_OPTIMIZER_SGD);
            // Kernels compile first, which may take longer than the timeout.
            trainer.loss_curve(1);
            join(
                &trainer,
                &device,
                &id,
                px_collective_options { timeout_seconds, ..options(rank, 2) },
            );
            if rank == 0 {
                let before = trainer.weights();
                let statuses = [(); 2].map(|()| (trainer.train(None), last_error()));
                end.wait();
                assert_eq!([statuses[0].0, statuses[1].0], [PX_ERROR_BACKEND, PX_ERROR_STATE]);
                assert!(statuses.iter().all(|own| own.1.contains(cause)), "{statuses:?}");
                assert_eq!(trainer.weights(), before);
                ok(px_model_set_collective(trainer.model, null_mut()));
                trainer.step();
                assert_ne!(trainer.weights(), before);
            } else {
                let _until_the_end = stays.then_some(trainer);
                end.wait();
            }
        });
    }
}

fn what_nccl_needs_is_named(gpu: &Vendor) {
    hide_library();
    let mut out = std::mem::MaybeUninit::uninit();
    refused(px_nccl_unique_id(Some(&mut out)), PX_ERROR_UNAVAILABLE, &[LIBRARY, "install"]);

    let (id, device) = (new_job(), gpu.open(0));
    let fails = |device: &Device, id, options| create(device, id, options).unwrap_err();
    refused(fails(&Device::cpu(), &id, options(0, 1)), PX_ERROR_UNSUPPORTED, &["CUDA device"]);
    refused(fails(&device, &id, options(1, 1)), PX_ERROR_ARGUMENT, &["rank is 1"]);
    let hasty = px_collective_options { timeout_seconds: 0.0, ..options(0, 1) };
    refused(fails(&device, &id, hasty), PX_ERROR_ARGUMENT, &["timeout_seconds"]);
    let unknown = px_nccl_id { bytes: [0; 128] };
    refused(fails(&device, &unknown, options(0, 1)), PX_ERROR_BACKEND, &["ncclCommInitRank"]);

    let (collective, other) = (create(&device, &id, options(0, 1)).unwrap(), CUDA.open(1));
    let trainer = Trainer::new(&other, PX_OPTIMIZER_SGD);
    refused(px_model_set_collective(trainer.model, collective), PX_ERROR_WRONG_DEVICE, &[]);
    ok(px_collective_free(collective));
}
