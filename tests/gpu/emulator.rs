//! Gives each test an emulator to itself: counters, faults and loaded libraries are all per process.

use std::ffi::{CStr, OsStr, c_char, c_long};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::vendor::{CUDA, HIP, Vendor};

/// Set only in a test's own process, to the one folder in which that looks for GPU libraries.
const FOLDER_VARIABLE: &str = "PULSATRIX_TEST_STAND_INS";
const EMULATOR: &str = "libemulator.so";

/// Runs the calling test again in a process that has one vendor's libraries. Whatever the test
/// does there, the library must print nothing.
pub fn run_alone(vendor: &Vendor, test: fn(&Vendor)) {
    if env::var_os(FOLDER_VARIABLE).is_some() {
        vendor.libraries().into_iter().for_each(install);
        let kernels = emulator_path().with_file_name("rocblas");
        std::os::unix::fs::symlink(kernels, own_folder().join("rocblas")).unwrap();
        println!("begin");
        test(vendor);
        println!("end");
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(emulator_path(), folder.path().join(EMULATOR)).unwrap();
    // An empty file ends the loader's search, and so hides a real library of that name.
    for library in [CUDA.libraries(), HIP.libraries()].concat() {
        for version in (0..16).map(|major| format!(".{major}")).chain([String::new()]) {
            fs::write(folder.path().join(format!("{library}{version}")), "").unwrap();
        }
    }
    fs::write(folder.path().join("libcudnn_graph.so.9"), "").unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()])
        .envs([FOLDER_VARIABLE, "LD_LIBRARY_PATH", "ROCM_PATH"].map(|name| (name, folder.path())))
        .output()
        .unwrap();
    let [printed, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{}\n{errors}", output.status);
    assert!(printed.contains("begin\nend\n") && errors.is_empty(), "it printed {printed}{errors}");
}

/// Goes with the test's process.
pub fn own_folder() -> PathBuf {
    env::var_os(FOLDER_VARIABLE).expect("the test runs alone").into()
}

pub fn install(library: &str) {
    install_from(library, EMULATOR);
}

/// The source is one of the libraries that the emulator's Makefile builds.
pub fn install_from(library: &str, source: &str) {
    let (source, place) = (emulator_path().with_file_name(source), own_folder().join(library));
    fs::remove_file(&place).unwrap();
    std::os::unix::fs::symlink(source, place).unwrap();
}

/// Must come before the first call that loads it.
pub fn uninstall(library: &str) {
    // Renamed into place, since writing through a link would empty the emulator itself.
    let empty = tempfile::NamedTempFile::new_in(own_folder()).unwrap();
    empty.persist(own_folder().join(library)).unwrap();
}

pub fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: the process runs one test, which calls this while no other thread is at work.
    unsafe { env::set_var(name, value) };
}

/// One of those in `machine.h`, or "" for none.
pub fn inject(fault: &str) {
    set_variable("EMULATOR_FAULT", fault);
}

pub fn symbol(name: &CStr) -> *mut libc::c_void {
    // SAFETY: both take terminated strings, and the emulator stays loaded.
    unsafe {
        let library = libc::dlopen(c"libemulator.so".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "{EMULATOR} is not on LD_LIBRARY_PATH");
        let address = libc::dlsym(library, name.as_ptr());
        assert!(!address.is_null(), "the emulator lacks {name:?}");
        address
    }
}

fn emulator_path() -> PathBuf {
    // SAFETY: the struct holds pointers, which may be NULL, and gets a terminated name.
    let path = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        assert_ne!(libc::dladdr(symbol(c"emulator_counter"), &mut found), 0);
        CStr::from_ptr(found.dli_fname)
    };
    fs::canonicalize(path.to_str().unwrap()).unwrap()
}

pub fn counter(name: &CStr) -> c_long {
    type Counter = unsafe extern "C" fn(*const c_char) -> c_long;
    // SAFETY: that is its type in `machine.cpp`.
    unsafe {
        std::mem::transmute::<*mut libc::c_void, Counter>(symbol(c"emulator_counter"))(
            name.as_ptr(),
        )
    }
}

/// By how much `work` raises each counter.
pub fn counted<const N: usize>(names: [&CStr; N], work: impl FnOnce()) -> [c_long; N] {
    let before = names.map(counter);
    work();
    std::array::from_fn(|index| counter(names[index]) - before[index])
}
