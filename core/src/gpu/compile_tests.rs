//! Every kernel through the vendors' real compilers, which need no GPU. Each test is run by name,
//! with its compiler where the loader finds it.

use std::time::Instant;

use super::driver::Vendor;
use super::programs::{Family, Target, compile};

const FAMILIES: &[Family] = &[
    super::attention::decode::FAMILY,
    super::attention::portable::FAMILY,
    super::attention::portable_backward::FAMILY,
    super::attention::tensor::FAMILY,
    super::attention::tensor_backward::FAMILY,
    super::attention::weights::FAMILY,
    super::chain::FAMILY,
    super::channel_norm::FAMILY,
    super::conv::columns::FAMILY,
    super::conv::correlate::FAMILY,
    super::conv::weight::FAMILY,
    super::elementwise::FAMILY,
    super::epilogue::FAMILY,
    super::few_rows::FAMILY,
    super::field::FAMILY,
    super::gate::FAMILY,
    super::index::FAMILY,
    super::logic::FAMILY,
    super::loss::FAMILY,
    super::matmul::FAMILY,
    super::norm::FAMILY,
    super::pixel_sums::FAMILY,
    super::polyak::FAMILY,
    super::pool::FAMILY,
    super::quantized::FAMILY,
    super::random::FAMILY,
    super::recurrent::FAMILY,
    super::reduce::FAMILY,
    super::relevance::FAMILY,
    super::resample::FAMILY,
    super::retention::FAMILY,
    super::rl::FAMILY,
    super::rope::FAMILY,
    super::scan::conv::FAMILY,
    super::scan::mamba::FAMILY,
    super::scan::rwkv::FAMILY,
    super::scatter::FAMILY,
    super::select::FAMILY,
    super::small_product::FAMILY,
    super::softmax::FAMILY,
    super::sort::FAMILY,
    super::step::FAMILY,
    super::update::FAMILY,
    super::upload::FAMILY,
];

const HOPPER_FAMILIES: &[Family] =
    &[super::attention::hopper::FAMILY, super::attention::hopper_backward::FAMILY];

/// All variants for all targets take a quarter of an hour. So unless `PULSATRIX_TEST_VARIANTS` is
/// `all`, a vendor's targets take the families by turns, each in its first variant. With
/// `--nocapture` it shows how long each program takes.
fn compile_all(target: &Target, (turn, turns): (usize, usize)) {
    let takes_all = std::env::var("PULSATRIX_TEST_VARIANTS").is_ok_and(|value| value == "all");
    let (turn, turns, variants) = if takes_all { (0, 1, usize::MAX) } else { (turn, turns, 1) };
    let compiler = target.vendor.compiler().unwrap();
    let particular = if super::attention::has_wgmma(target) { HOPPER_FAMILIES } else { &[] };
    for family in FAMILIES.iter().skip(turn).step_by(turns).chain(particular) {
        for &variant in
            family.variants.iter().filter(|variant| variant.suits(target)).take(variants)
        {
            let (source, options) = family.program(target, variant, None);
            let (name, start) = (format!("{} for {variant:?}", family.name), Instant::now());
            let image = compile(compiler, &source, &options)
                .unwrap_or_else(|error| panic!("{name}: {error}"));
            println!("{name}: {:.1?}", start.elapsed());
            let holds =
                |kernel: &str| image.windows(kernel.len()).any(|at| at == kernel.as_bytes());
            assert!(family.kernels.iter().any(|(kernel, _)| holds(kernel)), "{name} has no kernel");
        }
    }
}

macro_rules! targets {
    ($($name:ident: $vendor:ident $turn:literal of $turns:literal, $capability:expr, $warp:literal, $option:literal;)+) => {$(
        #[test]
        #[ignore = "needs the vendor's compiler: `make test-kernels`"]
        fn $name() {
            let (vendor, option) = (Vendor::$vendor, Some($option.to_owned()));
            compile_all(&Target { vendor, capability: $capability, warp: $warp, overlaps: vendor == Vendor::Nvidia && $capability >= (9, 0), option }, ($turn - 1, $turns));
        }
    )+};
}

targets! {
    nvidia_sm_80: Nvidia 1 of 2, (8, 0), 32, "--gpu-architecture=sm_80";
    nvidia_sm_90: Nvidia 2 of 2, (9, 0), 32, "--gpu-architecture=sm_90a";
    amd_gfx90a: Amd 1 of 3, (9, 0), 64, "--offload-arch=gfx90a";
    amd_gfx942: Amd 2 of 3, (9, 4), 64, "--offload-arch=gfx942";
    amd_gfx1100: Amd 3 of 3, (11, 0), 32, "--offload-arch=gfx1100";
}

#[test]
#[ignore = "checks nothing more, and writes what `make kernel-resources` reads"]
fn write_images_for_sm_90() {
    let option = Some("--gpu-architecture=sm_90a".to_owned());
    let target =
        Target { vendor: Vendor::Nvidia, capability: (9, 0), warp: 32, overlaps: true, option };
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/images");
    std::fs::create_dir_all(&folder).unwrap();
    for family in FAMILIES.iter().chain(HOPPER_FAMILIES).filter(|family| !family.is_streaming) {
        let (source, options) = family.program(&target, family.variants[0], None);
        let image = compile(target.vendor.compiler().unwrap(), &source, &options).unwrap();
        std::fs::write(folder.join(format!("{}.cubin", family.name)), image).unwrap();
    }
}

#[test]
fn every_kernel_file_belongs_to_a_family() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
        let name = entry.unwrap().file_name();
        let families = FAMILIES.iter().chain(HOPPER_FAMILIES);
        assert!(
            name.to_string_lossy().ends_with(".wgsl")
                || families.flat_map(|family| family.files).any(|(file, _)| name == *file),
            "{name:?} is never compiled"
        );
    }
}
