//! Vocabulary that every other module shares.

mod allocation;
mod axes;
mod dims;
mod dtype;
mod elements;
mod fault;
mod global;
mod layout;
mod lock;
pub mod log;
pub mod philox;
mod scalar;
pub mod waits;

pub use allocation::{check_free_memory, filled, reserve, zeroed};
pub use axes::{Axes, Axis};
pub use dims::{Dims, MAX_RANK};
pub use dtype::Dtype;
pub use fault::{Context, Error, ErrorKind, Result};
pub use global::Global;
pub use layout::Layout;
pub use lock::Lock;
pub use scalar::Scalar;

pub use crate::{ensure, error, named_enum};

/// Declares a fieldless enum with its names, listed in the order of the ABI's constants.
#[macro_export]
macro_rules! named_enum {
    ($(#[$meta:meta])* pub enum $name:ident { $($variant:ident = $text:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name { $(#[serde(rename = $text)] $variant),+ }

        impl $crate::base::Named for $name {
            const ALL: &[Self] = &[$(Self::$variant),+];

            fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str($crate::base::Named::name(*self))
            }
        }
    };
}

pub trait Named: Copy + 'static {
    const ALL: &[Self];

    fn name(self) -> &'static str;
}
