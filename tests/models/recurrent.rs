//! Recurrent and retention layers.

use std::ffi::CString;

use crate::feeding::State;
use crate::prelude::*;
use crate::reference::recurrent::Layer;
use crate::reference::retention::Retention;
use crate::reference::{Estimate, exact};

const CELLS: [px_cell; 4] = [PX_CELL_RNN_TANH, PX_CELL_RNN_RELU, PX_CELL_LSTM, PX_CELL_GRU];
const LENGTHS: [usize; 3] = [2, 0, 3];
const EPS: f64 = 0.0625;

fn stacked(layers: i64) -> px_recurrent_options {
    px_recurrent_options { layers, ..defaults(px_recurrent_options_init) }
}

impl Model {
    fn float_sequences(&self, channels: i64) -> px_node {
        produced(|out| px_model_sequences(self.0, channels, out))
    }

    fn try_recurrent(
        &self,
        x: px_node,
        cell: px_cell,
        hidden: i64,
        options: px_recurrent_options,
        out: Out<px_node>,
    ) -> px_status {
        // SAFETY: a string and a struct.
        unsafe { px_model_recurrent(self.0, c"rnn".as_ptr(), x, cell, hidden, &options, out) }
    }

    fn try_retnet(&self, x: px_node, heads: i64, decays: &[f64], out: Out<px_node>) -> px_status {
        // SAFETY: a string, and an array with its count.
        unsafe {
            px_model_retnet_block(
                self.0,
                c"block".as_ptr(),
                x,
                heads,
                decays.as_ptr(),
                decays.len(),
                out,
            )
        }
    }

    /// Two layers of a cell, or without one a block of RetNet. It keeps 4 channels.
    fn remember(&self, x: px_node, cell: Option<px_cell>) -> px_node {
        produced(|out| match cell {
            Some(cell) => self.try_recurrent(x, cell, 4, stacked(2), out),
            None => self.try_retnet(x, 2, &[0.5, 0.9], out),
        })
    }
}

fn kinds() -> impl Iterator<Item = Option<px_cell>> {
    CELLS.map(Some).into_iter().chain([None])
}

fn values(estimates: &[Estimate]) -> Vec<f64> {
    estimates.iter().map(|each| each.value).collect()
}

/// Two bidirectional layers of 2 units over ragged sequences, and their last steps.
struct Classifier {
    model: Model,
    cell: px_cell,
    inputs: Vec<Tensor>,
}

impl Classifier {
    fn new(device: &Device, dtype: Dtype, cell: px_cell) -> Self {
        let model = Model::new(device, dtype, 1);
        let (x, lengths) =
            (model.float_sequences(4), produced(|out| px_model_lengths(model.0, out)));
        let options = px_recurrent_options { bidirectional: 1, lengths, ..stacked(2) };
        let steps = produced(|out| model.try_recurrent(x, cell, 2, options, out));
        produced(|out| px_model_last_step(model.0, steps, lengths, 1, out));
        let lengths = device.integers(I32, &[3], Packed, &LENGTHS.map(|length| length as i128));
        Self { model, cell, inputs: vec![device.random(dtype, &[3, 3, 4], Packed), lengths] }
    }

    fn names(layer: usize, reverse: bool) -> [CString; 4] {
        let suffix = if reverse { "_reverse" } else { "" };
        ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
            .map(|part| CString::new(format!("rnn.{part}_l{layer}{suffix}")).unwrap())
    }

    /// Each layer in each direction, and the last layer's steps.
    fn reference(&self) -> ([[Layer; 2]; 2], Vec<f64>) {
        let mut x = self.inputs[0].reals();
        let layers = [0, 1].map(|layer| {
            let both = [false, true].map(|reverse| {
                let [a, b, c, d] = Self::names(layer, reverse)
                    .map(|name| read_reals(&self.model.parameter(&name)));
                let operands = [x.clone(), a, b, c, d, vec![0.0; 6], vec![0.0; 6]];
                Layer {
                    cell: self.cell,
                    reverse,
                    dtype: F64,
                    sizes: [3, 3, 4, 2],
                    lengths: LENGTHS.into(),
                    operands,
                }
            });
            let halves = both.each_ref().map(|direction| values(&direction.forward()[0]));
            x = (0..x.len()).map(|at| halves[at % 4 / 2][at / 4 * 2 + at % 2]).collect();
            both
        });
        (layers, x)
    }

    /// Where an output lies among the last layer's steps.
    fn place(output: usize) -> Option<usize> {
        let (sample, channel) = (output / 4, output % 4);
        let last = LENGTHS[sample].checked_sub(1)?;
        Some((sample * 3 + if channel < 2 { last } else { 0 }) * 4 + channel)
    }

    fn expected_output(&self) -> Vec<f64> {
        let steps = self.reference().1;
        (0..12).map(|output| Self::place(output).map_or(0.0, |at| steps[at])).collect()
    }

