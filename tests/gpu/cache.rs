//! Compiled kernels on disk.

use std::fs;

use crate::prelude::*;

test_on_both_vendors!(a_good_cache_is_used_and_a_damaged_one_rebuilt);

fn a_good_cache_is_used_and_a_damaged_one_rebuilt(gpu: &Vendor) {
    let folder = own_folder().join("cache");
    set_variable("PULSATRIX_CACHE_DIR", &folder);
    // The softmax is the family that compiles the fastest, and zeros need no kernel.
    let compilations = || {
        let device = gpu.open(0);
        let x = zeros(&device, PX_MEMORY_DEVICE, 4);
        let [count] =
            counted([c"compilations"], || ok(px_softmax(device.handle, Some(&x), 0, Some(&x))));
        assert_eq!(read_reals(&x), [0.25; 4]);
        ok(px_buffer_free(x.buffer));
        count
    };
    assert_eq!([compilations(), compilations()], [1, 0]);

    let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let mut flipped = fs::read(&file).unwrap();
    let (middle, truncated) = (flipped.len() / 2, flipped[..20].to_vec());
    flipped[middle] ^= 1;
    for damaged in [flipped, truncated] {
        fs::write(&file, damaged).unwrap();
        assert_eq!([compilations(), compilations()], [1, 0]);
    }

    set_variable("PULSATRIX_CACHE_DIR", file.join("below a file"));
    assert_eq!(compilations(), 1, "a cache that cannot be written only costs time");
}
