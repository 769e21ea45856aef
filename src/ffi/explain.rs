use std::ffi::c_char;

use super::arguments::*;
use super::explain_options::read_request;
use super::guard::guard;
use super::model::open_model;
use super::operands::{operand, ports};
use super::{
    PX_CLASS_NONE, PX_NO_NODE, handles, px_explain_method, px_explain_options, px_model, px_node,
    px_status, px_tensor, px_tokenizer,
};
use crate::base::Result;
use crate::model::{Explanation, Faithfulness, Model, ReportOptions};

/// The summary of one sample's explanation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_explanation {
    /// The caller sets this to the size of the struct in the first entry of an array, and it applies
    /// to all.
    pub struct_size: usize,
    /// The class that was explained, or PX_CLASS_NONE.
    pub target: i64,
    /// The contrast class, or PX_CLASS_NONE.
    pub contrast: i64,
    /// The score that was explained. For integrated gradients, the baseline's score is subtracted.
    pub score: f64,
    /// The total relevance, summed over all relevance tensors.
    pub relevance: f64,
    /// `relevance / score`, or 0 if the score is 0.
    pub conserved: f64,
    /// The method that was used, which is never PX_EXPLAIN_AUTO or PX_EXPLAIN_MOST_FAITHFUL.
    pub method: px_explain_method,
    /// The node that Grad-CAM used as its feature map, or PX_NO_NODE.
    pub feature_map: px_node,
    /// The gamma of convolutions under PX_EXPLAIN_CP_LRP_GAMMA, and 0 for other methods. Passing the
    /// method and both gammas as options reproduces the map.
    pub conv_gamma: f64,
    /// The gamma of dense layers under PX_EXPLAIN_CP_LRP_GAMMA, and 0 for other methods.
    pub dense_gamma: f64,
    /// After PX_EXPLAIN_MOST_FAITHFUL, this sample's symmetric relevance gain; otherwise 0.
    pub gain: f64,
}

/// How faithful one sample's map is. All values are in the units of the score that is explained.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_faithfulness {
    /// The caller sets this to the size of the struct in the first entry of an array, and it applies
    /// to all.
    pub struct_size: usize,
    /// The score with nothing removed.
    pub score: f64,
    /// The score with the whole input removed.
    pub baseline_score: f64,
    /// The area under the curve of the score against the fraction removed, when the most relevant
    /// parts are removed first. It is low for a faithful map.
    pub most_relevant_first: f64,
    /// The area under that curve when the least relevant parts are removed first. It is high for a
    /// faithful map.
    pub least_relevant_first: f64,
    /// The symmetric relevance gain: `least_relevant_first - most_relevant_first`. A random map has
    /// a gain of 0 on average.
    pub gain: f64,
}

/// The options of px_model_write_report.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_report_options {
    pub struct_size: usize,
    /// The page's heading in UTF-8. Default: NULL.
    pub title: *const c_char,
    /// Up to 16 methods whose maps are shown side by side. If there are none, the method from the
    /// explanation's options is used. Default: none.
    pub methods: *const px_explain_method,
    pub method_count: usize,
    /// The tokenizer that gives the text of tokens, and the names of a language model's classes.
    /// Default: NULL.
    pub tokenizer: *mut px_tokenizer,
    /// A UTF-8 name for each position of the input, such as a table's columns or a text's tokens.
    /// Default: none.
    pub names: *const *const c_char,
    pub name_count: usize,
    /// If above 0, each token after the first `prompt_length` is explained, as in
    /// px_model_explain_reply. Default: 0.
    pub prompt_length: i64,
}

growable!(px_explanation: 80, px_faithfulness: 48, px_report_options: 64);

const MAX_METHODS: usize = 16;
const DEFAULTS: px_report_options = px_report_options {
    struct_size: 0,
    title: std::ptr::null(),
    methods: std::ptr::null(),
    method_count: 0,
    tokenizer: std::ptr::null_mut(),
    names: std::ptr::null(),
    name_count: 0,
    prompt_length: 0,
};