    /// What reaches the input, and the flat gradient.
    fn expected_backward(&self, arriving: &[f64], eps: Option<f64>) -> [Vec<f64>; 2] {
        let (mut flow, mut gradient) = (vec![0.0; 36], Vec::new());
        for (output, &value) in arriving.iter().enumerate() {
            Self::place(output).into_iter().for_each(|at| flow[at] = value);
        }
        for both in self.reference().0.iter().rev() {
            let [forward, backward] = [0, 1].map(|half| {
                let dy = (0..18).map(|at| exact(flow[at / 2 * 4 + 2 * half + at % 2])).collect();
                both[half].backward(&[dy, vec![exact(0.0); 6], vec![exact(0.0); 6]], eps)
            });
            flow = forward[0].iter().zip(&backward[0]).map(|(a, b)| a.value + b.value).collect();
            gradient.splice(..0, values(&[&forward[1..5], &backward[1..5]].concat().concat()));
        }
        [flow, gradient]
    }
}

#[test]
fn stacked_bidirectional_ragged_layers_match_the_reference() {
    let device = Device::open();
    for cell in CELLS {
        let own @ Classifier { model, inputs, .. } = &Classifier::new(&device, F64, cell);
        let (output, seed) = (own.expected_output(), device.random(F64, &[3, 4], Packed));
        expect_close("the prediction", &model.predict(&device, inputs), &output, 1e-13);
        expect_close("the output", &model.forward(&device, inputs, 0), &output, 1e-13);
        let gradients: Vec<_> =
            inputs.iter().map(|input| device.poisoned(F64, &input.shape, Packed)).collect();
        ok(model.backward(&[seed.raw], PX_OVERWRITE, &views(&gradients)));
        let [dx, dweights] = own.expected_backward(&seed.reals(), None);
        expect_close("dx", &gradients[0].reals(), &dx, 1e-13);
        expect_close("the gradient", &model.gradient(), &dweights, 1e-13);
        assert_eq!(gradients[1].reals(), [0.0; 3]);

        let options = px_explain_options {
            output_seed: &seed.raw,
            stabilizer: EPS,
            ..by_method(PX_EXPLAIN_AUTO)
        };
        let weighted: Vec<_> = output.iter().zip(seed.reals()).map(|(y, seed)| y * seed).collect();
        let expected = [&own.expected_backward(&weighted, Some(EPS))[0][..], &[0.0; 3]].concat();
        expect_same_map(
            "the relevance",
            &model.explain(&device, inputs, options).relevance,
            &expected,
            1e-12,
        );
    }
}

#[test]
fn every_method_of_explanation_takes_lengths() {
    let device = Device::open();
    let Classifier { model, inputs, .. } = Classifier::new(&device, F64, PX_CELL_LSTM);
    let explain = |method| {
        let options =
            px_explain_options { target: 1, stabilizer: 1e-12, steps: 16, ..by_method(method) };
        model.explain(&device, &inputs, options)
    };
    let expected = explain(PX_EXPLAIN_EPSILON).relevance;
    expect_same_map("AttnLRP", &explain(PX_EXPLAIN_ATTN_LRP).relevance, &expected, 1e-8);
    for sample in explain(PX_EXPLAIN_INTEGRATED_GRADIENTS).samples {
        assert!((sample.relevance - sample.score).abs() <= 0.01 * sample.score.abs());
    }
    let gradient = explain(PX_EXPLAIN_GRADIENT).relevance;
    assert!(gradient[..8].iter().all(|&slope| slope != 0.0) && gradient[8..24] == [0.0; 16]);
}

#[test]
fn retention_matches_the_reference() {
    let device = Device::open();
    let (model, decays) = (Model::new(&device, F64, 0), vec![0.5, 0.9]);
    let [q, k, v] = [4, 4, 6].map(|channels| model.float_sequences(channels));
    // SAFETY: a decay for each head.
    produced(|out| unsafe {
        px_model_retention(model.0, q, k, v, 2, decays.as_ptr(), decays.len(), out)
    });
    let [q, k, v, seed] =
        [4, 4, 6, 6].map(|channels| device.random(F64, &[2, 5, channels], Packed));
    let operands = [q.reals(), k.reals(), v.reals(), vec![0.0; 24]];
    let (reference, inputs) = (Retention { sizes: [2, 5, 2, 2, 3], decays, operands }, [q, k, v]);
    let y = values(&reference.forward()[0]);
    expect_close("y", &model.predict_sequences(&device, &inputs), &y, 1e-13);

    let explain = |method, stabilizer| {
        let options =
            px_explain_options { output_seed: &seed.raw, stabilizer, ..by_method(method) };
        model.explain(&device, &inputs, options).relevance
    };
    let seeds: Vec<_> = seed.reals().into_iter().map(exact).collect();
    let gradients = values(&reference.backward(&seeds, &[exact(0.0); 24])[..3].concat());
    expect_same_map("the gradient", &explain(PX_EXPLAIN_GRADIENT, 0.0), &gradients, 1e-13);
    let weighted: Vec<_> = y.iter().zip(seed.reals()).map(|(y, seed)| y * seed).collect();
    for (method, eps) in [(PX_EXPLAIN_EPSILON, EPS), (PX_EXPLAIN_ATTN_LRP, 0.0)] {
        let expected = values(&reference.relevance(&y, &weighted, eps).concat());
        expect_same_map("the relevance", &explain(method, eps), &expected, 1e-12);
    }
    let of_values =
        values(&reference.relevance(&y, &weighted, 0.0)[2]).into_iter().map(|half| 2.0 * half);
    let expected: Vec<_> = [0.0; 80].into_iter().chain(of_values).collect();
    expect_same_map("CP-LRP", &explain(PX_EXPLAIN_CP_LRP, 0.0), &expected, 1e-12);
}

