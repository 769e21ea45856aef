//! px_tensor_load, on IDX and safetensors.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use crate::prelude::*;

pub fn safetensors_file(header: &str, data: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header.as_bytes(), data].concat()
}

fn idx(code: u8, shape: &[u32], data: &[u8]) -> Vec<u8> {
    let extents: Vec<_> = shape.iter().flat_map(|extent| extent.to_be_bytes()).collect();
    [&[0, 0, code, shape.len() as u8], &extents[..], data].concat()
}

pub fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

type Loaded = (Dtype, Vec<usize>, Vec<f64>);

pub fn load(device: &Device, bytes: &[u8], name: Option<&CStr>) -> Result<Loaded, px_status> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let mut out = MaybeUninit::new(view(null_mut(), U8, &[]));
    let status = load_tensor(device, file.path(), name, Some(&mut out));
    // SAFETY: it was initialized.
    let tensor = unsafe { out.assume_init() };
    assert_eq!(tensor.buffer.is_null(), status != PX_OK);
    if status != PX_OK {
        return Err(status);
    }
    let loaded = (DTYPES[tensor.dtype as usize], shape_of(&tensor), read_reals(&tensor));
    ok(px_buffer_free(tensor.buffer));
    Ok(loaded)
}

#[track_caller]
pub fn expect_damage(device: &Device, bytes: &[u8], words: &[&str]) {
    refused(load(device, bytes, None).unwrap_err(), PX_ERROR_FORMAT, words);
}

#[test]
fn idx_of_every_type_plain_and_gzipped() {
    let device = Device::open();
    let signed = [1.0, -2.0, 3.0, 127.0, -128.0, 0.0];
    type Encode = fn(f64) -> Vec<u8>;
    let cases: [(u8, Dtype, _, Encode); 6] = [
        (0x08, U8, [0.0, 1.0, 2.0, 127.0, 128.0, 255.0], |value| vec![value as u8]),
        (0x09, I8, signed, |value| (value as i8).to_be_bytes().into()),
        (0x0B, I32, signed.map(|value| value * 255.0), |value| (value as i16).to_be_bytes().into()),
        (0x0C, I32, signed.map(|value| value * 66051.0), |value| {
            (value as i32).to_be_bytes().into()
        }),
        (0x0D, F32, signed.map(|value| value / 8.0), |value| (value as f32).to_be_bytes().into()),
        (0x0E, F64, signed.map(|value| value / 3.0), |value| value.to_be_bytes().into()),
    ];
    for (code, dtype, values, encode) in cases {
        let file = idx(code, &[2, 1, 3], &values.map(encode).concat());
        let in_two_members = [gzipped(&file[..7]), gzipped(&file[7..])].concat();
        for bytes in [gzipped(&file), in_two_members, file] {
            assert_eq!(load(&device, &bytes, None), Ok((dtype, vec![2, 1, 3], values.to_vec())));
        }
    }
    assert_eq!(load(&device, &idx(8, &[], &[7]), None), Ok((U8, vec![], vec![7.0])));
    assert_eq!(load(&device, &idx(8, &[0, 5], &[]), None), Ok((U8, vec![0, 5], vec![])));
}

#[test]
fn an_idx_file_of_many_pieces() {
    if skips_large() {
        return;
    }
    let values: Vec<_> = (0..150_001).map(|index: i32| (index * 7) as i16).collect();
    let file = idx(
        0x0B,
        &[150_001],
        &values.iter().flat_map(|value| value.to_be_bytes()).collect::<Vec<_>>(),
    );
    let (_, _, loaded) = load(&Device::open(), &gzipped(&file), None).unwrap();
    assert!(loaded.into_iter().eq(values.into_iter().map(f64::from)));
}

