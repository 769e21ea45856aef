//! What the library does to, and tolerates from, the process that hosts it.

use std::sync::Mutex;
use std::time::Duration;

use crate::prelude::*;

fn text(pointer: *const c_char) -> String {
    // SAFETY: the library gives terminated strings.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

#[test]
fn version_and_status_names() {
    assert_eq!(text(px_version()), env!("CARGO_PKG_VERSION"));
    let declared = include_str!("../../include/pulsatrix.h")
        .lines()
        .filter_map(|line| line.strip_prefix("#define ")?.split_once(' '));
    let statuses: Vec<_> = declared
        .filter(|(name, _)| name.starts_with("PX_ERROR_") || ["PX_OK", "PX_STOP"].contains(name))
        .collect();
    assert!(statuses.len() > 20);
    statuses
        .into_iter()
        .for_each(|(name, value)| assert_eq!(text(px_status_name(value.parse().unwrap())), name));
    [-2, 1000, i32::MIN]
        .into_iter()
        .for_each(|status| assert_eq!(text(px_status_name(status)), "unknown status"));
}

#[test]
fn each_thread_has_its_own_last_error() {
    refused(px_op_count(None), PX_ERROR_ARGUMENT, &["px_op_count"]);
    let message = last_error();
    let other = std::thread::spawn(|| {
        assert_eq!(last_error(), "");
        refused(px_device_synchronize(null_mut()), PX_ERROR_ARGUMENT, &["px_device_synchronize"]);
    });
    other.join().unwrap();
    expect_working(&Device::open());
    assert_eq!(last_error(), message);
}

#[test]
fn a_long_message_is_cut_between_characters() {
    for prefix in ["", "x"] {
        let name = std::ffi::CString::new(prefix.to_owned() + &"é".repeat(2000)).unwrap();
        refused(open_status(&name, &default_options()), PX_ERROR_ARGUMENT, &["éé"]);
    }
}

#[test]
fn notes_go_to_the_log_callback_until_it_is_removed() {
    static NOTES: Mutex<Vec<(px_log_level, String)>> = Mutex::new(Vec::new());
    unsafe extern "C" fn record(notes: *mut c_void, level: px_log_level, message: *const c_char) {
        assert_eq!(notes, user(&NOTES));
        NOTES.lock().unwrap().push((level, text(message)));
    }
    // Other tests open devices meanwhile, but none with this many threads.
    let notes_after_opening = || {
        ok(open_status(c"cpu", &px_device_options { threads: 13, ..default_options() }));
        NOTES
            .lock()
            .unwrap()
            .iter()
            .filter(|(level, note)| *level == PX_LOG_INFO && note.contains("13 threads"))
            .count()
    };
    // SAFETY: the callback and its argument are static.
    ok(unsafe { px_set_log_callback(Some(record), user(&NOTES)) });
    assert_eq!(notes_after_opening(), 1);
    // SAFETY: NULL is allowed.
    ok(unsafe { px_set_log_callback(None, null_mut()) });
    assert_eq!(notes_after_opening(), 1);
}

#[test]
fn threads_take_turns_on_one_device() {
    let (device, other) = (Device::at(PX_SIMD_AUTO, 3), Device::open());
    let count = if skips_large() { 100 } else { 70_000 };
    let shared = [&device, &other].map(|device| device.vector(I32, &vec![0.0; count]));
    let placements =
        shared.each_ref().map(|tensor| (tensor.raw.buffer as usize, tensor.raw.offset));
    let tensor = |index: usize| px_tensor {
        offset: placements[index].1,
        ..view(placements[index].0 as _, I32, &[count])
    };
    let work = |device: &Device| {
        let (counter, own) = (tensor(0), device.poisoned(I32, &[count], Packed));
        for _ in 0..50 {
            ok(px_binary_scalar(
                device.handle,
                PX_BINARY_ADD,
                Some(&counter),
                px_scalar_i64(1),
                Some(&counter),
            ));
            // Copies in opposite directions must not deadlock.
            ok(px_copy(Some(&counter), Some(&tensor(1))));
            ok(px_copy(Some(&tensor(1)), own.arg()));
        }
        let snapshot = own.integers();
        assert!(snapshot.iter().all(|&value| value == snapshot[0]), "a copy saw half of an op");
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| work(&device)))));
    assert!(shared[0].integers() == vec![200; count]);
}

