//! The kernels' source, compiled on first use for the card at hand and the type in use.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::Arc;

use super::cache::Entry;
use super::context::Context;
use super::driver::{Attribute, Compiler, Handle, Vendor};
use crate::base::{Context as _, Dtype, ErrorKind, Result};

/// One file of `kernels/`, with the headers that it needs.
pub struct Family {
    pub name: &'static str,
    /// Each file's name and text, in order.
    pub files: &'static [(&'static str, &'static str)],
    /// Each kernel's name, and the size of its arguments.
    pub kernels: &'static [(&'static str, usize)],
    pub takes_integers: bool,
}

/// Declares `FAMILY`. The sizes go to the compiler, which checks them against the kernels' structs.
macro_rules! family {
    ($name:literal, integers: $integers:literal, headers: [$($header:literal),*], $($arguments:ty: $($kernel:ident)+),+ $(,)?) => {
        pub const FAMILY: $crate::gpu::programs::Family = $crate::gpu::programs::Family {
            name: $name,
            files: &[
                ("prelude.cuh", include_str!("../../kernels/prelude.cuh")),
                $(($header, include_str!(concat!("../../kernels/", $header))),)*
                (concat!($name, ".cu"), include_str!(concat!("../../kernels/", $name, ".cu"))),
            ],
            kernels: &[$($((stringify!($kernel), size_of::<$arguments>())),+),+],
            takes_integers: $integers,
        };
    };
}
pub(super) use family;

pub struct Target {
    pub vendor: Vendor,
    pub warp: u32,
    pub option: Option<String>,
}

impl Family {
    /// The source and the options for the type in which the kernels compute.
    pub fn program(&self, target: &Target, dtype: Dtype) -> (String, Vec<String>) {
        assert!(dtype.is_float() || self.takes_integers);
        let source = self.files.iter().fold(String::new(), |source, (name, text)| {
            source + &format!("#line 1 \"kernels/{name}\"\n{text}")
        });
        let mut options = vec![
            "-std=c++17".to_owned(),
            format!("-DPX_T={dtype}"),
            format!("-DPX_FLOAT={}", u8::from(dtype.is_float())),
            format!("-DPX_WARP={}", target.warp),
            format!("-DPX_HIP={}", u8::from(target.vendor == Vendor::Amd)),
        ];
        options
            .extend(self.kernels.iter().map(|(name, bytes)| format!("-DPX_BYTES_{name}={bytes}")));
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
    target: Target,
    /// All that an image depends on besides its source and options.
    identity: String,
    /// With its image, which a driver may go on reading.
    modules: HashMap<(&'static str, Dtype), (Handle, Vec<u8>)>,
    functions: HashMap<(&'static str, Dtype), Handle>,
}

impl Programs {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (vendor, index) = (context.vendor, context.index);
        let (driver, compiler) = (vendor.driver()?, vendor.compiler()?);
        let capability = (
            driver.attribute(index, Attribute::Major)?,
            driver.attribute(index, Attribute::Minor)?,
        );
        let target = Target {
            vendor,
            warp: driver.attribute(index, Attribute::WarpWidth)?,
            option: compiler.target_option(capability)?,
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
            target,
            identity,
            modules: HashMap::new(),
            functions: HashMap::new(),
        })
    }

    pub fn function(
        &mut self,
        family: &Family,
        kernel: &'static str,
        dtype: Dtype,
    ) -> Result<Handle> {
        if let Some(&function) = self.functions.get(&(kernel, dtype)) {
            return Ok(function);
        }
        if !self.modules.contains_key(&(family.name, dtype)) {
            let module = self
                .load(family, dtype)
                .within(format_args!("the {} kernels for {dtype}", family.name))?;
            self.modules.insert((family.name, dtype), module);
        }
        let (module, name) =
            (self.modules[&(family.name, dtype)].0, CString::new(kernel).unwrap_or_default());
        let function = self.context.with(|driver| driver.function(module, &name))?;
        self.functions.insert((kernel, dtype), function);
        Ok(function)
    }

    fn load(&self, family: &Family, dtype: Dtype) -> Result<(Handle, Vec<u8>)> {
        let (source, options) = family.program(&self.target, dtype);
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
