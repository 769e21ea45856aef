use super::Lowering;
use crate::base::{Dims, Dtype, Result, ensure};
use crate::graph::action::Action;
use crate::graph::program::{Instruction, Place, Value, ValueId};
use crate::graph::signature::Port;
use crate::graph::{Loss, Pass};

impl Lowering<'_> {
    /// Returns the value that the loss reads, and its gradient.
    pub(super) fn append_loss(
        &mut self,
        loss: Loss,
        output: ValueId,
    ) -> Result<(ValueId, ValueId)> {
        let Value { dtype, shape, .. } = self.program.values[output];
        let has_channels = loss.is_per_row() && self.graph.is_images(self.graph.first_output());
        // As in PyTorch, the classes of a pixel are its channels.
        let mut prediction = if has_channels {
            let moved = [0, 2, 3, 1].map(|axis| shape[axis]).into();
            self.append(Action::ChannelsToEnd { inverse: false }, output, dtype, moved)
        } else {
            self.laid_out(output, false)
        };
        // Targets that are numbers are not to be rounded to half precision.
        if !loss.is_per_row() {
            prediction = self.cast(prediction, self.graph.dtype);
        }
        ensure!(
            loss.objective().is_none() || self.graph.dtype != Dtype::F64,
            Dtype,
            "the model's dtype is f64, but {loss} takes f32, f16 or bf16"
        );
        let mut inputs = vec![prediction];
        for index in 0..loss.target_names().len() {
            inputs.push(self.open_targets(
                loss,
                index,
                prediction,
                has_channels.then_some(shape),
            )?);
        }
        let program = &mut self.program;
        let gradient = program.like(prediction);
        let mut number = |place| program.value(Dtype::F64, Dims::SCALAR, place);
        let mut outputs = vec![number(Place::Loss), gradient, number(Place::Terms)];
        if self.signature.pass == Pass::Evaluate(Loss::CrossEntropy) {
            outputs.push(number(Place::Correct));
        }
        program.forward.push(Instruction::new(Action::Loss(loss), &inputs, &outputs));
        Ok((prediction, gradient))
    }

    /// `images` is the output's shape, if its channels have been moved to the end of `prediction`.
    fn open_targets(
        &mut self,
        loss: Loss,
        index: usize,
        prediction: ValueId,
        images: Option<Dims>,
    ) -> Result<ValueId> {
        let (value, name) = (&self.program.values[prediction], loss.target_names()[index]);
        let (shape, Port { dtype: given_dtype, shape: given, .. }) =
            (value.shape, self.next_port());
        let is_per_row = loss.is_per_row();
        let expected = if is_per_row { shape.without_last(shape.len().min(1)) } else { shape };
        let one_per_row = !shape.is_empty()
            && if is_per_row {
                images.is_none() && given == shape.with_last(1)
            } else {
                shape.width() == 1 && given == shape.without_last(1)
            };
        ensure!(
            given == expected || one_per_row,
            Shape,
            "{name} has shape {given}, expected {expected} for {loss} on an output of shape {}",
            images.unwrap_or(shape)
        );
        let dtype = match (is_per_row, index) {
            (false, _) => value.dtype,
            (true, 1..) => Dtype::F32,
            (true, 0) => {
                let entries = if loss == Loss::CrossEntropy { "classes" } else { "actions" };
                ensure!(
                    given_dtype.is_integer(),
                    Dtype,
                    "{name} has dtype {given_dtype}, expected integer {entries} for {loss}"
                );
                given_dtype
            }
        };
        Ok(self.open_port(dtype))
    }
}
