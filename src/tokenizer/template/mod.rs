//! Renders a chat template as transformers does. It comes with a stranger's file, so its work is bounded.

mod bounds;
mod to_json;

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};

use crate::base::{Result, check_free_memory, ensure, error};

const MAX_TEMPLATE_BYTES: usize = 256 << 10;
/// A template gets this much fuel, and more for each byte of the conversation, up to a limit.
const BASE_FUEL: usize = 100_000;
const FUEL_PER_BYTE: usize = 16;
const MAX_FUEL: usize = 4_000_000;
/// Compiling is recursive, so the stack grows with the template. Little of it is ever touched.
const BASE_STACK: usize = 16 << 20;
const STACK_PER_BYTE: usize = 256;

/// `size` is that of the variables as JSON.
pub fn render(source: &str, variables: Value, size: usize) -> Result<String> {
    let len = source.len();
    ensure!(
        len <= MAX_TEMPLATE_BYTES,
        Format,
        "the chat template has {len} bytes, expected at most {MAX_TEMPLATE_BYTES}"
    );
    let fuel = MAX_FUEL.min(BASE_FUEL + size.saturating_mul(FUEL_PER_BYTE));
    check_free_memory(2 * fuel * bounds::BYTES_PER_FUEL)?;
    let work = || bounds::render(environment()?, &as_jinja_reads(source), variables, fuel);
    // The host's thread may have a small stack.
    let outcome = std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(BASE_STACK + len * STACK_PER_BYTE);
        builder.spawn_scoped(scope, work).map(|thread| thread.join())
    });
    match outcome {
        Ok(Ok(rendered)) => rendered.map_err(explain),
        Ok(Err(_)) => Err(error!(Format, "the chat template could not be rendered")),
        Err(cause) => {
            Err(error!(OutOfMemory, "cannot start a thread for the chat template: {cause}"))
        }
    }
}

/// Marks the errors that a template raises on purpose.
#[derive(Debug)]
struct Refusal;

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("raised by the template")
    }
}

impl std::error::Error for Refusal {}

fn explain(cause: Error) -> crate::base::Error {
    let is_refusal = std::error::Error::source(&cause).is_some_and(|own| own.is::<Refusal>());
    match cause.kind() {
        _ if is_refusal => {
            error!(
                Data,
                "the chat template refuses the conversation: {}",
                cause.detail().unwrap_or("")
            )
        }
        ErrorKind::OutOfFuel => {
            error!(
                Format,
                "the chat template exceeds the time or memory limit for a conversation of this size"
            )
        }
        _ => error!(Format, "the chat template fails: {cause}"),
    }
}

fn environment<'a>() -> std::result::Result<Environment<'a>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    // Jinja lacks these, which would get around the bounds.
    ["chain", "zip"].into_iter().for_each(|name| environment.remove_filter(name));
    environment.remove_global("debug");
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json::to_json);
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(invalid(message).with_source(Refusal))
    });
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Local::now().format(format));
        written
            .map(|()| text)
            .map_err(|_| invalid(format!("{format:?} is not a valid date format")))
    });
    Ok(environment)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Jinja reads every line break as a line feed. And transformers has a tag of its own around the
/// replies, for masks in training, which prints its content.
fn as_jinja_reads(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tags = source.split("{%").enumerate().map(|(index, rest)| {
        let tag = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag.filter(|_| index > 0) {
            Some("generation") => rest.replacen("generation", "if true", 1),
            Some("endgeneration") => rest.replacen("endgeneration", "endif", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}
