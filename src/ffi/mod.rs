//! The C ABI. Doc comments here become the header.
//!
//! An `unsafe` function trusts only that a pointer which is not NULL leads to what its
//! documentation says. Handles are tokens, and are never followed.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod fork;
mod guard;
mod handles;
mod operands;

// In the order of the header. The empty lines keep rustfmt from sorting them.
mod status;

mod version;

mod device;

mod discovery;

mod buffer;

mod tensor;

mod views;

mod dlpack;

mod elementwise;

mod reduce;

mod select;

mod index;

mod resample;

mod matmul;

mod softmax;

mod norm;

mod gate;

mod rope;

mod attention;

mod conv;

mod pool;

mod channel_norm;
mod chat;

mod cells;

mod recurrent;

mod retention;

mod scan;

mod loss;

mod relevance;

mod quantized;
mod random;

mod field;

mod rl;

mod logic;

mod profile;

mod registry;

mod model;

mod layers;

mod shape_layers;

mod arithmetic_layers;

mod transformer_layers;

mod image_layers;

mod recurrent_layers;

mod scan_layers;

mod logic_layers;

mod optimizer;

mod minimize;

mod nodes;

mod shapes;

mod passes;

mod loss_options;

mod classes;

mod fit;

mod collective;

mod generate;

mod state;

mod explain_options;

mod explain;

mod heatmap;

mod files;

mod checkpoints;

mod table;

mod weights;

mod pretrained;

mod onnx;

mod labels;

mod adapters;

mod tokenizer;

mod text_batches;

mod picture;

pub use self::{
    adapters::*, classes::*, explain_options::*, labels::*, loss_options::*, text_batches::*,
};

pub use self::{
    arithmetic_layers::*, attention::*, buffer::*, cells::*, channel_norm::*, chat::*,
    checkpoints::*, collective::*, conv::*, device::*, discovery::*, dlpack::*, elementwise::*,
    explain::*, field::*, files::*, fit::*, gate::*, generate::*, heatmap::*, image_layers::*,
    index::*, layers::*, logic::*, logic_layers::*, loss::*, matmul::*, minimize::*, model::*,
    nodes::*, norm::*, onnx::*, optimizer::*, passes::*, picture::*, pool::*, pretrained::*,
    profile::*, quantized::*, random::*, recurrent::*, recurrent_layers::*, reduce::*, registry::*,
    relevance::*, resample::*, retention::*, rl::*, rope::*, scan::*, scan_layers::*, select::*,
    shape_layers::*, shapes::*, softmax::*, state::*, status::*, table::*, tensor::*, tokenizer::*,
    transformer_layers::*, version::*, views::*, weights::*,
};
