//! Occlusion (Zeiler and Fergus 2014): each element gets the mean fall of the score over the windows
//! that cover it.

use super::probe::Probed;
use super::{Explaining, Outcome, Task};
use crate::base::{Dtype, Result, error, zeroed};
use crate::memory::Tensor;

impl Explaining<'_> {
    pub(super) fn occlude(&mut self, task: Task, relevance: &[Tensor]) -> Result<Outcome> {
        let (graph, request, rows) = (self.graph, task.request, self.rows);
        let position_of = |&site| {
            graph.inputs().iter().position(|&input| input == site).ok_or_else(|| {
                error!(Argument, "{} is not an input, so it cannot be occluded", graph.label(site))
            })
        };
        let sites = task.policy.sites.iter().map(position_of).collect::<Result<Vec<_>>>()?;
        let shapes: Vec<_> = sites.iter().map(|&input| *self.inputs[input].shape()).collect();
        self.check_relevance(relevance, &shapes)?;

        let (mut maps, mut whole) = (Vec::new(), None);
        for (&input, shape) in sites.iter().zip(&shapes) {
            // Masks get zeros. If there is nothing else, the probe says what is missing.
            if !self.has_parts(input) && sites.iter().any(|&other| self.has_parts(other)) {
                maps.push(self.floats(*shape)?);
                continue;
            }
            let parts = self.parts_of(input, request, true)?;
            let positions = parts.positions();
            let cover = &mut |part, marks: &mut [u8]| {
                for sample in marks.chunks_mut(positions) {
                    parts.visit(part, &mut |position| sample[position] = 1);
                }
            };
            let Probed { choices, mut scores, .. } =
                self.probe(request, (input, &parts), parts.count(), cover)?;

            let (mut falls, mut windows) =
                (zeroed::<f64>(rows * positions)?, zeroed::<f64>(positions)?);
            for part in 0..parts.count() {
                parts.visit(part, &mut |position| windows[position] += 1.0);
                for (row, sample) in falls.chunks_mut(positions).enumerate() {
                    let fall = scores[row] - scores[(part + 1) * rows + row];
                    parts.visit(part, &mut |position| sample[position] += fall);
                }
            }
            falls.iter_mut().zip(windows.iter().cycle()).for_each(|(fall, count)| *fall /= count);
            let map = self.device.tensor(Dtype::F64, parts.mask_shape)?;
            self.device.write(&map, &falls)?;
            maps.push(self.copy_as_floats(&map.stretched(shape))?);
            scores.truncate(rows);
            whole = Some((choices, scores));
        }
        let (choices, scores) = whole.expect("an input has been occluded");
        Ok(Outcome { choices, scores, totals: self.deliver(&maps, relevance)? })
    }
}
