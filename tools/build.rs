use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

fn main() {
    println!("cargo::rerun-if-changed=tools/build.rs");
    match env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => {}
        // Otherwise programs would look for the library in this build folder.
        Ok("macos") => {
            return println!(
                "cargo::rustc-cdylib-link-arg=-Wl,-install_name,@rpath/libpulsatrix.dylib"
            );
        }
        _ => return,
    }
    // Workers and fork handlers point into the library, so `dlclose` must not unmap it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    #[cfg(unix)]
    name_library();

    // Generic code leaves many identical functions. GNU ld cannot fold them.
    let fold = "-Wl,--icf=all";
    if linker_takes(fold).is_some_and(|takes| takes) {
        println!("cargo::rustc-cdylib-link-arg={fold}");
    }
    if packs_relocations() {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,pack-relative-relocs");
    }
}

/// That saves 6% of the file, but the library then needs glibc 2.36, as this system has.
fn packs_relocations() -> bool {
    println!("cargo::rerun-if-env-changed=PULSATRIX_OLD_GLIBC");
    let version = || {
        let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
        let minor = String::from_utf8(answer).ok()?.trim().strip_prefix("glibc 2.")?.to_owned();
        minor.split('.').next()?.parse::<u32>().ok()
    };
    env::var_os("PULSATRIX_OLD_GLIBC").is_none()
        && env::var_os("HOST") == env::var_os("TARGET")
        && version().is_some_and(|minor| minor >= 36)
}

/// Programs look for the library by its soname, which cargo makes no file for.
#[cfg(unix)]
fn name_library() {
    let soname = concat!("libpulsatrix.so.", env!("CARGO_PKG_VERSION_MAJOR"));
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    let scratch = std::path::PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(profile) = scratch.ancestors().nth(3) {
        // It may be there already, and an installation does not need it.
        let _ = std::os::unix::fs::symlink("libpulsatrix.so", profile.join(soname));
    }
}

/// Links an empty library as cargo will link this one.
fn linker_takes(argument: &str) -> Option<bool> {
    let mut rustc = Command::new(env::var_os("RUSTC")?);
    rustc.args(["-", "--crate-type=cdylib", "--target", &env::var("TARGET").ok()?]);
    rustc.arg("-o").arg(Path::new(&env::var_os("OUT_DIR")?).join("probe.so"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    rustc.args(flags.split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.arg(format!("-Clink-arg={argument}")).stdin(Stdio::null()).stderr(Stdio::null());
    Some(rustc.status().ok()?.success())
}
