//! A profile as a table for people, and in the Trace Event format, which Perfetto opens.

use std::fmt::Write as _;
use std::io::{BufWriter, Write};
use std::path::Path;

use super::file::failure;
use super::replace::replace;
use crate::base::Result;
use crate::device::Profile;

pub fn table(profile: &Profile) -> String {
    let rows = || profile.order.iter().map(|&index| &profile.rows[index]);
    let busy = rows().fold(0.0, |sum, row| sum + row.seconds);
    let width = rows().map(|row| row.op.len()).max().unwrap_or(2);
    let mut text =
        format!("share        ms    calls  GFLOP/s     GB/s  {:width$}  operands\n", "op");
    for row in rows() {
        let rate = |amount: f64| match amount > 0.0 && row.seconds > 0.0 {
            true => format!("{:.1}", amount / row.seconds / 1e9),
            false => String::new(),
        };
        let _ = writeln!(
            text,
            "{:4.0}% {:9.3} {:8} {:>8} {:>8}  {:width$}  {}",
            100.0 * row.seconds / busy.max(f64::MIN_POSITIVE),
            1e3 * row.seconds,
            row.calls,
            rate(row.flops),
            rate(row.bytes),
            row.op,
            row.operands
        );
    }
    let _ = writeln!(text, "{:.3} ms in ops, of {:.3} ms", 1e3 * busy, 1e3 * profile.seconds);
    text
}

pub fn write_trace(path: &Path, profile: &Profile) -> Result {
    replace(path, |out| {
        let mut out = BufWriter::new(out);
        trace(profile, &mut out).and_then(|()| out.flush()).map_err(failure)
    })
}

/// No name needs escaping: all are made of the library's own words and of numbers.
fn trace(profile: &Profile, out: &mut dyn Write) -> std::io::Result<()> {
    let name = r#"{"ph":"M","pid":1,"tid":1,"name":"process_name","args":{"name":"Pulsatrix"}}"#;
    write!(out, r#"{{"traceEvents":[{name}"#)?;
    for call in &profile.calls {
        let (row, span) = (&profile.rows[call.row], &call.span);
        // Rounded before they are subtracted, so that no call seems to overlap the next.
        let [start, end] = [span.start, span.end].map(|seconds| (seconds * 1e9).round() / 1e3);
        write!(
            out,
            ",\n{{\"ph\":\"X\",\"pid\":1,\"tid\":1,\"name\":\"{}\",\"ts\":{start:.3},\"dur\":{:.3},\
             \"args\":{{\"operands\":\"{}\"}}}}",
            row.op,
            end - start,
            row.operands
        )?;
    }
    writeln!(out, "]}}")
}
