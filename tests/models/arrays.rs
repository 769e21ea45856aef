//! NPY, and mapped files.

use std::path::Path;

use crate::files::{expect_damage, load, safetensors_file};
use crate::prelude::*;

fn npy(descr: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let dict = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\0\x76\0", format!("{dict:117}\n").as_bytes(), data].concat()
}

pub fn save(tensor: &px_tensor, path: &Path) -> px_status {
    // SAFETY: a string.
    unsafe { px_tensor_save(Some(tensor), c_path(path).as_ptr()) }
}

pub fn map(device: &Device, path: &Path, name: Option<&CStr>, out: Out<px_tensor>) -> px_status {
    // SAFETY: a string, and a string or NULL.
    unsafe { px_tensor_map(device.handle, c_path(path).as_ptr(), pointer(name), out) }
}

#[test]
fn every_type_in_both_orders_and_byte_orders() {
    let device = Device::open();
    let (signed, unsigned) =
        ([1.0, -2.0, 3.0, -128.0, 0.0, 127.0], [0.0, 1.0, 2.0, 3.0, 4.0, 255.0]);
    let times = |values: [f64; 6], factor: f64| values.map(|value| value * factor);
    for (code, dtype, values) in [
        ("f2", F16, times(signed, 0.125)),
        ("f4", F32, times(signed, 1.0 + 2f64.powi(-12))),
        ("f8", F64, times(signed, 0.1)),
        ("i1", I8, signed),
        ("i2", I32, times(signed, 255.0)),
        ("i4", I32, times(signed, 66051.0)),
        ("i8", I64, times(signed, 1e12)),
        ("u1", U8, unsigned),
        ("u2", I32, times(unsigned, 256.0)),
        ("u4", I64, times(unsigned, 16_777_217.0)),
        ("u8", U64, times(unsigned, 1e12)),
        ("b1", Bool, [0.0, 1.0, 1.0, 0.0, 0.0, 1.0]),
    ] {
        let size: usize = code[1..].parse().unwrap();
        for (order, is_fortran) in [('<', false), ('<', true), ('>', false), ('>', true)] {
            let element = |index: usize| {
                let mut bytes = dtype.encode(values[index]).to_le_bytes()[..size].to_vec();
                if order == '>' {
                    bytes.reverse();
                }
                bytes
            };
            let stored = if is_fortran { [0, 3, 1, 4, 2, 5] } else { [0, 1, 2, 3, 4, 5] };
            let file = npy(
                &format!("'{order}{code}'"),
                is_fortran,
                "(2, 3)",
                &stored.map(element).concat(),
            );
            assert_eq!(load(&device, &file, None), Ok((dtype, vec![2, 3], values.to_vec())));
        }
    }
}

#[test]
fn shapes_and_headers() {
    let device = Device::open();
    let read = |is_fortran, shape, data: &[u8]| {
        let (_, shape, values) =
            load(&device, &npy("'|u1'", is_fortran, shape, data), None).unwrap();
        (shape, values.into_iter().map(|value| value as u8).collect::<Vec<_>>())
    };
    assert_eq!(read(true, "(2, 3)", &[1, 4, 2, 5, 3, 6]), (vec![2, 3], vec![1, 2, 3, 4, 5, 6]));
    assert_eq!(
        read(true, "(2L, 2L, 2L)", &[0, 4, 2, 6, 1, 5, 3, 7]),
        (vec![2; 3], (0..8).collect())
    );
    assert_eq!(read(true, "()", &[7]), (vec![], vec![7]));
    assert_eq!(read(false, "(1,)", &[7]), (vec![1], vec![7]));
    assert_eq!(read(true, "(0, 5)", &[]), (vec![0, 5], vec![]));
    let dict = br#"{"shape":(1,),"fortran_order":False,"descr":"u1"}"#;
    let second = [b"\x93NUMPY\x02\0", &(dict.len() as u32).to_le_bytes()[..], dict, &[9]].concat();
    assert_eq!(load(&device, &second, None), Ok((U8, vec![1], vec![9.0])));
}

