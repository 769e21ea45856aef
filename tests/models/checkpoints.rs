//! The checkpoint as a file.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::files::safetensors_file;
use crate::prelude::*;

fn trained(device: &Device, dtype: Dtype, method: px_optimizer_method) -> (Model, Optimizer) {
    let network = Network::small();
    let (model, optimizer) = (network.build(device, dtype, 1), Optimizer::new(device, method));
    model.fit(&optimizer, &network.data(device, dtype, 5, PX_LOSS_MSE), fit_options(2, 3));
    (model, optimizer)
}

fn saved_bytes(device: &Device, method: px_optimizer_method, path: &Path) -> Vec<u8> {
    let (model, optimizer) = trained(device, F32, method);
    ok(model.save(Some(&optimizer), path));
    fs::read(path).unwrap()
}

/// Frees what it loads. A failure must write neither handle.
fn load_status(device: &Device, path: &Path, bytes: &[u8]) -> px_status {
    fs::write(path, bytes).unwrap();
    let (mut model, mut optimizer) = (MaybeUninit::new(null_mut()), MaybeUninit::new(null_mut()));
    let status = Model::try_load(device, path, Some(&mut model), Some(&mut optimizer));
    // SAFETY: both were initialized.
    let (model, optimizer) =
        unsafe { (Model(model.assume_init()), Optimizer(optimizer.assume_init())) };
    assert!(status == PX_OK || model.0.is_null() && optimizer.0.is_null());
    status
}

fn header_and_data(bytes: &[u8]) -> (Value, &[u8]) {
    let (len, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(usize::from_le_bytes(*len));
    (serde_json::from_slice(header).unwrap(), data)
}

/// The same checkpoint with one value of its description replaced.
fn altered(bytes: &[u8], pointer: &str, value: Value) -> Vec<u8> {
    redescribed(bytes, |description| *description.pointer_mut(pointer).expect(pointer) = value)
}

fn redescribed(bytes: &[u8], alter: impl FnOnce(&mut Value)) -> Vec<u8> {
    let (mut header, data) = header_and_data(bytes);
    let text = &mut header["__metadata__"]["pulsatrix"];
    let mut description: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    alter(&mut description);
    *text = description.to_string().into();
    safetensors_file(&header.to_string(), data)
}

#[test]
fn a_loaded_model_is_the_saved_one() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let (network, path) =
        (Network { outputs: vec![9, 3], ..Network::varied() }, folder.path().join("model"));
    for &dtype in FLOATS {
        let (model, inputs) =
            (network.randomized(&device, dtype), network.inputs(&device, dtype, 3));
        ok(model.save(None, &path));
        let (loaded, optimizer) = Model::load(&device, &path);
        assert!(optimizer.0.is_null());
        assert_eq!((loaded.names(), loaded.weights()), (model.names(), model.weights()));
        assert_eq!(loaded.forward(&device, &inputs, 0), model.forward(&device, &inputs, 0));
        assert_eq!(
            Model(produced(|out| Model::try_load(&Device::cpu(), &path, out, None))).weights(),
            model.weights()
        );
    }
}

#[test]
fn it_is_an_aligned_and_reproducible_safetensors_file() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model");
    for (dtype, method) in
        [(F32, PX_OPTIMIZER_LBFGS), (F16, PX_OPTIMIZER_ADAM), (F64, PX_OPTIMIZER_SGD)]
    {
        let (model, optimizer) = trained(&device, dtype, method);
        let [bytes, again] = [(); 2].map(|()| {
            ok(model.save(Some(&optimizer), &path));
            fs::read(&path).unwrap()
        });
        assert!(bytes == again);
        let (header_len, header) = SafeTensors::read_metadata(&bytes).unwrap();
        assert_eq!(header_len % 8, 0);
        assert!(
            header
                .tensors()
                .values()
                .all(|entry| entry.data_offsets.0 % (entry.dtype.bitsize() / 8) == 0)
        );

        let file = SafeTensors::deserialize(&bytes).unwrap();
        let (entry, mut own) = (file.tensor("layer2.weight").unwrap(), vec![0; 20 * dtype.size()]);
        ok(read_bytes(&model.parameter(c"layer2.weight"), &mut own));
        assert_eq!((entry.shape(), entry.data()), (&[4, 5][..], &own[..]));
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn every_truncation_is_refused() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model");
    let bytes = saved_bytes(&device, PX_OPTIMIZER_ADAM, &path);
    for len in 0..bytes.len() {
        refused(
            load_status(&device, &path, &bytes[..len]),
            PX_ERROR_FORMAT,
            &["model", "truncated"],
        );
    }
    refused(
        load_status(&device, &path, &[&bytes[..], &[0]].concat()),
        PX_ERROR_FORMAT,
        &["bytes of data"],
    );
}

