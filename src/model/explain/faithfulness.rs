//! How faithful a map is: the score as the input's parts are removed in the map's order, and in the
//! opposite one. The difference of the two areas is the symmetric relevance gain (Blücher et al. 2024).

use super::parts::Parts;
use super::request::check_steps;
use super::{Explaining, Request, expect_count};
use crate::base::{Result, ensure, reserve, zeroed};
use crate::memory::{Tensor, View};
use crate::model::Model;
use crate::ops::expect::{expect_float, expect_shape};
use crate::ops::{Operand, bind};

/// Of one sample.
pub struct Faithfulness {
    /// Each point is the share of the parts that is removed, the score if those are the most relevant
    /// ones, and the score if they are the least relevant ones.
    pub curves: Vec<[f64; 3]>,
}

impl Faithfulness {
    /// Under the curves of removing the most and the least relevant parts first, by the trapezoid rule.
    pub fn areas(&self) -> [f64; 2] {
        [1, 2].map(|curve| {
            let steps = self.curves.windows(2);
            steps
                .map(|ends| (ends[1][0] - ends[0][0]) * (ends[0][curve] + ends[1][curve]) / 2.0)
                .sum()
        })
    }

    pub fn gain(&self) -> f64 {
        let [most_first, least_first] = self.areas();
        least_first - most_first
    }
}

impl Model {
    /// `relevance` is of the request's first site, which is an input.
    pub fn score_explanation(
        &self,
        inputs: &[Tensor],
        request: &Request,
        relevance: &View,
        samples: usize,
    ) -> Result<Vec<Faithfulness>> {
        self.explaining(inputs, |explaining| {
            let graph = explaining.graph;
            expect_count("result_count", Some(samples), explaining.rows)?;
            let site = request.sites_in(graph)?[0];
            ensure!(
                graph.inputs().contains(&site),
                Argument,
                "{} is not an input, so faithfulness cannot be measured on it",
                graph.label(site)
            );
            explaining.score(request, relevance)
        })
    }
}

impl Explaining<'_> {
    pub(super) fn score(
        &mut self,
        request: &Request,
        relevance: &View,
    ) -> Result<Vec<Faithfulness>> {
        let (input, rows) = (request.scored_input(self.graph), self.rows);
        expect_float("relevance", relevance)?;
        expect_shape("relevance", relevance, self.inputs[input].shape())?;
        bind(&[Operand::input("relevance", relevance)], self.device.id())?;
        let parts = self.parts_of(input, request, false)?;
        let steps = check_steps("removal_steps", request.removal_steps)?.min(parts.count());
        let removed_at = |step: usize, count: usize| (step * count + steps / 2) / steps;
        let orders = self.orders(&parts, relevance)?;

        // The two curves share their ends. So the probes are the steps of the first curve, and then
        // all but the last step of the second.
        let mark = &mut |probe: usize, marks: &mut [u8]| {
            for (sample, order) in marks.chunks_mut(parts.positions()).zip(&orders) {
                let (count, removed) = (order.len(), removed_at(probe % steps + 1, order.len()));
                let ranks = if probe < steps { 0..removed } else { count - removed..count };
                for &part in &order[ranks] {
                    parts.visit(part, &mut |position| sample[position] = 1);
                }
            }
        };
        let scores = self.probe(request, (input, &parts), 2 * steps - 1, mark)?.scores;
        let mut all = Vec::new();
        reserve(&mut all, rows)?;
        for (row, order) in orders.iter().enumerate() {
            let mut curves = zeroed(steps + 1)?;
            for (step, point) in curves.iter_mut().enumerate() {
                let other = if step % steps == 0 { step } else { steps + step };
                let share = removed_at(step, order.len()) as f64 / order.len() as f64;
                *point = [share, scores[step * rows + row], scores[other * rows + row]];
            }
            all.push(Faithfulness { curves });
        }
        Ok(all)
    }

    /// For each sample its parts, from the most relevant one down. Equal ones keep their order, and
    /// those that hold only padding are left out.
    fn orders(&self, parts: &Parts, relevance: &View) -> Result<Vec<Vec<usize>>> {
        let (sums, count) = (self.over_channels(parts, relevance)?, parts.count());
        ensure!(sums.iter().all(|sum| sum.is_finite()), Data, "the relevance is not finite");
        let (padding, positions) = (self.padding(parts)?, parts.positions());
        let (mut orders, mut totals) = (Vec::new(), zeroed::<f64>(count)?);
        reserve(&mut orders, self.rows)?;
        for (sample, padding) in sums.chunks(positions).zip(padding.chunks(positions)) {
            let mut order: Vec<usize> = Vec::new();
            reserve(&mut order, count)?;
            for (part, total) in totals.iter_mut().enumerate() {
                let mut is_padding = true;
                *total = 0.0;
                parts.visit(part, &mut |position| {
                    *total += sample[position];
                    is_padding &= padding[position];
                });
                order.extend((!is_padding).then_some(part));
            }
            order.sort_unstable_by(|&a, &b| totals[b].total_cmp(&totals[a]).then(a.cmp(&b)));
            orders.push(order);
        }
        Ok(orders)
    }

    /// The sum at each position of each sample.
    pub(super) fn over_channels(&self, parts: &Parts, map: &View) -> Result<Vec<f64>> {
        let (shape, values) = (map.shape(), self.read(map)?);
        let Some(axis) = parts.channels else { return Ok(values) };
        let (inner, mut sums) =
            (shape[axis + 1..].iter().product(), zeroed::<f64>(parts.mask_shape.count())?);
        for (index, run) in values.chunks(inner).enumerate() {
            let sums = &mut sums[index / shape[axis] * inner..][..inner];
            sums.iter_mut().zip(run).for_each(|(sum, value)| *sum += value);
        }
        Ok(sums)
    }
}
