//! The headers of a JPEG, tidied for the decoder. That must run in its strict mode, or it fills in
//! what a truncated file lacks, but it then also refuses harmless bytes between segments.

use crate::base::{Result, error};

const START_OF_SCAN: u8 = 0xDA;
const END_OF_IMAGE: u8 = 0xD9;

/// Removes stray bytes before the markers, and names a feature that the decoder lacks. What is
/// malformed stays for the decoder to report.
pub fn tidy(file: &mut Vec<u8>) -> Result {
    let (mut kept, mut at, mut is_in_scan) = (2, 2, false);
    // Within a scan, 0xFF is followed by 0, or by one of the restart markers 0xD0 to 0xD7.
    let is_marker = |pair: &[u8]| pair[0] == 0xFF && !matches!(pair[1], 0 | 0xD0..=0xD7 | 0xFF);
    while let Some(gap) = file[at..].windows(2).position(is_marker) {
        let (start, marker) = (at + gap, file[at + gap + 1]);
        let Some(&[high, low]) = file.get(start + 2..start + 4).filter(|_| marker != END_OF_IMAGE)
        else {
            break;
        };
        let end = start + 2 + usize::from(u16::from_be_bytes([high, low]));
        let Some(payload) = file.get(start + 4..end) else { break };
        check_frame(marker, payload)?;
        let from = if is_in_scan { at } else { start };
        file.copy_within(from..end, kept);
        (kept, at, is_in_scan) = (kept + end - from, end, marker == START_OF_SCAN);
    }
    file.drain(kept..at);
    Ok(())
}

/// The markers and the frame header are those of ITU-T T.81, tables B.1 and B.2.
fn check_frame(marker: u8, payload: &[u8]) -> Result {
    let lacks = |feature: &str| {
        Err(error!(
            Unsupported,
            "the JPEG uses {feature}, which is not implemented: save it as an ordinary JPEG or PNG"
        ))
    };
    match (marker, payload) {
        (0xC3, _) => lacks("lossless coding"),
        (0xC5..=0xC7, _) => lacks("hierarchical coding"),
        (0xC9..=0xCB | 0xCD..=0xCF, _) => lacks("arithmetic coding"),
        (0xC0..=0xC2, [12, ..]) => lacks("12 bits per sample"),
        (0xC0..=0xC2, [_, _, _, _, _, _, components @ ..]) => {
            let mut factors =
                components.as_chunks().0.iter().map(|&[_, both, _]| (both >> 4, both & 15));
            match factors.find(|&(across, _)| across == 3) {
                Some((across, down)) => lacks(&format!("the sampling factors {across} x {down}")),
                None => Ok(()),
            }
        }
        _ => Ok(()),
    }
}