#[test]
fn foreign_files_are_refused() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model");
    let load = |path: &Path| Model::try_load(&device, path, Some(&mut MaybeUninit::uninit()), None);
    refused(load(&path), PX_ERROR_IO, &[path.to_str().unwrap()]);
    refused(load(folder.path()), PX_ERROR_IO, &["not a regular file"]);
    for (bytes, word) in [
        (b"PK\x03\x04 as a zip archive begins".to_vec(), "a ZIP archive"),
        (safetensors_file("{not JSON}", &[]), "damaged"),
        (
            safetensors_file(r#"{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#, &[7]),
            "not a checkpoint",
        ),
        (safetensors_file(r#"{"__metadata__":{"pulsatrix":"[]"}}"#, &[]), "damaged"),
    ] {
        refused(load_status(&device, &path, &bytes), PX_ERROR_FORMAT, &[word]);
    }
}

#[test]
fn damaged_and_newer_descriptions_are_refused() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model");
    let bytes = saved_bytes(&device, PX_OPTIMIZER_LBFGS, &path);
    ok(load_status(&device, &path, &altered(&bytes, "/seed", json!(5))));
    refused(
        load_status(&device, &path, &altered(&bytes, "/format", json!(3))),
        PX_ERROR_UNSUPPORTED,
        &["format 3"],
    );
    for (pointer, value) in [
        ("/dtype", json!("i32")),
        ("/dtype", json!("f16")),
        ("/nodes", json!([])),
        ("/nodes/0/kind", json!("unheard_of")),
        ("/nodes/0/shape", json!([1, 1, 1, 1, 1, 1, 1, 1, 3])),
        ("/nodes/0/shape", json!([1u64 << 62, 1u64 << 62, 3])),
        ("/nodes/1/name", json!("renamed")),
        ("/nodes/1/shape", json!([1u64 << 40, 3])),
        ("/nodes/3/inputs", json!([3, 1, 2])),
        ("/nodes/3/inputs", json!([])),
        ("/outputs", json!([99])),
        ("/frozen", json!(["absent"])),
        ("/passes", json!(u64::MAX)),
        ("/optimizer/extent", json!(null)),
        ("/optimizer/progress/step_counts/recorded_at", json!(99)),
        (
            "/optimizer/progress/step_counts/spans",
            json!([{"range": {"start": 0, "end": 1 << 20}, "steps": 0, "is_trained": true}]),
        ),
        ("/optimizer/extent/count", json!(1u64 << 50)),
        ("/optimizer/settings/history", json!(0)),
        ("/optimizer/settings/method", json!("adam")),
        ("/optimizer/progress/rows_done", json!(5)),
        ("/optimizer/progress/accumulated", json!(1)),
        ("/optimizer/progress/history/pairs/0/slot", json!(16)),
        ("/optimizer/progress/history/pairs/0/slot", json!(1)),
        ("/optimizer/progress/history/pairs/0/curvature", json!(0)),
    ] {
        let status = load_status(&device, &path, &altered(&bytes, pointer, value.clone()));
        assert_eq!(status, PX_ERROR_FORMAT, "{pointer} = {value}: {}", last_error());
    }
}

#[test]
fn no_flipped_bit_of_the_header_is_an_internal_error() {
    if skips_large() {
        return;
    }
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model");
    let bytes = saved_bytes(&device, PX_OPTIMIZER_LBFGS, &path);
    for at in 0..bytes.len() - header_and_data(&bytes).1.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 3);
        let status = load_status(&device, &path, &flipped);
        assert!(
            [PX_OK, PX_ERROR_FORMAT, PX_ERROR_UNSUPPORTED].contains(&status),
            "byte {at}: {}",
            last_error()
        );
    }
}

#[test]
fn a_failed_save_keeps_the_old_file() {
    let (device, other, folder) = (Device::open(), Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model");
    let old = saved_bytes(&device, PX_OPTIMIZER_ADAM, &path);
    let (model, (_, unrelated)) =
        (Network::varied().build(&device, F32, 0), trained(&device, F32, PX_OPTIMIZER_ADAM));
    refused(
        model.save(Some(&unrelated), &path),
        PX_ERROR_STATE,
        &["does not match this model's parameters"],
    );
    refused(
        model.save(Some(&Optimizer::new(&other, PX_OPTIMIZER_ADAM)), &path),
        PX_ERROR_WRONG_DEVICE,
        &["devices"],
    );
    refused(Model::new(&device, F32, 0).save(None, &path), PX_ERROR_STATE, &["no input"]);
    refused(model.save(None, &path.join("below")), PX_ERROR_IO, &["below"]);
    refused(model.save(None, folder.path()), PX_ERROR_IO, &["not a regular file"]);
    // This one fails last, when its draft is complete.
    refused(model.save(None, &folder.path().join("n".repeat(300))), PX_ERROR_IO, &["too long"]);
    assert!(fs::read(&path).unwrap() == old);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_save_replaces_the_file_behind_a_link_and_keeps_its_mode() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let [path, link, earlier] = ["model", "link", "earlier"].map(|name| folder.path().join(name));
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    fs::hard_link(&path, &earlier).unwrap();
    std::os::unix::fs::symlink(&path, &link).unwrap();
    let bytes = saved_bytes(&device, PX_OPTIMIZER_SGD, &link);
    assert!(link.is_symlink() && fs::read(&path).unwrap() == bytes);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read(&earlier).unwrap(), b"old", "the file was written in place");
}

#[test]
fn a_description_that_lacks_a_field_is_damaged() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model");
    let bytes = saved_bytes(&device, PX_OPTIMIZER_ADAM, &path);
    for field in ["precision", "loss_scale", "loss_settings", "metadata"] {
        let damaged = redescribed(&bytes, |description| {
            description.as_object_mut().unwrap().remove(field).expect(field);
        });
        fs::write(&path, damaged).unwrap();
        let model = &mut std::mem::MaybeUninit::uninit();
        refused(Model::try_load(&device, &path, Some(model), None), PX_ERROR_FORMAT, &[field]);
    }
}
