//! Pictures of relevance, on a scale from blue through white at 0 to red.

mod images;
mod page;
pub mod report;
mod tokens;

pub use images::{Sheet, write_images};
pub use tokens::write_tokens;

use crate::base::{Dtype, Result, ensure, zeroed};
use crate::device::Device;
use crate::memory::View;
use crate::ops::elementwise::Cast;

type Colour = [f32; 3];

const WHITE: Colour = [255.0; 3];
const FOR: Colour = [200.0, 16.0, 32.0];
const AGAINST: Colour = [16.0, 80.0, 200.0];

/// `share` is from -1 to 1, or is cut to that.
fn tint(ground: Colour, share: f32) -> [u8; 3] {
    let (colour, strength) = (if share < 0.0 { AGAINST } else { FOR }, share.abs().min(1.0));
    [0, 1, 2].map(|part| (ground[part] + strength * (colour[part] - ground[part])).round() as u8)
}

fn check_limit(limit: f64) -> Result {
    ensure!(
        limit >= 0.0 && limit.is_finite(),
        Argument,
        "limit is {limit}, expected a finite value of at least 0"
    );
    Ok(())
}

/// In row-major order.
fn read_finite(name: &str, device: &Device, view: &View) -> Result<Vec<f32>> {
    let (floats, mut values) =
        (device.tensor(Dtype::F32, *view.shape())?, zeroed::<f32>(view.count())?);
    device.run(Cast { src: *view, dst: floats.view() })?;
    device.read(&floats, &mut values)?;
    let bad = values.iter().position(|value| !value.is_finite());
    ensure!(bad.is_none(), Data, "element {} of {name} is not finite", bad.unwrap_or(0));
    Ok(values)
}
