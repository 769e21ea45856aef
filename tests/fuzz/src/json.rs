//! Changes to JSON that leave it JSON. Few changes of bytes would get past the parser.

use fastrand::Rng;
use serde_json::Value;

/// Their numbers are positions of nodes, and not sizes.
const POSITIONS: [&str; 2] = ["inputs", "outputs"];

/// A JSON pointer to each value.
fn places(value: &Value) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Array(all) => {
            all.iter().enumerate().map(|(at, own)| (at.to_string(), own)).collect()
        }
        Value::Object(all) => {
            all.iter().map(|(key, own)| (key.replace('~', "~0").replace('/', "~1"), own)).collect()
        }
        _ => Vec::new(),
    };
    let below = inner
        .into_iter()
        .flat_map(|(step, own)| places(own).into_iter().map(move |rest| format!("/{step}{rest}")));
    below.chain([String::new()]).collect()
}

fn number(rng: &mut Rng, near: u64) -> Value {
    match rng.u8(..10) {
        0..3 => rng.u64(..9).into(),
        3..5 => rng.u64(..=near).into(),
        5 => near.wrapping_add(1).into(),
        6..8 => ((1u128 << rng.u32(..=64)) as u64).wrapping_sub(rng.u64(..2)).into(),
        8 => (-rng.i64(1..4)).into(),
        _ => rng.choice([0.0, 5e-324, 1e-30, 0.5, 1.0, 1e30, 1e308, -1e308]).into(),
    }
}

/// Changes a size wherever it stands, so that the shapes may still fit each other.
fn resize(value: &mut Value, from: &Value, to: &Value) {
    match value {
        Value::Array(all) => all.iter_mut().for_each(|own| resize(own, from, to)),
        Value::Object(all) => all
            .iter_mut()
            .filter(|(key, _)| *key != "format" && !POSITIONS.contains(&key.as_str()))
            .for_each(|(_, own)| resize(own, from, to)),
        _ if value == from => value.clone_from(to),
        _ => {}
    }
}

fn change(root: &mut Value, rng: &mut Rng) -> Option<()> {
    let place = rng.choice(places(root))?;
    let value = root.pointer_mut(&place)?;
    match value {
        Value::Number(_) if rng.u8(..4) == 0 => {
            let (from, to) = (value.clone(), number(rng, value.as_u64().unwrap_or(1)));
            resize(root, &from, &to);
        }
        Value::Number(_) | Value::Null => *value = number(rng, value.as_u64().unwrap_or(1)),
        Value::Bool(flag) => *flag = !*flag,
        Value::Array(all) => match (rng.choice(0..all.len())?, rng.u8(..3)) {
            (at, 0) => drop(all.remove(at)),
            (at, 1) => all.push(all[at].clone()),
            (at, _) => all.swap(0, at),
        },
        Value::Object(all) => drop(all.remove(&rng.choice(all.keys())?.clone())),
        Value::String(_) => return graft(&root.clone(), root, rng),
    }
    Some(())
}

/// Puts a value of the donor where one has the same key, or else both are elements of arrays.
fn graft(donor: &Value, root: &mut Value, rng: &mut Rng) -> Option<()> {
    let role = |place: &str| place.replace(|own: char| own.is_ascii_digit(), "");
    let from = rng.choice(places(donor))?;
    let alike: Vec<_> = places(root).into_iter().filter(|own| role(own) == role(&from)).collect();
    let (value, mut new) = (root.pointer_mut(&rng.choice(alike)?)?, donor.pointer(&from)?.clone());
    // A node of another kind, in this one's place in the graph.
    if let (Some(inputs), Some(node)) = (value.get("inputs"), new.as_object_mut()) {
        node.insert("inputs".into(), inputs.clone());
    }
    *value = new;
    Some(())
}

fn store(value: &Value, room: &mut [u8]) -> Option<usize> {
    let text = value.to_string();
    room.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
    Some(text.len())
}

/// For `fuzz_mutator!`. Now and then it leaves the change to libFuzzer.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let parsed = serde_json::from_slice(&data[..size]).ok().filter(|_| rng.u8(..8) > 0);
    let changed = parsed.and_then(|mut root| {
        change(&mut root, &mut rng)?;
        store(&root, &mut data[..max_size])
    });
    changed.unwrap_or_else(|| libfuzzer_sys::fuzzer_mutate(data, size, max_size))
}

/// For `fuzz_crossover!`.
pub fn cross(own: &[u8], donor: &[u8], out: &mut [u8], seed: u32) -> usize {
    let mut crossed = || {
        let mut root = serde_json::from_slice(own).ok()?;
        graft(&serde_json::from_slice(donor).ok()?, &mut root, &mut Rng::with_seed(seed.into()))?;
        store(&root, out)
    };
    crossed().unwrap_or(0)
}
