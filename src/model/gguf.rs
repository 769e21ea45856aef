//! Models from GGUF files, and back. They are described and named as their folders would be.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use super::origin::Origin;
use super::pretrained::{PretrainedOptions, build};
use super::{Memory, Model, Needs};
use crate::base::{Context, Dtype, Result, ensure, error, zeroed};
use crate::device::Device;
use crate::graph::{Graph, Parameter, Weights};
use crate::io::gguf::{self, Encoding, Entry, Field, Source, Tensors};
use crate::io::{failure, replace};
use crate::memory::View;
use crate::nn::gguf::{
    DIVISORS, architecture_of, config, metadata, pooling, reordered_rows, tensor_name,
};
use crate::nn::llama::Options;
use crate::nn::{Architecture, Config};
use crate::ops::attention::MAX_HEAD_SIZE;
use crate::ops::elementwise::Cast;
use crate::ops::quantized::{Format, Quantized};
use crate::tokenizer::{self, Tokenizer};

/// The floats that are read or written at once.
const PIECE_WEIGHTS: usize = 1 << 20;

/// The graph, the description and, unless the options want none, the weights of a file.
pub(super) fn read(
    device: &Arc<Device>,
    empty: Graph,
    path: &Path,
    options: &PretrainedOptions,
) -> Result<(Graph, Origin, Option<Memory>)> {
    ensure!(
        options.classes == 0,
        Argument,
        "classes is {}, but the model's head predicts tokens",
        options.classes
    );
    let (tensors, metadata) = Tensors::open(path)?;
    architecture_of(&metadata)?;
    let mut config = config(&metadata, &tensors, &read_divisors(&tensors)?)?;
    config.insert("eos_token_id".into(), tokenizer::end_tokens(&metadata)?.into());
    let mut origin = Origin::new(config);
    if let Some((mode, normalizes)) = pooling(&metadata)? {
        origin.set_pooling(mode, normalizes);
    }
    drop(metadata);
    origin.end_tokens()?;
    let (mut graph, _) = build(empty, &origin.config, origin.surroundings(false)?, options)?;
    if !options.has_weights {
        return Ok((graph, origin, None));
    }

    let names: Vec<_> = graph.parameters().iter().map(|own| tensor_name(&own.name)).collect();
    let entries = names.iter().map(|name| tensors.get(name)).collect::<Result<Vec<_>>>()?;
    for (index, (name, entry)) in names.iter().zip(&entries).enumerate() {
        let (found, expected) = (entry.shape, graph.parameters()[index].shape);
        ensure!(
            found == expected,
            Format,
            "the tensor {name:?} has shape {found}, but the metadata implies {expected}"
        );
        if let Encoding::Blocks(format) = entry.encoding {
            graph.mark_quantized(index, format)?;
        }
    }
    // An embedding model does not use its head.
    let known = names.iter().map(String::as_str).chain([DIVISORS, "output.weight"]);
    let known: HashSet<_> = known.collect();
    if let Some(name) = tensors.names().find(|name| !known.contains(name)) {
        ensure!(
            !name.ends_with(".bias"),
            Unsupported,
            "the file has the bias {name:?}, but this combination of layers with and without \
             biases is not implemented"
        );
        return Err(error!(
            Format,
            "the tensor {name:?} is not part of the model that the metadata describes"
        ));
    }
    options.quantization.iter().try_for_each(|&format| graph.mark_all_quantized(format))?;

    let sizes = llama_options(&origin)?;
    let fill = |index: usize, out: &View| {
        let parameter = &graph.parameters()[index];
        let reading =
            Reading { entry: entries[index], head: reordered_rows(&sizes, &parameter.name) };
        reading.fill(device, parameter, out).within(&names[index])
    };
    let memory = Memory::filled(device, &graph, options.seed, &fill)?;
    Ok((graph, origin, Some(memory)))
}

