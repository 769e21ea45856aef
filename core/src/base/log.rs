//! The library prints nothing; what it has to say goes to the host's sink, if there is one.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::Global;

/// The discriminants are the ABI's log levels.
#[derive(Clone, Copy)]
pub enum Level {
    Warning = 0,
    Info = 1,
}

pub type Sink = Arc<dyn Fn(Level, &str) + Send + Sync>;

static SINK: Global<Option<Sink>> = Global::new(None);

pub fn set_sink(sink: Option<Sink>) {
    *SINK.write() = sink;
}

pub fn lock_for_fork() -> impl Any {
    SINK.write()
}

pub fn log(level: Level, message: fmt::Arguments) {
    let sink = SINK.read().clone();
    if let Some(sink) = sink {
        sink(level, &message.to_string());
    }
}