#[test]
fn a_retnet_block_has_its_gradient_and_conserves_relevance() {
    let device = Device::open();
    let model = Model::new(&device, F64, 0);
    model.remember(model.float_sequences(4), None);
    let ([seed, dx], inputs) = (
        [(); 2].map(|()| device.random(F64, &[1, 3, 4], Packed)),
        [device.random(F64, &[1, 3, 4], Packed)],
    );
    let options = px_explain_options { output_seed: &seed.raw, ..by_method(PX_EXPLAIN_AUTO) };
    let conserved = model.explain(&device, &inputs, options).samples[0].conserved;
    assert!((conserved - 1.0).abs() < 1e-9, "{conserved} is conserved");

    model.forward_sequences(&device, &inputs, 0);
    ok(model.backward(&[seed.raw], PX_OVERWRITE, &[dx.raw]));
    expect_derivatives("dx", &dx.reals(), &inputs[0].reals(), |moved| {
        inputs[0].set_reals(moved);
        dot(&model.predict_sequences(&device, &inputs), &seed.reals())
    });
}

#[test]
fn pieces_give_what_the_whole_does() {
    let device = Device::open();
    for (cell, (dtype, tolerance)) in
        kinds().flat_map(|cell| [(cell, (F32, 1e-5)), (cell, (Bf16, 0.02))])
    {
        let model = Model::new(&device, dtype, 0);
        model.remember(model.float_sequences(4), cell);
        let whole = [device.random(dtype, &[2, 7, 4], Packed)];
        let (x, y) = (whole[0].reals(), model.predict_sequences(&device, &whole));
        let state = State::new(&device, 0);
        for steps in [0..1, 1..1, 1..4, 4..5, 5..7] {
            let part = |all: &[f64]| {
                [0, 28].map(|first| &all[first..][4 * steps.start..4 * steps.end]).concat()
            };
            let piece = device.reals(dtype, &[2, steps.len(), 4], Packed, &part(&x));
            expect_close(
                &format!("{cell:?} at {steps:?}"),
                &state.feed(&device, &model, piece),
                &part(&y),
                tolerance,
            );
        }
    }
}

#[test]
fn language_models_learn_generate_and_come_back_from_a_checkpoint() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let precisions = [PX_PRECISION_FULL, PX_PRECISION_BF16, PX_PRECISION_F16].into_iter().cycle();
    for (cell, precision) in kinds().zip(precisions) {
        let model = Model::new(&device, F32, 0).with_precision(precision);
        let x = model.rms_norm(model.embedding(None, model.tokens(8), [5, 4]), 1e-6);
        model.dense(c"head", model.remember(x, cell), 5, PX_UNARY_IDENTITY);
        let adam =
            px_optimizer_options { learning_rate: 0.03, ..optimizer_options(PX_OPTIMIZER_ADAM) };
        let (optimizer, data) =
            (Optimizer::with(&device, adam), next_tokens(&device, 1, &[0, 1, 0, 2, 0, 3]));
        let losses: Vec<_> = (0..8).map(|_| model.step(&optimizer, &data)).collect();
        assert!(losses[7] < 0.9 * losses[0], "{cell:?}: {losses:?}");

        let path = folder.path().join("model.safetensors");
        ok(model.save(None, &path));
        let model = Model::load(&device, &path).0.with_precision(PX_PRECISION_FULL);
        let mut text = vec![0, 1];
        text.extend(model.generate(&text, 4, greedy()));
        let logits = model.predict_sequences(&device, &[token_rows(&device, 1, &text[..5])]);
        for (row, &token) in logits.chunks(5).zip(&text[1..]).skip(1) {
            assert!(row.iter().all(|&logit| logit <= row[token as usize]), "{cell:?}: {text:?}");
        }
    }
}

