//! Chooses the scales of quantized groups, for the sixteen rows of a panel at once.
//!
//! Each candidate rounds the group on a slightly wider or narrower grid, and fits the scale to those
//! codes by least squares. A large weight counts for more, because it matters more to a model. Nothing
//! here fuses or reorders arithmetic, so every processor finds the same codes.

use crate::ops::quantized::PANEL_ROWS;

/// One number for each row of the panel.
pub type Lanes = [f32; PANEL_ROWS];

/// Evaluates the expression for each lane, in a loop that the compiler vectorizes.
macro_rules! lanes {
    ($lane:ident => $value:expr) => {{
        let mut all = [Default::default(); $crate::ops::quantized::PANEL_ROWS];
        for ($lane, slot) in all.iter_mut().enumerate() {
            *slot = $value;
        }
        all
    }};
}
pub(super) use lanes;

/// The candidates stretch the grid by up to so many steps either way, in that many equal increments.
const REACH: f32 = 1.0;
const CANDIDATES: i32 = 7;

/// The whole number within the bounds that is nearest to `value`.
#[inline(always)]
pub fn nearest(value: f32, [least, most]: [f32; 2]) -> f32 {
    const ROUNDS: f32 = 12_582_912.0;
    let bounded = if value > least { value } else { least };
    (if bounded < most { bounded } else { most }) + ROUNDS - ROUNDS
}

/// `a / b`, or 0 where there is nothing to divide by.
#[inline(always)]
pub fn ratio(a: f32, b: f32) -> f32 {
    if b.abs() > 1e-30 { a / b } else { 0.0 }
}

/// Each lane's value of the largest magnitude.
#[inline(always)]
pub fn peak(values: &[Lanes]) -> Lanes {
    let mut peak: Lanes = [0.0; PANEL_ROWS];
    for x in values {
        peak = lanes!(row => if x[row].abs() > peak[row].abs() { x[row] } else { peak[row] });
    }
    peak
}

/// The group divided by its peak, so that no sum leaves the range of f32, and each weight's importance.
struct Normalized<const LEN: usize> {
    peak: Lanes,
    values: [Lanes; LEN],
    importance: [Lanes; LEN],
}

impl<const LEN: usize> Normalized<LEN> {
    #[inline(always)]
    fn new(group: &[Lanes; LEN], peak: Lanes) -> Self {
        let inverse: Lanes = lanes!(row => ratio(1.0, peak[row]));
        let (mut values, mut importance, mut squares) = (*group, *group, [0.0; PANEL_ROWS]);
        for x in &mut values {
            *x = lanes!(row => x[row] * inverse[row]);
            squares = lanes!(row => squares[row] + x[row] * x[row]);
        }
        let typical: Lanes = lanes!(row => (squares[row] / LEN as f32).sqrt());
        for (importance, x) in importance.iter_mut().zip(&values) {
            *importance = lanes!(row => typical[row] + x[row].abs());
        }
        Self { peak, values, importance }
    }

    /// The weighted sums of the codes, of their squares, and of their products with the values.
    #[inline(always)]
    fn sums(&self, origin: &Lanes, density: &Lanes, bounds: [f32; 2]) -> [Lanes; 3] {
        let [mut codes, mut squares, mut products] = [[0.0; PANEL_ROWS]; 3];
        for (x, importance) in self.values.iter().zip(&self.importance) {
            for row in 0..PANEL_ROWS {
                let code = nearest((x[row] - origin[row]) * density[row], bounds);
                let weighted = importance[row] * code;
                codes[row] += weighted;
                squares[row] += weighted * code;
                products[row] += weighted * x[row];
            }
        }
        [codes, squares, products]
    }
}

#[inline(always)]
fn stretch(candidate: i32) -> f32 {
    candidate as f32 * (REACH / CANDIDATES as f32)
}

/// The scale for signed codes of so many bits. The peak takes the negative end, which is the longer.
#[inline(always)]
pub fn symmetric<const LEN: usize>(group: &[Lanes; LEN], bits: u32) -> Lanes {
    let (group, half) = (Normalized::new(group, peak(group)), (1 << (bits - 1)) as f32);
    let [mut scale, mut best] = [[0.0; PANEL_ROWS]; 2];
    for candidate in -CANDIDATES..=CANDIDATES {
        let density = [-half - stretch(candidate); PANEL_ROWS];
        let [_, squares, products] = group.sums(&[0.0; PANEL_ROWS], &density, [-half, half - 1.0]);
        for row in 0..PANEL_ROWS {
            // What the fit explains of the weighted sum of squares.
            let own = ratio(products[row], squares[row]);
            let explained = own * products[row];
            scale[row] = if explained > best[row] { own } else { scale[row] };
            best[row] = if explained > best[row] { explained } else { best[row] };
        }
    }
    lanes!(row => scale[row] * group.peak[row])
}

/// The scale and the offset for unsigned codes of so many bits. The offset is at most `highest`.
#[inline(always)]
pub fn with_offset<const LEN: usize>(group: &[Lanes; LEN], bits: u32, highest: f32) -> [Lanes; 2] {
    let (peak, top) = (peak(group), ((1 << bits) - 1) as f32);
    let group = Normalized::new(group, lanes!(row => peak[row].abs()));
    let (mut low, mut high) = ([highest; PANEL_ROWS], [f32::MIN; PANEL_ROWS]);
    let [mut total, mut moment] = [[0.0; PANEL_ROWS]; 2];
    for (x, importance) in group.values.iter().zip(&group.importance) {
        low = lanes!(row => if x[row] < low[row] { x[row] } else { low[row] });
        high = lanes!(row => if x[row] > high[row] { x[row] } else { high[row] });
        total = lanes!(row => total[row] + importance[row]);
        moment = lanes!(row => moment[row] + importance[row] * x[row]);
    }

    let (mut scale, mut offset, mut best) = ([0.0; PANEL_ROWS], low, [f32::MIN; PANEL_ROWS]);
    for candidate in -CANDIDATES..=CANDIDATES {
        let density = lanes!(row => ratio(top + stretch(candidate), high[row] - low[row]));
        let [codes, squares, products] = group.sums(&low, &density, [0.0, top]);
        for row in 0..PANEL_ROWS {
            let determinant = total[row] * squares[row] - codes[row] * codes[row];
            let slope = ratio(total[row] * products[row] - codes[row] * moment[row], determinant);
            let free = ratio(moment[row] - slope * codes[row], total[row]);
            let own_offset = if free < highest { free } else { highest };
            let own_scale = ratio(products[row] - own_offset * codes[row], squares[row]);
            let explained = own_scale * products[row] + own_offset * moment[row];
            let is_better = explained > best[row];
            scale[row] = if is_better { own_scale } else { scale[row] };
            offset[row] = if is_better { own_offset } else { offset[row] };
            best[row] = if is_better { explained } else { best[row] };
        }
    }
    [lanes!(row => scale[row] * group.peak[row]), lanes!(row => offset[row] * group.peak[row])]
}
