//! ResNet (He et al. 2016) and its variants, with the options, defaults and names of timm: ResNeXt's
//! groups, wide blocks, and the stem and shortcuts of ResNet-C and -D (He et al. 2019).

use super::{Architecture, Config, Layer, Pictures, activate, timm};
use crate::base::{Result, ensure};
use crate::graph::ops::{Arithmetic, Dropout, Input, Pool, Reshape, Sliding};
use crate::graph::{Graph, NodeId};
use crate::ops::elementwise::UnaryOp;
use crate::ops::pool::{PoolOp, Pooling};
use crate::ops::window::{Slide, Window};

/// The arguments of timm's `ResNet`.
#[derive(Clone, Copy)]
struct Design {
    has_bottlenecks: bool,
    layers: [usize; 4],
    channels: [usize; 4],
    cardinality: usize,
    base_width: usize,
    stem: Stem,
    stem_width: usize,
    /// Whether a shortcut averages before its convolution, instead of skipping pixels.
    averages: bool,
    zero_init_last: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stem {
    /// One convolution of 7 x 7.
    Plain,
    /// Three of 3 x 3.
    Deep,
    /// The same, of which the first is narrower.
    Tiered,
}

const fn basic(layers: [usize; 4]) -> Design {
    Design {
        has_bottlenecks: false,
        layers,
        channels: [64, 128, 256, 512],
        cardinality: 1,
        base_width: 64,
        stem: Stem::Plain,
        stem_width: 64,
        averages: false,
        zero_init_last: true,
    }
}

const fn bottleneck(layers: [usize; 4]) -> Design {
    Design { has_bottlenecks: true, ..basic(layers) }
}

impl Design {
    const fn with_stem(self, stem: Stem) -> Self {
        Self { stem, stem_width: 32, averages: true, ..self }
    }

    const fn with_groups(self, cardinality: usize, base_width: usize) -> Self {
        Self { cardinality, base_width, ..self }
    }