#[test]
fn a_fit_shuffles_the_lengths_with_their_rows() {
    let device = Device::open();
    let Classifier { model, inputs, .. } = Classifier::new(&device, F64, PX_CELL_GRU);
    let (twin, data) = (
        model.clone_to(&device),
        Data::new(inputs, device.random(F64, &[3, 4], Packed), PX_LOSS_MSE),
    );
    model.fit(&Optimizer::new(&device, PX_OPTIMIZER_SGD), &data, fit_options(2, 3));
    let optimizer = Optimizer::new(&device, PX_OPTIMIZER_SGD);
    let losses = [(); 2].map(|()| twin.step(&optimizer, &data));
    assert!(losses[1] < losses[0]);
    expect_close("the weights", &model.weights(), &twin.weights(), 1e-13);
}

#[test]
fn dropout_acts_between_the_layers_in_training() {
    let device = Device::open();
    for layers in [1, 2] {
        let (model, options) =
            (Model::new(&device, F32, 0), px_recurrent_options { dropout: 0.5, ..stacked(layers) });
        produced(|out| model.try_recurrent(model.float_sequences(2), PX_CELL_GRU, 5, options, out));
        let inputs = [device.random(F32, &[1, 3, 2], Packed)];
        let [trained, plain] =
            [0, PX_PASS_INFERENCE].map(|flags| model.forward_sequences(&device, &inputs, flags));
        assert_eq!(trained == plain, layers == 1);
    }
}

#[test]
fn bad_inputs_are_refused() {
    let device = Device::open();
    let Classifier { model, inputs, .. } = Classifier::new(&device, F32, PX_CELL_GRU);
    let out = device.poisoned(F32, &[3, 4], Packed);
    let with = |lengths: Tensor| model.try_predict(&[inputs[0].raw, lengths.raw], &[out.raw]);
    refused(with(device.vector(F32, &[1.0; 3])), PX_ERROR_DTYPE, &["f32", "lengths"]);
    refused(with(device.vector(I32, &[1.0; 2])), PX_ERROR_SHAPE, &["[2]", "[3]"]);
    device.expect_data_fault(with(device.vector(I64, &[1.0, 4.0, 1.0])), &["length is 4"]);
    let (state, inputs) = (State::new(&device, 0), views(&inputs));
    // SAFETY: arrays with their counts.
    let fed = unsafe { px_model_feed(model.0, state.0, inputs.as_ptr(), 2, &out.raw, 1) };
    refused(fed, PX_ERROR_UNSUPPORTED, &["rnn", "incrementally"]);
}

#[test]
fn bad_layers_are_refused() {
    let device = Device::open();
    let model = Model::new(&device, F32, 0);
    let (x, flat, tokens) = (model.float_sequences(6), model.input(&[6]), model.tokens(3));
    let lengths = produced(|out| px_model_lengths(model.0, out));
    let lstm = |x, hidden, options| model.try_recurrent(x, PX_CELL_LSTM, hidden, options, None);
    let ragged = |lengths| px_recurrent_options { lengths, ..stacked(1) };
    refused(lstm(flat, 2, stacked(1)), PX_ERROR_SHAPE, &["[batch, length, channels]"]);
    refused(lstm(x, 0, stacked(1)), PX_ERROR_ARGUMENT, &["hidden is 0"]);
    refused(lstm(x, i64::MAX, stacked(1)), PX_ERROR_SHAPE, &["overflows"]);
    refused(lstm(x, 2, stacked(0)), PX_ERROR_ARGUMENT, &["layers is 0"]);
    refused(lstm(x, 2, ragged(flat)), PX_ERROR_DTYPE, &["lengths has dtype f32"]);
    refused(lstm(x, 2, ragged(tokens)), PX_ERROR_SHAPE, &["lengths has shape"]);
    refused(
        lstm(x, 2, px_recurrent_options { dropout: 1.5, ..stacked(1) }),
        PX_ERROR_ARGUMENT,
        &["1.5"],
    );
    refused(model.try_recurrent(x, 4, 2, stacked(1), None), PX_ERROR_ARGUMENT, &["cell is 4"]);
    refused(model.try_embedding(None, lengths, [3, 2], None), PX_ERROR_SHAPE, &["tokens"]);
    refused(
        px_model_last_step(model.0, flat, PX_NO_NODE, 0, None),
        PX_ERROR_SHAPE,
        &["[batch, 6]"],
    );
    refused(model.try_retnet(x, 2, &[], None), PX_ERROR_SHAPE, &["6 channels", "2 heads"]);
    refused(model.try_retnet(x, 1, &[1.5], None), PX_ERROR_ARGUMENT, &["decay of head 0 is 1.5"]);
    assert_eq!(model.summary().parameter_count, 0);
}
