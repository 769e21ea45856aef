//! No Metal compiler exists outside Apple's systems, so this goes as far as the translation.

use naga::back::msl;
use naga::front::wgsl;
use naga::valid::{Capabilities, ValidationFlags, Validator};

#[test]
fn every_shader_translates_to_msl() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/core/kernels")).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let mut kernels = 0;
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "wgsl")) {
        let module = wgsl::parse_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
        let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
            .validate(&module)
            .unwrap();
        let options = msl::Options {
            lang_version: (2, 0),
            fake_missing_bindings: true,
            ..Default::default()
        };
        let (text, outcome) =
            msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        for name in outcome.entry_point_names {
            assert!(text.contains(&format!("kernel void {}(", name.unwrap())), "{path:?}");
            kernels += 1;
        }
    }
    assert_eq!(kernels, 6);
}
