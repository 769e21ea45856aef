//! Sends commands to the stream. Within a sequence they are collected instead, and a sequence that
//! comes again, with the very same arguments, is captured and from then on is one launch of a graph.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use super::driver::cudnn::{ConvCall, Cudnn};
use super::driver::{Blas, Driver, GemmCall, Handle, WHOLE_CARD};
use super::{Context, Pool};
use crate::base::log::{Level, log};
use crate::base::{ErrorKind, Result};

const KEPT_SEQUENCES: usize = 64;

#[derive(Clone, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly all are launches, which must not allocate")]
pub enum Command {
    Launch { function: Handle, blocks: u32, arguments: SmallVec<[u64; 256]> },
    Gemm(GemmCall),
    Conv(ConvCall),
}

impl Hash for Command {
    /// A step has many kilobytes of arguments, so a sum stands in for them.
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Launch { function, arguments, .. } => {
                arguments
                    .iter()
                    .fold(*function as u64, |sum, &word| sum.wrapping_add(word))
                    .hash(state);
            }
            Self::Gemm(call) => call.matrices.hash(state),
            Self::Conv(call) => call.tensors.hash(state),
        }
    }
}

/// The commands that a list of ops became. Repeating them spares the host the work of every op.
#[derive(Default)]
pub struct Recording {
    commands: Vec<Command>,
    /// The queue's edition when they were made.
    edition: Option<u64>,
}

impl Recording {
    pub fn clear(&mut self) {
        self.edition = None;
    }
}

/// A place among the pending commands.
#[derive(Clone, Copy)]
pub struct Mark {
    position: usize,
    flushes: u64,
}

/// The vendor's libraries that the device uses.
#[derive(Default)]
pub struct Libraries {
    pub blas: Option<Box<dyn Blas>>,
    /// It is looked for at the first convolution.
    pub cudnn: Option<Option<Cudnn>>,
}

impl Command {
    fn send(
        &self,
        driver: &dyn Driver,
        Libraries { blas, cudnn }: &mut Libraries,
        stream: Handle,
        overlaps: bool,
    ) -> Result {
        match self {
            Self::Launch { function, blocks, arguments } => {
                driver.launch(*function, *blocks, arguments, stream, overlaps)
            }
            Self::Gemm(call) => blas.as_mut().expect("it prepared the call").multiply(call, stream),
            Self::Conv(call) => cudnn
                .as_mut()
                .and_then(Option::as_mut)
                .expect("it prepared the call")
                .convolve(call, stream),
        }
    }
}

/// Each command, and whether it may start early. Only our own kernels are known to allow that.
fn with_overlaps(
    commands: &[Command],
    may_overlap: bool,
) -> impl Iterator<Item = (&Command, bool)> {
    let allows =
        commands.iter().map(move |own| may_overlap && matches!(own, Command::Launch { .. }));
    commands.iter().zip([false].into_iter().chain(allows))
}

struct Sequence {
    seen: Seen,
    last_use: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    /// It has run directly, which also did all lazy loading that a capture must not meet.
    Once,
    Captured(Handle),
    Uncapturable,
}

impl Seen {
    fn graph(self) -> Option<Handle> {
        if let Self::Captured(graph) = self { Some(graph) } else { None }
    }
}

pub struct Queue {
    context: Arc<Context>,
    pool: Arc<Pool>,
    pub libraries: Libraries,
    /// How many sequences are open; inner ones join the outermost.
    depth: usize,
    pending: Vec<Command>,
    /// Counts the flushes, between which other work can reach the stream.
    flushes: u64,
    /// Changes when commands that were made earlier may point to freed memory.
    edition: u64,
    may_overlap: bool,
    may_capture: bool,
    /// Those that came a second time while none could be captured.
    postponed: Vec<Vec<Command>>,
    sequences: HashMap<Vec<Command>, Sequence>,
    /// Counts the sequences that have come.
    clock: u64,
    /// Captures take a stream of their own, because the host's may be in use or be the default one.
    capture_stream: Option<Handle>,
}

impl Queue {
    pub fn new(
        context: Arc<Context>,
        pool: Arc<Pool>,
        blas: Option<Box<dyn Blas>>,
        may_overlap: bool,
    ) -> Self {
        Self {
            context,
            pool,
            libraries: Libraries { blas, cudnn: None },
            depth: 0,
            pending: Vec::new(),
            flushes: 0,
            edition: 0,
            may_overlap,
            may_capture: true,
            postponed: Vec::new(),
            sequences: HashMap::new(),
            clock: 0,
            capture_stream: None,
        }
    }

    pub fn submit(&mut self, command: Command) -> Result {
        self.pending.push(command);
        if self.depth == 0 { self.flush() } else { Ok(()) }
    }

    pub fn mark(&self) -> Mark {
        Mark { position: self.pending.len(), flushes: self.flushes }
    }

    /// Ops that have flushed the queue did more than their commands say, and leave no recording.
    pub fn record_since(&self, start: Mark, recording: &mut Recording) {
        recording.edition = (start.flushes == self.flushes).then_some(self.edition);
        recording.commands.clear();
        if recording.edition.is_some() {
            recording.commands.extend_from_slice(&self.pending[start.position..]);
        }
    }

    pub fn repeat(&mut self, recording: &Recording) -> bool {
        let holds = self.is_in_sequence() && recording.edition == Some(self.edition);
        if holds {
            self.pending.extend_from_slice(&recording.commands);
        }
        holds
    }

