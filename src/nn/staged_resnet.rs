//! ResNet with the options, defaults and names of transformers, which allows any number of stages.

use super::encoder::{Encoder, Task};
use super::head::Head;
use super::resnet::{add_linear_head, average_pixels, conv, max_pool, normed_conv};
use super::{Architecture, Config, activate};
use crate::base::{Result, ensure};
use crate::graph::ops::{Arithmetic, Input};
use crate::graph::{Graph, NodeId};
use crate::ops::elementwise::UnaryOp;

const ENCODER: Encoder =
    Encoder { class: "ResNet", prefix: "resnet.", takes_images: true, renamed: &[] };

pub const RESNET: Architecture = Architecture {
    name: "resnet",
    transformers: None,
    encoder: Some(ENCODER),
    family: None,
    head: "classifier.",
    transposed: &[],
    buffers: &[".num_batches_tracked"],
    add_layers,
};

struct Blocks {
    has_bottlenecks: bool,
    /// Whether a bottleneck has its stride in the first convolution, and not in the second.
    strides_early: bool,
    /// After the sum. Within a block it is always relu.
    activation: UnaryOp,
}

fn add_layers(graph: &mut Graph, config: &mut Config) -> Result<NodeId> {
    let Task { head, classes, prefix } = ENCODER.task(config)?;
    let (widths, depths) = (
        config.size_list("hidden_sizes", &[256, 512, 1024, 2048])?,
        config.size_list("depths", &[3, 4, 6, 3])?,
    );
    ensure!(
        widths.len() == depths.len() && !depths.is_empty(),
        Format,
        "hidden_sizes has {} entries and depths {}, expected one of each for every stage",
        widths.len(),
        depths.len()
    );
    let blocks = Blocks {
        has_bottlenecks: match config.text("layer_type")?.as_deref() {
            None | Some("bottleneck") => true,
            Some("basic") => false,
            Some(other) => {
                return Err(config.not_implemented("layer_type", format_args!("{other:?}")));
            }
        },
        strides_early: config.flag("downsample_in_bottleneck", false)?,
        activation: config.activation("hidden_act", "relu")?,
    };
    let strides_first = config.flag("downsample_in_first_stage", false)?;
    config.skip("out_features out_indices stage_names");

    let [height, width] = config.surroundings.picture_size.unwrap_or([224; 2]);
    let images = Input::images(graph, [config.size("num_channels", 3)?, height, width])?;
    let x = graph.add(Input { name: Some("pixel_values".to_owned()), ..images })?;
    let stem = [config.size("embedding_size", 64)?, 7, 2];
    let x = add_conv(graph, &format!("{prefix}embedder.embedder"), x, stem)?;
    let x = activate(graph, x, blocks.activation)?;
    let mut x = max_pool(graph, x)?;
    for (stage, (depth, outputs)) in depths.into_iter().zip(widths).enumerate() {
        let stage_name = format!("{prefix}encoder.stages.{stage}");
        for index in 0..depth {
            let stride = if index == 0 && (stage > 0 || strides_first) { 2 } else { 1 };
            let name = format!("{stage_name}.layers.{index}");
            x = blocks.add(graph, &name, x, outputs, stride)?;
            graph.name_node(x, &name)?;
        }
        graph.name_node(x, &stage_name)?;
    }
    if head == Head::None {
        return graph.name_node(x, "last_hidden_state").map(|()| x);
    }
    let x = average_pixels(graph, x)?;
    graph.name_node(x, "resnet.pooler")?;
    add_linear_head(graph, "classifier.1", x, classes)
}

fn add_conv(
    graph: &mut Graph,
    name: &str,
    x: NodeId,
    [outputs, kernel, stride]: [usize; 3],
) -> Result<NodeId> {
    let names = ["convolution", "normalization"].map(|part| format!("{name}.{part}"));
    normed_conv(graph, [&names[0], &names[1]], x, conv(outputs, kernel, stride), 1.0)
}

impl Blocks {
    fn add(
        &self,
        graph: &mut Graph,
        name: &str,
        input: NodeId,
        outputs: usize,
        stride: usize,
    ) -> Result<NodeId> {
        let shortcut = match stride == 1 && graph.shape(input)?[1] == outputs {
            true => input,
            false => add_conv(graph, &format!("{name}.shortcut"), input, [outputs, 1, stride])?,
        };
        let convs: &[_] = match (self.has_bottlenecks, self.strides_early) {
            (false, _) => &[[outputs, 3, stride], [outputs, 3, 1]],
            (true, false) => &[[outputs / 4, 1, 1], [outputs / 4, 3, stride], [outputs, 1, 1]],
            (true, true) => &[[outputs / 4, 1, stride], [outputs / 4, 3, 1], [outputs, 1, 1]],
        };
        let mut x = input;
        for (index, &sizes) in convs.iter().enumerate() {
            x = activate(graph, x, if index == 0 { UnaryOp::Identity } else { UnaryOp::Relu })?;
            x = add_conv(graph, &format!("{name}.layer.{index}"), x, sizes)?;
        }
        let sum = graph.add(Arithmetic::sum(x, shortcut))?;
        activate(graph, sum, self.activation)
    }
}
