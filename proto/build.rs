fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=holdfast.proto");
    prost_build::Config::new()
        .bytes(["."])
        // The same documents must make the same bytes, or a transfer of them could not be resumed.
        .btree_map(["."])
        // It may hold a bearer token.
        .skip_debug([".holdfast.v1.Credential"])
        .compile_fds(protox::compile(["holdfast.proto"], ["."])?)?;
    Ok(())
}
