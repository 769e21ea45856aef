//! Sequences in pieces.

use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Handle};
use super::operands::ports;

use super::model::open_model;
use super::{px_device, px_model, px_status, px_tensor};
use crate::base::Lock;

use crate::model::Stream;

/// A model's cache for a batch of sequences that it processes in chunks: the states of its recurrent
/// layers, and the keys and values of its attention. One model can be used with any number of
/// states.
pub struct px_state;

impl Handle for px_state {
    type Object = Lock<Stream>;
    const KIND: usize = 6;
}

/// Creates an empty state on `device`. Its memory is allocated with the first chunk. If `max_length`
/// is 0, the attention cache grows as needed. Otherwise the cache is allocated once, for
/// `max_length` positions of each sequence, and cannot hold more. Free the state with px_state_free.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_create(
    device: *mut px_device,
    max_length: i64,
    out: Option<&mut MaybeUninit<*mut px_state>>,
) -> px_status {
    guard("px_state_create", || {
        let max_length = Some(extent("max_length", max_length)?).filter(|&length| length > 0);
        produce("out", out, || {
            handles::insert(Lock::new("state", Stream::new(&open_device(device)?, max_length)?))
        })
    })
}

/// Frees a state.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_free(state: *mut px_state) -> px_status {
    guard("px_state_free", || handles::free("state", state))
}

/// Clears all sequences from the state, and keeps its memory for new sequences.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_reset(state: *mut px_state) -> px_status {
    guard("px_state_reset", || handles::get("state", state)?.take(Stream::reset))
}

/// Truncates each sequence in the state to at most its first `length` positions. In the next call,
/// recurrent layers then recompute the tokens since the start of an earlier reply. Recurrent layers
/// cannot be rewound into input from px_model_feed, except to position 0. In that case the call
/// fails with PX_ERROR_UNSUPPORTED, so use px_state_clone instead.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_rewind(state: *mut px_state, length: i64) -> px_status {
    guard("px_state_rewind", || {
        let length = extent("length", length)?;
        handles::get("state", state)?.take(|stream| stream.rewind(length))
    })
}

/// Creates an independent copy of a state, so that its sequences can be continued in a different
/// way. Free the copy with px_state_free.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_clone(
    state: *mut px_state,
    out: Option<&mut MaybeUninit<*mut px_state>>,
) -> px_status {
    guard("px_state_clone", || {
        produce("out", out, || {
            let copy = handles::get("state", state)?.take(|stream| stream.duplicate())?;
            handles::insert(Lock::new("state", copy))
        })
    })
}

/// Writes the length of each sequence in the state to `lengths`, and the number of sequences to
/// `sequence_count`. An empty state has no sequences. To query only their number, pass NULL for
/// `lengths` and a `capacity` of 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_state_lengths(
    state: *mut px_state,
    lengths: *mut i64,
    capacity: usize,
    sequence_count: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_state_lengths", || {
        let sequence_count = required("sequence_count", sequence_count)?;
        check_buffer("lengths", lengths, capacity)?;
        let own = handles::get("state", state)?.take(|stream| stream.lengths())?;
        sequence_count.write(own.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill(&own, lengths, capacity) }
    })
}

/// Returns the length of the longest sequence in the state, including generated tokens.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_length(
    state: *mut px_state,
    out: Option<&mut MaybeUninit<i64>>,
) -> px_status {
    guard("px_state_length", || {
        produce("out", out, || {
            handles::get("state", state)?.take(|stream| Ok(stream.length() as i64))
        })
    })
}

/// Runs px_model_predict on the next chunk of each sequence, using and updating `state`. The outputs
/// equal those that the whole sequences would give at these positions. All chunks of a state must
/// have the same batch size. No layer may look at later positions or use a mask, and no layer that
/// receives a sequence may be a custom op.
///
/// For a language model, `outputs` may instead be one tensor of (batch, vocabulary). It receives only
/// the logits of each chunk's last position, which saves most of the head's time and memory.
///
/// If a chunk fails partway, because a token is out of range or memory runs out, the states of
/// recurrent layers are corrupted. Later chunks then fail with PX_ERROR_STATE until you call
/// px_state_reset. If a GPU reported the error late, their results are unspecified instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_feed(
    model: *mut px_model,
    state: *mut px_state,
    inputs: *const px_tensor,
    input_count: usize,
    outputs: *const px_tensor,
    output_count: usize,
) -> px_status {
    guard("px_model_feed", || {
        // SAFETY: arrays with their counts, as documented.
        let (inputs, outputs) = unsafe {
            (ports("inputs", inputs, input_count)?, ports("outputs", outputs, output_count)?)
        };
        let model = open_model(model)?;
        handles::get("state", state)?.take(|stream| model.feed(stream, &inputs, &outputs))
    })
}
