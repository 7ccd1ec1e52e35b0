//! Prints the public API in a file of rustdoc's JSON, one item a line.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("usage: list-api JSON")?;
    let builder = public_api::Builder::from_rustdoc_json(json);
    print!("{}", builder.omit_blanket_impls(true).omit_auto_trait_impls(true).omit_auto_derived_impls(true).build()?);
    Ok(())
}