fn read_divisors(tensors: &Tensors) -> Result<Vec<f32>> {
    let Some(entry) = tensors.find(DIVISORS) else { return Ok(Vec::new()) };
    let is_usual =
        entry.encoding == Encoding::Floats(Dtype::F32) && entry.shape.count() <= MAX_HEAD_SIZE;
    ensure!(is_usual, Format, "{DIVISORS} must be an F32 vector of at most {MAX_HEAD_SIZE} values");
    let mut divisors = vec![0.0; entry.shape.count()];
    entry.read_at(0, bytemuck::cast_slice_mut(&mut divisors)).map(|()| divisors)
}

fn llama_options(origin: &Origin) -> Result<Options> {
    let mut config = Config::new(origin.config.clone());
    let Architecture { name, family, .. } = Architecture::of(&mut config)?;
    let family = family.ok_or_else(|| {
        error!(
            Unsupported,
            "the model is a {name}, but only llama, mistral, qwen2 and qwen3 can be written to GGUF"
        )
    })?;
    (config.ignores_unknown, config.surroundings) = (true, origin.surroundings(false)?);
    Options::read(family, &mut config)
}

/// Changes the order of each head's rows between the file's and the model's. A row has so many bytes.
fn reorder(rows: &mut [u8], row_bytes: usize, head: Option<usize>, to_file: bool) -> Result {
    let Some(head) = head else { return Ok(()) };
    let mut before = zeroed(head * row_bytes)?;
    for rows in rows.chunks_mut(head * row_bytes) {
        before.copy_from_slice(rows);
        for stored in 0..head {
            let own = stored % 2 * (head / 2) + stored / 2;
            let (to, from) = if to_file { (stored, own) } else { (own, stored) };
            rows[to * row_bytes..][..row_bytes]
                .copy_from_slice(&before[from * row_bytes..][..row_bytes]);
        }
    }
    Ok(())
}

/// A vector has one element in each row.
fn as_matrix(view: &View) -> View {
    view.reshaped([view.shape()[0], view.count() / view.shape()[0]].into())
}

struct Reading<'a> {
    entry: Entry<'a>,
    /// See [`reordered_rows`].
    head: Option<usize>,
}

impl Reading<'_> {
    fn fill(&self, device: &Arc<Device>, parameter: &Parameter, out: &View) -> Result {
        let unit = self.head.unwrap_or(1);
        match (self.entry.encoding, parameter.quantized_in(out)) {
            (Encoding::Blocks(_), Some(out)) => {
                device.write_blocks(&out, unit, &mut |rows, bytes| self.read(rows, bytes))
            }
            (_, Some(out)) => device.quantize(&out, unit, &mut |rows, staged| {
                self.convert(device.host(), rows.start, staged)
            }),
            (_, None) => {
                let out = as_matrix(out);
                let mut pieces =
                    Quantized::pieces([out.shape()[0], out.shape()[1]], PIECE_WEIGHTS, unit);
                pieces.try_for_each(|rows| self.convert(device, rows.start, &out.slice(rows)))
            }
        }
    }

    fn read(&self, rows: std::ops::Range<usize>, bytes: &mut [u8]) -> Result {
        let row_bytes = bytes.len() / rows.len();
        self.entry.read_at(rows.start * row_bytes, bytes)?;
        reorder(bytes, row_bytes, self.head, false)
    }

    /// Fills a matrix with rows of floats, from `first` on.
    fn convert(&self, device: &Device, first: usize, out: &View) -> Result {
        let Encoding::Floats(dtype) = self.entry.encoding else {
            unreachable!("blocks stay quantized")
        };
        let mut bytes = zeroed(out.count() * dtype.size())?;
        self.read(first..first + out.shape()[0], &mut bytes)?;
        if dtype == out.dtype() {
            return device.write(out, &bytes);
        }
        let staging = device.tensor(dtype, *out.shape())?;
        device
            .write(&staging, &bytes)
            .and_then(|()| device.run(Cast { src: staging.view(), dst: *out }))
    }
}