    /// With the constructor's arguments that the folder gives. timm passes all of them on, so one that
    /// is left over would have an effect.
    fn configured(self, arguments: &mut Config) -> Result<Self> {
        let stem = match arguments.text("stem_type")?.as_deref() {
            None => self.stem,
            Some("") => Stem::Plain,
            Some("deep") => Stem::Deep,
            Some("deep_tiered") => Stem::Tiered,
            Some(other) => {
                return Err(arguments.not_implemented("stem_type", format_args!("{other:?}")));
            }
        };
        let design = Self {
            layers: arguments.sizes("layers", self.layers)?,
            channels: arguments.sizes("channels", self.channels)?,
            cardinality: arguments.size("cardinality", self.cardinality)?,
            base_width: arguments.size("base_width", self.base_width)?,
            stem,
            stem_width: arguments.size("stem_width", self.stem_width)?,
            averages: arguments.flag("avg_down", self.averages)?,
            zero_init_last: arguments.flag("zero_init_last", true)?,
            ..self
        };
        arguments.refuse_training_rate("drop_path_rate")?;
        arguments.refuse_training_rate("drop_block_rate")?;
        for (name, default) in
            [("output_stride", 32), ("block_reduce_first", 1), ("down_kernel_size", 1)]
        {
            arguments.skip_if(name, default);
        }
        for (name, default) in
            [("global_pool", "avg"), ("act_layer", "relu"), ("norm_layer", "batchnorm2d")]
        {
            arguments.skip_if(name, default);
        }
        arguments.skip("img_size");
        arguments.refuse(|_| true).map(|()| design)
    }
}

macro_rules! resnets {
    ($($name:literal: $design:expr),+ $(,)?) => {
        pub const RESNETS: &[Architecture] = &[$(Architecture {
            name: $name,
            transformers: None,
            encoder: None,
            family: None,
            head: "fc.",
            transposed: &[],
            buffers: &[".num_batches_tracked"],
            add_layers: |graph, config| add_layers(graph, config, $design),
        }),+];
    };
}

resnets! {
    "resnet18": basic([2, 2, 2, 2]),
    "resnet34": basic([3, 4, 6, 3]),
    "resnet26": bottleneck([2, 2, 2, 2]),
    "resnet50": bottleneck([3, 4, 6, 3]),
    "resnet101": bottleneck([3, 4, 23, 3]),
    "resnet152": bottleneck([3, 8, 36, 3]),
    "resnet200": bottleneck([3, 24, 36, 3]),
    "resnet18d": basic([2, 2, 2, 2]).with_stem(Stem::Deep),
    "resnet34d": basic([3, 4, 6, 3]).with_stem(Stem::Deep),
    "resnet26d": bottleneck([2, 2, 2, 2]).with_stem(Stem::Deep),
    "resnet50d": bottleneck([3, 4, 6, 3]).with_stem(Stem::Deep),
    "resnet101d": bottleneck([3, 4, 23, 3]).with_stem(Stem::Deep),
    "resnet152d": bottleneck([3, 8, 36, 3]).with_stem(Stem::Deep),
    "resnet200d": bottleneck([3, 24, 36, 3]).with_stem(Stem::Deep),
    "resnet10t": basic([1, 1, 1, 1]).with_stem(Stem::Tiered),
    "resnet14t": bottleneck([1, 1, 1, 1]).with_stem(Stem::Tiered),
    "resnet26t": bottleneck([2, 2, 2, 2]).with_stem(Stem::Tiered),
    "wide_resnet50_2": bottleneck([3, 4, 6, 3]).with_groups(1, 128),
    "wide_resnet101_2": bottleneck([3, 4, 23, 3]).with_groups(1, 128),
    "resnext50_32x4d": bottleneck([3, 4, 6, 3]).with_groups(32, 4),
    "resnext101_32x4d": bottleneck([3, 4, 23, 3]).with_groups(32, 4),
    "resnext101_32x8d": bottleneck([3, 4, 23, 3]).with_groups(32, 8),
    "resnext101_64x4d": bottleneck([3, 4, 23, 3]).with_groups(64, 4),
}

/// A convolution without a bias.
#[derive(Clone, Copy)]
pub(super) struct Conv {
    outputs: usize,
    window: Window,
    groups: usize,
}

pub(super) fn conv(outputs: usize, kernel: usize, stride: usize) -> Conv {
    Conv { outputs, window: square(kernel, stride), groups: 1 }
}

fn square(kernel: usize, stride: usize) -> Window {
    [Slide { kernel, stride, padding: kernel / 2, dilation: 1 }; 2]
}

/// A convolution and its batch norm, whose weight starts at `gain`.
pub(super) fn normed_conv(
    graph: &mut Graph,
    names: [&str; 2],
    x: NodeId,
    conv: Conv,
    gain: f64,
) -> Result<NodeId> {
    let Conv { outputs, window, groups } = conv;
    let deviation = (2.0 / outputs as f64 / (window[0].kernel * window[1].kernel) as f64).sqrt();
    let x = Layer::named(names[0], x, false).conv(
        graph,
        outputs,
        (Sliding::Plane(window), groups),
        |_| deviation,
    )?;
    Layer::named(names[1], x, true).batch_norm(graph, 1e-5, 0.1, gain)
}

fn add_layers(graph: &mut Graph, config: &mut Config, design: Design) -> Result<NodeId> {
    let mut pictures = timm::pretrained_options(config)?;
    let mut arguments = config.nested("model_args")?;
    let [channels, height, width] = Pictures::shape(&mut pictures, &mut arguments)?;
    let mut classes = 1000;
    for options in [&mut pictures, config, &mut arguments] {
        classes = options.count("num_classes", classes)?;
    }
    let dropout = arguments.dropout("drop_rate", 0.0)?;
    let design = design.configured(&mut arguments)?;
    config.skip_if("global_pool", "avg");
    config.refuse(|name| name == "global_pool")?;
    config.skip("num_features label_names label_descriptions");

    let x = graph.add(Input::images(graph, [channels, height, width])?)?;
    let x = design.add_stem(graph, x)?;
    let mut x = max_pool(graph, x)?;
    for (stage, (depth, planes)) in design.layers.into_iter().zip(design.channels).enumerate() {
        for index in 0..depth {
            let stride = if stage > 0 && index == 0 { 2 } else { 1 };
            let name = format!("layer{}.{index}", stage + 1);
            x = design.add_block(graph, &name, x, planes, stride)?;
            graph.name_node(x, &name)?;
        }
        graph.name_node(x, &format!("layer{}", stage + 1))?;
    }
    let mut x = average_pixels(graph, x)?;
    graph.name_node(x, "global_pool")?;
    if dropout > 0.0 {
        x = graph.add(Dropout { x, rate: dropout })?;
    }
    // Without classes the model gives its features.
    if classes == 0 {
        return Ok(x);
    }
    add_linear_head(graph, "fc", x, classes)
}

fn pooling(op: PoolOp) -> Pooling {
    Pooling { op, window: square(3, 2), rounds_up: false, counts_padding: true }
}

/// The pooling that ends the stem.
pub(super) fn max_pool(graph: &mut Graph, x: NodeId) -> Result<NodeId> {
    graph.add(Pool { x, pooling: pooling(PoolOp::Max) })
}

/// Gives (batch, channels).
pub(super) fn average_pixels(graph: &mut Graph, x: NodeId) -> Result<NodeId> {
    let x = graph.add(Pool { x, pooling: pooling(PoolOp::GlobalAverage) })?;
    graph.add(Reshape::flatten(x))
}

pub(super) fn add_linear_head(
    graph: &mut Graph,
    name: &str,
    x: NodeId,
    classes: usize,
) -> Result<NodeId> {
    // That of PyTorch's uniform start.
    let deviation = 1.0 / (3.0 * graph.shape(x)?.width() as f64).sqrt();
    Layer::named(name, x, true).linear(graph, classes, deviation)
}

impl Design {
    fn add_stem(&self, graph: &mut Graph, mut x: NodeId) -> Result<NodeId> {
        let width = self.stem_width;
        let first = if self.stem == Stem::Tiered { 3 * (width / 4) } else { width };
        let layers: &[_] = match self.stem {
            Stem::Plain => &[(["conv1", "bn1"], conv(64, 7, 2))],
            Stem::Deep | Stem::Tiered => &[
                (["conv1.0", "conv1.1"], conv(first, 3, 2)),
                (["conv1.3", "conv1.4"], conv(width, 3, 1)),
                (["conv1.6", "bn1"], conv(2 * width, 3, 1)),
            ],
        };
        for &(names, conv) in layers {
            x = normed_conv(graph, names, x, conv, 1.0)?;
            x = activate(graph, x, UnaryOp::Relu)?;
        }
        Ok(x)
    }