#[test]
fn damaged_idx_is_refused() {
    let device = Device::open();
    let file = idx(0x0B, &[2, 3], &[1; 12]);
    let packed = gzipped(&file);
    for len in 0..file.len() {
        expect_damage(&device, &file[..len], &["truncated"]);
        expect_damage(&device, &gzipped(&file[..len]), &["truncated"]);
    }
    (0..packed.len()).for_each(|len| expect_damage(&device, &packed[..len], &["truncated"]));
    for (bytes, word) in [
        ([&file[..], &[0]].concat(), "has more data"),
        (idx(0x0A, &[1], &[1]), "0x0a"),
        (idx(8, &[1; 9], &[1]), "rank"),
        (idx(8, &[u32::MAX], &[1]), "too short"),
        (idx(0x0E, &[u32::MAX; 8], &[1]), "too short"),
        (b"label,pixel\n1,2\n".to_vec(), "IDX"),
    ] {
        expect_damage(&device, &bytes, &[word]);
        expect_damage(&device, &gzipped(&bytes), &[word]);
    }
    let mut wrong_checksum = packed.clone();
    wrong_checksum[packed.len() - 6] ^= 1;
    expect_damage(&device, &wrong_checksum, &["damaged"]);
    expect_damage(&device, &[&packed[..], b"and other bytes"].concat(), &["damaged"]);
    refused(load(&device, &file, Some(c"images")).unwrap_err(), PX_ERROR_NOT_FOUND, &["images"]);
}

#[test]
fn safetensors_of_every_dtype_at_every_misalignment() {
    let device = Device::open();
    for (&dtype, name) in DTYPES
        .iter()
        .zip(["F32", "F64", "F16", "BF16", "I8", "U8", "I32", "I64", "U64", "BOOL", "F8_E4M3"])
    {
        let values = if dtype == Bool { [1.0, 0.0, 1.0] } else { [1.0, 0.0, 96.0] };
        let data =
            values.map(|value| dtype.encode(value).to_le_bytes()[..dtype.size()].to_vec()).concat();
        let header = format!(
            r#"{{"x":{{"dtype":"{name}","shape":[3,1],"data_offsets":[0,{}]}}}}"#,
            data.len()
        );
        for padding in 0..8 {
            let file = safetensors_file(&(header.clone() + &" ".repeat(padding)), &data);
            assert_eq!(load(&device, &file, None), Ok((dtype, vec![3, 1], values.to_vec())));
        }
    }
}

#[test]
fn a_header_length_may_look_like_another_format() {
    let (device, header) =
        (Device::open(), r#"{"x":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}"#);
    for len in [0x8B1F, 0x10000] {
        let file = safetensors_file(&(header.to_owned() + &" ".repeat(len - header.len())), &[9]);
        assert_eq!(load(&device, &file, None), Ok((U8, vec![], vec![9.0])));
    }
}

#[test]
fn safetensors_entries_are_found_by_name() {
    let device = Device::open();
    let header = r#"{"b":{"dtype":"I8","shape":[1],"data_offsets":[2,3]},"a":{"dtype":"F8_E5M2","shape":[2],"data_offsets":[0,2]}}"#;
    let file = safetensors_file(header, &[1, 2, 0xFF]);
    assert_eq!(load(&device, &file, Some(c"b")), Ok((I8, vec![1], vec![-1.0])));
    refused(load(&device, &file, Some(c"a")).unwrap_err(), PX_ERROR_UNSUPPORTED, &["F8_E5M2"]);
    refused(load(&device, &file, Some(c"c")).unwrap_err(), PX_ERROR_NOT_FOUND, &["\"c\""]);
    refused(load(&device, &file, None).unwrap_err(), PX_ERROR_ARGUMENT, &["2 entries"]);
    (0..file.len()).for_each(|len| expect_damage(&device, &file[..len], &["truncated"]));
}

#[test]
fn a_safetensors_header_that_lies_is_refused() {
    let device = Device::open();
    for (shape, offsets) in [
        ("[2]", "[0,4]"),
        ("[1]", "[4,0]"),
        ("[1]", "[4,8]"),
        ("[-1]", "[0,4]"),
        ("[4611686018427387905]", "[0,4]"),
        ("[1099511627776]", "[0,4398046511104]"),
    ] {
        let header =
            format!(r#"{{"x":{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}}}"#);
        expect_damage(&device, &safetensors_file(&header, &[0; 4]), &[]);
    }
}
