use anyhow::Result;
use serde_json::json;

use crate::Context;
use crate::library::{backends, simd_name};
use crate::terminal::{megabytes, say};

pub fn run(context: &Context) -> Result<()> {
    for backend in backends()? {
        for own in &backend.devices {
            let is_cpu = own.threads > 0;
            if context.json {
                let (threads, simd) = is_cpu.then(|| (own.threads, simd_name(own.simd))).unzip();
                say!(
                    "{}",
                    json!({"id": own.id, "name": own.name, "memory": own.memory, "threads": threads, "simd": simd})
                );
                continue;
            }
            let memory = (own.memory > 0).then(|| megabytes(own.memory));
            let threads =
                is_cpu.then(|| format!("{} threads with {}", own.threads, simd_name(own.simd)));
            let facts: Vec<_> =
                [Some(own.name.clone()), memory, threads].into_iter().flatten().collect();
            say!("{:8} {}", own.id, facts.join(", "));
        }
        if backend.devices.is_empty() {
            let reason = backend.reason.unwrap_or("it has no device".into());
            match context.json {
                true => say!("{}", json!({"backend": backend.name, "reason": reason})),
                false => say!("{:8} is not available: {reason}", backend.name),
            }
        }
    }
    Ok(())
}
