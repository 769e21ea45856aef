//! The `pulsatrix` command. It is a client of the C ABI, which `library` wraps.

mod commands;
mod files;
mod finetune;
mod inputs;
#[allow(unsafe_code)]
mod interrupts;
#[allow(unsafe_code)]
mod library;
mod loading;
mod pictures;
mod table;
mod terminal;
mod training;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::commands::{bench, convert, devices, embed, explain, generate, info, run};
use crate::interrupts::Interrupted;
use crate::library::Device;
use crate::terminal::note;

const MORE_HELP: &str = "\
A MODEL is a Hugging Face folder, a checkpoint, an ONNX file or a GGUF file.
The exit code is 0 after success, 1 after an error, 2 for wrong usage and 130 after Ctrl-C.";

/// Runs, explains and trains neural networks.
#[derive(Parser)]
#[command(name = "pulsatrix", version, after_help = MORE_HELP, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Where to compute: cpu, cuda:N, hip:N or auto
    #[arg(long, global = true, default_value = "cpu", value_name = "NAME")]
    #[arg(help_heading = "General options")]
    device: String,
    /// The number of CPU threads [default: all cores]
    #[arg(long, global = true, value_name = "N", help_heading = "General options")]
    threads: Option<u32>,
    /// Print the results as JSON, one object on each line
    #[arg(long, global = true, help_heading = "General options")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Info(info::Arguments),
    Run(run::Arguments),
    Bench(bench::Arguments),
    Explain(explain::Arguments),
    Embed(embed::Arguments),
    Generate(generate::Prompt),
    Chat(generate::Chat),
    Finetune(finetune::Arguments),
    Convert(convert::Arguments),
    /// List the devices, and say why a back end is not available
    Devices,
    #[command(subcommand)]
    Table(table::Command),
}

/// What every subcommand is given.
pub struct Context {
    pub device: Device,
    pub json: bool,
}

fn dispatch(arguments: Arguments) -> Result<()> {
    let device = Device::open(&arguments.device, arguments.threads)?;
    let context = &Context { device, json: arguments.json };
    match arguments.command {
        Command::Info(own) => own.run(context),
        Command::Run(own) => own.run(context),
        Command::Bench(own) => own.run(context),
        Command::Explain(own) => own.run(context),
        Command::Embed(own) => own.run(context),
        Command::Generate(own) => own.run(context),
        Command::Chat(own) => own.run(context),
        Command::Finetune(own) => own.run(context),
        Command::Convert(own) => own.run(context),
        Command::Devices => devices::run(context),
        Command::Table(own) => own.run(context),
    }
}

fn main() -> ExitCode {
    let Err(error) = dispatch(Arguments::parse()) else { return ExitCode::SUCCESS };
    if error.is::<Interrupted>() {
        return ExitCode::from(130);
    }
    // A reader such as `head` has seen enough.
    if error.downcast_ref().is_some_and(|own: &io::Error| own.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    note!("error: {error:#}");
    ExitCode::FAILURE
}