    /// The last norm's weight usually starts at 0, so that a new block passes its input on.
    fn add_block(
        &self,
        graph: &mut Graph,
        name: &str,
        input: NodeId,
        planes: usize,
        stride: usize,
    ) -> Result<NodeId> {
        let (groups, width) =
            (self.cardinality, (planes * self.base_width / 64).saturating_mul(self.cardinality));
        ensure!(
            width < 1 << 31,
            Format,
            "cardinality and base_width give a block of {width} channels"
        );
        let convs: &[_] = match self.has_bottlenecks {
            false => &[conv(planes, 3, stride), conv(planes, 3, 1)],
            true => &[
                conv(width, 1, 1),
                Conv { groups, ..conv(width, 3, stride) },
                conv(4 * planes, 1, 1),
            ],
        };
        let mut x = input;
        for (index, &conv) in convs.iter().enumerate() {
            let names = ["conv", "bn"].map(|part| format!("{name}.{part}{}", index + 1));
            let is_last = index + 1 == convs.len();
            let gain = if is_last && self.zero_init_last { 0.0 } else { 1.0 };
            x = normed_conv(graph, [&names[0], &names[1]], x, conv, gain)?;
            x = activate(graph, x, if is_last { UnaryOp::Identity } else { UnaryOp::Relu })?;
        }
        let shortcut = self.add_shortcut(graph, name, input, graph.shape(x)?[1], stride)?;
        let sum = graph.add(Arithmetic::sum(x, shortcut))?;
        activate(graph, sum, UnaryOp::Relu)
    }

    fn add_shortcut(
        &self,
        graph: &mut Graph,
        name: &str,
        mut x: NodeId,
        outputs: usize,
        stride: usize,
    ) -> Result<NodeId> {
        if stride == 1 && graph.shape(x)?[1] == outputs {
            return Ok(x);
        }
        if self.averages && stride > 1 {
            let window = [Slide { kernel: 2, stride, padding: 0, dilation: 1 }; 2];
            let pooling =
                Pooling { op: PoolOp::Average, window, rounds_up: true, counts_padding: false };
            x = graph.add(Pool { x, pooling })?;
        }
        let names =
            [0, 1].map(|part| format!("{name}.downsample.{}", part + usize::from(self.averages)));
        let conv = conv(outputs, 1, if self.averages { 1 } else { stride });
        normed_conv(graph, [&names[0], &names[1]], x, conv, 1.0)
    }
}
