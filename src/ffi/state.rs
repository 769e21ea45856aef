//! Sequences in pieces.

use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Handle};
use super::operands::ports;

use super::model::open_model;
use super::{px_device, px_model, px_status, px_tensor};
use crate::base::Turn;

use crate::model::Stream;

/// What a model remembers of a batch of sequences that it gets in pieces: the states of its
/// recurrences, and attention's keys and values. One model serves any number of them.
pub struct px_state;

impl Handle for px_state {
    type Object = Turn<Stream>;
    const KIND: usize = 6;
}

/// Makes a state that has seen nothing; it takes its memory with the first piece. `max_length` is the
/// number of positions that attention gets room for, and may be 0 for a model without any, whose
/// memory does not grow. Free it with px_state_free.
#[unsafe(no_mangle)]
pub extern "C" fn px_state_create(
    device: *mut px_device,
    max_length: i64,
    out: Option<&mut MaybeUninit<*mut px_state>>,
) -> px_status {
    guard("px_state_create", || {
        let max_length = extent("max_length", max_length)?;
        produce("out", out, || {
            handles::insert(Turn::new("state", Stream::new(&open_device(device)?, max_length)?))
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

/// How many positions it has seen.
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
/// give at these positions. The pieces of a state have one batch size, which is 1 with attention. No
/// layer may look at later positions or be masked, and none that sees a sequence may be custom.
///
/// A piece that fails halfway, for a token out of range or a lack of memory, spoils what the state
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