/// Runs the calling test again in a process of its own, and says whether this is that process.
fn is_alone(variables: &[(&str, &str)]) -> bool {
    const MARKER: &str = "PULSATRIX_TEST_ALONE";
    if std::env::var_os(MARKER).is_some() {
        return true;
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(MARKER, "1")
        .envs(variables.iter().copied());
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    false
}

/// Enough work to start a CPU's threads.
fn fill_in_parallel(device: &Device, value: f64) -> bool {
    let x = device.poisoned(F32, &[200_000], Packed);
    px_fill(device.handle, px_scalar_f64(value), x.arg()) == PX_OK
        && x.reals() == vec![value; 200_000]
}

fn threaded_cpu() -> Device {
    Device::with(c"cpu", &px_device_options { threads: 3, ..default_options() })
}

#[test]
#[cfg(target_os = "linux")]
fn far_more_threads_than_cores_are_not_started() {
    if !is_alone(&[]) {
        return;
    }
    let count = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let (before, cores) = (count(), std::thread::available_parallelism().unwrap().get());
    let threads = (4 * cores).clamp(256, 1024) as u32;
    let device = Device::with(c"cpu", &px_device_options { threads, ..default_options() });
    assert!(fill_in_parallel(&device, 1.0));
    assert_eq!(count() - before, cores - 1);
}

/// Alone, because a lock that another test's thread holds at the fork would stay locked.
#[test]
fn a_forked_child_gets_threads_of_its_own() {
    if !is_alone(&[]) {
        return;
    }
    let device = threaded_cpu();
    let expected = if std::thread::available_parallelism().unwrap().get() > 1 { 3 } else { 1 };
    assert!(fill_in_parallel(&device, 1.0));
    // SAFETY: the child uses only the library, and leaves without returning to the harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            let works = fill_in_parallel(&device, 2.0);
            let has_threads = std::fs::read_dir("/proc/self/task")
                .map_or(true, |tasks| tasks.count() == expected);
            drop(device);
            libc::_exit(i32::from(!(works && has_threads)));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    assert!(fill_in_parallel(&device, 3.0));
}

#[test]
fn idle_workers_sleep() {
    if !is_alone(&[]) {
        return;
    }
    let processor_seconds = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call fills the struct.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
        time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
    };
    let device = threaded_cpu();
    assert!(fill_in_parallel(&device, 1.0));
    let before = processor_seconds();
    std::thread::sleep(Duration::from_millis(300));
    assert!(processor_seconds() - before < 0.05);
}

#[test]
fn a_bad_thread_count_in_the_environment_is_named() {
    if is_alone(&[("PULSATRIX_NUM_THREADS", "many")]) {
        refused(
            open_status(c"cpu", &default_options()),
            PX_ERROR_ARGUMENT,
            &["PULSATRIX_NUM_THREADS", "many"],
        );
        expect_working(&threaded_cpu());
    }
}

#[cfg(target_arch = "x86_64")]
mod float_mode {
    use std::arch::asm;

    use super::threaded_cpu;
    use crate::prelude::*;
    use crate::registry::{call, definition, register, unregister};

    /// MXCSR with flush-to-zero, subnormals-are-zero and rounding upward.
    const ODD_MODE: u32 = 0x1F80 | 0x8000 | 0x40 | 0x4000;
    const EXCEPTION_FLAGS: u32 = 0x3F;

    fn mode() -> u32 {
        let mut value = 0u32;
        // SAFETY: it stores four bytes into `value`.
        unsafe { asm!("stmxcsr [{0}]", in(reg) &raw mut value, options(nostack)) };
        value & !EXCEPTION_FLAGS
    }

    fn set_mode(value: u32) {
        // SAFETY: the value is a valid mode, under which the tests compute nothing themselves.
        unsafe { asm!("ldmxcsr [{0}]", in(reg) &raw const value, options(nostack)) };
    }

    fn in_odd_mode(run: &dyn Fn() -> px_status) -> px_status {
        let standard = mode();
        set_mode(ODD_MODE);
        let (status, left) = (run(), mode());
        set_mode(standard);
        assert_eq!(left, ODD_MODE);
        status
    }

    #[test]
    fn results_ignore_the_hosts_mode() {
        // Its threads start in the odd mode.
        let device = threaded_cpu();
        let memory: Vec<_> = device
            .random_reals(200_000, -100.0, 1.0)
            .into_iter()
            .map(|value| value as f32)
            .collect();
        let buffer =
            produced(|out| crate::buffers::wrap(&device, &memory, PX_BUFFER_READ_ONLY, None, out));
        let x = view(buffer, F32, &[memory.len()]);
        let [odd, standard] = [(); 2].map(|_| {
            view(
                produced(|out| px_buffer_alloc(device.handle, 0, 4 * memory.len(), out)),
                F32,
                &[memory.len()],
            )
        });
        ok(in_odd_mode(&|| px_unary(device.handle, PX_UNARY_EXP, Some(&x), Some(&odd))));
        ok(px_unary(device.handle, PX_UNARY_EXP, Some(&x), Some(&standard)));
        expect_same_reals("exp", &read_reals(&odd), &read_reals(&standard));
        assert!(read_reals(&odd).iter().all(|&value| value > 0.0), "subnormals were flushed");
        refused(in_odd_mode(&|| px_op_count(None)), PX_ERROR_ARGUMENT, &["NULL"]);
        [x, odd, standard].into_iter().for_each(|tensor| ok(px_buffer_free(tensor.buffer)));
    }

    #[test]
    fn callbacks_run_in_the_hosts_mode() {
        static RELEASES: AtomicUsize = AtomicUsize::new(0);
        unsafe extern "C" fn square(_: *mut c_void, operands: *const px_op_operands) -> px_status {
            let before = mode();
            // SAFETY: the op has one input and one output.
            let status = unsafe {
                px_unary(
                    (*operands).device,
                    PX_UNARY_SQUARE,
                    (*operands).inputs.as_ref(),
                    (*operands).outputs.as_ref(),
                )
            };
            if [before, mode()] == [ODD_MODE; 2] { status } else { PX_ERROR_STATE }
        }
        let device = Device::cpu();
        let [x, out] = [(); 2].map(|_| device.vector(F32, &[power_of_two(-70)]));
        ok(register(c"test.square", &definition(Some(square), &RELEASES)));
        ok(in_odd_mode(&|| call(&device, c"test.square", &[x.raw], &out)));
        assert_eq!(out.reals(), [power_of_two(-140)]);
        ok(unregister(c"test.square"));
    }
}
