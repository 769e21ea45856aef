//! The input is two bytes that choose the options, and a table.
#![no_main]

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::null;

use libfuzzer_sys::fuzz_target;
use pulsatrix::*;
use pulsatrix_fuzz::calls::{Owned, Tensor, defaults, made, summary};
use pulsatrix_fuzz::host::{self, Host};

fn options(choices: u16) -> px_table_options {
    let mut left = usize::from(choices);
    let mut choose = |count: usize| {
        let choice = left % count;
        left /= count;
        choice
    };
    px_table_options {
        missing: choose(4) as px_missing,
        similar_labels: choose(3) as px_similar_labels,
        dtype: [PX_DTYPE_F32, PX_DTYPE_F64][choose(2)],
        target: [null(), c"a".as_ptr()][choose(2)],
        separator: b"\0,;\t| "[choose(6)].into(),
        decimal_mark: b"\0.,"[choose(3)].into(),
        header_line: [0, PX_TABLE_NO_HEADER, 1, 3][choose(4)],
        ..defaults(px_table_options_init)
    }
}

/// With its features as NPY.
fn load(
    host: &Host,
    path: &CStr,
    options: &px_table_options,
) -> Option<(Owned<px_table>, Vec<u8>)> {
    let mut features = MaybeUninit::uninit();
    // SAFETY: a string and a struct; a call that succeeds writes the features.
    unsafe {
        let table = made(|out| {
            px_table_load(host.device, path.as_ptr(), options, Some(&mut features), None, out)
        })?;
        Some((Owned(table, px_table_free), host.as_npy(&Tensor(features.assume_init()))?))
    }
}

fuzz_target!(|data: &[u8]| host::run(|host| {
    let (choices, content) = data.split_first_chunk()?;
    let (path, options) = (host.write("table", content), options(u16::from_le_bytes(*choices)));
    let (table, features) = load(host, &path, &options)?;

    // Its own schema, and what was found out about it, give the same numbers again.
    let found = summary(px_table_summarize, table.0);
    let px_table_summary { schema, separator, header_line, .. } = found;
    let known = px_table_options { schema, separator, header_line, target: null(), ..options };
    let (_, again) = load(host, &path, &known)?;
    // Without its target, no row is dropped for lack of one.
    assert!(found.has_target == 1 || again == features, "the schema gives other features");
    Some(())
}));
