//! The tokenizer gives the ids of transformers, and its text back.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::prelude::*;

struct Tokenizer(*mut px_tokenizer);

// SAFETY: any thread may use any handle.
unsafe impl Sync for Tokenizer {}

fn try_load(path: &Path, out: Out<*mut px_tokenizer>) -> px_status {
    // SAFETY: a string.
    unsafe { px_tokenizer_load(c_path(path).as_ptr(), out) }
}

/// An empty room stands for NULL.
fn start<T>(room: &mut [T]) -> *mut T {
    if room.is_empty() { null_mut() } else { room.as_mut_ptr() }
}

impl Tokenizer {
    fn load(path: &Path) -> Self {
        Self(produced(|out| try_load(path, out)))
    }

    fn try_encode(&self, text: &[u8], flags: u64, room: &mut [i32], out: Out<usize>) -> px_status {
        let (first, bytes) = (text.as_ptr().cast(), text.len());
        // SAFETY: arrays with their counts.
        unsafe { px_tokenizer_encode(self.0, first, bytes, flags, start(room), room.len(), out) }
    }

    fn try_decode(&self, ids: &[i32], flags: u64, room: &mut [u8], out: Out<usize>) -> px_status {
        let (text, capacity) = (start(room).cast(), room.len());
        // SAFETY: arrays with their counts.
        unsafe { px_tokenizer_decode(self.0, ids.as_ptr(), ids.len(), flags, text, capacity, out) }
    }

    fn encode(&self, text: &str, flags: u64) -> Vec<i32> {
        let count =
            |room: &mut [i32]| produced(|out| self.try_encode(text.as_bytes(), flags, room, out));
        let mut ids = vec![-1; count(&mut [])];
        assert_eq!(count(&mut ids), ids.len());
        ids
    }

    fn decode(&self, ids: &[i32], flags: u64) -> String {
        let count = |room: &mut [u8]| produced(|out| self.try_decode(ids, flags, room, out));
        let mut text = vec![0xFF; count(&mut []) + 1];
        assert_eq!(count(&mut text) + 1, text.len());
        assert_eq!(text.pop(), Some(0));
        String::from_utf8(text).unwrap()
    }
}

impl Drop for Tokenizer {
    fn drop(&mut self) {
        expect_freed(px_tokenizer_free(self.0));
    }
}

#[test]
fn ids_and_round_trips_from_two_threads() {
    for (name, beginning) in [("gpt2", ""), ("llama", "<|begin|>")] {
        let (tokenizer, encodings) = (Tokenizer::load(&tiny(name)), Expected::of(name).encodings);
        assert!(encodings.keys().any(|text| !text.is_ascii()));
        let check = || {
            for (text, ids) in &encodings {
                assert_eq!(tokenizer.encode(text, PX_TOKENIZER_PARSE_SPECIAL), *ids, "{text:?}");
                assert_eq!(tokenizer.decode(ids, 0), format!("{beginning}{text}"));
                let added = usize::from(!beginning.is_empty());
                let flags = PX_TOKENIZER_PARSE_SPECIAL | PX_TOKENIZER_NO_SPECIAL;
                assert_eq!(tokenizer.encode(text, flags), ids[added..]);
                let plain = tokenizer.decode(ids, PX_TOKENIZER_NO_SPECIAL);
                assert_eq!(plain, text.replace("<|end|>", ""));
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(check);
            check();
        });
    }
}

#[test]
fn part_of_a_character_decodes_to_a_replacement() {
    let tokenizer = Tokenizer::load(&tiny("gpt2").join("tokenizer.json"));
    assert_eq!(tokenizer.decode(&tokenizer.encode("a鷺", 0)[..3], 0), "a\u{fffd}");
}

#[test]
fn it_neither_pads_nor_truncates() {
    let batching = json!({
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": null,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "<|end|>",
        },
    });
    let tokenizer = Tokenizer::load(&Folder::of("gpt2").with("tokenizer.json", batching));
    for (text, ids) in Expected::of("gpt2").encodings {
        assert_eq!(tokenizer.encode(&text, PX_TOKENIZER_PARSE_SPECIAL), ids);
    }
}

#[test]
fn saving_writes_the_files_that_it_came_from() {
    let folder = tempfile::tempdir().unwrap();
    let (tokenizer, saved) = (Tokenizer::load(&tiny("llama")), folder.path().join("not/yet"));
    // SAFETY: a string.
    ok(unsafe { px_tokenizer_save(tokenizer.0, c_path(&saved).as_ptr()) });
    assert_eq!(fs::read_dir(&saved).unwrap().count(), 2);
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        assert!(fs::read(saved.join(file)).unwrap() == fs::read(tiny("llama").join(file)).unwrap());
    }
}

#[test]
fn too_little_room_gets_only_the_count() {
    let (tokenizer, ids) = (Tokenizer::load(&tiny("gpt2")), Expected::of("gpt2").prompt);
    let (mut tokens, mut text, mut counts) = ([-1], [0xFF; 9], [MaybeUninit::new(0); 2]);
    let status = tokenizer.try_encode(b"The heron", 0, &mut tokens, Some(&mut counts[0]));
    refused(status, PX_ERROR_BOUNDS, &["capacity is 1", "needs 2"]);
    let status = tokenizer.try_decode(&ids, 0, &mut text, Some(&mut counts[1]));
    refused(status, PX_ERROR_BOUNDS, &["capacity is 9", "needs 10"]);
    // SAFETY: they were initialized.
    let counts = counts.map(|count| unsafe { count.assume_init() });
    assert_eq!((tokens, text, counts), ([-1], [0xFF; 9], [2, 9]));
}

#[test]
fn faulty_texts_and_ids() {
    let (tokenizer, count) = (Tokenizer::load(&tiny("gpt2")), &mut MaybeUninit::uninit());
    let status = tokenizer.try_encode(b"ab\xff", 0, &mut [], Some(count));
    refused(status, PX_ERROR_DATA, &["UTF-8", "byte 2"]);
    let status = tokenizer.try_decode(&[5, -1], 0, &mut [], Some(count));
    refused(status, PX_ERROR_DATA, &["token 1", "id -1"]);
    refused(tokenizer.try_encode(b"a", 4, &mut [], Some(count)), PX_ERROR_ARGUMENT, &["flags"]);
    refused(tokenizer.try_encode(b"a", 0, &mut [], None), PX_ERROR_ARGUMENT, &["count is NULL"]);
}

#[test]
fn faulty_files() {
    let bad = |folder: &Path, status| {
        refused(try_load(folder, Some(&mut MaybeUninit::uninit())), status, &["tokenizer.json"]);
    };
    bad(&tiny("llama-linear"), PX_ERROR_IO);
    let lacks_merged = json!({"type": "BPE", "vocab": {"a": 0}, "merges": [["a", "b"]]});
    for model in [json!(null), json!({"type": "Other"}), lacks_merged] {
        bad(&Folder::of("gpt2").with("tokenizer.json", json!({"model": model})), PX_ERROR_FORMAT);
    }
    let folder = Folder::of("gpt2");
    let bytes = fs::read(folder.join("tokenizer.json")).unwrap();
    for len in [0, 300, bytes.len() / 2] {
        fs::write(folder.join("tokenizer.json"), &bytes[..len]).unwrap();
        bad(&folder, PX_ERROR_FORMAT);
    }
}
