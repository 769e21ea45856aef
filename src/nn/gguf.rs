//! Translates between GGUF's description of a Llama or its kin and that of transformers.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::Json;
use super::architecture::Family;
use super::llama::Options;
use super::positions::{Positions, YARN_TURNS, yarn_magnitude, yarn_ramp};
use crate::base::{Result, ensure, error};
use crate::io::gguf::{Field, Fields, Metadata, Tensors};
use crate::ops::elementwise::UnaryOp;
use crate::ops::rope::Rotation;

/// The tensor with the divisor of each pair's frequency, which is how GGUF has Llama 3's stretch.
pub const DIVISORS: &str = "rope_freqs.weight";

/// The pooling modes of sentence-transformers that `pooling_type` numbers, from 1 on.
const POOLING_MODES: [&str; 3] = ["mean", "cls", "lasttoken"];
/// llama.cpp leaves it to the caller to normalize an embedding, so it has no key for this.
const NORMALIZES: &str = "pulsatrix.normalize_embeddings";

/// The layers' names in transformers and in GGUF. The first three are outside the blocks.
const LAYERS: [(&str, &str); 14] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// The options that a file must have, by their names in transformers and in GGUF.
const SIZES: [(&str, &str); 6] = [
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_hidden_layers", "block_count"),
    ("num_attention_heads", "attention.head_count"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
];

/// The tensor that holds one of the model's parameters.
pub fn tensor_name(parameter: &str) -> String {
    let (layer, kind) = parameter.rsplit_once('.').unwrap_or_default();
    let layer = layer.trim_start_matches("model.");
    let in_block = layer.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
    let (prefix, layer) =
        in_block.map_or((String::new(), layer), |(block, own)| (format!("blk.{block}."), own));
    let found =
        LAYERS.iter().find(|(own, _)| *own == layer).expect("a Llama has only these layers");
    format!("{prefix}{}.{kind}", found.1)
}

/// GGUF's Llama rotates neighbouring channels together, and transformers' a head's two halves. So in the
/// projections of queries and keys, each head has its rows in another order. Gives the size of those heads.
pub fn reordered_rows(options: &Options, parameter: &str) -> Option<usize> {
    let is_rotated = [".q_proj.", ".k_proj."].iter().any(|part| parameter.contains(part));
    (is_rotated && architecture(options.family) == "llama").then_some(options.head_size)
}

fn architecture(family: Family) -> &'static str {
    match family {
        Family::Llama | Family::Mistral => "llama",
        Family::Qwen2 => "qwen2",
        Family::Qwen3 => "qwen3",
    }
}

/// The `config.json` of a file's model. `divisors` are those of [`DIVISORS`], if it has that tensor.
pub fn config(metadata: &Metadata, tensors: &Tensors, divisors: &[f32]) -> Result<Json> {
    let name = architecture_of(metadata)?;
    let key = |rest: &str| format!("{name}.{rest}");
    let mut config = Json::new();
    for (option, own) in SIZES {
        let value =
            metadata.value(&key(own)).ok_or_else(|| error!(Format, "{} is missing", key(own)))?;
        ensure!(
            value.is_number(),
            Unsupported,
            "{} must be a single number for all blocks",
            key(own)
        );
        config.insert(option.into(), value.clone());
    }
    let size = |rest: &str| metadata.count(&key(rest)).map(|size| size.filter(|&size| size > 0));
    let (width, heads) =
        (size("embedding_length")?.unwrap_or(0), size("attention.head_count")?.unwrap_or(1));
    let head_size = size("attention.key_length")?.unwrap_or(width / heads);
    for (rest, expected) in [
        ("attention.value_length", head_size),
        ("rope.dimension_count", head_size),
        ("expert_count", 0),
    ] {
        let found = size(rest)?.unwrap_or(expected);
        ensure!(
            found == expected,
            Unsupported,
            "{} is {found}, but only {expected} is implemented",
            key(rest)
        );
    }
    let is_causal = metadata.flag(&key("attention.causal"))?.unwrap_or(true);
    ensure!(
        is_causal,
        Unsupported,
        "{} is false, which is not implemented",
        key("attention.causal")
    );

    let window = size("attention.sliding_window")?.filter(|_| name == "llama");
    let has = |tensor: &str| tensors.find(tensor).is_some();
    ensure!(
        !has("rope_factors_long.weight"),
        Unsupported,
        "the file has the factors of LongRoPE, which is not implemented"
    );
    let others = [
        ("model_type", if window.is_some() { "mistral" } else { name }.into()),
        ("vocab_size", tensors.get("token_embd.weight")?.shape[0].into()),
        ("num_key_value_heads", size("attention.head_count_kv")?.unwrap_or(heads).into()),
        ("head_dim", head_size.into()),
        ("tie_word_embeddings", (!has("output.weight")).into()),
        ("attention_bias", has("blk.0.attn_output.bias").into()),
        ("mlp_bias", has("blk.0.ffn_down.bias").into()),
        ("sliding_window", window.into()),
        ("bos_token_id", metadata.count("tokenizer.ggml.bos_token_id")?.into()),
    ];
    config.extend(others.map(|(option, value): (_, Value)| (option.into(), value)));
    let theta = metadata.real(&key("rope.freq_base"))?.unwrap_or(10_000.0);
    let context = size("context_length")?.unwrap_or(0);
    let mut scaling = stretch_of_metadata(metadata, name, context)?;
    if !divisors.is_empty() {
        let own = stretch_of_divisors(divisors, theta, head_size as usize, context)?;
        ensure!(
            own.is_null() || scaling.is_null(),
            Unsupported,
            "both {DIVISORS} and {} scale the positions, which is not implemented",
            key("rope.scaling")
        );
        scaling = if own.is_null() { scaling } else { own };
    }
    config.extend([("rope_theta".into(), theta.into()), ("rope_scaling".into(), scaling)]);
    Ok(config)
}

