//! The kernels' source, compiled on first use for the card at hand and the type in use.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::io::Read;
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::arguments::PACK;
use super::cache::Entry;
use super::constants::Constants;
use super::context::Context;
use super::driver::{Attribute, Compiler, Handle, Vendor};
use crate::base::{Context as _, Dtype, ErrorKind, Result};

/// One file of `kernels/`, with the headers that it needs.
pub struct Family {
    pub name: &'static str,
    /// The name of each and its text as gzip, in order.
    pub files: &'static [(&'static str, &'static [u8])],
    /// Each kernel's name, and the size of its arguments.
    pub kernels: &'static [(&'static str, usize)],
    pub variants: &'static [Variant],
    /// The conversions would lengthen every other family's compilation.
    pub takes_f8: bool,
    /// Whether each kernel is compiled alone, with [`Constants`].
    pub is_streaming: bool,
}

/// What a family is compiled for. Each is a program of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct Variant {
    /// The type to compute in, or a half type for tensor cores.
    pub dtype: Dtype,
    /// The channels of an attention head that a block keeps in registers.
    pub head: Option<usize>,
}

impl Variant {
    pub const fn of(dtype: Dtype) -> Self {
        Self { dtype, head: None }
    }

    pub const fn with_head(dtype: Dtype, channels: usize) -> Self {
        Self { dtype, head: Some(channels) }
    }

    pub fn suits(self, target: &Target) -> bool {
        self.dtype == self.dtype.computed() || target.is_nvidia_from((8, 0))
    }
}

pub const SINGLE: &[Variant] = NUMBERS.split_at(1).0;
pub const FLOATS: &[Variant] = NUMBERS.split_at(2).0;
pub const NUMBERS: &[Variant] = &[
    Variant::of(Dtype::F32),
    Variant::of(Dtype::F64),
    Variant::of(Dtype::I32),
    Variant::of(Dtype::I64),
    Variant::of(Dtype::U64),
];

/// Declares `FAMILY`. The sizes go to the compiler, which checks them against the kernels' structs.
macro_rules! family {
    (@files $($file:expr),+) => {
        &[$(($file, include_bytes!(concat!(env!("OUT_DIR"), "/", $file)))),+]
    };
    ($name:literal, variants: $variants:expr, $(f8: $f8:literal,)? $(streaming: $streaming:literal,)? headers: [$($header:literal),*], $($arguments:ty: $($kernel:ident)+),+ $(,)?) => {
        pub const FAMILY: $crate::gpu::programs::Family = $crate::gpu::programs::Family {
            name: $name,
            files: $crate::gpu::programs::family!(@files "prelude.cuh", "dtypes.cuh", "strips.cuh", "groups.cuh", $($header,)* concat!($name, ".cu")),
            kernels: &[$($((stringify!($kernel), size_of::<$arguments>())),+),+],
            variants: $variants,
            takes_f8: false $(|| $f8)?,
            is_streaming: false $(|| $streaming)?,
        };
    };
}
pub(super) use family;

pub struct Target {
    pub vendor: Vendor,
    pub capability: (u32, u32),
    pub warp: u32,
    /// Whether a kernel may start before the one before it has ended. See `kernels/prelude.cuh`.
    pub overlaps: bool,
    pub option: Option<String>,
}

impl Target {
    pub fn is_nvidia_from(&self, capability: (u32, u32)) -> bool {
        self.vendor == Vendor::Nvidia && self.capability >= capability
    }
}

impl Family {
    /// The source and the options: of all kernels, or of one that is specialized.
    pub fn program(
        &self,
        target: &Target,
        variant: Variant,
        only: Option<&(&str, Constants)>,
    ) -> (String, Vec<String>) {
        assert!(self.variants.contains(&variant) && variant.suits(target));
        let definitions = only.map_or(String::new(), |(kernel, constants)| {
            let number = self.kernels.iter().position(|(name, _)| name == kernel);
            constants.definitions(number.expect("the kernel is of this family"))
        });
        let source = self.files.iter().fold(definitions, |mut source, &(name, packed)| {
            source += &format!("#line 1 \"kernels/{name}\"\n");
            MultiGzDecoder::new(packed).read_to_string(&mut source).expect("the build packed it");
            source
        });
        let dtype = variant.dtype.computed();
        let mut options = vec![
            "-std=c++17".to_owned(),
            format!("-DPX_T={dtype}"),
            format!("-DPX_FLOAT={}", u8::from(dtype.is_float())),
            format!("-DPX_WARP={}", target.warp),
            format!("-DPX_HIP={}", u8::from(target.vendor == Vendor::Amd)),
            format!("-DPX_PACK={}", only.map_or(PACK, |(_, constants)| constants.pack)),
            format!("-DPX_STREAMING={}", u8::from(self.is_streaming)),
            format!("-DPX_OVERLAPS={}", u8::from(target.overlaps)),
            format!("-DPX_F8={}", u8::from(self.takes_f8)),
            format!("-DPX_TENSOR={}", u8::from(variant.dtype != dtype)),
            format!("-DPX_BF16={}", u8::from(variant.dtype == Dtype::Bf16)),
        ];
        options.extend(variant.head.map(|channels| format!("-DPX_HEAD={channels}")));
        for (number, (name, bytes)) in self.kernels.iter().enumerate() {
            options.push(format!("-DPX_BYTES_{name}={bytes}"));
            options.push(format!("-DPX_NUMBER_{name}={number}"));
        }
        if self.is_streaming {
            // Where the compiler contracts is its own choice, and could differ between two forms of
            // a kernel. Bits would then depend on an operand's address.
            let is_nvidia = target.vendor == Vendor::Nvidia;
            options.push(if is_nvidia { "--fmad=false" } else { "-ffp-contract=off" }.to_owned());
        }
        if target.vendor == Vendor::Nvidia {
            // Otherwise NVRTC 12.4 takes a generic lambda in a kernel for a host function.
            options.push("-default-device".to_owned());
        }
        options.extend(target.option.clone());
        (source, options)
    }
}

