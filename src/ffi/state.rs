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

/// What a model remembers of a batch of sequences that it gets in pieces: the states of its
/// recurrences, and attention's keys and values. One model serves any number of them.
pub struct px_state;

impl Handle for px_state {
    type Object = Lock<Stream>;
    const KIND: usize = 6;
}

/// Makes a state that has seen nothing; it takes its memory with the first piece. With a `max_length` of 0,
/// attention's memory grows as it is needed. Otherwise attention gets room for that many positions
/// of each sequence at once, and takes no more. Free it with px_state_free.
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

/// Frees the state.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_free(state: *mut px_state) -> px_status {
    guard("px_state_free", || handles::free("state", state))
}

/// Forgets all pieces, and keeps the memory for new sequences.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_reset(state: *mut px_state) -> px_status {
    guard("px_state_reset", || handles::get("state", state)?.take(Stream::reset))
}

/// Cuts each longer sequence to its first `length` positions. Recurrent layers then compute the tokens since
/// the start of an earlier reply again, with the next call. They cannot go back within what px_model_feed
/// gave them, except to 0: that is PX_ERROR_UNSUPPORTED, and px_state_clone serves instead.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_rewind(state: *mut px_state, length: i64) -> px_status {
    guard("px_state_rewind", || {
        let length = extent("length", length)?;
        handles::get("state", state)?.take(|stream| stream.rewind(length))
    })
}

/// Makes an independent copy of a state, from which its sequences can go on in another way. Free it with
/// px_state_free.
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

/// Gives the length of each sequence, and sets `count` to their number, which is 0 if the state has seen
/// nothing. With `lengths` NULL and `capacity` 0 it only sets `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_state_lengths(
    state: *mut px_state,
    lengths: *mut i64,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_state_lengths", || {
        let count = required("count", count)?;
        check_buffer("lengths", lengths, capacity)?;
        let own = handles::get("state", state)?.take(|stream| stream.lengths())?;
        count.write(own.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill(&own, lengths, capacity) }
    })
}

/// Gives the number of positions of the state's longest sequence, generated tokens included.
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

/// px_model_predict for the next piece of each sequence, which gives what the whole sequences would
/// give at these positions. The pieces of a state have one batch size. No
/// layer may look at later positions or be masked, and none that sees a sequence may be custom.
///
/// A piece that fails halfway, for a token out of range or a lack of memory, spoils what recurrent layers
/// had seen before. Later pieces are then PX_ERROR_STATE until px_state_reset; where a GPU reported
/// the fault late, their results are unspecified instead.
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