/// Computes how much each element of the inputs, or of other nodes, contributes to a score. Each
/// tensor in `relevance` holds floats and has the shape of its node. A token's relevance is taken at
/// its embedding, excluding the position embedding, and is summed over the channels. `explanations`
/// has an entry for each sample, or is NULL with a count of 0.
///
/// Layers behave as in a prediction, but compute in f32 or wider whatever the model's precision. The
/// model and its gradient are not changed. The call synchronizes the device. A class out of range, a
/// rule that does not fit its layer, and a custom op without a relevance callback are errors, and
/// the message names the layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_explain(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    options: *const px_explain_options,
    relevance: *const px_tensor,
    relevance_count: usize,
    explanations: *mut px_explanation,
    explanation_count: usize,
) -> px_status {
    guard("px_model_explain", || {
        // SAFETY: arrays with their counts, and structs, as documented.
        unsafe {
            let inputs = ports("inputs", inputs, input_count)?;
            let relevance = ports("relevance", relevance, relevance_count)?;
            let request = read_request(options, [input_count, relevance_count])?;
            with_explanations(model, explanations, explanation_count, |model, count| {
                model.explain(&inputs, &request, &relevance, count)
            })
        }
    })
}

/// Explains each token of a language model's reply in terms of the tokens before it. The first input
/// has shape (1, length), and holds a prompt of `prompt_length` tokens followed by the reply. Any
/// other input with that length on axis 1, such as a mask, is truncated along with it. `relevance`
/// is a float tensor of shape (length - prompt_length, length), whose row `i` is 0 from the reply's
/// token `i` on. `explanations` has an entry for each row, or is NULL with a count of 0.
///
/// Each row is the result of one call of px_model_explain with that token as the target. The options
/// may therefore set a contrast, but no target, position, pixel, `output_seed`, `similar_to` or
/// nodes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_explain_reply(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    prompt_length: i64,
    options: *const px_explain_options,
    relevance: Option<&px_tensor>,
    explanations: *mut px_explanation,
    explanation_count: usize,
) -> px_status {
    guard("px_model_explain_reply", || {
        let (prompt, relevance) =
            (size("prompt_length", prompt_length)?, operand("relevance", relevance)?);
        // SAFETY: arrays with their counts, and structs, as documented.
        unsafe {
            let inputs = ports("inputs", inputs, input_count)?;
            let request = read_request(options, [input_count, 1])?;
            with_explanations(model, explanations, explanation_count, |model, count| {
                model.explain_reply(&inputs, prompt, &request, &relevance.tensor(), count)
            })
        }
    })
}

/// `explain` gets the count of the array, unless that is 0, and must return as many.
unsafe fn with_explanations(
    model: *mut px_model,
    first: *mut px_explanation,
    count: usize,
    explain: impl FnOnce(&Model, Option<usize>) -> Result<Vec<Explanation>>,
) -> Result {
    // SAFETY: the caller passes an array of `count` structs.
    let first =
        (count > 0).then(|| unsafe { StructOut::new("explanations", first) }).transpose()?;
    let samples = explain(&*open_model(model)?, (count > 0).then_some(count))?;
    let Some(first) = first else { return Ok(()) };
    for (index, Explanation { choice, score, relevance, recipe, gain }) in
        samples.into_iter().enumerate()
    {
        let class = |class: Option<usize>| class.map_or(PX_CLASS_NONE, |class| class as i64);
        // SAFETY: the array has an entry for each sample.
        unsafe { first.nth(index) }.write(px_explanation {
            struct_size: 0,
            target: class(choice.target),
            contrast: class(choice.contrast),
            score,
            relevance,
            conserved: if score == 0.0 { 0.0 } else { relevance / score },
            method: recipe.method as px_explain_method,
            feature_map: recipe.feature_map.map_or(PX_NO_NODE, |node| node as px_node),
            conv_gamma: recipe.gammas[0],
            dense_gamma: recipe.gammas[1],
            gain: gain.unwrap_or(0.0),
        });
    }
    Ok(())
}

