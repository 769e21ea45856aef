//! Layers and architectures: each adds its parameters and nodes to a graph, under PyTorch's names.

mod architecture;
mod bert;
mod catalogue;
mod config;
mod encoder;
pub mod gguf;
mod gpt2;
mod head;
mod layer;
pub mod llama;
mod mamba;
mod pictures;
mod positions;
mod recurrent;
mod resnet;
mod rwkv;
mod sentences;
mod staged_resnet;
pub mod timm;
mod vit;

pub use architecture::Architecture;
pub use config::{Config, Json};
pub use head::{Head, SentencePooling, Surroundings};
pub use layer::{Layer, activate, deviation_for};
pub use mamba::MambaBlock;
pub use pictures::{Filter, Pictures};
pub use recurrent::Stack;
pub use rwkv::RwkvBlock;