pub fn compile(compiler: &dyn Compiler, source: &str, options: &[String]) -> Result<Vec<u8>> {
    let terminated = |text: &str| CString::new(text).expect("sources and options hold no NUL");
    let options: Vec<_> = options.iter().map(|option| terminated(option)).collect();
    compiler.compile(
        &terminated(source),
        &options.iter().map(CString::as_c_str).collect::<Vec<&CStr>>(),
    )
}

pub struct Programs {
    context: Arc<Context>,
    compiler: &'static dyn Compiler,
    pub target: Target,
    pub multiprocessors: usize,
    /// Whether `PULSATRIX_EXPERIMENTAL_KERNELS` allows what has only run under emulation, and could fail
    /// in ways that the emulator cannot show.
    pub is_experimental: bool,
    /// Whether `PULSATRIX_GENERAL_KERNELS` asks for few programs rather than fast ones.
    is_general: bool,
    /// All that an image depends on besides its source and options.
    identity: String,
    /// With its image, which a driver may go on reading.
    modules: HashMap<Program, (Handle, Vec<u8>)>,
    functions: HashMap<(Program, &'static str), Handle>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Program {
    family: &'static str,
    variant: Variant,
    /// The one kernel of a streaming family.
    only: Option<(&'static str, Constants)>,
}

impl Programs {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (vendor, index) = (context.vendor, context.index);
        let (driver, compiler) = (vendor.driver()?, vendor.compiler()?);
        let capability = (
            driver.attribute(index, Attribute::Major)?,
            driver.attribute(index, Attribute::Minor)?,
        );
        let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| value == "1");
        let is_experimental = is_set("PULSATRIX_EXPERIMENTAL_KERNELS");
        // Graphs have edges for an early start since CUDA 12.3.
        let can_overlap =
            vendor == Vendor::Nvidia && capability >= (9, 0) && driver.versions()?.0 >= 12030;
        let target = Target {
            overlaps: can_overlap && is_experimental,
            vendor,
            capability,
            warp: driver.attribute(index, Attribute::WarpWidth)?,
            option: context.with(|_| compiler.target_option(capability))?,
        };
        let identity = format!(
            "{} {capability:?} {:?} {:?}",
            driver.name(index)?,
            compiler.version()?,
            driver.versions()?
        );
        Ok(Self {
            context,
            compiler,
            multiprocessors: driver.attribute(index, Attribute::Multiprocessors)? as usize,
            is_experimental,
            target,
            is_general: is_set("PULSATRIX_GENERAL_KERNELS"),
            identity,
            modules: HashMap::new(),
            functions: HashMap::new(),
        })
    }

    pub fn function(
        &mut self,
        family: &Family,
        kernel: &'static str,
        variant: Variant,
        constants: Option<Constants>,
    ) -> Result<Handle> {
        assert!(family.is_streaming == constants.is_some());
        let only = constants.map(|own| (kernel, if self.is_general { own.general() } else { own }));
        let key = (Program { family: family.name, variant, only }, kernel);
        if let Some(&function) = self.functions.get(&key) {
            return Ok(function);
        }
        let program = &key.0;
        if !self.modules.contains_key(program) {
            let module = self
                .load(family, program)
                .within(format_args!("the {} kernels for {}", family.name, variant.dtype))?;
            self.modules.insert(program.clone(), module);
        }
        let (module, name) = (self.modules[program].0, CString::new(kernel).unwrap_or_default());
        let function = self.context.with(|driver| driver.function(module, &name))?;
        self.functions.insert(key, function);
        Ok(function)
    }

    fn load(&self, family: &Family, program: &Program) -> Result<(Handle, Vec<u8>)> {
        let (source, options) =
            family.program(&self.target, program.variant, program.only.as_ref());
        let entry = Entry::new(&[&self.identity, &options.join(" "), &source]);
        self.context.with(|driver| {
            match entry.read().map(|image| driver.load_module(&image).map(|module| (module, image)))
            {
                // An image that the driver refuses is built anew, like one that is damaged.
                Some(Err(error)) if error.kind() == ErrorKind::Backend => {}
                Some(loaded) => return loaded,
                None => {}
            }
            let image = compile(self.compiler, &source, &options)?;
            let module = driver.load_module(&image)?;
            entry.write(&image);
            Ok((module, image))
        })
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        self.modules
            .values()
            .for_each(|&(module, _)| self.context.clean_up(|driver| driver.unload_module(module)));
    }
}
