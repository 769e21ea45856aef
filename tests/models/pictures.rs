use std::fs;

use crate::prelude::*;

fn load_picture(
    device: &Device,
    folder: &std::path::Path,
    bytes: &[u8],
    out: Out<px_tensor>,
) -> px_status {
    let path = folder.join("picture");
    fs::write(&path, bytes).unwrap();
    // SAFETY: a string.
    unsafe { px_picture_load(device.handle, c_path(&path).as_ptr(), out) }
}

#[test]
fn a_png_loads_unless_it_is_truncated_or_foreign() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let load = |bytes: &[u8], out: Out<px_tensor>| load_picture(&device, folder.path(), bytes, out);
    for (colour, samples, expected) in [
        (png::ColorType::Grayscale, 1, [1, 1, 1, 2, 2, 2]),
        (png::ColorType::GrayscaleAlpha, 2, [1, 1, 1, 3, 3, 3]),
        (png::ColorType::Rgb, 3, [1, 2, 3, 4, 5, 6]),
        (png::ColorType::Rgba, 4, [1, 2, 3, 5, 6, 7]),
    ] {
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, 2, 1);
        encoder.set_color(colour);
        encoder.write_header().unwrap().write_image_data(&Vec::from_iter(1..=2 * samples)).unwrap();
        let picture = produced(|out| load(&file, out));
        assert_eq!(shape_of(&picture), [1, 2, 3]);
        assert_eq!(read_reals(&picture), expected.map(f64::from));
        ok(px_buffer_free(picture.buffer));
        refused(
            load(&file[..44], Some(&mut MaybeUninit::uninit())),
            PX_ERROR_FORMAT,
            &["44 bytes", "truncated"],
        );
    }
    refused(
        load(b"GIF89a", Some(&mut MaybeUninit::uninit())),
        PX_ERROR_FORMAT,
        &["a GIF picture, expected a PNG, JPEG, WebP or BMP"],
    );
}

#[test]
fn a_resnet_from_scratch_is_saved_and_gets_a_new_head() {
    if !is_cpu() || skips_large() {
        return note_skipped("a ResNet, which is for the CPU");
    }
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let config = r#"{"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {"input_size": [3, 8, 8]}}"#;
    fs::write(folder.path().join("config.json"), config).unwrap();
    let model = Model::pretrained(&device, folder.path(), loading(PX_PRETRAINED_FROM_SCRATCH));
    ok(model.save_pretrained(folder.path()));
    let load = |classes| {
        Model::pretrained(
            &device,
            folder.path(),
            px_pretrained_options { seed: 1, classes, ..loading(0) },
        )
    };
    // Not the size that the config gives.
    let images = [device.random(F32, &[1, 3, 11, 9], Packed)];
    assert_eq!(load(0).predict(&device, &images), model.predict(&device, &images));
    let tuned = load(5);
    assert_eq!(tuned.predict(&device, &images).len(), 5);
    assert_eq!(
        read_reals(&tuned.parameter(c"conv1.weight")),
        read_reals(&model.parameter(c"conv1.weight"))
    );
}

#[test]
fn a_jpeg_loads_unless_it_is_truncated_or_too_large() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let load = |bytes: &[u8], out: Out<px_tensor>| load_picture(&device, folder.path(), bytes, out);
    let mut file = fs::read("tests/data/orange.jpg").unwrap();
    let picture = produced(|out| load(&file, out));
    assert_eq!(shape_of(&picture), [24, 40, 3]);
    // Luma and chroma are each rounded to a byte on the way.
    let colours = [200.0, 100.0, 50.0].into_iter().cycle();
    assert!(
        read_reals(&picture)
            .into_iter()
            .zip(colours)
            .all(|(found, colour)| (found - colour).abs() <= 2.0)
    );
    ok(px_buffer_free(picture.buffer));

    let unused = &mut MaybeUninit::uninit();
    refused(load(&file[..300], Some(unused)), PX_ERROR_FORMAT, &["300 bytes", "truncated"]);
    let frame = file.windows(2).position(|marker| marker == [0xFF, 0xC0]).unwrap();
    file[frame + 5..][..4].copy_from_slice(&[0x27, 0x10, 0x4E, 0x20]);
    refused(load(&file, Some(unused)), PX_ERROR_UNSUPPORTED, &["20000 x 10000"]);
}

#[test]
fn a_picture_is_prepared_as_the_config_says() {
    if !is_cpu() || skips_large() {
        return note_skipped("a ResNet, which is for the CPU");
    }
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    let options =
        r#""input_size": [3, 2, 2], "crop_pct": 0.5, "mean": [0, 0.2, 1], "std": [1, 2, 0.5]"#;
    let config = format!(r#"{{"architecture": "resnet18", "pretrained_cfg": {{{options}}}}}"#);
    fs::write(folder.path().join("config.json"), config).unwrap();
    let model = Model::pretrained(&device, folder.path(), loading(PX_PRETRAINED_FROM_SCRATCH));

    // The short side has the resized length already, so the centre is cut out as it is.
    let (picture, out) =
        (device.random(U8, &[4, 6, 3], Packed), device.poisoned(F32, &[3, 2, 2], Packed));
    ok(px_model_prepare_picture(model.0, picture.arg(), out.arg()));
    let bytes = picture.reals();
    let expected = Vec::from_iter((0..12).map(|index| {
        let (channel, row, col) = (index / 4, 1 + index / 2 % 2, 2 + index % 2);
        (bytes[(row * 6 + col) * 3 + channel] / 255.0 - [0.0, 0.2, 1.0][channel])
            / [1.0, 2.0, 0.5][channel]
    }));
    expect_close("the input", &out.reals(), &expected, 1e-6);
    refused(
        px_model_prepare_picture(model.0, out.arg(), out.arg()),
        PX_ERROR_SHAPE,
        &["[3, 2, 2]"],
    );
}

#[test]
fn options_of_timm_that_are_not_implemented_are_refused() {
    let (device, folder) = (Device::open(), tempfile::tempdir().unwrap());
    for (options, named) in [
        (r#""seresnet50""#, "seresnet50"),
        (r#""resnet18", "global_pool": "max""#, "global_pool"),
        (r#""resnet18", "model_args": {"aa_layer": "blur"}"#, "model_args.aa_layer"),
    ] {
        fs::write(folder.path().join("config.json"), format!(r#"{{"architecture": {options}}}"#))
            .unwrap();
        let (path, out) = (c_path(folder.path()), &mut MaybeUninit::uninit());
        // SAFETY: a string, and no options.
        let status = unsafe {
            px_model_load_pretrained(device.handle, path.as_ptr(), std::ptr::null(), Some(out))
        };
        refused(status, PX_ERROR_UNSUPPORTED, &[named]);
    }
}
