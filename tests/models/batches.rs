//! Fits on a batch callback, and on a mapped file.

use std::ffi::c_void;

use crate::arrays::{map, save};
use crate::prelude::*;

const ROWS: usize = 11;

type Reader<'a> = &'a mut dyn FnMut(&px_batch) -> px_status;

/// For a network of three inputs, in f64.
pub struct Rows {
    inputs: Vec<f64>,
    classes: Vec<i128>,
}

impl Rows {
    pub fn of(data: &Data) -> Self {
        Self { inputs: joined(&data.inputs), classes: data.targets.integers() }
    }

    /// `watch` hears of each batch after it is filled.
    pub fn fit(
        &self,
        model: &Model,
        optimizer: &Optimizer,
        options: px_fit_options,
        watch: Reader,
    ) -> (px_status, px_fit_progress) {
        unsafe extern "C" fn relay(user: *mut c_void, batch: *const px_batch) -> px_status {
            // SAFETY: `user` is the reader below, and the batch is lent for the call.
            caught(|| unsafe { (*user.cast::<Reader>())(&*batch) })
        }
        let caller = std::thread::current().id();
        let mut read: Reader = &mut |batch| {
            assert_eq!(std::thread::current().id(), caller);
            for at in 0..batch.row_count {
                // SAFETY: the batch has so many rows, and room for them.
                unsafe {
                    let row = *batch.rows.add(at) as usize;
                    (*batch.inputs).cast::<f64>().add(3 * at).copy_from(&self.inputs[3 * row], 3);
                    (*batch.targets).cast::<i64>().add(at).write(self.classes[row] as i64);
                }
            }
            watch(batch)
        };
        let rows = self.classes.len();
        let [x, y] = [view(null_mut(), F64, &[rows, 3]), view(null_mut(), I64, &[rows])];
        let (user, loss, mut result) = ((&raw mut read).cast(), PX_LOSS_CROSS_ENTROPY, results());
        // SAFETY: one input and one target, a callback with what it expects, and two structs.
        let status = unsafe {
            px_model_fit_batches(
                model.0,
                optimizer.0,
                loss,
                &x,
                1,
                &y,
                1,
                Some(relay),
                user,
                &options,
                &mut result,
            )
        };
        (status, result)
    }
}

fn start(device: &Device, method: px_optimizer_method) -> (Model, Optimizer) {
    (Network::varied().build(device, F64, 3), Optimizer::new(device, method))
}

fn data(device: &Device) -> Data {
    Network::varied().data(device, F64, ROWS, PX_LOSS_CROSS_ENTROPY)
}

#[test]
fn a_callback_and_a_mapped_file_give_the_bits_of_tensors() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let data = data(&device);
    let [x, y] = [("x", &data.inputs[0]), ("y", &data.targets)].map(|(name, tensor)| {
        ok(save(&tensor.raw, &folder.path().join(name)));
        produced(|out| map(&device, &folder.path().join(name), None, out))
    });
    for (method, shuffle) in
        [(PX_OPTIMIZER_ADAM, 1), (PX_OPTIMIZER_SGD, 0), (PX_OPTIMIZER_LBFGS, 1)]
    {
        let options = px_fit_options { shuffle, ..fit_options(3, 4) };
        let (model, optimizer) = start(&device, method);
        let expected = (model.fit(&optimizer, &data, options).loss, model.weights());

        let ((model, optimizer), mut calls) = (start(&device, method), 0);
        let (status, result) = Rows::of(&data).fit(&model, &optimizer, options, &mut |_| {
            calls += 1;
            PX_OK
        });
        ok(status);
        assert_eq!((result.loss, model.weights()), expected);
        assert_eq!(calls, if method == PX_OPTIMIZER_LBFGS { 3 } else { 9 });

        for y in [y, data.targets.raw] {
            let ((model, optimizer), mut result) = (start(&device, method), results());
            // SAFETY: one input and one target, and two structs.
            ok(unsafe {
                px_model_fit(model.0, optimizer.0, data.loss, &x, 1, &y, 1, &options, &mut result)
            });
            assert_eq!((result.loss, model.weights()), expected);
        }
    }
    [x, y].iter().for_each(|tensor| ok(px_buffer_free(tensor.buffer)));
}

#[test]
fn a_short_last_batch_can_be_left_out() {
    let device = Device::open();
    let (data, options) = (data(&device), px_fit_options { drop_last: 1, ..fit_options(8, 4) });
    let ((model, optimizer), mut seen) = (start(&device, PX_OPTIMIZER_SGD), [false; ROWS]);
    let (status, result) = Rows::of(&data).fit(&model, &optimizer, options, &mut |batch| {
        assert_eq!(batch.row_count, 4);
        // SAFETY: the batch has so many rows.
        (0..4).for_each(|at| seen[unsafe { *batch.rows.add(at) } as usize] = true);
        PX_OK
    });
    ok(status);
    assert_eq!((result.rows, result.evaluations, seen), (8, 16, [true; ROWS]));

    let (twin, optimizer) = start(&device, PX_OPTIMIZER_SGD);
    twin.fit(&optimizer, &data, options);
    assert_eq!(twin.weights(), model.weights());
}

