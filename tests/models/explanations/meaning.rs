//! The maps point at what the model relies on.

use std::path::Path;

use crate::prelude::*;

const PIXELS: usize = 784;
const SAMPLES: usize = 50;

fn load(device: &Device, file: &str) -> Vec<f64> {
    let path = Path::new("data/fashion-mnist").join(file);
    let tensor = produced(|out| load_tensor(device, &path, None, out));
    let values = read_reals(&tensor);
    ok(px_buffer_free(tensor.buffer));
    values
}

fn images(device: &Device, pixels: &[f64]) -> [Tensor; 1] {
    let scaled: Vec<_> = pixels.iter().map(|pixel| pixel / 255.0).collect();
    [device.reals(F32, &[pixels.len() / PIXELS, 1, 28, 28], Packed, &scaled)]
}

fn trained(device: &Device) -> Model {
    let model = Model::new(device, F32, 0);
    let window = px_window_options {
        kernel: [3; 2],
        stride: [2; 2],
        padding: [1; 2],
        ..defaults(px_window_options_init)
    };
    let mut x = model.input(&[1, 28, 28]);
    for channels in [8, 16] {
        // SAFETY: NULL for a name, and a struct.
        x = produced(|out| unsafe {
            px_model_conv2d(model.0, null(), x, channels, &window, 1, PX_UNARY_RELU, 0, out)
        });
    }
    model.dense(c"fc", produced(|out| px_model_flatten(model.0, x, out)), 10, PX_UNARY_IDENTITY);
    let [pixels, labels] =
        ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"].map(|file| load(device, file));
    let data = Data::new(
        images(device, &pixels).into(),
        device.vector(U8, &labels),
        PX_LOSS_CROSS_ENTROPY,
    );
    model.fit(&Optimizer::new(device, PX_OPTIMIZER_ADAM), &data, fit_options(5, 32));
    assert!(model.evaluate(&data).accuracy > 0.75);
    model
}

#[test]
fn removing_the_most_relevant_tenth_lowers_the_score_twice_as_much_as_a_random_one() {
    if skips_large() {
        return;
    }
    let device = Device::open();
    let (model, pixels) =
        (trained(&device), &load(&device, "t10k-images-idx3-ubyte.gz")[..SAMPLES * PIXELS]);
    let others = [
        ("the default", PX_EXPLAIN_AUTO),
        ("integrated", PX_EXPLAIN_INTEGRATED_GRADIENTS),
        ("occlusion", PX_EXPLAIN_OCCLUSION),
    ];
    for (name, method) in COMPOSITES.into_iter().chain(others) {
        let options = px_explain_options { low: 0.0, high: 1.0, ..by_method(method) };
        let Explained { relevance, samples } =
            model.explain(&device, &images(&device, pixels), options);
        let score_without = |ranks: &[f64], count: usize| {
            let mut kept = pixels.to_vec();
            for (image, ranks) in kept.chunks_mut(PIXELS).zip(ranks.chunks(PIXELS)) {
                let mut order: Vec<_> = (0..PIXELS).collect();
                order.sort_by(|&a, &b| ranks[b].total_cmp(&ranks[a]));
                order[..count].iter().for_each(|&pixel| image[pixel] = 0.0);
            }
            let logits = model.predict(&device, &images(&device, &kept));
            logits
                .chunks(10)
                .zip(&samples)
                .map(|(row, sample)| row[sample.target as usize])
                .sum::<f64>()
        };
        let [by_relevance, by_chance] = [&relevance, &device.random_reals(pixels.len(), 0.0, 1.0)]
            .map(|ranks| score_without(ranks, 0) - score_without(ranks, PIXELS / 10));
        println!("{name}: {:.1} times the fall", by_relevance / by_chance);
        assert!(
            by_chance > 0.0 && by_relevance >= 2.0 * by_chance,
            "{name}: {by_relevance} and {by_chance}"
        );
    }
}