#[test]
fn what_is_not_an_array_of_numbers() {
    let device = Device::open();
    for (descr, cause) in
        [("'|O'", "\"|O\""), ("'<c8'", "\"<c8\""), ("[('a', '<f4')]", "named fields")]
    {
        let status = load(&device, &npy(descr, false, "(1,)", &[0; 8]), None).unwrap_err();
        refused(status, PX_ERROR_UNSUPPORTED, &[cause]);
    }
    let file = npy("'<f4'", false, "(2,)", &[0; 8]);
    (0..file.len()).for_each(|len| expect_damage(&device, &file[..len], &["truncated"]));
    expect_damage(&device, &[&file[..], &[0]].concat(), &["has more data"]);
    expect_damage(&device, &npy("'<f4'", false, "(-1,)", &[]), &["damaged"]);
    expect_damage(&device, &npy("'<f8'", false, "(4294967296, 4294967296)", &[]), &["truncated"]);
    expect_damage(&device, b"PK\x03\x04.....", &["NPZ"]);
    refused(load(&device, &file, Some(c"x")).unwrap_err(), PX_ERROR_NOT_FOUND, &["NPY"]);
}

#[test]
fn what_is_saved_is_loaded_and_mapped() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("array.npy");
    for dtype in [F16, F32, F64, I8, U8, I32, Bool] {
        for (shape, layout) in
            [(&[][..], Packed), (&[5], Strided), (&[0, 2], Packed), (&[2, 3, 4], Padded)]
        {
            let tensor = device.random(dtype, shape, layout);
            ok(save(&tensor.raw, &path));
            let expected = (dtype, shape.to_vec(), tensor.reals());
            assert_eq!(load(&device, &std::fs::read(&path).unwrap(), None), Ok(expected));
            let mapped = produced(|out| map(&device, &path, None, out));
            assert_eq!(read_reals(&mapped), tensor.reals());
            ok(px_buffer_free(mapped.buffer));
        }
    }
    ok(save(&device.vector(U8, &[1.0, 2.0]).raw, &path));
    refused(save(&device.vector(Bf16, &[1.0]).raw, &path), PX_ERROR_DTYPE, &["bf16"]);
    refused(save(&device.vector(U8, &[1.0]).raw, folder.path()), PX_ERROR_IO, &[]);
    assert_eq!(std::fs::read(&path).unwrap(), npy("'|u1'", false, "(2,)", &[1, 2]));
}

#[test]
fn a_mapping_takes_no_memory_and_is_read_only() {
    let (device, file) = (Device::open(), tempfile::NamedTempFile::new().unwrap());
    let entry = r#"{"x":{"dtype":"U8","shape":[2,3],"data_offsets":[0,6]}}"#;
    for bytes in [
        npy("'|u1'", true, "(2, 3)", &[1, 4, 2, 5, 3, 6]),
        safetensors_file(entry, &[1, 2, 3, 4, 5, 6]),
    ] {
        std::fs::write(file.path(), bytes).unwrap();
        let mapped = produced(|out| map(&device, file.path(), None, out));
        assert_eq!(device.memory_stats().bytes_in_use, 0);
        assert_eq!(read_reals(&mapped), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        refused(write_bytes(&mapped, &[0; 6]), PX_ERROR_ARGUMENT, &["read-only"]);
        ok(px_buffer_free(mapped.buffer));
    }
    let unaligned =
        safetensors_file(r#"{"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#, &[0; 4]);
    for (bytes, cause) in [
        (npy("'>f4'", false, "(1,)", &[0; 4]), "big-endian"),
        (npy("'<u2'", false, "(1,)", &[0; 2]), "u2"),
        (unaligned, "not aligned"),
    ] {
        std::fs::write(file.path(), bytes).unwrap();
        let status = map(&device, file.path(), None, Some(&mut MaybeUninit::uninit()));
        refused(status, PX_ERROR_UNSUPPORTED, &[cause]);
    }
}