/// The pooling mode of an embedding model, and whether its embeddings are normalized.
pub fn pooling(metadata: &Metadata) -> Result<Option<(&'static str, bool)>> {
    let key = format!("{}.pooling_type", architecture_of(metadata)?);
    let Some(number @ 1..) = metadata.count(&key)? else { return Ok(None) };
    let mode = POOLING_MODES.get(number as usize - 1).ok_or_else(|| {
        error!(
            Unsupported,
            "{key} is {number}, but only pooling by the mean, the first token or the last token is \
             implemented"
        )
    })?;
    Ok(Some((mode, metadata.flag(NORMALIZES)?.unwrap_or(false))))
}

pub fn architecture_of(metadata: &Metadata) -> Result<&str> {
    let name = metadata.text("general.architecture")?;
    let name = name.ok_or_else(|| error!(Format, "general.architecture is missing"))?;
    ensure!(
        ["llama", "qwen2", "qwen3"].contains(&name),
        Unsupported,
        "general.architecture is {name:?}, which is not implemented; expected llama, qwen2 or qwen3"
    );
    let kind = metadata.text("general.type")?.unwrap_or("model");
    ensure!(kind != "adapter", Unsupported, "the file is an adapter, expected a model");
    Ok(name)
}

fn stretch_of_metadata(metadata: &Metadata, architecture: &str, context: u64) -> Result<Value> {
    let key = |rest: &str| format!("{architecture}.rope.{rest}");
    let factor = metadata.real(&key("scaling.factor"))?.or(metadata.real(&key("scale_linear"))?);
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    let boost = metadata.real(&key("scaling.attn_factor"))?.unwrap_or(1.0);
    Ok(match metadata.text(&key("scaling.type"))?.unwrap_or("linear") {
        "yarn" => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": metadata.count(&key("scaling.original_context_length"))?.unwrap_or(context),
            "attention_factor": (boost != 1.0).then(|| boost * yarn_magnitude(factor, 1.0)),
            "beta_fast": metadata.real(&key("scaling.yarn_beta_fast"))?,
            "beta_slow": metadata.real(&key("scaling.yarn_beta_slow"))?,
        }),
        "none" if boost == 1.0 => Value::Null,
        "linear" if boost == 1.0 && factor == 1.0 => Value::Null,
        "linear" if boost == 1.0 => json!({"rope_type": "linear", "factor": factor}),
        other => {
            return Err(error!(
                Unsupported,
                "{} is {other:?} with an attn_factor of {boost}, which is not implemented",
                key("scaling.type")
            ));
        }
    })
}

