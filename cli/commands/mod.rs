//! The subcommands that train nothing.

pub mod bench;
pub mod convert;
pub mod devices;
pub mod embed;
pub mod explain;
pub mod generate;
pub mod info;
pub mod run;