#[test]
fn a_step_runs_while_the_next_batch_is_read() {
    let device = Device::open();
    let ((model, optimizer), mut batches) = (start(&device, PX_OPTIMIZER_SGD), Vec::new());
    let (status, _) =
        Rows::of(&data(&device)).fit(&model, &optimizer, fit_options(2, 4), &mut |batch| {
            assert_eq!(optimizer.progress().steps, batches.len() as u64);
            refused(model.freeze(None, 1), PX_ERROR_BUSY, &[]);
            batches.push((batch.epoch, batch.position, batch.row_count));
            PX_OK
        });
    ok(status);
    assert_eq!(batches, [(0, 0, 4), (0, 4, 4), (0, 8, 3), (1, 0, 4), (1, 4, 4), (1, 8, 3)]);

    // A callback that comes after its step would pass the above too, but not see this.
    let (mut reported, mut ahead) = (0, Vec::new());
    unsafe extern "C" fn count(user: *mut c_void, _: *const px_fit_progress) -> px_status {
        // SAFETY: `user` is the counter below.
        unsafe { *user.cast::<usize>() += 1 };
        PX_OK
    }
    let counter: *mut usize = &raw mut reported;
    let options = px_fit_options {
        progress: Some(count),
        progress_user: counter.cast(),
        progress_batches: 1,
        ..fit_options(1, 4)
    };
    let (status, _) = Rows::of(&data(&device)).fit(&model, &optimizer, options, &mut |_| {
        // SAFETY: both callbacks run on this thread.
        ahead.push(unsafe { *counter });
        PX_OK
    });
    assert_eq!((status, ahead), (PX_OK, vec![0, 0, 1]));
}

#[test]
fn a_fit_goes_on_where_its_callback_stopped_or_failed() {
    let device = Device::open();
    let (data, (whole, optimizer)) = (data(&device), start(&device, PX_OPTIMIZER_ADAM));
    whole.fit(&optimizer, &data, fit_options(2, 4));
    for answer in [PX_STOP, PX_ERROR_IO] {
        let ((model, optimizer), rows) = (start(&device, PX_OPTIMIZER_ADAM), Rows::of(&data));
        let (status, result) = rows.fit(&model, &optimizer, fit_options(2, 4), &mut |batch| {
            if (batch.epoch, batch.position) == (1, 4) { answer } else { PX_OK }
        });
        if answer == PX_STOP {
            assert_eq!(
                (status, result.stop_reason, result.rows_done),
                (PX_OK, PX_STOPPED_CALLBACK, 4)
            );
        } else {
            refused(status, PX_ERROR_CALLBACK, &["batch callback", "PX_ERROR_IO"]);
        }
        assert_eq!(optimizer.progress().steps, 4);
        ok(rows.fit(&model, &optimizer, fit_options(1, 4), &mut |_| PX_OK).0);
        assert_eq!(model.weights(), whole.weights());
    }
}

#[test]
fn shapes_are_checked_before_anything_is_read() {
    unsafe extern "C" fn never(_: *mut c_void, _: *const px_batch) -> px_status {
        PX_ERROR_INTERNAL
    }
    let device = Device::open();
    let (model, optimizer) = start(&device, PX_OPTIMIZER_SGD);
    let fit = |x: &[usize], y: &[usize], dtype, read| {
        let ([x, y], loss) =
            ([view(null_mut(), F64, x), view(null_mut(), dtype, y)], PX_LOSS_CROSS_ENTROPY);
        // SAFETY: one input and one target; the rest may be NULL.
        unsafe {
            px_model_fit_batches(
                model.0,
                optimizer.0,
                loss,
                &x,
                1,
                &y,
                1,
                read,
                null_mut(),
                null(),
                null_mut(),
            )
        }
    };
    refused(fit(&[5, 3], &[5], I64, None), PX_ERROR_ARGUMENT, &["read is NULL"]);
    refused(fit(&[5, 2], &[5], I64, Some(never)), PX_ERROR_SHAPE, &["[5, 2]"]);
    refused(fit(&[], &[5], I64, Some(never)), PX_ERROR_SHAPE, &[]);
    refused(fit(&[5, 3], &[4], I64, Some(never)), PX_ERROR_SHAPE, &["5 rows"]);
    refused(fit(&[5, 3], &[5], F32, Some(never)), PX_ERROR_DTYPE, &["integer classes"]);
    refused(fit(&[0, 3], &[0], I64, Some(never)), PX_ERROR_SHAPE, &["no rows"]);
    refused(fit(&[1 << 57, 3], &[1 << 57], I64, Some(never)), PX_ERROR_OUT_OF_MEMORY, &["order"]);
}
