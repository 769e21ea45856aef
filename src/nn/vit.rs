//! The vision transformer (Dosovitskiy et al. 2021) and DINOv2 (Oquab et al. 2023), with the options,
//! defaults and stored names of transformers.

use super::config::expect_multiple;
use super::encoder::*;
use super::layer::parameter;
use super::{Architecture, Config, Layer, activate};
use super::{Head, Surroundings};
use crate::base::{Context, Result, ensure};
use crate::graph::ops::*;
use crate::graph::stored::{Interpolation, NewSize, Size};
use crate::graph::{Graph, NodeId};
use crate::ops::attention::check_head_size;
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::reduce::ReduceOp;
use crate::ops::window::Slide;

macro_rules! family {
    ($name:literal, $class:literal, is_dino: $is_dino:literal, $renamed:expr) => {{
        const ENCODER: Encoder = Encoder {
            class: $class,
            prefix: concat!($name, "."),
            takes_images: true,
            renamed: $renamed,
        };
        Architecture {
            name: $name,
            transformers: None,
            encoder: Some(ENCODER),
            family: None,
            head: "classifier.",
            transposed: &[],
            buffers: &[],
            add_layers: |graph, config| {
                Options::read($is_dino, &ENCODER, config)?.add_layers(graph)
            },
        }
    }};
}

