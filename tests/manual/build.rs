//! Collects the Rust blocks of `docs/` and the README for `manual.rs`.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs, io};

const DOCS: &str = "../../docs";
const README: &str = "../../README.md";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={DOCS}");
    println!("cargo::rerun-if-changed={README}");
    let mut code = String::new();
    let mut pages = fs::read_dir(DOCS)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    pages.sort();
    pages.push(README.into());
    for page in pages.iter().filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let name = page.file_stem().unwrap_or_default().to_string_lossy().replace('-', "_").to_lowercase();
        let mut text = fs::read_to_string(page)?.replace("\r\n", "\n");
        if name == "readme" {
            // It is a doctest too. The blocks that it ignores there need a feature, or the context.
            text = text.replace("```rust,ignore\n", "```rust\n");
        }
        writeln!(code, "mod {name} {{\nuse crate::context::*;\n{}}}", rust_of(&text))?;
    }
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("code.rs"), code)?)
}

/// A block that defines functions stays as it is. Any other becomes the body of one.
fn rust_of(page: &str) -> String {
    let blocks = page.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next());
    let wrap = |(index, block): (usize, &str)| {
        if block.lines().any(|line| line.starts_with("fn ") || line.starts_with("async fn ")) {
            return block.into();
        }
        let context = if block.contains(".await") { "in_task" } else { "on_thread" };
        format!("async fn block_{index}() -> Outcome {{\n{context}!({NAMES});\n{block}Ok(())\n}}\n")
    };
    blocks.enumerate().map(wrap).collect()
}

/// The variables that a block may take for granted. A macro can define only the names that it is given.
const NAMES: &str = "locker, mutex, guard, token, cache, db";