impl Model {
    pub fn save_gguf(&self, tokenizer: Option<&Tokenizer>, path: &Path) -> Result {
        self.device.synchronize()?;
        self.take(|state| {
            let origin = state.described_origin()?;
            let options = llama_options(&origin)?;
            let (mut fields, divisors) = metadata(&options)?;
            fields.extend(match tokenizer {
                Some(tokenizer) => {
                    tokenizer.gguf_metadata(options.vocabulary, &origin.end_tokens()?)?
                }
                None => vec![("tokenizer.ggml.model".into(), Field::Text("none".into()))],
            });
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            fields.push(("general.file_type".into(), Field::Count(file_type(graph))));
            fields.push(("general.quantization_version".into(), Field::Count(2)));

            let weights = &memory.storage.weights;
            let parameters = graph.parameters().iter().enumerate();
            let mut sources: Vec<_> = parameters
                .map(|(index, own)| {
                    source(&self.device, weights, index, own, reordered_rows(&options, &own.name))
                })
                .collect();
            sources.extend((!divisors.is_empty()).then(|| Source {
                name: DIVISORS.into(),
                encoding: Encoding::Floats(Dtype::F32),
                shape: [divisors.len()].into(),
                write: Box::new(|out| {
                    out.write_all(bytemuck::cast_slice(&divisors)).map_err(failure)
                }),
            }));
            gguf::save(&replace::target_of(path), &fields, &sources).within(path.display())
        })
    }
}

/// llama.cpp wants vectors in f32.
fn source<'a>(
    device: &'a Device,
    weights: &Weights,
    index: usize,
    parameter: &Parameter,
    head: Option<usize>,
) -> Source<'a> {
    let (values, shape) = (weights.values(index).clone(), parameter.shape);
    let quantized = parameter.quantized_in(&values);
    let dtype =
        if shape.len() == 2 && values.dtype().is_half() { values.dtype() } else { Dtype::F32 };
    let write = move |out: &mut dyn Write| {
        let mut put = |rows: std::ops::Range<usize>, bytes: &mut [u8]| {
            reorder(bytes, bytes.len() / rows.len(), head, true)?;
            out.write_all(bytes).map_err(failure)
        };
        if let Some(weight) = &quantized {
            return device.read_blocks(weight, head.unwrap_or(1), &mut put);
        }
        let values = as_matrix(&values);
        let mut pieces =
            Quantized::pieces([shape[0], values.shape()[1]], PIECE_WEIGHTS, head.unwrap_or(1));
        pieces.try_for_each(|rows| {
            let src = values.slice(rows.clone());
            let (staging, mut bytes) =
                (device.tensor(dtype, *src.shape())?, zeroed(src.count() * dtype.size())?);
            device.run(Cast { src, dst: staging.view() })?;
            device.read(&staging, &mut bytes).and_then(|()| put(rows, &mut bytes))
        })
    };
    let encoding = parameter.quantized.map_or(Encoding::Floats(dtype), Encoding::Blocks);
    Source { name: tensor_name(&parameter.name), encoding, shape, write: Box::new(write) }
}

/// The number by which programs show a file's type. It is that of its coarsest matrices.
fn file_type(graph: &Graph) -> u32 {
    let formats = graph.parameters().iter().filter_map(|own| own.quantized);
    match (formats.min_by_key(|format| format.row_bytes(Format::Q6K.block_len())), graph.dtype()) {
        (None, Dtype::F16) => 1,
        (None, Dtype::Bf16) => 32,
        (None, _) => 0,
        (Some(Format::Q4_0), _) => 2,
        (Some(Format::Q4_1), _) => 3,
        (Some(Format::Q8_0), _) => 7,
        (Some(Format::Q5_0), _) => 8,
        (Some(Format::Q5_1), _) => 9,
        (Some(Format::Q4K), _) => 15,
        (Some(Format::Q5K), _) => 17,
        (Some(Format::Q6K), _) => 18,
    }
}
