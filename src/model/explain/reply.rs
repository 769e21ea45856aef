//! Explains each token of a language model's reply by the tokens before it.

use super::{Classes, Explaining, Explanation, Request, Target, expect_count};
use crate::base::{Result, ensure, reserve};
use crate::memory::Tensor;
use crate::model::Model;
use crate::ops::elementwise::Cast;

impl Model {
    /// `relevance` has a row for each token after the prompt, and a column for every token.
    pub fn explain_reply(
        &self,
        inputs: &[Tensor],
        prompt: usize,
        request: &Request,
        relevance: &Tensor,
        samples: Option<usize>,
    ) -> Result<Vec<Explanation>> {
        self.explaining(inputs, |explaining| {
            let length = explaining.length_with_reply(prompt, request)?;
            expect_count("explanation_count", samples, length - prompt)?;
            let shape = [length - prompt, length].into();
            explaining.check_relevance(std::slice::from_ref(relevance), &[shape])?;
            let (maps, mut all) = (explaining.floats(shape)?, Vec::new());
            reserve(&mut all, length - prompt)?;
            explaining.for_reply(prompt, request, &mut |before, request| {
                let position = before.inputs[0].shape()[1];
                let row = position - prompt;
                let map = maps.map(|maps| maps.slice(row..row + 1).narrowed(1, 0..position));
                before.explain(request, &[map]).map(|one| all.extend(one))
            })?;
            explaining.device.run(Cast { src: maps.view(), dst: relevance.view() }).map(|()| all)
        })
    }
}

impl Explaining<'_> {
    /// Checks that the first input is one row of tokens that goes on after the prompt.
    fn length_with_reply(&self, prompt: usize, request: &Request) -> Result<usize> {
        let shape = self.inputs[0].shape();
        ensure!(
            !self.graph.holds_floats(self.graph.inputs()[0]) && shape.len() == 2 && self.rows == 1,
            Shape,
            "the first input has shape {shape}, expected [1, length] of tokens for a reply"
        );
        ensure!(
            (1..shape[1]).contains(&prompt),
            Argument,
            "prompt_length is {prompt}, expected at least 1 and less than the {} tokens",
            shape[1]
        );
        ensure!(
            request.target.is_top_at_end() && request.sites.is_none(),
            Argument,
            "a reply's tokens are the targets, so target, position, pixel, output_seed, \
             similar_to and nodes must not be set"
        );
        Ok(shape[1])
    }

    /// Calls with the model on the tokens before each token of the reply, and a request for that token.
    pub(super) fn for_reply(
        &mut self,
        prompt: usize,
        request: &Request,
        visit: &mut dyn FnMut(&mut Explaining, &Request) -> Result,
    ) -> Result {
        let (length, tokens) =
            (self.length_with_reply(prompt, request)?, self.read(&self.inputs[0])?);
        let Target::Class { contrast, focus, .. } = &request.target else {
            unreachable!("it is checked")
        };
        for (position, &token) in tokens.iter().enumerate().skip(prompt) {
            ensure!(token >= 0.0, Data, "token {position} has the id {token}, expected at least 0");
            // Masks and positions are cut with the tokens.
            let cut = |own: &Tensor| match own.shape().get(1) == Some(&length) {
                true => own.map(|own| own.narrowed(1, 0..position)),
                false => own.clone(),
            };
            let inputs: Vec<_> = self.inputs.iter().map(cut).collect();
            let target = Classes::All(token as i64);
            let request = Request {
                target: Target::Class { target, contrast: contrast.clone(), focus: *focus },
                sites: Some(self.graph.inputs()[..1].to_vec()),
                baselines: request.baselines.iter().map(cut).collect(),
                ..request.clone()
            };
            visit(&mut Explaining { memory: self.memory, inputs: &inputs, ..*self }, &request)?;
        }
        Ok(())
    }
}
