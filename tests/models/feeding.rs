//! Sequences in pieces.

use crate::prelude::*;

pub struct State(pub *mut px_state);

impl State {
    pub fn new(device: &Device, max_length: i64) -> Self {
        Self(produced(|out| px_state_create(device.handle, max_length, out)))
    }

    pub fn try_feed(&self, model: &Model, input: &Tensor, output: &Tensor) -> px_status {
        // SAFETY: arrays of one.
        unsafe { px_model_feed(model.0, self.0, &input.raw, 1, &output.raw, 1) }
    }

    /// For a model with one input and one output of sequences.
    #[track_caller]
    pub fn feed(&self, device: &Device, model: &Model, input: Tensor) -> Vec<f64> {
        let output = model.output_for(device, std::slice::from_ref(&input));
        ok(self.try_feed(model, &input, &output));
        output.reals()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        expect_freed(px_state_free(self.0));
    }
}

#[test]
fn pieces_of_tokens_give_what_the_whole_does() {
    let device = Device::open();
    for name in ARCHITECTURES {
        let (model, ids) = (Model::tiny(&device, name), &Expected::of(name).ids[..8]);
        let (whole, state) = (
            model.predict_sequences(&device, &[token_rows(&device, 1, ids)]),
            State::new(&device, 8),
        );
        for size in [3, 1] {
            let pieces = ids
                .chunks(size)
                .flat_map(|piece| state.feed(&device, &model, token_rows(&device, 1, piece)));
            expect_close(name, &pieces.collect::<Vec<_>>(), &whole, 1e-5);
            assert_eq!(produced(|out| px_state_length(state.0, out)), 8);
            let more = [token_rows(&device, 1, &[1])];
            refused(
                state.try_feed(&model, &more[0], &model.output_for(&device, &more)),
                PX_ERROR_SHAPE,
                &["max_length of 8"],
            );
            ok(px_state_reset(state.0));
        }
        let two = || token_rows(&device, 2, ids);
        let whole = model.predict_sequences(&device, &[two()]);
        expect_close(name, &state.feed(&device, &model, two()), &whole, 1e-5);
    }
}

#[test]
fn what_cannot_be_fed_is_refused() {
    let device = Device::open();
    let sequences = |causal: Option<u32>| {
        let model = Model::new(&device, F32, 0);
        let x = model.dense(
            c"fc",
            produced(|out| px_model_sequences(model.0, 3, out)),
            4,
            PX_UNARY_TANH,
        );
        causal.map(|causal| model.attention([x, x, x, PX_NO_NODE], [2, 2], attending(causal)));
        model
    };
    let (state, model) = (State::new(&device, 0), sequences(None));
    let feed = |model: &Model, rows| {
        state.try_feed(
            model,
            &device.random(F32, &[rows, 5, 3], Packed),
            &device.poisoned(F32, &[rows, 5, 4], Packed),
        )
    };
    refused(feed(&sequences(Some(0)), 1), PX_ERROR_UNSUPPORTED, &["node 5", "not causal"]);
    ok(feed(&model, 2));
    refused(feed(&model, 3), PX_ERROR_STATE, &["batch size"]);
    assert_eq!(produced(|out| px_state_length(state.0, out)), 5);

    let (dense, x) = (Network::small().build(&device, F32, 0), device.random(F32, &[1, 3], Packed));
    refused(
        state.try_feed(&dense, &x, &dense.outputs(&device, 1)[0]),
        PX_ERROR_UNSUPPORTED,
        &["no token or sequence input"],
    );
    refused(
        px_state_create(device.handle, -1, Some(&mut MaybeUninit::uninit())),
        PX_ERROR_ARGUMENT,
        &["-1"],
    );
}