/// Finds the options of Llama 3 that give these divisors. The share of a frequency that is kept rises
/// along a line from 0 to 1, and the steepest step between two pairs lies on it.
fn stretch_of_divisors(
    divisors: &[f32],
    theta: f64,
    head_size: usize,
    context: u64,
) -> Result<Value> {
    let unlike = || {
        error!(
            Unsupported,
            "{DIVISORS} holds a RoPE scaling other than Llama 3's, which is not implemented"
        )
    };
    ensure!(
        2 * divisors.len() == head_size,
        Format,
        "{DIVISORS} has {} values, expected half of the head size of {head_size}",
        divisors.len()
    );
    let stretch = f64::from(divisors.iter().copied().fold(1.0, f32::max));
    if divisors.iter().all(|&divisor| f64::from(divisor) == stretch) {
        return Ok(if stretch == 1.0 {
            Value::Null
        } else {
            json!({"rope_type": "linear", "factor": stretch})
        });
    }
    let turns = |pair: usize| theta.powf(-2.0 * pair as f64 / head_size as f64) / TAU;
    let kept = |pair: usize| (stretch / f64::from(divisors[pair]) - 1.0) / (stretch - 1.0);
    let slope = |pair: &usize| (kept(pair - 1) - kept(*pair)) / (turns(pair - 1) - turns(*pair));
    let pair =
        (1..divisors.len()).max_by(|a, b| slope(a).total_cmp(&slope(b))).ok_or_else(unlike)?;
    let slowest = turns(pair) - kept(pair) / slope(&pair);
    let original = 8192.min(context / 2).max(1) as f64;

    // The file has them in f32, so the round numbers that the model was made with come first.
    let exact = [slowest, slowest + 1.0 / slope(&pair)].map(|turns| turns * original);
    let fits = |&[low, high]: &[f64; 2]| {
        let share = |pair: usize| ((turns(pair) * original - low) / (high - low)).clamp(0.0, 1.0);
        (0..divisors.len()).all(|pair| (share(pair) - kept(pair)).abs() < 1e-4)
    };
    let found = [exact.map(|factor| (factor * 64.0).round() / 64.0), exact].into_iter().find(fits);
    let [low, high] = found.ok_or_else(unlike)?;
    Ok(json!({
        "rope_type": "llama3",
        "factor": stretch,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": original as u64,
    }))
}

/// A model's metadata, and the values of [`DIVISORS`] if it needs that tensor.
pub fn metadata(options: &Options) -> Result<(Fields, Vec<f32>)> {
    let &Options {
        family,
        head_size,
        positions: Positions { rotation, original, magnitude, .. },
        ..
    } = options;
    let (name, has_wavelengths) = (architecture(family), rotation.long_wavelength > 0.0);
    let usual_ramp = yarn_ramp(rotation.theta, head_size, original, YARN_TURNS, true);
    let mode = options.pooling.and_then(|own| own.only_mode());
    let mode = POOLING_MODES.iter().position(|&own| Some(own) == mode);
    for (is_expressible, what) in [
        (mode.is_some() || options.pooling.is_none(), "this pooling mode or truncate_dim"),
        (options.activation == UnaryOp::Silu, "an activation other than silu"),
        (family != Family::Qwen3 || !options.attention_bias, "biases in Qwen3's attention"),
        (name == "llama" || !has_wavelengths, "the rope type llama3 in a Qwen"),
        (
            [[0.0; 2], usual_ramp].contains(&rotation.ramp),
            "YaRN with its own beta_fast, beta_slow or truncate",
        ),
    ] {
        ensure!(is_expressible, Unsupported, "llama.cpp cannot run a model with {what}");
    }

    // llama.cpp has no sliding window for these models, so the file's context ends where one would begin.
    let windows = options.windows.iter().copied().filter(|&window| window > 0);
    let count = |size: usize| Field::Count(size as u32);
    let mut fields = vec![
        ("context_length", count(windows.fold(options.positions.context, usize::min))),
        ("vocab_size", count(options.vocabulary)),
        ("embedding_length", count(options.width)),
        ("feed_forward_length", count(options.inner)),
        ("block_count", count(options.windows.len())),
        ("attention.head_count", count(options.heads)),
        ("attention.head_count_kv", count(options.key_heads)),
        ("attention.key_length", count(head_size)),
        ("attention.value_length", count(head_size)),
        ("attention.layer_norm_rms_epsilon", Field::Real(options.eps as f32)),
        ("rope.dimension_count", count(head_size)),
        ("rope.freq_base", Field::Real(rotation.theta as f32)),
    ];
    fields.extend(mode.map(|index| ("pooling_type", count(index + 1))));
    let is_yarn = rotation.ramp != [0.0; 2];
    if is_yarn || rotation.stretch != 1.0 && !has_wavelengths {
        fields.push((
            "rope.scaling.type",
            Field::Text(if is_yarn { "yarn" } else { "linear" }.into()),
        ));
        fields.push(("rope.scaling.factor", Field::Real(rotation.stretch as f32)));
        let boost = if is_yarn { magnitude / yarn_magnitude(rotation.stretch, 1.0) } else { 1.0 };
        fields.push(("rope.scaling.attn_factor", Field::Real(boost as f32)));
        fields.push(("rope.scaling.original_context_length", count(original as usize)));
    }
    let plain = Rotation { stretch: 1.0, ..rotation };
    let divisor = |pair| (plain.turns(pair, head_size) / rotation.turns(pair, head_size)) as f32;
    let divisors = (0..head_size / 2).filter(|_| has_wavelengths).map(divisor).collect();
    let fields = fields.into_iter().map(|(rest, field)| (format!("{name}.{rest}"), field));
    let general = ("general.architecture".to_owned(), Field::Text(name.into()));
    let normalizes =
        options.pooling.map(|own| (NORMALIZES.to_owned(), Field::Flag(own.normalizes)));
    Ok(([general].into_iter().chain(fields).chain(normalizes).collect(), divisors))
}