/// Measures how faithful a relevance map is, whichever method or library produced it. The windows of
/// an input are ranked by their summed relevance, and replaced by the baseline in steps: once
/// starting with the most relevant window, and once in the opposite order. `results` has an entry
/// for each sample.
///
/// `relevance` holds finite floats, and has the shape of the first input, or of the input
/// `nodes[0]`. Pass the options of the explanation, because they define the score. `patch`,
/// `removal_steps` and `baselines` control what is removed. The call costs twice `removal_steps`
/// predictions, and synchronizes the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_score_explanation(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    options: *const px_explain_options,
    relevance: Option<&px_tensor>,
    results: *mut px_faithfulness,
    result_count: usize,
) -> px_status {
    guard("px_model_score_explanation", || {
        let relevance = operand("relevance", relevance)?;
        // SAFETY: arrays with their counts, and structs, as documented.
        let (inputs, request, first) = unsafe {
            (
                ports("inputs", inputs, input_count)?,
                read_request(options, [input_count, 1])?,
                (result_count > 0).then(|| StructOut::new("results", results)).transpose()?,
            )
        };
        let samples =
            open_model(model)?.score_explanation(&inputs, &request, &relevance, result_count)?;
        let Some(first) = first else { return Ok(()) };
        for (index, sample) in samples.iter().enumerate() {
            let (Faithfulness { curves }, [most_relevant_first, least_relevant_first]) =
                (sample, sample.areas());
            // SAFETY: the array has an entry for each sample.
            unsafe { first.nth(index) }.write(px_faithfulness {
                struct_size: 0,
                score: curves[0][1],
                baseline_score: curves[curves.len() - 1][1],
                most_relevant_first,
                least_relevant_first,
                gain: sample.gain(),
            });
        }
        Ok(())
    })
}

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_report_options_init(
    options: *mut px_report_options,
    size: usize,
) -> px_status {
    guard("px_report_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Explains a batch of at most 1024 samples, scores the maps, and writes a self-contained HTML page
/// to `path`. For each sample, the page shows the first input or the input `nodes[0]`, the top
/// classes under their names from px_model_label, and each method's map with its gain and its two
/// curves. Images are shown as pictures and tokens as text. For other inputs, the 20 most relevant
/// positions are listed. All text is escaped, so that it is always shown as plain text. The file is
/// replaced atomically. The call synchronizes the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_write_report(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    options: *const px_explain_options,
    report_options: *const px_report_options,
    path: *const c_char,
) -> px_status {
    guard("px_model_write_report", || {
        // SAFETY: arrays with their counts, strings and structs, as documented.
        unsafe {
            let inputs = ports("inputs", inputs, input_count)?;
            let request = read_request(options, [input_count, 1])?;
            let given = read_struct("report_options", report_options, DEFAULTS)?;
            let methods = array("methods", given.methods, given.method_count, MAX_METHODS)?;
            let has_tokenizer = !given.tokenizer.is_null();
            let tokenizer =
                has_tokenizer.then(|| handles::get("tokenizer", given.tokenizer)).transpose()?;
            let title = if given.title.is_null() {
                c"Explanations"
            } else {
                c_string("title", given.title)?
            };
            let options = ReportOptions {
                title: title.to_bytes(),
                methods: methods
                    .iter()
                    .map(|&own| decode("a method", own))
                    .collect::<Result<_>>()?,
                tokenizer: tokenizer.as_deref(),
                names: texts("names", given.names, given.name_count)?,
                prompt: Some(extent("prompt_length", given.prompt_length)?)
                    .filter(|&length| length > 0),
            };
            open_model(model)?.write_report(&inputs, &request, &options, file_path(path)?)
        }
    })
}
