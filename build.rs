//! Turns the pages of `docs/` into Rust: the module `manual` for rustdoc, and their code for `tests/manual.rs`.
//! Neither is a part of the library.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=docs");
    let (mut manual, mut code) = (String::new(), String::new());
    // A vendored copy may have no docs.
    let mut pages = Vec::from_iter(fs::read_dir("docs").into_iter().flatten().flatten().map(|entry| entry.path()));
    pages.sort();
    for page in pages.iter().filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let name = page.file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
        let text = fs::read_to_string(page)?.replace("\r\n", "\n");
        writeln!(manual, "#[doc = {:?}]\npub mod {name} {{}}", for_rustdoc(&text))?;
        writeln!(code, "mod {name} {{\nuse crate::context::*;\n{}}}", rust_of(&text))?;
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("manual.rs"), manual)?;
    Ok(fs::write(out.join("code.rs"), code)?)
}

/// Points links at the pages' modules. A link to anything else in the repository becomes its text.
fn for_rustdoc(page: &str) -> String {
    let mut parts = page.split("](");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (target, rest) = part.split_once(')').unwrap_or((part, ""));
        if target.starts_with('#') || target.starts_with("https:") {
            text += &format!("]({target})");
        } else if let Some((name, anchor)) = target.split_once(".md").filter(|(name, _)| !name.contains('/')) {
            text += &format!("](../{}/index.html{anchor})", name.replace('-', "_"));
        } else if let Some(open) = text.rfind('[') {
            text.replace_range(open - usize::from(text[..open].ends_with('!'))..=open, "");
        }
        text += rest;
    }
    text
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
