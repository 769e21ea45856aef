//! A small classifier with its optimizer and one batch, the same on every device.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::prelude::*;

const ROWS: usize = 24;
const INPUTS: usize = 12;
const CLASSES: usize = 4;

pub struct Trainer {
    pub model: *mut px_model,
    optimizer: *mut px_optimizer,
    inputs: Tensor,
    pub targets: Tensor,
}

impl Trainer {
    pub fn new(device: &Device, method: px_optimizer_method) -> Self {
        Self::on_rows(device, method, 0..ROWS)
    }

    pub fn on_rows(device: &Device, method: px_optimizer_method, rows: Range<usize>) -> Self {
        let values: Vec<_> = (rows.start * INPUTS..rows.end * INPUTS)
            .map(|at| (split_mix(at as u64) % 200) as f64 / 100.0 - 1.0)
            .collect();
        let classes: Vec<_> = rows.clone().map(|row| (row % CLASSES) as i128).collect();
        // SAFETY: names and options may be NULL, and the sizes are those of what they describe.
        let (model, optimizer) = unsafe {
            let model = produced(|out| px_model_create(device.handle, null(), out));
            let mut node = produced(|out| px_model_input(model, 1, &(INPUTS as i64), out));
            for (units, activation) in [(16, PX_UNARY_RELU), (CLASSES as i64, PX_UNARY_IDENTITY)] {
                node =
                    produced(|out| px_model_dense(model, null(), node, units, activation, 0, out));
            }
            let mut options = MaybeUninit::uninit();
            ok(px_optimizer_options_init(options.as_mut_ptr(), size_of_val(&options), method));
            let options = px_optimizer_options { learning_rate: 0.05, ..options.assume_init() };
            (model, produced(|out| px_optimizer_create(device.handle, &options, out)))
        };
        Self {
            model,
            optimizer,
            inputs: device.reals(F32, &[rows.len(), INPUTS], Packed, &values),
            targets: device.integers(I64, &[rows.len()], Packed, &classes),
        }
    }

    /// Does not ask for the loss, and so need not wait.
    pub fn step(&self) {
        ok(self.train(None));
    }

    /// Six batches of ones, of class 0. `watch` runs in the callback that fills them.
    pub fn fit_batches(&self, mut watch: &mut dyn FnMut()) {
        unsafe extern "C" fn read(user: *mut c_void, batch: *const px_batch) -> px_status {
            // SAFETY: `user` is `watch`, and the batch has room for its rows.
            unsafe {
                let px_batch { row_count, inputs, targets, .. } = *batch;
                std::slice::from_raw_parts_mut((*inputs).cast(), row_count * INPUTS).fill(1f32);
                (*targets).cast::<i64>().write_bytes(0, row_count);
                (*user.cast::<&mut dyn FnMut()>())();
            }
            PX_OK
        }
        let [x, y] = [view(null_mut(), F32, &[ROWS, INPUTS]), view(null_mut(), I64, &[ROWS])];
        let options = px_fit_options { batch_size: 4, ..defaults(px_fit_options_init) };
        let (user, loss) = ((&raw mut watch).cast(), PX_LOSS_CROSS_ENTROPY);
        // SAFETY: one input and one target, a callback with what it expects, and a struct.
        ok(unsafe {
            px_model_fit_batches(
                self.model,
                self.optimizer,
                loss,
                &x,
                1,
                &y,
                1,
                Some(read),
                user,
                &options,
                null_mut(),
            )
        });
    }

    pub fn loss_curve(&self, steps: usize) -> Vec<f64> {
        (0..steps).map(|_| produced(|loss| self.train(loss))).collect()
    }

    pub fn weights(&self) -> Vec<f64> {
        // SAFETY: a NULL name means all parameters.
        read_reals(&produced(|out| unsafe { px_model_parameters(self.model, null(), out, None) }))
    }

    pub fn train(&self, loss: Option<&mut MaybeUninit<f64>>) -> px_status {
        let (x, y) = (&self.inputs.raw, &self.targets.raw);
        // SAFETY: there is one input.
        unsafe {
            px_model_train_step(self.model, self.optimizer, PX_LOSS_CROSS_ENTROPY, x, 1, y, 1, loss)
        }
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        let statuses = [px_model_free(self.model), px_optimizer_free(self.optimizer)];
        if !std::thread::panicking() {
            statuses.into_iter().for_each(ok);
        }
    }
}
