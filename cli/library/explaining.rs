//! Explanations and their reports.

use std::path::Path;
use std::ptr::null;

use super::tensor::array;
use super::*;

/// The explanation of the first input of a model.
pub struct Explainer<'a> {
    model: &'a Model,
    inputs: &'a [Tensor],
    options: px_explain_options,
}

pub struct Page<'a> {
    pub title: &'a str,
    pub methods: &'a [px_explain_method],
    pub tokenizer: Option<&'a Tokenizer>,
    /// Unless it is 0, each token after so many is explained.
    pub prompt_length: usize,
}

impl Model {
    /// `node` is that of the first input, which a model with several needs.
    pub fn explainer<'a>(
        &'a self,
        inputs: &'a [Tensor],
        node: Option<&'a px_node>,
        similar_to: Option<&'a Tensor>,
        mut options: px_explain_options,
    ) -> Explainer<'a> {
        options.nodes = node.map_or(null(), |own| own);
        options.similar_to = similar_to.map_or(null(), |own| &own.0);
        Explainer { model: self, inputs, options }
    }
}

impl Explainer<'_> {
    pub fn explain(&self, map: &Tensor) -> Result<Vec<px_explanation>> {
        let (inputs, count) = (array(self.inputs), self.inputs.len());
        let mut out: Vec<_> = (0..map.rows()).map(|_| blank!(px_explanation)).collect();
        call!(px_model_explain(
            self.model.0,
            inputs,
            count,
            &self.options,
            &map.0,
            1,
            out.as_mut_ptr(),
            out.len()
        ))?;
        Ok(out)
    }

    /// The map has a row for each token after the prompt.
    pub fn explain_reply(&self, prompt_length: usize, map: &Tensor) -> Result<()> {
        let (inputs, count, start) = (array(self.inputs), self.inputs.len(), prompt_length as i64);
        call!(px_model_explain_reply(
            self.model.0,
            inputs,
            count,
            start,
            &self.options,
            Some(&map.0),
            null_mut(),
            0
        ))
    }

    pub fn score(&self, map: &Tensor) -> Result<Vec<px_faithfulness>> {
        let (inputs, count, relevance) = (array(self.inputs), self.inputs.len(), Some(&map.0));
        let mut out: Vec<_> = (0..map.rows()).map(|_| blank!(px_faithfulness)).collect();
        call!(px_model_score_explanation(
            self.model.0,
            inputs,
            count,
            &self.options,
            relevance,
            out.as_mut_ptr(),
            out.len()
        ))?;
        Ok(out)
    }

    pub fn write_report(&self, page: &Page, path: &Path) -> Result<()> {
        let (title, path) = (c_string(page.title)?, c_string(path)?);
        let report = px_report_options {
            title: title.as_ptr(),
            methods: page.methods.as_ptr(),
            method_count: page.methods.len(),
            tokenizer: page.tokenizer.map_or(null_mut(), |own| own.0),
            prompt_length: page.prompt_length as i64,
            ..defaults(px_report_options_init)?
        };
        let (inputs, count) = (array(self.inputs), self.inputs.len());
        call!(px_model_write_report(
            self.model.0,
            inputs,
            count,
            &self.options,
            &report,
            path.as_ptr()
        ))
    }
}
