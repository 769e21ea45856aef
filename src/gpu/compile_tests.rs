//! Every kernel, for every type, through the vendors' real compilers, which need no GPU. Each test
//! is run by name, with its compiler where the loader finds it.

use super::driver::Vendor;
use super::programs::{Family, Target, compile};
use crate::base::Dtype;

const FAMILIES: [Family; 9] = [
    super::elementwise::FAMILY,
    super::index::FAMILY,
    super::loss::FAMILY,
    super::matmul::FAMILY,
    super::norm::FAMILY,
    super::random::FAMILY,
    super::reduce::FAMILY,
    super::softmax::FAMILY,
    super::update::FAMILY,
];

fn compile_all(vendor: Vendor, warp: u32, option: &str) {
    let (compiler, target) =
        (vendor.compiler().unwrap(), Target { vendor, warp, option: Some(option.to_owned()) });
    for family in &FAMILIES {
        let dtypes = [Dtype::F32, Dtype::F64, Dtype::I32, Dtype::I64, Dtype::U64];
        for dtype in dtypes.into_iter().filter(|dtype| dtype.is_float() || family.takes_integers) {
            let (source, options) = family.program(&target, dtype);
            let image = compile(compiler, &source, &options)
                .unwrap_or_else(|error| panic!("{} for {dtype}: {error}", family.name));
            let (kernel, _) = family.kernels[0];
            assert!(
                image.windows(kernel.len()).any(|name| name == kernel.as_bytes()),
                "{kernel} is not in the image"
            );
        }
    }
}

macro_rules! targets {
    ($($name:ident: $vendor:ident, $warp:literal, $option:literal;)+) => {$(
        #[test]
        #[ignore = "needs the vendor's compiler: `make test-kernels`"]
        fn $name() {
            compile_all(Vendor::$vendor, $warp, $option);
        }
    )+};
}

targets! {
    nvidia_sm_80: Nvidia, 32, "--gpu-architecture=sm_80";
    nvidia_sm_90: Nvidia, 32, "--gpu-architecture=sm_90";
    amd_gfx90a: Amd, 64, "--offload-arch=gfx90a";
    amd_gfx942: Amd, 64, "--offload-arch=gfx942";
    amd_gfx1100: Amd, 32, "--offload-arch=gfx1100";
}

#[test]
fn every_kernel_file_belongs_to_a_family() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
        let name = entry.unwrap().file_name();
        assert!(
            FAMILIES.iter().flat_map(|family| family.files).any(|(file, _)| name == *file),
            "{name:?} is never compiled"
        );
    }
}