const VIT_MODULES: &[(&str, &str)] = &[
    ("encoder.layer.", "layers."),
    ("attention.query", "q_proj"),
    ("attention.key", "k_proj"),
    ("attention.value", "v_proj"),
    ("attention.output.dense", "attention.o_proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
];
const DINO_MODULES: &[(&str, &str)] = &[
    ("attention.query", "q_proj"),
    ("attention.key", "k_proj"),
    ("attention.value", "v_proj"),
    ("output.dense", "o_proj"),
    ("weights_out", "down_proj"),
];

pub const FAMILIES: &[Architecture] = &[
    family!("vit", "ViT", is_dino: false, VIT_MODULES),
    family!("dinov2", "Dinov2", is_dino: true, DINO_MODULES),
];

struct Options {
    /// DINOv2 scales what each layer adds, and also classifies from the mean of the patches.
    is_dino: bool,
    task: Task,
    surroundings: Surroundings,
    channels: usize,
    image: [usize; 2],
    patch: [usize; 2],
    blocks: usize,
    inner: usize,
    is_gated: bool,
    attention: SelfAttention,
    activation: UnaryOp,
    norm: NormSettings,
    dropout: f64,
    layer_scale: f64,
    has_mask_token: bool,
    pooler: (usize, UnaryOp),
}

impl Options {
    fn read(is_dino: bool, encoder: &Encoder, config: &mut Config) -> Result<Self> {
        let (width, heads) =
            (config.size("hidden_size", 768)?, config.size("num_attention_heads", 12)?);
        expect_multiple(("hidden_size", width), ("num_attention_heads", heads))?;
        check_head_size(width / heads).within("hidden_size / num_attention_heads")?;
        let (image, patch) = (
            config.sides("image_size", 224)?,
            config.sides("patch_size", if is_dino { 14 } else { 16 })?,
        );
        ensure!(
            image[0] >= patch[0] && image[1] >= patch[1],
            Format,
            "image_size is {image:?}, which is smaller than one patch of {patch:?}"
        );
        let is_gated = is_dino && config.flag("use_swiglu_ffn", false)?;
        let inner = match is_dino {
            true => (width as f64 * config.positive("mlp_ratio", Some(4.0))?).min(1e9) as usize,
            false => config.size("intermediate_size", 3072)?,
        };
        config.refuse_training_rate("drop_path_rate")?;
        // These are for the backbone of other tasks.
        config.skip("encoder_stride apply_layernorm reshape_hidden_states");
        config.skip("out_features out_indices stage_names");
        Ok(Self {
            is_dino,
            task: encoder.task(config)?,
            surroundings: config.surroundings,
            channels: config.size("num_channels", 3)?,
            image,
            patch,
            blocks: config.blocks("num_hidden_layers", 12)?,
            inner: if is_gated { (inner * 2 / 3).next_multiple_of(8) } else { inner },
            is_gated,
            attention: SelfAttention {
                heads,
                width,
                has_bias: config.flag("qkv_bias", true)?,
                dropout: config.dropout("attention_probs_dropout_prob", 0.0)?,
                deviation: config.real("initializer_range", 0.02)?,
            },
            activation: config.activation("hidden_act", "gelu")?,
            norm: NormSettings::layer(
                config.real("layer_norm_eps", if is_dino { 1e-6 } else { 1e-12 })?,
            ),
            dropout: config.dropout("hidden_dropout_prob", 0.0)?,
            layer_scale: config.real("layerscale_value", 1.0)?,
            has_mask_token: is_dino && config.flag("use_mask_token", true)?,
            pooler: (
                config.size("pooler_output_size", width)?,
                config.activation("pooler_act", "tanh")?,
            ),
        })
    }

    fn add_layers(&self, graph: &mut Graph) -> Result<NodeId> {
        let Task { head, classes, prefix } = self.task;
        let (mut x, deviation) = (self.embed(graph)?, self.attention.deviation);
        for block in 0..self.blocks {
            let name = format!("{prefix}encoder.layer.{block}");
            // ViT's classifier reads only the class token, so the last block computes no other.
            let is_narrow = head == Head::Sample && !self.is_dino && block + 1 == self.blocks;
            x = self.add_block(graph, &name, x, is_narrow)?;
            graph.name_node(x, &name)?;
        }
        let x = Layer::named(&format!("{prefix}layernorm"), x, true).norm(graph, self.norm)?;
        let mut features = graph.add(Select { x, axis: 1, index: 0 })?;
        if head == Head::None {
            if self.surroundings.has_pooler && !self.is_dino {
                features = dense(graph, "pooler.dense", features, (self.pooler.0, deviation))?;
                features = activate(graph, features, self.pooler.1)?;
            }
            graph.name_node(features, "pooler")?;
            graph.name_node(x, "last_hidden_state")?;
            return as_last_node(graph, x);
        }
        if self.is_dino {
            let (x, axes) = (positions(graph, x, 1, i64::MAX)?, vec![1]);
            let mean = graph.add(Reduction { op: ReduceOp::Mean, x, axes, keeps_axes: false })?;
            features = graph.add(Concat { inputs: vec![features, mean], axis: 1 })?;
        }
        dense(graph, "classifier", features, (classes, deviation))
    }

    /// The table of positions is resized to the image's patches, so that images may have any size.
    fn embed(&self, graph: &mut Graph) -> Result<NodeId> {
        let SelfAttention { width, deviation, .. } = self.attention;
        let name = |part: &str| format!("{}embeddings.{part}", self.task.prefix);
        let [height, breadth] = self.surroundings.picture_size.unwrap_or(self.image);
        let images = Input::images(graph, [self.channels, height, breadth])?;
        let x = graph.add(Input { name: Some("pixel_values".to_owned()), ..images })?;

        let [rows, columns] = [0, 1].map(|axis| self.image[axis] / self.patch[axis]);
        let start = Start::Normal(0.0, deviation);
        let token = parameter(graph, name("cls_token"), &[1, 1, width], start)?;
        if self.has_mask_token {
            // Only pretraining reads it, but a saved folder must have it.
            parameter(graph, name("mask_token"), &[1, width], Start::Normal(0.0, 0.0))?;
        }
        let shape = [1, 1 + rows * columns, width];
        let table = parameter(graph, name("position_embeddings"), &shape, start)?;
        let window =
            self.patch.map(|side| Slide { kernel: side, stride: side, padding: 0, dilation: 1 });
        let patches = Layer::named(&name("patch_embeddings.projection"), x, true).conv(
            graph,
            width,
            (Sliding::Plane(window), 1),
            |_| deviation,
        )?;

        let x = positions(graph, table, 1, i64::MAX)?;
        let x =
            graph.add(Reshape { x, shape: [1, rows, columns, width].map(Size::Number).into() })?;
        let x = graph.add(Transpose { x, axes: vec![0, 3, 1, 2] })?;
        let (size, interpolation) = (NewSize::Like, Interpolation::Bicubic);
        let b = graph.add(Resize {
            x,
            like: Some(patches),
            size,
            interpolation,
            aligns_corners: false,
        })?;
        let x = graph.add(Arithmetic { op: BinaryOp::Add, a: patches, b, broadcasts: true })?;
        let x = graph.add(Transpose { x, axes: vec![0, 2, 3, 1] })?;
        let patches =
            graph.add(Reshape { x, shape: vec![Size::Same, Size::Rest, Size::Number(width)] })?;

        let first = positions(graph, table, 0, 1)?;
        let x = graph.add(Arithmetic::sum(token, first))?;
        let shape = vec![Size::Named("batch".to_owned()), Size::Same, Size::Same];
        let token = graph.add(Expand { x, shape })?;
        let x = graph.add(Concat { inputs: vec![token, patches], axis: 1 })?;
        let x = dropout(graph, x, self.dropout)?;
        graph.name_node(x, &format!("{}embeddings", self.task.prefix)).map(|()| x)
    }

    fn add_block(
        &self,
        graph: &mut Graph,
        block: &str,
        stream: NodeId,
        is_narrow: bool,
    ) -> Result<NodeId> {
        let SelfAttention { width, deviation, .. } = self.attention;
        let name = |part: &str| format!("{block}.{part}");
        let [before, after, up, down] = match (self.is_dino, self.is_gated) {
            (false, _) => {
                ["layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"]
            }
            (true, false) => ["norm1", "norm2", "mlp.fc1", "mlp.fc2"],
            (true, true) => ["norm1", "norm2", "mlp.weights_in", "mlp.weights_out"],
        };
        let add_onto = |graph: &mut Graph, stream, [linear, scale]: [&str; 2], x, rate| {
            let x = dense(graph, &name(linear), x, (width, deviation))?;
            let mut a = dropout(graph, x, rate)?;
            if self.is_dino {
                let b =
                    parameter(graph, name(scale), &[width], Start::Normal(self.layer_scale, 0.0))?;
                a = graph.add(Arithmetic { op: BinaryOp::Mul, a, b, broadcasts: true })?;
            }
            graph.add(Arithmetic::sum(stream, a))
        };

        let x = Layer::named(&name(before), stream, true).norm(graph, self.norm)?;
        let mut narrow = |x| if is_narrow { positions(graph, x, 0, 1) } else { Ok(x) };
        let (stream, queries) = (narrow(stream)?, narrow(x)?);
        let names =
            ["query", "key", "value"].map(|part| name(&format!("attention.attention.{part}")));
        let x = self.attention.add(graph, names, [queries, x], None)?;
        let names = ["attention.output.dense", "layer_scale1.lambda1"];
        let stream = add_onto(graph, stream, names, x, self.dropout)?;

        let x = Layer::named(&name(after), stream, true).norm(graph, self.norm)?;
        let units = if self.is_gated { 2 * self.inner } else { self.inner };
        let x = dense(graph, &name(up), x, (units, deviation))?;
        let x = if self.is_gated {
            let gate = graph.add(Slice::channels(x, 0, self.inner))?;
            let up = graph.add(Slice::channels(x, self.inner, self.inner))?;
            graph.add(Swiglu { gate, up })?
        } else {
            activate(graph, x, self.activation)?
        };
        let rate = if self.is_dino { 0.0 } else { self.dropout };
        add_onto(graph, stream, [down, "layer_scale2.lambda1"], x, rate)
    }
}