    pub fn void_recordings(&mut self) {
        self.edition += 1;
    }

    pub fn is_in_sequence(&self) -> bool {
        self.depth > 0
    }

    pub fn begin_sequence(&mut self, may_capture: bool) {
        self.depth += 1;
        self.may_capture = may_capture;
    }

    /// Outside of any sequence. A capture runs nothing.
    pub fn capture_postponed(&mut self) -> Result {
        self.may_capture = true;
        while let Some(commands) = self.postponed.pop() {
            self.pending = commands;
            let captured = Arc::clone(&self.context).with(|driver| self.graph(driver));
            self.pending.clear();
            captured?;
        }
        Ok(())
    }

    pub fn end_sequence(&mut self) -> Result {
        self.depth -= 1;
        if self.depth == 0 { self.flush() } else { Ok(()) }
    }

    /// Whatever else uses the stream calls this first.
    pub fn flush(&mut self) -> Result {
        self.flushes += 1;
        if self.pending.is_empty() {
            return Ok(());
        }
        let context = Arc::clone(&self.context);
        let sent = context.with(|driver| match self.graph(driver)? {
            Some(graph) => driver.launch_graph(graph, context.stream),
            // The libraries for products do not tell a lost device from other failures.
            None => {
                self.run(driver).or_else(|error| driver.synchronize(context.stream).and(Err(error)))
            }
        });
        self.pending.clear();
        sent
    }

    fn run(&mut self, driver: &dyn Driver) -> Result {
        let Self { context, pool, libraries, pending, may_overlap, .. } = self;
        with_overlaps(pending, *may_overlap).try_for_each(|(command, overlaps)| {
            pool.retrying_after_release(|| {
                command.send(driver, libraries, context.stream, overlaps)
            })
        })
    }

    fn graph(&mut self, driver: &dyn Driver) -> Result<Option<Handle>> {
        if self.pending.len() == 1 {
            return Ok(None);
        }
        self.clock += 1;
        let known = self.sequences.get_mut(&self.pending).map(|sequence| {
            sequence.last_use = self.clock;
            sequence.seen
        });
        let seen = match known {
            None => Seen::Once,
            Some(Seen::Once) if !self.may_capture => {
                self.postponed.push(self.pending.clone());
                return Ok(None);
            }
            Some(Seen::Once) => {
                match Arc::clone(&self.pool).retrying_after_release(|| self.capture(driver)) {
                    Ok(Some(graph)) => Seen::Captured(graph),
                    Ok(None) => return Ok(None),
                    Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
                    Err(error) => {
                        log(Level::Warning, format_args!("a step runs without a graph: {error}"));
                        Seen::Uncapturable
                    }
                }
            }
            Some(seen) => return Ok(seen.graph()),
        };
        self.sequences.insert(self.pending.clone(), Sequence { seen, last_use: self.clock });
        self.forget_oldest(driver, seen == Seen::Once).map(|()| seen.graph())
    }

    /// Leaves it to the next run, rather than wait for another thread's card.
    fn capture(&mut self, driver: &dyn Driver) -> Result<Option<Handle>> {
        let Some(_alone) = WHOLE_CARD.try_write() else { return Ok(None) };
        let stream = self.capture_stream.map_or_else(|| driver.create_stream(), Ok)?;
        self.capture_stream = Some(stream);
        driver.begin_capture(stream)?;
        let sent =
            with_overlaps(&self.pending, self.may_overlap).try_for_each(|(command, overlaps)| {
                command.send(driver, &mut self.libraries, stream, overlaps)
            });
        let graph = driver.end_capture(stream).inspect_err(|_| {
            // HIP may leave the stream of a spoilt capture unusable.
            self.capture_stream = None;
            drop(driver.destroy_stream(stream));
        })?;
        sent.map(|()| Some(graph)).inspect_err(|_| drop(driver.destroy_graph(graph)))
    }

    /// Those that came once and those that came again are counted apart, so that neither kind
    /// crowds out the other.
    fn forget_oldest(&mut self, driver: &dyn Driver, came_once: bool) -> Result {
        let alike = self.sequences.values().filter(|own| (own.seen == Seen::Once) == came_once);
        if alike.clone().count() <= KEPT_SEQUENCES {
            return Ok(());
        }
        let oldest = alike.map(|sequence| sequence.last_use).min();
        self.forget(driver, |sequence| Some(sequence.last_use) == oldest)
    }

    /// A graph may still be running.
    fn forget(&mut self, driver: &dyn Driver, selects: impl Fn(&Sequence) -> bool) -> Result {
        let forgotten = self.sequences.extract_if(|_, sequence| selects(sequence));
        forgotten.filter_map(|(_, sequence)| sequence.seen.graph()).try_for_each(|graph| {
            driver.synchronize(self.context.stream).and(driver.destroy_graph(graph))
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        Arc::clone(&self.context).clean_up(|driver| {
            let idle = driver.synchronize(self.context.stream);
            let forgotten = idle
                .and_then(|()| self.forget(driver, |_| true))
                .inspect(|()| self.libraries = Libraries::default());
            self.capture_stream.map_or(forgotten, |stream| driver.destroy_stream(stream))
        });
        // The device is lost, or the driver has shut down at exit. rocBLAS would abort the process
        // when it failed to free its memory.
        std::mem::forget(std::mem::take(&mut self.libraries));
    }
}
